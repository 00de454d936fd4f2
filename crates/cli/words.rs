//! Talking to the user: messages, and counts in words.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use indicatif::{HumanBytes, HumanCount};
use prec_format::{StackEnd, Written};
use prec_pipeline::{Summary, Tally};
use prec_symbols::names::plain;

/// perf shows no more of a chain unless it is told to.
const PERF_MAX_STACK: usize = 127;

/// A line for the user. With stderr closed there is nobody to tell, and the work goes on.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(line: impl Display) {
    say(format_args!("prec: warning: {line}"));
}

pub fn count(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        HumanCount(number),
        if number == 1 { "" } else { "s" }
    )
}

pub fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

pub fn seconds(nanoseconds: u64) -> String {
    format!("{:.2} s", nanoseconds as f64 / 1e9)
}

/// Rounded down, so that 100% means all.
pub fn percent(part: u64, whole: u64) -> String {
    let hundredths = u128::from(part) * 10_000 / u128::from(whole.max(1));
    match hundredths {
        0 if part > 0 => "<0.01%".into(),
        10_000 => "100%".into(),
        _ => format!("{}.{:02}%", hundredths / 100, hundredths % 100),
    }
}

/// The path as it can be pasted into a shell.
pub fn quoted(path: &Path) -> String {
    let text = plain(path.as_os_str().as_bytes());
    let is_bare = text
        .chars()
        .all(|it| it.is_alphanumeric() || "/._-+=,:@%".contains(it));
    if is_bare {
        text.to_string()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

/// Each reason for which stacks are not whole, with its amount, the largest first.
pub fn cuts(tally: &Tally) -> Vec<(StackEnd, u64)> {
    let ends = StackEnd::ALL
        .iter()
        .filter(|end| !matches!(end, StackEnd::Root | StackEnd::NoUserStack));
    let mut cuts: Vec<_> = ends
        .map(|&end| (end, tally.ending(end)))
        .filter(|&(_, amount)| amount > 0)
        .collect();
    cuts.sort_by_key(|&(_, amount)| std::cmp::Reverse(amount));
    cuts
}

/// How many stacks are whole, why the rest are not, and which binaries were missed.
pub fn stack_lines(summary: &Summary, most_binaries: usize) -> Vec<String> {
    let (stacks, mut lines) = (&summary.stacks, Vec::new());
    let (whole, all) = (stacks.ending(StackEnd::Root), stacks.user_stacks());
    if all > 0 {
        let inferred = match stacks.inferred() {
            0 => String::new(),
            inferred => format!(", {} of them inferred", HumanCount(inferred)),
        };
        let share = percent(whole, all);
        lines.push(format!(
            "Stacks: {share} whole ({} of {}{inferred})",
            HumanCount(whole),
            count(all, "user stack")
        ));
    }
    lines.extend(
        cuts(stacks)
            .into_iter()
            .map(|(end, cut)| format!("  {} cut: {}", HumanCount(cut), end.describe())),
    );
    if let without @ 1.. = stacks.ending(StackEnd::NoUserStack) {
        lines.push(format!(
            "Kernel only: {} (idle, kernel threads, exec and exit)",
            count(without, "sample")
        ));
    }
    if !summary.missing.is_empty() {
        lines.push("Missing binaries:".into());
    }
    for missing in summary.missing.iter().take(most_binaries) {
        lines.push(format!(
            "  {}: {} ({})",
            count(missing.samples, "sample"),
            quoted(&missing.path),
            missing.reason
        ));
    }
    if let more @ 1.. = summary.missing.len().saturating_sub(most_binaries) {
        lines.push(format!("  and {more} more"));
    }
    if summary.malformed > 0 {
        lines.push(format!(
            "Dropped: {} that could not be decoded or encoded",
            count(summary.malformed, "record")
        ));
    }
    lines
}

pub fn warn_of_omissions(written: &Written) {
    for feature in &written.omitted {
        warn(format_args!(
            "the header feature {feature} is too large for a pipe, and was left out"
        ));
    }
}

pub fn late(records: u64) -> Option<String> {
    (records > 0).then(|| {
        format!(
            "{} came too late to be put in time order",
            count(records, "record")
        )
    })
}

/// The commands that show a finished recording.
pub fn next_step(path: &Path, summary: &Summary) -> String {
    let input = if path == Path::new("perf.data") {
        String::new()
    } else {
        format!(" -i {}", quoted(path))
    };
    let depth = match summary.longest_chain {
        depth if depth > PERF_MAX_STACK => format!(" --max-stack {depth}"),
        _ => String::new(),
    };
    format!("Next: prec report{input}   or   perf report{input}{depth}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_all_is_100_percent_and_only_nothing_is_0() {
        assert_eq!(percent(999_999, 1_000_000), "99.99%");
        assert_eq!(percent(7, 7), "100%");
        assert_eq!(percent(1, 1_000_000), "<0.01%");
        assert_eq!(percent(0, 0), "0.00%");
    }

    #[test]
    fn paths_are_quoted_for_the_shell() {
        assert_eq!(quoted(Path::new("out/a.data")), "out/a.data");
        assert_eq!(quoted(Path::new("it's here")), r"'it'\''s here'");
    }
}
