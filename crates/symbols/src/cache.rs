//! perf's build-id cache.
//!
//! A file recorded as PATH lives at `PATH/ID/elf` under the cache (`vdso` and `kallsyms` for those
//! two), and is found through the link `.build-id/XX/REST` to its directory.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};

use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;

use crate::kallsyms::Kallsyms;
use crate::kept::Kept;
use crate::open::{plain_components, read_regular, without_deleted};
use crate::{Binary, BuildId, Origin, SymbolFile, kernel, vdso};

const KERNEL: &str = "[kernel.kallsyms]";
/// Beside `kallsyms`: the boot and the modules that the copy describes.
const LAYOUT: &str = "layout";
/// Beside `kallsyms` too: what tells it from that of another build, as 8 little-endian bytes.
const CHECKSUM: &str = "checksum";
/// Far more than the JIT files that are kept at one time.
const MAX_VERSIONS: usize = 16_384;

/// Why something was not put into the cache.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// The cache is indexed by build id.
    #[error("it has no build id (link it with -Wl,--build-id)")]
    NoBuildId,
    /// The file was truncated while in use.
    #[error("it was truncated while in use")]
    Damaged,
    /// The copy would pass [`Cache::BUDGET`] or the cache's size, or nearly fill the disk.
    #[error("it is too large for the space left in the build-id cache")]
    TooLarge,
    /// The limit on the cache's size cannot be read.
    #[error("PREC_CACHE_SIZE is not a size such as 500M or 20G")]
    BadLimit,
    /// Reading or writing failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A build-id cache in perf's layout. Clones share one budget.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
    written: Arc<AtomicU64>,
    /// What was charged for each file that is replaced as it grows.
    versions: Arc<Mutex<FxHashMap<PathBuf, u64>>>,
    pub(crate) kept: Arc<Kept>,
}

impl Cache {
    /// The most bytes that one `Cache` value adds, since profiled processes choose what is copied.
    pub const BUDGET: u64 = 4 << 30;
    /// A copy never takes the last of the disk, which the recording may need.
    const MIN_FREE_SPACE: u64 = 64 << 20;

    /// The cache at `root`, which is created by the first store.
    pub fn new(root: impl Into<PathBuf>) -> Self {
        Self {
            root: root.into(),
            written: Arc::default(),
            versions: Arc::default(),
            kept: Arc::default(),
        }
    }

    /// The cache that perf uses: `$PERF_BUILDID_DIR`, or else `~/.debug`.
    pub fn of_user() -> Option<Self> {
        let var = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let home = || Some(Path::new(&var("HOME")?).join(".debug"));
        let root = var("PERF_BUILDID_DIR").map(PathBuf::from).or_else(home)?;
        Some(Self::new(root))
    }

    /// The cache's directory.
    pub fn root(&self) -> &Path {
        &self.root
    }

    pub(crate) fn candidates(&self, id: BuildId, name: &str) -> impl Iterator<Item = PathBuf> {
        id.hex_names().flat_map(move |hex| {
            let link = self.link(&hex);
            // Before Linux 4.8, perf made the link point at the file itself.
            let old = (name != "debug").then(|| link.clone());
            std::iter::once(link.join(name)).chain(old)
        })
    }

    pub(crate) fn link(&self, hex: &str) -> PathBuf {
        self.root.join(".build-id").join(&hex[..2]).join(&hex[2..])
    }

    /// Keeps a copy of a binary or vdso that was mapped as `recorded_path`, unless the cache has
    /// this build already. Returns the path of the copy.
    pub fn store(&self, recorded_path: &Path, binary: &Binary) -> Result<PathBuf, StoreError> {
        let is_vdso = recorded_path == Path::new(vdso::NAME);
        self.store_elf(recorded_path, binary, if is_vdso { "vdso" } else { "elf" })
    }

    /// Like [`store`](Self::store), for the debug file of the binary mapped as `recorded_path`.
    pub fn store_debug(&self, recorded_path: &Path, debug: &Binary) -> Result<PathBuf, StoreError> {
        self.store_elf(recorded_path, debug, "debug")
    }

    fn store_elf(&self, path: &Path, binary: &Binary, name: &str) -> Result<PathBuf, StoreError> {
        let id = binary.build_id().ok_or(StoreError::NoBuildId)?;
        let copy = self.link(&id.to_string()).join(name);
        if !self.has(id, name) {
            self.reserve(binary.bytes().len() as u64)?;
            self.put(path, (id, name), binary)?;
        }
        Ok(copy)
    }

    pub(crate) fn has(&self, id: BuildId, name: &str) -> bool {
        let copy = self.link(&id.to_string()).join(name);
        Binary::open(&copy, Origin::Cache).is_ok_and(|old| old.build_id() == Some(id))
    }

