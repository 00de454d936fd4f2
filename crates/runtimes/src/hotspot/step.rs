//! From a frame in generated code to its caller, on x86-64.

use std::ops::ControlFlow::{self, Break, Continue};

use iced_x86::Register::{R13, RBP, RBX, RDX, RSP};
use prec_unwind::{JitStep, Registers, Stack, Stop};

use super::blob::{Blob, Kind};
use super::code_cache::Found;
use super::emulate::{Code, Cpu, Emulation, Event};
use super::interpreter::{METHOD_SLOT, MONITOR_WORDS, Phase, SENDER_SP_SLOT};
use super::nmethod::Nmethod;
use super::object::as_pointer;
use super::stubs::StubKind;
use super::vm::View;

/// In instructions. Enough to get into or out of an interpreted frame.
const INTERPRETER_BUDGET: usize = 96;
/// A call or a return is mostly a few dozen away, but far more in arithmetic.
const METHOD_BUDGET: usize = 2048;
/// Hashes and ciphers are unrolled.
const STUB_BUDGET: usize = 8192;
/// A method has at most 65,535 locals, and as many operands.
const MAX_FRAME_SIZE: u64 = 2 << 20;
/// What arguments and alignment may add to a frame.
const MAX_EXTENSION: u64 = 4096;

/// A frame in generated code.
pub(super) struct Frame<'a> {
    pub pc: u64,
    pub sp: u64,
    pub is_exact: bool,
    pub cpu: Cpu<'a>,
}

impl<'a> Frame<'a> {
    pub fn new(registers: &Registers, is_exact: bool, stack: &'a Stack<'a>) -> Option<Self> {
        let pc = as_pointer(registers.pc()?)?;
        Some(Self {
            pc,
            sp: as_pointer(registers.sp()?)?,
            is_exact,
            cpu: Cpu::new(pc, registers, stack),
        })
    }

    /// The address of its instruction, or of the last byte of its call.
    pub fn address(&self) -> u64 {
        self.pc - u64::from(!self.is_exact)
    }

    /// The frame pointer, if it can be this frame's.
    pub fn fp(&self) -> Option<u64> {
        let is_near = |fp: &u64| fp.wrapping_sub(self.sp) < MAX_FRAME_SIZE && fp.is_multiple_of(8);
        self.cpu.get(RBP).filter(is_near)
    }

    /// A word of an interpreted frame, if it has been pushed yet.
    pub fn slot(&self, words: u64) -> Option<u64> {
        let address = self.fp()?.checked_sub(8 * words);
        self.cpu.load(address.filter(|&it| it >= self.sp)?)
    }

