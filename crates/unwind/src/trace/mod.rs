//! Works out frames from machine code, where no table describes them.
//!
//! A trace runs instructions on a symbolic [`Machine`](machine::Machine), down both sides of each
//! branch. Run [`forward`] to a return, it tells where the return address is. Run from the
//! function's start ([`prologue`]), it tells how far the stack has grown.

mod aarch64;
mod callees;
mod decode;
pub(crate) mod forward;
pub(crate) mod idioms;
mod machine;
mod paths;
pub(crate) mod prologue;
mod x86;

use crate::arch::Arch;

/// Where control goes after an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flow {
    Next,
    /// To the next, having done nothing.
    Padding,
    Syscall,
    Jump(u64),
    Branch(u64),
    /// With its target, if that is a constant.
    Call(Option<u64>),
    Return,
    /// To another function through a pointer, with `pushed` bytes that it will pop.
    Tail {
        pushed: u8,
    },
    /// Through a register: either a `switch` or a tail call.
    Indirect,
    Halt,
}

/// A stretch of machine code.
#[derive(Clone, Copy)]
pub(crate) struct Text<'a> {
    pub(crate) arch: Arch,
    pub(crate) start: u64,
    pub(crate) bytes: &'a [u8],
}

impl<'a> Text<'a> {
    fn split(&self, address: u64) -> (&'a [u8], &'a [u8]) {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok();
        let parts = offset.and_then(|offset| self.bytes.split_at_checked(offset));
        parts.unwrap_or_default()
    }

    /// The bytes from `address` on. Empty if it is outside.
    pub(crate) fn from(&self, address: u64) -> &'a [u8] {
        self.split(address).1
    }

    /// The bytes up to `address`. Empty if it is outside.
    pub(crate) fn before(&self, address: u64) -> &'a [u8] {
        self.split(address).0
    }
}
