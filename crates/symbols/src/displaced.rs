//! Finds the files whose code a process may have replaced with a copy, as it does to get huge pages.
//!
//! The rest of such a file stays mapped, and shows where its code was. A library that was unloaded
//! leaves nothing, so it is never a candidate for what takes its addresses.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::ffi::OsStringExt;

use object::read::elf::{FileHeader, ProgramHeader};
use object::{Endianness, elf};
use prec_util::maps::MapsEntry;
use rustc_hash::FxHashSet;

use crate::{Binary, Inode};

/// On each side of a copy. The nearest may itself be a copy, of the file's data.
const NEIGHBOURS: usize = 2;
const MAX_FILES: usize = 64;
/// Linkers write fewer than ten.
const MAX_SEGMENTS: usize = 32;

/// A file that a running process has loaded next to executable memory of another origin.
#[derive(Debug)]
#[non_exhaustive]
pub struct Displaced {
    /// Its name in the process's mappings.
    pub path: Vec<u8>,
    /// Its inode, without a generation.
    pub inode: Inode,
    /// Some addresses at which it is or was mapped.
    pub mapping: Range<u64>,
    /// The offset of `mapping` in the file; `None` if it starts at the first segment of code.
    offset: Option<u64>,
    copies: Vec<Range<u64>>,
}

/// A PT_LOAD header.
struct Segment {
    address: u64,
    offset: u64,
    size: u64,
    is_code: bool,
}

impl Displaced {
    /// The candidates for the executable mappings that `may_be_copy` accepts, in the process of
    /// thread `tid`. `None` if its mappings cannot be read.
    pub fn of_thread(tid: u32, may_be_copy: impl Fn(&Range<u64>) -> bool) -> Option<Vec<Self>> {
        let text = fs::read(format!("/proc/{tid}/maps")).ok()?;
        let entries: Vec<_> = prec_util::maps::parse(&text).collect();
        let is_copy = |it: &&MapsEntry<'_>| it.is_executable && may_be_copy(&it.range);
        let copies: Vec<_> = entries.iter().filter(is_copy).collect();
        let files = Self::program(tid, &copies).into_iter();
        let files = files.chain(Self::neighbours(&entries, &copies));
        (!entries.is_empty()).then(|| files.collect())
    }

    fn neighbours(entries: &[MapsEntry<'_>], copies: &[&MapsEntry<'_>]) -> Vec<Self> {
        let is_private_file = |it: &&MapsEntry<'_>| it.inode != 0 && !it.is_shared;
        let files = entries.iter().filter(is_private_file);
        // This leaves out archives, fonts and the like, which are only read.
        let loaded = files
            .clone()
            .filter(|it| it.is_writable || it.is_executable);
        let loaded: FxHashSet<_> = loaded.map(inode_of).collect();
        let files: Vec<_> = files.filter(|it| loaded.contains(&inode_of(it))).collect();

        let mut found = BTreeMap::<usize, Vec<_>>::new();
        for copy in copies {
            let before = files.partition_point(|it| it.range.start < copy.range.start);
            let after = files.partition_point(|it| it.range.start < copy.range.end);
            let near = (before.saturating_sub(NEIGHBOURS)..before)
                .chain((after..files.len()).take(NEIGHBOURS));
            for index in near.filter(|&it| inode_of(files[it]) != inode_of(copy)) {
                found.entry(index).or_default().push(copy.range.clone());
            }
        }
        let new = |(index, copies): (usize, _)| Self {
            path: files[index].name.to_vec(),
            inode: inode_of(files[index]),
            mapping: files[index].range.clone(),
            offset: Some(files[index].offset),
            copies,
        };
        found.into_iter().take(MAX_FILES).map(new).collect()
    }