    fn run<T>(
        &self,
        blob: &Blob,
        budget: usize,
        visit: impl FnMut(&Cpu<'_>, Event) -> ControlFlow<T>,
    ) -> Option<T> {
        Emulation::new(&blob.code, self.cpu.clone()).run(budget, visit)
    }
}

#[derive(Clone, Copy)]
struct Caller {
    pc: u64,
    sp: u64,
    fp: Option<u64>,
    is_inferred: bool,
}

#[derive(Clone, Copy)]
enum Failure {
    OutOfStack(u64),
    UnknownRegister,
    NoRule,
}

type Step = Result<Caller, Failure>;

fn inferred(caller: Caller) -> Caller {
    let is_inferred = true;
    Caller {
        is_inferred,
        ..caller
    }
}

/// For a frame that ends at `sp`, with the return address just below.
fn returning(cpu: &Cpu<'_>, sp: Option<u64>, fp: Option<u64>) -> Step {
    let sp = sp.and_then(as_pointer).ok_or(Failure::UnknownRegister)?;
    let slot = sp.wrapping_sub(8);
    let lack = || match cpu.has_stored(slot) {
        true => Failure::NoRule,
        false => Failure::OutOfStack(slot),
    };
    Ok(Caller {
        pc: cpu.load(slot).ok_or_else(lack)?,
        sp,
        fp,
        is_inferred: false,
    })
}

/// The return address is on top of the stack.
fn frameless(cpu: &Cpu<'_>) -> Step {
    returning(cpu, cpu.get(RSP).map(|it| it.wrapping_add(8)), cpu.get(RBP))
}

/// Every frame has its caller's rbp below the return address, whether or not it sets its own.
fn ending_at(cpu: &Cpu<'_>, sp: Option<u64>) -> Step {
    returning(cpu, sp, sp.and_then(|it| cpu.load(it.wrapping_sub(16))))
}

fn by_size(cpu: &Cpu<'_>, size: u64) -> Step {
    match size {
        0 => frameless(cpu),
        size => ending_at(cpu, cpu.get(RSP).map(|it| it.wrapping_add(size))),
    }
}

fn by_frame_pointer(frame: &Frame<'_>) -> Step {
    frame.cpu.get(RBP).ok_or(Failure::UnknownRegister)?;
    ending_at(&frame.cpu, Some(frame.fp().ok_or(Failure::NoRule)? + 16))
}

/// At a return the frame is gone, and at a call with a scope it has its `size`. Elsewhere the code
/// may have saved registers below it, so failing those the highest stack pointer counts.
fn by_running_method(
    cpu: &Cpu<'_>,
    code: &Code,
    size: u64,
    has_scope_at: impl Fn(u64) -> bool,
) -> Step {
    let (mut highest, mut in_body) = (None, Err(Failure::NoRule));
    let certain = Emulation::new(code, cpu.clone()).run(METHOD_BUDGET, |cpu, event| match event {
        Event::Return | Event::JumpOut => Break(frameless(cpu)),
        Event::Call(next) if has_scope_at(next) => Break(by_size(cpu, size)),
        Event::Undecided | Event::Indirect(_) if cpu.get(RSP) > highest => {
            (highest, in_body) = (cpu.get(RSP), by_size(cpu, size));
            Continue(())
        }
        _ => Continue(()),
    });
    certain.unwrap_or(in_body)
}

/// On the way into the interpreter, the return address has been moved below the arguments and
/// locals, and `sender_sp` is where the caller's own frame starts.
fn with_sender_sp(caller: Caller, sender_sp: Option<u64>) -> Caller {
    let is_near = |sp: &u64| sp.wrapping_sub(caller.sp) < MAX_FRAME_SIZE;
    match sender_sp.filter(is_near) {
        Some(sp) => Caller { sp, ..caller },
        None => inferred(caller),
    }
}

impl View<'_> {
    pub fn step(self, mut frame: Frame<'_>) -> JitStep {
        // Without the blob, the frame pointer may still serve.
        let Found::Blob { blob, is_doubtful } = self.find(frame.address()) else {
            return JitStep::Unknown;
        };
        let is_inferred = self.recover_fp(&mut frame, &blob) || is_doubtful;
        let frame = &frame;
        let step = match &blob.kind {
            Kind::Interpreter(interpreter) => {
                let phase = interpreter.phase(frame.pc, frame.is_exact);
                self.out_of_interpreter(frame, &blob, phase)
            }
            Kind::Method(nmethod) => self.out_of_nmethod(frame, &blob, nmethod),
            Kind::Stub(stub) => self.out_of_stub(frame, &blob, stub.kind),
        };
        match step {
            Ok(caller) => JitStep::Caller {
                pc: caller.pc,
                sp: caller.sp,
                fp: caller.fp,
                is_inferred: caller.is_inferred || is_inferred,
            },
            Err(Failure::OutOfStack(address)) => JitStep::OutOfStack(address),
            Err(Failure::UnknownRegister) => JitStep::Stop(Stop::UnknownRegister),
            Err(Failure::NoRule) => JitStep::Stop(Stop::NoUnwindInfo),
        }
    }

    /// Of a thread that was found asleep, rbp is known only if native code has saved it. If not, the
    /// frame of an interpreted native method is the first that lies above its arguments.
    /// Returns whether it was found that way.
    pub fn recover_fp(self, frame: &mut Frame<'_>, blob: &Blob) -> bool {
        if frame.cpu.get(RBP).is_some() || !matches!(blob.kind, Kind::Interpreter(_)) {
            return false;
        }
        let bcp_slot = self.vm.layout.interpreter.bcp_slot;
        let slot = |fp: u64, words: u64| frame.cpu.load(fp - 8 * words);
        // The last slot points to the end of the monitors, in later versions as a number of words.
        let is_frame = |&fp: &u64| {
            let last = bcp_slot + 1;
            let is_end = |words: u64| {
                [Some(fp.wrapping_sub(8 * words)), Some(words.wrapping_neg())]
                    .contains(&slot(fp, last))
            };
            (is_end(last) || is_end(last + MONITOR_WORDS))
                && slot(fp, SENDER_SP_SLOT).is_some_and(|it| it.wrapping_sub(fp) < MAX_FRAME_SIZE)
        };
        let is_native = |&fp: &u64| {
            let method = slot(fp, METHOD_SLOT).and_then(|it| self.method(it, |_| true).ok());
            method.is_some_and(|it| it.code.is_empty())
        };
        let first = frame.sp + 8 * (bcp_slot + 1);
        let mut candidates = (first..first + MAX_EXTENSION).step_by(8);
        let fp = candidates.find(is_frame).filter(is_native);
        frame.cpu.set(RBP, fp);
        fp.is_some()
    }

