//! One thread's short waits, gathered so that a storm does not fill the file.
//!
//! They are written span by span. In a storm most have no stack: their total is exact, and an
//! [`Estimator`] shares it out.

use std::ops::Range;
use std::sync::Arc;

use super::emit::{Emitter, WaitStack, Waiter};
use super::estimate::Estimator;
use super::merge::{Attribution, Merged, Wait};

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
        self.merged.own_stacks().chain(self.estimator.stacks())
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
