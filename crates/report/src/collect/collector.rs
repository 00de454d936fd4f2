//! Sums the samples of a stream of records by thread and stack.

mod ledger;
mod unspanned;
mod waits;

use super::sites::Tasks;
use prec_format::{
    Attr, AttrFlags, ByteOrder, Codec, Record, Sample, StackEnd, StackNote, context, misc,
};
use prec_symbols::Finder;
use prec_symbols::names::escape_control_chars;
use rustc_hash::FxHashMap;

use super::events;
use super::sites::Locator;
use super::switches::{Stretch, Switches, Task};
use super::window::Window;
use crate::Options;
use crate::intern::{Interner, PathId, Paths};
use crate::profile::{Thread, TimelineEvent, TimelineEventKind, Totals};
pub(super) use waits::MAX_STACK_DISTANCE;
use waits::MergedWaits;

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
pub(super) struct Gaps {
    pub(super) lost_records: u64,
    pub(super) lost_samples: u64,
    pub(super) throttled: u64,
    /// perf sums short waits without counting them.
    pub(super) uncounted_waits: bool,
    /// The nanoseconds of merged waits that had to be placed in time without their spans.
    pub(super) unspanned_waits: u64,
    /// The nanoseconds of waits shown as unknown, because their stacks come from another time.
    pub(super) distant_waits: u64,
    /// Some samples were taken by another event of their group.
    pub(super) read_events: Vec<usize>,
}

pub(super) struct Collector<'a> {
    pub(super) options: &'a Options,
    pub(super) locator: Locator<'a>,
    pub(super) window: Window,
    pub(super) threads: Interner<Thread>,
    /// The number of each live thread, or `None` if the filter drops it.
    current: FxHashMap<Task, Option<u32>>,
    pub(super) stacks: Paths,
    pub(super) keys: Interner<Key>,
    pub(super) totals: Vec<Totals>,
    pub(super) timeline: Vec<TimelineEvent>,
    switches: Switches,
    /// The recording has an event for waits.
    pub(super) has_waits: bool,
    merged: MergedWaits,
    /// The nanoseconds that each thread ran, by the switch records.
    pub(super) ran: FxHashMap<u32, u64>,
    /// The last value of each counter that samples read, by id and thread.
    counters: FxHashMap<(u64, i32), u64>,
    /// The samples of each event, before filtering.
    pub(super) samples: Vec<u64>,
    pub(super) gaps: Gaps,
    frames: Vec<u32>,
}

impl<'a> Collector<'a> {
    pub(super) fn new(finder: &'a Finder, options: &'a Options, window: Window) -> Self {
        Self {
            options,
            locator: Locator::new(finder),
            window,
            threads: Interner::default(),
            current: FxHashMap::default(),
            stacks: Paths::default(),
            keys: Interner::default(),
            totals: Vec::new(),
            timeline: Vec::new(),
            switches: Switches::default(),
            has_waits: false,
            merged: MergedWaits::default(),
            ran: FxHashMap::default(),
            counters: FxHashMap::default(),
            samples: Vec::new(),
            gaps: Gaps::default(),
            frames: Vec::new(),
        }
    }

