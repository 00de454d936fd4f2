//! Processes and threads, as fork, exec, mmap and exit records change them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use prec_format::{Comm, Mmap, Record, Task, misc};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Space;

/// A task goes on running in the kernel after its EXIT record, so it is forgotten this much later.
const AFTERLIFE: u64 = 2_000_000_000;

/// The names and address spaces of all tasks. Feed it every record, in time order.
#[derive(Debug)]
pub struct Tasks<T: Clone> {
    processes: FxHashMap<i32, Process<T>>,
    threads: FxHashMap<i32, Thread>,
    exits: VecDeque<Task>,
    afterlife: u64,
}

#[derive(Debug)]
struct Process<T: Clone> {
    space: Space<T>,
    /// The main thread may exit first; the process lives until this is empty.
    living: FxHashSet<i32>,
}

#[derive(Debug, Default)]
struct Thread {
    name: Option<Arc<[u8]>>,
    exited_at: Option<u64>,
}

impl<T: Clone> Default for Tasks<T> {
    fn default() -> Self {
        Self {
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            exits: VecDeque::new(),
            afterlife: AFTERLIFE,
        }
    }
}

impl<T: Clone> Tasks<T> {
    /// Tasks that are never forgotten, for files whose samples come long after the exits.
    pub fn keeping_exited() -> Self {
        Self {
            afterlife: u64::MAX,
            ..Self::default()
        }
    }

    /// Follows one record. `backing` is asked what stands behind each new mapping of code.
    pub fn apply(&mut self, record: &Record<'_>, backing: impl FnOnce(&Mmap<'_>) -> T) {
        match record {
            Record::Mmap(mmap) => self.mmap(mmap, backing),
            Record::Comm(comm) => self.comm(comm),
            Record::Fork(task) => self.fork(task),
            Record::Exit(task) => self.exit(task),
            _ => {}
        }
    }

    /// The user mappings of a process.
    pub fn space(&self, pid: i32) -> Option<&Space<T>> {
        self.processes.get(&pid).map(|process| &process.space)
    }

    /// The name of a thread; that of a process is its main thread's.
    pub fn name(&self, tid: i32) -> Option<&[u8]> {
        self.threads.get(&tid)?.name.as_deref()
    }

    /// Whether the thread has exited; `None` if it was never heard of, or long ago.
    pub(crate) fn has_exited(&self, tid: i32) -> Option<bool> {
        self.threads
            .get(&tid)
            .map(|thread| thread.exited_at.is_some())
    }

    pub(crate) fn is_alive(&self, pid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| !process.living.is_empty())
    }

    fn process(&mut self, pid: i32) -> &mut Process<T> {
        self.processes.entry(pid).or_insert_with(|| Process {
            space: Space::default(),
            living: FxHashSet::default(),
        })
    }

    fn mmap(&mut self, mmap: &Mmap<'_>, backing: impl FnOnce(&Mmap<'_>) -> T) {
        let space = match mmap.misc & misc::MODE_MASK {
            misc::KERNEL | misc::GUEST_KERNEL | misc::GUEST_USER => return,
            _ => &mut self.process(mmap.pid).space,
        };
        if mmap.is_executable() {
            space.insert(range_of(mmap), mmap.offset, backing(mmap));
        } else {
            space.remove(&range_of(mmap));
        }
    }

    fn comm(&mut self, comm: &Comm<'_>) {
        let process = self.process(comm.pid);
        if comm.is_exec() {
            // A thread that execs takes over the main thread's id, and its own never exits.
            process.space = Space::default();
            for tid in std::mem::take(&mut process.living) {
                self.threads.remove(&tid);
            }
        }
        self.process(comm.pid).living.insert(comm.tid);
        let name = Some(comm.name.into());
        self.threads.insert(
            comm.tid,
            Thread {
                name,
                exited_at: None,
            },
        );
    }

    fn fork(&mut self, task: &Task) {
        // A record made from /proc is followed by the task's own mappings.
        let is_real = task.misc & misc::FORK_EXEC == 0;
        if task.pid == task.tid && task.pid != task.ppid {
            let inherited = self.space(task.ppid).filter(|_| is_real).cloned();
            let process = self.process(task.pid);
            process.space = inherited.unwrap_or_default();
            process.living.clear();
        }
        self.process(task.pid).living.insert(task.tid);
        let name = self
            .threads
            .get(&task.ptid)
            .and_then(|parent| parent.name.clone());
        self.threads.insert(
            task.tid,
            Thread {
                name,
                exited_at: None,
            },
        );
    }

    fn exit(&mut self, task: &Task) {
        self.threads.entry(task.tid).or_default().exited_at = Some(task.time);
        self.process(task.pid).living.remove(&task.tid);
        self.exits.push_back(*task);
        while let Some(&old) = self.exits.front()
            && task.time.saturating_sub(old.time) > self.afterlife
        {
            self.exits.pop_front();
            self.forget(&old);
        }
    }

    fn forget(&mut self, exit: &Task) {
        let is_reused = self
            .threads
            .get(&exit.tid)
            .is_some_and(|it| it.exited_at != Some(exit.time));
        let is_alive = self.is_alive(exit.pid);
        // The main thread's name is the process's for as long as that lives.
        if is_reused || is_alive && exit.tid == exit.pid {
            return;
        }
        self.threads.remove(&exit.tid);
        if !is_alive {
            self.processes.remove(&exit.pid);
            self.threads.remove(&exit.pid);
        }
    }
}

pub(crate) fn range_of(mmap: &Mmap<'_>) -> Range<u64> {
    mmap.start..mmap.start.saturating_add(mmap.len)
}
