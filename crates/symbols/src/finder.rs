//! Finds the file behind a mapping.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use crate::checksum::{Checksum, Checksums, version};
use crate::kept::Key;
use crate::names::NameCache;
use crate::open::{Located, generation, under, without_deleted};
use crate::{Binary, BuildId, Cache, Debuginfod, MappedFile, Missing, Origin, vdso};

/// A file as a mapping record identifies it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    /// The major number of its device.
    pub major: u32,
    /// The minor number of its device.
    pub minor: u32,
    /// Its inode number.
    pub number: u64,
    /// Tells apart files that had the same inode number in turn. Zero if unknown.
    ///
    /// prec records [`Binary::checksum`] here, which then decides alone, as a build id does.
    pub generation: u64,
}

impl Inode {
    /// The generation to record after [`Missing::Changed`]. No file matches it.
    pub const OVERWRITTEN: u64 = Checksum::UNKNOWN.0;
}

/// What is known about a mapped file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Wanted<'a> {
    /// The name in the mapping record.
    pub path: &'a Path,
    /// When known, it alone decides whether a file is the right one.
    pub build_id: Option<BuildId>,
    /// Decides when there is no build id.
    pub inode: Option<Inode>,
    /// The addresses of the mapping.
    pub range: Option<Range<u64>>,
    /// A process on this machine that made the mapping and may still have it.
    pub live_pid: Option<u32>,
    /// When the mapping was made, or some later time. An inode written since is refused.
    pub mapped_at: Option<SystemTime>,
}

impl<'a> Wanted<'a> {
    /// A file of which only the recorded name is known so far.
    pub fn new(path: &'a Path) -> Self {
        Self {
            path,
            build_id: None,
            inode: None,
            range: None,
            live_pid: None,
            mapped_at: None,
        }
    }

    pub(crate) fn checksum(&self) -> Option<Checksum> {
        Checksum::in_generation(self.inode?.generation)
    }

    /// The link under /proc that exists for as long as the live process has the mapping.
    fn map_file(&self) -> Option<PathBuf> {
        let (pid, Range { start, end }) = (self.live_pid?, self.range.as_ref()?);
        Some(format!("/proc/{pid}/map_files/{start:x}-{end:x}").into())
    }
}

/// Knows the places where binaries and debug files may be. It uses the network only if given
/// a [`Debuginfod`].
#[derive(Clone, Debug)]
pub struct Finder {
    symfs: Option<PathBuf>,
    caches: Vec<Cache>,
    debug_dirs: Vec<PathBuf>,
    debuginfod: Option<Debuginfod>,
    same_kernel: bool,
    recording_end: Option<SystemTime>,
    is_undated: bool,
    checksums: Arc<Checksums>,
    pub(crate) name_cache: Option<NameCache>,
    own_vdso: OnceLock<Option<Binary>>,
    /// The vdso of 32-bit processes, remembered for those that exit before they can be read.
    compat_vdso: OnceLock<Binary>,
}

impl Default for Finder {
    fn default() -> Self {
        Self::new()
    }
}

impl Finder {
    /// Looks at recorded paths, in the user's build-id cache and in /usr/lib/debug.
    pub fn new() -> Self {
        Self {
            symfs: None,
            caches: Cache::of_user().into_iter().collect(),
            debug_dirs: vec!["/usr/lib/debug".into()],
            debuginfod: None,
            same_kernel: false,
            recording_end: None,
            is_undated: false,
            checksums: Arc::default(),
            name_cache: None,
            own_vdso: OnceLock::new(),
            compat_vdso: OnceLock::new(),
        }
    }

    /// Looks under `root` first, for paths, `.debug` (a cache) and `usr/lib/debug`.
    ///
    /// Outside it, only a file with the recorded build id is then accepted.
    pub fn with_symfs(mut self, root: impl Into<PathBuf>) -> Self {
        let root = root.into();
        self.caches.insert(0, Cache::new(root.join(".debug")));
        self.debug_dirs.insert(0, root.join("usr/lib/debug"));
        self.symfs = Some(root);
        self
    }

    /// Looks in `cache` before the other caches.
    pub fn with_cache(mut self, cache: Cache) -> Self {
        self.caches.insert(0, cache);
        self
    }

