//! Turns registers and stack bytes into call chains.
//!
//! The crate only computes. The caller supplies the [`Registers`] and [`Stack`] of a sample and
//! an [`AddressSpace`] that says which [`Module`] lies where; an [`Unwinder`] gives back the
//! frames and the reason why they end.
//!
//! ```
//! use prec_unwind::{AddressSpace, Arch, Code, Region, Registers, Stack, Stop, Unwinder, Window};
//!
//! /// A process whose only binary has been deleted.
//! struct Process;
//!
//! impl AddressSpace for Process {
//!     fn generation(&self) -> u64 {
//!         1
//!     }
//!
//!     fn region(&mut self, address: u64) -> Option<Region> {
//!         let (start, end) = (0x1000, 0x2000);
//!         (start..end).contains(&address).then_some(Region { start, end, code: Code::Missing })
//!     }
//! }
//!
//! let mut registers = Registers::new(Arch::X86_64);
//! registers.set_pc(0x1234);
//! registers.set_sp(0x7000);
//! let stack = Stack::new(Window { start: 0x7000, bytes: &[0; 64] });
//! let mut frames = Vec::new();
//! let walk = Unwinder::new().walk(&registers, &stack, &mut Process, 127, &mut frames);
//! assert_eq!((frames, walk.stop), (vec![0x1234], Stop::NoBinary));
//! ```

#![forbid(unsafe_code)]

mod arch;
mod cfi;
mod elf;
mod expression;
mod fault;
mod go;
mod module;
mod plan;
mod registers;
mod row;
mod space;
mod stack;
mod trace;
mod value;
mod walk;

pub use arch::Arch;
pub use elf::{FileOffset, ModuleError};
pub use go::{GoFrame, GoFrames, GoSymbols};
pub use module::{Bytes, Module};
pub use registers::Registers;
pub use space::{AddressSpace, Code, JitFrame, JitStep, Region};
pub use stack::{Stack, Window};
pub use walk::{FrameDetail, FrameState, Stop, Unwinder, Walk};
