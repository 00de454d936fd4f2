//! The registers of one frame, each of which may be unknown.

use crate::arch::{Arch, Reg};

/// The general registers and the program counter of a thread. All start as unknown.
#[derive(Clone, Debug)]
pub struct Registers {
    arch: Arch,
    known: u64,
    values: [u64; 33],
}

impl Registers {
    /// Registers of which none is known.
    pub fn new(arch: Arch) -> Self {
        Self {
            arch,
            known: 0,
            values: [0; 33],
        }
    }

    /// The architecture that they belong to.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Sets a register by its DWARF number. Numbers of vector and system registers are ignored.
    ///
    /// | Architecture | From 0 upwards |
    /// |---|---|
    /// | x86-64 | ax, dx, cx, bx, si, di, bp, sp, r8 to r15, pc |
    /// | x86 | ax, cx, dx, bx, sp, bp, si, di, pc |
    /// | aarch64 | x0 to x30, sp, pc |
    #[inline]
    pub fn set(&mut self, number: u8, value: u64) {
        if number <= self.arch.pc() {
            self.values[usize::from(number)] = self.arch.wrap(value);
            self.known |= 1 << number;
        }
    }

    /// The register with this DWARF number, if it is known.
    #[inline]
    pub fn get(&self, number: u8) -> Option<u64> {
        let value = *self.values.get(usize::from(number))?;
        (self.known >> number & 1 != 0).then_some(value)
    }

    /// Sets the program counter.
    #[inline]
    pub fn set_pc(&mut self, value: u64) {
        self.set(self.arch.pc(), value);
    }

    /// Sets the stack pointer.
    #[inline]
    pub fn set_sp(&mut self, value: u64) {
        self.set(self.arch.sp(), value);
    }

    /// The program counter, if it is known.
    #[inline]
    pub fn pc(&self) -> Option<u64> {
        self.get(self.arch.pc())
    }

    /// The stack pointer, if it is known.
    #[inline]
    pub fn sp(&self) -> Option<u64> {
        self.get(self.arch.sp())
    }

    pub(crate) fn fp(&self) -> Option<u64> {
        self.get(self.arch.fp())
    }

    pub(crate) fn assign(&mut self, number: Reg, value: Option<u64>) {
        match value {
            Some(value) => self.set(number, value),
            None => self.known &= !(1 << number),
        }
    }

    pub(crate) fn forget_all(&mut self) {
        self.known = 0;
    }
}
