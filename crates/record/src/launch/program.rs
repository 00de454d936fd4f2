//! Finding a program as a shell does, and saying why it cannot run.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, Mode, StatVfsMountFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid};

use super::LaunchError;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(super) fn find(name: &OsStr, search_path: Option<&OsStr>) -> Result<PathBuf, LaunchError> {
    if name.as_bytes().contains(&b'/') {
        return runnable(name, name.into());
    }
    let mut refusal = None;
    for directory in std::env::split_paths(search_path.unwrap_or(DEFAULT_PATH.as_ref())) {
        // An empty entry means the current directory.
        let path = Path::new(".").join(directory).join(name);
        if path.is_file() {
            match runnable(name, path) {
                Ok(path) => return Ok(path),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
    }
    Err(refusal.unwrap_or_else(|| {
        let hint = if Path::new(name).is_file() {
            format!(
                "; for the one in this directory, write ./{}",
                name.display()
            )
        } else if name.as_bytes().contains(&b' ') {
            "; give the program and its arguments as separate words, or use sh -c".to_owned()
        } else {
            String::new()
        };
        LaunchError::not_found(name, format!("command not found{hint}"))
    }))
}

fn runnable(name: &OsStr, path: PathBuf) -> Result<PathBuf, LaunchError> {
    let metadata = fs::metadata(&path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => LaunchError::not_found(name, "no such file"),
        _ => LaunchError::new(name, error),
    })?;
    let cause = if metadata.is_dir() {
        "it is a directory".to_owned()
    } else if !metadata.is_file() {
        "it is not a regular file".to_owned()
    } else if rustix::fs::access(&path, Access::EXEC_OK).is_ok() {
        return Ok(path);
    } else if is_mounted(&path, StatVfsMountFlags::NOEXEC) {
        "permission denied, as its file system is mounted noexec".to_owned()
    } else {
        format!("permission denied; try chmod +x {}", path.display())
    };
    Err(LaunchError::new(name, cause))
}

fn is_mounted(path: &Path, flag: StatVfsMountFlags) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|mount| mount.f_flag.contains(flag))
}

/// Explains the failed exec of a file that [`find`] accepted.
pub(super) fn explain(name: &OsStr, path: &Path, errno: Errno) -> LaunchError {
    match (errno, interpreter(path)) {
        (Errno::NOENT, Some(program)) if program.ends_with('\r') => LaunchError::not_found(
            name,
            "its #! line ends with a carriage return; convert it with dos2unix",
        ),
        (Errno::NOENT, Some(program)) => {
            LaunchError::not_found(name, format!("its interpreter {program:?} does not exist"))
        }
        (Errno::NOENT, None) => LaunchError::not_found(
            name,
            "its dynamic loader does not exist; `readelf -l` names it",
        ),
        (Errno::NOEXEC, _) => {
            LaunchError::new(name, "it is damaged, or built for another architecture")
        }
        _ => LaunchError::new(name, io::Error::from(errno)),
    }
}

fn interpreter(script: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(script)
        .ok()?
        .take(256)
        .read_to_end(&mut start)
        .ok()?;
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let program = line.trim_start().split([' ', '\t', '\n']).next()?;
    Some(program.to_owned())
}

/// An exec that leaves the process undumpable also takes its events away, even from root.
pub(super) fn escapes_events(path: &Path) -> Option<&'static str> {
    if rustix::fs::access(path, Access::READ_OK).is_err() {
        return Some("is not readable");
    }
    if is_mounted(path, StatVfsMountFlags::NOSUID) || interpreter(path).is_some() {
        return None;
    }
    let metadata = fs::metadata(path).ok()?;
    let mode = Mode::from_raw_mode(metadata.mode());
    if mode.contains(Mode::SUID) && metadata.uid() != geteuid().as_raw() {
        Some("is setuid")
    } else if mode.contains(Mode::SGID | Mode::XGRP) && metadata.gid() != getegid().as_raw() {
        Some("is setgid")
    } else if gains_capabilities(path) {
        Some("has file capabilities")
    } else {
        None
    }
}

/// Whether the file permits a capability that we do not have.
fn gains_capabilities(path: &Path) -> bool {
    let mut value = [0; 24];
    if rustix::fs::getxattr(path, "security.capability", &mut value).is_err() {
        return false;
    }
    let word = |index: usize| u64::from(u32::from_le_bytes(value.as_chunks().0[index]));
    let permitted = word(1) | word(3) << 32;
    rustix::thread::capabilities(None).is_ok_and(|ours| permitted & !ours.permitted.bits() != 0)
}
