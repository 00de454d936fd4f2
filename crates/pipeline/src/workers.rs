//! Unwinding samples, on as many threads as there is work for.
//!
//! A walk depends only on its sample and on the address space of that moment, so the result is
//! the same however the samples are shared out.

use std::ops::Range;

use prec_format::{
    Attr, Codec, MAX_RECORD_SIZE, Sample, SortedRecords, StackEnd, StackExtension, StackNote,
    context, misc,
};
use prec_unwind::{AddressSpace, Code, Region, Stack, Stop, Unwinder, Window};

use crate::binaries::Backing;
use crate::deep::Extent;
use crate::registers::Machine;
use crate::{Live, Space};

/// Starting a thread costs about as much as this many walks.
const LEAST_JOBS_PER_THREAD: usize = 256;

/// A sample to unwind.
pub(crate) struct Job {
    /// Its place among the due records.
    pub index: usize,
    /// The places of the records that extend its dump.
    pub extensions: Vec<usize>,
    pub space: Space<Backing>,
    pub has_exited: bool,
    /// The mappings were read from /proc after the sample was taken.
    pub space_is_inferred: bool,
    pub outcome: Outcome,
}

/// What a walk gave.
#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub note: StackNote,
    /// The address that lay beyond the stack bytes.
    pub wanted: Option<u64>,
    /// The user frames, among those of the worker.
    pub frames: Range<usize>,
    pub extent: Extent,
    /// Known if the sample came with extensions.
    pub kernel_tid: Option<u32>,
}

impl Default for Outcome {
    fn default() -> Self {
        Self {
            note: StackNote::new(StackEnd::NoUserStack),
            wanted: None,
            frames: 0..0,
            extent: Extent::default(),
            kernel_tid: None,
        }
    }
}

/// The stack memory that a walk has besides the dump.
#[derive(Clone, Copy)]
pub(crate) enum Beyond<'a> {
    Nothing,
    /// As it was at the moment of the sample.
    Unchanged(&'a [Window<'a>]),
    /// From another moment, so that the walk is inferred.
    Later(&'a [Window<'a>]),
}

/// What all walks share.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub machine: Machine,
    pub live: Option<&'a dyn Live>,
}

#[derive(Default)]
pub(crate) struct Worker {
    unwinder: Unwinder,
    kernel_walk: Vec<u64>,
    pub frames: Vec<u64>,
}

impl Worker {
    /// Appends the sample's user frames to `self.frames`.
    pub fn walk(
        &mut self,
        context: Context<'_>,
        attr: &Attr,
        sample: &Sample<'_>,
        job: &Job,
        beyond: Beyond<'_>,
    ) -> Outcome {
        let first = self.frames.len();
        let mut outcome = Outcome {
            frames: first..first,
            ..Outcome::default()
        };
        let Some(position) = context.machine.position(sample.regs_user) else {
            if was_entering_kernel(sample, job) {
                outcome.note.end = StackEnd::UnknownRegister;
            }
            return outcome;
        };
        // In exec and exit a task still has its old registers, but no longer the memory they point to.
        let is_between_programs = sample.stack_user.is_empty()
            && sample.misc & misc::MODE_MASK == misc::KERNEL
            && (job.has_exited || job.space.find(position.pc).is_none());
        if is_between_programs {
            return outcome;
        }
        let Some(registers) = position.registers else {
            self.frames.push(position.pc);
            outcome.frames.end += 1;
            outcome.note.end = StackEnd::UnknownArchitecture;
            return outcome;
        };
        self.kernel_walk.clear();
        self.kernel_walk.extend(
            sample
                .callchain
                .iter()
                .skip_while(|&it| it != context::USER)
                .skip(1),
        );
        let stack = Stack::new(Window {
            start: position.sp,
            bytes: sample.stack_user,
        })
        .with_frame_pointer_chain(&self.kernel_walk);
        let stack = match beyond {
            Beyond::Nothing => stack,
            Beyond::Unchanged(windows) => stack.with_extension(windows),
            Beyond::Later(windows) => stack.with_live(windows),
        };
        let mut view = View {
            space: &job.space,
            live: context.live,
            tid: sample.tid,
        };
        let walk = self.unwinder.walk(
            &registers,
            &stack,
            &mut view,
            room_for_frames(sample),
            &mut self.frames,
        );
        // perf discards a whole chain for one entry that looks like an unknown marker.
        if let Some(bad) = self.frames[first..]
            .iter()
            .position(|&it| context::is_marker(it))
        {
            self.frames.truncate(first + bad);
        }
        outcome.frames.end = self.frames.len();
        // A precise event pairs the hardware's earlier pc with the stack of the interrupt, and a call
        // or a return may lie between. The kernel's own walk starts at the interrupt's pc.
        let may_have_moved = attr.flags.precise_ip() > 0
            && sample.misc & misc::MODE_MASK == misc::USER
            && self.kernel_walk.first() != Some(&position.pc);
        outcome.note.inferred = walk.inferred || job.space_is_inferred || may_have_moved;
        outcome.extent = Extent {
            stack: position.sp..walk.sp,
            large_frames: self.unwinder.large_frames().to_vec(),
        };
        outcome.note.end = match walk.stop {
            Stop::Root => StackEnd::Root,
            Stop::OutOfStack { wanted, .. } => {
                outcome.wanted = Some(wanted);
                StackEnd::OutOfStack
            }
            Stop::NoBinary => StackEnd::NoBinary,
            Stop::NoUnwindInfo => StackEnd::NoUnwindInfo,
            Stop::Unmapped { .. } => StackEnd::Unmapped,
            Stop::UnknownRegister => StackEnd::UnknownRegister,
            Stop::TooDeep => StackEnd::TooDeep,
            _ => StackEnd::BadRule,
        };
        outcome
    }

