//! Frames of Go code.
//!
//! A goroutine has a stack of its own. The runtime, and C code, run on the thread's system stack.
//! `mcall` and `morestack` leave the goroutine for good, so they are roots. Other switches return,
//! and the walk follows the frame pointer back through them.

mod binary;
mod module_data;
mod sites;
mod source;
mod table;
mod values;

use crate::elf::ElfAddress;
pub(crate) use binary::Binary;
pub(crate) use sites::{Site, Sites};
pub use source::{GoFrame, GoFrames, GoSymbols};
pub(crate) use table::Table;

/// A function that has moved to the system stack and will move back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Switch {
    pub(crate) function: ElfAddress,
    /// The frame pointer is its own. Before Go 1.21 it may still be its caller's.
    pub(crate) has_frame: bool,
}
