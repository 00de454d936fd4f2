//! Cgroups, version 1 or 2, as targets for events.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Component, Path, PathBuf};

use super::Mount;

/// Why a cgroup cannot be a target.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CgroupError {
    /// No hierarchy that events can use is mounted.
    #[error(
        "neither cgroup2 nor the perf_event cgroup controller is mounted; try `mount -t cgroup2 none /sys/fs/cgroup`"
    )]
    NotMounted,
    /// The hierarchy has no such cgroup.
    #[error("there is no cgroup `{name}` under {}; /proc/PID/cgroup names the cgroup of a process", hierarchy.display())]
    Missing {
        /// As the user gave it.
        name: String,
        /// Where the hierarchy is mounted.
        hierarchy: PathBuf,
    },
    /// Its directory cannot be opened.
    #[error("cannot open cgroup {}: {}", .0.display(), .1)]
    Open(PathBuf, io::Error),
}

/// An open cgroup directory, whose descriptor goes to `perf_event_open`.
#[derive(Debug)]
pub struct Cgroup {
    directory: File,
    path: PathBuf,
}

impl Cgroup {
    /// Opens a cgroup by its name as in `/proc/PID/cgroup`, or by its directory.
    pub fn open(name: &str) -> Result<Self, CgroupError> {
        Self::open_among(name, &Mount::all())
    }

    fn open_among(name: &str, mounts: &[Mount]) -> Result<Self, CgroupError> {
        // The controller belongs to version 2 only while no version 1 hierarchy has it.
        let is_v1 = |mount: &Mount| {
            mount.kind == "cgroup" && mount.options.split(',').any(|it| it == "perf_event")
        };
        let has_v1 = mounts.iter().any(is_v1);
        let usable = mounts.iter().filter(|mount| {
            if has_v1 {
                is_v1(mount)
            } else {
                mount.kind == "cgroup2"
            }
        });
        let hierarchy = usable
            .clone()
            .next()
            .ok_or(CgroupError::NotMounted)?
            .point
            .clone();

        let wanted = Path::new("/").join(name);
        let has_parent_dir = wanted.components().any(|part| part == Component::ParentDir);
        let found = usable
            .flat_map(|mount| {
                let prefixes = [mount.point.as_path(), &mount.root, Path::new("/")];
                prefixes.map(|prefix| Some(mount.point.join(wanted.strip_prefix(prefix).ok()?)))
            })
            .flatten()
            .find(|path| !name.is_empty() && !has_parent_dir && path.is_dir());
        let path = found.ok_or_else(|| CgroupError::Missing {
            name: name.to_owned(),
            hierarchy,
        })?;
        match File::open(&path) {
            Ok(directory) => Ok(Self { directory, path }),
            Err(error) => Err(CgroupError::Open(path, error)),
        }
    }

    /// Its directory.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The processes now in it or below it, since its events count those too.
    pub(crate) fn pids(&self) -> Vec<u32> {
        let mut pids = Vec::new();
        let mut pending = vec![self.path.clone()];
        while let Some(directory) = pending.pop() {
            let ids = |file| {
                let text = fs::read_to_string(directory.join(file)).ok()?;
                // A task of another pid namespace is listed as 0.
                Some(
                    text.lines()
                        .filter_map(|line| line.parse().ok())
                        .filter(|&id| id != 0)
                        .collect::<Vec<u32>>(),
                )
            };
            match ids("cgroup.procs") {
                Some(processes) => pids.extend(processes),
                // A threaded cgroup lists only threads.
                None => pids.extend(
                    ids("cgroup.threads")
                        .into_iter()
                        .flatten()
                        .filter_map(|tid| crate::procfs::process_of(tid).ok()),
                ),
            }
            let entries = fs::read_dir(&directory).into_iter().flatten().flatten();
            let children =
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            pending.extend(children.map(|entry| entry.path()));
        }
        pids.sort_unstable();
        pids.dedup();
        pids
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use prec_testkit::Scratch;

    use super::*;

    #[test]
    fn picks_the_hierarchy_that_has_the_controller() {
        let dir = Scratch::new();
        dir.write("v2/web/cgroup.procs", "30\n0\n");
        dir.write("v2/web/worker/cgroup.procs", "20\n30\n");
        dir.write("v 1/web/cgroup.procs", "10\n");
        let base = dir.path().display();
        let cpu = format!("30 1 0:25 / {base}/cpu rw - cgroup cgroup rw,cpu\n");
        let v2 = format!("31 1 0:26 / {base}/v2 rw shared:4 - cgroup2 cgroup2 rw\n");
        let v1 = format!("32 1 0:27 /docker/1f {base}/v\\0401 rw - cgroup cgroup rw,perf_event\n");
        let pids = |name: &str, table: &str| {
            Cgroup::open_among(name, &Mount::parse(table.as_bytes())).map(|it| it.pids())
        };

        for name in ["web", "/web", "web/", &format!("{base}/v2/web")] {
            assert_eq!(
                pids(name, &format!("{cpu}{v2}")).unwrap(),
                [20, 30],
                "{name}"
            );
        }
        for name in ["web", "/docker/1f/web"] {
            assert_eq!(pids(name, &format!("{v2}{v1}")).unwrap(), [10], "{name}");
        }
        for name in ["db", "", "../v 1", "web/cgroup.procs"] {
            assert!(
                matches!(pids(name, &v2), Err(CgroupError::Missing { .. })),
                "{name}"
            );
        }
        assert!(matches!(pids("web", &cpu), Err(CgroupError::NotMounted)));
    }
}
