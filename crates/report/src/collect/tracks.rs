//! Turns what the collector has logged into the page's rows and events.

use std::ops::Range;

use prec_format::Event as PerfEvent;
use rustc_hash::FxHashMap;

use super::collector::{Collector, Key, unknown};
use super::weigh::entry_of;
use crate::intern::{Interner, PathId};
use crate::profile::{Entry, State};
use crate::tracks::{Event, Role, Row};
use crate::wait_kind::WaitKind;

/// Everything with its time, in the order in which it came.
#[derive(Default)]
pub(super) struct Log {
    /// Their rows are the collector's keys.
    pub sampled: Vec<Event>,
    /// Their rows are threads.
    pub ran: Vec<Event>,
    pub switched: Vec<Switched>,
}

/// A thread's waits of one kind that have no sample of their own.
pub(super) struct Switched {
    pub thread: u32,
    pub preempted: bool,
    /// Some of its waits have samples.
    pub is_followed: bool,
    pub waits: Vec<Range<u64>>,
}

/// The rows of the samples of the events `chosen`, of the waits and of the switches.
pub(super) fn rows(
    collector: &mut Collector,
    events: &[PerfEvent],
    chosen: &[usize],
) -> Option<(Vec<Row>, Vec<Event>)> {
    let log = collector.log.take()?;
    let (mut rows, mut all) = (Vec::new(), Vec::new());
    let add = |rows: &mut Vec<Row>, row| {
        rows.push(row);
        rows.len() as u32 - 1
    };
    let mut ran = FxHashMap::default();
    for event in log.ran {
        let row = || add(&mut rows, Row::ran(event.row, PathId::EMPTY));
        let row = *ran.entry(event.row).or_insert_with(row);
        all.push(Event { row, ..event });
    }
    let mut switched = FxHashMap::default();
    for Switched {
        thread,
        preempted,
        is_followed,
        waits,
    } in log.switched
    {
        let kind = if preempted {
            WaitKind::Preempted
        } else {
            WaitKind::Unknown
        };
        let entry = Entry {
            state: State::Waiting(kind),
            ..entry_of(&unknown(0, thread, preempted), events)
        };
        let role = if is_followed {
            Role::Switched
        } else {
            Role::Unsampled
        };
        let state = State::Waiting(WaitKind::Runnable);
        let runnable = Row::new(
            Entry {
                state,
                ..entry.clone()
            },
            Role::Wait,
            None,
        );
        let runnable = (is_followed && !preempted).then(|| add(&mut rows, runnable));
        let row = add(&mut rows, Row::new(entry, role, runnable));
        switched.insert((collector.threads[thread].tid, preempted), row);
        all.extend(waits.iter().map(|it| Event::during(row, it)));
    }
    let (place_of, mut sights) = (|key: &Key| (key.thread, key.stack), Interner::default());
    for event in log
        .sampled
        .iter()
        .filter(|it| it.flags & Event::MERGED != 0)
    {
        sights.intern(place_of(&collector.keys[event.row]));
    }
    let keys = collector.keys.values().iter().zip(&collector.totals);
    let of_key = keys.map(|(key, &totals)| {
        let (role, group) = match events[key.event].role().is_waits() {
            true => (
                Role::Wait,
                switched.get(&(collector.threads[key.thread].tid, key.preempted)),
            ),
            false if chosen.contains(&key.event) => (Role::Sample, ran.get(&key.thread)),
            false => return None,
        };
        let entry = Entry {
            totals,
            ..entry_of(key, events)
        };
        let sight = sights.find(&place_of(key)).filter(|_| role == Role::Wait);
        Some(add(
            &mut rows,
            Row {
                sight,
                ..Row::new(entry, role, group.copied())
            },
        ))
    });
    let of_key: Vec<_> = of_key.collect();
    let sampled = log.sampled.into_iter();
    all.extend(sampled.filter_map(|it| {
        Some(Event {
            row: of_key[it.row as usize]?,
            ..it
        })
    }));
    Some((rows, all))
}
