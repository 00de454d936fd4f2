//! Follows switch records, to learn when each thread ran.

use std::collections::hash_map::Entry;
use std::ops::Range;

use rustc_hash::FxHashMap;

#[derive(Clone, Copy)]
enum Status {
    Running {
        since: u64,
        last_seen: u64,
        cpu: u32,
    },
    Out {
        since: u64,
        preempted: bool,
    },
    /// A CPU-wide event still sees a thread after its exit record, but not its last switch.
    Exited,
}

/// A thread, as its pid and tid.
pub(super) type Task = (i32, i32);

/// A stretch of a thread's life that has ended.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Stretch {
    Ran { time: Range<u64>, cpu: u32 },
    Out { time: Range<u64>, preempted: bool },
}

/// By pid, then tid.
#[derive(Default)]
pub(super) struct Switches(FxHashMap<i32, FxHashMap<i32, Status>>);

impl Status {
    /// Ends the stretch at the last moment that is known to belong to it.
    fn abandon(self) -> Option<Stretch> {
        match self {
            Self::Running {
                since,
                last_seen,
                cpu,
            } => Some(Stretch::Ran {
                time: since..last_seen,
                cpu,
            }),
            Self::Out { .. } | Self::Exited => None,
        }
    }
}

impl Switches {
    fn get(&self, (pid, tid): Task) -> Option<Status> {
        self.0.get(&pid)?.get(&tid).copied()
    }

    fn process(&mut self, pid: i32) -> &mut FxHashMap<i32, Status> {
        self.0.entry(pid).or_default()
    }

    /// When the thread's current wait began.
    pub(super) fn out_since(&self, task: Task) -> Option<u64> {
        match self.get(task)? {
            Status::Out { since, .. } => Some(since),
            _ => None,
        }
    }

    /// The thread was running at `time`, and has been since `since` unless a switch says otherwise.
    pub(super) fn seen(&mut self, task: Task, since: u64, time: u64, cpu: u32) {
        let status = self
            .process(task.0)
            .entry(task.1)
            .or_insert(Status::Running {
                since,
                last_seen: time,
                cpu,
            });
        if let Status::Running { last_seen, .. } = status {
            *last_seen = time;
        }
    }

    pub(super) fn switch_in(&mut self, task: Task, time: u64, cpu: u32) -> Option<Stretch> {
        match self.change(
            task,
            Status::Running {
                since: time,
                last_seen: time,
                cpu,
            },
        )? {
            Status::Out { since, preempted } => Some(Stretch::Out {
                time: since..time,
                preempted,
            }),
            missed_its_switch => missed_its_switch.abandon(),
        }
    }

    pub(super) fn switch_out(&mut self, task: Task, time: u64, preempted: bool) -> Option<Stretch> {
        self.stop(
            task,
            time,
            Status::Out {
                since: time,
                preempted,
            },
        )
    }

    /// Ends the stretch of a running thread, and begins another.
    pub(super) fn split(&mut self, task: Task, time: u64) -> Option<Stretch> {
        match self.get(task)? {
            Status::Running { since, cpu, .. } if since < time => self.stop(
                task,
                time,
                Status::Running {
                    since: time,
                    last_seen: time,
                    cpu,
                },
            ),
            _ => None,
        }
    }

    pub(super) fn exit(&mut self, task: Task, time: u64) -> Option<Stretch> {
        self.stop(task, time, Status::Exited)
    }

    pub(super) fn fork(&mut self, task: Task) {
        self.process(task.0).remove(&task.1);
    }

    /// A thread that execs takes the id of the main thread, which has exited, and its own id gets
    /// no exit record. Returns its last stretch under the old id.
    pub(super) fn exec(&mut self, task @ (pid, _): Task, time: u64) -> Vec<(Task, Stretch)> {
        if !matches!(self.get(task), None | Some(Status::Exited)) {
            return Vec::new();
        }
        let threads = self.0.remove(&pid).into_iter().flatten();
        let running = threads.filter_map(|(tid, status)| match status {
            Status::Running { since, cpu, .. } => {
                let time = since..time;
                Some(((pid, tid), Stretch::Ran { time, cpu }))
            }
            _ => None,
        });
        running.collect()
    }

    fn stop(&mut self, task: Task, time: u64, next: Status) -> Option<Stretch> {
        match self.change(task, next)? {
            Status::Running { since, cpu, .. } => Some(Stretch::Ran {
                time: since..time,
                cpu,
            }),
            Status::Out { .. } | Status::Exited => None,
        }
    }

    fn change(&mut self, task: Task, next: Status) -> Option<Status> {
        match self.process(task.0).entry(task.1) {
            Entry::Occupied(it) if matches!(it.get(), Status::Exited) => None,
            Entry::Occupied(mut it) => Some(it.insert(next)),
            Entry::Vacant(it) => {
                it.insert(next);
                None
            }
        }
    }

    /// Forgets every thread, because records were lost or have ended. Returns what is still certain.
    pub(super) fn reset(&mut self) -> Vec<(Task, Stretch)> {
        let all = std::mem::take(&mut self.0).into_iter();
        all.flat_map(|(pid, threads)| threads.into_iter().map(move |(tid, it)| ((pid, tid), it)))
            .filter_map(|(task, status)| Some((task, status.abandon()?)))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stretch_never_outlasts_the_evidence_for_it() {
        let (mut switches, task) = (Switches::default(), (1, 1));
        let ran = |time| Some(Stretch::Ran { time, cpu: 0 });
        switches.seen(task, 9, 10, 0);
        assert_eq!(switches.switch_out(task, 20, true), ran(9..20));
        assert_eq!(
            switches.switch_in(task, 30, 0),
            Some(Stretch::Out {
                time: 20..30,
                preempted: true
            })
        );
        switches.seen(task, 34, 35, 0);
        assert_eq!(switches.switch_in(task, 90, 0), ran(30..35));
        assert_eq!(switches.exit(task, 95), ran(90..95));
        switches.seen(task, 95, 96, 0);
        assert_eq!(switches.switch_in(task, 97, 0), None);
        assert_eq!(switches.reset(), []);
    }
}