    /// Makes `binary` the file `name` of the build `id`, which was mapped as `path`.
    pub(crate) fn put(
        &self,
        path: &Path,
        (id, name): (BuildId, &str),
        binary: &Binary,
    ) -> Result<(), StoreError> {
        let (entry, relative) = self.make_entry(path, id)?;
        copy_into(&entry, name, binary)?;
        Ok(self.make_link(id, &relative)?)
    }

    /// Keeps `file` for the mapping `name`, in place of an earlier one with its build id.
    pub(crate) fn store_symbols(&self, name: &Path, file: &SymbolFile) -> Result<(), StoreError> {
        let bytes = file.to_bytes()?;
        let (entry, relative) = self.make_entry(name, file.id)?;
        self.reserve_version(&self.root, &relative, bytes.len() as u64)?;
        replace_file(&entry, "elf".as_ref(), |copy| copy.write_all(&bytes))?;
        Ok(self.make_link(file.id, &relative)?)
    }

    /// Keeps the running kernel's symbols, and returns the path of the copy.
    ///
    /// Reading them is slow, so nothing is done while the copy is of this boot and these modules.
    pub fn store_kallsyms(&self) -> Result<PathBuf, StoreError> {
        let id = kernel::kernel_build_id().ok_or(StoreError::NoBuildId)?;
        let dir = self.root.join(KERNEL).join(id.to_string());
        let layout = kernel::layout()?;
        let stored = read_regular(&dir.join(LAYOUT), 1 << 20);
        let is_whole = ["kallsyms", CHECKSUM]
            .iter()
            .all(|name| dir.join(name).is_file());
        if stored.is_ok_and(|old| old == layout.as_bytes()) && is_whole {
            return Ok(dir.join("kallsyms"));
        }
        let (layout, text) = kernel::read_until_stable(kernel::layout, kernel::read_kallsyms)?;
        let (entry, _) = self.make_entry(Path::new(KERNEL), id)?;
        let copy = self.store_kallsyms_text(id, &text)?;
        replace_file(&entry, LAYOUT.as_ref(), |f| f.write_all(layout.as_bytes()))?;
        if let Some(checksum) = Kallsyms::parse(text).checksum() {
            replace_file(&entry, CHECKSUM.as_ref(), |f| {
                f.write_all(&checksum.to_le_bytes())
            })?;
        }
        Ok(copy)
    }

    /// What tells the running kernel's symbols from those of another build, if
    /// [`store_kallsyms`](Self::store_kallsyms) has kept them here.
    pub fn kallsyms_checksum(&self) -> Option<u64> {
        let dir = self
            .root
            .join(KERNEL)
            .join(kernel::kernel_build_id()?.to_string());
        let bytes = read_regular(&dir.join(CHECKSUM), 8).ok()?;
        Some(u64::from_le_bytes(bytes.try_into().ok()?))
    }

    /// Keeps `text` as the symbols of the kernel `id`, and returns the path of the copy.
    pub fn store_kallsyms_text(&self, id: BuildId, text: &[u8]) -> Result<PathBuf, StoreError> {
        self.reserve(text.len() as u64)?;
        let (entry, relative) = self.make_entry(Path::new(KERNEL), id)?;
        let _ = rustix::fs::unlinkat(&entry, LAYOUT, AtFlags::empty());
        replace_file(&entry, "kallsyms".as_ref(), |file| file.write_all(text))?;
        self.make_link(id, &relative)?;
        Ok(self.root.join(relative).join("kallsyms"))
    }

    pub(crate) fn reserve(&self, size: u64) -> Result<(), StoreError> {
        std::fs::create_dir_all(&self.root)?;
        Self::check_space(&self.root, size)?;
        self.charge(size)
    }

    /// Reserves room for a copy that replaces any earlier one of `name` under `directory`. Only its
    /// growth is charged, so that a long recording can renew it any number of times.
    pub(crate) fn reserve_version(
        &self,
        directory: &Path,
        name: &Path,
        size: u64,
    ) -> Result<(), StoreError> {
        Self::check_space(directory, size)?;
        let mut versions = self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        // Those of processes that have exited are never renewed. The others are charged once more.
        if versions.len() >= MAX_VERSIONS {
            versions.clear();
        }
        let charged = versions.entry(directory.join(name)).or_default();
        self.charge(size.saturating_sub(*charged))?;
        *charged = size.max(*charged);
        Ok(())
    }

    pub(crate) fn check_space(directory: &Path, size: u64) -> Result<(), StoreError> {
        let disk = rustix::fs::statvfs(directory).map_err(io::Error::from)?;
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        // Some filesystems, such as ramfs, report no size at all.
        if disk.f_blocks != 0 && size.saturating_add(Self::MIN_FREE_SPACE) > free {
            return Err(StoreError::TooLarge);
        }
        Ok(())
    }

    pub(crate) fn charge(&self, size: u64) -> Result<(), StoreError> {
        let add = |sum: u64| sum.checked_add(size).filter(|&sum| sum <= Self::BUDGET);
        let reserved = self.written.fetch_update(Relaxed, Relaxed, add);
        reserved.map(drop).map_err(|_| StoreError::TooLarge)
    }

