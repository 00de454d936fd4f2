//! Keeps the JIT files of processes in containers.
//!
//! A runtime writes /tmp/perf-PID.map and jit-PID.dump in its own filesystem and under the pid of
//! its own namespace. Readers look on the host, under the recorded pid, when the container is gone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use rustix::fs::{Mode, OFlags, Stat};

use crate::cache::replace_file;
use crate::open::{Located, directory_of_process};
use crate::process::{own_pid, user_of};
use crate::{Cache, MappedFile, StoreError};

/// Each process costs at most two descriptors.
const MAX_HELD: usize = 128;
const MAX_DUMP: u64 = 1 << 30;
/// Less, since /tmp is often memory.
const MAX_MAP: u64 = 256 << 20;
const DUMP_MAGIC: u32 = 0x4a69_5444;

/// Holds on to the JIT files of running processes, and copies them to where readers will look.
///
/// A map file goes to /tmp/perf-PID.map, the only place where perf reads it; a jitdump goes into
/// the cache. Files that are in the right place already are left alone.
///
/// It copies on the caller's thread. [`CacheWriter`](crate::CacheWriter) does so in the background.
#[derive(Debug)]
pub struct JitKeeper {
    cache: Cache,
    tracker: JitTracker,
}

/// The JIT files of running processes, held open. It copies nothing, so all of its calls are quick.
#[derive(Debug, Default)]
pub(crate) struct JitTracker {
    /// `None` for a process whose map file is in the right place, or out of reach.
    maps: FxHashMap<u32, Option<MapFile>>,
    dumps: FxHashMap<u32, Dump>,
    failures: Vec<(u32, StoreError)>,
}

/// A file that is ready to be copied.
#[derive(Debug)]
pub(crate) enum JitFile {
    Map(Arc<File>),
    Dump(Dump),
}

#[derive(Debug)]
enum MapFile {
    /// The JVM, for one, writes its map only on request or at exit.
    Awaited {
        tmp: OwnedFd,
        name: PathBuf,
        user: u32,
    },
    Open(Arc<File>),
}

#[derive(Clone, Debug)]
pub(crate) struct Dump {
    file: Arc<File>,
    /// The directory of the copy, relative to the cache.
    dir: PathBuf,
}

impl JitKeeper {
    /// A keeper whose copies count against the budget of `cache`.
    pub fn new(cache: Cache) -> Self {
        let tracker = JitTracker::default();
        Self { cache, tracker }
    }

    /// Call this when `pid` maps anonymous code. Repeated calls are cheap.
    pub fn saw_code(&mut self, pid: u32) {
        self.tracker.saw_code(pid);
    }

    /// Call this when `pid` maps a `jit-N.dump`. If readers will not find it at that path, this
    /// returns the path of the future copy, which the recording should give in its place.
    pub fn saw_dump(&mut self, pid: u32, path: &Path) -> Option<PathBuf> {
        self.tracker.saw_dump(pid, path, &self.cache)
    }

    /// Call this when the last thread of `pid` has exited: its files are copied and closed.
    pub fn exited(&mut self, pid: u32) {
        for file in self.tracker.remove(pid) {
            if let Err(error) = file.copy(pid, &self.cache) {
                self.tracker.fail(pid, error);
            }
        }
    }

    /// Copies the files of the remaining processes. Returns the pids whose files were lost, and why.
    pub fn finish(mut self) -> Vec<(u32, StoreError)> {
        for pid in self.tracker.pids() {
            self.exited(pid);
        }
        self.tracker.failures
    }
}

impl JitTracker {
    pub fn saw_code(&mut self, pid: u32) {
        if let Some(known) = self.maps.get_mut(&pid) {
            *known = known.take().map(MapFile::try_open);
            return;
        }
        let mut map = MapFile::of_process(pid);
        if map.is_some() && self.maps.values().flatten().count() >= MAX_HELD {
            self.fail(pid, too_many());
            map = None;
        }
        self.maps.insert(pid, map.map(MapFile::try_open));
    }

