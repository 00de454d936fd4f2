//! MMAP2 records from `/proc/PID/maps`.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use prec_format::{FileId, Mmap, misc};
use prec_util::maps::MapsEntry;

use crate::procfs::numbers_in;

/// The mappings of the process at `directory`, as text.
pub(super) fn read(directory: &Path) -> io::Result<Vec<u8>> {
    let of_main_thread = fs::read(directory.join("maps"));
    if of_main_thread.as_ref().is_ok_and(|text| !text.is_empty()) {
        return of_main_thread;
    }
    // A main thread that has exited shows none, although the other threads run on.
    let tids = numbers_in(&directory.join("task"))?;
    let texts = tids
        .into_iter()
        .map(|tid| fs::read(directory.join(format!("task/{tid}/maps"))));
    texts
        .flatten()
        .find(|text| !text.is_empty())
        .map_or(of_main_thread, Ok)
}

/// The mapping and its name, as the kernel's own record would give them.
pub(super) fn to_mmap(entry: MapsEntry<'_>) -> (Mmap<'static>, Vec<u8>) {
    let Range { start, end } = entry.range;
    let bit = |is_set: bool, bit: i32| if is_set { bit as u32 } else { 0 };
    let mmap = Mmap {
        misc: if entry.is_executable {
            misc::USER
        } else {
            misc::USER | misc::MMAP_DATA
        },
        start,
        len: end - start,
        offset: if entry.name.is_empty() {
            start
        } else {
            entry.offset
        },
        file: FileId::Inode {
            major: entry.major,
            minor: entry.minor,
            inode: entry.inode,
            generation: 0,
        },
        prot: bit(entry.is_readable, libc::PROT_READ)
            | bit(entry.is_writable, libc::PROT_WRITE)
            | bit(entry.is_executable, libc::PROT_EXEC),
        flags: if entry.is_shared {
            libc::MAP_SHARED
        } else {
            libc::MAP_PRIVATE
        } as u32,
        ..Mmap::default()
    };
    (mmap, recorded_name(entry.name))
}

fn recorded_name(mut shown: &[u8]) -> Vec<u8> {
    let mut name = Vec::with_capacity(shown.len());
    // A newline is the only byte that the file escapes.
    while let [byte, rest @ ..] = shown {
        let escaped = shown.strip_prefix(b"\\012");
        name.push(if escaped.is_some() { b'\n' } else { *byte });
        shown = escaped.unwrap_or(rest);
    }
    match name.len() {
        0 => b"//anon".to_vec(),
        length if length >= libc::PATH_MAX as usize - 8 => b"//toolong".to_vec(),
        _ => name,
    }
}
