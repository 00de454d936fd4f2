//! How much an archive may unpack to.

use std::fs::Metadata;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use indicatif::HumanCount;

use crate::messages::size;

const GIB: u64 = 1 << 30;
const MAX_BYTES: u64 = 128 * GIB;
/// Stack dumps of an idle program compress best of all real data; zeros reach 30,000.
const MAX_RATIO: u64 = 10_000;
/// Up to this size any ratio is harmless.
const ALWAYS_ALLOWED_BYTES: u64 = GIB;
/// A binary takes about ten files, links and directories.
const MAX_FILES: u64 = 250_000;
const MAX_DEPTH: usize = 128;

/// The limits, and what the entries so far have used of them.
#[derive(Clone)]
pub struct Limits {
    max_bytes: u64,
    /// Where `max_bytes` comes from.
    reason: String,
    files: u64,
    previous: PathBuf,
}

impl Limits {
    /// For an archive that is unpacked into `directory`. The user's `max_gib` overrides all limits on bytes.
    pub fn new(archive: &Metadata, directory: &Path, max_gib: Option<u64>) -> Self {
        let chosen =
            max_gib.map(|it| (it.saturating_mul(GIB), "the limit set by --max-gib".into()));
        let by_ratio = archive.is_file().then(|| {
            let bytes = archive
                .len()
                .saturating_mul(MAX_RATIO)
                .max(ALWAYS_ALLOWED_BYTES);
            (
                bytes,
                format!("the limit for an archive of {}", size(archive.len())),
            )
        });
        // Some file systems report no size at all.
        let disk = rustix::fs::statvfs(directory)
            .ok()
            .filter(|it| it.f_blocks > 0);
        let free = disk.map(|it| {
            (
                it.f_bavail.saturating_mul(it.f_frsize),
                "the free space on this disk".into(),
            )
        });
        let lowest = [by_ratio, free].into_iter().flatten();
        let lowest = lowest.fold((MAX_BYTES, "the limit for any archive".into()), Ord::min);
        let (max_bytes, reason) = chosen.unwrap_or(lowest);
        Self {
            max_bytes,
            reason,
            files: 0,
            previous: PathBuf::new(),
        }
    }

    /// Counts an entry whose data ends `end` bytes into the tar stream.
    pub fn admit(&mut self, name: &Path, end: u64) -> Result<()> {
        ensure!(
            end <= self.max_bytes,
            "it unpacks to more than {}, which is {}; if you trust it, allow more with --max-gib",
            size(self.max_bytes),
            self.reason
        );
        let depth = name.components().count();
        ensure!(
            depth <= MAX_DEPTH,
            "it nests directories more than {MAX_DEPTH} deep, which is the limit"
        );
        // A name also makes the directories that lead to it.
        let pairs = name.components().zip(self.previous.components());
        let shared = pairs
            .take_while(|(this, previous)| this == previous)
            .count();
        self.files += (depth - shared).max(1) as u64;
        self.previous = name.into();
        ensure!(
            self.files <= MAX_FILES,
            "it holds more than {} files and directories, which is the limit",
            HumanCount(MAX_FILES)
        );
        Ok(())
    }
}
