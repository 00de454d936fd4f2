//! Summing short waits into samples.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use prec_format::WaitNote;
use rustc_hash::FxHashMap;

use super::emit::{Emitter, WaitStack, Waiter};

#[derive(Clone, Copy, Debug)]
pub(super) struct Wait {
    pub start: u64,
    pub end: u64,
    pub preempted: bool,
    /// The part after its wake-up.
    pub runnable: u64,
    /// The part in which the thread that gave it the CPU was being sampled.
    pub delay: u64,
}

impl Wait {
    /// The length that it would have had without that sample.
    pub fn undelayed_length(self) -> u64 {
        self.length().saturating_sub(self.delay)
    }

    pub fn length(self) -> u64 {
        self.end - self.start
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Total {
    pub length: u64,
    pub count: u32,
    pub longest: u64,
    pub runnable: u64,
}

impl From<Wait> for Total {
    fn from(wait: Wait) -> Self {
        Self {
            length: wait.length(),
            count: 1,
            longest: wait.length(),
            runnable: wait.runnable,
        }
    }
}

impl AddAssign for Total {
    fn add_assign(&mut self, other: Self) {
        self.length += other.length;
        self.runnable += other.runnable;
        self.count = self.count.saturating_add(other.count);
        self.longest = self.longest.max(other.longest);
    }
}

/// Which stack some waits get, and on what grounds.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Attribution {
    Own(Arc<WaitStack>),
    /// The stack of a similar wait, in the span or close to it.
    Estimated(Arc<WaitStack>),
    /// The stack of a similar wait at another time.
    Borrowed(Arc<WaitStack>),
    Unknown,
}

/// Waits of one span, summed into the samples that they will become.
#[derive(Default)]
pub(super) struct Merged(FxHashMap<(Attribution, bool), Total>);

impl Merged {
    pub fn add(&mut self, attribution: Attribution, preempted: bool, total: Total) {
        *self.0.entry((attribution, preempted)).or_default() += total;
    }

    /// The stacks that were taken for these waits themselves, not estimated.
    pub fn own_stacks(&self) -> impl Iterator<Item = &WaitStack> {
        self.0.keys().filter_map(|(it, _)| match it {
            Attribution::Own(stack) => Some(&**stack),
            _ => None,
        })
    }

    pub fn write(self, span: Range<u64>, waiter: Waiter, time: u64, out: &mut Emitter<'_>) {
        for ((attribution, preempted), total) in self.0 {
            let mut note = WaitNote::new(total.longest, preempted);
            let stack;
            (stack, note.estimated, note.borrowed) = match &attribution {
                Attribution::Own(stack) => (Some(&**stack), false, false),
                Attribution::Estimated(stack) => (Some(&**stack), true, false),
                Attribution::Borrowed(stack) => (Some(&**stack), true, true),
                Attribution::Unknown => (None, false, false),
            };
            (note.count, note.span) = (total.count, Some((span.start, span.end)));
            note.runnable = total.runnable.min(total.length);
            out.emit(waiter, time, total.length, (note, &[]), stack);
        }
    }
}
