//! Makes symbols readable and harmless.

use std::fmt::{self, Write};

use super::ocaml;

/// Template-heavy C++ gets this long. Beyond it, a name is more likely made to exhaust memory.
pub(super) const MAX_NAME: usize = 8192;

/// Turns untrusted bytes into one line of printable text.
///
/// Invalid UTF-8, control characters and characters that reorder text become escapes such as
/// `\xff`, `\n` and `\u{202e}`. Text beyond 8 KiB is replaced by an ellipsis.
pub fn escape_control_chars(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len().min(MAX_NAME));
    for chunk in bytes[..bytes.len().min(MAX_NAME)].utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '\n' | '\r' | '\t' => text.extend(c.escape_default()),
                '\0'..' ' | '\x7f' => text.extend((c as u8).escape_ascii().map(char::from)),
                '\u{80}'..='\u{9f}'
                | '\u{2028}'..='\u{202e}'
                | '\u{2066}'..='\u{2069}'
                | '\u{fffe}'..='\u{ffff}' => text.extend(c.escape_unicode()),
                _ => text.push(c),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    if bytes.len() > MAX_NAME {
        text.push('…');
    }
    text
}

/// Turns a symbol into [printable](escape_control_chars) text. Rust, C++ and OCaml names are demangled, without
/// hashes, parameters and numbers, and a version such as `@@GLIBC_2.34` is dropped.
pub fn demangle(symbol: &[u8]) -> String {
    demangle_as(symbol, false)
}

/// As [`demangle`], but with a C++ function's parameters and qualifiers, or an OCaml function's number.
pub(super) fn signature(symbol: &[u8]) -> String {
    let mut text = demangle_as(symbol, true);
    text.truncate(text.find(" [clone ").unwrap_or(text.len()));
    text
}

/// Whether another source file may have another function with this symbol: it is not mangled, or
/// is C++'s for a function that is static or in an anonymous namespace.
pub(super) fn may_be_static(symbol: &[u8]) -> bool {
    let text = String::from_utf8_lossy(symbol);
    let Some(path) = text.strip_prefix("_Z") else {
        return !text.starts_with("_R") && ocaml::demangle(symbol).is_none();
    };
    // An `L` follows the namespaces, each of which starts with its length.
    let mut rest = path.trim_start_matches(['Z', 'N']);
    let after_namespace = |text: &str| {
        let digits = text.find(|c: char| !c.is_ascii_digit())?;
        digits.checked_add(text[..digits].parse().ok()?)
    };
    while let Some(next) = after_namespace(rest).and_then(|at| rest.get(at..)) {
        rest = next;
    }
    rest.starts_with('L') || path.contains("12_GLOBAL__N_")
}

fn demangle_as(symbol: &[u8], in_full: bool) -> String {
    let symbol = without_version(symbol);
    if let Some((mut name, number)) = ocaml::demangle(symbol) {
        name.extend(number.bytes().filter(|_| in_full));
        return escape_control_chars(&name);
    }
    let mut name = Bounded(String::new());
    let rust = str::from_utf8(symbol).ok();
    // Both demanglers also accept names without the leading underscore, which here are plain C.
    let done = if !symbol.starts_with(b"_R") && !symbol.starts_with(b"_Z") {
        false
    } else if let Some(rust) = rust.and_then(|text| rustc_demangle::try_demangle(text).ok()) {
        write!(name, "{rust:#}").is_ok()
    } else {
        let options = cpp_demangle::DemangleOptions::new().no_return_type();
        let options = if in_full {
            options
        } else {
            options.no_params()
        };
        cpp_demangle::Symbol::new(symbol)
            .is_ok_and(|cpp| cpp.structured_demangle(&mut name, &options).is_ok())
    };
    let too_long = name.0.len() > MAX_NAME;
    escape_control_chars(if done || too_long {
        name.0.as_bytes()
    } else {
        symbol
    })
}

fn without_version(symbol: &[u8]) -> &[u8] {
    let Some(at @ 1..) = symbol.iter().position(|&b| b == b'@') else {
        return symbol;
    };
    let is_version = |b: &u8| b.is_ascii_uppercase() || b.is_ascii_digit() || b"@_.".contains(b);
    match symbol[at..].iter().all(is_version) {
        true => &symbol[..at],
        false => symbol,
    }
}

