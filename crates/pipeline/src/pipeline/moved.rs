//! Code that a process has copied from a file onto other memory at the same addresses.
//!
//! Databases and runtimes do that to get huge pages, and the kernel then reports anonymous memory.
//! Each page that is found to hold the file's bytes is put back on record as a mapping of the file.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use prec_format::{FileId, Mmap, Trailer, misc};
use prec_symbols::Displaced;
use prec_util::time::Timestamp;

use crate::binaries::{Backing, Binaries, Object};
use crate::{Live, Mapping, Space};

/// The time between two checks of a process doubles from the first of these to the second. JIT
/// compilers map code all the time, and a copy may still be under way at the first check.
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(8);
/// The checks of a process take at most one part in this of the time, over any `BURST`.
const COST_SHARE: u32 = 10;
const BURST: Duration = Duration::from_secs(5);

const PAGE: u64 = 4096;
const CHUNK: u64 = 64 * PAGE;
/// For one check.
const MAX_CHUNKS: usize = 4096;
const MAX_MAPPINGS: usize = 256;

const READ_AND_EXECUTE: u32 = 5;
const MAP_PRIVATE: u32 = 2;

/// Whether the mapping is of anything but an ELF file that has a name.
pub(super) fn may_be_copy(backing: &Backing) -> bool {
    backing.as_ref().is_none_or(|it| it.may_be_copy())
}

/// When to check one process.
#[derive(Clone, Copy, Default)]
pub(super) struct Schedule {
    is_due: bool,
    /// A file's code was mapped over.
    is_urgent: bool,
    next: u64,
    interval: Duration,
    /// The checks so far have used up their share of the time until then.
    paid_until: u64,
    /// Samples before this time rest on bytes that were compared only later.
    pub inferred_until: u64,
}

impl Schedule {
    /// The process has new executable memory that may be a copy.
    pub fn add_suspect(&mut self) {
        self.is_due = true;
    }

    pub fn hasten(&mut self) {
        (self.is_urgent, self.next, self.interval) = (true, 0, Duration::ZERO);
    }

    /// Unless it is urgent, a check waits for a sample, which most processes never get.
    pub fn is_due(&self, is_sampled: bool, live: &dyn Live) -> bool {
        self.is_due
            && (is_sampled || self.is_urgent)
            && live.now() >= self.next.max(self.paid_until.minus(BURST))
    }

    /// That of a forked child.
    pub fn inherited(self) -> Self {
        Self {
            is_due: self.is_due,
            inferred_until: self.inferred_until,
            ..Self::default()
        }
    }

    pub fn checked(&mut self, during: Range<u64>, found: &Found) {
        let cost = during.end.since(during.start) * COST_SHARE;
        self.paid_until = self.paid_until.max(during.start).plus(cost);
        self.interval = (self.interval * 2).clamp(MIN_INTERVAL, MAX_INTERVAL);
        self.next = during.end.plus(self.interval);
        self.is_due = found.is_in_doubt && self.interval < MAX_INTERVAL;
        self.is_urgent = false;
        if !found.code.is_empty() {
            self.inferred_until = during.end;
        }
    }
}

/// Memory that holds the code of a file.
pub(super) struct Moved {
    pub range: Range<u64>,
    offset: u64,
    path: Vec<u8>,
    file: FileId,
    /// Keeps the file open until it is mapped.
    _object: Arc<Object>,
}

impl Moved {
    pub fn to_mmap(&self, trailer: Trailer) -> Mmap<'_> {
        mmap_of(&self.path, self.file, &self.range, self.offset, trailer)
    }
}

#[derive(Default)]
pub(super) struct Found {
    pub code: Vec<Moved>,
    /// Something could not be read, or differs from the file whose place it has.
    is_in_doubt: bool,
}

/// Compares the process's memory with the files that it has displaced.
pub(super) fn find(
    (pid, tid): (i32, i32),
    space: &Space<Backing>,
    binaries: &mut Binaries,
    live: &dyn Live,
) -> Found {
    let is_suspect = |range: &Range<u64>| suspects(space, range).next().is_some();
    let of_thread = |tid: i32| Displaced::of_thread(tid as u32, is_suspect);
    let mut found = Found::default();
    let Some(files) = of_thread(tid).or_else(|| of_thread(pid)) else {
        found.is_in_doubt = true;
        return found;
    };
    // What is left to compare. A file is a candidate once for each of its mappings.
    let mut space = space.clone();
    let mut reader = Reader {
        read: |address, buffer: &mut [u8]| live.read_data(pid, tid, address, buffer),
        chunks_left: MAX_CHUNKS,
    };
    for displaced in files {
        let (path, inode) = (&displaced.path, displaced.inode);
        let file = FileId::Inode {
            major: inode.major,
            minor: inode.minor,
            inode: inode.number,
            generation: 0,
        };
        let trailer = Trailer {
            pid,
            tid,
            ..Trailer::default()
        };
        let object = binaries.backing(&mmap_of(path, file, &displaced.mapping, 0, trailer));
        let Some((object, binary)) = object.as_ref().and_then(|it| Some((it, it.found()?))) else {
            continue;
        };
        for (code, offset) in displaced.code(binary) {
            let offset_of = |address: u64| offset.saturating_add(address - code.start);
            // A deleted file is a suspect even where it has been put back.
            let is_other =
                |it: &&Mapping<Backing>| !it.backing.as_ref().is_some_and(|it| it.is_named(path));
            let parts = suspects(&space, &code)
                .filter(is_other)
                .map(|it| it.start.max(code.start)..it.end.min(code.end));
            for part in parts.collect::<Vec<_>>() {
                let bytes = file_part(binary.bytes(), offset_of(part.start), &part);
                let runs = reader.equal_runs(part.start, bytes);
                found.is_in_doubt |= runs != std::slice::from_ref(&part);
                for range in runs.into_iter().take(MAX_MAPPINGS - found.code.len()) {
                    space.remove(&range);
                    found.code.push(Moved {
                        offset: offset_of(range.start),
                        range,
                        path: path.clone(),
                        file,
                        _object: object.clone(),
                    });
                }
            }
        }
    }
    found
}

