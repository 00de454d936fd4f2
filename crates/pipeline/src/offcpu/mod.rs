//! Turning switch records and the stacks of waiting threads into `offcpu-time` samples.
//!
//! Switch records give every wait's exact length. Its stack comes from a sample at the switch, or
//! from a reading of the thread while it was blocked, or else is unknown. Where wake-ups are
//! recorded, each is tied to the wait that it ends.

mod class;
mod emit;
mod estimate;
mod merge;
mod queued;
mod run_delay;
mod short;
mod wakeup;

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use prec_format::{EventRole, Sample, Switch, Task, misc};
use prec_util::time::{Timestamp, nanos};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Live;
use crate::part::OpenWait;
use crate::scheduler::Scheduler;
use emit::Waiter;
use emit::has_named_frames;
pub(crate) use emit::{Emitter, WaitStack};
use merge::Wait;
use queued::Queued;
use run_delay::RunDelay;
use short::ShortWaits;

/// Shorter waits of a thread on one stack become one sample.
const MERGE_BELOW: Duration = Duration::from_millis(1);
/// A longer wait is read from /proc, never estimated.
pub(crate) const ESTIMATE_BELOW: Duration = Duration::from_millis(8);
/// How often merged waits are written. With one wait's length, a span stays under 50 ms.
const FLUSH_INTERVAL: Duration = Duration::from_millis(40);
/// The two records of one switch are no further apart.
const MAX_SWITCH: Duration = Duration::from_micros(10);
/// At each flush the run delay of this many threads is read, which takes about 0.5% of a CPU.
const READINGS_PER_FLUSH: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    /// There has been no record of the thread since the start, or since records were lost.
    Unseen {
        since: u64,
    },
    #[default]
    Running,
    /// Forked, and yet to get a CPU.
    New {
        since: u64,
    },
    Waiting {
        since: u64,
        preempted: bool,
    },
}

/// Where a wait's stack came from.
#[derive(Clone, Copy, Default, PartialEq)]
enum Source {
    /// Every switch was being sampled, or the thread was read because it waited long.
    #[default]
    Certain,
    /// So the stack also stands for waits that got none. The sample began at `time`.
    Chance { time: u64 },
}

#[derive(Default)]
struct Thread {
    waiter: Waiter,
    state: State,
    /// The stack of the current wait, or of the one that is about to begin.
    stack: Option<Arc<WaitStack>>,
    /// A better one, read later. It holds only if the wait lasts until that time.
    if_still_until: Option<(WaitStack, u64)>,
    source: Source,
    short: ShortWaits,
    queued: Queued,
    run_delay: RunDelay,
    /// What came before this time has been given out, if the current wait was split.
    split_at: u64,
}

impl Thread {
    /// The wait has lasted until `time`, so a stack that was read by then is its own.
    fn adopt_later_stack(&mut self, time: u64) {
        if let Some((stack, _)) = self.if_still_until.take().filter(|it| it.1 <= time)
            && self.stack.is_some()
        {
            self.stack = Some(Arc::new(stack));
        }
    }

    /// Ends the current wait at a switch, which a sample has put off by `delay`, and merges or writes it.
    fn wake(&mut self, time: u64, delay: u64, out: &mut Emitter<'_>) {
        self.adopt_later_stack(time);
        if let (
            State::Waiting {
                since,
                preempted: false,
            },
            Some(scheduler),
        ) = (self.state, out.scheduler)
        {
            self.queued.adopt_early_wakeup(since, scheduler);
        }
        if let State::Waiting { since, preempted } = self.state
            && time.since(since) < ESTIMATE_BELOW
        {
            let start = since.max(self.split_at).min(time);
            let wait = Wait {
                start,
                end: time,
                preempted,
                runnable: self.queued.runnable(&(start..time)),
                delay,
            };
            if let (Some(stack), Source::Chance { time }) = (&self.stack, self.source) {
                let cost = since.saturating_sub(time);
                self.short.add_example(wait, stack.clone(), cost);
            }
            // Merging would lose which stack goes with which waker, and with which moment of a path.
            let has_cause = self.queued.woken_at.is_some()
                || preempted && out.scheduler.is_some() && self.source == Source::Certain;
            if self.stack.is_none() || wait.length() < nanos(MERGE_BELOW) && !has_cause {
                out.count_woken(&self.queued, wait.length());
                self.short.add(wait, self.stack.take());
                self.state = State::Running;
            }
        }
        self.end_wait(time, out);
    }

