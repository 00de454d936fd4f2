//! What a walk keeps of each frame, for a language runtime that will name them.

use crate::registers::Registers;

/// How much a walk keeps of each frame besides its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum FrameDetail {
    /// Nothing, which is the fastest.
    #[default]
    Nothing,
    /// A [`FrameState`].
    Pointers,
    /// That, and all registers that can be known. Such a walk is several times slower.
    Registers,
}

/// Where a frame lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameState {
    /// As in the call chain: for a caller, the return address minus one.
    pub address: u64,
    /// It was interrupted at that address, rather than making a call there.
    pub is_exact: bool,
    /// Its stack pointer, which is where the frame of its callee ends.
    pub sp: Option<u64>,
    /// Its frame pointer register, whatever it uses that for.
    pub fp: Option<u64>,
}

#[derive(Default)]
pub(super) struct States {
    pub(super) detail: FrameDetail,
    pub(super) frames: Vec<FrameState>,
    pub(super) registers: Vec<Registers>,
}

impl States {
    pub(super) fn clear(&mut self) {
        self.frames.clear();
        self.registers.clear();
    }

    pub(super) fn push(&mut self, address: u64, is_exact: bool, registers: &Registers) {
        if self.detail >= FrameDetail::Pointers {
            self.frames.push(FrameState {
                address,
                is_exact,
                sp: registers.sp(),
                fp: registers.fp(),
            });
        }
        if self.detail == FrameDetail::Registers {
            self.registers.push(registers.clone());
        }
    }
}
