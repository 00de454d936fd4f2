//! The files behind mappings: found once, shared by all processes, released when none maps them.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant, SystemTime};

use prec_format::{BuildId, BuildIdEntry, Features, FileId, Mmap, misc};
use prec_runtimes::{Build, Exports};
use prec_symbols::{Binary, CacheWriter, Finder, Inode, Missing};
use prec_unwind::{Code, FileOffset, Module};
use prec_util::time::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::mapped::{BuildIdTable, WallClock, is_anonymous, is_memfd, listed_name, wanted};
use crate::tasks::range_of;
use crate::{Live, Mapping, MissingBinary, Space, Summary};

/// How many unmapped binaries stay cached. Programs such as compilers are run again and again.
const MAX_IDLE: usize = 256;
/// A build machine can run new programs and delete them for days on end.
const MAX_MISSING: usize = 4096;
/// Shorter than the time between two runs of records, so that each run is checked.
const OVERWRITE_CHECK_INTERVAL: Duration = Duration::from_millis(5);

/// What is behind a mapping; `None` for generated code.
pub(crate) type Backing = Option<Arc<Object>>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Key {
    path: Vec<u8>,
    id: FileId,
    /// 32-bit processes have a vdso of their own under the same name.
    is_compat_vdso: bool,
}

/// One mapped file.
pub(crate) struct Object {
    key: Key,
    range: Range<u64>,
    mapped_at: Option<SystemTime>,
    finder: Arc<Finder>,
    binary: OnceLock<Result<Binary, Missing>>,
    module: OnceLock<Result<Arc<Module>, String>>,
    runtime: OnceLock<Option<Arc<dyn Build>>>,
    is_sampled: AtomicBool,
    is_overwritten: AtomicBool,
    is_copy: AtomicBool,
    stacks_cut: AtomicU64,
}

