//! The binaries that recordings put into the build-id cache, and the bound on their size.
//!
//! Each has a marker in `.prec/used`, whose date is that of its last use. Only those are ever
//! removed, so what perf has stored stays. A binary without a build id has no place in perf's
//! layout, and is `.prec/CHECKSUM/elf`.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use object::Object;
use prec_util::human::parse_size;
use rustix::fs::{AtFlags, Mode, OFlags};

use crate::cache::copy_into;
use crate::{Binary, BuildId, Cache, Finder, StoreError, vdso};

const OWN: &str = ".prec";
const MARKERS: &str = ".prec/used";
const FILES: [&str; 2] = ["elf", "debug"];
/// Each build counts for at least this, which bounds their number too.
const MIN_SIZE: u64 = 64 << 10;
/// A recording that is left running removes its own spare copies at this age.
const KEEP_OWN_SPARES: Duration = Duration::from_secs(24 * 3600);
/// Listing a cache that is full of what may not be removed is not repeated for each binary.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// Why a binary is copied.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Need {
    /// Its path no longer leads to it.
    Now,
    /// It may be rebuilt.
    Spare,
}

/// What identifies a build.
#[derive(Clone, Copy)]
pub(crate) enum Key {
    Build(BuildId),
    Checksum(u64),
}

impl Key {
    fn name(self) -> String {
        match self {
            Self::Build(id) => id.to_string(),
            Self::Checksum(sum) => format!("sum-{sum:016x}"),
        }
    }
}

/// What one run knows of the cache's size.
#[derive(Debug)]
pub(crate) struct Kept {
    began: SystemTime,
    /// `None` if the user's setting cannot be read.
    limit: Option<u64>,
    usage: Mutex<Usage>,
}

#[derive(Debug, Default)]
struct Usage {
    /// `None` until the markers have been listed.
    bytes: Option<u64>,
    full_at: Option<Instant>,
}

impl Default for Kept {
    fn default() -> Self {
        let setting = std::env::var("PREC_CACHE_SIZE")
            .ok()
            .filter(|it| !it.is_empty());
        Self::new(setting.map_or(Some(Cache::BUDGET), |it| {
            parse_size(&it).ok().or((it.trim() == "0").then_some(0))
        }))
    }
}

impl Kept {
    fn new(limit: Option<u64>) -> Self {
        Self {
            began: SystemTime::now(),
            limit,
            usage: Mutex::default(),
        }
    }
}

struct Marked {
    name: String,
    used: SystemTime,
    need: Need,
    size: u64,
}

impl Cache {
    /// Copies a binary, with any debug file beside it, unless they are there. Returns its path.
    pub(crate) fn keep(
        &self,
        path: &Path,
        binary: &Binary,
        need: Need,
    ) -> Result<PathBuf, StoreError> {
        if path == Path::new(vdso::NAME) {
            return self.store(path, binary);
        }
        if need == Need::Spare && self.kept.limit == Some(0) {
            return Ok(PathBuf::new());
        }
        let key = (binary.build_id().map(Key::Build))
            .or(binary.checksum().map(Key::Checksum))
            .ok_or(StoreError::NoBuildId)?;
        let copy = self.directory_of(key).join("elf");
        let is_there = match key {
            Key::Build(id) => self.has(id, "elf"),
            Key::Checksum(_) => copy.is_file(),
        };
        if let (true, Key::Build(id)) = (is_there, key)
            && copy.metadata().is_ok_and(|it| it.nlink() > 1)
        {
            // perf has made a hard link, which `cp` over the binary would overwrite too.
            Self::check_space(self.root(), binary.bytes().len() as u64)?;
            self.put(path, (id, "elf"), binary)?;
        }
        if is_there {
            self.mark(key, need, OFlags::empty()).ok();
            return Ok(copy);
        }
        // Nothing in the bytes would show that they are no longer those that ran.
        if Finder::new().is_overwritten(binary, path) {
            return Err(StoreError::NoBuildId);
        }
        let debug = own_debug_file(binary, path);
        let files = [Some(binary), debug.as_ref()].into_iter().flatten();
        let size = files.clone().map(|it| it.bytes().len() as u64).sum();
        self.make_room(size, need)?;
        // The marker comes first, so that no copy is left without one.
        self.mark(key, need, OFlags::CREATE)?;
        for (name, file) in FILES.into_iter().zip(files) {
            match key {
                Key::Build(id) => self.put(path, (id, name), file)?,
                Key::Checksum(_) => copy_into(
                    &self.make_dirs(&Path::new(OWN).join(key.name()))?,
                    name,
                    file,
                )?,
            }
        }
        Ok(copy)
    }

