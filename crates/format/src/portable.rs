//! Rewriting counter values so that every perf derives the right periods from them.

use rustc_hash::FxHashMap;

use crate::{Attr, AttrFlags, Counter, Counters, Event, ReadFormat, Sample, SampleType};

/// Turns the counter values of inherited events, which count per thread, into one running total
/// per id.
///
/// perf takes a member's period to be the difference from the last value with the same id. Before
/// 6.12 it does so across threads, and prints periods near 2^64.
#[derive(Debug, Default)]
pub struct CounterTotals {
    /// By event index: the read format, if the event counts per thread.
    per_thread: Vec<Option<ReadFormat>>,
    /// Each thread's last value for each id.
    last: FxHashMap<i32, FxHashMap<u64, u64>>,
    totals: FxHashMap<u64, u64>,
    counters: Vec<Counter>,
    words: Vec<u64>,
}

fn counts_per_thread(attr: &Attr) -> bool {
    attr.flags.contains(AttrFlags::INHERIT)
        && attr
            .sample_type
            .contains(SampleType::READ | SampleType::TID)
}

impl CounterTotals {
    /// Prepares for samples of `events`, and changes those to the form that must be written: no
    /// inheritance where counters are read, and no LOST field, which perf 5.10 misparses.
    pub fn new(events: &mut [Event]) -> Self {
        let mut totals = Self::default();
        for Event { attr, .. } in events {
            // INHERIT_STAT makes READ records, which have this layout too and are not rewritten.
            if !attr.flags.contains(AttrFlags::INHERIT_STAT) {
                attr.read_format.remove(ReadFormat::LOST);
            }
            let format = counts_per_thread(attr).then_some(attr.read_format);
            attr.flags.set(
                AttrFlags::INHERIT,
                format.is_none() && attr.flags.contains(AttrFlags::INHERIT),
            );
            totals.per_thread.push(format);
        }
        totals
    }

    /// The values to write for `sample`. Samples must come in time order.
    pub fn rewrite<'a>(&'a mut self, sample: &Sample<'a>) -> Counters<'a> {
        let Some(&Some(format)) = self.per_thread.get(sample.event) else {
            return sample.read;
        };
        let last = self.last.entry(sample.tid).or_default();
        self.counters.clear();
        self.counters.extend(sample.read.iter().map(|counter| {
            let before = last.insert(counter.id, counter.value).unwrap_or(0);
            // A count that went back is that of a new thread with a reused tid.
            let gain = counter.value.checked_sub(before).unwrap_or(counter.value);
            let total = self.totals.entry(counter.id).or_default();
            *total = total.wrapping_add(gain);
            Counter {
                value: *total,
                ..counter
            }
        }));
        self.words.clear();
        let counters = self.counters.iter().copied();
        sample
            .read
            .lay_out(counters, format, |word| self.words.push(word));
        Counters::new(format, self.words[..].into())
    }

    /// Forgets a thread. Call it at the FORK that reuses its tid, or well after its EXIT.
    pub fn forget_thread(&mut self, tid: i32) {
        self.last.remove(&tid);
    }
}