    /// The kernel remembers where a program's code is, even if none of its file stays mapped.
    fn program(tid: u32, copies: &[&MapsEntry<'_>]) -> Option<Self> {
        /// `startcode`, counted from the field after the name.
        const START_CODE: usize = 23;
        copies.first()?;
        let stat = fs::read(format!("/proc/{tid}/task/{tid}/stat")).ok()?;
        let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
        let mut fields = fields.split_whitespace().skip(START_CODE);
        let code: Range<u64> = fields.next()?.parse().ok()?..fields.next()?.parse().ok()?;

        let link = format!("/proc/{tid}/exe");
        let status = rustix::fs::stat(&link).ok()?;
        let inode = Inode {
            major: rustix::fs::major(status.st_dev),
            minor: rustix::fs::minor(status.st_dev),
            number: status.st_ino,
            generation: 0,
        };
        let overlaps = |it: &Range<u64>| it.start < code.end && code.start < it.end;
        let copies = copies.iter().filter(|it| it.inode != inode.number);
        let copies: Vec<_> = copies.map(|it| it.range.clone()).filter(overlaps).collect();
        copies.first()?;
        Some(Self {
            path: fs::read_link(link).ok()?.into_os_string().into_vec(),
            inode,
            mapping: code,
            offset: None,
            copies,
        })
    }

    /// The addresses that were the code of `binary` and are now other memory, each with its offset
    /// in the file. Only the bytes can tell whether that memory is a copy.
    pub fn code(&self, binary: &Binary) -> Vec<(Range<u64>, u64)> {
        let segments = segments::<elf::FileHeader64<Endianness>>(binary.bytes())
            .or_else(|| segments::<elf::FileHeader32<Endianness>>(binary.bytes()))
            .unwrap_or_default();
        let code = || segments.iter().filter(|it| it.is_code);
        let mut places = Vec::new();
        for bias in self.biases(&segments) {
            for (segment, copy) in code().flat_map(|it| self.copies.iter().map(move |c| (it, c))) {
                let first = segment.address.wrapping_add(bias);
                let end = first.saturating_add(segment.size).min(copy.end);
                let start = first.max(copy.start);
                if start < end {
                    places.push((start..end, segment.offset.saturating_add(start - first)));
                }
            }
        }
        places
    }

    /// What the process may have added to the file's addresses. Segments can share a page of the
    /// file, so a mapping may be of any of several.
    fn biases(&self, segments: &[Segment]) -> Vec<u64> {
        let Range { start, end } = self.mapping;
        let Some(offset) = self.offset else {
            let code = segments.iter().filter(|it| it.is_code);
            let first = code.map(|it| it.address).min();
            return Vec::from_iter(first.map(|it| start.wrapping_sub(it)));
        };
        let is_in_mapping = |it: &&Segment| {
            offset < it.offset.saturating_add(it.size)
                && it.offset < offset.saturating_add(end - start)
        };
        let bias = |it: &Segment| {
            let address = it.address.wrapping_sub(it.offset).wrapping_add(offset);
            start.wrapping_sub(address)
        };
        let mut biases: Vec<_> = segments.iter().filter(is_in_mapping).map(bias).collect();
        biases.dedup();
        biases
    }
}

fn inode_of(entry: &MapsEntry<'_>) -> Inode {
    Inode {
        major: entry.major,
        minor: entry.minor,
        number: entry.inode,
        generation: 0,
    }
}

fn segments<H: FileHeader<Endian = Endianness>>(image: &[u8]) -> Option<Vec<Segment>> {
    let header = H::parse(image).ok()?;
    let endian = header.endian().ok()?;
    let headers = header.program_headers(endian, image).ok()?.iter();
    let loaded = headers.filter(|it| it.p_type(endian) == elf::PT_LOAD);
    let segment = |it: &H::ProgramHeader| Segment {
        address: it.p_vaddr(endian).into(),
        offset: it.p_offset(endian).into(),
        size: it.p_filesz(endian).into(),
        is_code: it.p_flags(endian).contains(elf::PF_X),
    };
    Some(loaded.take(MAX_SEGMENTS).map(segment).collect())
}
