//! Sums the samples and waits of a pipeline by thread and stack.

mod unspanned;
mod wait_log;
mod waits;

use std::time::Duration;

use prec_format::{AttrFlags, Codec, EventRole, EventUpdate, Malformed, Record, StackNote};
use prec_pipeline::{Interval, Item, ResolvedSample, TaskView, ThreadState};
use prec_symbols::names::escape_control_chars;
use prec_util::time::nanos;
use rustc_hash::FxHashMap;

use super::jit::Jit;
use super::locator::Locator;
use super::window::Window;
use crate::Options;
use crate::intern::{Interner, PathId, Paths};
use crate::profile::{Thread, TimelineEvent, TimelineEventKind, Totals};
pub(super) use waits::MAX_STACK_DISTANCE;
use waits::MergedWaits;

/// A wait goes on a timeline in pieces of at most this, unless they would be too many.
const MAX_TIMELINE_STEP: Duration = Duration::from_millis(1);

/// More than any recorder writes.
const MAX_RECORDED_NOTES: usize = 32;

/// A pid and a tid.
type ThreadId = (i32, i32);

/// What samples must share to be summed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) event: usize,
    pub(super) thread: u32,
    pub(super) stack: PathId,
    pub(super) note: Option<StackNote>,
    pub(super) preempted: bool,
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
    /// The number of each live thread, or `None` if the filter drops it.
    thread_numbers: FxHashMap<ThreadId, Option<u32>>,
    pub(super) stacks: Paths,
    pub(super) keys: Interner<Key>,
    pub(super) totals: Vec<Totals>,
    pub(super) timeline: Vec<TimelineEvent>,
    timeline_step: Duration,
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
    frames: Vec<u32>,
}

impl Collector {
    pub(super) fn new(codec: Codec, options: Options, window: Window, jit: Jit) -> Self {
        let events = codec.events();
        let sampling = events.iter().find(|it| it.role() == EventRole::Sampling);
        let interval = sampling.and_then(|it| it.attr.sample_interval());
        Self {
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
            frames: Vec::new(),
            codec,
        }
    }

    pub(super) fn add(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        match item {
            Item::Sample(sample) => self.sample(&sample),
            Item::Wait(wait) => self.wait(&wait),
            Item::Interval(interval) => drop(self.interval(interval)),
            Item::Pause(time) => {
                self.window.extend(time.end, time.end - time.start);
                let length = self.window.part_of(&time).map_or(0, |it| it.end - it.start);
                self.caveats.paused = self.caveats.paused.saturating_add(length);
            }
            Item::Record(record) => self.record(&*record.decode()?),
            _ => {}
        }
        Ok(())
    }

    /// Call this after the last item.
    pub(super) fn finish(&mut self) {
        self.count_merged_waits();
        self.locator.jit.finish(&mut self.locator.sites);
    }

    fn record(&mut self, record: &Record<'_>) {
        if let (Some(trailer), false) = (record.trailer(), matches!(record, Record::LostSamples(_)))
        {
            self.window.extend(trailer.time, 0);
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
                if self.places_waits() {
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
            }
        }
        Some(())
    }

    fn keeps_cpu(&self, cpu: u32) -> bool {
        let cpus = &self.options.filter.cpus;
        cpus.is_empty() || cpus.contains(&cpu)
    }

    fn thread(&mut self, task: TaskView<'_>) -> Option<u32> {
        let (pid, tid) = (task.pid, task.tid);
        *self.thread_numbers.entry((pid, tid)).or_insert_with(|| {
            let name_of = |name: Option<&[u8]>, tid| match name {
                Some(name) if !name.is_empty() => escape_control_chars(name),
                _ if tid == 0 => "swapper".to_owned(),
                _ => format!(":{tid}"),
            };
            let thread = Thread {
                pid: pid as u32,
                tid: tid as u32,
                name: name_of(task.name(), tid),
                process: name_of(task.process_name(), pid),
            };
            let filter = &self.options.filter;
            let keep = (filter.pids.is_empty() || filter.pids.contains(&thread.pid))
                && (filter.tids.is_empty() || filter.tids.contains(&thread.tid))
                && (filter.comms.is_empty() || filter.comms.contains(&thread.name));
            keep.then(|| self.threads.intern(thread))
        })
    }

    fn sample(&mut self, resolved: &ResolvedSample<'_>) {
        let (sample, event) = (resolved.sample, resolved.event);
        self.window.extend(sample.time, 0);
        let interval = event.attr.sample_interval().map_or(0, nanos);
        let kept = self.window.contains(sample.time) && self.keeps_cpu(sample.cpu);
        let key = kept.then(|| self.key(resolved)).flatten();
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
    fn add_totals(&mut self, key: Key, totals: Totals) -> u32 {
        let entry = self.keys.intern(key);
        self.totals
            .resize_with(self.keys.values().len(), Totals::default);
        self.totals[entry as usize] += totals;
        entry
    }

    fn count(&mut self, key: Key, totals: Totals, time: u64, length: u64) {
        let entry = self.add_totals(key, totals);
        if self.options.timeline && Window::is_real(time) {
            self.timeline.push(TimelineEvent {
                time,
                length,
                what: TimelineEventKind::Sample { entry },
            });
        }
    }

    fn key(&mut self, resolved: &ResolvedSample<'_>) -> Option<Key> {
        let (sample, thread) = (resolved.sample, self.thread(resolved.task)?);
        self.locator.locate(resolved, &mut self.frames);
        let frames = self.frames.drain(..).rev();
        let stack = frames.fold(PathId::EMPTY, |stack, site| self.stacks.push(stack, site));
        Some(Key {
            event: sample.event,
            thread,
            stack,
            note: StackNote::from_misc(sample.misc),
            preempted: false,
        })
    }
}
