//! Strings and lists of numbers, as the header and the records print them.

/// Quotes text from a file, so that no control code in it reaches the terminal.
pub fn quoted(text: impl AsRef<[u8]>) -> String {
    format!("{:?}", String::from_utf8_lossy(text.as_ref()))
}

/// Joins ascending runs, as in `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = u64>) -> String {
    let numbers: Vec<u64> = numbers.into_iter().collect();
    let runs = numbers.chunk_by(|a, b| a.checked_add(1) == Some(*b));
    let runs = runs.map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