impl Object {
    fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.key.path))
    }

    fn binary(&self, live_pid: Option<u32>) -> &Result<Binary, Missing> {
        self.binary.get_or_init(|| {
            let mut wanted = wanted(&self.key.path, self.key.id);
            wanted.range = Some(self.range.clone());
            wanted.live_pid = live_pid;
            wanted.mapped_at = self.mapped_at;
            self.finder.find(&wanted)
        })
    }

    pub fn found(&self) -> Option<&Binary> {
        self.binary.get()?.as_ref().ok()
    }

    fn module(&self) -> &Result<Arc<Module>, String> {
        self.module.get_or_init(|| {
            let binary = self
                .binary(None)
                .as_ref()
                .map_err(Missing::to_string)?
                .clone();
            let module = Module::new(binary.shared_bytes()).map_err(|error| error.to_string())?;
            let (finder, path) = (self.finder.clone(), self.path().to_owned());
            let debug_file = move || Some(finder.debug_file(&binary, &path)?.shared_bytes());
            Ok(Arc::new(module.with_debug_file(debug_file)))
        })
    }

    /// The language runtime that the file holds, and its bias in the process of `mmap`.
    pub fn runtime(&self, mmap: &Mmap<'_>) -> Option<(Arc<dyn Build>, u64)> {
        let exports = || Exports::parse(self.found()?.bytes());
        let recognise = || prec_runtimes::recognise(&exports()?);
        let build = self.runtime.get_or_init(recognise).clone()?;
        Some((build, exports()?.bias(mmap.start, mmap.offset)?))
    }

    /// Whether the file holds a language runtime, and no unwind table for its code at `offset`.
    pub fn has_builtin_at(&self, offset: u64) -> bool {
        let lacks_table = || {
            let exports = Exports::parse(self.found()?.bytes())?;
            let address = offset.wrapping_sub(exports.bias(offset, offset)?);
            Some(exports.function_at(address).is_none())
        };
        matches!(self.runtime.get(), Some(Some(_))) && lacks_table() == Some(true)
    }

    /// JIT compilers map a memfd twice, to write and to run; loaders put whole ELF files in one.
    pub fn is_generated(&self) -> bool {
        is_memfd(&self.key.path)
            && !matches!(self.key.id, FileId::BuildId(_))
            && self.binary(None).is_err()
    }

    /// Whether it can be the home of code that was moved: a memfd, or a file on hugetlbfs.
    pub fn may_be_copy(&self) -> bool {
        let path = &self.key.path;
        is_memfd(path)
            || path.ends_with(b" (deleted)")
            || path.starts_with(b"/") && matches!(self.binary.get(), Some(Err(Missing::NotElf)))
    }

    /// A copy that begins with the ELF header has the original's build id, but must not take its
    /// place in the cache.
    pub fn mark_as_copy(&self) {
        self.is_copy.store(true, Relaxed);
    }

    pub fn code_at(&self, offset: u64) -> Code {
        self.mark_sampled();
        match self.module() {
            _ if self.is_overwritten.load(Relaxed) => Code::Missing,
            Ok(module) => Code::Elf {
                module: module.clone(),
                offset: FileOffset(offset),
            },
            Err(_) if self.is_generated() => Code::Jit,
            Err(_) => Code::Missing,
        }
    }

    fn build_id(&self) -> Option<BuildId> {
        match self.key.id {
            FileId::BuildId(id) => Some(id),
            _ => Some(BuildId::new(self.found()?.build_id()?.as_bytes())),
        }
    }

    /// The best that a mapping's record can say about the file, in place of the kernel's `id`.
    pub fn file_id(&self, mut id: FileId) -> FileId {
        if let FileId::Inode { generation, .. } = &mut id {
            *generation = match self.binary.get() {
                Some(Ok(binary)) => binary.checksum().unwrap_or(*generation),
                Some(Err(Missing::Changed)) => Inode::OVERWRITTEN,
                _ => *generation,
            };
        }
        self.build_id().map_or(id, FileId::BuildId)
    }

    fn checksum(&self) -> Option<u64> {
        self.found()?.checksum()
    }

    /// Looks at the file again, and remembers if it no longer holds what was found.
    fn check_overwritten(&self) -> bool {
        let is_overwritten = |binary| self.finder.is_overwritten(binary, self.path());
        if !self.is_overwritten.load(Relaxed) && self.found().is_some_and(is_overwritten) {
            self.is_overwritten.store(true, Relaxed);
        }
        self.is_overwritten.load(Relaxed)
    }

    pub fn is_named(&self, path: &[u8]) -> bool {
        path.strip_suffix(b" (deleted)")
            .is_some_and(|it| it == self.key.path)
            || path == self.key.path
    }

    pub fn is_libjvm(&self) -> bool {
        let path = &self.key.path;
        path.ends_with(b"/libjvm.so") || path.ends_with(b"/libjvm.so (deleted)")
    }

    pub fn mark_sampled(&self) {
        self.is_sampled.store(true, Relaxed);
    }

    pub fn count_cut_stack(&self) {
        self.stacks_cut.fetch_add(1, Relaxed);
    }

    /// A file can be overwritten in place once nothing runs it, and our mapping shows that.
    fn is_reusable(self: &Arc<Self>) -> bool {
        let is_mapped = Arc::strong_count(self) > 1;
        let Some(binary) = self.found() else {
            // A JIT compiler maps its memfd again and again, and a search that fails takes the longest.
            return is_mapped && self.is_generated();
        };
        let id = prec_symbols::BuildId::of_elf(binary.bytes());
        let is_identified = id.is_some() || is_mapped && binary.checksum().is_none();
        is_identified && id == binary.build_id() && !binary.is_damaged()
    }

    /// Whether this can be used in place of `newer`, the same inode as found for a later mapping.
    fn is_as_good_as(self: &Arc<Self>, newer: &Self) -> bool {
        let is_intact = self.checksum().is_some()
            && !self.found().is_some_and(Binary::is_damaged)
            && !self.check_overwritten();
        is_intact
            && match newer.binary.get() {
                Some(Ok(binary)) => binary.checksum() == self.checksum(),
                Some(Err(Missing::Changed)) => false,
                // The process was too quick to exit, but another still has the file mapped.
                _ => Arc::strong_count(self) > 1,
            }
    }
}

pub(crate) struct Binaries {
    finder: Arc<Finder>,
    live: Option<Arc<dyn Live>>,
    wall_clock: Option<WallClock>,
    cache_writer: Option<CacheWriter>,
    objects: FxHashMap<Key, Arc<Object>>,
    /// Objects that lost their key to a newer one, but may still be mapped.
    displaced: Vec<Arc<Object>>,
    /// The objects that have no build id and are watched for being overwritten.
    watched: Vec<Weak<Object>>,
    next_check: Instant,
    has_overwritten: bool,
    table: BuildIdTable,
    sampled: FxHashSet<BuildIdEntry>,
    missing: FxHashMap<(PathBuf, String), u64>,
}