    /// Writes the current wait, if there is one, as a sample of its own.
    fn end_wait(&mut self, time: u64, out: &mut Emitter<'_>) {
        self.adopt_later_stack(time);
        self.emit_until(time, out);
        (self.state, self.stack) = (State::Running, None);
        self.queued.woken_at = None;
    }

    /// Writes the current wait as far as `time`, if there is one. It goes on from there.
    fn emit_until(&mut self, time: u64, out: &mut Emitter<'_>) {
        if self.if_still_until.as_ref().is_some_and(|it| it.1 <= time) {
            self.adopt_later_stack(time);
        }
        if let Some((since, preempted)) = self.open_wait() {
            let stack = self.stack.as_deref();
            out.single(self.waiter, since..time, preempted, &self.queued, stack);
        }
    }

    /// The start of what has not been written of the current wait, and whether it is preempted.
    fn open_wait(&self) -> Option<(u64, bool)> {
        let (since, preempted) = match self.state {
            State::New { since } => (since, true),
            State::Waiting { since, preempted } => (since, preempted),
            State::Unseen { .. } | State::Running => return None,
        };
        Some((since.max(self.split_at), preempted))
    }

    /// Writes what is held back, apart from the current wait. The run delay counts `until` then.
    fn flush(&mut self, time: u64, until: u64, live: &dyn Live, out: &mut Emitter<'_>) {
        self.short.flush(self.waiter, time, true, out);
        if self.run_delay.is_due {
            self.run_delay.read(self.waiter, live);
        }
        if let Some(taken) = self.run_delay.take(self.waiter, until) {
            out.run_queue_time(taken);
        }
    }

    /// Writes all its waiting up to `time`.
    fn split(&mut self, time: u64, live: &dyn Live, out: &mut Emitter<'_>) {
        self.emit_until(time, out);
        self.flush(time, time, live, out);
        // Whether an unseen thread has waited is known only later. Unless that time is to be left
        // out, it goes with the rest of the wait.
        if out.is_paused || !matches!(self.state, State::Unseen { .. }) {
            self.split_at = time;
        }
    }

    fn is_waiting(&self) -> bool {
        matches!(self.state, State::New { .. } | State::Waiting { .. })
    }
}

pub(crate) struct OffCpu {
    /// The index of `offcpu-time` in the output.
    event: usize,
    live: Arc<dyn Live>,
    own_pid: i32,
    /// When the events were enabled; `None` if every thread's start is on record.
    start: Option<u64>,
    threads: FxHashMap<i32, Thread>,
    /// The threads that hold merged waits.
    unflushed: FxHashSet<i32>,
    /// The threads whose run delay is to be read, in turn.
    unread: VecDeque<i32>,
    next_flush: u64,
    /// By CPU: from the start of a sample to the switch that it was taken at, until a thread comes in.
    sampled_switches: FxHashMap<u32, Range<u64>>,
    /// How many rings are losing records.
    gaps: u32,
}

impl OffCpu {
    pub fn new(event: usize, live: Arc<dyn Live>, start: Option<u64>) -> Self {
        Self {
            event,
            live,
            own_pid: std::process::id() as i32,
            start,
            threads: FxHashMap::default(),
            unflushed: FxHashSet::default(),
            unread: VecDeque::new(),
            next_flush: 0,
            sampled_switches: FxHashMap::default(),
            gaps: 0,
        }
    }

