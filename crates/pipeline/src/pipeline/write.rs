//! The last pass: give samples their chains, account for waits, and encode in order.

use prec_format::{
    Codec, CounterTotals, Due, RawRecord, Record, RecordKind, Regs, Sample, SampleType, StackEnd,
    StackNote, context, misc,
};

use super::follow::{Plan, Step, is_switch};
use super::has_dump;
use crate::Summary;
use crate::deep::Joiner;
use crate::offcpu::{Emitter, OffCpu, WaitStack};
use crate::workers::{Context, Job, Workers};

/// The kernel shortens a dump by the sample's other fields; one within this of the limit is full.
const DUMP_SLACK: usize = 2048;

pub(super) struct Output {
    pub codec: Codec,
    pub bytes: Vec<u8>,
    pub summary: Summary,
    totals: Option<CounterTotals>,
    off_cpu: Option<OffCpu>,
    joiner: Option<Joiner>,
    chain: Vec<u64>,
    last_switch: u64,
}

impl Output {
    pub fn new(
        codec: Codec,
        totals: Option<CounterTotals>,
        off_cpu: Option<OffCpu>,
        joiner: Option<Joiner>,
    ) -> Self {
        Self {
            codec,
            bytes: Vec::new(),
            summary: Summary::default(),
            totals,
            off_cpu,
            joiner,
            chain: Vec::new(),
            last_switch: 0,
        }
    }

    pub fn write(
        &mut self,
        input: &Codec,
        due: Due<'_>,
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
                    Step::Unmap { pid } => self.waits(|it, out| it.flush_process(*pid, time, out)),
                    Step::Dead => is_alive = false,
                }
            }
            if raw.kind != RecordKind::SAMPLE {
                if self.observe(input, raw, time, is_alive) {
                    self.bytes.extend_from_slice(bytes);
                }
                continue;
            }
            let Ok(mut sample) = input.decode_sample(raw) else {
                self.summary.malformed += 1;
                continue;
            };
            let job = jobs.next_if(|(_, job)| job.index == index);
            if let (Some((number, job)), Some(context)) = (job, context) {
                let limit = input.events()[sample.event].attr.sample_stack_user as usize;
                let is_full = sample.stack_user.len() + DUMP_SLACK > limit;
                let note = self.build_chain(
                    context,
                    &sample,
                    job,
                    workers.frames(number, job),
                    is_full,
                    &mut chain,
                );
                if note.end == StackEnd::Unmapped && context.live.is_some() {
                    plan.suspects.push(sample.pid);
                }
                sample.misc = note.into_misc(sample.misc);
                (sample.callchain, sample.regs_user, sample.stack_user) =
                    (chain[..].into(), Regs::default(), &[]);
                self.sample(input, &sample, None);
            } else {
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

    /// Acts on a record other than a sample, and returns whether it belongs in the output.
    fn observe(&mut self, input: &Codec, raw: RawRecord<'_>, time: u64, is_alive: bool) -> bool {
        let is_needed = self.totals.is_some() || self.off_cpu.is_some();
        if !is_needed || is_switch(raw.kind) && self.off_cpu.is_none() {
            return true;
        }
        match input.decode(raw) {
            Ok(Record::Switch(switch)) => self.waits(|it, out| it.switch(&switch, is_alive, out)),
            Ok(Record::Fork(task)) => {
                self.forget_thread(task.tid);
                self.waits(|it, out| it.fork(&task, time, out));
            }
            Ok(Record::Exit(task)) => {
                self.forget_thread(task.tid);
                if let Some(joiner) = &self.joiner {
                    joiner.watcher.exited(task.tid);
                }
                self.waits(|it, out| it.exit(task.tid, time, out));
            }
            Ok(Record::Comm(comm)) if comm.is_exec() => {
                self.forget_thread_stack(comm.tid);
                self.waits(|it, _| it.exec(comm.pid, comm.tid));
            }
            Ok(Record::Lost(lost)) if lost.count == 0 => {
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
        self.forget_thread_stack(tid);
    }

    fn forget_thread_stack(&self, tid: i32) {
        if let Some(joiner) = &self.joiner {
            joiner.watcher.forget(tid);
        }
    }

    /// Puts the kernel's part of the chain and then the user frames into `chain`.
    fn build_chain(
        &mut self,
        context: Context<'_>,
        sample: &Sample<'_>,
        job: &Job,
        frames: &[u64],
        is_full: bool,
        chain: &mut Vec<u64>,
    ) -> StackNote {
        let (mut note, mut frames) = (job.outcome.note, frames);
        match (&mut self.joiner, job.outcome.wanted) {
            (Some(joiner), Some(wanted)) => {
                if let Some((outcome, longer)) = joiner.join(context, sample, job, wanted, is_full)
                {
                    (note, frames) = (outcome.note, longer);
                }
            }
            (Some(joiner), None) if is_full => joiner.watcher.dismiss(sample.tid),
            _ => {}
        }
        if note.end == StackEnd::NoBinary
            && let Some(object) = frames
                .last()
                .and_then(|&last| job.space.find(last)?.backing.as_ref())
        {
            object.count_cut_stack();
        }
        chain.clear();
        chain.extend(
            sample
                .callchain
                .iter()
                .take_while(|&it| it != context::USER && it != context::USER_DEFERRED),
        );
        // Without a chain of the kernel's, perf would show no frame for the sampled address.
        if chain.is_empty() && sample.misc & misc::MODE_MASK == misc::KERNEL {
            chain.extend([context::KERNEL, sample.ip]);
        }
        let kernel_frames = chain.len().saturating_sub(1);
        if !frames.is_empty() {
            chain.push(context::USER);
            chain.extend_from_slice(frames);
        }
        self.summary.longest_chain = self.summary.longest_chain.max(kernel_frames + frames.len());
        note
    }

    /// Writes a sample; as `unchanged`, if that is given and nothing else needs rewriting.
    fn sample(&mut self, input: &Codec, sample: &Sample<'_>, unchanged: Option<RawRecord<'_>>) {
        let note = StackNote::from_misc(sample.misc).filter(|_| unchanged.is_none());
        if let Some(off_cpu) = self.off_cpu.as_mut().filter(|it| it.takes(sample.event)) {
            // A thread that may not be read is known to be blocked, but not where.
            let has_stack = sample.ip != 0 || sample.misc & misc::MODE_MASK == misc::KERNEL;
            return off_cpu.stack(sample, || has_stack.then(|| WaitStack::of(sample)));
        }
        let event = &input.events()[sample.event];
        self.summary.samples += 1;
        self.summary.saw_sample_at(sample.time);
        match note {
            Some(note) => self.summary.stacks.add(note, 1),
            None if has_dump(event) => self.summary.dumps_kept += 1,
            None => {
                let frames = sample
                    .callchain
                    .iter()
                    .filter(|&it| !context::is_marker(it))
                    .count();
                self.summary.longest_chain = self.summary.longest_chain.max(frames);
            }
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