    pub(crate) fn directory_of(&self, key: Key) -> PathBuf {
        self.directory_named(&key.name())
    }

    fn directory_named(&self, name: &str) -> PathBuf {
        match name.starts_with("sum-") {
            true => self.root().join(OWN).join(name),
            false => self.link(name),
        }
    }

    /// Makes a copy that has a marker the last to be removed.
    pub(crate) fn mark_used(&self, key: Key) {
        self.mark(key, Need::Spare, OFlags::empty()).ok();
    }

    /// A marker is empty for a spare copy.
    fn mark(&self, key: Key, need: Need, create: OFlags) -> std::io::Result<()> {
        if create.is_empty() {
            self.root()
                .join(MARKERS)
                .join(key.name())
                .symlink_metadata()?;
        }
        let flags = OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC | create;
        let markers = self.make_dirs(MARKERS.as_ref())?;
        let marker = File::from(rustix::fs::openat(
            markers,
            key.name(),
            flags,
            Mode::RUSR | Mode::WUSR,
        )?);
        if need == Need::Now && marker.metadata()?.len() == 0 {
            marker.set_len(1)?;
        }
        marker.set_modified(SystemTime::now())
    }

    fn make_room(&self, size: u64, need: Need) -> Result<(), StoreError> {
        let (limit, counted) = (
            self.kept.limit.ok_or(StoreError::BadLimit)?,
            size.max(MIN_SIZE),
        );
        fs::create_dir_all(self.root())?;
        let usage = &mut *self
            .kept
            .usage
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        let fits = |bytes: u64| bytes.saturating_add(counted) <= limit;
        let was_full = usage
            .full_at
            .is_some_and(|it| it.elapsed() < RETRY_INTERVAL);
        if !usage.bytes.is_some_and(fits) && counted <= limit && !(was_full && need == Need::Spare)
        {
            let bytes = self.evict(limit - counted, need);
            (usage.bytes, usage.full_at) = (Some(bytes), (!fits(bytes)).then(Instant::now));
        }
        let bytes = usage
            .bytes
            .filter(|&it| fits(it))
            .ok_or(StoreError::TooLarge)?;
        Self::check_space(self.root(), size)?;
        if need == Need::Now {
            self.charge(size)?;
        }
        usage.bytes = Some(bytes + counted);
        Ok(())
    }

    /// If the copies take more than `limit`, removes the least recently used down to nine tenths of
    /// it. Of this run's copies, only a spare makes way, and only for one that is needed. Returns
    /// the size of the rest.
    fn evict(&self, limit: u64, need: Need) -> u64 {
        let mut all = self.marked();
        let mut bytes = all.iter().fold(0u64, |sum, it| sum.saturating_add(it.size));
        if bytes <= limit {
            return bytes;
        }
        let recent = self.kept.began.max(SystemTime::now() - KEEP_OWN_SPARES);
        all.retain(|it| it.used < recent || (need, it.need) == (Need::Now, Need::Spare));
        all.sort_by_key(|it| it.used);
        for build in all {
            if bytes > limit / 10 * 9 && self.remove(&build.name).is_some() {
                bytes -= build.size;
            }
        }
        bytes
    }

    fn marked(&self) -> Vec<Marked> {
        let markers = fs::read_dir(self.root().join(MARKERS))
            .into_iter()
            .flatten()
            .flatten();
        let read = |marker: fs::DirEntry| {
            let (name, status) = (
                marker.file_name().into_string().ok()?,
                marker.metadata().ok()?,
            );
            let digits = name.strip_prefix("sum-").unwrap_or(&name);
            if digits.len() < 3 || !digits.bytes().all(|it| it.is_ascii_hexdigit()) {
                return None;
            }
            let directory = self.directory_named(&name);
            let sizes = FILES.map(|it| directory.join(it).metadata().map_or(0, |it| it.len()));
            Some(Marked {
                used: status.modified().ok()?,
                need: if status.len() == 0 {
                    Need::Spare
                } else {
                    Need::Now
                },
                size: sizes[0].saturating_add(sizes[1]).max(MIN_SIZE),
                name,
            })
        };
        markers.filter_map(read).collect()
    }

