//! What perf maps and kallsyms have in common, however they were saved or pasted.

/// The lines of `text` that are not blank, without padding, each with its offset in `text`.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let lines = text.split(|&byte| byte == b'\n' || byte == b'\r');
    // Files that were joined have a byte-order mark in the middle.
    lines
        .map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
        .map(<[u8]>::trim_ascii)
        .filter(|line| !line.is_empty())
        .map(|line| (line.as_ptr().addr() - text.as_ptr().addr(), line))
}

/// Takes the first word, and the spaces after it, off `line`.
pub(crate) fn word<'a>(line: &mut &'a [u8]) -> &'a [u8] {
    let end = line.iter().position(u8::is_ascii_whitespace);
    let (word, rest) = line.split_at(end.unwrap_or(line.len()));
    *line = rest.trim_ascii_start();
    word
}

/// A hexadecimal number, with or without `0x`.
pub(crate) fn hex(word: &[u8]) -> Option<u64> {
    let ([b'0', b'x' | b'X', digits @ ..] | digits) = word;
    u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
