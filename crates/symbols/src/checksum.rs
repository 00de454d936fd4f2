//! Identifies a binary that has no build id by its contents.
//!
//! `cp` over a file keeps its inode and generation, so those cannot tell the new program from the old.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use object::{Object, ObjectSection, ObjectSegment};
use rustc_hash::FxHashMap;
use rustix::fs::Stat;

const BLOCK: u64 = 64 << 10;
/// A longer part is read in evenly spaced blocks, since the recording waits meanwhile.
const MAX_READ: u64 = 2 << 20;
/// Renaming a function changes these bytes and no others.
const MAX_READ_OF_STRINGS: u64 = 16 << 20;
const MAX_SEGMENTS: usize = 16;
/// `strip` rewrites the ELF header, which the first segment holds.
const ELF_HEADER: u64 = 64;
const NAME_SECTIONS: [&str; 6] = [
    ".symtab",
    ".strtab",
    ".debug_info",
    ".debug_str",
    ".gnu_debuglink",
    ".gnu_debugdata",
];

/// From the top: an 8-bit tag, a bit for a stripped file, 27 bits of the CRC-32 of the loaded
/// segments, and 28 bits of the CRC-32 of the sections that give names. Recordings hold this layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Checksum(pub(crate) u64);

impl Checksum {
    const TAG: u64 = 0xc5 << 56;
    const STRIPPED: u64 = 1 << 55;
    const NAMES: u64 = (1 << 28) - 1;
    const CODE: u64 = (Self::STRIPPED - 1) & !Self::NAMES;
    /// Of a file that was overwritten before it could be read.
    pub(crate) const UNKNOWN: Self = Self(Self::TAG);

    /// The kernel's own generations have 32 bits, and so lack the tag.
    pub(crate) fn in_generation(generation: u64) -> Option<Self> {
        (generation >> 56 == Self::TAG >> 56).then_some(Self(generation))
    }

    /// `bytes` are those of `file`.
    fn of(file: &File, bytes: &[u8]) -> Option<Self> {
        let elf = object::File::parse(bytes).ok()?;
        let segments = elf.segments().take(MAX_SEGMENTS).map(|segment| {
            let (start, size) = segment.file_range();
            let skipped = ELF_HEADER.saturating_sub(start).min(size);
            (start + skipped, size - skipped, MAX_READ)
        });
        let names = NAME_SECTIONS.iter().map(|&name| {
            let range = elf.section_by_name(name).and_then(|it| it.file_range());
            let (start, size) = range.unwrap_or_default();
            match name {
                ".strtab" => (start, size, MAX_READ_OF_STRINGS),
                _ => (start, size, MAX_READ),
            }
        });
        let stripped = match elf.symbol_table() {
            Some(_) => 0,
            None => Self::STRIPPED,
        };
        let (code, names) = (crc(file, segments), crc(file, names));
        Some(Self(
            Self::TAG | stripped | code << 28 & Self::CODE | names & Self::NAMES,
        ))
    }

    /// Whether one file is what `strip` made of the other.
    pub(crate) fn differs_only_by_strip(self, other: Self) -> bool {
        (self.0 ^ other.0) & (Self::STRIPPED | Self::CODE) == Self::STRIPPED
    }
}

/// Each part is an offset, a size and the most to read of it. Reading through a mapping would make
/// the kernel map the neighbouring pages too.
fn crc(file: &File, parts: impl Iterator<Item = (u64, u64, u64)>) -> u64 {
    let mut hasher = crc32fast::Hasher::new();
    let mut buffer = vec![0; BLOCK as usize];
    for (start, size, max_read) in parts {
        hasher.update(&size.to_le_bytes());
        let stride = size.div_ceil(max_read).max(1) * BLOCK;
        for offset in (0..size).step_by(stride as usize) {
            let block = &mut buffer[..(size - offset).min(BLOCK) as usize];
            match file.read_exact_at(block, start.saturating_add(offset)) {
                Ok(()) => hasher.update(block),
                Err(_) => break,
            }
        }
    }
    hasher.finalize().into()
}

/// The checksums of files that have not changed since they were read, as a program may start
/// thousands of times.
#[derive(Debug, Default)]
pub(crate) struct Checksums(Mutex<FxHashMap<[u64; 5], Option<Checksum>>>);

impl Checksums {
    /// `stat` and `bytes` are those of `file`. A malformed ELF file has no checksum.
    pub(crate) fn of(&self, file: &File, stat: &Stat, bytes: &[u8]) -> Option<Checksum> {
        const MAX_KNOWN: usize = 4096;
        let mut known = self.0.lock().ok()?;
        if known.len() >= MAX_KNOWN {
            known.clear();
        }
        let entry = known.entry(version(stat));
        *entry.or_insert_with(|| Checksum::of(file, bytes))
    }
}

/// The device, the inode, and what changes with every write.
#[allow(
    clippy::unnecessary_cast,
    reason = "the types differ between architectures"
)]
pub(crate) fn version(stat: &Stat) -> [u64; 5] {
    [
        stat.st_dev as u64,
        stat.st_ino as u64,
        stat.st_size as u64,
        stat.st_ctime as u64,
        stat.st_ctime_nsec as u64,
    ]
}
