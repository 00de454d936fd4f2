//! OCaml's symbols: `caml`, the module, a separator, the function and a number.
//!
//! The separator is `__` up to 5.0 and `.` later, or `$` where tools dislike dots. A library's name
//! is joined to its modules by `__` in every version.

/// The function's name, and its number with the `_` before it. `None` for other languages' symbols.
pub(super) fn demangle(symbol: &[u8]) -> Option<(Vec<u8>, &str)> {
    let path = str::from_utf8(symbol.strip_prefix(b"caml")?).ok()?;
    if !path.starts_with(|c: char| c.is_ascii_uppercase()) {
        return None;
    }
    // An escape is `$` and the hex code of a punctuation mark, which starts with a digit.
    let is_separator =
        |&(at, _): &(usize, &str)| !path[at + 1..].starts_with(|c: char| c.is_ascii_digit());
    let (module, function) = path
        .split_once('.')
        .or_else(|| {
            let (at, _) = path.match_indices('$').find(is_separator)?;
            Some((&path[..at], &path[at + 1..]))
        })
        .or_else(|| {
            let (at, _) = path.match_indices("__").last()?;
            Some((&path[..at], &path[at + 2..]))
        })?;
    let stem = function.trim_end_matches(|c: char| c.is_ascii_digit());
    let (function, number) = match stem.strip_suffix('_') {
        Some(name) if stem != function && !name.is_empty() => function.split_at(name.len()),
        _ if matches!(function, "entry" | "code_begin" | "code_end") => (function, ""),
        _ => return None,
    };
    let name = format!("{}.{function}", module.replace("__", "."));
    Some((unescape(&name), number))
}

fn unescape(name: &str) -> Vec<u8> {
    let mut parts = name.split('$');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    // With `$` as the separator, an escape starts with two.
    for part in parts.filter(|part| !part.is_empty()) {
        let code = part.get(..2).and_then(|it| u8::from_str_radix(it, 16).ok());
        bytes.push(code.unwrap_or(b'$'));
        bytes.extend(part.bytes().skip(if code.is_some() { 2 } else { 0 }));
    }
    bytes
}