    /// Only generated code calls Java.
    fn checked(self, step: Step) -> Step {
        self.checked_unless(step, false)
    }

    fn checked_unless(self, step: Step, may_be_native: bool) -> Step {
        let caller = step?;
        let is_possible = match self.find(caller.pc.wrapping_sub(1)) {
            Found::Outside => may_be_native,
            Found::Nothing => true,
            Found::Blob { blob, .. } => blob.is_return_address(caller.pc),
        };
        is_possible.then_some(caller).ok_or(Failure::NoRule)
    }

    fn out_of_interpreter(self, frame: &Frame<'_>, blob: &Blob, phase: Phase) -> Step {
        if phase == Phase::Running {
            // The frame's first push is of r13.
            let sender_sp = frame.slot(SENDER_SP_SLOT).or(frame.cpu.get(R13));
            return self.checked(by_frame_pointer(frame).map(|it| with_sender_sp(it, sender_sp)));
        }
        let step = frame.run(blob, INTERPRETER_BUDGET, |cpu, event| {
            let step = match event {
                Event::Enter => ending_at(cpu, cpu.get(RSP).map(|it| it.wrapping_add(16))),
                Event::Return | Event::JumpOut | Event::Indirect(None) => frameless(cpu),
                Event::Indirect(Some(target)) => {
                    // On the way to an exception handler, rdx has the return address.
                    let is_throwing = phase == Phase::Leaving && target == RBX;
                    let pc = cpu.get(if is_throwing { RDX } else { target });
                    self.jumping_back(frame, cpu, pc)
                }
                Event::Call(_) | Event::Undecided => return Continue(()),
            };
            self.checked(step).map_or(Continue(()), Break)
        });
        let caller = step.ok_or(Failure::NoRule)?;
        Ok(match phase {
            Phase::Leaving => caller,
            _ => with_sender_sp(caller, frame.cpu.get(R13)),
        })
    }

    fn jumping_back(self, frame: &Frame<'_>, cpu: &Cpu<'_>, pc: Option<u64>) -> Step {
        let pc = pc.ok_or(Failure::UnknownRegister)?;
        // An interpreted caller is found by its frame pointer alone.
        let is_interpreted = || self.is_in(pc, |it| matches!(it, Kind::Interpreter(_)));
        let sp = (cpu.get(RSP)).or_else(|| is_interpreted().then_some(frame.sp + 8));
        Ok(Caller {
            pc,
            sp: sp.ok_or(Failure::UnknownRegister)?,
            fp: cpu.get(RBP),
            is_inferred: false,
        })
    }

    fn is_in(self, return_address: u64, is_wanted: impl Fn(&Kind) -> bool) -> bool {
        let found = self.find(return_address.wrapping_sub(1));
        matches!(found, Found::Blob { blob, .. } if is_wanted(&blob.kind))
    }

    fn out_of_nmethod(self, frame: &Frame<'_>, blob: &Blob, nmethod: &Nmethod) -> Step {
        let (pc, cpu) = (frame.pc, &frame.cpu);
        if !frame.is_exact && nmethod.is_native {
            // Its slow paths push registers, and a continuation adds its arguments.
            let extension = |fp: u64| (fp + 16).wrapping_sub(frame.sp + blob.frame_size);
            return self.checked(match frame.fp().map(extension) {
                Some(0..MAX_EXTENSION) => by_frame_pointer(frame),
                _ => by_size(cpu, blob.frame_size),
            });
        }
        if !frame.is_exact && (nmethod.has_scope_at(pc) || nmethod.is_deopt_handler(pc)) {
            return self.checked(by_size(cpu, blob.frame_size));
        }
        if !nmethod.is_native && pc >= nmethod.stubs && frame.is_exact {
            // Either a trampoline that this method has called, or one of its handlers.
            let is_own = |it: &Caller| nmethod.has_scope_at(it.pc);
            return match frameless(cpu).ok().filter(is_own) {
                Some(caller) => Ok(caller),
                None => self.checked(by_size(cpu, blob.frame_size)).map(inferred),
            };
        }
        let has_scope_at = |pc| nmethod.has_scope_at(pc);
        let step = by_running_method(cpu, &blob.code, blob.frame_size, has_scope_at);
        match self.checked(step) {
            Err(Failure::NoRule | Failure::UnknownRegister) => {
                self.checked(by_size(cpu, blob.frame_size)).map(inferred)
            }
            step => step,
        }
    }

