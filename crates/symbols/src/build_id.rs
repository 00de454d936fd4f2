//! GNU build ids.

use std::fmt;

use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader};
use object::{Endianness, FileKind, elf};

const MAX_LEN: usize = 20;

/// What tells one build of a binary from another.
///
/// perf keeps 20 bytes of an id, and old versions pad shorter ones with zeros. So longer ids are
/// cut to 20 bytes, and ids that differ only in trailing zeros are equal.
#[derive(Clone, Copy)]
pub struct BuildId {
    padded: [u8; MAX_LEN],
    len: u8,
}

impl BuildId {
    /// An id that is empty or all zeros identifies nothing, and gives `None`.
    pub fn new(bytes: &[u8]) -> Option<Self> {
        let len = bytes.len().min(MAX_LEN);
        let mut padded = [0; MAX_LEN];
        padded[..len].copy_from_slice(&bytes[..len]);
        let len = len as u8;
        (padded != [0; MAX_LEN]).then_some(Self { padded, len })
    }

    /// Reads the id of an ELF file, through its program headers or else its sections.
    pub fn of_elf(bytes: &[u8]) -> Option<Self> {
        match FileKind::parse(bytes).ok()? {
            FileKind::Elf32 => Self::of_class::<elf::FileHeader32<Endianness>>(bytes),
            FileKind::Elf64 => Self::of_class::<elf::FileHeader64<Endianness>>(bytes),
            _ => None,
        }
    }

    fn of_class<Elf: FileHeader<Endian = Endianness>>(bytes: &[u8]) -> Option<Self> {
        // Real files have a handful of each; a hostile one could make the search quadratic.
        const MAX_TABLES: usize = 32;
        const MAX_HEADERS: usize = 1 << 16;
        let header = Elf::parse(bytes).ok()?;
        let endian = header.endian().ok()?;
        let segments = header.program_headers(endian, bytes).unwrap_or_default();
        let sections = header.section_headers(endian, bytes).unwrap_or_default();
        let by_segment = segments.iter().map(|s| s.notes(endian, bytes));
        let by_section = sections.iter().map(|s| s.notes(endian, bytes));
        by_segment
            .take(MAX_HEADERS)
            .chain(by_section.take(MAX_HEADERS))
            .filter_map(|notes| notes.ok()?)
            .take(MAX_TABLES)
            .find_map(|notes| Self::find_in_notes(notes, endian))
    }

    /// Reads the id in bare notes of this machine's byte order, as sysfs gives them.
    pub(crate) fn of_notes(bytes: &[u8]) -> Option<Self> {
        let endian = Endianness::default();
        let notes = NoteIterator::<elf::FileHeader32<Endianness>>::new(endian, 4, bytes);
        Self::find_in_notes(notes.ok()?, endian)
    }

    fn find_in_notes<Elf: FileHeader>(
        notes: NoteIterator<'_, Elf>,
        endian: Elf::Endian,
    ) -> Option<Self> {
        const MAX_NOTES: usize = 1024;
        notes
            .take(MAX_NOTES)
            .map_while(Result::ok)
            .find(|n| n.name() == elf::ELF_NOTE_GNU && n.n_type(endian) == elf::NT_GNU_BUILD_ID)
            .and_then(|note| Self::new(note.desc()))
    }

    /// The id's bytes, at the length that it was given with.
    pub fn as_bytes(&self) -> &[u8] {
        &self.padded[..usize::from(self.len)]
    }

    /// The hex names that this id may be filed under: its own, then those of equal ids.
    pub(crate) fn hex_names(self) -> impl Iterator<Item = String> {
        let others = [8, 16, 20].into_iter().filter(move |&len| {
            len != self.len && self.padded[usize::from(len)..].iter().all(|&b| b == 0)
        });
        std::iter::once(self.len).chain(others).map(move |len| {
            let mut id = self;
            id.len = len;
            id.to_string()
        })
    }
}

impl PartialEq for BuildId {
    fn eq(&self, other: &Self) -> bool {
        self.padded == other.padded
    }
}

impl Eq for BuildId {}

impl std::hash::Hash for BuildId {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.padded.hash(state);
    }
}

impl fmt::Display for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes()
            .iter()
            .try_for_each(|b| write!(f, "{b:02x}"))
    }
}

impl fmt::Debug for BuildId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn zero_padding_makes_no_difference() {
        let short = BuildId::new(&[0xab; 8]).unwrap();
        let padded = BuildId::new(&[&[0xab; 8][..], &[0; 12]].concat()).unwrap();
        assert_eq!(short, padded);
        assert_ne!(short, BuildId::new(&[0xab; 9]).unwrap());
        assert!(padded.hex_names().any(|name| name == "abababababababab"));
        assert_eq!(BuildId::new(&[0; 20]), None);
        assert_eq!(BuildId::new(&[7; 32]), BuildId::new(&[7; 20]));
    }
}
