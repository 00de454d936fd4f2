//! Grouping waits by kind and length.
//!
//! A program's waits often have nearly one length, and a sample changes that length a little. A fixed
//! boundary there would put the waits in one class and their samples in the next. So waits are counted
//! in narrow bins, and classes end where the fewest waits are.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// Waits of one kind whose lengths differ by about a twentieth at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Bin {
    pub preempted: bool,
    step: u32,
}

impl Bin {
    const STEPS_PER_DOUBLING: u32 = 16;
    /// Added to each length, so that no class is narrower than the 2 µs by which cold caches can
    /// lengthen a sampled wait.
    const OFFSET: u64 = 8192;

    pub fn of(length: u64, preempted: bool) -> Self {
        let length = length + Self::OFFSET;
        let shift = length.ilog2() - Self::STEPS_PER_DOUBLING.ilog2();
        let step = shift * Self::STEPS_PER_DOUBLING + (length >> shift) as u32;
        Self { preempted, step }
    }

    /// The nanoseconds from its shortest wait to its longest.
    pub fn width(self) -> u64 {
        1 << (self.step / Self::STEPS_PER_DOUBLING - 1)
    }

    fn plus(self, steps: i32) -> Self {
        let step = self.step.saturating_add_signed(steps);
        Self { step, ..self }
    }

    /// Itself and the two bins on each side.
    pub fn vicinity(self) -> RangeInclusive<Self> {
        self.plus(-2)..=self.plus(2)
    }
}

/// Adjacent bins, whose waits usually differ in length by about a fifth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Class {
    pub first: Bin,
    last: Bin,
}

impl Class {
    /// Classes that hold each bin of `counts` once.
    pub fn partition(counts: &BTreeMap<Bin, u64>) -> Vec<Self> {
        let near_end = |last: &Bin| {
            let count = |steps| counts.get(&last.plus(steps)).copied().unwrap_or(0);
            4 * (count(0) + count(1)) + count(-1) + count(2)
        };
        let mut classes = Vec::<Self>::new();
        for &bin in counts.keys() {
            let mut first = bin.plus(-2);
            match classes.last() {
                Some(it) if bin <= it.last => continue,
                Some(it) => first = first.max(it.last.plus(1)),
                None => {}
            }
            // The first of equals is taken, which centres a bin that is alone.
            let ends = [2, 3, 1, 4, 5].map(|steps| bin.plus(steps));
            let last = ends.into_iter().min_by_key(near_end).unwrap_or(bin);
            classes.push(Self { first, last });
        }
        classes
    }

    pub fn bins(self) -> RangeInclusive<Bin> {
        self.first..=self.last
    }

    /// The bins from half its length to twice.
    pub fn neighbours(self) -> RangeInclusive<Bin> {
        let steps = Bin::STEPS_PER_DOUBLING as i32;
        self.first.plus(-steps)..=self.last.plus(steps)
    }

    /// How many steps `bin` lies outside it.
    pub fn distance(self, bin: Bin) -> u32 {
        (bin.step).abs_diff(bin.step.clamp(self.first.step, self.last.step))
    }
}
