//! What the drains tell the sampler of blocked threads about each thread.

use std::time::Duration;

use prec_format::Switch;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

/// A wait that has lasted this long is likely to last until it has been read.
pub(crate) const MIN_WAIT: Duration = Duration::from_millis(1);

/// When each thing last happened to a thread; 0 for never.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ThreadActivity {
    pub pid: i32,
    switched_in: u64,
    sampled: u64,
    /// Sampled with the frames of its language runtime.
    captured: u64,
    pub blocked: u64,
    pub exited: u64,
}

impl ThreadActivity {
    pub fn merge(&mut self, other: Self) {
        self.pid = other.pid;
        self.switched_in = self.switched_in.max(other.switched_in);
        self.sampled = self.sampled.max(other.sampled);
        self.captured = self.captured.max(other.captured);
        self.blocked = self.blocked.max(other.blocked);
        self.exited = self.exited.max(other.exited);
    }

    pub fn lacks_stack(self) -> bool {
        self.blocked > self.switched_in && self.sampled <= self.switched_in
    }

    pub fn lacks_capture(self) -> bool {
        self.blocked > self.switched_in && self.captured <= self.switched_in
    }
}

/// What a drain saw in one pass.
#[derive(Default)]
pub(crate) struct Activity {
    pub as_of: u64,
    /// Switch records were lost until then, so any thread may have blocked unnoticed.
    pub gap_ended: Option<u64>,
    pub threads: FxHashMap<i32, ThreadActivity>,
    /// Switches by CPU and thread, only for the CPUs that the drain has inserted. They are never sent.
    pub switch_counts: FxHashMap<u32, FxHashMap<i32, u64>>,
    /// When the latest wait will be old enough to be read.
    readable_at: u64,
}

impl Activity {
    /// Takes what was collected until `time`.
    pub fn take(&mut self, time: u64) -> Self {
        self.as_of = time;
        Self {
            as_of: time,
            gap_ended: self.gap_ended.take(),
            threads: std::mem::take(&mut self.threads),
            ..Self::default()
        }
    }

    /// Empty reports follow the others, until one has shown that the latest wait is still going on.
    pub fn needs_report(&self) -> bool {
        !self.threads.is_empty() || self.gap_ended.is_some() || self.as_of < self.readable_at
    }

    fn thread(&mut self, pid: i32, tid: i32) -> &mut ThreadActivity {
        self.threads.entry(tid).or_insert(ThreadActivity {
            pid,
            ..ThreadActivity::default()
        })
    }

    pub fn switched(&mut self, switch: &Switch) {
        let (at, is_blocked) = (switch.trailer, !switch.is_preempted());
        if let Some(counts) = self
            .switch_counts
            .get_mut(&at.cpu)
            .filter(|_| switch.is_out())
        {
            *counts.entry(at.tid).or_default() += 1;
        }
        let thread = self.thread(at.pid, at.tid);
        if !switch.is_out() {
            thread.switched_in = thread.switched_in.max(at.time);
        } else if is_blocked {
            thread.blocked = thread.blocked.max(at.time);
            self.readable_at = self.readable_at.max(at.time.plus(MIN_WAIT));
        }
    }

    pub fn sampled(&mut self, pid: i32, tid: i32, time: u64) {
        let thread = self.thread(pid, tid);
        thread.sampled = thread.sampled.max(time);
    }

    pub fn captured(&mut self, pid: i32, tid: i32, time: u64) {
        let thread = self.thread(pid, tid);
        thread.captured = thread.captured.max(time);
    }

    pub fn exited(&mut self, pid: i32, tid: i32, time: u64) {
        self.thread(pid, tid).exited = time;
    }
}

#[cfg(test)]
mod tests {
    use prec_format::{Trailer, misc};

    use super::*;

    #[test]
    fn reports_go_on_until_a_wait_is_old_enough_to_be_read() {
        let mut activity = Activity::default();
        assert!(!activity.needs_report());
        activity.switched(&Switch {
            misc: misc::SWITCH_OUT,
            other: None,
            trailer: Trailer {
                time: 5_000_000,
                ..Trailer::default()
            },
        });
        // A full ring can wake the drain again at once.
        for time in [5_100_000, 5_200_000, 5_900_000, 6_000_000] {
            assert!(activity.needs_report(), "{time}");
            assert_eq!(activity.take(time).as_of, time);
        }
        assert!(!activity.needs_report());
    }
}
