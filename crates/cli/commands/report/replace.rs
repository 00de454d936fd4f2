//! Writes a report to a path, where a failure leaves the old file as it was.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, fgetxattr, flistxattr, linkat};
use rustix::io::Errno;

/// Calls `fill` on a file without a name, which then takes the place of what `path` leads to. A
/// device or a FIFO is written directly.
pub fn write<T>(path: &Path, fill: impl FnOnce(&File) -> io::Result<T>) -> io::Result<T> {
    // Opening it leaves permissions, and which links may be followed, to the kernel.
    let old = match File::options().write(true).open(path) {
        Ok(file) if !file.metadata()?.is_file() => return fill(&file),
        Ok(file) => Some(file),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(error),
    };
    let target = target_of(path);
    let beside = target.as_deref().map(tmpfile_beside);
    let new = match beside {
        Some(Ok(file)) => file,
        Some(Err(error)) if old.is_none() => return Err(error),
        _ => tempfile::tempfile()?,
    };
    let result = fill(&new)?;
    let Some(old) = old else {
        // Only the kernel may follow a dangling link, since it checks whether that is allowed.
        if path.is_symlink() || rename(&new, path).is_err() {
            overwrite(&new, &File::create(path)?)?;
        }
        return Ok(result);
    };
    // Some file systems report that they are full only on a sync.
    new.sync_data()?;
    let status = old.metadata()?;
    let is_replaced = target.is_some_and(|target| {
        is_only_link(&target, &status)
            && fchown(&new, Some(status.uid()), Some(status.gid())).is_ok()
            && new.set_permissions(status.permissions()).is_ok()
            && attributes(&old).is_ok_and(|old| attributes(&new) == Ok(old))
            && rename(&new, &target).is_ok()
    });
    if !is_replaced {
        overwrite(&new, &old)?;
    }
    Ok(result)
}

/// Where the links at `path` end; `None` if at an open descriptor, as those of /dev/stdout do.
fn target_of(path: &Path) -> Option<PathBuf> {
    const MAX_LINKS: usize = 40;
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_LINKS {
        let Ok(link) = fs::read_link(&path) else {
            return Some(path);
        };
        let directory = path.parent()?.canonicalize().ok()?;
        path = (!directory.starts_with("/proc")).then(|| directory.join(link))?;
    }
    None
}

fn is_only_link(path: &Path, file: &Metadata) -> bool {
    let is_same_file = |found: Metadata| (found.dev(), found.ino()) == (file.dev(), file.ino());
    file.nlink() == 1 && path.symlink_metadata().is_ok_and(is_same_file)
}

/// The extended attributes, among them the ACL, which a new file may inherit from its directory.
fn attributes(file: &File) -> Result<BTreeMap<Vec<u8>, Vec<u8>>, Errno> {
    /// The kernel's limit for the list, and for each value.
    const MAX_SIZE: usize = 64 << 10;
    let (mut names, mut value) = (vec![0u8; MAX_SIZE], vec![0u8; MAX_SIZE]);
    let size = match flistxattr(file, &mut names[..]) {
        Err(Errno::NOTSUP) => 0,
        size => size?,
    };
    let names = names[..size].split(|&byte| byte == 0);
    let read = |name: &[u8]| {
        let size = fgetxattr(file, name, &mut value[..])?;
        Ok((name.to_vec(), value[..size].to_vec()))
    };
    names.filter(|name| !name.is_empty()).map(read).collect()
}

/// An unnamed file in the directory of `path`. It vanishes even if we are killed.
fn tmpfile_beside(path: &Path) -> io::Result<File> {
    let directory = path.parent().unwrap_or(path);
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_TMPFILE);
    match options.open(directory) {
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            tempfile::tempfile_in(directory)
        }
        result => result,
    }
}

fn rename(unnamed: &File, to: &Path) -> io::Result<()> {
    let from = format!("/proc/self/fd/{}", unnamed.as_raw_fd());
    let link = |name: &Path| Ok(linkat(CWD, &from, CWD, name, AtFlags::SYMLINK_FOLLOW)?);
    let to = std::path::absolute(to)?;
    let named = tempfile::Builder::new()
        .prefix(".prec")
        .make_in(to.parent().unwrap_or(&to), link)?;
    Ok(named.into_temp_path().persist(&to)?)
}

/// For a file that must stay the same inode: a hard link, a mount point, another user's, or one with
/// attributes of its own. The part beyond its old end is written first, so that a full disk is
/// found before any old byte changes.
fn overwrite(mut new: &File, mut old: &File) -> io::Result<()> {
    let (new_size, old_size) = (new.metadata()?.len(), old.metadata()?.len());
    let mut copy = |start: u64, size: u64| {
        new.seek(SeekFrom::Start(start))?;
        old.seek(SeekFrom::Start(start))?;
        io::copy(&mut new.take(size), &mut old).and_then(|_| old.sync_data())
    };
    match copy(old_size, u64::MAX) {
        Ok(()) => copy(0, old_size).and_then(|()| old.set_len(new_size)),
        Err(error) => old.set_len(old_size).and(Err(error)),
    }
}
