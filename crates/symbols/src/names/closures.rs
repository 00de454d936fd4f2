//! Rust closures in the legacy mangling, where only a hash tells those of one function apart.
//!
//! The hash also differs between the instances of a closure in a generic function. Without DWARF,
//! the other symbols are the only evidence of which it is.

use rustc_hash::{FxHashMap, FxHashSet};

const CLOSURE: &str = "28_$u7b$$u7b$closure$u7d$$u7d$";
/// Nearly all of their closures are in generic functions.
const STANDARD_CRATES: [&str; 3] = ["3std", "4core", "5alloc"];

/// The path, still mangled, and the hash of a Rust symbol.
fn parts(symbol: &[u8]) -> Option<(&str, &str)> {
    const HASH: usize = "h0123456789abcdef".len();
    let text = str::from_utf8(symbol.strip_prefix(b"_ZN")?).ok()?;
    let text = text.split_once(".llvm.").map_or(text, |(text, _)| text);
    let text = text.strip_suffix('E')?;
    let (path, hash) = text.split_at_checked(text.len().checked_sub(HASH)?)?;
    let is_hash = (hash.strip_prefix('h')?.bytes()).all(|b| b.is_ascii_hexdigit());
    is_hash.then_some((path.strip_suffix("17")?, hash))
}

/// For a closure's symbol, the mangled path of the function that it is in, and its own hash.
pub(super) fn closure_parts(symbol: &[u8]) -> Option<(&str, &str)> {
    let (path, hash) = parts(symbol)?;
    (path.ends_with(CLOSURE)).then(|| (path.trim_end_matches(CLOSURE), hash))
}

/// The Rust functions that a binary has symbols for.
pub(super) struct RustFunctions<'a> {
    /// By path: its one hash, or `None` if it has several instances.
    hashes: FxHashMap<&'a str, Option<&'a str>>,
    /// Those that have a `main`.
    program_crates: FxHashSet<&'a str>,
}

impl<'a> RustFunctions<'a> {
    pub(super) fn new(symbols: impl Iterator<Item = &'a [u8]>) -> Self {
        let (mut hashes, mut program_crates) = (FxHashMap::default(), FxHashSet::default());
        for (path, hash) in symbols.filter_map(parts) {
            let only = hashes.entry(path).or_insert(Some(hash));
            *only = only.filter(|&only| only == hash);
            program_crates.extend(crate_of(path).filter(|it| &path[it.len()..] == "4main"));
        }
        Self {
            hashes,
            program_crates,
        }
    }

    /// Whether closures of `function` that differ in their hashes are likely different closures.
    pub(super) fn has_one_instance(&self, function: &str) -> bool {
        // `<` after a name starts type parameters. At the start of a part it opens `<X as Trait>`.
        let mut brackets = function.match_indices("$LT$");
        let has_parameters = brackets.any(|(at, _)| !function[..at].ends_with('_'));
        let name = crate_of(function).unwrap_or_default();
        match self.hashes.get(function) {
            _ if has_parameters || STANDARD_CRATES.contains(&name) => false,
            Some(only) => only.is_some(),
            // It was inlined: in a library mostly for being generic, in a program for having one caller.
            None => self.program_crates.contains(name),
        }
    }
}

/// The first part of a mangled path, with its length.
fn crate_of(path: &str) -> Option<&str> {
    let digits = path.find(|c: char| !c.is_ascii_digit())?;
    path.get(..digits.checked_add(path[..digits].parse().ok()?)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_count_only_in_functions_with_one_instance() {
        let symbols = [
            "_ZN3app4main17h0000000000000001E",
            "_ZN3lib5plain17h0000000000000002E",
            "_ZN3lib5plain17h0000000000000002E.llvm.7",
            "_ZN3app7generic17h0000000000000003E",
            "_ZN3app7generic17h0000000000000004E",
            "_ZN3std4once17h0000000000000005E",
            "_ZN3app12Box$LT$T$GT$3get17h0000000000000006E",
        ];
        let functions = RustFunctions::new(symbols.iter().map(|it| it.as_bytes()));
        for function in ["3app4main", "3lib5plain", "3app7inlined"] {
            assert!(functions.has_one_instance(function), "{function}");
        }
        for function in [
            "3app7generic",
            "3std4once",
            "3lib7inlined",
            "3app12Box$LT$T$GT$3get",
        ] {
            assert!(!functions.has_one_instance(function), "{function}");
        }
    }
}
