//! The thread that finds waits without a stack, and reads them while they last.
//!
//! That covers threads that were asleep before the recording, long waits in a storm, and users who
//! may not sample in the kernel.

mod kernel;
mod read;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender};
use prec_format::{Codec, Switch};
use rustc_hash::FxHashMap;

use crate::{Batch, Losses};
pub(crate) use kernel::KernelFrames;
use read::{Reader, Reading};

/// A wait that has lasted this long is likely to last until it has been read.
const WORTH_READING: u64 = 1_000_000;

/// The latest of each thing that a thread did, as times; 0 for never.
#[derive(Clone, Copy, Debug, Default)]
struct History {
    pid: i32,
    came_in: u64,
    sampled: u64,
    blocked: u64,
    exited: u64,
}

impl History {
    fn merge(&mut self, other: Self) {
        self.pid = other.pid;
        self.came_in = self.came_in.max(other.came_in);
        self.sampled = self.sampled.max(other.sampled);
        self.blocked = self.blocked.max(other.blocked);
        self.exited = self.exited.max(other.exited);
    }

    fn lacks_stack(self) -> bool {
        self.blocked > self.came_in && self.sampled <= self.came_in
    }
}

/// What a drain saw in one pass.
#[derive(Default)]
pub(crate) struct News {
    as_of: u64,
    /// Switch records were lost until then, so any thread may be in a wait that nobody knows of.
    pub gap_ended: Option<u64>,
    threads: FxHashMap<i32, History>,
    /// By thread, for the CPUs that the drain has entered. It keeps these for itself.
    pub switch_counts: FxHashMap<u32, FxHashMap<i32, u64>>,
}

impl News {
    /// Hands over what has gathered until `time`.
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

    fn of(&mut self, pid: i32, tid: i32) -> &mut History {
        self.threads.entry(tid).or_insert(History {
            pid,
            ..History::default()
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
        let history = self.of(at.pid, at.tid);
        if !switch.is_out() {
            history.came_in = history.came_in.max(at.time);
        } else if is_blocked {
            history.blocked = history.blocked.max(at.time);
        }
    }

    pub fn sampled(&mut self, pid: i32, tid: i32, time: u64) {
        let history = self.of(pid, tid);
        history.sampled = history.sampled.max(time);
    }

    pub fn exited(&mut self, pid: i32, tid: i32, time: u64) {
        self.of(pid, tid).exited = time;
    }
}

pub(crate) struct Prober {
    reader: Reader,
    batches: Sender<Batch>,
    losses: Arc<Mutex<Losses>>,
    threads: FxHashMap<i32, History>,
    /// Threads, with the start of the wait that they were last seen in.
    candidates: VecDeque<(i32, u64)>,
}

impl Prober {
    pub fn new(
        codec: Arc<Codec>,
        event: usize,
        kernel: KernelFrames,
        batches: Sender<Batch>,
        losses: Arc<Mutex<Losses>>,
    ) -> Self {
        Self {
            reader: Reader::new(codec, event, kernel),
            batches,
            losses,
            threads: FxHashMap::default(),
            candidates: VecDeque::new(),
        }
    }

    /// Reads the `present` threads, and then follows the news until the drains are gone.
    pub fn run(mut self, present: Vec<(u32, u32)>, news: &Receiver<News>) {
        let own_pid = std::process::id();
        for (pid, tid) in present.into_iter().filter(|&(pid, _)| pid != own_pid) {
            self.threads.entry(tid as i32).or_default().pid = pid as i32;
            self.read(tid as i32);
            // New waits are short-lived, and these have time.
            news.try_iter().for_each(|news| self.follow(news));
        }
        news.iter().for_each(|news| self.follow(news));
    }

    fn follow(&mut self, news: News) {
        for (tid, latest) in news.threads {
            let history = self.threads.entry(tid).or_default();
            history.merge(latest);
            if history.exited != 0 {
                self.threads.remove(&tid);
            } else if latest.blocked != 0 && history.lacks_stack() {
                self.candidates.push_back((tid, history.blocked));
            }
        }
        if news.gap_ended.is_some() {
            self.candidates.clear();
            let all: Vec<i32> = self.threads.keys().copied().collect();
            all.into_iter().for_each(|tid| self.read(tid));
        }
        for _ in 0..self.candidates.len() {
            let Some((tid, since)) = self.candidates.pop_front() else {
                break;
            };
            if !self
                .threads
                .get(&tid)
                .is_some_and(|it| it.blocked == since && it.lacks_stack())
            {
                continue;
            }
            if since + WORTH_READING <= news.as_of {
                self.read(tid);
            } else {
                self.candidates.push_back((tid, since));
            }
        }
    }

    fn read(&mut self, tid: i32) {
        let Some(pid) = self.threads.get(&tid).map(|history| history.pid) else {
            return;
        };
        let mut bytes = Vec::new();
        match self.reader.read(pid, tid, &mut bytes) {
            Reading::Gone => drop(self.threads.remove(&tid)),
            Reading::NotPermitted => {
                drop(self.losses.lock().map(|mut it| it.waits_not_permitted += 1))
            }
            Reading::Done => {}
        }
        if !bytes.is_empty() {
            let _ = self.batches.send(Batch {
                bytes,
                progress: None,
            });
        }
    }
}
