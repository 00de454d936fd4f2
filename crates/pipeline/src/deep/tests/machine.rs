//! A simulated thread, kernel and clock, through which the real pipeline and watcher run.
//!
//! The thread's stack is always `DEPTH` frames under a caller under the root, at the same
//! addresses. Only the caller changes, and the sampled pc tells which it truly is.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use prec_format::{
    Attr, AttrFlags, ByteOrder, Codec, Event, Feature, Features, Mmap, RawRecords, Record, Regs,
    Sample, SampleType as Has, Sorter, StackEnd, StackExtension, StackNote, Switch, Task, Trailer,
    misc, software,
};
use prec_symbols::Finder;
use prec_testkit::Scratch;
use prec_testkit::elf::{CODE, Elf};
use prec_unwind::Arch;
use prec_util::time::Timestamp;

use crate::deep::watcher::Rounds;
use crate::{Live, Options, Pipeline, Recording, StackWatcher};

pub const US: u64 = 1000;
pub const MS: u64 = 1000 * US;
/// Above any real one, so that it is never the test's own.
const TID: i32 = 5_000_000;
const START: u64 = 1000 * MS;
const TICK: u64 = 10 * US;

const TEXT: u64 = 0x40_0000;
/// Offsets in the code. Caller `n` is at `CALLERS + n`, and its leaf at `LEAVES + n`.
const ROOT: u64 = 0;
const DESCEND: u64 = 16;
const CALLERS: u64 = 32;
const LEAVES: u64 = 128;
const CODE_SIZE: u64 = 256;
const SP: u64 = 0x7000_0000;
const FRAME: usize = 64;
const DEPTH: usize = 16;
const DUMP: usize = 4 * FRAME;

/// What the thread does at some moment.
#[derive(Clone, Copy, PartialEq)]
pub enum Activity {
    Runs(u64),
    Sleeps(u64),
}

impl Activity {
    fn caller(self) -> u64 {
        let (Self::Runs(caller) | Self::Sleeps(caller)) = self;
        caller
    }

    fn is_running(self) -> bool {
        matches!(self, Self::Runs(_))
    }

    fn stack(self) -> Vec<u8> {
        let returns = [DESCEND; DEPTH]
            .into_iter()
            .chain([CALLERS + self.caller(), ROOT]);
        let frame = |to: u64| {
            [
                [0; FRAME - 8].to_vec(),
                (TEXT + to + 1).to_le_bytes().to_vec(),
            ]
        };
        returns.flat_map(frame).flatten().collect()
    }
}

struct Process {
    now: AtomicU64,
    stack: Mutex<Vec<u8>>,
}

impl Live for Process {
    fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn read_stack(&self, _: i32, address: u64, buffer: &mut [u8]) -> usize {
        const BELOW: usize = 4096;
        let memory = [&[0; BELOW][..], &self.stack.lock().unwrap()].concat();
        let offset = address.wrapping_sub(SP - BELOW as u64) as usize;
        std::io::Read::read(&mut memory.get(offset..).unwrap_or_default(), buffer).unwrap()
    }

    fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
}

/// Samples, or nanoseconds of waiting.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Score {
    pub exact: u64,
    pub inferred: u64,
    pub wrong: u64,
    pub cut: u64,
}

impl Score {
    pub fn total(self) -> u64 {
        self.exact + self.inferred + self.wrong + self.cut
    }
}

#[derive(Clone)]
pub struct Machine {
    pub duration: u64,
    /// How far the pipeline runs behind the clock.
    pub delay: u64,
    /// The reader shares the thread's CPU and cannot preempt it.
    pub reads_only_in_sleep: bool,
    /// The reader gets no CPU at all in this time.
    pub reader_stalls: Range<u64>,
    pub has_switches: bool,
    /// Which samples come with an extension, as from the BPF program.
    pub extends: fn(u64) -> bool,
    /// Judge the waits, and not the samples.
    pub off_cpu: bool,
    pub event: u64,
    /// So many threads do the same, on the same stack.
    pub threads: i32,
    /// The threads of the pipeline.
    pub walkers: usize,
}