    /// Makes the directory of a build. Returns it, with its path relative to the root.
    fn make_entry(&self, recorded_path: &Path, id: BuildId) -> io::Result<(OwnedFd, PathBuf)> {
        const MAX_PATH: usize = 1024;
        let make = |parent: &Path| {
            let relative = parent.join(id.to_string());
            Ok((self.make_dirs(&relative)?, relative))
        };
        if recorded_path == Path::new(KERNEL) || recorded_path == Path::new(vdso::NAME) {
            return make(recorded_path);
        }
        let plain: PathBuf = plain_components(without_deleted(recorded_path)).collect();
        let name = plain.as_os_str().as_bytes();
        // Names such as .build-id and [kernel.kallsyms] are the cache's own.
        let usable = !matches!(name.first(), None | Some(b'.' | b'[')) && name.len() <= MAX_PATH;
        match usable.then(|| make(&plain)) {
            Some(Ok(entry)) => Ok(entry),
            _ => make(Path::new("[other]")),
        }
    }

    /// Makes directories under the root without following any link.
    pub(crate) fn make_dirs(&self, relative: &Path) -> io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        std::fs::create_dir_all(&self.root)?;
        let root = rustix::fs::open(&self.root, flags, Mode::empty())?;
        plain_components(relative).try_fold(root, |parent, name| {
            match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o755)) {
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
            let flags = flags | OFlags::NOFOLLOW;
            Ok(rustix::fs::openat(parent, name, flags, Mode::empty())?)
        })
    }

    fn make_link(&self, id: BuildId, entry: &Path) -> io::Result<()> {
        let hex = id.to_string();
        let dir = self.make_dirs(&Path::new(".build-id").join(&hex[..2]))?;
        let temporary = temporary_name();
        rustix::fs::symlinkat(Path::new("../..").join(entry), &dir, &temporary)?;
        rustix::fs::renameat(&dir, &temporary, &dir, &hex[2..]).map_err(|error| {
            let _ = rustix::fs::unlinkat(&dir, &temporary, AtFlags::empty());
            error.into()
        })
    }
}

pub(crate) fn copy_into(dir: &OwnedFd, name: &str, binary: &Binary) -> Result<(), StoreError> {
    replace_file(dir, name.as_ref(), |file| {
        // The kernel answers EFAULT, not SIGBUS, when it is the one to meet a missing page.
        match binary.write_to(&mut *file) {
            Err(e) if Errno::from_io_error(&e) == Some(Errno::FAULT) => Err(StoreError::Damaged),
            Err(error) => Err(error.into()),
            // `cp` over a file rewrites it in place, under our mapping.
            Ok(())
                if binary.is_damaged() || BuildId::of_elf(binary.bytes()) != binary.build_id() =>
            {
                Err(StoreError::Damaged)
            }
            // It tells whether a source file is newer than the build.
            Ok(()) => Ok(binary
                .modified()
                .map_or(Ok(()), |it| file.set_modified(it))?),
        }
    })
}

pub(crate) fn temporary_name() -> String {
    use std::hash::BuildHasher;
    format!(".prec-{:016x}", std::hash::RandomState::new().hash_one(0))
}

/// Puts a new file at `name` in one step, in place of any file or link there. Only its owner can
/// read it, since the source may have been private.
pub(crate) fn replace_file<E: From<io::Error>>(
    dir: &OwnedFd,
    name: &OsStr,
    fill: impl FnOnce(&mut File) -> Result<(), E>,
) -> Result<(), E> {
    let temporary = temporary_name();
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let created = rustix::fs::openat(dir, &temporary, flags, Mode::RUSR | Mode::WUSR);
    let mut file = File::from(created.map_err(io::Error::from)?);
    let result = fill(&mut file).and_then(|()| {
        Ok(rustix::fs::renameat(dir, &temporary, dir, name).map_err(io::Error::from)?)
    });
    if result.is_err() {
        let _ = rustix::fs::unlinkat(dir, &temporary, AtFlags::empty());
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clones_share_one_budget() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path());
        cache.written.store(Cache::BUDGET - 10, Relaxed);
        assert!(cache.clone().reserve(6).is_ok());
        assert!(matches!(cache.reserve(6), Err(StoreError::TooLarge)));
    }

    #[test]
    fn a_copy_that_is_renewed_is_charged_for_its_growth() {
        let dir = tempfile::tempdir().unwrap();
        let cache = Cache::new(dir.path());
        for (name, size) in [("a", 10), ("a", 30), ("a", 20), ("a", 30), ("b", 5)] {
            cache
                .reserve_version(dir.path(), name.as_ref(), size)
                .unwrap();
        }
        assert_eq!(cache.written.load(Relaxed), 35);
    }
}
