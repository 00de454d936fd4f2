//! Names code that a runtime made, from its perf-PID.map and its jitdump.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use prec_util::maps;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::text::escape_control_chars;
use crate::lines::{hex, lines, word};
use crate::open::{Located, directory_of_process, under, without_deleted};
use crate::process::own_pid;
use crate::{Finder, MappedFile};

/// Larger files are not read, since the profiled process can make them any size.
const MAX_SIZE: usize = 2 << 30;

/// Address ranges, of which the newer hides the older.
#[derive(Default)]
struct Ranges {
    /// By start: the end, and the index of a name.
    by_start: BTreeMap<u64, (u64, usize)>,
    reused: bool,
}

impl Ranges {
    fn insert(&mut self, range: Range<u64>, name: usize) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, &(end, old))) = self.by_start.range(..range.end).next_back()
            && end > range.start
        {
            self.reused |= old != name;
            self.by_start.remove(&start);
            if start < range.start {
                self.by_start.insert(start, (range.start, old));
            }
            if end > range.end {
                self.by_start.insert(range.end, (end, old));
            }
        }
        self.by_start.insert(range.start, (range.end, name));
    }

    fn find(&self, address: u64) -> Option<usize> {
        let (_, &(end, name)) = self.by_start.range(..=address).next_back()?;
        (address < end).then_some(name)
    }
}

struct Load {
    time: u64,
    range: Range<u64>,
    name: usize,
}

/// The names of one process's generated code.
#[derive(Default)]
pub struct JitNames {
    names: Vec<String>,
    name_indexes: FxHashMap<String, usize>,
    from_map: Ranges,
    from_dump: Ranges,
    /// The loads that `from_dump` does not have yet, the latest first.
    pending: Vec<Load>,
    /// The dump's times cannot be compared with the recording's.
    has_other_clock: bool,
    files: Vec<PathBuf>,
    malformed_lines: u64,
}

impl JitNames {
    /// Reads the map file of `pid`, which ran generated code at `address`, and the jitdump that it
    /// mapped as `dump`. `monotonic` says that the recording's clock is that of jitdump.
    pub fn load(
        finder: &Finder,
        pid: u32,
        address: u64,
        dump: Option<&Path>,
        monotonic: bool,
    ) -> Self {
        let mut names = Self {
            has_other_clock: !monotonic,
            ..Self::default()
        };
        for (path, file) in finder.jit_files(pid, address, dump) {
            match path == map_of(pid) {
                true => names.read_map(file.as_ref()),
                false => names.read_dump(file.as_ref()),
            }
            names.files.push(path);
        }
        names
    }

    /// The files that were read.
    pub fn files(&self) -> &[PathBuf] {
        &self.files
    }

    /// How many lines of the map file are not `START SIZE NAME`.
    pub fn malformed_lines(&self) -> u64 {
        self.malformed_lines
    }

    /// The entries of a map file and nothing else of it, in the one form that perf reads.
    pub fn clean_map(text: &[u8]) -> Vec<u8> {
        let mut clean = Vec::new();
        for (range, name) in lines(text).filter_map(|(_, line)| map_entry(line)) {
            let numbers = format!("{:x} {:x} ", range.start, range.end - range.start);
            clean.extend([numbers.as_bytes(), name, b"\n"].concat());
        }
        clean
    }

    /// Whether some address held several functions in turn, with no times to tell which one ran.
    /// The last one is then named.
    pub fn is_ambiguous(&self) -> bool {
        match self.from_dump.by_start.is_empty() {
            true => self.from_map.reused,
            false => self.has_other_clock && self.from_dump.reused,
        }
    }

