//! The same for the readers that need no captures: of the stack dump, and of the perf support.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use prec_runtimes::python::{Capturer, Interpreter, PerfMap};
use prec_runtimes::{
    Build, Exports, Frames, Functions, Link, Memory, Process, Runtime, Walked, When, recognise,
};
use prec_testkit::{Need, Python, Run, Running, Scratch, require};
use prec_unwind::{
    AddressSpace, Arch, Code, FileOffset, JitFrame, JitStep, Module, Region, Registers, Stack,
    Stop, Unwinder, Window,
};
use prec_util::maps;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use super::{Corrupt, MAX_READS, SCRIPT, faults, runner};

struct Sleeper {
    target: Running,
    memory: File,
    registers: Registers,
    stack: Vec<u8>,
    regions: Vec<Region>,
    image: Vec<u8>,
    bias: u64,
    map: Vec<u8>,
}

impl Sleeper {
    fn start(dir: &Scratch, python: &Python) -> Self {
        let target = dir
            .command(&python.program)
            .args(["-Xperf", "-c", SCRIPT])
            .start();
        let proc = |name| format!("/proc/{}/{name}", target.pid());
        let read = |name| fs::read_to_string(proc(name)).unwrap();
        // In `select`, `pselect6` or `clock_nanosleep`.
        let sleeps = || {
            ["23 ", "270 ", "230 "]
                .iter()
                .any(|it| read("syscall").starts_with(it))
        };
        target.wait_until("a sleep", sleeps);
        let syscall = read("syscall");
        let mut words = syscall
            .trim()
            .rsplit(" 0x")
            .map(|it| u64::from_str_radix(it, 16).unwrap());
        let mut registers = Registers::new(Arch::X86_64);
        registers.set_pc(words.next().unwrap());
        registers.set_sp(words.next().unwrap());
        let (memory, mut stack) = (File::open(proc("mem")).unwrap(), vec![0; 64 << 10]);
        let len = memory.read_at(&mut stack, registers.sp().unwrap()).unwrap();
        stack.truncate(len);

        let (mut regions, mut interpreter) = (Vec::new(), None);
        for entry in maps::parse(read("maps").as_bytes()).filter(|it| it.is_executable) {
            let code = fs::read(str::from_utf8(entry.name).unwrap()).map_or(Code::Jit, |image| {
                let exports = Exports::parse(&image).unwrap();
                if recognise(&exports).is_some() {
                    interpreter = Some((
                        image.clone(),
                        exports.bias(entry.range.start, entry.offset).unwrap(),
                    ));
                }
                let module = Arc::new(Module::new(Arc::new(image)).unwrap());
                Code::Elf {
                    module,
                    offset: FileOffset(entry.offset),
                }
            });
            let (start, end) = (entry.range.start, entry.range.end);
            regions.push(Region { start, end, code });
        }
        let path = format!("/tmp/perf-{}.map", target.pid());
        let map =
            (python.minor >= 12).then(|| (fs::read(&path).unwrap(), fs::remove_file(&path)).0);
        let ((image, bias), map) = (interpreter.unwrap(), map.unwrap_or_default());
        Self {
            target,
            memory,
            registers,
            stack,
            regions,
            image,
            bias,
            map,
        }
    }

    /// The name of each frame, the innermost first.
    fn names(
        &self,
        build: &Arc<dyn Build>,
        memory: &dyn Memory,
        stack: &[u8],
        map: &[u8],
    ) -> Vec<String> {
        let (tid, functions) = (self.target.pid() as i32, Arc::new(Functions::default()));
        let runtime = build.clone().attach(Process {
            pid: tid,
            bias: self.bias,
            functions: functions.clone(),
            capturer: Some(Arc::new(Map(map.into()))),
        });
        let stack = Stack::new(Window {
            start: self.registers.sp().unwrap(),
            bytes: stack,
        });
        let (mut unwinder, mut native) = (Unwinder::new(), Vec::new());
        unwinder.keep(runtime.detail(&[]));
        let mut space = Space(self, &*runtime, memory);
        let walk = unwinder.walk(&self.registers, &stack, &mut space, 200, &mut native);
        let (states, registers) = unwinder.kept();
        let walked = Walked {
            frames: &states[..native.len()],
            registers,
            sampled: &self.registers,
            is_whole: walk.stop == Stop::Root,
            stack: &stack,
            captures: &[],
            memory,
            tid,
            time: 1,
            now: 2,
        };
        let (mut frames, mut names) = (Frames::default(), Vec::new());
        runtime.name(&walked, &mut frames);
        let functions = functions.since(0);
        frames.merge(native.len(), |link| {
            if let Link::Named(frame) = link {
                names.push(functions[frame.function.number as usize].name.to_string());
            }
        });
        names
    }

