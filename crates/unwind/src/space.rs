//! What lies where in a process.

use std::sync::Arc;

use crate::elf::FileOffset;
use crate::module::Module;
use crate::registers::Registers;
use crate::stack::Stack;
use crate::walk::Stop;

/// The executable mappings of one process at the time of a sample.
pub trait AddressSpace {
    /// A number that no other address space, and no other state of this one, ever has.
    ///
    /// An [`Unwinder`](crate::Unwinder) remembers the regions that it was given under this number.
    /// It does not remember their absence, so the number may stay when a region is only added.
    fn generation(&self) -> u64;

    /// The executable region that holds `address`.
    fn region(&mut self, address: u64) -> Option<Region>;

    /// Copies JIT code from `address` into `buffer`, and returns how many bytes there were.
    ///
    /// Asked for a few bytes for each sample taken in JIT code. If that keeps no frame pointer, also for more, and for
    /// the variable through which it was called. Without the code, a sample in a function that has no frame at that
    /// moment may lack that function's caller.
    fn read_jit_code(&mut self, address: u64, buffer: &mut [u8]) -> usize {
        let _ = (address, buffer);
        0
    }

    /// Finds the caller of a frame in JIT code, if the process has a runtime that can tell.
    fn step_jit_frame(&mut self, frame: &JitFrame<'_>) -> JitStep {
        let _ = frame;
        JitStep::Unknown
    }

    /// Whether the process runs HotSpot, whose compiled code may leave the frame pointer as its
    /// caller had it. Asked only when a step by the frame pointer is in doubt.
    fn holds_hotspot(&mut self) -> bool {
        false
    }
}

/// A frame in JIT code, whose caller is wanted.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct JitFrame<'a> {
    /// For a caller, often only the pc, the stack pointer and the frame pointer are known.
    pub registers: &'a Registers,
    /// It was interrupted at its pc, rather than making a call just before it.
    pub is_exact: bool,
    /// The stack memory.
    pub stack: &'a Stack<'a>,
}

/// What a runtime knows of the caller of a [`JitFrame`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum JitStep {
    /// Nothing, so the frame is walked by its frame pointer.
    Unknown,
    /// The caller's registers. The others become unknown.
    Caller {
        /// The return address.
        pc: u64,
        /// The stack pointer after the return.
        sp: u64,
        /// The frame pointer register after it.
        fp: Option<u64>,
        /// They come from a heuristic.
        is_inferred: bool,
    },
    /// The stack lacks this address.
    OutOfStack(u64),
    /// The walk ends here.
    Stop(Stop),
}

/// A range of executable addresses in a process.
#[derive(Clone, Debug)]
pub struct Region {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// What is mapped there.
    pub code: Code,
}

/// What a [`Region`] holds.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Code {
    /// Part of an ELF file.
    Elf {
        /// The file.
        module: Arc<Module>,
        /// Where in the file the region starts.
        offset: FileOffset,
    },
    /// Code made at run time, which is walked by its frame pointers.
    Jit,
    /// A file that could not be found or read.
    Missing,
}
