//! Gathering each thread's single waits with their wake-ups, and for a critical path all its time.

use std::cmp::Reverse;
use std::ops::Range;
use std::time::Duration;

use prec_format::{Record, StackEnd, StackNote, WaitNote, WakerContext, misc};
use prec_pipeline::{Interval, ResolvedSample, TaskView, ThreadState, Wait, Wakeup};
use prec_symbols::names::escape_control_chars;
use prec_util::time::nanos;

use super::waits::unknown;
use super::{Collector, Key};
use crate::cause::history::{
    Activity, Birth, Ending, Life, LifeId, LoggedSample, MAX_STALLS, Segment, Sighting, Spot,
    Uncounted, WakerId,
};
use crate::collect::window::Window;
use crate::profile::{Thread, Totals};

/// prec 0.1.0 merged shorter waits without saying so: those with a stack, and those without.
const MAY_BE_MERGED: [Duration; 2] = [Duration::from_millis(1), Duration::from_millis(8)];
/// A thread that runs for longer between two waits has gone on to something else.
const MAX_RUN_BEFORE_RETRY: Duration = Duration::from_millis(2);
/// Over a second of the GIL's, which come every 5 ms.
const MAX_RETRIES: usize = 256;
/// Freeing a large process takes a while.
const MAX_RUN_BEFORE_DEATH: Duration = Duration::from_millis(100);

impl Collector {
    pub(super) fn wakeup(&mut self, wakeup: &Wakeup<'_>) -> Option<()> {
        self.history.as_ref()?;
        let (sample, note) = (wakeup.resolved.sample, wakeup.note);
        let thread = match note.outsider {
            None => self.any_thread(wakeup.resolved.task),
            Some(name) => {
                let name = match name.as_bytes() {
                    b"" => format!(":{}", sample.tid),
                    name => escape_control_chars(name),
                };
                self.threads.intern(Thread {
                    pid: sample.pid as u32,
                    tid: sample.tid as u32,
                    process: name.clone(),
                    is_kept: false,
                    name,
                })
            }
        };
        let key = self.key_in(thread, &wakeup.resolved);
        let history = self.history.as_mut()?;
        let sighting = Sighting::Wakeup {
            spot: Spot(history.spots.intern(key)),
            context: note.context,
            is_outsider: note.outsider.is_some(),
            is_last: false,
        };
        let waker = WakerId(history.wakers.intern(sighting));
        let is_recorded = note.outsider.is_none() && sample.tid > 0;
        let life = is_recorded.then(|| history.life_of(sample.tid));
        let woken = history.life_of(note.woken);
        history[woken].wakeup = Some((sample.time, waker, life));
        Some(())
    }

    /// Takes a wait's sample, unless it stands for several.
    pub(super) fn log_wait(&mut self, wait: &Wait<'_>, key: Option<Key>) -> Option<()> {
        let (sample, history) = (wait.resolved.sample, self.history.as_mut()?);
        let note = wait.note.unwrap_or(WaitNote::new(sample.period, false));
        let is_unknown =
            StackNote::from_misc(sample.misc).map(|it| it.end) == Some(StackEnd::NotTaken);
        let may_be_merged = sample.period < nanos(MAY_BE_MERGED[usize::from(is_unknown)]);
        if note.span.is_some()
            || note.count != 1
            || note.estimated
            || may_be_merged && !history.has_wakeups
            || !Window::is_real(sample.time)
        {
            return None;
        }
        let time = sample.time.saturating_sub(sample.period)..sample.time;
        let part = self.window.part_of(&time)?;
        let mut key = key.unwrap_or_else(|| {
            let thread = self.any_thread(wait.resolved.task);
            self.key_in(thread, &wait.resolved)
        });
        key.preempted = note.preempted;
        let blocked_until = match note.preempted {
            true => time.start,
            false => time.end.saturating_sub(note.runnable).max(time.start),
        };
        if self.is_kept(key.thread, sample.cpu) {
            let queued = (
                part.end.saturating_sub(part.start.max(blocked_until)),
                time.end - blocked_until,
            );
            let history = self.history.as_mut()?;
            for holder in WaitNote::holders(sample.raw).filter(|_| queued.0 > 0) {
                let held = history
                    .held
                    .entry((sample.tid as u32, holder.name, holder.pid));
                let share = u128::from(holder.time.min(queued.1)) * u128::from(queued.0)
                    / u128::from(queued.1);
                let held = held.or_default();
                *held = held.saturating_add(share as u64);
            }
        }
        self.begin_wait(
            wait.resolved.task,
            (key, sample.cpu),
            time,
            Some(blocked_until),
        )
    }

