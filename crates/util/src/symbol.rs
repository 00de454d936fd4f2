//! The parts of a function's name, in any language.

use crate::pattern::glob_matches;

/// A pattern may leave out the modules and classes before a name, the arguments of a template, and
/// what the [`stem`] lacks.
pub fn function_matches(pattern: &str, name: &str) -> bool {
    let bare = without_arguments(stem(name));
    // Rust's `<Type as Trait>::method`.
    let of_type = bare.strip_prefix('<').and_then(|it| {
        Some(format!(
            "{}::{}",
            it.split_once(" as ")?.0,
            it.rsplit_once(">::")?.1
        ))
    });
    let mut forms = [name, stem(name), &bare]
        .into_iter()
        .chain(of_type.as_deref());
    forms.any(|name| {
        let tails = name
            .match_indices([':', '.', '/'])
            .map(|(at, _)| &name[at + 1..]);
        let mut all = [name, without_clone_suffix(name)].into_iter().chain(tails);
        all.any(|it| it == pattern || glob_matches(pattern, it))
    })
}

/// `Store<int>::put<double>[abi:cxx11]` is `Store::put`. A bracket that follows no name stays.
fn without_arguments(name: &str) -> String {
    let (mut bare, mut depth) = (String::new(), 0);
    for character in name.replace("->", "").replace("::<", "<").chars() {
        match character {
            '<' | '[' if depth > 0 => depth += 1,
            '<' | '['
                if bare.ends_with(|it: char| it.is_alphanumeric() || it == '_')
                    && !bare.ends_with("operator") =>
            {
                depth = 1
            }
            '>' | ']' if depth > 0 => depth -= 1,
            _ if depth == 0 => bare.push(character),
            _ => {}
        }
    }
    bare
}

/// The function of which the compiler has made a part or a copy such as `parse.isra.0`.
pub fn without_clone_suffix(name: &str) -> &str {
    let suffixes = [
        ".isra.",
        ".part.",
        ".constprop.",
        ".cold.",
        ".llvm.",
        ".lto_priv.",
    ];
    let end = suffixes.iter().filter_map(|it| name.find(it));
    // In Go, Java and Python a dot also comes before a function's own name.
    let end = end.filter(|&at| name[at + 1..].split('.').nth(1).is_some_and(is_number));
    let name = &name[..end.min().unwrap_or(name.len())];
    let is_c = |it: &&str| !it.contains(['.', '/']) && *it != "main";
    name.strip_suffix(".cold").filter(is_c).unwrap_or(name)
}

fn is_number(text: &str) -> bool {
    text.starts_with(|it: char| it.is_ascii_digit())
}

/// A name without the parameters and the place that tell it from its namesakes.
pub fn stem(name: &str) -> &str {
    let name = without_last_brackets(name).unwrap_or(name);
    without_last_brackets(name).unwrap_or(name)
}

fn without_last_brackets(name: &str) -> Option<&str> {
    let end = name.rfind(')')?;
    let is_qualifier = |it| matches!(it, "const" | "volatile" | "&" | "&&");
    if !name[end + 1..].split_whitespace().all(is_qualifier) {
        return None;
    }
    let mut depth = 0;
    let start = name.as_bytes()[..=end].iter().rposition(|&byte| {
        depth += i32::from(byte == b')') - i32::from(byte == b'(');
        depth == 0
    })?;
    let before = name[..start].trim_end();
    let is_own = before.is_empty() || &name[start..=end] == "()" && before.ends_with("operator");
    Some(if is_own { &name[..=end] } else { before })
}

/// The last word of a function's name, which its source has too; `None` for one without a name.
pub fn identifier(name: &str) -> Option<String> {
    let bare = without_arguments(without_clone_suffix(stem(name)));
    let is_part = |it: char| it.is_alphanumeric() || it == '_';
    let is_made_up = |it: &&str| {
        let go = it.strip_prefix("func").unwrap_or(it);
        go.is_empty() || is_number(go) || it.starts_with(['<', '{', '(', '['])
    };
    let last = bare
        .rsplit([':', '.', '/', '$'])
        .find(|it| !is_made_up(it))?;
    let word = last.split(|it| !is_part(it)).find(|it| !it.is_empty())?;
    Some(word.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_by_its_own_name_in_any_language() {
        for name in [
            "flush",
            "db::Store::flush",
            "db::flush<int>",
            "db::flush::<u8>",
            "<db::Store as Drop>::flush",
            "main.(*Store).flush",
            "com.example.Store.flush",
            "flush.isra.0",
            "Store<int>::flush<Map<a, b>>",
            "flush[abi:cxx11]",
            "main.flush[...]",
        ] {
            assert!(
                function_matches("flush", name) && function_matches("fl*", name),
                "{name}"
            );
        }
        for name in [
            "fflush",
            "flush_all",
            "flush::inner",
            "flush.inner",
            "run<flush>",
            "flush<int>::put<double>",
        ] {
            assert!(!function_matches("flush", name), "{name}");
        }
        assert!(function_matches("Store::flush", "db::Store::flush"));
        assert!(function_matches(
            "Store::flush",
            "<db::Store<T> as io::Write>::flush"
        ));
        assert!(function_matches("Store::flush", "Store<int>::flush"));
        assert!(function_matches("Map::operator<", "Map<int>::operator<"));
        assert!(function_matches("Map::operator[]", "Map::operator[]"));
    }

    #[test]
    fn a_stem_lacks_only_what_was_added_to_a_name() {
        for (name, expected) in [
            ("helper (a.c:9)", "helper"),
            ("parse(int, void (*)(char)) (a.cpp:3)", "parse"),
            ("Box::get() const", "Box::get"),
            ("Less::operator()(int) const", "Less::operator()"),
            (
                "f::{lambda()#2}::operator() const",
                "f::{lambda()#2}::operator()",
            ),
            ("operator() (app.cpp:56 #2)", "operator()"),
            ("(anonymous) (app.js:3)", "(anonymous)"),
            ("main.(*Pool).Get", "main.(*Pool).Get"),
            ("(anonymous namespace)::run", "(anonymous namespace)::run"),
        ] {
            assert_eq!(stem(name), expected);
        }
        let names = ["f.part.0.isra.1", "f.cold", "main.cold", "app.part.Read"];
        let originals = ["f", "f", "main.cold", "app.part.Read"];
        assert_eq!(names.map(without_clone_suffix), originals);
    }

    #[test]
    fn an_identifier_is_a_word_of_the_source() {
        for (name, expected) in [
            ("app::run::{{closure}} (main.rs:37)", Some("run")),
            ("<Vec<T> as Drop>::drop", Some("drop")),
            ("Box<int>::~Box", Some("Box")),
            ("main.work.func1.2", Some("work")),
            ("com.shop.Cart.<init>", Some("Cart")),
            ("hash.constprop.0", Some("hash")),
            ("<module> (app.py:1)", None),
        ] {
            assert_eq!(identifier(name).as_deref(), expected, "{name}");
        }
    }
}
