//! Reads a real JVM through a [`Memory`] that corrupts what it gives.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::hash::BuildHasher;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use prec_testkit::{Need, Run, Running, Scratch, fixture, require};
use prec_unwind::{FrameState, Registers, Stack, Window};
use rustc_hash::FxBuildHasher;

use super::structs::Pages;
use super::*;
use crate::Functions;

const RBP: u8 = 6;

/// A frame to start from.
struct Start {
    registers: Registers,
    is_exact: bool,
    stack: usize,
}

struct Jvm {
    library: Arc<Library>,
    bias: u64,
    code: Vec<Range<u64>>,
    stacks: Vec<(u64, Vec<u8>)>,
}

fn random(seed: u64, of: u64) -> u64 {
    let mix = |it: u64| FxBuildHasher.hash_one(it ^ it >> 29);
    mix(mix(mix(seed).wrapping_add(of)))
}

impl Jvm {
    fn of(pid: u32, memory: &dyn Memory) -> Self {
        let maps = fs::read(format!("/proc/{pid}/maps")).unwrap();
        let code = || prec_util::maps::parse(&maps).filter(|it| it.is_executable);
        let libjvm = code().find(|it| it.name.ends_with(b"libjvm.so")).unwrap();
        let image = fs::read(str::from_utf8(libjvm.name).unwrap()).unwrap();
        let exports = Exports::parse(&image).unwrap();
        let stack = |task: std::io::Result<fs::DirEntry>| {
            let call = fs::read_to_string(task.ok()?.path().join("syscall")).ok()?;
            let sp = call.split(' ').rev().nth(1)?.strip_prefix("0x")?;
            let (sp, mut bytes) = (u64::from_str_radix(sp, 16).ok()?, vec![0; 8192]);
            let len = memory.read(sp, &mut bytes);
            bytes.truncate(len);
            Some((sp, bytes))
        };
        let tasks = fs::read_dir(format!("/proc/{pid}/task")).unwrap();
        Self {
            library: Arc::new(Library::of(&exports).unwrap()),
            bias: exports.bias(libjvm.range.start, libjvm.offset).unwrap(),
            code: (code().filter(|it| it.name.is_empty()).map(|it| it.range)).collect(),
            stacks: tasks.filter_map(stack).collect(),
        }
    }

    /// Every return address on a stack, and as many instructions near them and anywhere.
    fn starts(&self, seed: u64) -> Vec<Start> {
        let mut starts = Vec::new();
        for (stack, (sp, bytes)) in self.stacks.iter().enumerate() {
            let words: Vec<_> = bytes
                .as_chunks()
                .0
                .iter()
                .map(|&it| u64::from_le_bytes(it))
                .collect();
            for (sp, pair) in (sp + 16..).step_by(8).zip(words.windows(2)) {
                let Some(code) = self.code.iter().find(|it| it.contains(&pair[1])) else {
                    continue;
                };
                let dice = random(seed, sp);
                let anywhere = code.start + dice % (code.end - code.start).min(1 << 20);
                for (pc, is_exact) in [
                    (pair[1], false),
                    (pair[1] + dice % 64, true),
                    (anywhere, true),
                ] {
                    let mut registers = Registers::new(Arch::X86_64);
                    (0..16)
                        .filter(|&it| it != RBP)
                        .for_each(|it| registers.set(it, random(dice, it.into()) >> (dice % 64)));
                    if is_exact || !dice.is_multiple_of(4) {
                        registers.set(RBP, pair[0]);
                    }
                    registers.set_pc(pc);
                    registers.set_sp(sp);
                    starts.push(Start {
                        registers,
                        is_exact,
                        stack,
                    });
                }
            }
        }
        starts
    }

    fn attach(&self) -> HotSpot {
        let process = Process {
            pid: 0,
            bias: self.bias,
            functions: Arc::new(Functions::default()),
            capturer: None,
        };
        HotSpot::new(self.library.clone(), process)
    }

