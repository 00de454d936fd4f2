//! A thread's time on run queues by the kernel's own count, which needs no tracepoints.

use std::time::Duration;

use prec_format::{RunQueueTime, Throttling};
use prec_util::time::nanos;

use super::emit::Waiter;
use crate::Live;

/// Less is not worth a record, nor a look at the thread's cgroups.
const MIN_DELAY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct RunDelay {
    /// The thread has run since the last reading, and is in line for another.
    pub is_due: bool,
    /// The first reading and the latest.
    readings: Option<(u64, u64)>,
    /// When those were taken.
    read_at: Option<(u64, u64)>,
    /// For each of its cgroups that has a quota: the first reading's time, and the latest reading.
    quotas: Vec<(u64, Throttling)>,
}

impl RunDelay {
    /// For a thread whose whole life is on record.
    pub fn from_start(time: u64) -> Self {
        Self {
            readings: Some((0, 0)),
            read_at: Some((time, time)),
            ..Self::default()
        }
    }

    pub fn read(&mut self, Waiter { pid, tid, .. }: Waiter, live: &dyn Live) {
        self.is_due = false;
        let Some(delay) = live.run_delay(pid, tid) else {
            return;
        };
        let (first, latest) = self.readings.get_or_insert((delay, delay));
        *latest = delay.max(*latest);
        let now = live.now();
        self.read_at.get_or_insert((now, now)).1 = now;
        if *latest - *first < nanos(MIN_DELAY) {
            return;
        }
        let old = std::mem::take(&mut self.quotas);
        let with_first = |new: Throttling| {
            let known = old.iter().find(|it| it.1.cgroup == new.cgroup);
            (known.map_or(new.time, |it| it.0), new)
        };
        self.quotas = live
            .throttling(pid, tid)
            .into_iter()
            .map(with_first)
            .collect();
        // A thread that is exiting has left its cgroups.
        if self.quotas.is_empty() {
            self.quotas = old;
        }
    }

    /// What was read since the last call, as of `time`. Readings are ahead of the records, and so
    /// the part after that is taken off, at the average rate.
    pub fn take(&mut self, waiter: Waiter, time: u64) -> Option<RunQueueTime> {
        let (first, latest) = self.readings.as_mut()?;
        let mut taken = RunQueueTime::default();
        (taken.pid, taken.tid) = (waiter.pid, waiter.tid);
        taken.time = *latest - *first;
        if let Some((from, to)) = self.read_at.as_mut().filter(|it| it.0 < it.1) {
            let part = time.clamp(*from, *to) - *from;
            taken.time =
                (u128::from(taken.time) * u128::from(part) / u128::from(*to - *from)) as u64;
            *from += part;
        }
        *first += taken.time;
        let throttled = self.quotas.iter_mut().map(|(first, latest)| {
            let mut part = latest.clone();
            part.time = part
                .time
                .saturating_sub(std::mem::replace(first, latest.time));
            part
        });
        taken.throttling = throttled.filter(|it| it.time > 0).max_by_key(|it| it.time);
        (taken.time >= nanos(MIN_DELAY)).then_some(taken)
    }
}
