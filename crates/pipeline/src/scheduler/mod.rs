//! Following the scheduler's tracepoints while recording: which task is which, what ran on each CPU,
//! and when they were missing. [`offcpu`](crate::offcpu) ties their wake-ups to its waits.

mod cpu_log;
mod decode;

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use prec_format::{CpuHolder, TaskName};
use rustc_hash::FxHashMap;

use crate::Live;
use cpu_log::CpuLog;
pub(crate) use decode::{Decoder, Hit, KernelTid};

/// Exits go unseen in a storm, so the table is emptied at this size.
const MAX_TASKS: usize = 1 << 18;
/// A wait names this many of the tasks that kept it from a CPU.
const MAX_HOLDERS: usize = 4;

/// Any task on the machine. Its ids are 0 until it has left a CPU, or if our namespace lacks it.
#[derive(Clone, Copy, Default)]
struct Task {
    pid: i32,
    tid: i32,
    name: TaskName,
    /// The name was read from /proc since the task last got a CPU.
    is_name_read: bool,
}

pub(crate) struct Scheduler {
    pub decoder: Decoder,
    /// The index of the wake-ups' event in the output.
    pub event: usize,
    live: Arc<dyn Live>,
    tasks: FxHashMap<KernelTid, Task>,
    cpus: FxHashMap<u32, CpuLog>,
    /// How many CPUs are in a gap, and when the last gap ended.
    gaps: (usize, u64),
}

impl Scheduler {
    pub fn new(decoder: Decoder, event: usize, live: Arc<dyn Live>) -> Self {
        Self {
            decoder,
            event,
            live,
            tasks: FxHashMap::default(),
            cpus: FxHashMap::default(),
            gaps: (0, 0),
        }
    }

    /// The id that the records give a thread.
    pub fn tid(&self, task: KernelTid) -> Option<i32> {
        match self.decoder.has_kernel_tids {
            true => Some(task.0 as i32),
            false => Some(self.tasks.get(&task)?.tid),
        }
    }

    /// `at` is the sample, whose task is the one that leaves.
    pub fn switch(
        &mut self,
        at: &prec_format::Sample<'_>,
        (previous, previous_name): (KernelTid, TaskName),
        (next, next_name): (KernelTid, TaskName),
        has_exited: bool,
    ) {
        if self.tasks.len() >= MAX_TASKS {
            self.tasks.clear();
        }
        let left = self.tasks.entry(previous).or_default();
        // A task that has been reaped has no ids.
        if at.tid > 0 {
            (left.pid, left.tid) = (at.pid, at.tid);
        }
        left.name = previous_name;
        let left = *left;
        if has_exited {
            self.tasks.remove(&previous);
        }
        let came = self.tasks.entry(next).or_default();
        came.is_name_read &= came.name == next_name;
        came.name = next_name;
        let holder = |id, task: Task| match id {
            KernelTid(0) => Default::default(),
            _ => (task.pid, task.name),
        };
        let log = self.cpus.entry(at.cpu).or_default();
        log.switch(at.time, holder(previous, left), holder(next, *came));
    }

    /// The name of a task outside the recording, which may have called exec since it got its CPU.
    pub fn name_of_outsider(&mut self, task: KernelTid, tid: i32) -> TaskName {
        let known = self.tasks.entry(task).or_default();
        if !std::mem::replace(&mut known.is_name_read, true)
            && let Some(name) = (tid > 0).then(|| self.live.thread_name(tid)).flatten()
        {
            known.name = TaskName::new(&name);
        }
        known.name
    }

    /// The tracepoints of a CPU are missing from `time` on, or no longer are.
    pub fn mark_gap(&mut self, cpu: u32, is_start: bool, time: u64) {
        let log = self.cpus.entry(cpu).or_default();
        let open = self.gaps.0 + usize::from(is_start) - usize::from(log.is_in_gap);
        self.gaps = (open, time);
        log.mark_gap(is_start, time);
    }

    /// Whether every wake-up since `time` has been seen.
    pub fn is_complete_since(&self, time: u64) -> bool {
        self.gaps.0 == 0 && self.gaps.1 < time
    }

    /// What ran for longest in these stretches, each on its CPU.
    pub fn holders(&self, queued: impl Iterator<Item = (u32, Range<u64>)>) -> Vec<CpuHolder> {
        let mut holders = Vec::new();
        for (cpu, during) in queued {
            if let Some(log) = self.cpus.get(&cpu) {
                log.add_holders(during, &mut holders);
            }
        }
        holders.sort_by_key(|it| Reverse(it.time));
        holders.truncate(MAX_HOLDERS);
        holders
    }
}