    /// Takes the time between two switches. A wait's own sample, if it has one, knows better.
    pub(super) fn log_interval(&mut self, interval: &Interval<'_>) -> Option<()> {
        let (task, time) = (interval.task, interval.time.clone());
        let history = self.history.as_mut().filter(|_| time.start < time.end)?;
        let (life, event) = (history.life_of(task.tid), history.wait_event);
        let ThreadState::Running(cpu) = interval.state else {
            let has_sample = history[life]
                .pending
                .as_ref()
                .is_some_and(|it| time.start < it.end);
            self.window.part_of(&time).filter(|_| !has_sample)?;
            let cpu = history[life].cpu;
            let preempted = interval.state == ThreadState::Preempted;
            let key = unknown(event, self.any_thread(task), preempted);
            return self.begin_wait(task, (key, cpu), time, None);
        };
        history[life].cpu = cpu;
        self.end_wait(life);
        let thread = self.any_thread(task);
        let history = self.history.as_mut()?;
        history[life].thread = Some(thread);
        history[life].ran = history[life].ran.saturating_add(time.end - time.start);
        self.window.part_of(&time)?;
        let activity = Activity::Running { thread };
        let (start, end) = (time.start, time.end);
        history.log(
            life,
            Segment {
                start,
                end,
                activity,
            },
        );
        Some(())
    }

    /// `key` is the sample's, if the filters keep it.
    pub(super) fn log_sample(
        &mut self,
        resolved: &ResolvedSample<'_>,
        key: Option<Key>,
    ) -> Option<()> {
        let sample = resolved.sample;
        self.history
            .as_ref()
            .filter(|it| it.has_room() && sample.tid > 0)?;
        let key = key.or_else(|| {
            let is_wanted = self.window.contains(sample.time);
            let thread = is_wanted.then(|| self.any_thread(resolved.task))?;
            Some(self.key_in(thread, resolved))
        })?;
        let history = self.history.as_mut()?;
        let logged = LoggedSample {
            time: sample.time,
            period: sample.period,
            spot: Spot(history.spots.intern(key)),
        };
        let life = history.life_of(sample.tid);
        history.log_sample(life, logged);
        Some(())
    }

    pub(super) fn log_record(&mut self, record: &Record<'_>) -> Option<()> {
        let history = self.history.as_mut()?;
        match record {
            Record::Fork(task) if task.misc & misc::FORK_EXEC == 0 => {
                let parent = history.life_of(task.ptid);
                let time = task.time;
                history.begin_life(
                    task.tid,
                    Life {
                        birth: Some(Birth { time, parent }),
                        ..Life::default()
                    },
                );
            }
            Record::Exit(task) => {
                let life = history.life_of(task.tid);
                self.exit(life);
            }
            Record::Comm(comm)
                if comm.is_exec() && history.is_launched && history.targets.is_empty() =>
            {
                history.targets.push(comm.tid)
            }
            Record::ThreadMap(threads) if !history.is_launched => {
                history.targets = threads.iter().map(|it| it.tid).collect()
            }
            _ => {}
        }
        Some(())
    }

    /// A wait is held back, since its sample and its interval come in either order.
    fn begin_wait(
        &mut self,
        task: TaskView<'_>,
        (key, cpu): (Key, u32),
        Range { start, end }: Range<u64>,
        blocked_until: Option<u64>,
    ) -> Option<()> {
        let is_kept = self.is_kept(key.thread, cpu);
        let history = self.history.as_mut()?;
        let (life, spot) = (history.life_of(task.tid), Spot(history.spots.intern(key)));
        let state = &mut history[life];
        state.thread = Some(key.thread);
        state.pending.take_if(|it| start < it.end);
        let wakeup = (state.wakeup).filter(|it| (start..=end).contains(&it.0) && !key.preempted);
        let (woken_at, waker, waker_life) = wakeup.unwrap_or((end, WakerId::UNKNOWN, None));
        let time = blocked_until.unwrap_or(if key.preempted { start } else { woken_at });
        let own = Ending {
            spot,
            time,
            waker,
            waker_life,
        };
        self.end_wait(life);
        self.history.as_mut()?[life].pending = Some(Uncounted {
            start,
            end,
            own,
            is_kept,
            logged_at: None,
        });
        Some(())
    }

