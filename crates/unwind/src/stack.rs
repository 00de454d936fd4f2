//! The stack memory that a walk may read.

use std::cell::Cell;

/// A copy of some of a process's memory.
#[derive(Clone, Copy, Debug)]
pub struct Window<'a> {
    /// The address of the first byte in the process.
    pub start: u64,
    /// The bytes.
    pub bytes: &'a [u8],
}

impl Window<'_> {
    /// Starts loading the first bytes into the CPU's cache all at once. A walk would wait for each
    /// line in turn, since every frame's place depends on the one before.
    pub(crate) fn prefetch(&self) {
        const CACHE_LINE: usize = 64;
        /// On the stacks of cc1plus, more lines cost more than they save.
        const LINES: usize = 32;
        let lines = self.bytes.iter().step_by(CACHE_LINE).take(LINES);
        std::hint::black_box(lines.fold(0, |all, byte| all | byte));
    }

    /// The little-endian number of `size` bytes, at most 8, at `address`.
    #[inline(always)]
    pub(crate) fn read(&self, address: u64, size: u8) -> Option<u64> {
        let offset = usize::try_from(address.wrapping_sub(self.start)).ok()?;
        let rest = self.bytes.get(offset..)?;
        match size {
            8 => Some(u64::from_le_bytes(*rest.first_chunk()?)),
            4 => Some(u32::from_le_bytes(*rest.first_chunk()?).into()),
            _ => {
                let bytes = rest.get(..size.into())?.iter();
                Some(bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte)))
            }
        }
    }
}

/// What is known of a thread's stack.
#[derive(Clone, Copy, Debug)]
pub struct Stack<'a> {
    pub(crate) dump: Window<'a>,
    /// Memory that serves where the dump has nothing.
    pub(crate) live: &'a [Window<'a>],
    /// Whether that memory is from another moment than the dump.
    pub(crate) is_late: bool,
    pub(crate) chain: &'a [u64],
}

impl<'a> Stack<'a> {
    /// A stack of which `dump` was copied at the same moment as the registers.
    pub fn new(dump: Window<'a>) -> Self {
        Self {
            dump,
            live: &[],
            is_late: false,
            chain: &[],
        }
    }

    /// Adds memory that was read at another moment. It serves only where the dump has nothing,
    /// and a walk that uses it is inferred.
    #[must_use]
    pub fn with_live(self, live: &'a [Window<'a>]) -> Self {
        let is_late = true;
        Self {
            live,
            is_late,
            ..self
        }
    }

    /// Adds memory that is known to have been the same at the moment of the dump. It takes the
    /// place of any [live](Self::with_live) memory, and a walk that uses it is not inferred.
    #[must_use]
    pub fn with_extension(self, extension: &'a [Window<'a>]) -> Self {
        Self {
            live: extension,
            is_late: false,
            ..self
        }
    }

    /// Adds the kernel's frame-pointer walk of the same sample: the pc, then return addresses.
    ///
    /// The kernel can follow Go from a thread's system stack back to the goroutine's, which no
    /// dump holds. The chain serves only in Go code.
    #[must_use]
    pub fn with_frame_pointer_chain(self, chain: &'a [u64]) -> Self {
        Self { chain, ..self }
    }

    /// The 64-bit word at `address`, from the dump or the memory that was added.
    pub fn word(&self, address: u64) -> Option<u64> {
        let mut windows = std::iter::once(&self.dump).chain(self.live);
        windows.find_map(|window| window.read(address, 8))
    }

    /// The first live window that holds `address`, if the dump ends at or before it.
    pub(crate) fn live_window_after_dump(&self, address: u64) -> Option<Window<'a>> {
        let within = address.checked_sub(self.dump.start)?;
        let mut windows = self.live.iter().copied();
        let window = windows.find(|window| window.read(address, 1).is_some());
        window.filter(|_| within >= self.dump.bytes.len() as u64)
    }
}

/// Reads a [`Stack`], and remembers whether the dump was enough.
pub(crate) struct Memory<'a> {
    pub(crate) stack: &'a Stack<'a>,
    used_live: Cell<bool>,
}

impl<'a> Memory<'a> {
    pub(crate) fn new(stack: &'a Stack<'a>) -> Self {
        let used_live = Cell::new(false);
        Self { stack, used_live }
    }

    pub(crate) fn read(&self, address: u64, size: u8) -> Option<u64> {
        self.stack.dump.read(address, size).or_else(|| {
            let mut windows = self.stack.live.iter();
            let value = windows.find_map(|window| window.read(address, size))?;
            self.used_live.set(self.stack.is_late);
            Some(value)
        })
    }

    /// Whether memory from another moment was read since the last call.
    pub(crate) fn take_used_live(&self) -> bool {
        self.used_live.take()
    }
}