fn suspects<'a>(
    space: &'a Space<Backing>,
    range: &Range<u64>,
) -> impl Iterator<Item = &'a Mapping<Backing>> + use<'a> {
    overlapping(space, range).filter(|it| may_be_copy(&it.backing))
}

/// The mappings that overlap `range`, the highest first.
pub(super) fn overlapping<'a>(
    space: &'a Space<Backing>,
    range: &Range<u64>,
) -> impl Iterator<Item = &'a Mapping<Backing>> + use<'a> {
    let start = range.start;
    std::iter::successors(space.overlapping(range), move |it| {
        space.overlapping(&(start..it.start))
    })
}

/// As much as the file has, from `offset` on, for a mapping at `range`.
fn file_part<'a>(file: &'a [u8], offset: u64, range: &Range<u64>) -> &'a [u8] {
    let rest = (usize::try_from(offset).ok()).and_then(|it| file.get(it..));
    let rest = rest.unwrap_or_default();
    &rest[..(range.end - range.start).min(rest.len() as u64) as usize]
}

fn mmap_of<'a>(
    path: &'a [u8],
    file: FileId,
    range: &Range<u64>,
    offset: u64,
    trailer: Trailer,
) -> Mmap<'a> {
    Mmap {
        misc: misc::USER,
        pid: trailer.pid,
        tid: trailer.tid,
        start: range.start,
        len: range.end - range.start,
        offset,
        file,
        prot: READ_AND_EXECUTE,
        flags: MAP_PRIVATE,
        path,
        trailer,
    }
}

struct Reader<F> {
    read: F,
    chunks_left: usize,
}

impl<F: FnMut(u64, &mut [u8]) -> usize> Reader<F> {
    /// The runs of pages in which the memory from `start` on equals `expected`.
    fn equal_runs(&mut self, start: u64, expected: &[u8]) -> Vec<Range<u64>> {
        let end = start + expected.len() as u64;
        let of_file =
            |it: &Range<u64>| &expected[(it.start - start) as usize..(it.end - start) as usize];
        let mut buffer = vec![0; expected.len().min(CHUNK as usize)];
        let mut runs: Vec<Range<u64>> = Vec::new();
        for chunk in pieces(start..end, CHUNK).take(self.chunks_left) {
            self.chunks_left -= 1;
            let len = (self.read)(chunk.start, &mut buffer[..of_file(&chunk).len()]);
            for page in pieces(chunk.clone(), PAGE) {
                let within = (page.start - chunk.start) as usize..(page.end - chunk.start) as usize;
                if buffer[..len].get(within) == Some(of_file(&page)) {
                    match runs.last_mut().filter(|it| it.end == page.start) {
                        Some(run) => run.end = page.end,
                        None => runs.push(page),
                    }
                }
            }
        }
        // A file's padding equals any fresh memory, where code may yet be generated.
        runs.retain(|it| of_file(it).iter().any(|&byte| byte != 0));
        runs
    }
}

/// Cuts `range` at the multiples of `size`.
fn pieces(range: Range<u64>, size: u64) -> impl Iterator<Item = Range<u64>> {
    let from = move |start: u64| {
        (start < range.end)
            .then(|| start..(start - start % size).saturating_add(size).min(range.end))
    };
    std::iter::successors(from(range.start), move |it| from(it.end))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(3), ..Default::default() })]

        #[test]
        fn exactly_the_pages_that_are_unchanged_and_readable_are_found(
            start in 0..2 * CHUNK,
            len in 1..2 * CHUNK,
            changes in prop::collection::vec(0..2 * CHUNK, 0..5),
            readable in 0..3 * CHUNK,
        ) {
            let file: Vec<_> = (0..len).map(|it| (it % 251 + 1) as u8).collect();
            let mut memory = file.clone();
            changes.iter().for_each(|it| memory[(it % len) as usize] = 0);
            memory.truncate(readable as usize);
            let read = |address: u64, buffer: &mut [u8]| {
                let bytes = file_part(&memory, address - start, &(0..buffer.len() as u64));
                buffer[..bytes.len()].copy_from_slice(bytes);
                bytes.len()
            };
            let runs = Reader { read, chunks_left: 9 }.equal_runs(start, &file);
            let spoilt = changes.iter().map(|it| (start + it % len) / PAGE);
            let spoilt: Vec<_> = spoilt.collect();
            for page in start / PAGE..=(start + len - 1) / PAGE {
                let last = ((page + 1) * PAGE).min(start + len) - 1;
                let is_equal = !spoilt.contains(&page) && last - start < readable;
                for address in [(page * PAGE).max(start), last] {
                    prop_assert_eq!(runs.iter().any(|it| it.contains(&address)), is_equal);
                }
            }
        }
    }

    #[test]
    fn zeros_alone_prove_nothing() {
        let mut file = [0; 3 * PAGE as usize];
        file[PAGE as usize] = 1;
        let mut reader = Reader {
            read: |_, buffer: &mut [u8]| buffer.len(),
            chunks_left: 1,
        };
        assert_eq!(reader.equal_runs(0, &file), []);
    }
}