impl Binaries {
    pub fn new(
        finder: Finder,
        features: &Features,
        live: Option<Arc<dyn Live>>,
        cache_writer: Option<CacheWriter>,
    ) -> Self {
        let mut binaries = Self {
            wall_clock: WallClock::of(features, &finder),
            finder: Arc::new(finder),
            live,
            cache_writer,
            objects: FxHashMap::default(),
            displaced: Vec::new(),
            watched: Vec::new(),
            next_check: Instant::now(),
            has_overwritten: false,
            table: BuildIdTable::default(),
            sampled: FxHashSet::default(),
            missing: FxHashMap::default(),
        };
        binaries.table.add_all(features);
        binaries
    }

    pub fn declare(&mut self, entry: &BuildIdEntry) {
        self.table.add(entry);
    }

    /// The mapping's own build id, or else the one that the file's table has for its path.
    pub fn file_id(&self, mmap: &Mmap<'_>) -> FileId {
        let listed = self.table.get(listed_name(mmap.path, mmap.start));
        match (mmap.file, listed) {
            (FileId::BuildId(_), _) | (_, None) => mmap.file,
            (_, Some(id)) => FileId::BuildId(BuildId::new(id.as_bytes())),
        }
    }

    fn key(&self, mmap: &Mmap<'_>) -> Key {
        Key {
            path: mmap.path.to_vec(),
            id: self.file_id(mmap),
            is_compat_vdso: listed_name(mmap.path, mmap.start) != mmap.path,
        }
    }

    /// The id to record for a mapping that is not executable. perf takes the parts of a binary for
    /// different files unless their ids agree, and 5.10 then finds no symbols.
    pub fn id_of_data(&mut self, mmap: &Mmap<'_>) -> FileId {
        const MAP_PRIVATE: u32 = 2;
        let is_loaded = mmap.flags & MAP_PRIVATE != 0 && mmap.path.starts_with(b"/");
        // A loader maps the ELF header first, and the rest of the data after the code.
        let object = match mmap.offset {
            _ if !is_loaded => None,
            0 => self.backing(mmap),
            _ => self.objects.get(&self.key(mmap)).cloned(),
        };
        object.map_or(mmap.file, |it| it.file_id(mmap.file))
    }

    pub fn backing(&mut self, mmap: &Mmap<'_>) -> Backing {
        if is_anonymous(mmap.path) {
            return None;
        }
        let key = self.key(mmap);
        if let Some(known) = self.objects.get(&key)
            && (self.live.is_none() || known.is_reusable())
        {
            return Some(known.clone());
        }
        let object = Arc::new(Object {
            key: key.clone(),
            range: range_of(mmap),
            mapped_at: self.date_of(mmap.trailer.time),
            finder: self.finder.clone(),
            binary: OnceLock::new(),
            module: OnceLock::new(),
            runtime: OnceLock::new(),
            is_sampled: AtomicBool::new(false),
            is_overwritten: AtomicBool::new(false),
            is_copy: AtomicBool::new(false),
            stacks_cut: AtomicU64::new(0),
        });
        if self.live.is_some() {
            // A deleted file or one in a container can be reached only while its process lives.
            let _ = object.binary(u32::try_from(mmap.pid).ok());
            if let Some(known) = self.objects.get(&key)
                && known.is_as_good_as(&object)
            {
                return Some(known.clone());
            }
            self.watched
                .extend(object.checksum().map(|_| Arc::downgrade(&object)));
        }
        self.displaced
            .extend(self.objects.insert(key, object.clone()));
        Some(object)
    }

    fn date_of(&self, time: u64) -> Option<SystemTime> {
        let Some(live) = &self.live else {
            return Some(self.wall_clock?.at(time));
        };
        // What ran before the recording has time 0, and is described as it is now.
        let age = live.now().since(time);
        SystemTime::now().checked_sub(age).filter(|_| time != 0)
    }

    /// Keeps the last samples of a program from being unwound by the tables of the one that has
    /// since been copied over it. A walker looks at a mapping again only if its space is new.
    pub fn renew_if_overwritten(&mut self, space: &mut Space<Backing>) {
        if !self.watched.is_empty() && Instant::now() >= self.next_check {
            let in_use = self.watched.iter().filter(|it| it.strong_count() > 1);
            let overwritten = in_use
                .filter_map(Weak::upgrade)
                .filter(|it| it.check_overwritten());
            self.has_overwritten = overwritten.count() > 0;
            self.next_check = Instant::now() + OVERWRITE_CHECK_INTERVAL;
        }
        if !self.has_overwritten {
            return;
        }
        let is_overwritten = |it: &Arc<Object>| it.is_overwritten.load(Relaxed);
        let is_stale = |it: &&Mapping<Backing>| it.backing.as_ref().is_some_and(is_overwritten);
        let stale = space.mappings().find(is_stale).cloned();
        if let Some(mapping) = stale {
            space.insert(mapping.start..mapping.end, mapping.offset, mapping.backing);
        }
    }

