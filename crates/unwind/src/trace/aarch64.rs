//! What aarch64 instructions do to a [`Machine`].

use super::machine::Machine;
use super::{Flow, Text};
use crate::arch::Reg;

/// Stands for sp as a base and in additions, and for zero elsewhere.
const SP_OR_ZERO: Reg = 31;
/// `stp x16, x30, [sp, #-16]!`, with which the first entry of a PLT starts.
const PLT_PUSH: [u8; 4] = 0xa9bf_7bf0_u32.to_le_bytes();

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn at(text: &Text, address: u64) -> Option<Self> {
        let bytes = text.from(address).first_chunk()?;
        address
            .is_multiple_of(4)
            .then(|| Self(u32::from_le_bytes(*bytes)))
    }

    fn is(self, mask: u32, value: u32) -> bool {
        self.0 & mask == value
    }

    fn bits(self, first: u32, count: u32) -> u32 {
        self.0 >> first & ((1 << count) - 1)
    }

    fn bit(self, number: u32) -> bool {
        self.bits(number, 1) != 0
    }

    fn signed(self, first: u32, count: u32) -> i64 {
        ((self.0 << (32 - first - count)).cast_signed() >> (32 - count)).into()
    }

    fn register(self, first: u32) -> Reg {
        self.bits(first, 5) as Reg
    }
}

/// The length of the instruction at `address` and where control goes after it.
pub(super) fn flow(text: &Text, address: u64) -> Option<(u64, Flow)> {
    let word = Word::at(text, address)?;
    let target = |first, count| address.wrapping_add_signed(word.signed(first, count) * 4);
    let flow = match word.0 {
        0xd503_201f => Flow::Padding,
        0xd400_0001 => Flow::Syscall,
        // `ret`, `retaa` and `retab`.
        0xd65f_03c0 | 0xd65f_0bff | 0xd65f_0fff => Flow::Return,
        // `br x16` and `br x17`: the registers that the ABI keeps for veneers and PLT entries.
        0xd61f_0200 | 0xd61f_0220 => {
            let resolver = text.from(address.wrapping_sub(16)).starts_with(&PLT_PUSH);
            Flow::Tail {
                pushed: if resolver { 16 } else { 0 },
            }
        }
        _ if word.is(0xfc00_0000, 0x1400_0000) => Flow::Jump(target(0, 26)),
        _ if word.is(0xfc00_0000, 0x9400_0000) => Flow::Call(Some(target(0, 26))),
        // `b.cond`, `cbz` and `cbnz`; then `tbz` and `tbnz`.
        _ if word.is(0xff00_0000, 0x5400_0000) || word.is(0x7e00_0000, 0x3400_0000) => {
            Flow::Branch(target(5, 19))
        }
        _ if word.is(0x7e00_0000, 0x3600_0000) => Flow::Branch(target(5, 14)),
        _ if word.is(0xfeff_0000, 0xd63f_0000) => Flow::Call(None),
        _ if word.is(0xfe00_0000, 0xd600_0000) => Flow::Indirect,
        // `brk`, `hlt` and `udf`.
        _ if word.is(0xff00_0000, 0xd400_0000) || word.is(0xffff_0000, 0) => Flow::Halt,
        _ => Flow::Next,
    };
    Some((4, flow))
}

/// Whether the instruction is one that functions start with.
pub(super) fn looks_like_prologue(text: &Text, address: u64) -> bool {
    Word::at(text, address).is_some_and(|word| {
        // `paciasp`, `pacibsp` and `bti c`; `stp` or `str` that lowers sp; `sub sp, sp, #n`.
        matches!(word.0, 0xd503_233f | 0xd503_237f | 0xd503_245f)
            || word.is(0xffe0_03e0, 0xa9a0_03e0)
            || word.is(0xfff0_0fe0, 0xf810_0fe0)
            || word.is(0xff80_03ff, 0xd100_03ff)
    })
}

