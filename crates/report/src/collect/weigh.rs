//! Turns the sums of the chosen events into the entries of a view.

use std::collections::BTreeMap;

use prec_format::{Attr, AttrFlags, Event};

use super::collector::{Collector, Key};
use super::events;
use crate::View;
use crate::intern::PathId;
use crate::profile::{Entry, State, TimelineEvent, TimelineEventKind, Totals, Unit};
use crate::tracks::Row;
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
                !matches!(view, View::Cpu | View::KernelLocks)
            } else {
                chosen.contains(&key.event)
            };
        numbers.push(kept.then_some(entries.len() as u32));
        let weight = if unit == Unit::Samples {
            totals.count
        } else {
            totals.period
        };
        entries.extend(kept.then(|| Entry {
            totals,
            weight,
            ..entry_of(key, events)
        }));
    }
    if let (View::Wall, Some(&event)) = (view, chosen.first()) {
        let has_switches = events
            .iter()
            .any(|event| event.attr.flags.contains(AttrFlags::CONTEXT_SWITCH));
        let time = RunningTime::new(Some(&events[event].attr), collector);
        weigh_running(&mut entries, collector, &time, has_switches);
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

/// An entry without weight.
pub(super) fn entry_of(key: &Key, events: &[Event]) -> Entry {
    Entry {
        thread: key.thread,
        stack: key.stack,
        state: match events[key.event].role().is_waits() {
            false => State::Running,
            true if key.preempted => State::Waiting(WaitKind::Preempted),
            true if key.runnable => State::Waiting(WaitKind::Runnable),
            true => State::Waiting(WaitKind::Unknown),
        },
        note: key.note,
        totals: Totals::default(),
        weight: 0,
    }
}

/// Tells how much running time the samples of an event stand for.
#[derive(Clone, Debug)]
pub(crate) struct RunningTime {
    /// The nanoseconds between the samples of a busy thread.
    pub interval: Option<u64>,
    pub is_clock: bool,
    pub is_lossless: bool,
    /// No mode is left out.
    pub sees_all: bool,
}

impl RunningTime {
    pub(super) fn new(attr: Option<&Attr>, collector: &Collector) -> Self {
        let excluded = AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_USER;
        Self {
            interval: attr.and_then(events::interval),
            is_clock: attr.is_some_and(Attr::is_clock),
            is_lossless: collector.caveats.lost_records == 0,
            sees_all: attr.is_some_and(|it| !it.flags.intersects(excluded)),
        }
    }

    /// The nanoseconds for these `samples`, where the switch records have `measured` that many.
    pub fn sampled(&self, samples: Totals, measured: Option<u64>) -> u64 {
        // Cycles are not a unit of time. Their rate gives an estimate, which a full measurement improves on.
        let by_rate = self.interval.map(|it| it.saturating_mul(samples.count));
        let claimed = match self.is_clock {
            true => samples.period,
            false if samples.period == 0 => 0,
            false if self.is_lossless && self.sees_all => measured.or(by_rate).unwrap_or(0),
            false => by_rate.or(measured).unwrap_or(0),
        };
        let limit = measured.filter(|_| self.is_lossless);
        limit.map_or(claimed, |measured| claimed.min(measured))
    }
}

/// Gives running samples a weight in nanoseconds, so that each thread's sum is what its switch
/// records measured. Time that no sample stands for, as in the kernel without privilege, is not
/// spread over the stacks: it gets an entry of its own.
fn weigh_running(
    entries: &mut Vec<Entry>,
    collector: &Collector,
    time: &RunningTime,
    has_switches: bool,
) {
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
    let mut not_sampled = Vec::new();
    for (thread, running) in by_thread {
        let mut all = Totals::default();
        running.iter().for_each(|entry| all += entry.totals);
        let measured = collector.ran.get(&thread).copied().filter(|_| has_switches);
        let (sampled, period) = (time.sampled(all, measured), all.period);
        for entry in running {
            entry.weight = (u128::from(entry.totals.period) * u128::from(sampled)
                / u128::from(period.max(1))) as u64;
        }
        if let weight @ 1.. = measured.unwrap_or(0).saturating_sub(sampled) {
            let entry = Row::ran(thread, PathId::EMPTY).entry;
            not_sampled.push(Entry { weight, ..entry });
        }
    }
    entries.extend(not_sampled);
}