    /// Logs the wait that was held back. If it blocked, it is counted once the next shows how it ended.
    fn end_wait(&mut self, life: LifeId) -> Option<()> {
        let history = self.history.as_mut()?;
        let mut wait = history[life].pending.take()?;
        wait.logged_at = history.log(life, wait.segment(wait.own));
        if wait.own.time <= wait.start {
            return self.count_wait(life, wait, wait.own);
        }
        let state = &history[life];
        let was_interrupted = state.blocked.last().is_some_and(|it| {
            matches!(history.wakers[it.own.waker.0], Sighting::Wakeup { context, .. } if context != WakerContext::Thread)
        });
        if !was_interrupted
            || state.ran > nanos(MAX_RUN_BEFORE_RETRY)
            || state.blocked.len() >= MAX_RETRIES
        {
            self.count_blocked(life);
        }
        let state = &mut self.history.as_mut()?[life];
        state.blocked.push(wait);
        state.ran = 0;
        Some(())
    }

    fn count_blocked(&mut self, life: LifeId) -> Option<()> {
        let mut waits = std::mem::take(&mut self.history.as_mut()?[life].blocked);
        let last = waits.last().map(|it| it.own);
        for (wait, last) in waits.drain(..).zip(last.into_iter().cycle()) {
            self.count_wait(life, wait, last);
        }
        let state = &mut self.history.as_mut()?[life];
        if !state.has_exited {
            state.blocked = waits;
        }
        Some(())
    }

    fn count_wait(&mut self, life: LifeId, wait: Uncounted, last: Ending) -> Option<()> {
        let (history, segment) = (self.history.as_mut()?, wait.segment(last));
        if let Some(logged) = wait
            .logged_at
            .and_then(|it| history[life].segments.get_mut(it))
        {
            logged.activity = segment.activity;
        }
        if let Some(stalls) = history.stalls.as_mut().filter(|_| wait.is_kept) {
            let longest = stalls.entry(wait.own.spot).or_default();
            longest.push(Reverse((wait.end - wait.start, segment)));
            if longest.len() > MAX_STALLS {
                longest.pop();
            }
        }
        let part = self.window.part_of(&(wait.start..wait.own.time));
        let part = part.filter(|it| wait.is_kept && !it.is_empty())?;
        let (key, length) = (
            [wait.own, last].map(|it| (it.spot, it.waker)),
            part.end - part.start,
        );
        history
            .woken
            .add(key, Totals::one_wait(length), Some((part.end, length)));
        Some(())
    }

    /// A signal that ended the thread's last wait may have killed it.
    fn exit(&mut self, life: LifeId) -> Option<()> {
        self.end_wait(life);
        let history = self.history.as_mut()?;
        history[life].has_exited = true;
        let waker = history[life].blocked.last().map(|it| it.own.waker);
        let mut sighting = history.wakers[waker.unwrap_or(WakerId::UNKNOWN).0];
        if let Sighting::Wakeup { is_last, .. } = &mut sighting
            && history[life].ran <= nanos(MAX_RUN_BEFORE_DEATH)
        {
            *is_last = true;
            let waker = WakerId(history.wakers.intern(sighting));
            history[life].blocked.last_mut()?.own.waker = waker;
        }
        self.count_blocked(life)
    }

    pub(super) fn finish_history(&mut self) -> Option<()> {
        let end = self.window.end();
        for life in self.history.as_ref()?.life_ids() {
            if let Some(Uncounted { own, .. }) = &mut self.history.as_mut()?[life].pending
                && (own.time >= end && own.waker == WakerId::UNKNOWN)
            {
                own.waker = WakerId::UNFINISHED;
            }
            self.end_wait(life);
            self.count_blocked(life);
        }
        Some(())
    }

    fn is_kept(&self, thread: u32, cpu: u32) -> bool {
        self.keeps_cpu(cpu) && self.threads[thread].is_kept
    }
}
