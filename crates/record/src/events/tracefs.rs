//! Tracepoints: finding tracefs, and the description of their fields that a recording carries.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::{fmt, fs, io};

use rustix::io::Errno;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use super::pattern::glob_matches;
use super::pmu::names_in;
use crate::host::{Mount, Refusal};

/// Why tracepoints cannot be looked up.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.refusal())]
#[non_exhaustive]
pub enum TracefsError {
    /// It is mounted nowhere, and we may not mount it.
    NotMounted,
    /// It is mounted here, but closed to us.
    NotPermitted(String),
    /// The kernel has no tracefs.
    Unsupported,
}

impl TracefsError {
    /// The cause and the fix, apart.
    pub fn refusal(&self) -> Refusal {
        match self {
            Self::NotMounted => Refusal::new(
                "tracefs is not mounted, and only root can mount it",
                "`sudo mount -t tracefs -o mode=750,gid=$(id -g) nodev /sys/kernel/tracing`, or run as root",
            ),
            Self::NotPermitted(at) => Refusal::new(
                format!("not permitted to read tracefs at {at}"),
                format!(
                    "`sudo mount -o remount,mode=750,gid=$(id -g) {at}` gives your group access; or run as root"
                ),
            ),
            Self::Unsupported => Refusal::new(
                "this kernel has no tracepoints",
                "use one built with CONFIG_FTRACE",
            ),
        }
    }
}

/// A tracepoint's full name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tracepoint {
    pub system: String,
    pub name: String,
}

impl fmt::Display for Tracepoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.system, self.name)
    }
}

#[derive(Debug)]
pub(super) struct Tracefs {
    root: PathBuf,
    /// A mount that is in no directory tree and goes with this descriptor.
    _mount: Option<OwnedFd>,
}

impl Tracefs {
    pub fn find() -> Result<Self, TracefsError> {
        let mounted = Mount::all()
            .into_iter()
            .filter_map(|mount| match mount.kind.as_str() {
                "tracefs" => Some(mount.point),
                "debugfs" => Some(mount.point.join("tracing")),
                _ => None,
            });
        // In a chroot, the table leaves out what is mounted.
        let usual = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"].map(PathBuf::from);
        let mut candidates: Vec<_> = usual.into_iter().chain(mounted).collect();
        // Entering debugfs's directory mounts tracefs on it for good, so that comes last.
        candidates.sort_by_key(|path| path.ends_with("debug/tracing"));
        Self::among(candidates).or_else(|error| match Self::mount_privately() {
            Ok(tracefs) => Ok(tracefs),
            Err(Errno::NODEV) => Err(TracefsError::Unsupported),
            Err(_) => Err(error),
        })
    }

    /// The first that can be read, whatever kind of file system it claims to be.
    pub fn among(candidates: impl IntoIterator<Item = PathBuf>) -> Result<Self, TracefsError> {
        let mut refusal = None;
        for root in candidates {
            match fs::read(root.join("events/header_page")) {
                Ok(_) => return Ok(Self { root, _mount: None }),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    refusal.get_or_insert(TracefsError::NotPermitted(root.display().to_string()));
                }
                Err(_) => {}
            }
        }
        Err(refusal.unwrap_or(TracefsError::NotMounted))
    }

    fn mount_privately() -> Result<Self, Errno> {
        let context = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        fsconfig_create(&context)?;
        let mount = fsmount(
            &context,
            FsMountFlags::FSMOUNT_CLOEXEC,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
        )?;
        Ok(Self {
            root: format!("/proc/self/fd/{}", mount.as_raw_fd()).into(),
            _mount: Some(mount),
        })
    }

    pub fn location(&self) -> String {
        self.root.display().to_string()
    }

    pub fn matching(&self, system: &str, name: &str) -> Vec<Tracepoint> {
        let events = self.root.join("events");
        let mut found = Vec::new();
        for system in names_in(&events)
            .into_iter()
            .filter(|it| glob_matches(system, it))
        {
            let directory = events.join(&system);
            for name in names_in(&directory)
                .into_iter()
                .filter(|it| glob_matches(name, it))
            {
                // Control files have no id, nor have ftrace's internal events. One we may not enter might.
                let id = fs::metadata(directory.join(&name).join("id"));
                if id.map_or_else(
                    |error| error.kind() == io::ErrorKind::PermissionDenied,
                    |_| true,
                ) {
                    found.push(Tracepoint {
                        system: system.clone(),
                        name,
                    });
                }
            }
        }
        found
    }

    pub fn id(&self, tracepoint: &Tracepoint) -> io::Result<u64> {
        let text = self.read(tracepoint, "id")?;
        String::from_utf8_lossy(&text)
            .trim()
            .parse()
            .map_err(io::Error::other)
    }

    pub fn read(
        &self,
        Tracepoint { system, name }: &Tracepoint,
        file: &str,
    ) -> io::Result<Vec<u8>> {
        fs::read(self.root.join(format!("events/{system}/{name}/{file}")))
    }

    /// The body of the TRACING_DATA feature, from which readers learn each tracepoint's fields.
    pub fn tracing_data<'a>(
        &self,
        tracepoints: impl Iterator<Item = &'a Tracepoint>,
    ) -> io::Result<Vec<u8>> {
        let mut systems: BTreeMap<&str, BTreeSet<&Tracepoint>> = BTreeMap::new();
        for tracepoint in tracepoints {
            systems
                .entry(&tracepoint.system)
                .or_default()
                .insert(tracepoint);
        }
        let count = |out: &mut Vec<u8>, count: usize| out.extend((count as u32).to_ne_bytes());
        let name = |out: &mut Vec<u8>, name: &str| out.extend(name.bytes().chain([0]));
        let file = |out: &mut Vec<u8>, text: Vec<u8>| {
            out.extend((text.len() as u64).to_ne_bytes().into_iter().chain(text))
        };

        let mut out = b"\x17\x08\x44tracing0.6\0".to_vec();
        out.extend([cfg!(target_endian = "big").into(), size_of::<usize>() as u8]);
        count(&mut out, rustix::param::page_size());
        for header in ["header_page", "header_event"] {
            name(&mut out, header);
            // Linux gives these only to a first read, and `fs::read` begins with a short one.
            let mut text = vec![0; 8192];
            let len = fs::File::open(self.root.join("events").join(header))?.read(&mut text)?;
            file(&mut out, text[..len].to_vec());
        }
        // No formats of ftrace's own.
        count(&mut out, 0);
        count(&mut out, systems.len());
        for (system, tracepoints) in systems {
            name(&mut out, system);
            count(&mut out, tracepoints.len());
            for tracepoint in tracepoints {
                file(&mut out, self.read(tracepoint, "format")?);
            }
        }
        // No kallsyms. Then the strings that some fields point to, such as RCU's, and no saved names.
        count(&mut out, 0);
        let strings = fs::read(self.root.join("printk_formats")).unwrap_or_default();
        count(&mut out, strings.len());
        out.extend(strings);
        file(&mut out, Vec::new());
        Ok(out)
    }
}
