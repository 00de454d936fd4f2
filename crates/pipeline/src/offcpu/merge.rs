//! One thread's short waits, gathered so that a storm does not fill the file.
//!
//! In a storm most waits get no stack. Their total is exact, and it is shared out among the stacks
//! of those that were sampled by chance, in proportion to how long these waited. Only waits of one
//! thread, kind and order of length stand for each other; with no example, the time stays unknown.

use prec_format::WaitNote;

use super::emit::{Emitter, WaitStack, Waiter};

/// The upper bounds of the classes of length. A longer wait is read from /proc, never estimated.
const CLASSES: [u64; 3] = [100_000, 1_000_000, 8_000_000];
/// With fewer examples than this, time is held back in the hope of more.
const ENOUGH_EXAMPLES: u32 = 16;
const LONGEST_HOLD: u64 = 2_000_000_000;

#[derive(Clone, Copy, Debug, Default)]
struct Total {
    length: u64,
    count: u32,
    longest: u64,
}

impl Total {
    fn add(&mut self, length: u64) {
        self.length += length;
        self.count = self.count.saturating_add(1);
        self.longest = self.longest.max(length);
    }

    fn note(self, preempted: bool, estimated: bool) -> WaitNote {
        let mut note = WaitNote::new(self.longest, preempted);
        (note.estimated, note.count) = (estimated, self.count);
        note
    }
}

/// Totals by stack. A thread waits in few places, and the order of writing should not vary.
#[derive(Default)]
struct ByStack(Vec<(WaitStack, Total)>);

impl ByStack {
    /// Bounds the search where dumps, which rarely repeat, stand in for chains.
    const LOOK_BACK: usize = 32;

    fn add(&mut self, stack: WaitStack, length: u64) {
        let mut recent = self.0.iter_mut().rev().take(Self::LOOK_BACK);
        if let Some((_, total)) = recent.find(|(known, _)| *known == stack) {
            return total.add(length);
        }
        self.0.push((
            stack,
            Total {
                length,
                count: 1,
                longest: length,
            },
        ));
    }
}

/// Waits of one kind and class that have no stack, and the examples that stand for them.
struct Pool {
    preempted: bool,
    class: usize,
    since: u64,
    unsampled: Total,
    examples: ByStack,
}

impl Pool {
    fn is_ripe(&self, time: u64) -> bool {
        let examples: u32 = self.examples.0.iter().map(|(_, total)| total.count).sum();
        examples >= ENOUGH_EXAMPLES || time.saturating_sub(self.since) >= LONGEST_HOLD
    }

    fn share_out(self, waiter: Waiter, time: u64, out: &mut Emitter<'_>) {
        let mut left = self.unsampled;
        let totals = || self.examples.0.iter().map(|(_, total)| total);
        let mut weight: u64 = totals().map(|it| it.length).sum();
        let mut examples: u64 = totals().map(|it| u64::from(it.count)).sum();
        // Each share is of what is left, so that the last takes the remainder and nothing is lost.
        let part = |whole: u64, share: u64, of: u64| {
            (u128::from(whole) * u128::from(share) / u128::from(of.max(1))) as u64
        };
        for (stack, example) in &self.examples.0 {
            let length = part(left.length, example.length, weight);
            let count = part(left.count.into(), example.count.into(), examples) as u32;
            let share = Total {
                length,
                count,
                longest: example.longest.min(length),
            };
            out.emit(
                waiter,
                time,
                length,
                share.note(self.preempted, true),
                Some(stack),
            );
            (left.length, left.count) = (left.length - length, left.count - count);
            (weight, examples) = (weight - example.length, examples - u64::from(example.count));
        }
        out.emit(
            waiter,
            time,
            left.length,
            left.note(self.preempted, false),
            None,
        );
    }
}

#[derive(Default)]
pub(super) struct ShortWaits {
    /// Waits that have their own stack: blocked, then preempted.
    exact: [ByStack; 2],
    pools: Vec<Pool>,
}

impl ShortWaits {
    pub fn add(&mut self, stack: WaitStack, length: u64, preempted: bool) {
        self.exact[usize::from(preempted)].add(stack, length);
    }

    /// Returns false if the wait is too long to be estimated.
    pub fn add_unsampled(&mut self, length: u64, preempted: bool, time: u64) -> bool {
        self.pool(length, preempted, time)
            .map(|pool| pool.unsampled.add(length))
            .is_some()
    }

    pub fn add_example(&mut self, stack: &WaitStack, length: u64, preempted: bool, time: u64) {
        if let Some(pool) = self.pool(length, preempted, time) {
            pool.examples.add(stack.clone(), length);
        }
    }

    fn pool(&mut self, length: u64, preempted: bool, time: u64) -> Option<&mut Pool> {
        let class = CLASSES.iter().position(|&bound| length < bound)?;
        let known = self
            .pools
            .iter()
            .position(|it| it.class == class && it.preempted == preempted);
        let index = known.unwrap_or_else(|| {
            let (unsampled, examples) = Default::default();
            self.pools.push(Pool {
                preempted,
                class,
                since: time,
                unsampled,
                examples,
            });
            self.pools.len() - 1
        });
        self.pools.get_mut(index)
    }

    pub fn is_empty(&self) -> bool {
        self.pools.is_empty() && self.exact.iter().all(|it| it.0.is_empty())
    }

    /// Writes the exact totals, and the pools that are ripe or, with `everything`, all of them.
    pub fn flush(&mut self, waiter: Waiter, time: u64, everything: bool, out: &mut Emitter<'_>) {
        for (by_stack, preempted) in self.exact.iter_mut().zip([false, true]) {
            for (stack, total) in by_stack.0.drain(..) {
                out.emit(
                    waiter,
                    time,
                    total.length,
                    total.note(preempted, false),
                    Some(&stack),
                );
            }
        }
        for pool in self
            .pools
            .extract_if(.., |pool| everything || pool.is_ripe(time))
        {
            pool.share_out(waiter, time, out);
        }
    }
}
