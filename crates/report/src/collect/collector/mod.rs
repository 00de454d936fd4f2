//! Sums the samples and waits of a pipeline by thread and stack.

mod history;
mod locks;
mod unspanned;
mod wait_log;
mod waits;

use std::ops::Range;
use std::time::Duration;

use prec_format::{
    AttrFlags, Codec, EventRole, EventUpdate, Malformed, Record, RunQueueTime, StackNote,
};
use prec_pipeline::{Interval, Item, ResolvedSample, TaskView, ThreadState};
use prec_symbols::names::escape_control_chars;
use prec_util::time::nanos;
use rustc_hash::FxHashMap;

use super::jit::Jit;
use super::locator::Locator;
use super::tracks::Log;
use super::window::Window;
use crate::cause::history::History;
use crate::intern::{Interner, PathId, Paths};
use crate::profile::{Thread, TimelineEvent, TimelineEventKind, Totals};
use crate::tracks::Event;
use crate::{Filter, Options};
pub(super) use locks::Locks;
pub(crate) use waits::MAX_STACK_DISTANCE;
use waits::MergedWaits;
pub(super) use waits::unknown;

/// A wait goes on a timeline in pieces of at most this, unless they would be too many.
const MAX_TIMELINE_STEP: Duration = Duration::from_millis(1);

/// More than any recorder writes.
const MAX_RECORDED_NOTES: usize = 32;

/// A pid and a tid.
type ThreadId = (i32, i32);

/// What samples must share to be summed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Key {
    pub(crate) event: usize,
    pub(super) thread: u32,
    pub(super) stack: PathId,
    pub(super) note: Option<StackNote>,
    pub(super) preempted: bool,
    /// It is the part of a wait that came after its wake-up.
    pub(super) runnable: bool,
}

/// What the recorder did not get, and other reasons for doubt.
#[derive(Default)]
pub(super) struct Caveats {
    pub(super) lost_records: u64,
    pub(super) lost_samples: u64,
    pub(super) throttled: u64,
    /// The nanoseconds for which the recording was paused.
    pub(super) paused: u64,
    /// perf sums short waits without counting them.
    pub(super) uncounted_waits: bool,
    /// The nanoseconds of merged waits that had to be placed in time without their spans.
    pub(super) unspanned_waits: u64,
    /// The nanoseconds of waits shown as unknown, because their stacks come from another time.
    pub(super) distant_waits: u64,
    /// Some samples were taken by another event of their group.
    pub(super) read_events: Vec<usize>,
    /// What the recorder itself had to say.
    pub(super) notes: Vec<String>,
}

pub(super) struct Collector {
    pub(super) codec: Codec,
    pub(super) options: Options,
    pub(super) locator: Locator,
    pub(super) window: Window,
    pub(super) threads: Interner<Thread>,
    /// The number of each live thread that has needed one, and whether the filter keeps it.
    thread_numbers: FxHashMap<ThreadId, (Option<u32>, bool)>,
    pub(super) stacks: Paths,
    pub(super) keys: Interner<Key>,
    pub(super) totals: Vec<Totals>,
    pub(super) timeline: Vec<TimelineEvent>,
    timeline_step: Duration,
    /// For the page.
    pub(super) log: Option<Log>,
    /// The recording has an event for waits.
    has_waits: bool,
    merged: MergedWaits,
    /// The nanoseconds that each thread ran, by the switch records.
    pub(super) ran: FxHashMap<u32, u64>,
    /// The last value of each counter that samples read, by id and thread.
    counters: FxHashMap<(u64, i32), u64>,
    /// The samples of each event, before filtering.
    pub(super) samples: Vec<u64>,
    pub(super) caveats: Caveats,
    pub(super) history: Option<History>,
    pub(super) locks: Option<Locks>,
    pub(super) pauses: Vec<Range<u64>>,
    /// By tid.
    pub(super) run_queues: FxHashMap<u32, RunQueueTime>,
    frames: Vec<u32>,
}

impl Collector {
    pub(super) fn new(codec: Codec, options: Options, window: Window, jit: Jit) -> Self {
        let events = codec.events();
        let sampling = events.iter().find(|it| it.role() == EventRole::Sampling);
        let interval = sampling.and_then(|it| it.attr.sample_interval());
        Self {
            log: options.page.then(Log::default),
            options,
            locator: Locator::new(jit),
            window,
            threads: Interner::default(),
            thread_numbers: FxHashMap::default(),
            stacks: Paths::default(),
            keys: Interner::default(),
            totals: Vec::new(),
            timeline: Vec::new(),
            timeline_step: interval.unwrap_or(Duration::MAX).min(MAX_TIMELINE_STEP),
            has_waits: events.iter().any(|it| it.role().is_waits()),
            merged: MergedWaits::default(),
            ran: FxHashMap::default(),
            counters: FxHashMap::default(),
            samples: vec![0; events.len()],
            caveats: Caveats::default(),
            history: None,
            locks: None,
            pauses: Vec::new(),
            run_queues: FxHashMap::default(),
            frames: Vec::new(),
            codec,
        }
    }

