//! What a recording lacks or cannot be sure of, in sentences for the user.

use prec_format::{AttrFlags, Event};

use super::collector::Collector;
use crate::View;
use crate::words::counted;

pub(super) fn doubts(
    collector: &Collector<'_>,
    events: &[Event],
    chosen: &[usize],
    view: View,
) -> Vec<String> {
    let gaps = &collector.gaps;
    let mut notes = Vec::new();
    let lost = [(gaps.lost_records, "record"), (gaps.lost_samples, "sample")];
    let lost: Vec<_> = lost
        .iter()
        .filter(|(count, _)| *count > 0)
        .map(|&(count, noun)| counted(count, noun))
        .collect();
    if !lost.is_empty() {
        notes.push(format!(
            "The recorder lost {}, so totals are low. Record at a lower rate (-F).",
            lost.join(" and ")
        ));
    }
    if gaps.throttled > 0 {
        notes.push(format!(
            "The kernel throttled sampling {}, so totals are low. Record at a lower rate (-F).",
            counted(gaps.throttled, "time")
        ));
    }
    if chosen
        .iter()
        .any(|&i| events[i].attr.flags.contains(AttrFlags::EXCLUDE_KERNEL))
    {
        notes.push("Only user space was sampled, so time in the kernel has no stacks.".into());
    }
    if gaps.uncounted_waits && view != View::Cpu {
        notes.push("perf sums short waits without their number or time: each sum counts as one wait, and is on no timeline.".into());
    }
    if collector.locator.ambiguous_jit {
        notes.push("The runtime reused JIT addresses, and the last name of each is shown. A jitdump on CLOCK_MONOTONIC tells them apart.".into());
    }
    notes
}
