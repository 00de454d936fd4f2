//! What the instructions of a [`Text`] are, on any architecture.

use super::{Flow, Text, aarch64, x86};
use crate::arch::Arch;

impl Text<'_> {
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

    /// If x86-64's `call *pointer(%rip)` ends at `address`: how far the pointer is from there.
    pub(crate) fn pointer_called_before(&self, address: u64) -> Option<i64> {
        match (self.arch, self.before(address)) {
            (Arch::X86_64, &[.., 0xff, 0x15, a, b, c, d]) => {
                Some(i32::from_le_bytes([a, b, c, d]).into())
            }
            _ => None,
        }
    }

    /// Whether what ends at `address` is a call that leaves the stack unaligned and always returns:
    /// one of 32-bit code's ways to learn its address or to enter the kernel.
    pub(crate) fn pseudo_call_before(&self, address: u64) -> bool {
        let ends = |length, flow| self.flow(address.wrapping_sub(length)) == Some((length, flow));
        self.arch == Arch::X86
            && (ends(7, Flow::Syscall)
                || ends(5, Flow::Next) && self.from(address.wrapping_sub(5)).starts_with(&[0xe8]))
    }

    /// x86 may push arguments straight after a call, but on aarch64 only a prologue lowers sp.
    pub(super) fn starts_function_after_call(&self, address: u64) -> bool {
        self.arch == Arch::Aarch64 && self.looks_like_prologue(address)
    }

    pub(super) fn looks_like_prologue(&self, address: u64) -> bool {
        match self.arch {
            Arch::X86_64 | Arch::X86 => x86::looks_like_prologue(self, address),
            Arch::Aarch64 => aarch64::looks_like_prologue(self, address),
        }
    }
}