    pub fn event(&self) -> usize {
        self.event
    }

    /// The pid and the tid of each thread that it follows.
    pub fn threads(&self) -> impl Iterator<Item = (i32, i32)> {
        self.threads
            .values()
            .map(|it| (it.waiter.pid, it.waiter.tid))
    }

    /// Idle tasks and tasks outside our pid namespace are 0, and reaped ones -1.
    /// In a gap, no thread can be followed.
    fn follows(&self, pid: i32, tid: i32) -> bool {
        pid > 0 && tid > 0 && pid != self.own_pid && self.gaps == 0
    }

    fn thread(&mut self, pid: i32, tid: i32) -> &mut Thread {
        let waiter = Waiter { pid, tid, cpu: 0 };
        self.threads.entry(tid).or_insert_with(|| Thread {
            waiter,
            ..Thread::default()
        })
    }

    pub fn fork(&mut self, task: &Task, time: u64, out: &mut Emitter<'_>) {
        if !self.follows(task.pid, task.tid) || !self.live.is_recorded(task.tid) {
            return;
        }
        let state = match self.start {
            _ if task.misc & misc::FORK_EXEC == 0 => State::New { since: time },
            Some(start) => State::Unseen {
                since: start.max(time),
            },
            None => State::Running,
        };
        self.exit(task.tid, time, out);
        let thread = self.thread(task.pid, task.tid);
        thread.state = state;
        if thread.is_waiting() {
            thread.run_delay = RunDelay::from_start(time);
        }
    }

    /// This is the first record of a launched command.
    pub fn exec(&mut self, pid: i32, tid: i32, time: u64) {
        // A thread that execs takes the id of the main thread, which has exited. Its own id gets no
        // EXIT record, and the dying main thread may have switched out under it.
        if !self.threads.contains_key(&tid) {
            self.threads.retain(|_, thread| thread.waiter.pid != pid);
        }
        if self.follows(pid, tid) && !self.threads.contains_key(&tid) {
            let is_launched = self.start.is_none() && self.next_flush == 0;
            let thread = self.thread(pid, tid);
            if is_launched {
                thread.run_delay = RunDelay::from_start(time);
            }
        }
    }

    /// Call this before the EXIT record is written: perf cannot name a sample that follows it.
    pub fn exit(&mut self, tid: i32, time: u64, out: &mut Emitter<'_>) {
        if let Some(mut thread) = self.threads.remove(&tid) {
            out.summary.waits.dropped += u64::from(matches!(thread.state, State::Waiting { .. }));
            thread.flush(time, u64::MAX, &*self.live, out);
        }
    }

    /// An exited thread still switches out, so the switch is ignored unless the thread `is_alive`.
    pub fn switch(&mut self, switch: &Switch, is_alive: bool, out: &mut Emitter<'_>) {
        let at = switch.trailer;
        if !is_alive || !self.follows(at.pid, at.tid) {
            return;
        }
        self.tick(at.time, out);
        let sampled = self.sampled_switches.remove(&at.cpu);
        let thread = self.thread(at.pid, at.tid);
        if switch.is_out() {
            if thread.is_waiting() {
                out.summary.waits.dropped += 1;
                thread.stack = None;
            }
            thread.waiter.cpu = at.cpu;
            thread.queued.begin_wait(at.cpu);
            thread.state = State::Waiting {
                since: at.time,
                preempted: switch.is_preempted(),
            };
            if let (Some(_), Source::Chance { time }) = (&thread.stack, thread.source) {
                self.sampled_switches
                    .insert(at.cpu, time.min(at.time)..at.time);
            }
            return;
        }
        thread.queued.cpu = at.cpu;
        if let State::Unseen { since } = thread.state {
            // Too early to have been read, and not like the waits that were sampled.
            let wait = since.max(thread.split_at)..at.time;
            // With no wake-up seen or missed, it has been queued all along.
            let sees_all =
                |it: &Scheduler| it.decoder.has_kernel_tids && it.is_complete_since(since);
            if out.scheduler.is_some_and(sees_all) {
                thread.queued.woken_at.get_or_insert(since);
            }
            out.single(thread.waiter, wait, false, &thread.queued, None);
        }
        let sampled = sampled.filter(|it| at.time.since(it.end) < MAX_SWITCH);
        thread.wake(at.time, sampled.map_or(0, |it| it.end - it.start), out);
        if !std::mem::replace(&mut thread.run_delay.is_due, true) {
            self.unread.push_back(at.tid);
        }
        self.unflushed.insert(at.tid);
    }