    /// The function that was at `address` at `time`. Calls must come in time order.
    pub fn name(&mut self, address: u64, time: u64) -> Option<&str> {
        // The JVM reports code from another thread, a little after it has begun to run.
        const MAX_REPORT_DELAY: Duration = Duration::from_millis(100);
        const MAX_LOADS_AHEAD: usize = 256;
        while let Some(load) = self
            .pending
            .pop_if(|load| self.has_other_clock || load.time <= time)
        {
            self.from_dump.insert(load.range, load.name);
        }
        let reported_late = || {
            let next = self.pending.iter().rev().take(MAX_LOADS_AHEAD);
            let mut soon = next.take_while(|load| load.time.since(time) < MAX_REPORT_DELAY);
            Some(soon.find(|load| load.range.contains(&address))?.name)
        };
        let found = self.from_dump.find(address).or_else(reported_late);
        Some(&self.names[found.or_else(|| self.from_map.find(address))?])
    }

    fn intern(&mut self, name: &[u8]) -> usize {
        *self
            .name_indexes
            .entry(escape_control_chars(name))
            .or_insert_with_key(|name| {
                self.names.push(name.clone());
                self.names.len() - 1
            })
    }

    fn read_map(&mut self, text: &[u8]) {
        for (_, line) in lines(text) {
            match map_entry(line) {
                Some((range, name)) => {
                    let name = self.intern(name);
                    self.from_map.insert(range, name);
                }
                None => self.malformed_lines += 1,
            }
        }
    }

    fn read_dump(&mut self, bytes: &[u8]) {
        self.read_records(bytes);
        self.pending.sort_by_key(|load| load.time);
        self.pending.reverse();
    }

    /// Stops at the first record that is not whole: the runtime may still be writing, or was killed.
    fn read_records(&mut self, bytes: &[u8]) -> Option<()> {
        const LOAD: u64 = 0;
        const MOVE: u64 = 1;
        const CPU_COUNTER_TIMES: u64 = 1;
        let big_endian = match bytes.first_chunk()? {
            b"JiTD" => true,
            b"DTiJ" => false,
            _ => return None,
        };
        let number = |bytes: &[u8], at: usize, size: usize| {
            let push = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
            let field = bytes.get(at..at + size)?.iter();
            Some(if big_endian {
                field.fold(0, push)
            } else {
                field.rfold(0, push)
            })
        };
        self.has_other_clock |= number(bytes, 32, 8)? & CPU_COUNTER_TIMES != 0;
        let mut by_index = FxHashMap::default();
        let mut rest = bytes.get(number(bytes, 8, 4)? as usize..)?;
        loop {
            let record;
            (record, rest) = rest.split_at_checked(number(rest, 4, 4)? as usize)?;
            let word = |at| number(record, at, 8);
            let time = word(8)?;
            let (start, size, name) = match number(record, 0, 4)? {
                LOAD => {
                    let name = self.intern(record.get(56..)?.split(|&b| b == 0).next()?);
                    by_index.insert(word(48)?, name);
                    (word(32)?, word(40)?, Some(name))
                }
                MOVE => (word(40)?, word(48)?, by_index.get(&word(56)?).copied()),
                _ => continue,
            };
            let range = start..start.saturating_add(size);
            self.pending
                .extend(name.map(|name| Load { time, range, name }));
        }
    }
}

impl Finder {
    /// Opens the map file of `pid`, which ran generated code at `address`, and the jitdump that it
    /// mapped as `dump`. Each comes with the path at which readers of the recording expect it.
    pub fn jit_files(
        &self,
        pid: u32,
        address: u64,
        dump: Option<&Path>,
    ) -> Vec<(PathBuf, impl AsRef<[u8]> + use<>)> {
        // A process that still runs may have its files in a container.
        let alive = has_code_at(pid, address);
        let open = |recorded: &Path, inside: &Path| {
            let in_process = || {
                let dir = directory_of_process(pid, inside.parent()?).ok()?;
                let file = Located::inside(dir, inside.file_name()?.as_ref()).ok()?;
                MappedFile::map(&file.open().ok()?).ok()
            };
            let file = match self.symfs() {
                Some(root) => MappedFile::open(under(root, recorded)).ok(),
                None => alive
                    .then(in_process)
                    .flatten()
                    .or_else(|| MappedFile::open(recorded).ok()),
            }?;
            (file.as_ref().len() <= MAX_SIZE).then(|| (recorded.to_owned(), file))
        };
        let inner_pid = alive.then(|| own_pid(pid)).flatten().unwrap_or(pid);
        let map = open(&map_of(pid), &map_of(inner_pid));
        let dump = dump.map(without_deleted).and_then(|dump| open(dump, dump));
        map.into_iter().chain(dump).collect()
    }
}

