//! Works out frames from machine code, where no table describes them.
//!
//! A trace runs instructions on a symbolic [`Machine`](machine::Machine), down both sides of each
//! branch. Run [`forward`] to a return, it tells where the return address is. Run from the
//! function's start ([`prologue`]), it tells how far the stack has grown.

mod aarch64;
mod callees;
pub(crate) mod forward;
pub(crate) mod idioms;
mod machine;
mod paths;
pub(crate) mod prologue;
mod x86;

use crate::arch::Arch;
pub(crate) use machine::Value;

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

    /// The length of the instruction at `address`, and where control goes after it.
    pub(crate) fn flow(&self, address: u64) -> Option<(u64, Flow)> {
        match self.arch {
            Arch::X86_64 | Arch::X86 => x86::flow(self, address),
            Arch::Aarch64 => aarch64::flow(self, address),
        }
    }

    /// The instructions from `address` on as they lie, each with its address and its end.
    pub(crate) fn sweep(&self, mut address: u64) -> impl Iterator<Item = (u64, u64, Flow)> {
        std::iter::from_fn(move || {
            let (length, flow) = self.flow(address)?;
            let start = address;
            address = start.wrapping_add(length);
            Some((start, address, flow))
        })
    }

    /// The [`Flow::Call`] that ends at `address`, if there is one. On x86 other bytes can look
    /// like a direct call, so its target has to pass `is_code`.
    pub(crate) fn call_before(
        &self,
        address: u64,
        is_code: impl FnOnce(u64) -> bool,
    ) -> Option<Flow> {
        match self.arch {
            Arch::X86_64 | Arch::X86 => x86::call_before(self, address, is_code),
            Arch::Aarch64 => Some(self.flow(address.wrapping_sub(4))?.1)
                .filter(|flow| matches!(flow, Flow::Call(_))),
        }
    }

    /// Whether what ends at `address` is a call that leaves the stack unaligned and always returns:
    /// one of 32-bit code's ways to learn its address or to enter the kernel.
    pub(crate) fn light_call_before(&self, address: u64) -> bool {
        let ends = |length, flow| self.flow(address.wrapping_sub(length)) == Some((length, flow));
        self.arch == Arch::X86
            && (ends(7, Flow::Syscall)
                || ends(5, Flow::Next) && self.from(address.wrapping_sub(5)).starts_with(&[0xe8]))
    }

    /// x86 may push arguments straight after a call, but on aarch64 only a prologue lowers sp.
    fn starts_function_after_call(&self, address: u64) -> bool {
        self.arch == Arch::Aarch64 && self.opens_function(address)
    }

    fn opens_function(&self, address: u64) -> bool {
        match self.arch {
            Arch::X86_64 | Arch::X86 => x86::opens_function(self, address),
            Arch::Aarch64 => aarch64::opens_function(self, address),
        }
    }
}
