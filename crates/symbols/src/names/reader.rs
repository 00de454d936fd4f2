//! A DWARF reader that fails before the stack runs out.
//!
//! addr2line recurses once for each level of inlining, and a file can claim a level with every
//! byte. It has no limit of its own, but each level begins by reading a number.

use std::borrow::Cow;

use gimli::{EndianSlice, Reader, ReaderOffsetId, Result, RunTimeEndian};

/// Room for several hundred levels, within the 2 MiB that a Rust thread gets by default.
const STACK_BUDGET: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct StackLimited<'a> {
    slice: EndianSlice<'a, RunTimeEndian>,
    /// An address on the stack when the reader was made. It must stay on that thread.
    stack_start: usize,
}

#[inline]
fn stack_address() -> usize {
    let local = 0u8;
    (&raw const local).addr()
}

impl<'a> StackLimited<'a> {
    pub(super) fn new(bytes: &'a [u8], endian: RunTimeEndian) -> Self {
        Self {
            slice: EndianSlice::new(bytes, endian),
            stack_start: stack_address(),
        }
    }

    pub(super) fn bytes(self) -> &'a [u8] {
        self.slice.slice()
    }
}

/// Passes methods on to the slice.
macro_rules! forward {
    ($(fn $name:ident(&$($mutable:ident)?; $($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        #[inline]
        fn $name(&$($mutable)? self, $($argument: $type),*) -> $result {
            Reader::$name(&$($mutable)? self.slice, $($argument),*)
        }
    )*};
}

impl Reader for StackLimited<'_> {
    type Endian = RunTimeEndian;
    type Offset = usize;

    #[inline]
    fn read_uleb128(&mut self) -> Result<u64> {
        if stack_address().abs_diff(self.stack_start) > STACK_BUDGET {
            return Err(gimli::Error::TooManyIterations);
        }
        self.slice.read_uleb128()
    }

    #[inline]
    fn offset_from(&self, base: &Self) -> usize {
        Reader::offset_from(&self.slice, &base.slice)
    }

    #[inline]
    fn split(&mut self, len: usize) -> Result<Self> {
        Ok(Self {
            slice: self.slice.split(len)?,
            ..*self
        })
    }

    forward! {
        fn endian(&;) -> RunTimeEndian;
        fn len(&;) -> usize;
        fn offset_id(&;) -> ReaderOffsetId;
        fn lookup_offset_id(&; id: ReaderOffsetId) -> Option<usize>;
        fn find(&; byte: u8) -> Result<usize>;
        fn to_slice(&;) -> Result<Cow<'_, [u8]>>;
        fn to_string(&;) -> Result<Cow<'_, str>>;
        fn to_string_lossy(&;) -> Result<Cow<'_, str>>;
        fn empty(&mut;) -> ();
        fn truncate(&mut; len: usize) -> Result<()>;
        fn skip(&mut; len: usize) -> Result<()>;
        fn read_u8(&mut;) -> Result<u8>;
        fn read_slice(&mut; buffer: &mut [u8]) -> Result<()>;
    }
}
