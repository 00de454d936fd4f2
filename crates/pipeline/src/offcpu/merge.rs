//! One thread's short waits, gathered so that a storm does not fill the file.
//!
//! They are written span by span. In a storm most have no stack: their total is exact, and an
//! [`Estimator`] shares it out.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use prec_format::WaitNote;
use rustc_hash::FxHashMap;

use super::emit::{Emitter, WaitStack, Waiter};
use super::estimate::Estimator;

#[derive(Clone, Copy, Debug)]
pub(super) struct Wait {
    pub start: u64,
    pub end: u64,
    pub preempted: bool,
}

impl Wait {
    pub fn length(self) -> u64 {
        self.end - self.start
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Total {
    pub length: u64,
    pub count: u32,
    pub longest: u64,
}

impl From<Wait> for Total {
    fn from(wait: Wait) -> Self {
        Self {
            length: wait.length(),
            count: 1,
            longest: wait.length(),
        }
    }
}

impl AddAssign for Total {
    fn add_assign(&mut self, other: Self) {
        self.length += other.length;
        self.count = self.count.saturating_add(other.count);
        self.longest = self.longest.max(other.longest);
    }
}

/// Which stack some waits get, and on what grounds.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Attribution {
    Own(Arc<WaitStack>),
    /// That of a like wait, in the span or close to it.
    Estimated(Arc<WaitStack>),
    /// That of a like wait at another time.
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

    fn write(self, span: Range<u64>, waiter: Waiter, time: u64, out: &mut Emitter<'_>) {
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
            out.emit(waiter, time, total.length, note, stack);
        }
    }
}

#[derive(Default)]
pub(super) struct ShortWaits {
    /// From the start of the first wait since the last flush to the end of the latest.
    span: Option<Range<u64>>,
    merged: Merged,
    estimator: Estimator,
}

impl ShortWaits {
    pub fn add(&mut self, wait: Wait, stack: Option<Arc<WaitStack>>) {
        let span = self.span.get_or_insert(wait.start..wait.end);
        span.end = span.end.max(wait.end);
        match stack {
            Some(stack) => self
                .merged
                .add(Attribution::Own(stack), wait.preempted, wait.into()),
            None => self.estimator.add_unsampled(wait),
        }
    }

    /// Takes note of a wait that was sampled by chance, which took `cost` nanoseconds.
    pub fn add_example(&mut self, wait: Wait, stack: Arc<WaitStack>, cost: u64) {
        self.estimator.add_example(wait, stack, cost);
    }

    pub fn is_empty(&self) -> bool {
        self.span.is_none() && self.estimator.is_empty()
    }

    /// The stacks that are yet to be written, or may be again.
    pub fn stacks(&self) -> impl Iterator<Item = &WaitStack> {
        let own = self.merged.0.keys().filter_map(|(it, _)| match it {
            Attribution::Own(stack) => Some(&**stack),
            _ => None,
        });
        own.chain(self.estimator.stacks())
    }

    /// Writes the current span, and what was held back of earlier ones if it is ready. With
    /// `everything`, no wait and no stack is kept.
    pub fn flush(&mut self, waiter: Waiter, time: u64, everything: bool, out: &mut Emitter<'_>) {
        let span = self.span.take().unwrap_or(time..time);
        let mut merged = std::mem::take(&mut self.merged);
        self.estimator.close_span(span.clone(), &mut merged);
        while let Some((span, held)) = self.estimator.release(time, everything) {
            held.write(span, waiter, time, out);
        }
        merged.write(span, waiter, time, out);
        self.estimator.expire(time, everything);
    }
}
