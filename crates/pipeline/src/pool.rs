//! Sharing walks out among threads.

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::walk::{Job, Run, Walker};

/// Waking a thread, with its cold caches, costs about as much as this many walks.
const MIN_WALKS_PER_THREAD: usize = 256;
/// The registers and the innermost frames of the next sample load while this one is walked.
const PREFETCHED_BYTES: usize = 2560;

/// The walkers, and threads for all but the first. Threads start only when the load needs them.
pub(crate) struct Pool {
    walkers: Vec<Walker>,
    threads: Option<ThreadPool>,
    max_threads: usize,
    jobs_per_walker: usize,
}

impl Pool {
    /// `max_threads` includes the caller's.
    pub fn new(max_threads: usize) -> Self {
        Self {
            walkers: Vec::new(),
            threads: None,
            max_threads: max_threads.max(1),
            jobs_per_walker: 1,
        }
    }

    /// Fills in the outcome of every job. The result is the same however they are shared out.
    pub fn walk(&mut self, run: Run<'_>, jobs: &mut [Job]) {
        self.walkers.iter_mut().for_each(|it| it.frames.clear());
        let walks = jobs.len();
        self.jobs_per_walker = self.for_each_share(jobs, walks, |walker, jobs| {
            for number in 0..jobs.len() {
                if let Some(next) = jobs.get(number + 1) {
                    run.records.prefetch(next.index, PREFETCHED_BYTES);
                }
                walker.run_job(run, &mut jobs[number]);
            }
        });
    }

    /// The user frames of the `number`th job of the last [`walk`](Self::walk).
    pub fn frames(&self, number: usize, job: &Job) -> &[u64] {
        &self.walkers[number / self.jobs_per_walker].frames[job.outcome.frames.clone()]
    }

    /// Does `work` on every item, which in all costs about as much as that many `walks`.
    pub fn for_each<T: Send>(
        &mut self,
        items: &mut [T],
        walks: usize,
        work: impl Fn(&mut Walker, &mut T) + Sync,
    ) {
        self.for_each_share(items, walks, |walker, share| {
            share.iter_mut().for_each(|item| work(walker, item))
        });
    }

    /// Each walker takes a share of consecutive items, and this returns how many.
    fn for_each_share<T: Send>(
        &mut self,
        items: &mut [T],
        walks: usize,
        work: impl Fn(&mut Walker, &mut [T]) + Sync,
    ) -> usize {
        let wanted = (walks / MIN_WALKS_PER_THREAD).min(items.len());
        let threads = self.grow(wanted.clamp(1, self.max_threads));
        let share_size = items.len().div_ceil(threads).max(1);
        let mut shares = self.walkers.iter_mut().zip(items.chunks_mut(share_size));
        let run = |(walker, share): (&mut Walker, &mut [T])| work(walker, share);
        match &self.threads {
            Some(pool) if threads > 1 => pool.in_place_scope(|scope| {
                let own = shares.next();
                shares.for_each(|share| scope.spawn(|_| run(share)));
                own.map(run);
            }),
            _ => shares.for_each(run),
        }
        share_size
    }

    /// Returns how many of the `wanted` threads there are.
    fn grow(&mut self, wanted: usize) -> usize {
        let count = |pool: &Option<ThreadPool>| {
            1 + pool.as_ref().map_or(0, ThreadPool::current_num_threads)
        };
        if count(&self.threads) < wanted {
            // A pool cannot grow, so the next is made with room to spare.
            let others = wanted.next_power_of_two().min(self.max_threads) - 1;
            let builder = ThreadPoolBuilder::new().thread_name(|_| "prec-unwind".into());
            match builder.num_threads(others).build() {
                Ok(pool) => self.threads = Some(pool),
                Err(_) => self.max_threads = count(&self.threads),
            }
        }
        let threads = wanted.min(count(&self.threads));
        if self.walkers.len() < threads {
            self.walkers.resize_with(threads, Walker::default);
        }
        threads
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Barrier;
    use std::thread::{self, ThreadId};

    use super::*;

    #[test]
    fn much_work_runs_on_the_same_threads_each_time_and_little_on_the_callers() {
        let mut pool = Pool::new(3);
        let mut threads = |walks, at_once| -> HashSet<ThreadId> {
            let (mut seen, barrier) = ([None; 3], Barrier::new(at_once));
            pool.for_each(&mut seen, walks, |_, slot| {
                barrier.wait();
                *slot = Some(thread::current().id());
            });
            seen.into_iter().flatten().collect()
        };
        assert_eq!(
            threads(MIN_WALKS_PER_THREAD, 1),
            [thread::current().id()].into()
        );
        let first = threads(100 * MIN_WALKS_PER_THREAD, 3);
        assert_eq!(first.len(), 3);
        assert_eq!(threads(100 * MIN_WALKS_PER_THREAD, 3), first);
    }
}
