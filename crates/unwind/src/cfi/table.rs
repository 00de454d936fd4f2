//! Finds the entry for an address in an `.eh_frame` or `.debug_frame` section.

use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, DebugFrame, EhFrame, LittleEndian, UnwindSection, Vendor};

use super::header::Header;
use super::{Slice, program};
use crate::arch::Arch;
use crate::elf::ElfAddress;
use crate::row::Row;

/// What a table says about an address.
pub(crate) struct Description {
    /// The function, or the part of one, that holds the address.
    pub(crate) function: Range<ElfAddress>,
    /// `None` if the entry is malformed.
    pub(crate) row: Option<Row>,
}

/// Which registers a row has rules for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Detail {
    /// Only pc, sp and fp, which is quicker. A row that needs more is given as malformed.
    Brief,
    Full,
}

pub(crate) enum Contents {
    InImage(Range<usize>),
    Decompressed(Box<[u8]>),
}

enum Index {
    Header(Header),
    /// Each function's start and the offset of its entry, sorted.
    Built(Vec<(ElfAddress, usize)>),
}

/// An `.eh_frame` or `.debug_frame` section, ready to be searched.
pub(crate) struct Table {
    arch: Arch,
    contents: Contents,
    /// Where an `.eh_frame` is loaded. `None` marks a `.debug_frame`.
    address: Option<ElfAddress>,
    index: Index,
}

/// Runs `$body` with `$section` bound to gimli's view of the table, whose type depends on its kind.
macro_rules! with_section {
    ($table:expr, $image:expr, |$section:ident| $body:expr) => {{
        let bytes = match &$table.contents {
            Contents::InImage(range) => $image.get(range.clone()).unwrap_or_default(),
            Contents::Decompressed(bytes) => bytes,
        };
        if $table.address.is_some() {
            with_section!(EhFrame, $table, bytes, $section, $body)
        } else {
            with_section!(DebugFrame, $table, bytes, $section, $body)
        }
    }};
    ($kind:ident, $table:expr, $bytes:ident, $section:ident, $body:expr) => {{
        let mut $section = $kind::new($bytes, LittleEndian);
        $section.set_address_size($table.arch.word());
        if $table.arch == Arch::Aarch64 {
            $section.set_vendor(Vendor::AArch64);
        }
        $body
    }};
}

impl Table {
    pub(crate) fn with_header(arch: Arch, range: Range<usize>, header: Header) -> Self {
        Self {
            arch,
            contents: Contents::InImage(range),
            address: Some(header.eh_frame),
            index: Index::Header(header),
        }
    }

    /// Reads through a section that has no usable index.
    pub(crate) fn indexed(
        arch: Arch,
        image: &[u8],
        contents: Contents,
        address: Option<ElfAddress>,
    ) -> Self {
        let mut table = Self {
            arch,
            contents,
            address,
            index: Index::Built(Vec::new()),
        };
        let entries = with_section!(table, image, |section| table.list(&section));
        table.index = Index::Built(entries);
        table
    }

    fn bases(&self) -> BaseAddresses {
        BaseAddresses::default().set_eh_frame(self.address.map_or(0, |address| address.0))
    }

    fn list<'a, S: UnwindSection<Slice<'a>>>(&self, section: &S) -> Vec<(ElfAddress, usize)> {
        let bases = self.bases();
        let mut list = Vec::new();
        let mut entries = section.entries(&bases);
        while let Ok(Some(entry)) = entries.next() {
            // The entries of functions that the linker discarded stay behind, at address 0.
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(S::cie_from_offset)
                && fde.initial_address() != 0
                && fde.len() != 0
            {
                list.push((ElfAddress(fde.initial_address()), fde.offset()));
            }
        }
        list.sort_unstable();
        list
    }

    pub(crate) fn describe(
        &self,
        image: &[u8],
        address: ElfAddress,
        detail: Detail,
    ) -> Option<Description> {
        let offset = match &self.index {
            Index::Header(header) => header.search(image, address)?,
            Index::Built(list) => {
                let after = list.partition_point(|&(start, _)| start <= address);
                list[after.checked_sub(1)?].1
            }
        };
        with_section!(self, image, |section| self
            .read(&section, offset, address, detail))
    }

    fn read<'a, S: UnwindSection<Slice<'a>>>(
        &self,
        section: &S,
        offset: usize,
        address: ElfAddress,
        detail: Detail,
    ) -> Option<Description> {
        let bases = self.bases();
        let fde = section.fde_from_offset(&bases, offset.into(), S::cie_from_offset);
        let fde = fde.ok().filter(|fde| fde.contains(address.0))?;
        let run = match detail {
            Detail::Brief => program::run::<{ program::BRIEF }, S>,
            Detail::Full => program::run::<{ program::ALL }, S>,
        };
        Some(Description {
            function: ElfAddress(fde.initial_address())..ElfAddress(fde.end_address()),
            row: run(self.arch, section, &bases, &fde, address),
        })
    }
}
