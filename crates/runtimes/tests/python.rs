//! Reads a real, sleeping Python, as it is and with its memory and captures corrupted.

#[cfg(target_arch = "x86_64")]
#[path = "python/without_bpf.rs"]
mod without_bpf;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use prec_runtimes::python::Interpreter;
use prec_runtimes::{Build, Exports, Frames, Functions, Link, Memory, Process, Walked, recognise};
use prec_testkit::{Need, Run, Running, Scratch, require};
use prec_unwind::{Arch, FrameState, Registers, Stack, Window};
use prec_util::maps;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};

const PYTHON: &str = "/usr/bin/python3";
const SCRIPT: &str = "import time\ndef inner():\n time.sleep(600)\ndef outer():\n inner()\nouter()";
/// Enough for the longest lists of threads and frames, each of which may be a circle.
const MAX_READS: u64 = 200_000;

struct Sleeper {
    target: Running,
    memory: File,
    sp: u64,
    bias: u64,
    interpreter: Interpreter,
    build: Arc<dyn Build>,
    evaluator: u64,
}

impl Sleeper {
    fn start(dir: &Scratch) -> Self {
        let target = dir.command(PYTHON).args(["-I", "-c", SCRIPT]).start();
        let proc = |name| format!("/proc/{}/{name}", target.pid());
        let read = |name| std::fs::read_to_string(proc(name)).unwrap();
        target.wait_until("a sleep", || read("wchan").contains("sleep"));
        let sp = read("syscall")
            .rsplit(" 0x")
            .nth(1)
            .map(|it| u64::from_str_radix(it, 16));
        let (image, mappings) = (std::fs::read(PYTHON).unwrap(), read("maps"));
        let exports = Exports::parse(&image).unwrap();
        let code = maps::parse(mappings.as_bytes())
            .find(|it| it.is_executable)
            .unwrap();
        let bias = exports.bias(code.range.start, code.offset).unwrap();
        Self {
            memory: File::open(proc("mem")).unwrap(),
            sp: sp.unwrap().unwrap(),
            bias,
            interpreter: Interpreter::of(&exports, bias).unwrap(),
            build: recognise(&exports).unwrap(),
            evaluator: exports.symbol("_PyEval_EvalFrameDefault").unwrap().address + bias,
            target,
        }
    }

    /// `NAME:LINE` for each frame, the innermost first, as if one native frame held the whole stack.
    fn names(&self, memory: &dyn Memory, spoil: impl Fn(&mut Vec<Vec<u8>>)) -> Vec<String> {
        let (tid, functions) = (self.target.pid() as i32, Arc::new(Functions::default()));
        let mut captures = self
            .interpreter
            .capture(memory, tid, self.sp)
            .unwrap_or_default();
        spoil(&mut captures);
        let captures: Vec<_> = captures.iter().map(Vec::as_slice).collect();
        let runtime = self.build.clone().attach(Process {
            pid: tid,
            bias: self.bias,
            functions: functions.clone(),
            capturer: None,
        });
        captures.iter().for_each(|it| runtime.learn(it));

        let mut bytes = vec![0; 64 << 10];
        memory.read(self.sp, &mut bytes);
        let mut sampled = Registers::new(Arch::X86_64);
        sampled.set_sp(self.sp);
        let state = |address, sp| FrameState {
            address,
            is_exact: false,
            sp: Some(sp),
            fp: None,
        };
        let walked = Walked {
            frames: &[state(self.evaluator, self.sp), state(0, u64::MAX)],
            registers: &[],
            sampled: &sampled,
            is_whole: true,
            stack: &Stack::new(Window {
                start: self.sp,
                bytes: &bytes,
            }),
            captures: &captures,
            memory,
            tid,
            time: 0,
            now: 0,
        };
        let (mut frames, mut names) = (Frames::default(), Vec::new());
        runtime.name(&walked, &mut frames);
        let functions = functions.since(0);
        frames.merge(2, |link| {
            if let Link::Named(frame) = link {
                let function = &functions[frame.function.number as usize];
                names.push(format!("{}:{}", function.name, frame.line.unwrap_or(0)));
            }
        });
        names
    }
}

/// The number of a read, a word of it, and its new value. `None` makes the object point to itself.
type Fault = (u64, usize, Option<u64>);

fn faults(reads: u64) -> impl Strategy<Value = Vec<Fault>> {
    let value = prop_oneof![
        Just(None),
        any::<u64>().prop_map(Some),
        (0..300u64).prop_map(Some),
        Just(Some(u64::MAX))
    ];
    prop::collection::vec((0..reads, 0..32usize, value), 0..6)
}

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        rng_seed: RngSeed::Fixed(13),
        cases: std::env::var("PREC_SEEDS").map_or(cases, |it| it.parse().unwrap()),
        failure_persistence: None,
        ..Default::default()
    })
}

/// Memory in which each fault stays once it has struck.
struct Corrupt<'a> {
    real: &'a dyn Memory,
    faults: Vec<Fault>,
    reads: Cell<u64>,
    spoilt: RefCell<Vec<(u64, usize, u64)>>,
}

impl<'a> Corrupt<'a> {
    fn new(real: &'a dyn Memory, faults: Vec<Fault>) -> Self {
        Self {
            real,
            faults,
            reads: Cell::new(0),
            spoilt: RefCell::default(),
        }
    }
}

impl Memory for Corrupt<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let (len, nth) = (
            self.real.read(address, buffer),
            self.reads.replace(self.reads.get() + 1),
        );
        let mut spoilt = self.spoilt.borrow_mut();
        for (_, word, value) in self.faults.iter().filter(|it| it.0 == nth) {
            spoilt.push((
                address,
                word % len.div_ceil(8).max(1),
                value.unwrap_or(address),
            ));
        }
        for &(_, word, value) in spoilt.iter().filter(|it| it.0 == address) {
            (buffer.iter_mut().skip(8 * word).zip(value.to_le_bytes()))
                .for_each(|(to, byte)| *to = byte);
        }
        len
    }

    fn is_generated(&self, address: u64) -> bool {
        self.real.is_generated(address)
    }
}

#[test]
fn corrupt_memory_and_captures_cost_frames_and_nothing_else() {
    require!(Need::Root, Need::File(PYTHON));
    let dir = Scratch::new();
    let sleeper = Sleeper::start(&dir);
    let real = |address, buffer: &mut [u8]| sleeper.memory.read_at(buffer, address).unwrap_or(0);
    assert_eq!(
        sleeper.names(&real, |_| {}),
        ["inner:3", "outer:5", "<module>:6"]
    );

    let flips = prop::collection::vec(
        (any::<prop::sample::Index>(), 0..640usize, any::<u8>()),
        0..3,
    );
    let result = runner(2000).run(&(faults(150), flips), |(faults, flips)| {
        let corrupt = Corrupt::new(&real, faults);
        sleeper.names(&corrupt, |captures| {
            for (capture, at, byte) in flips
                .iter()
                .filter(|_| !captures.is_empty())
                .collect::<Vec<_>>()
            {
                let capture = capture.get_mut(captures);
                let at = at % capture.len();
                capture[at] = *byte;
            }
        });
        prop_assert!(corrupt.reads.get() < MAX_READS);
        Ok(())
    });
    result.unwrap();
}
