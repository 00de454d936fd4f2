//! Numbers as people read and type them.

/// `1,234,567`.
pub fn number(value: u64) -> String {
    let mut text = value.to_string();
    for at in (1..text.len()).rev().skip(2).step_by(3) {
        text.insert(at, ',');
    }
    text
}

/// `1 thread`, `2 threads`.
pub fn counted(value: u64, noun: &str) -> String {
    let ending = match (value, noun.ends_with('s')) {
        (1, _) => "",
        (_, true) => "es",
        (_, false) => "s",
    };
    format!("{} {noun}{ending}", number(value))
}

/// `1.5 ms`, in the unit that suits it.
pub fn duration(nanoseconds: u64) -> String {
    let value = nanoseconds as f64;
    match nanoseconds {
        ..1_000 => format!("{nanoseconds} ns"),
        1_000..999_950 => format!("{:.1} us", value / 1e3),
        999_950..999_950_000 => format!("{:.1} ms", value / 1e6),
        _ => format!("{:.2} s", value / 1e9),
    }
}

/// A share that reads `100.0%` only for the whole, and `0.0%` only for nothing.
pub fn percent(part: u64, whole: u64) -> String {
    let share = 100.0 * part as f64 / whole.max(1) as f64;
    match share {
        ..0.05 if part > 0 => "<0.1%".into(),
        99.95.. if part < whole => "99.9%".into(),
        _ => format!("{share:.1}%"),
    }
}

/// `0.25 s`.
pub fn seconds(nanoseconds: u64) -> String {
    format!("{:.2} s", nanoseconds as f64 / 1e9)
}

/// A share with two decimals. It is rounded down, so that 100% means all.
pub fn precise_percent(part: u64, whole: u64) -> String {
    let hundredths = u128::from(part) * 10_000 / u128::from(whole.max(1));
    match hundredths {
        0 if part > 0 => "<0.01%".into(),
        10_000 => "100%".into(),
        _ => format!("{}.{:02}%", hundredths / 100, hundredths % 100),
    }
}

/// Splits `200ms` into its number and its unit.
pub fn number_and_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim_end(), unit)
}

/// As in perf, a K is 1,024 bytes, and there must be a unit.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = number_and_unit(text);
    let shift = match unit.to_ascii_uppercase().as_str() {
        "B" => Some(0),
        "K" | "KB" | "KIB" => Some(10),
        "M" | "MB" | "MIB" => Some(20),
        "G" | "GB" | "GIB" => Some(30),
        _ => None,
    };
    let bytes = shift
        .zip(number.parse::<f64>().ok())
        .map(|(shift, it)| it * f64::from(1 << shift));
    let bytes = bytes.filter(|it| (1.0..i64::MAX as f64).contains(it));
    bytes
        .map(|it| it as u64)
        .ok_or("give a size with B, K, M or G, such as 200M")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_never_round_a_loss_away() {
        assert_eq!(
            [0, 999, 1000, 1234567].map(number),
            ["0", "999", "1,000", "1,234,567"]
        );
        let shares = [0, 1, 50_000, 99_999, 100_000].map(|part| percent(part, 100_000));
        assert_eq!(shares, ["0.0%", "<0.1%", "50.0%", "99.9%", "100.0%"]);
        assert_eq!(
            [999, 999_999, 1_500_000_000].map(duration),
            ["999 ns", "1.0 ms", "1.50 s"]
        );
    }

    #[test]
    fn only_all_is_100_percent_and_only_nothing_is_0() {
        assert_eq!(precise_percent(999_999, 1_000_000), "99.99%");
        assert_eq!(precise_percent(7, 7), "100%");
        assert_eq!(precise_percent(1, 1_000_000), "<0.01%");
        assert_eq!(precise_percent(0, 0), "0.00%");
    }
}
