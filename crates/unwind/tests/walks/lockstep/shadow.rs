//! A thread's true stack, kept from the calls, returns and signals that it is seen to make.

use prec_unwind::{Arch, Registers};

use super::tracee::Tracee;

#[derive(Clone, Copy)]
enum Entry {
    Call { return_address: u64 },
    Trampoline { address: u64 },
    Interrupted { pc: u64, sp: u64 },
}

#[derive(Default)]
pub struct Shadow(Vec<Entry>);

/// Where a function that has just been entered will return to.
fn return_address(tracee: &Tracee, registers: &Registers) -> u64 {
    if registers.arch() == Arch::Aarch64 {
        return registers.get(30).unwrap() & ((1 << 48) - 1);
    }
    let mut word = [0; 8];
    let size = if registers.arch() == Arch::X86 { 4 } else { 8 };
    tracee.read(registers.sp().unwrap(), &mut word[..size]);
    u64::from_le_bytes(word)
}

impl Shadow {
    /// Starts below these callers, given as a walk gives them.
    pub fn below(callers: &[u64]) -> Self {
        let entry = |&address: &u64| Entry::Call {
            return_address: address + 1,
        };
        Self(callers.iter().rev().map(entry).collect())
    }

    /// Takes note of the instruction that led from `before` to `after`.
    pub fn step(&mut self, tracee: &Tracee, before: &Registers, after: &Registers) {
        let (from, to) = (before.pc().unwrap(), after.pc().unwrap());
        if before.arch() == Arch::Aarch64 {
            return self.step_aarch64(tracee, from, to);
        }
        if before.sp() == after.sp() {
            return;
        }
        let mut code = [0; 8];
        tracee.read(from, &mut code);
        let is_prefix = |byte: &&u8| match byte {
            0x2e | 0x3e | 0x64..=0x67 | 0xf2 | 0xf3 => true,
            0x40..=0x4f => before.arch() == Arch::X86_64,
            _ => false,
        };
        let code = &code[code.iter().take_while(is_prefix).count()..];
        match (code, self.0.last()) {
            // A call of the next instruction only fetches its address.
            ([0xe8, 0, 0, 0, 0, ..], _) => {}
            ([0xe8, ..], _) => self.call(tracee, after),
            ([0xff, modrm, ..], _) if modrm >> 3 & 7 == 2 => self.call(tracee, after),
            // The 32-bit lazy resolver jumps to its result with a `ret`.
            ([0xc2 | 0xc3, ..], Some(&Entry::Call { return_address })) if return_address != to => {}
            ([0xc2 | 0xc3, ..], _) => drop(self.0.pop()),
            ([0x0f, 0x05, ..] | [0xcd, 0x80, ..], Some(Entry::Interrupted { .. })) => {
                self.0.pop();
            }
            _ => {}
        }
    }

    fn step_aarch64(&mut self, tracee: &Tracee, from: u64, to: u64) {
        let mut code = [0; 4];
        tracee.read(from, &mut code);
        let mut next = from + 4;
        match u32::from_le_bytes(code) {
            // `bl` and `blr`.
            0x9400_0000..=0x97ff_ffff | 0xd63f_0000..=0xd63f_03ff => self.0.push(Entry::Call {
                return_address: next,
            }),
            // `ret`, `retaa` and `retab`.
            0xd65f_0000..=0xd65f_0fff => drop(self.0.pop()),
            // `svc`. In a trampoline it is `sigreturn`. The emulator may run one more instruction.
            0xd400_0001 => {
                if let Some(&Entry::Interrupted { pc, .. }) = self.0.last() {
                    self.0.pop();
                    next = pc;
                }
                if to != next {
                    self.step_aarch64(tracee, next, to);
                }
            }
            _ => {}
        }
    }

    fn call(&mut self, tracee: &Tracee, after: &Registers) {
        let return_address = return_address(tracee, after);
        self.0.push(Entry::Call { return_address });
    }

    /// Takes note of the kernel's entering a handler.
    pub fn signal(&mut self, tracee: &Tracee, before: &Registers, after: &Registers) {
        let (pc, sp) = (before.pc().unwrap(), before.sp().unwrap());
        let address = return_address(tracee, after);
        self.0.push(Entry::Interrupted { pc, sp });
        self.0.push(Entry::Trampoline { address });
    }

    /// The stack pointer of the outermost frame that a signal has interrupted.
    pub fn interrupted_sp(&self) -> Option<u64> {
        self.0.iter().find_map(|entry| match entry {
            Entry::Interrupted { sp, .. } => Some(*sp),
            _ => None,
        })
    }

    /// What a walk from `pc` must give.
    pub fn frames(&self, pc: u64) -> Vec<u64> {
        let callers = self.0.iter().rev().map(|entry| match *entry {
            Entry::Call { return_address } => return_address - 1,
            Entry::Trampoline { address } => address,
            Entry::Interrupted { pc, .. } => pc,
        });
        std::iter::once(pc).chain(callers).collect()
    }
}
