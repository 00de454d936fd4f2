//! Reads a file that debug information calls a source file. The path may lead anywhere.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::open::{Located, read_bounded};

/// SQLite's amalgamation has 9 MB.
const MAX_SIZE: u64 = 32 << 20;

const EXTENSIONS: &str = "adb ads asm c c++ cc cjs clj cpp cppm cr cts cu cuh cxx d f f03 f08 f77 f90 f95 for go groovy h h++ hh hpp hs hxx \
    inc inl ipp ixx java jl js jsx kt kts l ll lua m mjs ml mli mm mts nim odin pas php pl pp pxd pxi py pyw pyx rb rs s scala swift tcc tpp ts tsx txx v y yy zig";

/// A text file with the name of a program's source.
pub struct SourceFile {
    /// Without links.
    pub path: PathBuf,
    /// Its contents.
    pub bytes: Vec<u8>,
    /// When it was last written.
    pub modified: SystemTime,
    /// Its owner.
    pub uid: u32,
    /// Every user of the machine may read it.
    pub is_public: bool,
}

/// Fails with [`io::ErrorKind::InvalidData`] if what `path` leads to is not source code.
pub fn read(path: &Path) -> io::Result<SourceFile> {
    let file = Located::at(path)?.open()?;
    // Of the open file, so that no link can be swapped in after the checks.
    let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let status = file.metadata()?;
    let not_source = || io::Error::from(io::ErrorKind::InvalidData);
    let has_name = match path.extension() {
        Some(found) => EXTENSIONS
            .split(' ')
            .any(|it| found.eq_ignore_ascii_case(it)),
        // Such as C++'s `vector`, and commands.
        None => {
            let mut start = [0; 2];
            let is_script = std::os::unix::fs::FileExt::read_exact_at(&file, &mut start, 0).is_ok()
                && &start == b"#!";
            is_script || path.starts_with("/usr") && path.iter().any(|it| it == "include")
        }
    };
    if !has_name {
        return Err(not_source());
    }
    let bytes = read_bounded(&file, MAX_SIZE)?;
    if bytes.contains(&0) {
        return Err(not_source());
    }
    let may_enter = |it: &Path| it.metadata().is_ok_and(|it| it.mode() & 0o001 != 0);
    Ok(SourceFile {
        bytes,
        modified: status.modified()?,
        uid: status.uid(),
        is_public: status.mode() & 0o004 != 0 && path.ancestors().skip(1).all(may_enter),
        path,
    })
}
