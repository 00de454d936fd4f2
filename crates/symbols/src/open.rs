//! Opens regular files, and nothing else, at paths that others control.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::{FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

/// proc, sysfs, debugfs and tracefs: their regular files act when opened, or map device memory.
const KERNEL_FILESYSTEMS: [u32; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];
/// overlayfs and btrfs: `stat` gives another device number than a mapping record does.
const VIRTUAL_DEVICES: [u32; 2] = [0x794c_7630, 0x9123_683e];

const LOCATE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// Without NONBLOCK, a lease on the file would hold up the open.
const READ: OFlags = OFlags::RDONLY
    .union(OFlags::CLOEXEC)
    .union(OFlags::NONBLOCK)
    .union(OFlags::NOCTTY);

/// A regular file that has been located but not yet opened.
pub(crate) struct Located {
    handle: OwnedFd,
    pub(crate) stat: Stat,
    pub(crate) has_virtual_device: bool,
}

impl Located {
    pub(crate) fn at(path: &Path) -> io::Result<Self> {
        Self::check(rustix::fs::open(path, LOCATE, Mode::empty())?)
    }

    /// Locates `name` in `directory`, unless it is a symbolic link.
    pub(crate) fn inside(directory: impl AsFd, name: &Path) -> io::Result<Self> {
        let flags = LOCATE | OFlags::NOFOLLOW;
        Self::check(rustix::fs::openat(directory, name, flags, Mode::empty())?)
    }

    fn check(handle: OwnedFd) -> io::Result<Self> {
        let stat = rustix::fs::fstat(&handle)?;
        let not_regular = || io::Error::new(io::ErrorKind::InvalidInput, "not a regular file");
        if FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
            return Err(not_regular());
        }
        let filesystem = rustix::fs::fstatfs(&handle)?.f_type as u32;
        if KERNEL_FILESYSTEMS.contains(&filesystem) {
            return Err(not_regular());
        }
        Ok(Self {
            handle,
            stat,
            has_virtual_device: VIRTUAL_DEVICES.contains(&filesystem),
        })
    }

    /// Opens the very file that was located, whatever has become of its path.
    pub(crate) fn open(&self) -> io::Result<File> {
        let link = format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        match rustix::fs::open(link, READ, Mode::empty()) {
            Ok(file) => Ok(file.into()),
            Err(Errno::NOENT) => Err(io::Error::other("/proc is not mounted")),
            Err(error) => Err(error.into()),
        }
    }
}

/// What tells apart the files that had one inode number in turn.
#[allow(unsafe_code)]
pub(crate) fn generation(file: &File) -> Option<u32> {
    // Filesystems write an int here, although the request is declared with a long.
    let mut words = [0u32; 2];
    // SAFETY: the descriptor is open, and the request writes at most a long.
    let status = unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut words) };
    (status == 0).then_some(words[0])
}

/// Reads a whole regular file of at most `limit` bytes.
pub(crate) fn read_regular(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    read_bounded(Located::at(path)?.open()?, limit)
}

pub(crate) fn read_bounded(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    Ok(bytes)
}

/// Locates a directory as process `pid` sees it: absolute links stay inside its root.
pub(crate) fn directory_of_process(pid: u32, path: &Path) -> io::Result<OwnedFd> {
    let flags = LOCATE | OFlags::DIRECTORY;
    let root = rustix::fs::open(format!("/proc/{pid}/root"), flags, Mode::empty())?;
    match rustix::fs::openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT) {
        // openat2 came with Linux 5.6, and some seccomp profiles refuse it. Follow no link then.
        Err(Errno::NOSYS | Errno::PERM) => plain_components(path).try_fold(root, |parent, name| {
            let flags = flags | OFlags::NOFOLLOW;
            Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
        }),
        result => Ok(result?),
    }
}

/// The names in `path`, without the root, `.` and `..`.
pub(crate) fn plain_components(path: &Path) -> impl Iterator<Item = &OsStr> {
    path.components().filter_map(|component| match component {
        std::path::Component::Normal(name) => Some(name),
        _ => None,
    })
}

/// `path`, taken as relative to `root`.
pub(crate) fn under(root: &Path, path: &Path) -> std::path::PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

/// A mapping's name without the kernel's remark that the file was unlinked.
pub(crate) fn without_deleted(path: &Path) -> &Path {
    let name = path.as_os_str().as_bytes();
    Path::new(OsStr::from_bytes(
        name.strip_suffix(b" (deleted)").unwrap_or(name),
    ))
}