    /// Releases files that no process maps, so that the disk space of deleted ones is freed.
    pub fn sweep(&mut self) {
        let is_idle = |object: &Arc<Object>| Arc::strong_count(object) == 1;
        let mut retired: Vec<_> = self.displaced.extract_if(.., |it| is_idle(it)).collect();
        let (is_live, mut kept) = (self.live.is_some(), 0);
        let unwanted = self.objects.extract_if(|_, object| {
            if !is_idle(object) {
                return false;
            }
            let is_gone = || is_live && !object.found().is_some_and(|it| it.is_at(object.path()));
            let keep = kept < MAX_IDLE && object.is_sampled.load(Relaxed) && !is_gone();
            kept += usize::from(keep);
            !keep
        });
        retired.extend(unwanted.map(|(_, object)| object));
        retired.into_iter().for_each(|object| self.retire(&object));
        self.watched.retain(|it| it.strong_count() > 0);
    }

    fn retire(&mut self, object: &Object) {
        if let Some(module) = object.module.get()
            && let cut @ 1.. = object.stacks_cut.load(Relaxed)
        {
            let other = match object.is_overwritten.load(Relaxed) {
                true => "it was overwritten before its last samples were unwound",
                false => "it is for another architecture than the process",
            };
            let reason = match module {
                _ if object.path().as_os_str() == "[uprobes]" => {
                    "it is no file, but where the kernel runs the instruction under a probe"
                }
                Err(reason) => reason,
                Ok(_) => other,
            }
            .to_owned();
            let mut key = (object.path().into(), reason);
            if self.missing.len() >= MAX_MISSING && !self.missing.contains_key(&key) {
                key = ("...".into(), "too many others to list".into());
            }
            *self.missing.entry(key).or_default() += cut;
        }
        self.preserve(object);
    }

    /// Notes the build id of a sampled binary, and asks for a copy of it.
    fn preserve(&mut self, object: &Object) {
        if self.live.is_none() || !object.is_sampled.load(Relaxed) || object.is_copy.load(Relaxed) {
            return;
        }
        if let Some(id) = object.build_id() {
            let path = listed_name(&object.key.path, object.range.start).into();
            self.sampled.insert(BuildIdEntry {
                misc: misc::USER,
                pid: -1,
                id,
                path,
            });
        }
        if let (Some(writer), Some(binary)) = (&self.cache_writer, object.found()) {
            match binary.is_at(object.path()) && !object.check_overwritten() {
                true => writer.store_spare(object.path(), binary),
                false => writer.store(object.path(), binary),
            }
        }
    }

    pub fn forget_samples_except<'a>(&mut self, kept: impl Iterator<Item = &'a Arc<Object>>) {
        let kept: FxHashSet<_> = kept.map(Arc::as_ptr).collect();
        for object in self.objects.values().chain(&self.displaced) {
            (object.is_sampled).fetch_and(kept.contains(&Arc::as_ptr(object)), Relaxed);
        }
        self.sampled.clear();
    }

    /// The build ids of the binaries that were sampled.
    pub fn build_ids(&mut self) -> Vec<BuildIdEntry> {
        let present: Vec<_> = self
            .objects
            .values()
            .chain(&self.displaced)
            .cloned()
            .collect();
        present.iter().for_each(|object| self.preserve(object));
        let mut entries: Vec<_> = self.sampled.iter().cloned().collect();
        entries.sort_by(|a, b| (&a.path, a.id.as_bytes()).cmp(&(&b.path, b.id.as_bytes())));
        entries
    }

    pub fn finish(mut self, summary: &mut Summary) {
        let objects = std::mem::take(&mut self.objects).into_values();
        for object in objects.chain(std::mem::take(&mut self.displaced)) {
            self.retire(&object);
        }
        summary.build_ids = self.build_ids();
        let missing = self.missing.into_iter();
        summary.missing = missing
            .map(|((path, reason), samples)| MissingBinary {
                path,
                reason,
                samples,
            })
            .collect();
        summary
            .missing
            .sort_by(|a, b| (b.samples, &a.path).cmp(&(a.samples, &b.path)));
    }
}
