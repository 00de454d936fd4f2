//! Unwinding one sample.
//!
//! A walk depends on its sample and on the address space of that moment. While recording, it can
//! also read generated code and the data of language runtimes from the live process.

use std::ops::Range;

use prec_format::{
    Attr, Codec, MAX_RECORD_SIZE, Sample, SortedRecords, StackEnd, StackExtension, StackNote,
    context, misc,
};
use prec_runtimes::{Memory, Walked, When};
use prec_unwind::{AddressSpace, Code, JitFrame, JitStep, Region, Stack, Stop, Unwinder, Window};

use crate::binaries::Backing;
use crate::registers::Machine;
use crate::runtimes::{Attached, Named, ProcessRuntimes};
use crate::{Live, Space};

/// The kernel shortens a dump by the sample's other fields; one within this of the limit is full.
const DUMP_SLACK: usize = 2048;

/// A sample to unwind.
pub(crate) struct Job {
    /// Its place in the run of records.
    pub index: usize,
    /// The places of the records that extend its dump, or hold captures.
    pub extensions: Vec<usize>,
    pub space: Space<Backing>,
    pub runtimes: ProcessRuntimes,
    pub has_exited: bool,
    /// The mappings were read from /proc after the sample was taken.
    pub space_is_inferred: bool,
    pub outcome: Outcome,
}

/// Where a walk's frames lay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Extent {
    /// From the sampled stack pointer to that of the last frame.
    pub stack: Range<u64>,
    pub large_frames: Vec<Range<u64>>,
}

/// What a walk gave.
#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub note: StackNote,
    /// The address that lay beyond the stack bytes.
    pub wanted: Option<u64>,
    /// The user frames, among those of the walker.
    pub frames: Range<usize>,
    /// What the runtimes of its process made of them.
    pub named: Option<Box<Named>>,
    pub extent: Extent,
    /// Known if the sample came with extensions.
    pub kernel_tid: Option<u32>,
    /// The dump is as large as the kernel would make it, so the stack may go on beyond.
    pub is_dump_full: bool,
    /// If the walk ran out of stack bytes: where the dump alone does, and after how many frames.
    pub dump_shortfall: Option<(u64, usize)>,
}

impl Outcome {
    /// The address at which the dump of its sample ends.
    pub fn dump_end(&self, sample: &Sample<'_>) -> u64 {
        (self.extent.stack.start).saturating_add(sample.stack_user.len() as u64)
    }
}

