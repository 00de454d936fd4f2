//! Turns the sums of the chosen events into the entries of a view.

use std::collections::BTreeMap;

use prec_format::{Attr, AttrFlags, Event};

use super::collector::Collector;
use super::events;
use crate::View;
use crate::intern::PathId;
use crate::profile::{Entry, State, TimelineEvent, TimelineEventKind, Totals, Unit};
use crate::wait_kind::WaitKind;

/// The entries of the events `chosen` and, unless the view is [`View::Cpu`], of the waits. Also the
/// timeline, which refers to them. The kind of a blocked wait stays unknown until frames have names.
pub(super) fn entries(
    collector: &Collector,
    events: &[Event],
    view: View,
    chosen: &[usize],
    unit: Unit,
) -> (Vec<Entry>, Vec<TimelineEvent>) {
    let mut entries = Vec::new();
    let mut numbers = Vec::new();
    for (key, &totals) in collector.keys.values().iter().zip(&collector.totals) {
        let is_wait = events[key.event].role().is_waits();
        // The idle task's time is not part of any thread's elapsed time.
        let is_idle = view != View::Cpu && collector.threads[key.thread].tid == 0;
        let kept = !is_idle
            && if is_wait {
                view != View::Cpu
            } else {
                chosen.contains(&key.event)
            };
        numbers.push(kept.then_some(entries.len() as u32));
        let state = match (is_wait, key.preempted) {
            (false, _) => State::Running,
            (true, true) => State::Waiting(WaitKind::Preempted),
            (true, false) => State::Waiting(WaitKind::Unknown),
        };
        let weight = if unit == Unit::Samples {
            totals.count
        } else {
            totals.period
        };
        entries.extend(kept.then_some(Entry {
            thread: key.thread,
            stack: key.stack,
            state,
            note: key.note,
            totals,
            weight,
        }));
    }
    if let (View::Wall, Some(&event)) = (view, chosen.first()) {
        let has_switches = events
            .iter()
            .any(|event| event.attr.flags.contains(AttrFlags::CONTEXT_SWITCH));
        weigh_running(&mut entries, collector, &events[event].attr, has_switches);
    }
    let renumber = |event: &TimelineEvent| {
        let what = match event.what {
            TimelineEventKind::Sample { entry } => TimelineEventKind::Sample {
                entry: numbers[entry as usize]?,
            },
            switch => switch,
        };
        let time = event.time.saturating_sub(collector.window.origin());
        Some(TimelineEvent {
            time,
            what,
            ..*event
        })
    };
    let mut timeline: Vec<_> = collector.timeline.iter().filter_map(renumber).collect();
    // Merged waits are placed last.
    timeline.sort_by_key(|event| event.time);
    (entries, timeline)
}

/// Gives running samples a weight in nanoseconds, so that each thread's sum is what its switch
/// records measured. Time that no sample stands for, as in the kernel without privilege, is not
/// spread over the stacks: it gets an entry of its own.
fn weigh_running(entries: &mut Vec<Entry>, collector: &Collector, attr: &Attr, has_switches: bool) {
    let mut by_thread: BTreeMap<u32, Vec<&mut Entry>> = collector
        .ran
        .keys()
        .map(|&thread| (thread, Vec::new()))
        .collect();
    for entry in entries
        .iter_mut()
        .filter(|entry| entry.state == State::Running)
    {
        by_thread.entry(entry.thread).or_default().push(entry);
    }
    let lossless = collector.caveats.lost_records == 0;
    let sees_all = lossless
        && !attr
            .flags
            .intersects(AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_USER);
    let mut not_sampled = Vec::new();
    for (thread, running) in by_thread {
        let sum = |of: fn(&Totals) -> u64| {
            running
                .iter()
                .fold(0u64, |sum, entry| sum.saturating_add(of(&entry.totals)))
        };
        let (count, period) = (sum(|totals| totals.count), sum(|totals| totals.period));
        let measured = collector.ran.get(&thread).copied().filter(|_| has_switches);
        // Cycles are not a unit of time. Their rate gives an estimate, which a full measurement improves on.
        let by_rate = events::interval(attr).map(|interval| interval.saturating_mul(count));
        let claimed = match attr.is_clock() {
            true => period,
            false if period == 0 => 0,
            false if sees_all => measured.or(by_rate).unwrap_or(0),
            false => by_rate.or(measured).unwrap_or(0),
        };
        let sampled = measured
            .filter(|_| lossless)
            .map_or(claimed, |measured| claimed.min(measured));
        for entry in running {
            entry.weight = (u128::from(entry.totals.period) * u128::from(sampled)
                / u128::from(period.max(1))) as u64;
        }
        if let weight @ 1.. = measured.unwrap_or(0).saturating_sub(sampled) {
            let (stack, totals) = (PathId::EMPTY, Totals::default());
            not_sampled.push(Entry {
                thread,
                stack,
                state: State::NotSampled,
                note: None,
                totals,
                weight,
            });
        }
    }
    entries.extend(not_sampled);
}
