//! Follows switch records, to learn when each thread ran and when it did not.

use std::collections::hash_map::Entry;
use std::ops::Range;

use prec_format::Record;
use rustc_hash::FxHashMap;

use crate::ThreadState;

/// A pid and a tid.
type ThreadId = (i32, i32);

/// An interval that has ended.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Ended {
    pub thread: ThreadId,
    pub time: Range<u64>,
    pub state: ThreadState,
}

#[derive(Clone, Copy)]
enum Status {
    Running {
        since: u64,
        last_seen: u64,
        cpu: u32,
    },
    Out {
        since: u64,
        state: ThreadState,
    },
    /// A CPU-wide event still sees a thread after its exit record, but not its last switch.
    Exited,
}

impl Status {
    fn running(time: u64, cpu: u32) -> Self {
        Self::Running {
            since: time,
            last_seen: time,
            cpu,
        }
    }

    /// The interval of a running thread. With no `end`, that is the last moment it was seen.
    fn run_until(self, thread: ThreadId, end: Option<u64>) -> Option<Ended> {
        match self {
            Self::Running {
                since,
                last_seen,
                cpu,
            } => Some(Ended {
                thread,
                time: since..end.unwrap_or(last_seen),
                state: ThreadState::Running(cpu),
            }),
            Self::Out { .. } | Self::Exited => None,
        }
    }
}

/// By pid, then tid.
#[derive(Default)]
pub(super) struct Switches(FxHashMap<i32, FxHashMap<i32, Status>>);

impl Switches {
    /// Follows one record, and adds the intervals that it ends to `ended`.
    pub fn apply(&mut self, record: &Record<'_>, ended: &mut Vec<Ended>) {
        match record {
            Record::Comm(comm) => {
                let (thread, at) = ((comm.pid, comm.tid), comm.trailer);
                ended.extend(self.rename(thread, at.time));
                if comm.is_exec() && at.time != 0 {
                    self.exec(thread, at.time, ended);
                    self.seen(thread, at.time, at.time, at.cpu);
                }
            }
            Record::Fork(task) => drop(self.process(task.pid).remove(&task.tid)),
            Record::Exit(task) => {
                ended.extend(self.stop((task.pid, task.tid), task.time, Status::Exited))
            }
            // The idle task has the same ids on every CPU, and reaped tasks all have -1.
            Record::Switch(switch) if switch.trailer.tid > 0 => {
                let at = switch.trailer;
                ended.extend(match switch.is_out() {
                    true => self.switch_out((at.pid, at.tid), at.time, switch.is_preempted()),
                    false => self.switch_in((at.pid, at.tid), at.time, at.cpu),
                });
            }
            Record::Lost(_) => self.reset(ended),
            _ => {}
        }
    }

    /// When the thread's current wait began.
    pub fn out_since(&self, thread: ThreadId) -> Option<u64> {
        match self.get(thread)? {
            Status::Out { since, .. } => Some(since),
            _ => None,
        }
    }

    /// The thread was running at `time`, and has been since `since` unless a switch says otherwise.
    pub fn seen(&mut self, (pid, tid): ThreadId, since: u64, time: u64, cpu: u32) {
        let status = self.process(pid).entry(tid);
        if let Status::Running { last_seen, .. } = status.or_insert(Status::running(since, cpu)) {
            *last_seen = time;
        }
    }

    /// Forgets every thread, because records were lost or have ended. The known parts of open intervals
    /// go to `ended`.
    pub fn reset(&mut self, ended: &mut Vec<Ended>) {
        for (pid, threads) in std::mem::take(&mut self.0) {
            let threads = threads.into_iter();
            ended.extend(threads.filter_map(|(tid, it)| it.run_until((pid, tid), None)));
        }
    }

