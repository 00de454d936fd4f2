//! The last pass: give samples their chains, account for waits, and encode in order.

use prec_format::{
    Codec, CounterTotals, RawRecord, Record, RecordKind, Sample, SampleType, SortedRecords,
    StackEnd, StackNote, misc,
};

use super::chain::with_chain;
use super::follow::{Plan, Step, is_switch};
use super::has_dump;
use crate::Summary;
use crate::deep::{Continued, DeepStacks, Subject};
use crate::offcpu::{Emitter, OffCpu, WaitStack};
use crate::workers::{Context, Job, Workers};

pub(super) struct Output {
    pub codec: Codec,
    pub bytes: Vec<u8>,
    pub summary: Summary,
    totals: Option<CounterTotals>,
    off_cpu: Option<OffCpu>,
    deep: Option<DeepStacks>,
    chain: Vec<u64>,
    last_switch: u64,
}

impl Output {
    pub fn new(
        codec: Codec,
        totals: Option<CounterTotals>,
        off_cpu: Option<OffCpu>,
        deep: Option<DeepStacks>,
    ) -> Self {
        Self {
            codec,
            bytes: Vec::new(),
            summary: Summary::default(),
            totals,
            off_cpu,
            deep,
            chain: Vec::new(),
            last_switch: 0,
        }
    }

    pub fn write(
        &mut self,
        input: &Codec,
        due: SortedRecords<'_>,
        plan: &mut Plan,
        workers: &Workers,
        context: Option<Context<'_>>,
    ) {
        self.bytes.clear();
        let mut steps = plan.steps.iter().peekable();
        let mut jobs = plan.jobs.iter().enumerate().peekable();
        let mut chain = std::mem::take(&mut self.chain);
        for (index, (time, raw)) in due.iter().enumerate() {
            if is_switch(raw.kind) {
                self.last_switch = time;
            }
            let (mut bytes, mut is_alive) = (raw.bytes, true);
            while let Some((_, step)) = steps.next_if(|(at, _)| *at == index) {
                match step {
                    Step::Insert(range) => self.bytes.extend_from_slice(&plan.bytes[range.clone()]),
                    Step::Replace(range) => bytes = &plan.bytes[range.clone()],
                    Step::Unmap { pid, range } => {
                        self.waits(|it, out| it.unmap(*pid, range, time, out))
                    }
                    Step::Dead => is_alive = false,
                }
            }
            if raw.kind != RecordKind::SAMPLE {
                if self.observe(input, raw, time, is_alive) {
                    self.bytes.extend_from_slice(bytes);
                }
                continue;
            }
            let Ok(sample) = input.decode_sample(raw) else {
                self.summary.malformed += 1;
                continue;
            };
            let job = jobs.next_if(|(_, job)| job.index == index);
            if let (Some((number, job)), Some(context)) = (job, context) {
                let frames = workers.frames(number, job);
                let end = self.unwound(input, context, &sample, job, frames, &mut chain);
                if end == StackEnd::Unmapped && context.live.is_some() {
                    plan.suspects.push(sample.pid);
                }
            } else if !self.wait_sample(&sample, None) {
                self.sample(input, &sample, Some(raw));
            }
        }
        self.chain = chain;
        if let Some((time, _)) = due.iter().next_back() {
            self.waits(|it, out| it.tick(time, out));
        }
    }

