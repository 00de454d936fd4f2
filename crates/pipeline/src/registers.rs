//! From perf's register numbers to the unwinder's.

use prec_format::{ByteOrder, Regs};
use prec_unwind::{Arch, Registers};

/// perf's number of each register, in DWARF order. The last is the program counter.
const X86_64: [u32; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
const X86: [u32; 9] = [0, 2, 3, 1, 7, 6, 4, 5, 8];
const X86_SP: u32 = 7;
const X86_PC: u32 = 8;
const AARCH64_SP: u32 = 31;
const AARCH64_PC: u32 = 32;

/// What the kernel reports for a register that it did not save.
const UNKNOWN: u64 = u64::MAX;

/// The kernel that took the samples, which decides how their registers are numbered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Machine {
    X86,
    Arm64,
}

/// Where a sample's thread stood.
pub(crate) struct Position {
    pub pc: u64,
    pub sp: u64,
    /// `None` for a task that cannot be unwound: 32-bit Arm.
    pub registers: Option<Registers>,
}

impl Machine {
    /// From the name that `uname -m` gives.
    pub fn named(name: &str, order: ByteOrder) -> Option<Self> {
        match name {
            _ if order != ByteOrder::Little => None,
            "x86_64" | "amd64" | "x86" | "i386" | "i486" | "i586" | "i686" => Some(Self::X86),
            "aarch64" | "arm64" => Some(Self::Arm64),
            _ => None,
        }
    }

    /// `None` if the sample has no user registers.
    pub fn position(self, regs: Regs<'_>) -> Option<Position> {
        let is_32_bit = regs.abi == Regs::ABI_32;
        let width = if is_32_bit { u32::MAX.into() } else { u64::MAX };
        let get = |number| {
            regs.get(number)
                .filter(|&it| it != UNKNOWN)
                .map(|it| it & width)
        };
        let convert = |arch, numbers: &mut dyn Iterator<Item = u32>| {
            let mut registers = Registers::new(arch);
            for (dwarf, number) in (0..).zip(numbers) {
                if let Some(value) = get(number) {
                    registers.set(dwarf, value);
                }
            }
            registers
        };
        let (pc, sp) = match self {
            Self::X86 => (get(X86_PC)?, get(X86_SP)?),
            Self::Arm64 => (get(AARCH64_PC)?, get(AARCH64_SP)?),
        };
        let registers = match (self, is_32_bit) {
            (Self::X86, false) => Some(convert(Arch::X86_64, &mut X86_64.into_iter())),
            (Self::X86, true) => Some(convert(Arch::X86, &mut X86.into_iter())),
            (Self::Arm64, false) => Some(convert(Arch::Aarch64, &mut (0..=AARCH64_PC))),
            (Self::Arm64, true) => None,
        };
        Some(Position { pc, sp, registers })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_register_that_the_kernel_did_not_save_is_unknown() {
        let position = |values: [u64; 3]| {
            let regs = Regs {
                abi: Regs::ABI_64,
                mask: 0b111 << 6,
                values: values[..].into(),
            };
            let registers = Machine::X86.position(regs)?.registers?;
            Some([6, 7, 16].map(|number| registers.get(number)))
        };
        assert_eq!(position([1, 2, 3]), Some([Some(1), Some(2), Some(3)]));
        assert_eq!(position([UNKNOWN, 2, 3]), Some([None, Some(2), Some(3)]));
        assert_eq!(position([1, UNKNOWN, 3]), None);
    }
}