    pub fn saw_dump(&mut self, pid: u32, path: &Path, cache: &Cache) -> Option<PathBuf> {
        let name = format!("jit-{pid}.dump");
        if !self.dumps.contains_key(&pid) {
            let dir = directory_of_process(pid, path.parent()?).ok()?;
            let located = Located::inside(dir, path.file_name()?.as_ref()).ok()?;
            if path.ends_with(&name) && is_at(&located.stat, path) {
                return None;
            }
            if self.dumps.len() >= MAX_HELD {
                self.fail(pid, too_many());
                return None;
            }
            // Pids are reused, and `perf inject` fills the directory with its own files.
            let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
            let dir = format!("[jit]/{}-{pid}", now.as_secs()).into();
            let file = open_for(&located, user_of(pid)?)?;
            self.dumps.insert(pid, Dump { file, dir });
        }
        let copy = cache.root().join(&self.dumps[&pid].dir).join(name);
        std::path::absolute(copy).ok()
    }

    /// The files of `pid`, which stay tracked.
    pub fn files(&mut self, pid: u32) -> Vec<JitFile> {
        let map = self.maps.get_mut(&pid).and_then(|known| {
            *known = known.take().map(MapFile::try_open);
            match known {
                Some(MapFile::Open(file)) => Some(JitFile::Map(file.clone())),
                _ => None,
            }
        });
        let dump = self.dumps.get(&pid).cloned().map(JitFile::Dump);
        map.into_iter().chain(dump).collect()
    }

    /// Forgets `pid`, and returns its files.
    pub fn remove(&mut self, pid: u32) -> Vec<JitFile> {
        let files = self.files(pid);
        self.maps.remove(&pid);
        self.dumps.remove(&pid);
        files
    }

    /// The tracked processes.
    pub fn pids(&self) -> BTreeSet<u32> {
        self.maps.keys().chain(self.dumps.keys()).copied().collect()
    }

    pub fn fail(&mut self, pid: u32, error: StoreError) {
        const MAX_FAILURES: usize = 1024;
        // A copy that fails at one checkpoint fails at the next.
        let is_same = |it: &(u32, StoreError)| it.0 == pid && it.1.to_string() == error.to_string();
        if self.failures.len() < MAX_FAILURES && !self.failures.iter().any(is_same) {
            self.failures.push((pid, error));
        }
    }

    pub fn failures(&self) -> &[(u32, StoreError)] {
        &self.failures
    }
}

impl JitFile {
    pub fn copy(&self, pid: u32, cache: &Cache) -> Result<(), StoreError> {
        match self {
            Self::Map(file) => copy_map(pid, file, cache),
            Self::Dump(dump) => copy_dump(pid, dump, cache),
        }
    }
}

fn copy_map(pid: u32, file: &File, cache: &Cache) -> Result<(), StoreError> {
    let text = contents(file, MAX_MAP)?;
    let name = format!("perf-{pid}.map");
    cache.reserve_version("/tmp".as_ref(), name.as_ref(), text.as_ref().len() as u64)?;
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let tmp = rustix::fs::open("/tmp", flags, Mode::empty()).map_err(io::Error::from)?;
    replace_file(&tmp, name.as_ref(), |copy| {
        Ok(copy.write_all(text.as_ref())?)
    })
}

fn copy_dump(pid: u32, dump: &Dump, cache: &Cache) -> Result<(), StoreError> {
    let bytes = contents(&dump.file, MAX_DUMP)?;
    let bytes = bytes.as_ref();
    if !bytes.starts_with(&DUMP_MAGIC.to_ne_bytes()) {
        return Err(io::Error::other("it is not a jitdump").into());
    }
    let dir = cache.make_dirs(&dump.dir)?;
    cache.reserve_version(cache.root(), &dump.dir, bytes.len() as u64)?;
    replace_file(&dir, format!("jit-{pid}.dump").as_ref(), |copy| {
        Ok(write_with_pid(bytes, pid, BufWriter::new(copy))?)
    })
}