    fn out_of_stub(self, frame: &Frame<'_>, blob: &Blob, kind: StubKind) -> Step {
        let cpu = &frame.cpu;
        match kind {
            _ if !frame.is_exact && Some(frame.pc) == self.call_stub_return() => {
                by_frame_pointer(frame)
            }
            _ if self.is_return_barrier(frame, blob, kind) => Err(Failure::NoRule),
            StubKind::Frameless => self.checked(frameless(cpu)),
            StubKind::Runtime if !frame.is_exact => self.checked(by_size(cpu, blob.frame_size)),
            // Past its first call, its caller's frame is gone and the new ones are not filled in.
            StubKind::Deoptimizer => {
                let caller = self.checked(by_size(cpu, blob.frame_size))?;
                let is_compiled = self.is_in(caller.pc, |it| matches!(it, Kind::Method(_)));
                let is_intact = is_compiled && !frame.is_exact && self.is_first_call(frame, blob);
                is_intact.then_some(caller).ok_or(Failure::NoRule)
            }
            _ => self.by_running_stub(frame, blob, kind),
        }
    }

    /// Whether the stub makes another call after this one.
    fn is_first_call(self, frame: &Frame<'_>, blob: &Blob) -> bool {
        let next_call = frame.run(blob, STUB_BUDGET, |_, event| match event {
            Event::Call(_) => Break(()),
            _ => Continue(()),
        });
        next_call.is_some()
    }

    /// Whether `frame` stands for the outer frames of a virtual thread, which are on the heap. The
    /// JVM puts a routine's address in place of the return address that leads to them.
    pub fn is_return_barrier(self, frame: &Frame<'_>, blob: &Blob, kind: StubKind) -> bool {
        kind == StubKind::Routines && !frame.is_exact && !blob.code.follows_call(frame.pc)
    }

    fn by_running_stub(self, frame: &Frame<'_>, blob: &Blob, kind: StubKind) -> Step {
        let (mut jumping, mut failure) = (None, Failure::NoRule);
        let returning = frame.run(blob, STUB_BUDGET, |cpu, event| {
            match event {
                Event::Return => match self.checked_unless(frameless(cpu), true) {
                    Ok(caller) => return Break(caller),
                    Err(cause) => failure = cause,
                },
                Event::Call(_) if kind == StubKind::Runtime => {
                    if let Ok(caller) = self.checked(by_size(cpu, blob.frame_size)) {
                        return Break(caller);
                    }
                }
                Event::Indirect(_) if kind == StubKind::Adapter => {
                    if let Ok(caller) = self.checked(frameless(cpu)) {
                        return Break(with_sender_sp(caller, cpu.get(R13)));
                    }
                }
                Event::Indirect(_) | Event::JumpOut if jumping.is_none() => {
                    jumping = self.checked(frameless(cpu)).ok();
                }
                _ => {}
            }
            Continue(())
        });
        // C1's stubs that throw jump on with their frame. One so near can only be their own.
        let is_own = |it: &Caller| it.sp - frame.sp <= blob.frame_size;
        let framed = || self.checked(by_frame_pointer(frame)).ok().filter(is_own);
        let guess = || framed().or(jumping).map(inferred);
        returning.or_else(guess).ok_or(failure)
    }
}

#[cfg(test)]
mod tests {
    use prec_unwind::{Arch, Window};

    use super::*;

    #[test]
    fn registers_saved_below_a_frame_do_not_move_its_end() {
        const START: u64 = 0x1000;
        const SP: u64 = 0x7000;
        let bytes = &[1; 64];
        let stack = Stack::new(Window { start: SP, bytes });
        let mut registers = Registers::new(Arch::X86_64);
        registers.set_sp(SP);
        let cpu = Cpu::new(START, &registers, &stack);
        // sub $16, %rsp; and add it again.
        let (save, restore) = (b"\x48\x83\xec\x10", b"\x48\x83\xc4\x10");
        // add $24, %rsp; ret
        let returning = [&save[..], &[0x90; 500], restore, b"\x48\x83\xc4\x18\xc3"].concat();
        // An endless loop, with one that is passed first while the registers are saved.
        let looping = [&save[..], b"\x74\x02\xeb\xfc", restore, b"\xeb\xf2"].concat();
        for bytes in [returning, looping].map(Into::into) {
            let code = Code {
                start: START,
                bytes,
            };
            let caller = by_running_method(&cpu, &code, 32, |_| false);
            assert_eq!(caller.ok().map(|it| it.sp), Some(SP + 32));
        }
    }
}