    /// `tasks` must describe the moment before the record.
    pub(super) fn add(&mut self, record: &Record<'_>, codec: &Codec, tasks: &Tasks) {
        let (time, cpu) = record
            .trailer()
            .map_or((0, 0), |trailer| (trailer.time, trailer.cpu));
        if !matches!(record, Record::LostSamples(_)) {
            self.window.extend(time, 0);
        }
        match record {
            Record::Sample(sample) => self.sample(sample, codec, tasks),
            Record::Mmap(mmap) => self.locator.map(mmap),
            Record::Ksymbol(symbol) => self.locator.kernel_mut().symbol(symbol),
            Record::Comm(comm) => {
                let under_old_name = self.switches.split((comm.pid, comm.tid), time);
                self.stretch((comm.pid, comm.tid), under_old_name, tasks);
                self.current.remove(&(comm.pid, comm.tid));
                if comm.is_exec() {
                    self.locator.forget(comm.pid);
                }
                if comm.is_exec() && time != 0 {
                    for (task, stretch) in self.switches.exec((comm.pid, comm.tid), time) {
                        self.stretch(task, Some(stretch), tasks);
                    }
                    self.switches.seen((comm.pid, comm.tid), time, time, cpu);
                }
            }
            Record::Fork(task) => {
                self.current.remove(&(task.pid, task.tid));
                self.switches.fork((task.pid, task.tid));
                if task.pid == task.tid {
                    self.locator.forget(task.pid);
                }
            }
            Record::Exit(task) => {
                let stretch = self.switches.exit((task.pid, task.tid), task.time);
                self.stretch((task.pid, task.tid), stretch, tasks);
                self.merged.exit((task.pid, task.tid));
                if task.pid == task.tid {
                    self.locator.exited(task.pid);
                }
            }
            // The idle task has the same ids on every CPU, and reaped tasks all have -1.
            Record::Switch(switch) if switch.trailer.tid > 0 => {
                let task = (switch.trailer.pid, switch.trailer.tid);
                let stretch = match switch.is_out() {
                    true => self.switches.switch_out(task, time, switch.is_preempted()),
                    false => self.switches.switch_in(task, time, cpu),
                };
                self.stretch(task, stretch, tasks);
            }
            Record::Lost(lost) => {
                self.gaps.lost_records = self.gaps.lost_records.saturating_add(lost.count);
                self.end_stretches(tasks);
            }
            Record::LostSamples(lost) => {
                self.gaps.lost_samples = self.gaps.lost_samples.saturating_add(lost.count)
            }
            Record::Throttle(_) => self.gaps.throttled += 1,
            _ => {}
        }
    }

    pub(super) fn end_stretches(&mut self, tasks: &Tasks) {
        for (task, stretch) in self.switches.reset() {
            self.stretch(task, Some(stretch), tasks);
        }
    }