    fn waits(&mut self, action: impl FnOnce(&mut OffCpu, &mut Emitter<'_>)) {
        if let Some(off_cpu) = &mut self.off_cpu {
            action(
                off_cpu,
                &mut Emitter {
                    codec: &self.codec,
                    bytes: &mut self.bytes,
                    summary: &mut self.summary,
                },
            );
        }
    }

    fn deep(&mut self, action: impl FnOnce(&mut DeepStacks)) {
        self.deep.as_mut().map(action);
    }

    /// Acts on a record other than a sample, and returns whether it belongs in the output.
    fn observe(&mut self, input: &Codec, raw: RawRecord<'_>, time: u64, is_alive: bool) -> bool {
        let is_needed = self.totals.is_some() || self.off_cpu.is_some();
        let needs_switches = || {
            self.off_cpu.is_some() || self.deep.as_ref().is_some_and(DeepStacks::follows_switches)
        };
        if !is_needed || is_switch(raw.kind) && !needs_switches() {
            return true;
        }
        match input.decode(raw) {
            Ok(Record::Switch(switch)) => {
                self.deep(|it| it.switch(&switch));
                self.waits(|it, out| it.switch(&switch, is_alive, out));
            }
            Ok(Record::Fork(task)) => {
                self.forget_thread(task.tid);
                self.waits(|it, out| it.fork(&task, time, out));
            }
            Ok(Record::Exit(task)) => {
                self.forget_thread(task.tid);
                self.deep(|it| it.exited(task.tid));
                self.waits(|it, out| it.exit(task.tid, time, out));
            }
            Ok(Record::Comm(comm)) if comm.is_exec() => {
                self.deep(|it| it.forget(comm.tid));
                self.waits(|it, _| it.exec(comm.pid, comm.tid));
            }
            Ok(Record::Lost(lost)) if lost.count == 0 => {
                self.deep(DeepStacks::records_were_lost);
                self.waits(|it, out| it.open_gap(time, out));
                return false;
            }
            Ok(Record::Lost(_)) => self.waits(|it, _| it.close_gap(time)),
            Ok(_) => {}
            Err(_) => {
                self.summary.malformed += 1;
                return false;
            }
        }
        true
    }

    fn forget_thread(&mut self, tid: i32) {
        if let Some(totals) = &mut self.totals {
            totals.forget_thread(tid);
        }
        self.deep(|it| it.forget(tid));
    }

    /// Writes a sample whose walk gave `frames`, or a longer one if there is. Returns how it ends.
    fn unwound(
        &mut self,
        input: &Codec,
        context: Context<'_>,
        sample: &Sample<'_>,
        job: &Job,
        frames: &[u64],
        chain: &mut Vec<u64>,
    ) -> StackEnd {
        let attr = &input.events()[sample.event].attr;
        let subject = match &self.off_cpu {
            Some(it) if it.is_reading(sample.event) => Subject::BlockedThread,
            Some(it) if it.takes(sample.event) => Subject::Switch,
            _ => Subject::RunningThread,
        };
        let (mut note, mut frames, mut longer) = (job.outcome.note, frames, None);
        if let Some(deep) = &mut self.deep {
            let Continued {
                joined,
                if_still_until,
            } = deep.continue_walk(context, attr, sample, job, subject);
            if let Some(outcome) = joined {
                self.summary.joined += u64::from(subject == Subject::RunningThread);
                (note, frames) = (outcome.note, deep.frames(&outcome));
            }
            longer = if_still_until.map(|(outcome, until)| {
                let sample = with_chain(sample, attr, outcome.note, deep.frames(&outcome), chain);
                self.summary.saw_chain(sample.callchain);
                (WaitStack::of(&sample), until)
            });
        }
        if note.end == StackEnd::NoBinary
            && let Some(object) = frames
                .last()
                .and_then(|&last| job.space.find(last)?.backing.as_ref())
        {
            object.count_cut_stack();
        }
        let sample = with_chain(sample, attr, note, frames, chain);
        self.summary.saw_chain(sample.callchain);
        if !self.wait_sample(&sample, longer) {
            self.sample(input, &sample, None);
        }
        note.end
    }

    /// Takes the sample if it only brings the stack of a wait, and returns whether it did.
    fn wait_sample(&mut self, sample: &Sample<'_>, longer: Option<(WaitStack, u64)>) -> bool {
        let Some(off_cpu) = self.off_cpu.as_mut().filter(|it| it.takes(sample.event)) else {
            return false;
        };
        // A thread that may not be read is known to be blocked, but not where.
        let has_stack = sample.ip != 0 || sample.misc & misc::MODE_MASK == misc::KERNEL;
        off_cpu.stack(sample, || has_stack.then(|| WaitStack::of(sample)), longer);
        true
    }

    /// Writes a sample; as `unchanged`, if that is given and nothing else needs rewriting.
    fn sample(&mut self, input: &Codec, sample: &Sample<'_>, unchanged: Option<RawRecord<'_>>) {
        let note = StackNote::from_misc(sample.misc).filter(|_| unchanged.is_none());
        let event = &input.events()[sample.event];
        self.summary.samples += 1;
        self.summary.saw_sample_at(sample.time);
        match note {
            Some(note) => self.summary.stacks.add(note, 1),
            None if has_dump(event) => self.summary.dumps_kept += 1,
            None => self.summary.saw_chain(sample.callchain),
        }
        let totals = self
            .totals
            .as_mut()
            .filter(|_| event.attr.sample_type.contains(SampleType::READ));
        let encoded = match (totals, unchanged) {
            (Some(totals), _) => self.codec.encode_sample(
                &Sample {
                    read: totals.rewrite(sample),
                    ..*sample
                },
                &mut self.bytes,
            ),
            (None, None) => self.codec.encode_sample(sample, &mut self.bytes),
            (None, Some(raw)) => return self.bytes.extend_from_slice(raw.bytes),
        };
        self.summary.malformed += u64::from(encoded.is_err());
    }

    pub fn finish(mut self, time: u64) -> (Vec<u8>, Summary) {
        self.bytes.clear();
        // Switches are recorded for a moment after the recording has ended.
        let time = time.max(self.last_switch);
        self.waits(|it, out| it.finish(time, out));
        (self.bytes, self.summary)
    }
}