/// Stops a demangler whose output grows without end, as back-references allow.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() > MAX_NAME {
            return Err(fmt::Error);
        }
        self.0.push_str(text);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_mangling_is_read() {
        for (symbol, name) in [
            ("_ZN3app4work17h0123456789abcdefE", "app::work"),
            ("_ZN3app4work17h0123456789abcdefE.llvm.123", "app::work"),
            ("_RINvCs1234_3app4workmEB2_", "app::work::<u32>"),
            ("_ZN2ns3BoxIiE3getEv", "ns::Box<int>::get"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_Znwm@@GLIBCXX_3.4", "operator new"),
            ("memcpy@GLIBC_2.2.5", "memcpy"),
            ("work.cold", "work.cold"),
            ("f", "f"),
            ("ZN3fooE", "ZN3fooE"),
            ("_Zbroken", "_Zbroken"),
        ] {
            assert_eq!(demangle(symbol.as_bytes()), name);
        }
    }

    #[test]
    fn ocaml_is_read_in_each_form_and_c_is_left_alone() {
        for (symbol, name) in [
            ("camlFoo__bar_123", "Foo.bar"),
            ("camlStdlib__List__map2_301", "Stdlib.List.map2"),
            ("camlFoo___private_7", "Foo._private"),
            ("camlFoo__step_2_81", "Foo.step_2"),
            ("camlStdlib__Bytes__$2b$2b_127", "Stdlib.Bytes.++"),
            ("camlFoo__f$27_9", "Foo.f'"),
            ("camlFoo__entry", "Foo.entry"),
            ("camlDune__exe__Main.run_271", "Dune.exe.Main.run"),
            ("camlFoo.a__b_5", "Foo.a__b"),
            ("camlStdlib.$40_dps_863", "Stdlib.@_dps"),
            ("camlStdlib__Set$add_12", "Stdlib.Set.add"),
            ("camlFoo$$$2b_3", "Foo.+"),
        ] {
            assert_eq!(demangle(symbol.as_bytes()), name);
        }
        for symbol in [
            "caml_alloc_2",
            "camlidl__free_1",
            "camlInit",
            "camlInit_2",
            "camlZip__open",
            "camlZip.part.0",
            "caml",
        ] {
            assert_eq!(demangle(symbol.as_bytes()), symbol);
        }
    }

    #[test]
    fn the_copies_of_a_function_have_one_signature() {
        for (symbols, expected) in [
            (
                &["_Z1fi", "_Z1fi.cold", "_ZL1fi.part.0.isra.0", "_Z1fi@@V_1"][..],
                "f(int)",
            ),
            (
                &["_Z1fi.constprop.0", "_Z1fi.llvm.123", "_Z1fi.lto_priv.0"],
                "f(int)",
            ),
            (&["_ZN1AC1Ei", "_ZN1AC2Ei", "_ZN1AC4Ei"], "A::A(int)"),
            (&["_ZN1AD0Ev", "_ZN1AD1Ev", "_ZN1AD2Ev"], "A::~A()"),
            (&["_ZNKR1A1fEv"], "A::f() const &"),
            (&["camlFoo__fun_12", "camlFoo.fun_12"], "Foo.fun_12"),
        ] {
            for symbol in symbols {
                assert_eq!(signature(symbol.as_bytes()), expected, "{symbol}");
            }
        }
    }

    #[test]
    fn only_internal_linkage_lets_files_share_a_symbol() {
        for (symbol, expected) in [
            ("helper", true),
            ("_ZL1fi.isra.0", true),
            ("_ZN2ns5innerL1fEv", true),
            ("_ZZL1fvENKUlvE_clEv", true),
            ("_ZN12_GLOBAL__N_11fEi", true),
            ("_Z1fi.isra.0", false),
            ("_ZN2ns4ListILi3EE3getEv", false),
            ("_ZN3app4work17h0123456789abcdefE", false),
            ("_ZN99999999999999999999999a", false),
        ] {
            assert_eq!(may_be_static(symbol.as_bytes()), expected, "{symbol}");
        }
    }

    #[test]
    fn a_name_that_doubles_at_each_step_is_cut() {
        let mut symbol = String::from("_Z1fI1pIiiE");
        for step in "123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars() {
            symbol += &format!("S0_IS{step}_S{step}_E");
        }
        let name = demangle(format!("{symbol}Evv").as_bytes());
        assert!(name.starts_with("f<p<int, int>, p<p<int, int>"), "{name}");
        assert!(name.ends_with('…') && name.len() < MAX_NAME + 4);
    }

    #[test]
    fn what_could_act_on_a_terminal_is_escaped() {
        let text = escape_control_chars(b"a\n\x1b[2J\xff\xc2\x9b\xe2\x80\xae<\"\xc3\xa9");
        assert_eq!(text, r#"a\n\x1b[2J\xff\u{9b}\u{202e}<"é"#);
    }
}