fn contents(file: &File, limit: u64) -> Result<MappedFile, StoreError> {
    let contents = MappedFile::map(file)?;
    let fits = contents.as_ref().len() as u64 <= limit;
    fits.then_some(contents).ok_or(StoreError::TooLarge)
}

/// With a bind mount, a process can show us a file that it could not read itself.
fn open_for(file: &Located, user: u32) -> Option<Arc<File>> {
    let is_public = Mode::from_raw_mode(file.stat.st_mode).contains(Mode::ROTH);
    (user == 0 || file.stat.st_uid == user || is_public).then(|| file.open().ok().map(Arc::new))?
}

impl MapFile {
    fn of_process(pid: u32) -> Option<Self> {
        let own_pid = own_pid(pid)?;
        let tmp = directory_of_process(pid, Path::new("/tmp")).ok()?;
        let in_place = own_pid == pid && is_at(&rustix::fs::fstat(&tmp).ok()?, Path::new("/tmp"));
        let name = format!("perf-{own_pid}.map").into();
        let user = user_of(pid)?;
        (!in_place).then_some(Self::Awaited { tmp, name, user })
    }

    fn try_open(self) -> Self {
        match &self {
            Self::Awaited { tmp, name, user } => Located::inside(tmp, name)
                .ok()
                .and_then(|located| open_for(&located, *user))
                .map_or(self, Self::Open),
            Self::Open(_) => self,
        }
    }
}

fn is_at(file: &Stat, path: &Path) -> bool {
    rustix::fs::stat(path).is_ok_and(|at| (at.st_dev, at.st_ino) == (file.st_dev, file.st_ino))
}

fn too_many() -> StoreError {
    io::Error::other(format!(
        "more than {MAX_HELD} JIT processes run in containers"
    ))
    .into()
}

/// Copies a jitdump of this machine's byte order, with `pid` for its pids and tids, because
/// `perf inject --jit` maps each function into the process that the dump names.
fn write_with_pid(dump: &[u8], pid: u32, mut out: impl Write) -> io::Result<()> {
    const HEADER_SIZE: usize = 40;
    let word = |at: usize| Some(u32::from_ne_bytes(*dump.get(at..)?.first_chunk()?) as usize);
    let mut done = 0;
    let mut replace = |at: usize| match word(at) {
        Some(_) => {
            out.write_all(&dump[std::mem::replace(&mut done, at + 4)..at])?;
            out.write_all(&pid.to_ne_bytes())
        }
        None => Ok(()),
    };
    replace(20)?;
    let mut at = word(8).map_or(dump.len(), |size| size.max(HEADER_SIZE));
    while let (Some(kind), Some(size @ 16..)) = (word(at), word(at + 4)) {
        if kind <= 1 && size >= 24 {
            replace(at + 16)?;
            replace(at + 20)?;
        }
        at += size;
    }
    out.write_all(&dump[done..])?;
    out.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_differs_only_in_its_pids_wherever_the_dump_is_cut() {
        let dump = |pid: u32| -> Vec<u8> {
            let header = [DUMP_MAGIC, 1, 40, 62, 0, pid, 9, 9, 0, 0];
            let (load, close) = ([0, 28, 9, 9, pid, pid, 7], [3, 16, 9, 9]);
            let words = [&header[..], &load, &close, &load].concat();
            words.into_iter().flat_map(u32::to_ne_bytes).collect()
        };
        for len in (0..=dump(1).len()).step_by(4) {
            let mut copy = Vec::new();
            write_with_pid(&dump(1)[..len], 4321, &mut copy).unwrap();
            assert_eq!(copy, dump(4321)[..len]);
        }
    }
}