/// Runs the instruction at `machine.at`. Calls and returns leave the machine as it is.
pub(super) fn execute(text: &Text, machine: &mut Machine) -> Option<(u64, Flow)> {
    let (length, flow) = flow(text, machine.at)?;
    let word = Word::at(text, machine.at)?;
    let destination = word.register(0);
    match flow {
        Flow::Syscall => machine.set(0, None),
        Flow::Next if word.is(0x0a00_0000, 0x0800_0000) => load_or_store(word, machine),
        // `add` and `sub` of a constant, which is also how `mov` to and from sp is written.
        Flow::Next if word.is(0xbf80_0000, 0x9100_0000) => {
            let amount = i64::from(word.bits(10, 12)) << (12 * word.bits(22, 1));
            let amount = if word.bit(30) { -amount } else { amount };
            machine.set(destination, machine.sum(word.register(5), amount));
        }
        // `mov` between registers.
        Flow::Next if word.is(0xffe0_ffe0, 0xaa00_03e0) && destination != SP_OR_ZERO => {
            let source = Some(word.register(16)).filter(|&source| source != SP_OR_ZERO);
            machine.set(destination, source.and_then(|source| machine.get(source)));
        }
        Flow::Next if writes_general_register(word) => machine.set(destination, None),
        _ => {}
    }
    Some((length, flow))
}

fn writes_general_register(word: Word) -> bool {
    if word.register(0) == SP_OR_ZERO {
        // `add` and `sub` of an extended register, `and`, and SVE's `addvl`, can write sp.
        return word.is(0xbfe0_0000, 0x8b20_0000)
            || word.is(0xff80_0000, 0x9200_0000)
            || word.is(0xffa0_f800, 0x0420_5000);
    }
    // Arithmetic with a constant or with registers, and `mrs`.
    word.is(0x1c00_0000, 0x1000_0000)
        || word.is(0x0e00_0000, 0x0a00_0000) && !word.is(0x3fe0_0000, 0x3a40_0000)
        || word.is(0xfff0_0000, 0xd530_0000)
}

fn load_or_store(word: Word, machine: &mut Machine) {
    let (base, vector) = (word.register(5), word.bit(26));
    let pair = word.is(0x3800_0000, 0x2800_0000);
    let size = word.bits(30, 2);
    // The offset, whether it is applied before the access, and whether the base keeps it.
    let (offset, before, write_back) = if pair {
        let scale = if vector { 2 + size } else { 2 + size / 2 };
        let mode = word.bits(23, 2);
        (word.signed(15, 7) << scale, mode != 1, mode & 1 != 0)
    } else if word.is(0x3b00_0000, 0x3900_0000) {
        (i64::from(word.bits(10, 12)) << size, true, false)
    } else if word.is(0x3b20_0000, 0x3800_0000) {
        let mode = word.bits(10, 2);
        (word.signed(12, 9), mode != 1, mode & 1 != 0)
    } else {
        // Register offsets, literals and atomics, none of which a prologue or epilogue uses.
        if !vector && word.bit(22) && word.register(0) != SP_OR_ZERO {
            machine.set(word.register(0), None);
        }
        return;
    };
    let first = machine.sum(base, if before { offset } else { 0 });
    let moved = machine.sum(base, offset);
    let whole = size == if pair { 2 } else { 3 };
    let loads = word.bit(22) || !pair && word.bit(23) && !whole;
    let registers = [word.register(0), word.register(10)];
    for (&register, distance) in registers[..1 + usize::from(pair)].iter().zip([0, 8]) {
        let slot = first
            .filter(|_| whole)
            .and_then(|first| first.plus(distance));
        match loads {
            _ if vector || register == SP_OR_ZERO => {}
            true => machine.set(register, machine.load(slot)),
            false => machine.store(slot, machine.get(register)),
        }
    }
    if write_back {
        machine.set(base, moved);
    }
}