/// `START SIZE NAME`, in hex. The name may hold spaces.
fn map_entry(mut line: &[u8]) -> Option<(Range<u64>, &[u8])> {
    let start = hex(word(&mut line))?;
    let end = start.checked_add(hex(word(&mut line))?)?;
    (!line.is_empty()).then_some((start..end, line))
}

fn map_of(pid: u32) -> PathBuf {
    format!("/tmp/perf-{pid}.map").into()
}

/// Whether a process `pid` runs here with code at `address`, and so is the one that was recorded.
fn has_code_at(pid: u32, address: u64) -> bool {
    let text = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    maps::parse(&text).any(|entry| entry.is_executable && entry.range.contains(&address))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SECOND: u64 = 1_000_000_000;

    fn record(kind: u32, seconds: u64, words: &[u64], name: &str) -> Vec<u8> {
        let words: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        let size = (16 + words.len() + name.len()) as u32;
        let head = [kind.to_le_bytes(), size.to_le_bytes()].concat();
        [
            &head[..],
            &(seconds * SECOND).to_le_bytes(),
            &words,
            name.as_bytes(),
        ]
        .concat()
    }

    fn dump() -> Vec<u8> {
        [
            [&b"DTiJ\x01\0\0\0\x28\0\0\0"[..], &[0; 28]].concat(),
            record(0, 1, &[0, 0x100, 0x100, 0x20, 1], "first\0"),
            record(2, 1, &[0x100, 0], ""),
            record(1, 2, &[0, 0x500, 0x100, 0x500, 0x20, 1], ""),
            record(0, 3, &[0, 0x100, 0x100, 0x10, 2], "second\0"),
        ]
        .concat()
    }

    #[test]
    fn a_dump_names_code_by_the_time_of_the_sample() {
        let mut names = JitNames::default();
        names.read_dump(&dump());
        assert_eq!(names.name(0x100, 0), None);
        assert_eq!(names.name(0x100, SECOND - 1000), Some("first"));
        assert_eq!(names.name(0x500, SECOND), None);
        assert_eq!(names.name(0x51f, 2 * SECOND), Some("first"));
        assert_eq!(names.name(0x100, 3 * SECOND - 1), Some("first"));
        assert_eq!(names.name(0x100, 3 * SECOND), Some("second"));
        assert!(!names.is_ambiguous());
    }

    #[test]
    fn a_later_line_of_a_map_hides_what_it_covers() {
        let mut names = JitNames::default();
        names.read_map(b"100 30 old one\nnonsense\n0x110 0x10 new\nffffffffffffffff 2 wraps\n");
        let found =
            [0x10f, 0x110, 0x120, 0x130].map(|a| names.name(a, 0).unwrap_or("?").to_owned());
        assert_eq!(found, ["old one", "new", "old one", "?"]);
        assert!(names.is_ambiguous());
    }

    proptest! {
        #[test]
        fn a_damaged_dump_is_read_without_panic(at in 0..dump().len(), byte: u8, keep in 0..=dump().len()) {
            let mut bytes = dump();
            bytes[at] = byte;
            let mut names = JitNames::default();
            names.read_dump(&bytes[..keep]);
            prop_assert!(names.pending.len() <= 4);
            names.name(0x100, 2 * SECOND);
        }
    }
}
