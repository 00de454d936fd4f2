//! An ELF file that was found.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::checksum::Checksum;
use crate::open::Located;
use crate::{BuildId, MappedFile, Missing};

/// Bytes that several owners can hold without knowing where they come from.
pub type SharedBytes = Arc<dyn AsRef<[u8]> + Send + Sync>;

/// Where a [`Binary`] was found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// At its recorded path, or at that path under the symfs directory.
    Path,
    /// Through the /proc directory of a process that has it mapped.
    Process,
    /// In the build-id cache.
    Cache,
    /// In a debug directory, or next to the binary that it describes.
    DebugDirectory,
    /// On a debuginfod server.
    Debuginfod,
    /// In memory: a vdso.
    Memory,
}

/// An ELF file. Clones share the bytes.
#[derive(Clone, Debug)]
pub struct Binary {
    file: Arc<MappedFile>,
    build_id: Option<BuildId>,
    /// With the [`version`](crate::checksum::version) of the file that it was taken from.
    pub(crate) checksum: Option<(Checksum, [u64; 5])>,
    pub(crate) doubt: Option<&'static str>,
    path: PathBuf,
    origin: Origin,
}

impl Binary {
    pub(crate) fn new(file: MappedFile, path: &Path, origin: Origin) -> Result<Self, Missing> {
        if !file.as_ref().starts_with(b"\x7fELF") {
            return Err(Missing::NotElf);
        }
        Ok(Self {
            build_id: BuildId::of_elf(file.as_ref()),
            checksum: None,
            doubt: None,
            file: Arc::new(file),
            path: path.to_owned(),
            origin,
        })
    }

    pub(crate) fn open(path: &Path, origin: Origin) -> Result<Self, Missing> {
        Self::new(MappedFile::open(path)?, path, origin)
    }

    /// Refuses the binary unless it has the build id `wanted`.
    pub(crate) fn of_build(self, wanted: BuildId) -> Result<Self, Missing> {
        match self.build_id {
            Some(found) if found == wanted => Ok(self),
            found => Err(Missing::WrongBuild { wanted, found }),
        }
    }

    /// The whole file.
    pub fn bytes(&self) -> &[u8] {
        (*self.file).as_ref()
    }

    /// The whole file, for an owner that outlives this value.
    pub fn shared_bytes(&self) -> SharedBytes {
        self.file.clone()
    }

    /// Writes the whole file, in a few megabytes of memory whatever its size.
    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        self.file.stream(|part| out.write_all(part))
    }

    /// The CRC-32 of the whole file, as `.gnu_debuglink` has it.
    pub(crate) fn crc(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        let Ok(()) = self.file.stream(|part| {
            hasher.update(part);
            Ok::<_, std::convert::Infallible>(())
        });
        hasher.finalize()
    }

    /// What to record as [`Inode::generation`](crate::Inode::generation), so that this file can be
    /// told from a later one. Only a file without a build id has it, if found for a live process.
    pub fn checksum(&self) -> Option<u64> {
        Some(self.checksum?.0.0)
    }

    /// Why a file that was recorded only by its inode may have been overwritten unnoticed.
    pub fn doubt(&self) -> Option<&'static str> {
        self.doubt
    }

    /// When the file was written. A copy that prec made has the time of the original.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        self.file.modified()
    }

    /// The id in the file's own notes.
    pub fn build_id(&self) -> Option<BuildId> {
        self.build_id
    }

    /// The path that was opened. It need not lead to these bytes any more.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the file was found.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Whether the file was truncated while in use, so that some of it read as zeros.
    pub fn is_damaged(&self) -> bool {
        self.file.is_damaged()
    }

    /// Whether this build is what `path` holds now, so that it will be found there later.
    ///
    /// It is false for a binary that was deleted or replaced, or lives in a container or a memfd.
    pub fn is_at(&self, path: &Path) -> bool {
        let Ok(file) = Located::at(path).and_then(|located| MappedFile::map(&located.open()?))
        else {
            return false;
        };
        match self.build_id {
            Some(id) => BuildId::of_elf(file.as_ref()) == Some(id),
            None => self.looks_like(file.as_ref()),
        }
    }

    /// Compares the sizes and the starts. A sparse file could make a full comparison endless.
    pub(crate) fn looks_like(&self, other: &[u8]) -> bool {
        let start = ..other.len().min(1 << 20);
        other.len() == self.bytes().len() && other[start] == self.bytes()[start]
    }
}
