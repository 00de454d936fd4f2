//! Single-steps real programs, and compares a walk with a shadow stack at every instruction.

mod asleep;
mod ptrace;
mod qemu;
mod shadow;
mod tracee;
mod view;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use prec_testkit::{Need, Run, Scratch, require};
use prec_unwind::{Arch, Module, Registers, Stack, Stop, Walk, Window};

use ptrace::Ptrace;
use qemu::Qemu;
use shadow::Shadow;
use tracee::{Debugger, Event, Mapping, Tracee};
use view::{Lacking, View};

/// How the walks in one view went.
#[derive(Default)]
struct Tally {
    whole: usize,
    /// For each place at which a right walk ended early, how often.
    cut: BTreeMap<String, usize>,
    /// For each place after which a walk left the truth, how often.
    wrong: BTreeMap<String, usize>,
}

struct Lockstep {
    tracee: Tracee,
    debugger: Box<dyn Debugger>,
    views: Vec<(View, Tally)>,
    steps: usize,
    buffers: [Vec<u8>; 2],
}

impl Lockstep {
    /// Walks the stack in each view.
    fn walk(&mut self, registers: &Registers, shadow: &Shadow) -> Vec<(Vec<u64>, Walk)> {
        let [dump, live] = &mut self.buffers;
        let window = |start, buffer| Window {
            start,
            bytes: self.tracee.read(start, buffer),
        };
        let live = shadow.interrupted_sp().map(|sp| window(sp, live));
        let stack = Stack::new(window(registers.sp().unwrap(), dump)).with_live(live.as_slice());
        let walks = self.views.iter_mut().map(|(view, _)| {
            let (registers, mut frames) = (view.registers(registers), Vec::new());
            let (unwinder, mut space) = view.parts(&self.tracee);
            let walk = unwinder.walk(&registers, &stack, &mut space, 99, &mut frames);
            (frames, walk)
        });
        walks.collect()
    }

    fn check(&mut self, registers: &Registers, shadow: &Shadow) {
        self.steps += 1;
        let truth = shadow.frames(registers.pc().unwrap());
        let walks = self.walk(registers, shadow);
        for ((frames, walk), (_, tally)) in walks.into_iter().zip(&mut self.views) {
            let agreed = frames
                .iter()
                .zip(&truth)
                .take_while(|(a, b)| a == b)
                .count();
            let places = match (agreed == frames.len(), walk.stop == Stop::Root) {
                (true, true) if agreed == truth.len() => {
                    tally.whole += 1;
                    continue;
                }
                (true, false) => &mut tally.cut,
                _ => &mut tally.wrong,
            };
            let last = truth[agreed - 1];
            let Mapping(start, _, offset, name) = self.tracee.code_mapping(last).unwrap();
            let stop = format!("{:?}", walk.stop);
            let stop = stop.split(' ').next().unwrap();
            let place = format!("{name}+{:#x} {stop}", last - start + offset);
            *places.entry(place).or_default() += 1;
        }
    }

    /// Steps a thread to its end. A thread that it starts runs first, since it waits for that one.
    fn follow(&mut self, tid: i32, mut shadow: Shadow) {
        let mut before = self.debugger.registers(tid);
        let mut signal = 0;
        self.check(&before, &shadow);
        let (mut child, entry) = (None, self.tracee.entry());
        loop {
            // The new thread may need a lock that its parent holds until it has to wait.
            if child.is_some() && self.is_about_to_wait(&before) {
                self.follow(child.take().unwrap(), Shadow::default());
            }
            let delivered = std::mem::take(&mut signal);
            match self.debugger.step(tid, delivered) {
                Event::Exited => return,
                Event::Signal(libc::SIGCHLD) => continue,
                Event::Signal(number) => {
                    signal = number;
                    before = self.debugger.registers(tid);
                    continue;
                }
                Event::Cloned(new) => {
                    child = Some(new);
                    continue;
                }
                Event::Stepped => {}
            }
            let after = self.debugger.registers(tid);
            match delivered {
                0 => shadow.step(&self.tracee, &before, &after),
                _ => shadow.signal(&self.tracee, &before, &after),
            }
            // musl's loader jumps to the program from deep in its own calls.
            if after.pc() == entry {
                shadow = Shadow::default();
            }
            self.check(&after, &shadow);
            before = after;
        }
    }

    fn is_about_to_wait(&self, registers: &Registers) -> bool {
        // futex on x86-64; futex and futex_time64 on x86.
        let futex = matches!(registers.get(0), Some(202 | 240 | 422));
        let mut code = [0; 2];
        self.tracee.read(registers.pc().unwrap(), &mut code);
        futex && matches!(code, [0x0f, 0x05 | 0x34] | [0xcd, 0x80])
    }
}

/// Where stepping begins.
#[derive(Clone, Copy, PartialEq)]
enum From {
    /// The first instruction of the loader, or of a static program.
    Exec,
    /// The breakpoint in `main`, whose callers are taken from a walk that reaches the root.
    Main,
}