    pub(super) fn add(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        match item {
            Item::Sample(sample) if self.locks.is_some() => {
                self.window.extend(sample.sample.time, 0);
                self.lock_sample(&sample);
            }
            Item::Wait(_) | Item::Wakeup(_) | Item::Interval(_) if self.locks.is_some() => {}
            Item::Sample(sample) => self.sample(&sample),
            Item::Wakeup(wakeup) => drop(self.wakeup(&wakeup)),
            Item::Wait(wait) => self.wait(&wait),
            Item::Interval(interval) => {
                self.log_interval(&interval);
                self.interval(interval);
            }
            Item::Pause(time) => {
                self.window.extend(time.end, time.end - time.start);
                let length = self.window.part_of(&time).map_or(0, |it| it.end - it.start);
                self.caveats.paused = self.caveats.paused.saturating_add(length);
                self.pauses.push(time);
            }
            Item::Record(record) => self.record(&*record.decode()?),
            _ => {}
        }
        Ok(())
    }

    /// Call this after the last item.
    pub(super) fn finish(&mut self) {
        self.count_merged_waits();
        self.finish_history();
        self.locator.jit.finish(&mut self.locator.sites);
    }

    fn record(&mut self, record: &Record<'_>) {
        if let (Some(trailer), false) = (record.trailer(), matches!(record, Record::LostSamples(_)))
        {
            self.window.extend(trailer.time, 0);
        }
        self.log_record(record);
        if let (Record::Lost(_) | Record::LostSamples(_), Some(locks)) = (record, &mut self.locks) {
            locks.forget_open_waits();
        }
        let caveats = &mut self.caveats;
        match record {
            Record::Mmap(mmap) => self.locator.map(mmap),
            Record::Ksymbol(symbol) => self.locator.kernel_symbol(symbol),
            Record::Comm(comm) => {
                self.thread_numbers.remove(&(comm.pid, comm.tid));
                if comm.is_exec() {
                    self.locator.forget(comm.pid);
                }
            }
            Record::Fork(task) => {
                self.thread_numbers.remove(&(task.pid, task.tid));
                if task.pid == task.tid {
                    self.locator.forget(task.pid);
                }
            }
            Record::Exit(task) => {
                self.merged.exit((task.pid, task.tid));
                if task.pid == task.tid {
                    self.locator.exited(task.pid);
                }
            }
            Record::Lost(lost) => {
                caveats.lost_records = caveats.lost_records.saturating_add(lost.count)
            }
            Record::LostSamples(lost) => {
                caveats.lost_samples = caveats.lost_samples.saturating_add(lost.count)
            }
            Record::EventUpdate { update, .. } => match update {
                EventUpdate::Function { number, function } => {
                    self.locator
                        .sites
                        .functions
                        .insert(*number, function.clone());
                }
                EventUpdate::Note(note) if caveats.notes.len() < MAX_RECORDED_NOTES => {
                    caveats.notes.push(escape_control_chars(note.as_bytes()))
                }
                // It does not say when in the recording the thread waited.
                EventUpdate::RunQueue(new) if !self.window.is_filter() => {
                    add_run_queue_time(self.run_queues.entry(new.tid as u32).or_default(), new)
                }
                _ => {}
            },
            Record::Throttle(_) => caveats.throttled += 1,
            _ => {}
        }
    }

    fn interval(&mut self, interval: Interval<'_>) -> Option<()> {
        let Interval {
            task, time, state, ..
        } = interval;
        let preempted = match state {
            ThreadState::Running(cpu) => self.keeps_cpu(cpu).then_some(None)?,
            _ => {
                let preempted = state == ThreadState::Preempted;
                if self.places_waits() || self.log.is_some() {
                    let thread = self.thread(task);
                    self.switched_out(((task.pid, task.tid), preempted), time.clone(), thread);
                }
                self.options.timeline.then_some(Some(preempted))?
            }
        };
        let thread = self.thread(task)?;
        let (time, length) = self
            .window
            .clip(time.end, time.end.saturating_sub(time.start))?;
        match preempted {
            Some(preempted) => self.timeline.push(TimelineEvent {
                time,
                length,
                what: TimelineEventKind::SwitchedOut { thread, preempted },
            }),
            None => {
                let ran = self.ran.entry(thread).or_default();
                *ran = ran.saturating_add(length);
                if let Some(log) = &mut self.log {
                    log.ran.push(Event::during(thread, &(time - length..time)));
                }
            }
        }
        Some(())
    }

    fn keeps_cpu(&self, cpu: u32) -> bool {
        let cpus = &self.options.filter.cpus;
        cpus.is_empty() || cpus.contains(&cpu)
    }

    /// The thread's number, unless the filter drops it.
    fn thread(&mut self, task: TaskView<'_>) -> Option<u32> {
        let (number, is_kept) = *self
            .thread_numbers
            .entry((task.pid, task.tid))
            .or_insert_with(|| {
                let thread = describe(task, &self.options.filter);
                let is_kept = thread.is_kept;
                (is_kept.then(|| self.threads.intern(thread)), is_kept)
            });
        number.filter(|_| is_kept)
    }