    /// It follows no link but the build's own, and that only as a path below the root.
    fn remove(&self, name: &str) -> Option<()> {
        let unlink = |path: &Path, flags| {
            let parent = self.make_dirs(path.parent()?).ok()?;
            rustix::fs::unlinkat(parent, path.file_name()?, flags).ok()
        };
        let place = self.directory_named(name);
        let relative = place.strip_prefix(self.root()).ok()?;
        let directory = fs::read_link(&place).unwrap_or(relative.into());
        let directory = directory.strip_prefix("../..").unwrap_or(&directory);
        if directory.ends_with(name) {
            FILES
                .iter()
                .for_each(|it| _ = unlink(&directory.join(it), AtFlags::empty()));
            let emptied = directory
                .ancestors()
                .map_while(|it| unlink(it, AtFlags::REMOVEDIR));
            emptied.for_each(drop);
        }
        unlink(relative, AtFlags::empty());
        unlink(&Path::new(MARKERS).join(name), AtFlags::empty())
    }
}

/// The debug file that a rebuild would replace too. Those of packages can be installed again.
fn own_debug_file(binary: &Binary, path: &Path) -> Option<Binary> {
    object::File::parse(binary.bytes())
        .ok()?
        .gnu_debuglink()
        .ok()??;
    let debug = Finder::new().debug_file(binary, path)?;
    let is_own =
        debug.origin() != crate::Origin::Cache && !debug.path().starts_with("/usr/lib/debug");
    (is_own && debug.build_id() == binary.build_id()).then_some(debug)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{MappedFile, Origin};

    /// A copy of a small program, under a build id of its own.
    fn build(number: u8) -> Binary {
        let mut bytes = fs::read("/bin/true").unwrap();
        let id = BuildId::of_elf(&bytes).unwrap();
        let at = bytes.windows(20).position(|it| it == id.as_bytes());
        bytes[at.unwrap()] = number;
        bytes.resize(100 << 10, 0);
        Binary::new(MappedFile::from(bytes), "/".as_ref(), Origin::Memory).unwrap()
    }

    /// A new run, in a cache that has room for three builds.
    fn run(root: &Path) -> Cache {
        let mut cache = Cache::new(root);
        cache.kept = Arc::new(Kept::new(Some(330 << 10)));
        cache
    }

    fn present(cache: &Cache) -> Vec<u8> {
        let has = |&it: &u8| cache.has(build(it).build_id().unwrap(), "elf");
        (0..10).filter(has).collect()
    }

    #[test]
    fn the_least_recently_used_go_and_what_perf_stored_stays() {
        let dir = tempfile::tempdir().unwrap();
        let keep = |number| {
            let path = format!("/build/{number}/app");
            run(dir.path())
                .keep(path.as_ref(), &build(number), Need::Spare)
                .unwrap()
        };
        run(dir.path()).store("/perfs".as_ref(), &build(0)).unwrap();
        for number in [0, 1, 2, 3, 1, 4] {
            keep(number);
        }
        assert_eq!(present(&run(dir.path())), [0, 1, 3, 4]);
        assert!(!dir.path().join("build/2").exists());
        assert_eq!(fs::read_dir(dir.path().join(MARKERS)).unwrap().count(), 3);
    }

    #[test]
    fn within_a_run_only_a_needed_copy_displaces_another_and_only_a_spare() {
        let dir = tempfile::tempdir().unwrap();
        let cache = run(dir.path());
        let keep = |number, need| cache.keep("/app".as_ref(), &build(number), need).is_ok();
        let (now, spare) = (Need::Now, Need::Spare);
        let steps = [
            (1, now),
            (2, spare),
            (3, now),
            (4, spare),
            (5, now),
            (6, now),
        ];
        let kept = steps.map(|(number, need)| keep(number, need));
        assert_eq!(kept, [true, true, true, false, true, false]);
        assert_eq!(present(&cache), [1, 3, 5]);
    }
}