    fn name(&self, hotspot: &HotSpot, start: &Start, memory: &dyn Memory, sampled: u64) -> Frames {
        let (sp, bytes) = &self.stacks[start.stack];
        let stack = Stack::new(Window { start: *sp, bytes });
        let new = || step::Frame::new(&start.registers, start.is_exact, &stack).unwrap();
        let frame = new();
        let now = sampled + 250_000_000;
        if let Some(vm) = hotspot.vm(memory) {
            let when = When { sampled, now };
            View { vm, memory, when }.step(new());
        }
        let walked = Walked {
            frames: &[FrameState {
                address: frame.address(),
                is_exact: start.is_exact,
                sp: Some(frame.sp),
                fp: start.registers.get(RBP),
            }],
            registers: std::slice::from_ref(&start.registers),
            sampled: &start.registers,
            is_whole: false,
            stack: &stack,
            captures: &[],
            memory,
            tid: 0,
            time: sampled,
            now,
        };
        let mut frames = Frames::default();
        hotspot.name(&walked, &mut frames);
        frames
    }

    /// Steps and names each start. Returns the names, and the cause if the JVM was refused.
    fn read(&self, seed: u64, memory: &dyn Memory) -> (BTreeSet<String>, Option<String>) {
        let hotspot = self.attach();
        for (sampled, start) in (1..).step_by(100_000_000).zip(self.starts(seed)) {
            self.name(&hotspot, &start, memory, sampled);
        }
        let functions = &hotspot.process.functions;
        let names = functions.since(0).into_iter().map(|it| it.name.clone());
        let refusal = hotspot.vm.get().and_then(|it| it.as_ref().err().cloned());
        (names.collect(), refusal)
    }
}

/// Changes one word in `rarity`, the same way at each read.
fn corrupt(seed: u64, rarity: u64, address: u64, bytes: &mut [u8]) {
    let end = address + bytes.len() as u64;
    for word in (address.next_multiple_of(8)..end.saturating_sub(7)).step_by(8) {
        let dice = random(seed, word);
        if (dice >> 16).is_multiple_of(rarity) {
            let bytes = bytes[(word - address) as usize..]
                .first_chunk_mut()
                .unwrap();
            let old = u64::from_le_bytes(*bytes);
            let choices = [
                0,
                u64::MAX,
                word,
                dice,
                old ^ 1 << (dice >> 8 & 63),
                old.wrapping_add(8),
            ];
            *bytes = choices[dice as usize % choices.len()].to_le_bytes();
        }
    }
}

/// A waiting JVM, and its memory.
fn start_server(dir: &Scratch) -> (Running, File) {
    let bin = std::env::var_os("PREC_JAVA_HOME").map(|it| PathBuf::from(it).join("bin"));
    let tool = |name| dir.command(bin.clone().unwrap_or_default().join(name));
    let source = fixture("stacks/Server.java");
    tool("javac").args(["-d", "."]).arg(source).run().success();
    // So that some of the waiting frames are compiled.
    let compile = "-Xcomp -XX:TieredStopAtLevel=1 -XX:CompileCommand=compileonly,Server::*";
    let server = tool("java")
        .args(compile.split(' '))
        .args(["Server", "idle"])
        .start();
    server.wait_for("ready");
    let file = File::open(format!("/proc/{}/mem", server.pid())).unwrap();
    (server, file)
}

