//! Making `offcpu-time` samples.

use std::ops::Range;

use prec_format::{
    CpuHolder, EventUpdate, NamedFrame, RawRecords, Record, Regs, RunQueueTime, Sample, StackEnd,
    StackNote, WaitNote, context, misc,
};

use super::queued::Queued;
use crate::resolve::Resolver;
use crate::scheduler::Scheduler;
use crate::{Sink, Summary};

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Waiter {
    pub pid: i32,
    pub tid: i32,
    /// Where it ran last.
    pub cpu: u32,
}

/// The parts of a sample that tell where a thread waits: a chain, or registers and a dump.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct WaitStack {
    misc: u16,
    ip: u64,
    chain: Vec<u64>,
    abi: u64,
    mask: u64,
    registers: Vec<u64>,
    dump: Vec<u8>,
}

impl WaitStack {
    /// Whether the stack may have a frame in the range. A dump may, since it has not been unwound.
    pub(super) fn may_run_through(&self, code: &Range<u64>) -> bool {
        !self.dump.is_empty() || self.chain.iter().any(|it| code.contains(it))
    }

    pub(super) fn has_named_frames(&self) -> bool {
        has_named_frames(self.chain.iter().copied())
    }

    pub fn of(sample: &Sample<'_>) -> Self {
        Self {
            misc: sample.misc,
            ip: sample.ip,
            chain: sample.callchain.iter().collect(),
            abi: sample.regs_user.abi,
            mask: sample.regs_user.mask,
            registers: sample.regs_user.values.iter().collect(),
            dump: sample.stack_user.to_vec(),
        }
    }
}

pub(super) fn has_named_frames(mut chain: impl Iterator<Item = u64>) -> bool {
    chain.any(|it| NamedFrame::at(it).is_some())
}

/// Where waits go.
pub(crate) struct Emitter<'a> {
    /// The index of `offcpu-time` in the output.
    pub event: usize,
    /// Waits are then left out.
    pub is_paused: bool,
    /// `None` unless wake-ups are recorded.
    pub scheduler: Option<&'a Scheduler>,
    pub resolver: &'a mut Resolver,
    pub sink: &'a mut dyn Sink,
    pub summary: &'a mut Summary,
}

impl Emitter<'_> {
    /// Gives out one wait.
    pub(super) fn single(
        &mut self,
        waiter: Waiter,
        wait: Range<u64>,
        preempted: bool,
        queued: &Queued,
        stack: Option<&WaitStack>,
    ) {
        let length = wait.end.saturating_sub(wait.start);
        let mut note = WaitNote::new(length, preempted);
        if !preempted {
            note.runnable = queued.runnable(&wait);
            self.count_woken(queued, length);
        }
        let since = wait.end - if preempted { length } else { note.runnable };
        let holders = (self.scheduler).map(|it| queued.holders(since..wait.end, it));
        let holders = holders.unwrap_or_default();
        self.emit(waiter, wait.end, length, (note, &holders), stack);
    }

    /// Counts a blocked wait of that `length`, if its wake-up is known.
    pub(super) fn count_woken(&mut self, queued: &Queued, length: u64) {
        if queued.woken_at.is_some() && !self.is_paused {
            self.summary.waits.woken += length;
        }
    }

    pub(super) fn run_queue_time(&mut self, time: RunQueueTime) {
        let (codec, mut bytes) = (self.resolver.codec(), Vec::new());
        let record = Record::EventUpdate {
            id: codec.events()[self.event].ids.first().copied().unwrap_or(0),
            update: EventUpdate::RunQueue(time),
        };
        if !self.is_paused && codec.encode(&record, &mut bytes).is_ok() {
            for raw in RawRecords::new(codec.byte_order(), &bytes) {
                self.summary.malformed += u64::from(self.resolver.record(raw, self.sink).is_err());
            }
        }
    }

    pub(super) fn emit(
        &mut self,
        waiter: Waiter,
        time: u64,
        length: u64,
        (note, holders): (WaitNote, &[CpuHolder]),
        stack: Option<&WaitStack>,
    ) {
        if length == 0 || self.is_paused {
            return;
        }
        let not_taken = StackNote::new(StackEnd::NotTaken);
        // perf names address 0 "[unknown]", but shows no frame at all for an empty chain.
        let unknown = || WaitStack {
            misc: not_taken.into_misc(misc::USER),
            chain: vec![context::USER, 0],
            ..WaitStack::default()
        };
        let fallback;
        let stack = match stack {
            Some(stack) => stack,
            None => {
                fallback = unknown();
                &fallback
            }
        };
        let sample = Sample {
            event: self.event,
            misc: stack.misc,
            ip: stack.ip,
            pid: waiter.pid,
            tid: waiter.tid,
            cpu: waiter.cpu,
            time,
            period: length,
            callchain: stack.chain[..].into(),
            raw: &note.to_whole_raw(holders),
            regs_user: Regs {
                abi: stack.abi,
                mask: stack.mask,
                values: stack.registers[..].into(),
            },
            stack_user: &stack.dump,
            ..Sample::default()
        };
        if self.resolver.sample(&sample, None, self.sink).is_err() {
            self.summary.malformed += 1;
            return;
        }
        self.summary.saw_sample_at(time);
        let totals = &mut self.summary.waits;
        totals.count += u64::from(note.count);
        *if note.preempted {
            &mut totals.preempted
        } else {
            &mut totals.blocked
        } += length;
        totals.runnable += note.runnable;
        totals.estimated += if note.estimated { length } else { 0 };
        if let Some(stack_note) = StackNote::from_misc(stack.misc) {
            totals.stacks.add(stack_note, length);
        }
    }
}