impl Default for Machine {
    fn default() -> Self {
        Self {
            duration: 1000 * MS,
            delay: 50 * MS,
            reads_only_in_sleep: false,
            reader_stalls: 0..0,
            has_switches: true,
            extends: |_| false,
            off_cpu: false,
            event: software::CPU_CLOCK,
            threads: 1,
            walkers: 1,
        }
    }
}

impl Machine {
    /// Records a thread that does what `program` says for each time since its start.
    pub fn record(&self, mut program: impl FnMut(u64) -> Activity) -> Score {
        let dir = Scratch::new();
        let process = Arc::new(Process {
            now: START.into(),
            stack: Mutex::default(),
        });
        let (watcher, _woken) = StackWatcher::idle(process.clone());
        let mut kernel = Kernel::new(self, &dir);
        let mut pipeline = self.pipeline(&kernel.codec, &process, &watcher);
        let mut sorter = Sorter::new(ByteOrder::NATIVE, usize::MAX);
        let (mut output, mut rounds) = (Vec::new(), Rounds::default());
        let (mut last, mut ran, mut next_reading) = (None::<Activity>, 0, 0);
        for elapsed in (0..self.duration).step_by(TICK as usize) {
            let (time, activity) = (START + elapsed, program(elapsed));
            process.now.store(time, Relaxed);
            if last != Some(activity) {
                *process.stack.lock().unwrap() = activity.stack();
            }
            let has_switched =
                (last.replace(activity)).is_none_or(|it| it.is_running() != activity.is_running());
            ran += u64::from(activity.is_running()) * TICK;
            for tid in TID..TID + self.threads {
                if has_switched && self.off_cpu && !activity.is_running() {
                    kernel.sample(1, at(tid, time - 1), activity, false);
                    watcher.hint(tid, time - 1, SP + DUMP as u64);
                }
                if has_switched {
                    kernel.switch(at(tid, time), activity.is_running());
                }
                if activity.is_running() && ran % MS == 0 {
                    kernel.sample(0, at(tid, time + 1), activity, (self.extends)(elapsed));
                    watcher.hint(tid, time + 1, SP + DUMP as u64);
                }
            }
            let is_held_up = self.reads_only_in_sleep && activity.is_running()
                || self.reader_stalls.contains(&elapsed);
            if time >= next_reading && !is_held_up {
                process.now.store(time + 2, Relaxed);
                next_reading = time.plus(rounds.read(&watcher).unwrap_or_default());
            }
            if elapsed % (10 * MS) == 0 {
                sorter.push_records(&kernel.codec, std::mem::take(&mut kernel.records));
                output.extend_from_slice(pipeline.process(sorter.flush_until(time - self.delay)));
            }
        }
        sorter.push_records(&kernel.codec, kernel.records);
        output.extend_from_slice(pipeline.process(sorter.flush_until(u64::MAX)));
        let codec = pipeline.codec().clone();
        output.extend(pipeline.finish(START + self.duration).0);
        self.score(&codec, &output)
    }

    fn pipeline(&self, input: &Codec, process: &Arc<Process>, watcher: &StackWatcher) -> Pipeline {
        let mut recording = Recording::new(process.clone());
        recording.watcher = Some(watcher.clone());
        if self.off_cpu {
            recording.roles = crate::tests::ROLES.into();
        }
        let mut options = Options::new(Finder::new());
        (options.recording, options.threads) =
            (Some(recording), NonZeroUsize::new(self.walkers).unwrap());
        let mut features = Features::default();
        features.set_text(Feature::ARCH, "x86_64");
        Pipeline::new(input, &features, options)
    }

    fn score(&self, codec: &Codec, output: &[u8]) -> Score {
        let mut score = Score::default();
        for raw in RawRecords::new(ByteOrder::NATIVE, output) {
            assert_ne!(
                raw.kind,
                StackExtension::KIND,
                "no perf could read the file"
            );
            let Record::Sample(sample) = codec.decode(raw).unwrap() else {
                continue;
            };
            if self.off_cpu == (sample.event == 0) {
                continue;
            }
            let frames: Vec<u64> = sample
                .callchain
                .iter()
                .skip(1)
                .map(|it| it.wrapping_sub(TEXT))
                .collect();
            let caller = frames[0].wrapping_sub(LEAVES).wrapping_add(CALLERS);
            let truth = [&frames[..1], &[DESCEND; DEPTH], &[caller, ROOT]].concat();
            let note = StackNote::from_misc(sample.misc).unwrap();
            *match note.end {
                StackEnd::Root if frames != truth => &mut score.wrong,
                StackEnd::Root if note.inferred => &mut score.inferred,
                StackEnd::Root => &mut score.exact,
                _ if truth.starts_with(&frames) => &mut score.cut,
                _ => &mut score.wrong,
            } += if self.off_cpu { sample.period } else { 1 };
        }
        score
    }
}