#[test]
fn after_the_exit_a_name_is_inferred_and_needs_a_loader_that_lasts() {
    const SECOND: u64 = 1_000_000_000;
    require!(Need::Tool("javac"));
    let dir = Scratch::new();
    let (server, file) = start_server(&dir);
    let live = |address, buffer: &mut [u8]| file.read_at(buffer, address).unwrap_or(0);
    let (memory, gone) = (&Pages::new(&live), |_, _: &mut [u8]| 0);
    let jvm = Jvm::of(server.pid(), memory);
    let is_named = |it: &Frames| !it.is_empty() && it.problem.is_none();
    let is_sure = |start: &Start| {
        let hotspot = jvm.attach();
        let frames = jvm.name(&hotspot, start, memory, 1);
        let functions = hotspot.process.functions.since(0);
        is_named(&frames) && !frames.is_inferred && functions.iter().any(|it| !it.file.is_empty())
    };
    let mut starts = jvm.starts(0);
    starts.retain(|it| !it.is_exact && it.registers.get(RBP).is_some() && is_sure(it));
    assert!(!starts.is_empty());

    for start in starts.iter().take(8) {
        // The count of unloaded classes at each sample, and whether the loader is seen to last.
        for (counts, is_lasting) in [
            (&[0][..], true),
            (&[0, 1], true),
            (&[1], false),
            (&[1, 2], true),
        ] {
            let hotspot = jvm.attach();
            let vm = hotspot.vm(memory).unwrap();
            let at = |memory: &dyn Memory, now| {
                let when = When { sampled: now, now };
                let view = View { vm, memory, when };
                view.unloaded_now();
                view.find_counter()
            };
            let counter = at(memory, 1);
            for (second, count) in (1..).step_by(2).zip(counts) {
                let later = |address, buffer: &mut [u8]| {
                    let len = memory.read(address, buffer);
                    if Some(address) == counter {
                        buffer[0] += count;
                    }
                    len
                };
                at(&later, second * SECOND);
                let frames = jvm.name(&hotspot, start, &later, (second + 1) * SECOND);
                assert!(is_named(&frames), "{counts:?}");
            }
            let last = jvm.name(&hotspot, start, &gone, 5 * SECOND - 1);
            let found = (is_named(&last), last.is_inferred);
            assert_eq!(found, (is_lasting, true), "{counts:?}");
        }
    }
}

#[test]
fn a_corrupt_or_unknown_jvm_costs_only_names() {
    require!(Need::Tool("javac"));
    let dir = Scratch::new();
    let (server, file) = start_server(&dir);
    let live = |address, buffer: &mut [u8]| file.read_at(buffer, address).unwrap_or(0);
    let memory = Pages::new(&live);
    let jvm = Jvm::of(server.pid(), &memory);

    let (intact, refusal) = jvm.read(0, &memory);
    assert_eq!(refusal, None);
    for name in ["Server.main", "java.lang.Thread.run"] {
        assert!(intact.contains(name), "{intact:?}");
    }

    let structs = Structs::read(&jvm.library.tables, &memory, jvm.bias).unwrap();
    let version = structs.address("Abstract_VM_Version::_vm_major_version");
    let newer = |address, buffer: &mut [u8]| {
        let len = memory.read(address, buffer);
        if Some(address) == version {
            buffer[0] = 99;
        }
        len
    };
    let (names, refusal) = jvm.read(0, &newer);
    assert!(names.is_empty() && refusal.unwrap().contains("this is version"));

    let seeds = std::env::var("PREC_SEEDS").map_or(150, |it| it.parse().unwrap());
    let mut damaged = 0;
    for seed in 1..=seeds {
        // In two of three rounds the tables are spared, or little else would ever be read.
        let library = jvm.bias..jvm.bias + (32 << 20);
        let corrupted = |address, buffer: &mut [u8]| {
            let len = memory.read(address, buffer);
            match library.contains(&address) {
                true if seed % 3 != 0 => {}
                true => corrupt(seed, 400, address, &mut buffer[..len]),
                false => corrupt(seed, 4 << (seed % 7), address, &mut buffer[..len]),
            }
            len
        };
        let (names, _) = jvm.read(seed, &corrupted);
        damaged += u64::from(!names.is_empty() && !names.contains("Server.main"));
    }
    assert!(damaged > 0, "no round got far enough to lose a name");
}
