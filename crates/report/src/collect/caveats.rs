//! What a recording lacks or cannot be sure of, in sentences for the user.

use prec_format::{AttrFlags, Event};
use prec_util::human::{counted, duration};
use prec_util::time::nanos;
use rustc_hash::FxHashMap;

use super::collector::{Collector, MAX_STACK_DISTANCE};
use super::events::interval;
use crate::View;

pub(super) fn notes(
    collector: &Collector,
    events: &[Event],
    chosen: &[usize],
    view: View,
) -> Vec<String> {
    let caveats = &collector.caveats;
    let mut notes = caveats.notes.clone();
    if caveats.paused > 0 {
        notes.push(format!(
            "The recording was paused for {}, which counts as neither running nor waiting.",
            duration(caveats.paused)
        ));
    }
    if caveats.lost_records > 0 {
        notes.push(format!(
            "The recorder lost {}, so totals are low and names may be missing. Record with larger rings, such as -m 64M.",
            counted(caveats.lost_records, "record")
        ));
    }
    if caveats.lost_samples > 0 {
        notes.push(format!(
            "The recorder lost {}, so totals are low. Record at a lower rate (-F).",
            counted(caveats.lost_samples, "sample")
        ));
    }
    if caveats.throttled > 0 {
        notes.push(format!(
            "The kernel throttled sampling {}, so totals are low. Record at a lower rate (-F).",
            counted(caveats.throttled, "time")
        ));
    }
    if chosen
        .iter()
        .any(|&i| events[i].attr.flags.contains(AttrFlags::EXCLUDE_KERNEL))
    {
        notes.push("Only user space was sampled, so time in the kernel has no stacks.".into());
    }
    if caveats.uncounted_waits && view != View::Cpu {
        notes.push("perf sums short waits without their number or time: each sum counts as one wait, and is on no timeline.".into());
    }
    if caveats.unspanned_waits > 0 && view != View::Cpu {
        notes.push(format!(
            "This recording does not say when its merged short waits took place, so the stacks of {} of them are placed in time by estimate. A new recording would say.",
            duration(caveats.unspanned_waits)
        ));
    }
    if caveats.distant_waits > 0 && view != View::Cpu {
        notes.push(format!(
            "{} of short waits is shown as unknown, since its stacks may have been taken over {} away.",
            duration(caveats.distant_waits),
            duration(nanos(MAX_STACK_DISTANCE))
        ));
    }
    if let Some(locks) = collector.locks.as_ref().filter(|it| it.unpaired > 0) {
        notes.push(format!(
            "The start of {} for a lock is not on record, and so that time is missing.",
            counted(locks.unpaired, "wait")
        ));
    }
    notes.extend(short_threads(collector, events, chosen));
    if collector.locator.jit.is_ambiguous {
        notes.push("The runtime reused JIT addresses, and the last name of each is shown. A jitdump on CLOCK_MONOTONIC tells them apart.".into());
    }
    if collector.locator.jit.moved_while_live {
        notes.push("The runtime reused JIT addresses while they were sampled, and the last name of each is shown. A report of a recorded file tells them apart.".into());
    }
    notes
}

/// A new thread's timer starts afresh, so the last part of its life, up to one interval, has no
/// sample. The switch records show how much that misses.
fn short_threads(collector: &Collector, events: &[Event], chosen: &[usize]) -> Option<String> {
    /// A thread that runs for more intervals than this loses under a tenth on average.
    const MAX_INTERVALS: u64 = 5;
    let attr = &events[*chosen.first()?].attr;
    let interval =
        interval(attr).filter(|_| attr.is_clock() && attr.flags.contains(AttrFlags::INHERIT))?;
    // Each thread's time by the switch records and by its samples, under all its names.
    let mut threads = FxHashMap::<u32, [u128; 2]>::default();
    for (&thread, &ran) in &collector.ran {
        threads.entry(collector.threads[thread].tid).or_default()[0] += u128::from(ran);
    }
    for (key, totals) in collector.keys.values().iter().zip(&collector.totals) {
        let tid = collector.threads[key.thread].tid;
        if let Some([_, sampled]) = threads
            .get_mut(&tid)
            .filter(|_| chosen.contains(&key.event))
        {
            *sampled += u128::from(totals.period);
        }
    }
    let all: u128 = threads.values().map(|[ran, _]| ran).sum();
    threads.retain(|_, [ran, _]| *ran < u128::from(MAX_INTERVALS) * u128::from(interval));
    let [ran, sampled] = [0, 1].map(|i| threads.values().map(|it| it[i]).sum::<u128>());
    let missed = ran.saturating_sub(sampled);
    let matters = missed >= (3 * u128::from(interval)).max(ran / 10).max(all / 100);
    matters.then(|| {
        format!(
            "Short-lived threads are undercounted: {} ran for {} in all, but their samples cover {}. A thread needs {} on a CPU to get a sample. Record with -a, or at a higher rate (-F).",
            counted(threads.len() as u64, "thread"),
            duration(ran as u64),
            duration(sampled as u64),
            duration(interval)
        )
    })
}
