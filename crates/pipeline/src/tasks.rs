//! Processes and threads, as fork, exec, mmap and exit records change them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use prec_format::{Comm, Mmap, Record, Task, misc};
use prec_util::time::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Mapping, Space};

/// A task goes on running in the kernel after its EXIT record, so it is forgotten this much later.
const KEEP_EXITED_TASK: Duration = Duration::from_secs(2);

/// The names and address spaces of all tasks. Feed it every record, in time order.
#[derive(Debug)]
pub struct Tasks<T: Clone> {
    processes: FxHashMap<i32, Process<T>>,
    threads: FxHashMap<i32, Thread>,
    exits: VecDeque<Task>,
    keep_exited: Duration,
    keeps_data_mappings: bool,
}

#[derive(Debug)]
struct Process<T: Clone> {
    space: Space<T>,
    /// The mappings of files that are not code, if those are kept.
    data: Space<T>,
    /// The main thread may exit first; the process lives until this is empty.
    living: FxHashSet<i32>,
}

#[derive(Debug, Default)]
struct Thread {
    pid: i32,
    name: Option<Arc<[u8]>>,
    exited_at: Option<u64>,
}

impl<T: Clone> Default for Tasks<T> {
    fn default() -> Self {
        Self {
            processes: FxHashMap::default(),
            threads: FxHashMap::default(),
            exits: VecDeque::new(),
            keep_exited: KEEP_EXITED_TASK,
            keeps_data_mappings: false,
        }
    }
}

impl<T: Clone> Tasks<T> {
    /// Tasks that are never forgotten, for files whose samples come long after the exits.
    pub fn keeping_exited() -> Self {
        Self {
            keep_exited: Duration::MAX,
            ..Self::default()
        }
    }

    /// Older perf reads unwind tables through the mappings of data, so a new file needs them too.
    pub(crate) fn with_data_mappings(self, keeps_data_mappings: bool) -> Self {
        Self {
            keeps_data_mappings,
            ..self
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

    /// The pid and tid of every known thread. A process known only by its mappings counts as one.
    pub(crate) fn threads(&self) -> impl Iterator<Item = (i32, i32)> {
        let unnamed = self
            .processes
            .keys()
            .filter(|it| !self.threads.contains_key(it));
        let threads = self.threads.iter().map(|(&tid, thread)| (thread.pid, tid));
        threads.chain(unnamed.map(|&pid| (pid, pid)))
    }

    /// The mappings of code and of data, by address, unless the process has exited.
    pub(crate) fn mappings(&self, pid: i32) -> Vec<&Mapping<T>> {
        let has_exited = self.has_exited(pid) == Some(true) && !self.is_alive(pid);
        let process = self.processes.get(&pid).filter(|_| !has_exited).into_iter();
        let mut all: Vec<_> = process
            .flat_map(|it| it.space.mappings().chain(it.data.mappings()))
            .collect();
        all.sort_by_key(|it| it.start);
        all
    }

    /// Whether the thread has exited; `None` if it is unknown, or exited long ago.
    pub(crate) fn has_exited(&self, tid: i32) -> Option<bool> {
        self.threads
            .get(&tid)
            .map(|thread| thread.exited_at.is_some())
    }

    pub(crate) fn pid_of(&self, tid: i32) -> Option<i32> {
        self.threads.get(&tid).map(|thread| thread.pid)
    }

    pub(crate) fn is_alive(&self, pid: i32) -> bool {
        self.processes
            .get(&pid)
            .is_some_and(|process| !process.living.is_empty())
    }

    fn process(&mut self, pid: i32) -> &mut Process<T> {
        self.processes.entry(pid).or_insert_with(|| Process {
            space: Space::default(),
            data: Space::default(),
            living: FxHashSet::default(),
        })
    }

    fn mmap(&mut self, mmap: &Mmap<'_>, backing: impl FnOnce(&Mmap<'_>) -> T) {
        let (range, keeps_data) = (range_of(mmap), self.keeps_data_mappings);
        let Process { space, data, .. } = match mmap.misc & misc::MODE_MASK {
            misc::KERNEL | misc::GUEST_KERNEL | misc::GUEST_USER => return,
            _ => self.process(mmap.pid),
        };
        data.remove(&range);
        if mmap.is_executable() {
            return space.insert(range, mmap.offset, backing(mmap));
        }
        space.remove(&range);
        if keeps_data && mmap.path.starts_with(b"/") && !mmap.path.starts_with(b"//") {
            data.insert(range, mmap.offset, backing(mmap));
        }
    }

    fn comm(&mut self, comm: &Comm<'_>) {
        let process = self.process(comm.pid);
        if comm.is_exec() {
            // A thread that execs takes over the main thread's id, and its own never exits.
            (process.space, process.data) = Default::default();
            for tid in std::mem::take(&mut process.living) {
                self.threads.remove(&tid);
            }
        }
        self.process(comm.pid).living.insert(comm.tid);
        let name = Some(comm.name.into());
        self.threads.insert(
            comm.tid,
            Thread {
                pid: comm.pid,
                name,
                exited_at: None,
            },
        );
    }

    fn fork(&mut self, task: &Task) {
        // A record made from /proc is followed by the task's own mappings.
        let is_real = task.misc & misc::FORK_EXEC == 0;
        if task.pid == task.tid && task.pid != task.ppid {
            let parent = self.processes.get(&task.ppid).filter(|_| is_real);
            let inherited = parent.map(|it| (it.space.clone(), it.data.clone()));
            let process = self.process(task.pid);
            (process.space, process.data) = inherited.unwrap_or_default();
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
                pid: task.pid,
                name,
                exited_at: None,
            },
        );
    }

    fn exit(&mut self, task: &Task) {
        let thread = self.threads.entry(task.tid).or_default();
        (thread.pid, thread.exited_at) = (task.pid, Some(task.time));
        self.process(task.pid).living.remove(&task.tid);
        self.exits.push_back(*task);
        while let Some(&old) = self.exits.front()
            && task.time.since(old.time) > self.keep_exited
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
