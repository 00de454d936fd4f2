//! The lines of a closing summary that `record` and `unwind` share.

use std::path::Path;

use prec_format::{StackEnd, Written};
use prec_pipeline::{Summary, Tally};
use prec_util::human::{counted, number, precise_percent};

use crate::messages::{quoted, warn};

/// perf shows no more of a chain unless it is told to.
const PERF_MAX_STACK: usize = 127;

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
pub fn stack_lines(summary: &Summary, max_binaries: usize) -> Vec<String> {
    let (stacks, mut lines) = (&summary.stacks, Vec::new());
    let (whole, all) = (stacks.ending(StackEnd::Root), stacks.user_stacks());
    if all > 0 {
        let inferred = match stacks.inferred() {
            0 => String::new(),
            inferred => format!(", {} of them inferred", number(inferred)),
        };
        let share = precise_percent(whole, all);
        lines.push(format!(
            "Stacks: {share} whole ({} of {}{inferred})",
            number(whole),
            counted(all, "user stack")
        ));
    }
    lines.extend(
        cuts(stacks)
            .into_iter()
            .map(|(end, cut)| format!("  {} cut: {}", number(cut), end.describe())),
    );
    if let without @ 1.. = stacks.ending(StackEnd::NoUserStack) {
        lines.push(format!(
            "Kernel only: {} (idle, kernel threads, exec and exit)",
            counted(without, "sample")
        ));
    }
    if !summary.missing.is_empty() {
        lines.push("Missing binaries:".into());
    }
    for missing in summary.missing.iter().take(max_binaries) {
        lines.push(format!(
            "  {}: {} ({})",
            counted(missing.samples, "sample"),
            quoted(&missing.path),
            missing.reason
        ));
    }
    if let more @ 1.. = summary.missing.len().saturating_sub(max_binaries) {
        lines.push(format!("  and {more} more"));
    }
    if summary.malformed > 0 {
        lines.push(format!(
            "Dropped: {} that could not be decoded or encoded",
            counted(summary.malformed, "record")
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
            counted(records, "record")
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