    fn run(
        &mut self,
        context: Context<'_>,
        codec: &Codec,
        due: SortedRecords<'_>,
        jobs: &mut [Job],
    ) {
        self.frames.clear();
        let mut windows = Vec::new();
        for job in jobs {
            let Some(Ok(sample)) = due.get(job.index).map(|(_, raw)| codec.decode_sample(raw))
            else {
                continue;
            };
            let mut kernel_tid = None;
            windows.clear();
            windows.extend(job.extensions.iter().filter_map(|&index| {
                let extension =
                    StackExtension::from_record(&codec.decode(due.get(index)?.1).ok()?)?;
                kernel_tid = Some(extension.kernel_tid);
                Some(Window {
                    start: extension.address,
                    bytes: extension.bytes,
                })
            }));
            let attr = &codec.events()[sample.event].attr;
            job.outcome = Outcome {
                kernel_tid,
                ..self.walk(context, attr, &sample, job, Beyond::Unchanged(&windows))
            };
        }
    }
}

/// Whether a sample without user registers is of a task that has a user stack all the same.
///
/// An NMI finds none while the kernel's entry code is saving them. Kernel threads, io_uring's workers
/// and tasks that are freeing their memory have none either, but those are further into the kernel.
fn was_entering_kernel(sample: &Sample<'_>, job: &Job) -> bool {
    const MAX_ENTRY_FRAMES: usize = 2;
    let chain = sample
        .callchain
        .iter()
        .take_while(|&it| it != context::USER);
    !job.has_exited
        && job.space.mappings().next().is_some()
        && chain.filter(|&it| !context::is_marker(it)).count() <= MAX_ENTRY_FRAMES
}

/// How many user frames fit in a record beside the sample's other fields.
fn room_for_frames(sample: &Sample<'_>) -> usize {
    const FIXED_WORDS: usize = 96;
    let branches = sample.branch_stack.entries.len() + sample.branch_stack.counters.len();
    let bytes = sample.raw.len() + sample.aux.len() + sample.tail.len();
    let taken =
        FIXED_WORDS + sample.callchain.len() + branches + 3 * sample.read.iter().len() + bytes / 8;
    (MAX_RECORD_SIZE / 8).saturating_sub(taken).max(1)
}

pub(crate) struct Workers {
    workers: Vec<Worker>,
    most: usize,
    jobs_each: usize,
}

impl Workers {
    pub fn new(threads: usize) -> Self {
        Self {
            workers: Vec::new(),
            most: threads.max(1),
            jobs_each: 1,
        }
    }

    /// Fills in the outcome of every job.
    pub fn run(
        &mut self,
        context: Context<'_>,
        codec: &Codec,
        due: SortedRecords<'_>,
        jobs: &mut [Job],
    ) {
        let threads = (jobs.len() / LEAST_JOBS_PER_THREAD).clamp(1, self.most);
        if self.workers.len() < threads {
            self.workers.resize_with(threads, Worker::default);
        }
        self.jobs_each = jobs.len().div_ceil(threads).max(1);
        let mut shares = self.workers.iter_mut().zip(jobs.chunks_mut(self.jobs_each));
        let Some((own_worker, own_jobs)) = shares.next() else {
            return;
        };
        let (shares, waiting) = {
            let (sender, waiting) = crossbeam_channel::unbounded();
            (
                shares.filter_map(|share| sender.send(share).ok()).count(),
                waiting,
            )
        };
        let work = || {
            waiting
                .try_iter()
                .for_each(|(worker, jobs)| worker.run(context, codec, due, jobs))
        };
        std::thread::scope(|scope| {
            for _ in 0..shares {
                // A share whose thread cannot start is done by another.
                let _ = std::thread::Builder::new()
                    .name("prec-unwind".into())
                    .spawn_scoped(scope, work);
            }
            own_worker.run(context, codec, due, own_jobs);
            work();
        });
    }

    /// The user frames of the `number`th job of the last run.
    pub fn frames(&self, number: usize, job: &Job) -> &[u64] {
        &self.workers[number / self.jobs_each].frames[job.outcome.frames.clone()]
    }
}

/// A process as the unwinder sees it.
struct View<'a> {
    space: &'a Space<Backing>,
    live: Option<&'a dyn Live>,
    tid: i32,
}

impl AddressSpace for View<'_> {
    fn generation(&self) -> u64 {
        self.space.generation()
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        let mapping = self.space.find(address)?;
        let code = mapping
            .backing
            .as_ref()
            .map_or(Code::Jit, |it| it.code_at(mapping.offset));
        Some(Region {
            start: mapping.start,
            end: mapping.end,
            code,
        })
    }

    fn read_jit_code(&mut self, address: u64, buffer: &mut [u8]) -> usize {
        self.live
            .map_or(0, |live| live.read(self.tid, address, buffer))
    }
}
