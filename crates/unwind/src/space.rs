//! What lies where in a process.

use std::sync::Arc;

use crate::elf::FileOffset;
use crate::module::Module;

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
    /// Asked for a few bytes for each sample taken in JIT code, and for more if that keeps no frame pointer. Without the code, a sample in a
    /// function that has no frame at that moment may lack that function's caller.
    fn read_jit_code(&mut self, address: u64, buffer: &mut [u8]) -> usize {
        let _ = (address, buffer);
        0
    }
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