struct Kernel {
    codec: Codec,
    has_switches: bool,
    records: Vec<u8>,
}

impl Kernel {
    fn new(machine: &Machine, dir: &Scratch) -> Self {
        let mut flags = AttrFlags::SAMPLE_ID_ALL;
        flags.set(AttrFlags::CONTEXT_SWITCH, machine.has_switches);
        let event = |id| Event {
            attr: Attr {
                kind: Attr::SOFTWARE,
                config: if id == 1 {
                    machine.event
                } else {
                    software::CONTEXT_SWITCHES
                },
                sample_period: MS,
                sample_type: Has::IDENTIFIER
                    | Has::IP
                    | Has::TID
                    | Has::TIME
                    | Has::PERIOD
                    | Has::CALLCHAIN
                    | Has::REGS_USER
                    | Has::STACK_USER,
                flags,
                sample_regs_user: 0b11 << 7,
                sample_stack_user: DUMP as u32,
                ..Attr::default()
            },
            ids: vec![id],
            name: "test".into(),
        };
        let mut kernel = Self {
            codec: Codec::new(ByteOrder::NATIVE, &[1, 2, 3, 4].map(event)),
            has_switches: machine.has_switches,
            records: Vec::new(),
        };
        let (no_return_address, frame_size) = ([0x07, 16], [0x0e, FRAME as u8]);
        let program = Elf::new(Arch::X86_64)
            .code(&[0x90; CODE_SIZE as usize])
            .function(ROOT, 16, &no_return_address)
            .function(DESCEND, CODE_SIZE - DESCEND, &frame_size);
        let path = dir.write("program", program.bytes());
        kernel.put(&Record::Fork(Task {
            pid: TID,
            tid: TID,
            misc: misc::FORK_EXEC,
            ..Task::default()
        }));
        kernel.put(&Record::Mmap(Mmap {
            misc: misc::USER,
            pid: TID,
            start: TEXT,
            len: CODE_SIZE,
            offset: CODE,
            path: path.as_os_str().as_encoded_bytes(),
            ..Mmap::default()
        }));
        kernel
    }

    fn put(&mut self, record: &Record<'_>) {
        self.codec.encode(record, &mut self.records).unwrap();
    }

    fn switch(&mut self, trailer: Trailer, comes_in: bool) {
        if self.has_switches {
            self.put(&Record::Switch(Switch {
                misc: if comes_in { 0 } else { misc::SWITCH_OUT },
                other: None,
                trailer,
            }));
        }
    }

    fn sample(&mut self, event: usize, at: Trailer, activity: Activity, is_extended: bool) {
        let (stack, ip) = (activity.stack(), TEXT + LEAVES + activity.caller());
        // In two pieces, as the program writes a long one.
        let pieces = [DUMP..2 * DUMP, 2 * DUMP..stack.len()];
        for piece in pieces.into_iter().filter(|_| is_extended) {
            let address = (SP + piece.start as u64).to_ne_bytes();
            let body = [&[0; 16][..], &address, &stack[piece]].concat();
            self.put(&StackExtension::record(&body, at));
        }
        self.put(&Record::Sample(Sample {
            event,
            misc: misc::USER,
            ip,
            pid: TID,
            tid: at.tid,
            time: at.time,
            regs_user: Regs {
                abi: Regs::ABI_64,
                mask: 0b11 << 7,
                values: [SP, ip][..].into(),
            },
            stack_user: &stack[..DUMP],
            ..Sample::default()
        }));
    }
}

fn at(tid: i32, time: u64) -> Trailer {
    Trailer {
        pid: TID,
        tid,
        time,
        ..Trailer::default()
    }
}
