//! What the name and the id in a mapping's record stand for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use prec_format::{BuildIdEntry, Features, FileId, KERNEL_NAME, misc};
use prec_symbols::{BuildId, Finder, Inode, Wanted};
use rustc_hash::FxHashMap;

const VDSO: &[u8] = b"[vdso]";

/// Whether a mapping of this name has no file behind it, so that any code in it was generated.
///
/// A `/memfd:` mapping is not among these: it may hold generated code or a whole ELF file.
pub fn is_anonymous(path: &[u8]) -> bool {
    const PREFIXES: [&[u8]; 7] = [
        b"//anon",
        b"[anon",
        b"/dev/zero",
        b"[heap]",
        b"[stack",
        b"/SYSV",
        b"/anon_hugepage",
    ];
    path.is_empty() || PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

/// Whether a mapping of this name is of a memfd, which holds generated code or a whole ELF file.
pub fn is_memfd(path: &[u8]) -> bool {
    path.starts_with(b"/memfd:")
}

/// Whether a mapping of this name is a runtime's way to announce its jitdump.
pub fn is_jitdump(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

/// The name under which a table of build ids lists the file that is mapped at `address`.
///
/// 32-bit processes have a vdso of their own, under the same name in their mappings.
pub fn listed_name(path: &[u8], address: u64) -> &[u8] {
    match path {
        VDSO if address <= u32::MAX.into() => b"[vdso32]",
        _ => path,
    }
}

/// What to look for, given a mapping's name and id.
pub fn wanted(path: &[u8], id: FileId) -> Wanted<'_> {
    let mut wanted = Wanted::new(Path::new(OsStr::from_bytes(path)));
    match id {
        FileId::BuildId(id) => wanted.build_id = BuildId::new(id.as_bytes()),
        FileId::Inode {
            major,
            minor,
            inode: number @ 1..,
            generation,
        } => {
            wanted.inode = Some(Inode {
                major,
                minor,
                number,
                generation,
            });
        }
        _ => {}
    }
    wanted
}

/// A recording's table of build ids, for the mappings that carry none of their own.
#[derive(Clone, Debug, Default)]
pub struct BuildIdTable {
    /// `None` for a path that had several builds, which says nothing about any one mapping.
    by_path: FxHashMap<Vec<u8>, Option<BuildId>>,
}

impl BuildIdTable {
    /// Adds the entries of a header.
    pub fn add_all(&mut self, features: &Features) {
        features.build_ids().for_each(|it| self.add(&it));
    }

    /// Adds an entry, unless it is a guest's.
    pub fn add(&mut self, entry: &BuildIdEntry) {
        let Some(id) = BuildId::new(entry.id.as_bytes()) else {
            return;
        };
        let name = entry.path.rsplit(|&b| b == b'/').next().unwrap_or_default();
        let path = match entry.misc & misc::MODE_MASK {
            misc::GUEST_KERNEL | misc::GUEST_USER => return,
            // perf lists the kernel under the path of its vmlinux, if it found one.
            misc::KERNEL if name.starts_with(b"vmlinu") => KERNEL_NAME.as_bytes(),
            _ => &entry.path,
        };
        let known = self.by_path.entry(path.to_vec()).or_insert(Some(id));
        *known = known.filter(|&known| known == id);
    }

    /// The only build that is listed under `path`. See [`listed_name`].
    pub fn get(&self, path: &[u8]) -> Option<BuildId> {
        *self.by_path.get(path)?
    }

    /// The build of the host's kernel.
    pub fn kernel(&self) -> Option<BuildId> {
        self.get(KERNEL_NAME.as_bytes())
    }

    /// Each path for which [`get`](Self::get) has a build.
    pub fn iter(&self) -> impl Iterator<Item = (&[u8], BuildId)> {
        (self.by_path.iter()).filter_map(|(path, &id)| Some((&path[..], id?)))
    }
}

/// Turns the times of a recording's mappings into dates, for [`Wanted::mapped_at`].
#[derive(Clone, Copy, Debug)]
pub struct WallClock {
    /// One moment, early in the recording: in nanoseconds since 1970, and on the recording's clock.
    wall: u64,
    clock: u64,
}

impl WallClock {
    /// From the recording's own clock data. Without that, the last sample is taken to be at
    /// [`Finder::recording_end`], which makes every date somewhat late.
    pub fn of(features: &Features, finder: &Finder) -> Option<Self> {
        let (wall, clock) = match features.clock_data() {
            Some(data) => (data.wall, data.clock),
            None => {
                let end = finder
                    .recording_end()?
                    .duration_since(SystemTime::UNIX_EPOCH);
                let end = u64::try_from(end.ok()?.as_nanos()).ok()?;
                let start = |(first, last): (u64, u64)| {
                    Some((end.checked_sub(last.checked_sub(first)?)?, first))
                };
                // In a pipe, perf sends these times before it knows them, as zeros.
                let times = features.sample_time().filter(|&(first, _)| first != 0);
                let start = times.and_then(start);
                start.unwrap_or((end, u64::MAX))
            }
        };
        Some(Self { wall, clock })
    }

    /// The date of `time`. What was mapped before the recording began is dated at its start.
    pub fn at(self, time: u64) -> SystemTime {
        let wall = self.wall.saturating_add(time.saturating_sub(self.clock));
        SystemTime::UNIX_EPOCH + Duration::from_nanos(wall)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_answers_only_for_a_path_with_one_build_on_the_host() {
        let mut table = BuildIdTable::default();
        for (misc, path, byte) in [
            (misc::USER, "/twice", 1),
            (misc::USER, "/twice", 1),
            (misc::USER, "/rebuilt", 2),
            (misc::USER, "/rebuilt", 3),
            (misc::USER, "/rebuilt", 2),
            (misc::USER, "/bin/vmlinux-tool", 4),
            (misc::GUEST_KERNEL, "/guest/vmlinux", 5),
            (misc::GUEST_USER, "/twice", 6),
            (misc::KERNEL, "/boot/vmlinux-6.1", 7),
        ] {
            table.add(&BuildIdEntry {
                misc,
                pid: -1,
                id: prec_format::BuildId::new(&[byte; 20]),
                path: path.into(),
            });
        }
        assert_eq!(table.get(b"/twice"), BuildId::new(&[1; 20]));
        assert_eq!(table.get(b"/rebuilt"), None);
        assert_eq!(table.kernel(), BuildId::new(&[7; 20]));
    }
}