    /// Looks in `dir`, which is laid out like /usr/lib/debug, before the other debug directories.
    pub fn with_debug_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.debug_dirs.insert(0, dir.into());
        self
    }

    /// Asks `servers` for what is nowhere on this machine. That can take minutes.
    pub fn with_debuginfod(mut self, servers: Debuginfod) -> Self {
        self.debuginfod = Some(servers);
        self
    }

    /// Says that the recording comes from the running kernel, so that our own vdso can replace one
    /// whose build id was not recorded.
    pub fn with_same_kernel(mut self, same: bool) -> Self {
        self.same_kernel = same;
        self
    }

    /// Says that the recording was over by `time`, such as when its file was last written. It
    /// dates the mappings of a recording that has no wall clock, as perf's by default have not.
    pub fn with_recording_end(mut self, time: SystemTime) -> Self {
        self.recording_end = Some(time);
        self
    }

    /// Says that mappings may be much older than their dates, as in a copy of a recording that had
    /// none. A file that is known only by its inode then has a [`Binary::doubt`].
    pub fn with_undated(mut self, is_undated: bool) -> Self {
        self.is_undated = is_undated;
        self
    }

    /// Remembers names in `cache`.
    #[doc(hidden)]
    pub fn with_name_cache(mut self, cache: NameCache) -> Self {
        self.name_cache = Some(cache);
        self
    }

    /// What [`with_recording_end`](Self::with_recording_end) was given.
    pub fn recording_end(&self) -> Option<SystemTime> {
        self.recording_end
    }

    /// Finds the file that was mapped, or else says why the first candidate was refused.
    pub fn find(&self, wanted: &Wanted<'_>) -> Result<Binary, Missing> {
        if wanted.path == Path::new(vdso::NAME) {
            return self.find_vdso(wanted);
        }
        if wanted.checksum() == Some(Checksum::UNKNOWN) {
            return Err(Missing::Changed);
        }
        let mut why = Missing::NotFound;
        let path = without_deleted(wanted.path);
        for link in wanted
            .live_pid
            .into_iter()
            .flat_map(|pid| process_paths(pid, wanted))
        {
            match self.load(&link, Origin::Process, wanted, Check::Inode) {
                Ok(binary) => return Ok(binary),
                // This is the very inode, so the process's descriptors need no search.
                Err(error @ (Missing::NotElf | Missing::Changed))
                    if wanted.inode.is_some() && wanted.build_id.is_none() =>
                {
                    return Err(error);
                }
                // Ordinary users may not open map_files, which says nothing about the file.
                Err(_) => {}
            }
        }
        let mut attempt = |path: &Path, check| match self.load(path, Origin::Path, wanted, check) {
            Ok(binary) => Some(binary),
            Err(error) => {
                if why == Missing::NotFound {
                    why = error;
                }
                None
            }
        };
        self.symfs
            .as_ref()
            .and_then(|root| {
                // Like perf, accept a flat directory of binaries too, but only by build id.
                let flat = wanted.build_id.and(path.file_name());
                std::iter::once(under(root, path))
                    .chain(flat.map(|name| root.join(name)))
                    .find_map(|path| attempt(&path, Check::Nothing))
            })
            .or_else(|| {
                let allowed = self.symfs.is_none() || wanted.build_id.is_some();
                (allowed && path.is_absolute()).then(|| attempt(path, Check::InodeAndDevice))?
            })
            .or_else(|| self.by_build_id(wanted.build_id?))
            .or_else(|| self.by_checksum(wanted))
            .or_else(|| self.download(wanted.build_id?, "executable"))
            .ok_or(why)
    }

    fn load(
        &self,
        path: &Path,
        origin: Origin,
        wanted: &Wanted<'_>,
        check: Check,
    ) -> Result<Binary, Missing> {
        let located = Located::at(path)?;
        let recorded = wanted.checksum();
        let by_inode = wanted.build_id.is_none() && recorded.is_none() && check != Check::Nothing;
        let inode = wanted.inode.filter(|id| by_inode && id.number != 0);
        if inode.is_some_and(|id| !is_same_inode(&located, id, check)) {
            return Err(Missing::Replaced);
        }
        let file = located.open()?;
        // ext4 hands a deleted file's number to the next one, such as the same program linked again.
        if let Some(id) = inode.filter(|id| id.generation != 0 && !located.has_virtual_device)
            && generation(&file).is_some_and(|found| found != id.generation as u32)
        {
            return Err(Missing::Replaced);
        }
        let mut binary = Binary::new(MappedFile::map(&file)?, path, origin)?;
        if let Some(id) = wanted.build_id {
            return binary.of_build(id);
        }
        let is_to_record = wanted.live_pid.is_some() && binary.build_id().is_none();
        let checksum = (is_to_record || recorded.is_some())
            .then(|| self.checksums.of(&file, &located.stat, binary.bytes()))
            .flatten();
        binary.checksum = checksum.map(|it| (it, version(&located.stat)));
        match (recorded, checksum) {
            (Some(recorded), Some(found)) if recorded == found => Ok(binary),
            (Some(recorded), Some(found))
                if check == Check::Nothing && recorded.differs_only_by_strip(found) =>
            {
                Ok(binary)
            }
            (Some(_), _) => Err(Missing::OtherContents),
            // The times are read last, so that they cover a write while the checksum was taken.
            _ if inode.is_some() => self.if_unchanged(binary, &file, wanted),
            _ => Ok(binary),
        }
    }

    /// Judges by its times whether `file`, the inode that was mapped, still has the same contents.
    fn if_unchanged(
        &self,
        mut binary: Binary,
        file: &File,
        wanted: &Wanted<'_>,
    ) -> Result<Binary, Missing> {
        let status = file.metadata()?;
        // A time in the future comes from a file server with another clock.
        let is_since =
            |time| (wanted.mapped_at).is_some_and(|at| (at..SystemTime::now()).contains(&time));
        let ctime = Duration::new(status.ctime().max(0) as u64, status.ctime_nsec() as u32);
        let ctime = SystemTime::UNIX_EPOCH.checked_add(ctime);
        if ctime.is_some_and(is_since) {
            // `cp -p` sets the modification time back, and so looks like chmod, link or rename.
            // Those are far more common, and programs unlink a library that they have loaded.
            let is_trusted = binary.build_id().is_some()
                || status.nlink() == 0
                || wanted.map_file().is_some_and(|link| link.is_symlink());
            if !is_trusted || status.modified().is_ok_and(is_since) {
                return Err(Missing::Changed);
            }
            binary.doubt = Some("the file's status has changed since, as by chmod or cp -p");
        } else if wanted.mapped_at.is_none() || self.is_undated {
            binary.doubt = Some("the recording came through a pipe without a date");
        }
        Ok(binary)
    }

    /// Whether the inode of `binary` is at `path` and has been given other contents, which
    /// [`Binary::bytes`] then shows. It is known only for one that has a [`Binary::checksum`].
    pub fn is_overwritten(&self, binary: &Binary, path: &Path) -> bool {
        let Some((checksum, then)) = binary.checksum else {
            return false;
        };
        let differs = |now: [u64; 5]| now[..2] == then[..2] && now != then;
        if !rustix::fs::stat(path).is_ok_and(|stat| differs(version(&stat))) {
            return false;
        }
        // `touch` and `chmod` change the times too.
        let now = || {
            let located = Located::at(path).ok()?;
            let file = located.open().ok()?;
            let bytes = MappedFile::map(&file).ok()?;
            Some(self.checksums.of(&file, &located.stat, bytes.as_ref()))
        };
        now().is_some_and(|now| now != Some(checksum))
    }

    fn by_build_id(&self, id: BuildId) -> Option<Binary> {
        let cached = self.cached(id, "elf").map(|path| (path, Origin::Cache));
        let linked = self.in_debug_dirs(id, "");
        let found = cached
            .chain(linked.map(|path| (path, Origin::DebugDirectory)))
            .find_map(|(path, origin)| Binary::open(&path, origin).ok()?.of_build(id).ok())?;
        (self.caches.iter()).for_each(|it| it.mark_used(Key::Build(id)));
        Some(found)
    }

    fn by_checksum(&self, wanted: &Wanted<'_>) -> Option<Binary> {
        let checksum = wanted.checksum().filter(|_| wanted.build_id.is_none())?;
        let key = Key::Checksum(checksum.0);
        self.caches.iter().find_map(|cache| {
            let path = cache.directory_of(key).join("elf");
            let found = self.load(&path, Origin::Cache, wanted, Check::Inode).ok()?;
            cache.mark_used(key);
            Some(found)
        })
    }

    fn find_vdso(&self, wanted: &Wanted<'_>) -> Result<Binary, Missing> {
        let native = wanted.range.as_ref().is_none_or(vdso::is_native);
        let accept = |binary: &Binary| match wanted.build_id {
            Some(id) => binary.build_id() == Some(id),
            None => true,
        };
        let trusted = wanted.live_pid.is_some() || self.same_kernel;
        if native
            && (trusted || wanted.build_id.is_some())
            && let Some(own) = self.own_vdso.get_or_init(vdso::own)
            && accept(own)
        {
            return Ok(own.clone());
        }
        if let (Some(pid), Some(range)) = (wanted.live_pid, &wanted.range) {
            let read = vdso::of_process(pid, range).ok();
            if let Some(binary) = read.or_else(|| self.compat_vdso.get().cloned())
                && accept(&binary)
            {
                self.compat_vdso.get_or_init(|| binary.clone());
                return Ok(binary);
            }
        }
        let id = wanted.build_id.ok_or(Missing::NotFound)?;
        self.cached(id, "vdso")
            .find_map(|path| Binary::open(&path, Origin::Cache).ok()?.of_build(id).ok())
            // One recorded id stands for every "[vdso]", so it may be that of the other word size.
            .filter(|binary| {
                let is_64 = binary.bytes().get(4) == Some(&2);
                (wanted.range.as_ref()).is_none_or(|r| is_64 == (r.start > u64::from(u32::MAX)))
            })
            .ok_or(Missing::NotFound)
    }

    /// Where the caches would keep the file `name` of a build.
    pub(crate) fn cached(&self, id: BuildId, name: &str) -> impl Iterator<Item = PathBuf> {
        self.caches.iter().flat_map(move |c| c.candidates(id, name))
    }

    pub(crate) fn in_debug_dirs(&self, id: BuildId, suffix: &str) -> impl Iterator<Item = PathBuf> {
        self.debug_dirs.iter().flat_map(move |dir| {
            id.hex_names()
                .map(move |hex| dir.join(format!(".build-id/{}/{}{suffix}", &hex[..2], &hex[2..])))
        })
    }

    pub(crate) fn download(&self, id: BuildId, kind: &str) -> Option<Binary> {
        self.debuginfod.as_ref()?.fetch(id, kind)
    }

    pub(crate) fn debug_dirs(&self) -> &[PathBuf] {
        &self.debug_dirs
    }

    pub(crate) fn symfs(&self) -> Option<&Path> {
        self.symfs.as_deref()
    }
}