    /// Ends every open interval, and begins another like it at `time`.
    pub fn split(&mut self, time: u64, ended: &mut Vec<Ended>) {
        for (&pid, threads) in &mut self.0 {
            for (&tid, status) in threads {
                match *status {
                    Status::Running { cpu, .. } => {
                        ended.extend(status.run_until((pid, tid), None));
                        *status = Status::running(time, cpu);
                    }
                    Status::Out { since, state } => {
                        ended.push(Ended {
                            thread: (pid, tid),
                            time: since..time.max(since),
                            state,
                        });
                        *status = Status::Out { since: time, state };
                    }
                    Status::Exited => {}
                }
            }
        }
    }

    fn get(&self, (pid, tid): ThreadId) -> Option<Status> {
        self.0.get(&pid)?.get(&tid).copied()
    }

    fn process(&mut self, pid: i32) -> &mut FxHashMap<i32, Status> {
        self.0.entry(pid).or_default()
    }

    fn switch_in(&mut self, thread: ThreadId, time: u64, cpu: u32) -> Option<Ended> {
        match self.change(thread, Status::running(time, cpu))? {
            Status::Out { since, state } => Some(Ended {
                thread,
                time: since..time,
                state,
            }),
            missed_its_switch => missed_its_switch.run_until(thread, None),
        }
    }

    fn switch_out(&mut self, thread: ThreadId, time: u64, is_preempted: bool) -> Option<Ended> {
        let state = match is_preempted {
            true => ThreadState::Preempted,
            false => ThreadState::Blocked,
        };
        self.stop(thread, time, Status::Out { since: time, state })
    }

    /// Ends the interval of a running thread under its old name, and begins another.
    fn rename(&mut self, thread: ThreadId, time: u64) -> Option<Ended> {
        match self.get(thread)? {
            Status::Running { since, cpu, .. } if since < time => {
                self.stop(thread, time, Status::running(time, cpu))
            }
            _ => None,
        }
    }

    /// A thread that execs takes the id of the main thread, which has exited, and its own id gets
    /// no exit record. This ends its last interval under the old id.
    fn exec(&mut self, thread @ (pid, _): ThreadId, time: u64, ended: &mut Vec<Ended>) {
        if matches!(self.get(thread), None | Some(Status::Exited)) {
            let threads = self.0.remove(&pid).into_iter().flatten();
            ended.extend(threads.filter_map(|(tid, it)| it.run_until((pid, tid), Some(time))));
        }
    }

    fn stop(&mut self, thread: ThreadId, time: u64, next: Status) -> Option<Ended> {
        self.change(thread, next)?.run_until(thread, Some(time))
    }

    /// Returns the status before.
    fn change(&mut self, (pid, tid): ThreadId, next: Status) -> Option<Status> {
        match self.process(pid).entry(tid) {
            Entry::Occupied(it) if matches!(it.get(), Status::Exited) => None,
            Entry::Occupied(mut it) => Some(it.insert(next)),
            Entry::Vacant(it) => {
                it.insert(next);
                None
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interval_never_outlasts_the_evidence_for_it() {
        let (mut switches, thread) = (Switches::default(), (1, 1));
        let ended = |time, state| {
            Some(Ended {
                thread,
                time,
                state,
            })
        };
        let ran = |time| ended(time, ThreadState::Running(0));
        switches.seen(thread, 9, 10, 0);
        assert_eq!(switches.switch_out(thread, 20, true), ran(9..20));
        assert_eq!(
            switches.switch_in(thread, 30, 0),
            ended(20..30, ThreadState::Preempted)
        );
        switches.seen(thread, 34, 35, 0);
        assert_eq!(switches.switch_in(thread, 90, 0), ran(30..35));
        assert_eq!(switches.stop(thread, 95, Status::Exited), ran(90..95));
        switches.seen(thread, 95, 96, 0);
        assert_eq!(switches.switch_in(thread, 97, 0), None);
        let mut left = Vec::new();
        switches.reset(&mut left);
        assert_eq!(left, []);
    }
}