impl Default for Outcome {
    fn default() -> Self {
        Self {
            note: StackNote::new(StackEnd::NoUserStack),
            wanted: None,
            frames: 0..0,
            named: None,
            extent: Extent::default(),
            kernel_tid: None,
            is_dump_full: false,
            dump_shortfall: None,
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

/// One run of records, with what all its walks share.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a> {
    pub codec: &'a Codec,
    pub records: SortedRecords<'a>,
    pub machine: Machine,
    pub live: Option<&'a dyn Live>,
}

impl<'a> Run<'a> {
    /// The sample of `job`, and the attr of its event.
    pub fn sample(&self, job: &Job) -> Option<(Sample<'a>, &'a Attr)> {
        let sample = self
            .codec
            .decode_sample(self.records.get(job.index)?.1)
            .ok()?;
        Some((sample, &self.codec.events()[sample.event].attr))
    }

    fn extensions(self, job: &Job) -> impl Iterator<Item = StackExtension<'a>> {
        job.extensions.iter().filter_map(move |&index| {
            StackExtension::from_record(&self.codec.decode(self.records.get(index)?.1).ok()?)
        })
    }
}

/// An unwinder with its caches, for one thread at a time.
#[derive(Default)]
pub(crate) struct Walker {
    unwinder: Unwinder,
    kernel_walk: Vec<u64>,
    pub frames: Vec<u64>,
}

impl Walker {
    /// Appends the sample's user frames to `self.frames`.
    pub fn walk(
        &mut self,
        run: Run<'_>,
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
        let Some(position) = run.machine.position(sample.regs_user) else {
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
        let runtimes = job.runtimes.as_deref().unwrap_or_default();
        let captures = run.extensions(job).filter(StackExtension::is_capture);
        let captures: Vec<_> = captures.map(|it| it.bytes).collect();
        let detail = runtimes.iter().map(|it| it.runtime.detail(&captures));
        self.unwinder.keep(detail.max().unwrap_or_default());
        let mut view = ProcessView {
            runtimes,
            pid: sample.pid,
            space: &job.space,
            live: run.live,
            tid: sample.tid,
            time: sample.time,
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
        if let (Some(live), [_, ..]) = (run.live, runtimes) {
            let (states, frame_registers) = self.unwinder.kept();
            let native = &self.frames[outcome.frames.clone()];
            let walked = Walked {
                frames: &states[..native.len()],
                registers: frame_registers,
                sampled: &registers,
                is_whole: walk.stop == Stop::Root,
                stack: &stack,
                captures: &captures,
                memory: &view,
                tid: sample.tid,
                time: sample.time,
                now: live.now(),
            };
            let mut named = Named::of(runtimes, &walked, native);
            if let Some(chain) = &mut named.chain
                && chain.len() > room_for_frames(sample)
            {
                chain.truncate(room_for_frames(sample));
                outcome.note.end = StackEnd::TooDeep;
            }
            outcome.note.inferred |= named.is_inferred;
            outcome.named = Some(Box::new(named));
        }
        outcome
    }

    /// Fills in the outcome of `job`, from its dump and its extensions.
    pub fn run_job(&mut self, run: Run<'_>, job: &mut Job) {
        let Some((sample, attr)) = run.sample(job) else {
            return;
        };
        let (mut windows, mut kernel_tid) = (Vec::new(), None);
        for extension in run.extensions(job).filter(|it| !it.is_capture()) {
            kernel_tid = Some(extension.kernel_tid);
            windows.push(Window {
                start: extension.address,
                bytes: extension.bytes,
            });
        }
        let outcome = self.walk(run, attr, &sample, job, Beyond::Unchanged(&windows));
        let shortfall = |it: &Outcome| Some((it.wanted?, it.frames.len()));
        let mut dump_shortfall = shortfall(&outcome);
        if dump_shortfall.is_some() && !windows.is_empty() {
            dump_shortfall = shortfall(&self.walk(run, attr, &sample, job, Beyond::Nothing));
            self.frames.truncate(outcome.frames.end);
        }
        job.outcome = Outcome {
            kernel_tid,
            is_dump_full: sample.stack_user.len() + DUMP_SLACK > attr.sample_stack_user as usize,
            dump_shortfall,
            ..outcome
        };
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

/// A process as the unwinder sees it.
struct ProcessView<'a> {
    space: &'a Space<Backing>,
    live: Option<&'a dyn Live>,
    runtimes: &'a [Attached],
    pid: i32,
    tid: i32,
    time: u64,
}

impl Memory for ProcessView<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        (self.live).map_or(0, |live| {
            live.read_data(self.pid, self.tid, address, buffer)
        })
    }

    fn read_as_thread(&self, address: u64, buffer: &mut [u8]) -> usize {
        (self.live).map_or(0, |live| {
            live.read_data(self.tid, self.tid, address, buffer)
        })
    }

    fn read_code(&self, address: u64, buffer: &mut [u8]) -> usize {
        (self.live).map_or(0, |live| live.read(self.tid, address, buffer))
    }

    fn is_generated(&self, address: u64) -> bool {
        (self.space.find(address)).is_some_and(|it| it.backing.is_none())
    }

    fn is_builtin(&self, address: u64) -> bool {
        self.space.find(address).is_some_and(|mapping| {
            let offset = mapping.offset.wrapping_add(address - mapping.start);
            (mapping.backing.as_ref()).is_some_and(|it| it.has_builtin_at(offset))
        })
    }

    fn writes_jit_files(&self) -> bool {
        (self.live).is_some_and(|live| live.writes_jit_files(self.pid))
    }
}

impl AddressSpace for ProcessView<'_> {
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

    fn step_jit_frame(&mut self, frame: &JitFrame<'_>) -> JitStep {
        let (Some(live), [_, ..]) = (self.live, self.runtimes) else {
            return JitStep::Unknown;
        };
        let when = When {
            sampled: self.time,
            now: live.now(),
        };
        let mut steps = (self.runtimes.iter()).map(|it| it.runtime.step(frame, self, when));
        steps
            .find(|&it| it != JitStep::Unknown)
            .unwrap_or(JitStep::Unknown)
    }

    fn holds_hotspot(&mut self) -> bool {
        let mut objects = self.space.mappings().flat_map(|it| &it.backing);
        objects.any(|it| it.is_libjvm())
    }
}