/// How a file is checked when no build id is known.
#[derive(Clone, Copy, PartialEq)]
enum Check {
    /// The user chose the file.
    Nothing,
    /// The path goes through the process, so it is on the right filesystem.
    Inode,
    InodeAndDevice,
}

fn is_same_inode(file: &Located, id: Inode, check: Check) -> bool {
    if file.has_virtual_device {
        // overlayfs with xino puts the number of the layer into the high bits.
        return file.stat.st_ino as u32 == id.number as u32;
    }
    let same_device = file.stat.st_dev == rustix::fs::makedev(id.major, id.minor);
    file.stat.st_ino == id.number && (same_device || check == Check::Inode)
}

/// The paths under /proc that may lead to a mapped file, the most reliable first.
fn process_paths<'a>(pid: u32, wanted: &'a Wanted<'_>) -> impl Iterator<Item = PathBuf> + 'a {
    const MAX_DESCRIPTORS: usize = 4096;
    let proc = PathBuf::from(format!("/proc/{pid}"));
    let rooted = under(&proc.join("root"), without_deleted(wanted.path));
    // The kernel names a file the same way in a mapping and in these links.
    let is_wanted = |link: &PathBuf| {
        std::fs::read_link(link)
            .is_ok_and(|to| without_deleted(&to) == without_deleted(wanted.path))
    };
    let exe = proc.join("exe");
    let descriptors = std::iter::once(proc.join("fd"))
        .flat_map(std::fs::read_dir)
        .flatten()
        .take(MAX_DESCRIPTORS)
        .filter_map(|entry| Some(entry.ok()?.path()));
    let links = std::iter::once(exe).chain(descriptors).filter(is_wanted);
    // The process may have run another program since, or mapped something else at this range.
    let checkable = wanted.build_id.is_some() || wanted.inode.is_some();
    let mapped = wanted
        .map_file()
        .filter(|link| checkable || is_wanted(link));
    mapped.into_iter().chain([rooted]).chain(links)
}