    /// A thread is being woken. Returns whether that ends a wait on record.
    pub fn waking(&mut self, tid: i32, time: u64) -> bool {
        let Some(thread) = self.threads.get_mut(&tid).filter(|_| self.gaps == 0) else {
            return false;
        };
        let ends_wait = match thread.state {
            State::Running => {
                thread.queued.early_wakeup = Some(time);
                false
            }
            // For a moment two events may report the same wake-up.
            State::Waiting { preempted, .. } => !preempted && thread.queued.woken_at.is_none(),
            State::Unseen { .. } => true,
            State::New { .. } => false,
        };
        if ends_wait {
            thread.queued.woken_at = Some(time);
        }
        ends_wait
    }

    /// A thread has gone to another CPU's queue.
    pub fn moved(&mut self, tid: i32, time: u64, from: u32, to: u32) {
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.queued.moved(time, from, to);
        }
    }

    /// Takes the stack of a sample at a switch, or of a blocked thread.
    pub fn stack(
        &mut self,
        sample: &Sample<'_>,
        role: EventRole,
        stack: impl FnOnce() -> Option<WaitStack>,
        if_still_until: Option<(WaitStack, u64)>,
    ) {
        let Some(thread) = self.threads.get_mut(&sample.tid).filter(|_| self.gaps == 0) else {
            return;
        };
        let mut source = Source::Certain;
        if role == EventRole::BlockedThreads {
            // The reading counts only if the thread did not run from its start to its end.
            let begun = sample.time.saturating_sub(sample.period);
            match thread.state {
                State::Unseen { since } if since <= begun => {
                    thread.state = State::Waiting {
                        since,
                        preempted: false,
                    }
                }
                State::New { since } | State::Waiting { since, .. } if since <= begun => {}
                _ => return,
            }
        } else if thread.is_waiting() {
            return;
        } else {
            // The sample comes just before the record of its switch.
            thread.state = State::Running;
            if role == EventRole::EverySwitch {
                thread.source = Source::Certain;
            } else {
                source = Source::Chance { time: sample.time };
            }
        }
        // A reading can have the frames of a runtime that the sample of the switch lacks.
        let is_better = |old: &Arc<WaitStack>| {
            role == EventRole::BlockedThreads
                && has_named_frames(sample.callchain.iter())
                && !old.has_named_frames()
        };
        if thread.stack.as_ref().is_none_or(is_better) {
            (thread.stack, thread.source) = (stack().map(Arc::new), source);
            thread.if_still_until = if_still_until;
        }
    }

    /// Records are lost from `time` on, and any thread may run unseen until the gap is over.
    ///
    /// Waits are clipped here, rather than stretched over the gap.
    pub fn open_gap(&mut self, time: u64, out: &mut Emitter<'_>) {
        self.gaps += 1;
        for thread in self.threads.values_mut() {
            thread.end_wait(time, out);
        }
    }

    /// A thread that is found waiting from here on has waited since now.
    pub fn close_gap(&mut self, time: u64) {
        self.gaps = self.gaps.saturating_sub(1);
        for thread in self.threads.values_mut().filter(|_| self.gaps == 0) {
            (thread.state, thread.stack) = (State::Unseen { since: time }, None);
        }
    }

    /// Writes what is merged on stacks that run through `range`, before that is mapped anew.
    pub fn unmap(&mut self, pid: i32, range: &Range<u64>, time: u64, out: &mut Emitter<'_>) {
        // At an exec even waits without a stack go out, under the old program's name.
        let is_exec = *range == (0..u64::MAX);
        for tid in &self.unflushed {
            if let Some(thread) = self.threads.get_mut(tid)
                && thread.waiter.pid == pid
                && (is_exec || thread.short.stacks().any(|it| it.may_run_through(range)))
            {
                thread.short.flush(thread.waiter, time, true, out);
            }
        }
    }

    pub fn tick(&mut self, time: u64, out: &mut Emitter<'_>) {
        if time < self.next_flush {
            return;
        }
        self.next_flush = time.plus(FLUSH_INTERVAL);
        let due = self.unread.len().min(READINGS_PER_FLUSH);
        for tid in self.unread.drain(..due) {
            if let Some(thread) = self.threads.get_mut(&tid) {
                thread.run_delay.read(thread.waiter, &*self.live);
            }
        }
        // Threads can exit faster than their turns come.
        if self.unread.len() > 2 * self.threads.len() {
            self.unread.retain(|tid| self.threads.contains_key(tid));
        }
        self.unflushed.retain(|tid| {
            let Some(thread) = self.threads.get_mut(tid) else {
                return false;
            };
            thread.short.flush(thread.waiter, time, false, out);
            !thread.short.is_empty()
        });
    }

    /// Writes all waiting up to `time`, so that no sample reaches across it.
    pub fn split(&mut self, time: u64, out: &mut Emitter<'_>) {
        for thread in by_tid(self.threads.values_mut()) {
            thread.split(time, &*self.live, out);
        }
        self.unread.clear();
    }

    /// Writes all that is held back at `time`, apart from the open waits.
    pub fn flush(&mut self, time: u64, out: &mut Emitter<'_>) {
        for thread in by_tid(self.threads.values_mut()) {
            thread.flush(time, time, &*self.live, out);
        }
        self.unread.clear();
    }

    /// Writes the open waits that are `wanted` as far as `time`. They will be written whole too.
    pub fn show_open(
        &mut self,
        time: u64,
        mut wanted: impl FnMut(OpenWait) -> bool,
        out: &mut Emitter<'_>,
    ) {
        let mut is_wanted = |thread: &Thread| {
            let (tid, has_stack) = (thread.waiter.tid, thread.stack.is_some());
            let wait = thread.open_wait().map(|(since, _)| OpenWait {
                tid,
                since,
                has_stack,
            });
            wait.is_some_and(&mut wanted) && self.live.is_recorded(tid)
        };
        for thread in by_tid(self.threads.values_mut().filter(|it| is_wanted(it))) {
            thread.emit_until(time, out);
        }
    }

    /// Clips the waits that outlast the recording.
    pub fn finish(&mut self, time: u64, out: &mut Emitter<'_>) {
        let mut threads: Vec<_> = self.threads.drain().map(|(_, thread)| thread).collect();
        threads.sort_by_key(|thread| thread.waiter.tid);
        for mut thread in threads {
            if self.live.is_recorded(thread.waiter.tid) {
                let (before, is_woken) =
                    (out.summary.waits.blocked, thread.queued.woken_at.is_some());
                thread.end_wait(time, out);
                let totals = &mut out.summary.waits;
                totals.unfinished += if is_woken { 0 } else { totals.blocked - before };
            } else if thread.is_waiting() {
                out.summary.waits.dropped += 1;
            }
            thread.flush(time, time, &*self.live, out);
        }
    }
}

fn by_tid<'a>(threads: impl Iterator<Item = &'a mut Thread>) -> Vec<&'a mut Thread> {
    let mut threads: Vec<_> = threads.collect();
    threads.sort_by_key(|thread| thread.waiter.tid);
    threads
}
