//! `/proc/PID/maps`.

use std::path::Path;
use std::{fs, io};

use prec_format::{FileId, Mmap, misc};

use super::proc::numbers_in;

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

/// A mapping with its name, as the kernel's own record would give them.
pub(super) fn parse(line: &[u8]) -> Option<(Mmap<'static>, Vec<u8>)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();

    let (start, end) = field()?.split_once('-')?;
    let &[read, write, execute, sharing] = field()?.as_bytes() else {
        return None;
    };
    let (start, end, offset) = (hex(start)?, hex(end)?, hex(field()?)?);
    let (major, minor) = field()?.split_once(':')?;
    let inode = field()?.parse().ok()?;
    let name = fields.next().unwrap_or_default().trim_ascii_start();

    let bit = |is_set: bool, bit: i32| if is_set { bit as u32 } else { 0 };
    let mmap = Mmap {
        misc: if execute == b'x' {
            misc::USER
        } else {
            misc::USER | misc::MMAP_DATA
        },
        start,
        len: end.checked_sub(start)?,
        offset: if name.is_empty() { start } else { offset },
        file: FileId::Inode {
            major: hex(major)? as u32,
            minor: hex(minor)? as u32,
            inode,
            generation: 0,
        },
        prot: bit(read == b'r', libc::PROT_READ)
            | bit(write == b'w', libc::PROT_WRITE)
            | bit(execute == b'x', libc::PROT_EXEC),
        flags: if sharing == b's' {
            libc::MAP_SHARED
        } else {
            libc::MAP_PRIVATE
        } as u32,
        ..Mmap::default()
    };
    Some((mmap, recorded_name(name)))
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