    fn stretch(&mut self, task: Task, stretch: Option<Stretch>, tasks: &Tasks) -> Option<()> {
        let (time, preempted) = match stretch? {
            Stretch::Ran { cpu, .. } if !self.keeps_cpu(cpu) => return None,
            Stretch::Ran { time, .. } => (time, None),
            Stretch::Out { time, preempted } => {
                if self.places_waits() {
                    let thread = self.thread(task, tasks);
                    self.switched_out((task, preempted), time.clone(), thread);
                }
                (self.options.timeline.then_some(time)?, Some(preempted))
            }
        };
        let thread = self.thread(task, tasks)?;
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

    fn thread(&mut self, task @ (pid, tid): Task, tasks: &Tasks) -> Option<u32> {
        *self.current.entry(task).or_insert_with(|| {
            let name_of = |tid| match tasks.name(tid) {
                Some(name) if !name.is_empty() => escape_control_chars(name),
                _ if tid == 0 => "swapper".to_owned(),
                _ => format!(":{tid}"),
            };
            let thread = Thread {
                pid: pid as u32,
                tid: tid as u32,
                name: name_of(tid),
                process: name_of(pid),
            };
            let filter = &self.options.filter;
            let keep = (filter.pids.is_empty() || filter.pids.contains(&thread.pid))
                && (filter.tids.is_empty() || filter.tids.contains(&thread.tid))
                && (filter.comms.is_empty() || filter.comms.contains(&thread.name));
            keep.then(|| self.threads.intern(thread))
        })
    }

    fn sample(&mut self, sample: &Sample<'_>, codec: &Codec, tasks: &Tasks) {
        let Some(event) = codec.events().get(sample.event) else {
            return;
        };
        self.samples.resize(codec.events().len(), 0);
        if events::is_off_cpu(event) {
            let unpacked = events::is_perfs_off_cpu(event)
                .then(|| unpack_wait(sample, codec.byte_order()))
                .flatten();
            let wait = unpacked
                .as_ref()
                .map_or(*sample, |&((pid, tid), period, ref chain)| Sample {
                    pid,
                    tid,
                    period,
                    ip: 0,
                    callchain: chain[..].into(),
                    ..*sample
                });
            let interval = events::interval(&codec.events()[0].attr).unwrap_or(u64::MAX);
            return self.wait(&wait, &event.attr, interval.min(1_000_000), tasks);
        }
        self.window.extend(sample.time, 0);
        let interval = events::interval(&event.attr).unwrap_or(0);
        if sample.tid > 0 {
            let since = sample.time.saturating_sub(interval);
            self.switches
                .seen((sample.pid, sample.tid), since, sample.time, sample.cpu);
        }
        let kept = self.window.contains(sample.time) && self.keeps_cpu(sample.cpu);
        let key = kept.then(|| self.key(sample, &event.attr, tasks)).flatten();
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
            if let Some(member) = codec.event_with_id(counter.id).filter(|_| period > 0) {
                if member != sample.event && !self.gaps.read_events.contains(&member) {
                    self.gaps.read_events.push(member);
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

    fn key(&mut self, sample: &Sample<'_>, attr: &Attr, tasks: &Tasks) -> Option<Key> {
        let thread = self.thread((sample.pid, sample.tid), tasks)?;
        let note = StackNote::from_misc(sample.misc);
        let monotonic =
            attr.flags.contains(AttrFlags::USE_CLOCKID) && attr.clockid == CLOCK_MONOTONIC;
        let mut locate = |space, address| match space {
            context::KERNEL => self.locator.in_kernel(address),
            context::USER | context::USER_DEFERRED => {
                self.locator
                    .in_process(tasks, sample.pid, address, sample.time, monotonic)
            }
            context::HYPERVISOR => self.locator.nowhere("[hypervisor]"),
            _ => self.locator.nowhere("[guest]"),
        };
        let mut space = context::USER;
        for entry in sample.callchain.iter() {
            match context::is_marker(entry) {
                true => space = entry,
                // What follows a deferred marker is a cookie, and zero ends a frame-pointer walk.
                false if space == context::USER_DEFERRED || entry == 0 => {}
                false => self.frames.push(locate(space, entry)),
            }
        }
        let not_taken = note.is_some_and(|note| note.end == StackEnd::NotTaken);
        if self.frames.is_empty() && sample.ip != 0 && !not_taken {
            let space = match sample.misc & misc::MODE_MASK {
                misc::KERNEL => context::KERNEL,
                misc::HYPERVISOR => context::HYPERVISOR,
                misc::GUEST_KERNEL | misc::GUEST_USER => context::GUEST,
                _ => context::USER,
            };
            self.frames.push(locate(space, sample.ip));
        }
        let frames = self.frames.drain(..).rev();
        let stack = frames.fold(PathId::EMPTY, |stack, site| self.stacks.push(stack, site));
        Some(Key {
            event: sample.event,
            thread,
            stack,
            note,
            preempted: false,
        })
    }
}

const CLOCK_MONOTONIC: i32 = 1;

/// Since Linux 6.16, perf keeps a wait's thread, length and stack in the raw field of a BPF event.
fn unpack_wait(sample: &Sample<'_>, order: ByteOrder) -> Option<(Task, u64, Vec<u64>)> {
    let is_little = order == ByteOrder::Little;
    let read = if is_little {
        u64::from_le_bytes
    } else {
        u64::from_be_bytes
    };
    let mut words = sample.raw.as_chunks().0.iter().map(|&word| read(word));
    let ids = words.next()?;
    let (high, low) = ((ids >> 32) as i32, ids as i32);
    let (period, length) = (words.next()?, usize::try_from(words.next()?).ok()?);
    let task = if is_little { (low, high) } else { (high, low) };
    (length <= words.len()).then(|| (task, period, words.take(length).collect()))
}
