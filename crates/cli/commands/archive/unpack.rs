//! Unpacks an archive that anyone may have made, without touching anything outside the directory.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tar::{Archive, Entry, EntryType};

use super::limits::Limits;
use super::paths::{RECORDING, stage_beside};

/// Room for an entry's headers. The tar reader holds those in memory, however long they claim to be.
const MAX_HEADER_BYTES: u64 = 1 << 20;

/// Fills `directory`, which must be new or empty. After a failure it is as it was.
pub fn unpack(archive: &Path, directory: &Path, max_gib: Option<u64>) -> Result<()> {
    let file = File::open(archive).with_context(|| format!("cannot open {}", archive.display()))?;
    let is_free = match fs::read_dir(directory) {
        Ok(mut entries) => entries.next().is_none(),
        Err(error) => error.kind() == io::ErrorKind::NotFound,
    };
    ensure!(
        is_free,
        "{} exists already; name a new directory with -o",
        directory.display()
    );
    // Only its owner can enter this, so nobody can swap a directory for a link meanwhile.
    let mut stage = stage_beside(directory)?;
    extract(&file, stage.path(), max_gib)
        .with_context(|| format!("cannot unpack {}", archive.display()))?;
    fs::rename(stage.path(), directory)
        .with_context(|| format!("cannot create {}", directory.display()))?;
    stage.disable_cleanup(true);
    Ok(())
}

fn extract(mut file: &File, root: &Path, max_gib: Option<u64>) -> Result<()> {
    let metadata = file.metadata()?;
    let limits = Limits::new(&metadata, root, max_gib);
    // Reading is many times quicker than writing, so an archive past a limit is refused before any is done.
    if metadata.is_file() {
        read_entries(file, limits.clone(), None)?;
        file.rewind()?;
    }
    read_entries(file, limits, Some(root))?;
    ensure!(root.join(RECORDING).is_file(), "it holds no {RECORDING}");
    Ok(())
}

/// Checks the entries against the limits, and extracts them under `root` if there is one.
fn read_entries(file: &File, mut limits: Limits, root: Option<&Path>) -> Result<()> {
    const DAMAGED: &str = "it is damaged, or was not made by `prec archive`";
    let remaining = Cell::new(MAX_HEADER_BYTES);
    let mut archive = Archive::new(LimitedReader {
        inner: zstd::Decoder::new(file)?,
        remaining: &remaining,
    });
    for entry in archive.entries()? {
        let mut entry = entry.context(DAMAGED)?;
        let name = entry.path()?.into_owned();
        limits.admit(
            &name,
            entry.raw_file_position().saturating_add(entry.size()),
        )?;
        // This refuses sparse entries too, whose holes would not be counted.
        let kind = entry.header().entry_type();
        ensure!(
            matches!(
                kind,
                EntryType::Regular | EntryType::Directory | EntryType::Symlink
            ),
            "entry {name:?}: it is neither a file, a directory nor a symbolic link, but {kind:?}"
        );
        remaining.set(entry.size());
        match root {
            Some(root) => {
                extract_entry(&mut entry, &name, root).with_context(|| format!("entry {name:?}"))?
            }
            None => drop(io::copy(&mut entry, &mut io::sink()).context(DAMAGED)?),
        }
        remaining.set(MAX_HEADER_BYTES);
    }
    // The checksum comes last.
    io::copy(&mut archive.into_inner(), &mut io::sink()).context(DAMAGED)?;
    Ok(())
}

fn extract_entry(entry: &mut Entry<'_, impl Read>, name: &Path, root: &Path) -> Result<()> {
    let mut parts = Vec::new();
    for component in name.components() {
        match component {
            Component::Normal(part) => parts.push(part),
            Component::CurDir => {}
            _ => bail!("it lies outside the directory"),
        }
    }
    let Some((last, parents)) = parts.split_last() else {
        return Ok(());
    };
    let parent = parents.iter().try_fold(root.to_owned(), |path, part| {
        ensure_directory(path.join(part))
    })?;
    let path = parent.join(last);
    match entry.header().entry_type() {
        EntryType::Directory => drop(ensure_directory(path)?),
        EntryType::Regular => {
            let copied = io::copy(entry, &mut File::create_new(path)?)?;
            ensure!(copied == entry.size(), "it is cut short");
        }
        _ => {
            let target = entry.link_name()?.unwrap_or_default();
            ensure!(
                stays_inside(&target, parents.len()),
                "it links to {target:?}, outside the directory"
            );
            symlink(&target, path)?;
        }
    }
    Ok(())
}

/// Creates the directory if it is missing. A link to one is refused.
fn ensure_directory(path: PathBuf) -> Result<PathBuf> {
    match fs::symlink_metadata(&path) {
        Ok(metadata) => ensure!(
            metadata.is_dir(),
            "its path passes through a link or a file"
        ),
        Err(_) => fs::create_dir(&path)?,
    }
    Ok(path)
}

/// A link may have `..` only at its start, where it passes through real directories. After another
/// link, `..` can lead anywhere.
fn stays_inside(target: &Path, depth: usize) -> bool {
    let leading_parents = target
        .components()
        .take_while(|part| *part == Component::ParentDir)
        .count();
    let descends = target
        .components()
        .skip(leading_parents)
        .all(|part| matches!(part, Component::Normal(_)));
    leading_parents <= depth && descends && !target.as_os_str().as_bytes().is_empty()
}

/// A reader that fails once it has given more than it was allowed.
struct LimitedReader<'a, R> {
    inner: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for LimitedReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        let left = self.remaining.get().checked_sub(count as u64);
        self.remaining
            .set(left.ok_or_else(|| io::Error::other("a tar header is too long"))?);
        Ok(count)
    }
}
