//! The dynamic symbols of a binary, which survive stripping.

use std::ops::Range;

use gimli::{BaseAddresses, EhFrame, EhFrameHdr, UnwindSection};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, Sym64};
use object::read::elf::{
    FileHeader, GnuHashTable, HashTable, ProgramHeader, Sym, SymbolTable, VersionTable,
};
use prec_unwind::Arch;

type Header = FileHeader64<LE>;

/// An exported function or variable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    /// In the file's own addresses, to which a process adds its bias.
    pub address: u64,
    /// In bytes.
    pub size: u64,
}

/// A 64-bit ELF file, as far as recognising a runtime needs it.
pub struct Exports<'a> {
    image: &'a [u8],
    arch: Arch,
    segments: &'a [ProgramHeader64<LE>],
    symbols: SymbolTable<'a, Header>,
    gnu_hash: Option<GnuHashTable<'a, Header>>,
    hash: Option<HashTable<'a, Header>>,
}

impl<'a> Exports<'a> {
    /// It reads only the headers.
    pub fn parse(image: &'a [u8]) -> Option<Self> {
        let header = Header::parse(image).ok()?;
        let arch = match header.e_machine(LE) {
            elf::EM_X86_64 => Arch::X86_64,
            elf::EM_AARCH64 => Arch::Aarch64,
            _ => return None,
        };
        let sections = header.sections(LE, image).ok()?;
        Some(Self {
            image,
            arch,
            segments: header.program_headers(LE, image).ok()?,
            symbols: sections.symbols(LE, image, elf::SHT_DYNSYM).ok()?,
            gnu_hash: sections.gnu_hash(LE, image).ok()?.map(|it| it.0),
            hash: sections.hash(LE, image).ok()?.map(|it| it.0),
        })
    }

    /// The whole file.
    pub fn image(&self) -> &'a [u8] {
        self.image
    }

    /// What the file is for.
    pub fn arch(&self) -> Arch {
        self.arch
    }

    /// Looks up a symbol that the file defines, in constant time.
    pub fn symbol(&self, name: &str) -> Option<Symbol> {
        let (name, symbols, versions) = (name.as_bytes(), &self.symbols, &VersionTable::default());
        let (_, symbol) = match (&self.gnu_hash, &self.hash) {
            (Some(table), _) => table.find(LE, name, elf::gnu_hash(name), None, symbols, versions),
            (_, Some(table)) => table.find(LE, name, elf::hash(name), None, symbols, versions),
            _ => None,
        }?;
        defined(symbol)
    }

    /// All symbols that the file defines.
    pub fn symbols(&self) -> impl Iterator<Item = (&'a [u8], Symbol)> {
        let named = |it| Some((self.symbols.symbol_name(LE, it).ok()?, defined(it)?));
        self.symbols.iter().filter_map(named)
    }

    /// The file's bytes from `address` to the end of their segment. Zeroed data has none.
    pub fn bytes_at(&self, address: u64) -> Option<&'a [u8]> {
        self.loaded().find_map(|segment| {
            let within = usize::try_from(address.checked_sub(segment.p_vaddr(LE))?).ok()?;
            let bytes = segment.data(LE, self.image).ok()?.get(within..);
            bytes.filter(|it| !it.is_empty())
        })
    }

    /// What a process adds to the file's addresses, if it has code from `offset` mapped at `start`.
    pub fn bias(&self, start: u64, offset: u64) -> Option<u64> {
        let segment = self.loaded().find(|it| {
            let end = it.p_offset(LE).saturating_add(it.p_filesz(LE));
            it.p_flags(LE).contains(elf::PF_X) && offset < end
        })?;
        let address = (segment.p_vaddr(LE).wrapping_sub(segment.p_offset(LE))).wrapping_add(offset);
        Some(start.wrapping_sub(address))
    }

    /// The function around `address`, by the unwind tables.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let mut segments = self.segments.iter();
        let start = segments
            .find(|it| it.p_type(LE) == elf::PT_GNU_EH_FRAME)?
            .p_vaddr(LE);
        let bases = BaseAddresses::default().set_eh_frame_hdr(start);
        let header = EhFrameHdr::new(self.bytes_at(start)?, gimli::LittleEndian);
        let header = header.parse(&bases, 8).ok()?;
        let start = header.eh_frame_ptr().direct().ok()?;
        let frames = EhFrame::new(self.bytes_at(start)?, gimli::LittleEndian);
        let bases = bases.set_eh_frame(start);
        let entry = (header.table()?)
            .fde_for_address(&frames, &bases, address, EhFrame::cie_from_offset)
            .ok()?;
        Some(entry.initial_address()..entry.end_address())
    }

    fn loaded(&self) -> impl Iterator<Item = &'a ProgramHeader64<LE>> {
        (self.segments.iter()).filter(|it| it.p_type(LE) == elf::PT_LOAD)
    }
}

fn defined(symbol: &Sym64<LE>) -> Option<Symbol> {
    (!symbol.is_undefined(LE)).then(|| Symbol {
        address: symbol.st_value(LE),
        size: symbol.st_size(LE),
    })
}
