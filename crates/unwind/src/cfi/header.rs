//! `.eh_frame_hdr`: the linker's sorted index of `.eh_frame`.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrameHdr, LittleEndian};

use crate::arch::Arch;
use crate::elf::ElfAddress;

/// How every linker encodes the count (udata4) and the entries (datarel, sdata4).
const USUAL_ENCODINGS: [u8; 2] = [0x03, 0x3b];
/// The low bits of the encodings that take four bytes.
const FOUR_BYTES: u8 = 0x03;
const ENTRIES_START: usize = 12;
const ENTRY_SIZE: usize = 8;

pub(crate) struct Header {
    address: ElfAddress,
    pub(crate) eh_frame: ElfAddress,
    /// Where the entries are in the image. Empty unless they have the usual encoding.
    entries: Range<usize>,
}

impl Header {
    pub(crate) fn parse(
        image: &[u8],
        range: Range<usize>,
        address: ElfAddress,
        arch: Arch,
    ) -> Option<Self> {
        let bytes = image.get(range.clone())?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address.0);
        let parsed = EhFrameHdr::new(bytes, LittleEndian).parse(&bases, arch.word());
        let eh_frame = ElfAddress(parsed.ok()?.eh_frame_ptr().direct().ok()?);
        let entries = bytes.split_first_chunk::<ENTRIES_START>();
        let entries = entries.and_then(|(&[_, pointer, a, b, .., c0, c1, c2, c3], rest)| {
            let size = (u32::from_le_bytes([c0, c1, c2, c3]) as usize).checked_mul(ENTRY_SIZE)?;
            let usual = pointer & 7 == FOUR_BYTES && [a, b] == USUAL_ENCODINGS;
            let start = range.start + ENTRIES_START;
            (usual && size <= rest.len()).then(|| start..start + size)
        });
        Some(Self {
            address,
            eh_frame,
            entries: entries.unwrap_or_default(),
        })
    }

    pub(crate) fn is_searchable(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The offset in `.eh_frame` of the last entry that starts at or before `address`.
    pub(super) fn search(&self, image: &[u8], address: ElfAddress) -> Option<usize> {
        let (words, _) = image.get(self.entries.clone())?.as_chunks::<4>();
        let (entries, _) = words.as_chunks::<2>();
        let wanted = address.0.wrapping_sub(self.address.0).cast_signed();
        let word = |bytes| i64::from(i32::from_le_bytes(bytes));
        let after = entries.partition_point(|&[start, _]| word(start) <= wanted);
        let [_, entry] = entries[after.checked_sub(1)?];
        let entry = self.address.0.wrapping_add_signed(word(entry));
        usize::try_from(entry.checked_sub(self.eh_frame.0)?).ok()
    }
}
