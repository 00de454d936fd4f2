//! What the drains tell the sampler of blocked threads about each thread.

use prec_format::Switch;
use rustc_hash::FxHashMap;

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
}

impl Activity {
    /// Takes what was collected until `time`.
    pub fn take(&mut self, time: u64) -> Self {
        Self {
            as_of: time,
            gap_ended: self.gap_ended.take(),
            threads: std::mem::take(&mut self.threads),
            switch_counts: FxHashMap::default(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.threads.is_empty() && self.gap_ended.is_none()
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
