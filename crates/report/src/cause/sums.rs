//! Totals by some key, with the times of their parts if a timeline is wanted.

use std::hash::Hash;

use crate::intern::Interner;
use crate::profile::{TimelineEvent, TimelineEventKind, Totals};

pub(crate) struct Sums<K> {
    keys: Interner<K>,
    totals: Vec<Totals>,
    /// Its events refer to the keys by their numbers.
    pub timeline: Option<Vec<TimelineEvent>>,
}

impl<K: Eq + Hash + Copy> Sums<K> {
    pub fn new(has_timeline: bool) -> Self {
        Self {
            keys: Interner::default(),
            totals: Vec::new(),
            timeline: has_timeline.then(Vec::new),
        }
    }

    /// `when` is an end and a length. Returns the key's number.
    pub fn add(&mut self, key: K, totals: Totals, when: Option<(u64, u64)>) -> u32 {
        let entry = self.keys.intern(key);
        self.totals
            .resize_with(self.keys.values().len(), Totals::default);
        self.totals[entry as usize] += totals;
        if let (Some(timeline), Some((time, length))) = (&mut self.timeline, when) {
            let what = TimelineEventKind::Sample { entry };
            timeline.push(TimelineEvent { time, length, what });
        }
        entry
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = (K, Totals)> {
        (self.keys.values().iter().copied()).zip(self.totals.iter().copied())
    }
}