/// Steps `program`. No walk may be wrong, and each view must give its share of whole ones.
fn step(dir: &Scratch, program: &Path, from: From, views: &[(Lacking, f64)]) {
    ptrace::stay_on_this_cpu();
    let module = Module::new(Arc::new(std::fs::read(program).unwrap()));
    let emulated = module.unwrap().arch() == Arch::Aarch64;
    let (pid, debugger): (_, Box<dyn Debugger>) = if emulated {
        let mut qemu = Qemu::start(dir, program);
        if from == From::Main {
            qemu.run_to_breakpoint();
        }
        (qemu.process.pid() as i32, Box::new(qemu))
    } else {
        let mut command = dir.command(program);
        command.env_clear();
        let ptrace = Ptrace::start(command);
        if from == From::Main {
            ptrace.run_to_breakpoint();
        }
        (ptrace.pid, Box::new(ptrace))
    };
    let mut lockstep = Lockstep {
        tracee: Tracee::new(pid, emulated),
        debugger,
        views: (views
            .iter()
            .map(|view| (View::new(view.0), Tally::default())))
        .collect(),
        steps: 0,
        buffers: [vec![0; 1 << 15], vec![0; 1 << 15]],
    };
    let mut shadow = Shadow::default();
    if from == From::Main {
        let registers = lockstep.debugger.registers(pid);
        let (frames, walk) = lockstep.walk(&registers, &shadow).swap_remove(0);
        assert_eq!(walk.stop, Stop::Root, "{frames:x?}");
        shadow = Shadow::below(&frames[1..]);
    }
    lockstep.follow(pid, shadow);

    assert!(lockstep.steps > 1000);
    let mut failed = false;
    for ((view, tally), (_, wanted)) in lockstep.views.iter().zip(views) {
        let (name, steps) = (program.file_name().unwrap().display(), lockstep.steps);
        let (whole, wrong) = (tally.whole, tally.wrong.values().sum::<usize>());
        let lacking = view.lacking;
        println!("{name} lacking {lacking:?}: {whole} of {steps} whole, {wrong} wrong");
        if wrong > 0 || (whole as f64) < wanted * steps as f64 {
            println!("  wrong: {:?}\n  cut: {:?}", tally.wrong, tally.cut);
            failed = true;
        }
    }
    assert!(!failed);
}

const COMPLETE: &[(Lacking, f64)] = &[(Lacking::Nothing, 1.0)];
const DAMAGED: &[(Lacking, f64)] = &[
    (Lacking::Nothing, 1.0),
    (Lacking::SectionHeaders, 1.0),
    (Lacking::ProgramHeaders, 1.0),
    (Lacking::Tables, 0.999),
    (Lacking::TablesAndSymbols, 0.999),
    // No scan gets past the lazy resolver, or finds a return address that is in a register.
    (Lacking::Registers, 0.65),
];

fn step_awkward(compiler: &str, flags: &str, from: From, views: &[(Lacking, f64)]) {
    require!(Need::Tool(compiler));
    let dir = Scratch::new();
    let name = format!("{compiler}{}", flags.replace(' ', ""));
    let flags: Vec<_> = flags
        .split(' ')
        .chain(["-pthread", "-Wl,-z,lazy"])
        .collect();
    let program = dir.compile_as(&name, compiler, "stacks/awkward.c", &flags);
    step(&dir, &program, from, views);
}

#[test]
fn x86_64_from_the_first_instruction_of_the_loader() {
    step_awkward("gcc", "-O2", From::Exec, &[DAMAGED[0], DAMAGED[4]]);
    step_awkward("gcc", "-O2", From::Main, DAMAGED);
}

#[test]
fn x86_from_the_first_instruction_of_the_loader() {
    step_awkward("gcc", "-O2 -m32", From::Exec, COMPLETE);
    step_awkward("gcc", "-O2 -m32 -static", From::Main, &DAMAGED[..3]);
}

#[test]
fn aarch64_with_and_without_pointer_authentication() {
    require!(Need::Tool("qemu-aarch64"), Need::File(qemu::SYSROOT));
    for flags in [
        "-O2",
        "-O2 -static -mbranch-protection=standard -fomit-frame-pointer",
    ] {
        step_awkward("aarch64-linux-gnu-gcc", flags, From::Main, DAMAGED);
    }
}

#[test]
fn musl_whose_library_has_no_tables() {
    step_awkward("musl-gcc", "-O2 -static -s", From::Exec, COMPLETE);
    // The loader's last instruction is a jump with the stack already cut back.
    step_awkward("musl-gcc", "-O2", From::Exec, &[(Lacking::Nothing, 0.9999)]);
}

#[test]
fn static_programs() {
    step_awkward("gcc", "-O2 -static", From::Exec, &DAMAGED[..3]);
    step_awkward("gcc", "-O2 -static-pie -s", From::Main, COMPLETE);
}

#[test]
fn frame_pointer_builds() {
    let views = [(Lacking::Nothing, 1.0), (Lacking::Registers, 0.9)];
    step_awkward("gcc", "-O0 -no-pie", From::Main, &views);
    step_awkward("clang", "-O2 -fno-omit-frame-pointer", From::Main, &views);
}

#[test]
fn other_linkers_and_their_plts() {
    require!(
        Need::Tool("ld.gold"),
        Need::Tool("ld.lld"),
        Need::Tool("ld.mold")
    );
    for linker in ["gold", "lld", "mold"] {
        for (compiler, flags) in [("clang", "-O2"), ("gcc", "-Os -m32")] {
            let flags = format!("{flags} -fuse-ld={linker}");
            step_awkward(compiler, &flags, From::Main, COMPLETE);
        }
    }
    step_awkward(
        "gcc",
        "-O2 -fcf-protection -Wl,-z,ibtplt",
        From::Main,
        COMPLETE,
    );
}

#[test]
fn rust() {
    require!(Need::Tool("rustc"));
    let dir = Scratch::new();
    let program = dir.join("small");
    let mut rustc = std::process::Command::new("rustc");
    rustc.arg(prec_testkit::fixture("stacks/small.rs"));
    rustc.args(["-O", "-o"]).arg(&program).run().success();
    step(&dir, &program, From::Main, COMPLETE);
}
