//! The bytes of a file, mapped into memory.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use memmap2::{Mmap, UncheckedAdvice};
use rustix::fs::{SeekFrom, seek};

use crate::open::Located;
use crate::sigbus::Guard;

/// A regular file's bytes. It holds no descriptor.
///
/// If the file is truncated meanwhile, the lost part reads as zeros. To that end the first mapping
/// installs a SIGBUS handler, which leaves faults at all other addresses to the previous one.
pub(crate) struct MappedFile(Bytes, Option<SystemTime>);

enum Bytes {
    // The guard is dropped first, so that it never covers an address that is no longer ours.
    Mapped { guard: Guard, map: Mmap },
    Owned(Vec<u8>),
}

impl MappedFile {
    /// Maps the regular file at `path`. A FIFO or a device is refused without being opened.
    pub(crate) fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::map(&Located::at(path.as_ref())?.open()?)
    }

    pub(crate) fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the guard handles truncation. The file's owner can still rewrite the bytes, which
        // gives wrong data but no access outside the slice: parsers check each offset as they use it.
        let map = unsafe { Mmap::map(file) }?;
        let status = file.metadata()?;
        if is_mostly_holes(file, map.len() as u64, status.blocks()) {
            return Err(io::Error::other(
                "it is a huge file of almost nothing but holes",
            ));
        }
        let guard = Guard::new(&map);
        Ok(Self(Bytes::Mapped { guard, map }, status.modified().ok()))
    }

    /// When the file had last been written, as of its mapping.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        self.1
    }

    /// Passes all of the bytes to `visit`, a part at a time, and keeps none of them resident.
    pub(crate) fn stream<E>(&self, mut visit: impl FnMut(&[u8]) -> Result<(), E>) -> Result<(), E> {
        const PART: usize = 4 << 20;
        for (index, part) in self.as_ref().chunks(PART).enumerate() {
            visit(part)?;
            if let Bytes::Mapped { map, .. } = &self.0 {
                // SAFETY: the mapping is read-only, so a later read finds the same bytes again.
                let _ = unsafe {
                    map.unchecked_advise_range(UncheckedAdvice::DontNeed, index * PART, part.len())
                };
            }
        }
        Ok(())
    }

    /// Whether some read has met a part of the file that no longer exists.
    pub(crate) fn is_damaged(&self) -> bool {
        matches!(&self.0, Bytes::Mapped { guard, .. } if guard.is_damaged())
    }
}

/// A sparse file takes no disk space at any size, but scanning or copying it could take forever.
fn is_mostly_holes(file: &File, size: u64, blocks: u64) -> bool {
    const ALLOWED_HOLE_BYTES: u64 = 256 << 20;
    /// More than a file system's compression gives on a binary.
    const MAX_RATIO: u64 = 64;
    let stored = blocks.saturating_mul(512);
    // Some file systems report no blocks at all, but then no holes either.
    size.saturating_sub(ALLOWED_HOLE_BYTES) / MAX_RATIO > stored
        && seek(file, SeekFrom::Hole(0)).is_ok_and(|hole| hole < size)
}

impl From<Vec<u8>> for MappedFile {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Bytes::Owned(bytes), None)
    }
}

impl AsRef<[u8]> for MappedFile {
    fn as_ref(&self) -> &[u8] {
        match &self.0 {
            Bytes::Mapped { map, .. } => map,
            Bytes::Owned(bytes) => bytes,
        }
    }
}

impl std::fmt::Debug for MappedFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "MappedFile({} bytes)", self.as_ref().len())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;

    use super::*;

    const SIZE: usize = 1 << 18;

    fn file_of_ones() -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, vec![1; SIZE]).unwrap();
        file
    }

    fn sum(bytes: &[u8]) -> usize {
        std::hint::black_box(bytes)
            .iter()
            .map(|&b| b as usize)
            .sum()
    }

    #[test]
    fn a_truncated_file_reads_as_zeros_and_is_marked() {
        let (cut, whole) = (file_of_ones(), file_of_ones());
        let maps = [&cut, &whole].map(|file| MappedFile::open(file).unwrap());
        cut.as_file().set_len(1 << 16).unwrap();
        assert_eq!(
            maps.each_ref().map(|map| sum(map.as_ref())),
            [1 << 16, SIZE]
        );
        assert_eq!(maps.each_ref().map(MappedFile::is_damaged), [true, false]);
        drop(maps);
        let again = [&whole, &whole].map(|file| MappedFile::open(file).unwrap());
        assert!(!again.iter().any(MappedFile::is_damaged));
    }

    #[test]
    fn a_fault_in_another_mapping_stays_fatal() {
        if std::env::var_os("PREC_TEST_FAULT").is_some() {
            let _ours = MappedFile::open(std::env::current_exe().unwrap()).unwrap();
            let file = tempfile::tempfile().unwrap();
            file.set_len(SIZE as u64).unwrap();
            // SAFETY: none, on purpose. This process exists to die of the fault.
            let foreign = unsafe { Mmap::map(&file) }.unwrap();
            file.set_len(0).unwrap();
            std::process::exit(sum(&foreign) as i32);
        }
        let scratch = tempfile::tempdir().unwrap();
        let child = std::process::Command::new(std::env::current_exe().unwrap())
            .arg("a_fault_in_another_mapping_stays_fatal")
            .env("PREC_TEST_FAULT", "1")
            .current_dir(&scratch)
            .output();
        assert_eq!(child.unwrap().status.signal(), Some(libc::SIGBUS));
    }

    #[test]
    fn a_file_may_have_holes_but_not_gigabytes_of_them() {
        let file = file_of_ones();
        file.as_file().set_len(100 << 20).unwrap();
        assert_eq!(MappedFile::open(&file).unwrap().as_ref().len(), 100 << 20);
        file.as_file().set_len(256 << 30).unwrap();
        let error = MappedFile::open(&file).unwrap_err();
        assert!(error.to_string().contains("holes"), "{error}");
    }

    #[test]
    fn only_regular_files_are_opened() {
        let dir = tempfile::tempdir().unwrap();
        let (fifo, link) = (dir.path().join("fifo"), dir.path().join("link"));
        rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
        std::os::unix::fs::symlink("/dev/zero", &link).unwrap();
        for path in [&fifo, &link, dir.path(), Path::new("/proc/self/status")] {
            let error = MappedFile::open(path).unwrap_err();
            assert_eq!(error.to_string(), "not a regular file", "{path:?}");
        }
    }
}
