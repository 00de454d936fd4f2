//! Which bytes of an ELF file are loaded at which addresses.

use std::ops::Range;

use object::read::elf::{Dyn, FileHeader, ProgramHeader, SectionHeader};
use object::{FileKind, LittleEndian as LE, elf};

use super::{ElfAddress, FileOffset};
use crate::arch::Arch;
use crate::trace::Text;

/// Linkers make a handful. The limit keeps look-ups short in a crafted file.
const MAX_SEGMENTS: usize = 256;

/// Why a file cannot serve as a [`Module`](crate::Module).
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ModuleError {
    /// It does not start with an ELF header.
    #[error("not an ELF file")]
    NotElf,
    /// It is for a machine that [`Arch`] does not list.
    #[error("the ELF file is for an unsupported architecture")]
    UnknownArchitecture,
    /// Neither program headers nor sections say where its code is loaded.
    #[error("the ELF file has no readable program or section headers")]
    NoLayout,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) address: u64,
    pub(crate) offset: u64,
    pub(crate) size: u64,
    pub(crate) executable: bool,
}

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) arch: Arch,
    /// Executable ones first.
    pub(crate) segments: Vec<Segment>,
    pub(crate) eh_frame_hdr: Option<ElfAddress>,
    pub(crate) entry: ElfAddress,
    /// The file is meant to be run. A library's entry point may be any function, or none.
    pub(crate) is_program: bool,
}

impl Layout {
    pub(crate) fn parse(image: &[u8]) -> Result<Self, ModuleError> {
        match FileKind::parse(image) {
            Ok(FileKind::Elf32) => Self::parse_class::<elf::FileHeader32<LE>>(image),
            Ok(FileKind::Elf64) => Self::parse_class::<elf::FileHeader64<LE>>(image),
            _ => Err(ModuleError::NotElf),
        }
    }

    fn parse_class<H: FileHeader<Endian = LE>>(image: &[u8]) -> Result<Self, ModuleError> {
        let header = H::parse(image).map_err(|_| ModuleError::NotElf)?;
        let arch = match (header.e_machine(LE), header.is_class_64()) {
            _ if header.is_big_endian() => return Err(ModuleError::UnknownArchitecture),
            (elf::EM_X86_64, true) => Arch::X86_64,
            (elf::EM_386, false) => Arch::X86,
            (elf::EM_AARCH64, true) => Arch::Aarch64,
            _ => return Err(ModuleError::UnknownArchitecture),
        };
        let mut layout = Self {
            arch,
            segments: Vec::new(),
            eh_frame_hdr: None,
            entry: ElfAddress(header.e_entry(LE).into()),
            is_program: header.e_type(LE) == elf::ET_EXEC,
        };
        let program_headers = header.program_headers(LE, image).unwrap_or_default();
        for segment in program_headers.iter().take(MAX_SEGMENTS) {
            let address = segment.p_vaddr(LE).into();
            match segment.p_type(LE) {
                elf::PT_LOAD => layout.segments.push(Segment {
                    address,
                    offset: segment.p_offset(LE).into(),
                    size: segment.p_filesz(LE).into(),
                    executable: segment.p_flags(LE).contains(elf::PF_X),
                }),
                elf::PT_GNU_EH_FRAME => layout.eh_frame_hdr = Some(ElfAddress(address)),
                elf::PT_INTERP => layout.is_program = true,
                elf::PT_DYNAMIC => {
                    let entries = segment.dynamic(LE, image).ok().flatten();
                    layout.is_program |= entries.unwrap_or_default().iter().any(|entry| {
                        entry.d_tag(LE) == elf::DT_FLAGS_1 && entry.val(LE) & elf::DF_1_PIE.0 != 0
                    });
                }
                _ => {}
            }
        }
        if layout.segments.is_empty() {
            // As in the files that older versions of `perf inject --jit` write.
            let sections = header.section_headers(LE, image).unwrap_or_default();
            let loaded = sections.iter().filter_map(|section| {
                let flags = section.sh_flags(LE);
                let (offset, size) = section.file_range(LE)?;
                flags.contains(elf::SHF_ALLOC).then(|| Segment {
                    address: section.sh_addr(LE).into(),
                    offset,
                    size,
                    executable: flags.contains(elf::SHF_EXECINSTR),
                })
            });
            layout.segments.extend(loaded.take(MAX_SEGMENTS));
        }
        if layout.segments.is_empty() {
            return Err(ModuleError::NoLayout);
        }
        for segment in &mut layout.segments {
            let in_file = (image.len() as u64).saturating_sub(segment.offset);
            segment.size = segment.size.min(in_file).min(u64::MAX - segment.address);
        }
        layout.segments.retain(|segment| segment.size > 0);
        layout.segments.sort_by_key(|segment| !segment.executable);
        Ok(layout)
    }

    pub(crate) fn address_of(&self, offset: FileOffset) -> Option<ElfAddress> {
        self.segments.iter().find_map(|segment| {
            let within = offset.0.checked_sub(segment.offset)?;
            (within < segment.size).then(|| ElfAddress(segment.address + within))
        })
    }

    pub(crate) fn segment_at(&self, address: ElfAddress) -> Option<&Segment> {
        let mut segments = self.segments.iter();
        segments.find(|segment| address.0.wrapping_sub(segment.address) < segment.size)
    }

    pub(crate) fn is_code(&self, address: ElfAddress) -> bool {
        self.segment_at(address)
            .is_some_and(|segment| segment.executable)
    }

    /// The executable segment of `image` that holds `address`.
    pub(crate) fn text<'a>(&self, image: &'a [u8], address: ElfAddress) -> Option<Text<'a>> {
        let segment = self.segment_at(address)?;
        segment.executable.then_some(Text {
            arch: self.arch,
            start: segment.address,
            bytes: image.get(segment.range())?,
        })
    }

    /// The loaded addresses that are multiples of `alignment`, each with the bytes from there on.
    /// Data comes before code.
    pub(crate) fn aligned<'a>(
        &self,
        image: &'a [u8],
        alignment: u8,
    ) -> impl Iterator<Item = (ElfAddress, &'a [u8])> {
        // Segments may overlap, so that many could cover a large file again and again.
        let segments = self.segments.iter().rev().take(8);
        segments.flat_map(move |segment| {
            let bytes = image.get(segment.range()).unwrap_or_default();
            let first = (segment.address.wrapping_neg() % u64::from(alignment)) as usize;
            let offsets = (first..bytes.len()).step_by(alignment.into());
            offsets.map(move |at| (ElfAddress(segment.address + at as u64), &bytes[at..]))
        })
    }

    /// The part of the file from `address` to the end of its segment.
    pub(crate) fn range_from(&self, address: ElfAddress) -> Option<Range<usize>> {
        let segment = self.segment_at(address)?;
        let range = segment.range();
        Some(range.start + (address.0 - segment.address) as usize..range.end)
    }
}

impl Segment {
    /// Its part of the file.
    pub(crate) fn range(&self) -> Range<usize> {
        self.offset as usize..(self.offset + self.size) as usize
    }
}