    fn region(&self, address: u64) -> Option<&Region> {
        self.regions
            .iter()
            .find(|it| (it.start..it.end).contains(&address))
    }
}

impl Memory for Sleeper {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        self.memory.read_at(buffer, address).unwrap_or(0)
    }

    fn is_generated(&self, address: u64) -> bool {
        self.region(address)
            .is_some_and(|it| matches!(it.code, Code::Jit))
    }
}

struct Space<'a>(&'a Sleeper, &'a dyn Runtime, &'a dyn Memory);

impl AddressSpace for Space<'_> {
    fn generation(&self) -> u64 {
        1
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        self.0.region(address).cloned()
    }

    fn step_jit_frame(&mut self, frame: &JitFrame<'_>) -> JitStep {
        self.1.step(frame, self.2, When { sampled: 1, now: 2 })
    }
}

#[derive(Clone)]
struct Map(Vec<u8>);

impl Capturer for Map {
    fn request(&self, _: i32, _: Interpreter) {}

    fn bpf_fix(&self) -> Option<&str> {
        Some("run as root")
    }

    fn perf_map(&self, _: i32) -> Box<dyn PerfMap> {
        Box::new(self.clone())
    }
}

impl PerfMap for Map {
    fn read(&self, _: u64, offset: usize, limit: usize) -> Option<Vec<u8>> {
        Some(self.0.iter().skip(offset).take(limit).copied().collect())
    }

    fn was_requested(&self) -> bool {
        false
    }
}

fn flips(count: usize) -> impl Strategy<Value = Vec<(Index, u8)>> {
    let byte = prop_oneof![any::<u8>(), prop::sample::select(&b"\n :f0\xff"[..])];
    prop::collection::vec((any::<Index>(), byte), 0..count)
}

fn flip(bytes: &mut [u8], flips: &[(Index, u8)]) {
    if !bytes.is_empty() {
        flips
            .iter()
            .for_each(|(at, byte)| *at.get_mut(bytes) = *byte);
    }
}

#[test]
fn corrupt_memory_dumps_and_maps_cost_frames_and_nothing_else() {
    require!(Need::Root);
    for python in Python::all(..).iter().filter(|it| it.minor != 11) {
        let dir = Scratch::new();
        let sleeper = Sleeper::start(&dir, python);
        let build = recognise(&Exports::parse(&sleeper.image).unwrap()).unwrap();
        let names = sleeper.names(&build, &sleeper, &sleeper.stack, &sleeper.map);
        assert_eq!(names, ["inner", "outer", "<module>"], "{python:?}");

        let inputs = (faults(names.len() as u64 * 40), flips(8), flips(8));
        let result = runner(500).run(&inputs, |(faults, in_stack, in_map)| {
            let (mut stack, mut map) = (sleeper.stack.clone(), sleeper.map.clone());
            // The script's own frames are the innermost, and its functions the last.
            let (stack_end, map_start) = (stack.len().min(3000), map.len().saturating_sub(150));
            flip(&mut stack[..stack_end], &in_stack);
            flip(&mut map[map_start..], &in_map);
            let corrupt = Corrupt::new(&sleeper, faults);
            sleeper.names(&build, &corrupt, &stack, &map);
            prop_assert!(corrupt.reads.get() < MAX_READS);
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn a_corrupt_evaluator_gives_no_other_names() {
    require!(Need::Root);
    for python in Python::all(..=10) {
        let dir = Scratch::new();
        let sleeper = Sleeper::start(&dir, &python);
        let exports = Exports::parse(&sleeper.image).unwrap();
        let symbol = exports.symbol("_PyEval_EvalFrameDefault").unwrap();
        let start = exports.bytes_at(symbol.address).unwrap().as_ptr().addr()
            - sleeper.image.as_ptr().addr();
        // Each case follows the whole evaluator, which takes about a hundred times as long.
        let mut config = runner(3000).config().clone();
        config.cases /= 100;
        let result = TestRunner::new(config).run(&flips(40), |flips| {
            let mut image = sleeper.image.clone();
            flip(&mut image[start..][..symbol.size as usize], &flips);
            let build = recognise(&Exports::parse(&image).unwrap()).unwrap();
            let names = sleeper.names(&build, &sleeper, &sleeper.stack, &[]);
            let mut expected = ["inner", "outer", "<module>"].iter();
            let is_next = |name: &String| name.starts_with('[') || expected.any(|it| it == name);
            prop_assert!(names.iter().all(is_next), "{:?}", names);
            Ok(())
        });
        result.unwrap();
    }
}
