//! When, and on which CPUs, a waiting thread could have run.

use std::ops::Range;
use std::time::Duration;

use prec_format::CpuHolder;
use prec_util::time::Timestamp;

use crate::scheduler::Scheduler;

/// A thread that has given up its CPU can be woken before the record of its switch, by up to this.
const MAX_EARLY_WAKEUP: Duration = Duration::from_millis(1);
/// A shorter delay is only the cost of a wake-up.
const MIN_HELD: Duration = Duration::from_micros(100);
/// Of one wait. The time before an earlier move gets no holder.
const MAX_MOVES: usize = 8;

#[derive(Default)]
pub(super) struct Queued {
    /// When the current wait got its wake-up.
    pub woken_at: Option<u64>,
    /// The latest wake-up while the thread was still on its CPU. As a rule it then never leaves.
    pub early_wakeup: Option<u64>,
    /// The CPU whose queue it is in, or will join.
    pub cpu: u32,
    /// Each time that it was moved, with the CPU that it left.
    moves: Vec<(u64, u32)>,
    /// Where it was before this time is not known.
    known_since: u64,
}

impl Queued {
    pub fn begin_wait(&mut self, cpu: u32) {
        (self.woken_at, self.cpu) = (None, cpu);
        self.moves.clear();
    }

    pub fn moved(&mut self, time: u64, from: u32, to: u32) {
        if self.moves.len() == MAX_MOVES {
            self.known_since = self.moves.remove(0).0;
        }
        self.moves.push((time, from));
        self.cpu = to;
    }

    /// A wait that began at `since` is over. If no wake-up came in it and none was missed, an early
    /// one has ended it.
    pub fn adopt_early_wakeup(&mut self, since: u64, scheduler: &Scheduler) {
        let counts = |&time: &u64| {
            since.since(time) <= MAX_EARLY_WAKEUP && scheduler.is_complete_since(time)
        };
        let early = self.early_wakeup.take().filter(counts);
        self.woken_at = self.woken_at.or(early.map(|_| since));
    }

    /// The part of a blocked wait that came after its wake-up.
    pub fn runnable(&self, wait: &Range<u64>) -> u64 {
        (self.woken_at).map_or(0, |it| wait.end.saturating_sub(it.max(wait.start)))
    }

    /// What ran in its place.
    pub fn holders(&self, during: Range<u64>, scheduler: &Scheduler) -> Vec<CpuHolder> {
        if during.end.since(during.start) < MIN_HELD {
            return Vec::new();
        }
        let stays = self.moves.iter().copied().chain([(during.end, self.cpu)]);
        let start = during.start.max(self.known_since);
        scheduler.holders(stays.scan(start, |start, (end, cpu)| {
            let end = end.max(*start).min(during.end);
            Some((cpu, std::mem::replace(start, end)..end))
        }))
    }
}
