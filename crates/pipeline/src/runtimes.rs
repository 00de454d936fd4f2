//! Which processes hold language runtimes, and adding those runtimes' frames to a walk.

use std::sync::Arc;

use prec_format::{Mmap, NamedFrame, Record, StackExtension, misc};
use prec_runtimes::python::Capturer;
use prec_runtimes::{Build, Frame, Frames, Functions, Link, Problem, Process, Runtime, Walked};
use rustc_hash::FxHashMap;

use crate::binaries::Object;

/// A process could map one library at ever new addresses.
const MAX_PER_PROCESS: usize = 8;

/// A runtime in one process.
#[derive(Clone)]
pub(crate) struct Attached {
    build: Arc<dyn Build>,
    bias: u64,
    pub runtime: Arc<dyn Runtime>,
}

/// All of one process. Most have none.
pub(crate) type ProcessRuntimes = Option<Arc<[Attached]>>;

pub(crate) struct Runtimes {
    functions: Arc<Functions>,
    capturer: Option<Arc<dyn Capturer>>,
    by_pid: FxHashMap<i32, Arc<[Attached]>>,
    /// Processes of which a thread has exited since the last sweep.
    exited: Vec<i32>,
}

impl Runtimes {
    pub fn new(functions: Arc<Functions>, capturer: Option<Arc<dyn Capturer>>) -> Self {
        Self {
            functions,
            capturer,
            by_pid: FxHashMap::default(),
            exited: Vec::new(),
        }
    }

    pub fn of(&self, pid: i32) -> ProcessRuntimes {
        self.by_pid.get(&pid).cloned()
    }

    /// Code of `object` was mapped. Returns whether that brought a runtime.
    pub fn mapped(&mut self, mmap: &Mmap<'_>, object: &Object) -> bool {
        let Some((build, bias)) = object.runtime(mmap) else {
            return false;
        };
        let mut all = self.of(mmap.pid).map_or_else(Vec::new, |it| it.to_vec());
        let is_known = |it: &Attached| {
            Arc::ptr_eq(&it.build, &build) && (it.bias == bias || build.remaps_code())
        };
        if all.iter().any(is_known) {
            return false;
        }
        all.truncate(MAX_PER_PROCESS - 1);
        all.insert(0, self.attach(mmap.pid, build, bias, None));
        self.by_pid.insert(mmap.pid, all.into());
        true
    }

    /// Follows forks, execs and exits.
    pub fn task(&mut self, record: &Record<'_>) {
        match record {
            Record::Comm(comm) if comm.is_exec() => drop(self.by_pid.remove(&comm.pid)),
            Record::Fork(task) if task.pid == task.tid && task.pid != task.ppid => {
                self.by_pid.remove(&task.pid);
                // A record made from /proc is followed by the task's own mappings.
                let parent = self
                    .of(task.ppid)
                    .filter(|_| task.misc & misc::FORK_EXEC == 0);
                if let Some(inherited) = parent {
                    let copy =
                        |it: &Attached| self.attach(task.pid, it.build.clone(), it.bias, Some(it));
                    self.by_pid
                        .insert(task.pid, inherited.iter().map(copy).collect());
                }
            }
            Record::Exit(task) if self.by_pid.contains_key(&task.pid) => self.exited.push(task.pid),
            _ => {}
        }
    }

    /// Shows a capture to the runtimes of its process.
    pub fn learn(&self, pid: i32, record: &Record<'_>) {
        if let Some(capture) = StackExtension::from_record(record).filter(|it| it.is_capture()) {
            let all = self.by_pid.get(&pid).into_iter().flat_map(|it| it.iter());
            all.for_each(|it| it.runtime.learn(capture.bytes));
        }
    }

    /// Frees what exited processes held.
    pub fn sweep(&mut self, is_alive: impl Fn(i32) -> bool) {
        for pid in self.exited.drain(..).filter(|&pid| !is_alive(pid)) {
            self.by_pid.remove(&pid);
        }
    }

    fn attach(
        &self,
        pid: i32,
        build: Arc<dyn Build>,
        bias: u64,
        parent: Option<&Attached>,
    ) -> Attached {
        let process = Process {
            pid,
            bias,
            functions: self.functions.clone(),
            capturer: self.capturer.clone(),
        };
        let forked = parent.and_then(|it| it.runtime.fork(process.clone()));
        Attached {
            runtime: forked.unwrap_or_else(|| build.clone().attach(process)),
            build,
            bias,
        }
    }
}

/// A walk as its runtimes left it.
#[derive(Clone, Debug)]
pub(crate) struct Named {
    /// The user frames, if they differ from the native ones.
    pub chain: Option<Vec<u64>>,
    pub problem: Option<Problem>,
    pub is_inferred: bool,
}

impl Named {
    /// `native` are the addresses of the walk's frames.
    pub fn of(runtimes: &[Attached], walked: &Walked<'_>, native: &[u64]) -> Self {
        let mut frames = Frames::default();
        (runtimes.iter()).for_each(|it| it.runtime.name(walked, &mut frames));
        let (problem, is_inferred) = (frames.problem.take(), frames.is_inferred);
        let chain = (!frames.is_empty()).then(|| {
            let mut chain = Vec::with_capacity(2 * native.len());
            frames.merge(native.len(), |link| match link {
                Link::Native(index) => chain.push(native[index]),
                Link::Named(frame) => chain.push(address_of(frame)),
            });
            chain
        });
        Self {
            chain,
            problem,
            is_inferred,
        }
    }
}

fn address_of(frame: Frame) -> u64 {
    let function = frame.function;
    let named = NamedFrame {
        language: function.language,
        function: function.number,
        lines_in: (frame.line).and_then(|line| line.checked_sub(function.start_line)),
        is_inlined: frame.is_inlined,
    };
    named.address()
}