    /// A thread that the filter drops can still be the cause of a wait that it keeps.
    fn any_thread(&mut self, task: TaskView<'_>) -> u32 {
        self.thread(task).unwrap_or_else(|| {
            let (number, _) = self.thread_numbers.entry((task.pid, task.tid)).or_default();
            *number.get_or_insert_with(|| self.threads.intern(describe(task, &self.options.filter)))
        })
    }

    fn sample(&mut self, resolved: &ResolvedSample<'_>) {
        let (sample, event) = (resolved.sample, resolved.event);
        self.window.extend(sample.time, 0);
        let interval = event.attr.sample_interval().map_or(0, nanos);
        let kept = self.window.contains(sample.time) && self.keeps_cpu(sample.cpu);
        let key = kept.then(|| self.key(resolved)).flatten();
        self.log_sample(resolved, key);
        let count = |this: &mut Self, event: usize, period| {
            this.samples[event] += 1;
            if let Some(key) = key {
                let totals = Totals {
                    count: 1,
                    period,
                    ..Totals::default()
                };
                this.count(Key { event, ..key }, totals, sample.time, interval);
            }
        };
        if sample.read.iter().all(|counter| counter.id == 0) {
            return count(self, sample.event, sample.period);
        }
        // Like perf, make one sample for each counter that has moved since it was last read.
        for counter in sample.read.iter() {
            let thread = if event.attr.flags.contains(AttrFlags::INHERIT) {
                sample.tid
            } else {
                0
            };
            let before = self
                .counters
                .insert((counter.id, thread), counter.value)
                .unwrap_or(0);
            let period = counter.value.saturating_sub(before);
            if let Some(member) = self.codec.event_with_id(counter.id).filter(|_| period > 0) {
                if member != sample.event && !self.caveats.read_events.contains(&member) {
                    self.caveats.read_events.push(member);
                }
                count(self, member, period);
            }
        }
    }

    /// Returns the number of the key's entry.
    fn add_totals(&mut self, key: Key, mut totals: Totals) -> u32 {
        totals.squares = (totals.period / 1000).saturating_mul(totals.longest / 1000);
        let entry = self.keys.intern(key);
        self.totals
            .resize_with(self.keys.values().len(), Totals::default);
        self.totals[entry as usize] += totals;
        entry
    }

    fn count(&mut self, key: Key, totals: Totals, time: u64, length: u64) {
        let entry = self.add_totals(key, totals);
        if let Some(log) = &mut self.log {
            let flags = if Window::is_real(time) {
                0
            } else {
                Event::TIMELESS
            };
            log.sampled
                .push(match self.codec.events()[key.event].role().is_waits() {
                    true => {
                        Event::waits(entry, &(time.saturating_sub(length)..time), totals, flags)
                    }
                    false => Event::sample(entry, time, totals.period),
                });
        }
        if self.options.timeline && Window::is_real(time) {
            self.timeline.push(TimelineEvent {
                time,
                length,
                what: TimelineEventKind::Sample { entry },
            });
        }
    }

    fn key(&mut self, resolved: &ResolvedSample<'_>) -> Option<Key> {
        let thread = self.thread(resolved.task)?;
        Some(self.key_in(thread, resolved))
    }

    fn key_in(&mut self, thread: u32, resolved: &ResolvedSample<'_>) -> Key {
        self.locator.locate(resolved, &mut self.frames);
        let frames = self.frames.drain(..).rev();
        Key {
            event: resolved.sample.event,
            thread,
            stack: frames.fold(PathId::EMPTY, |stack, site| self.stacks.push(stack, site)),
            note: StackNote::from_misc(resolved.sample.misc),
            preempted: false,
            runnable: false,
        }
    }
}

fn add_run_queue_time(sum: &mut RunQueueTime, new: &RunQueueTime) {
    sum.time = sum.time.saturating_add(new.time);
    match (&mut sum.throttling, &new.throttling) {
        (Some(sum), Some(new)) if sum.cgroup == new.cgroup => {
            sum.time = sum.time.saturating_add(new.time)
        }
        (sum, new) => *sum = new.clone().or(sum.take()),
    }
}

fn describe(task: TaskView<'_>, filter: &Filter) -> Thread {
    let name_of = |name: Option<&[u8]>, tid| match name {
        Some(name) if !name.is_empty() => escape_control_chars(name),
        _ if tid == 0 => "swapper".to_owned(),
        _ => format!(":{tid}"),
    };
    let (pid, tid, name) = (
        task.pid as u32,
        task.tid as u32,
        name_of(task.name(), task.tid),
    );
    let comm = task.name().filter(|it| !it.is_empty());
    Thread {
        pid,
        tid,
        is_kept: filter.keeps((pid, tid), comm.unwrap_or(name.as_bytes())),
        name,
        process: name_of(task.process_name(), task.pid),
    }
}
