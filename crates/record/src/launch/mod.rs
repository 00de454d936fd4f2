//! Starts a command only once its events are open, so that none of it runs unprofiled.

mod child;
mod fork;
mod program;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::io::{Errno, retry_on_intr};

pub use child::{Child, Exit};

/// Where the command's stdout goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stdout {
    /// To ours.
    Inherit,
    /// To our stderr, because our stdout carries the recording.
    ToStderr,
}

/// Why a command could not start.
#[derive(Debug, thiserror::Error)]
#[error("cannot run `{command}`: {cause}")]
pub struct LaunchError {
    command: String,
    cause: String,
    exit_code: u8,
}

impl LaunchError {
    /// As a shell has it: 127 when something was not found, otherwise 126.
    pub fn exit_code(&self) -> u8 {
        self.exit_code
    }

    fn new(command: &std::ffi::OsStr, cause: impl ToString) -> Self {
        Self {
            command: command.to_string_lossy().into_owned(),
            cause: cause.to_string(),
            exit_code: 126,
        }
    }

    fn not_found(command: &std::ffi::OsStr, cause: impl ToString) -> Self {
        Self {
            exit_code: 127,
            ..Self::new(command, cause)
        }
    }
}

/// A forked process that waits to exec the command. If this is dropped, or we die, it exits instead.
#[derive(Debug)]
pub struct Gated {
    child: Child,
    gate: OwnedFd,
    name: OsString,
    path: PathBuf,
}

impl Gated {
    /// Finds the program as a shell would and forks. One that is missing or not executable fails here.
    pub fn fork(command: &[OsString], stdout: Stdout) -> Result<Self, LaunchError> {
        let name = command.first().cloned().unwrap_or_default();
        let path = program::find(&name, std::env::var_os("PATH").as_deref())?;
        let failed = |error: io::Error| LaunchError::new(&name, error);
        let (pid, gate) = fork::fork_gated(&path, command, stdout).map_err(failed)?;
        let child = Child::watch(pid).map_err(failed)?;
        Ok(Self {
            child,
            gate,
            name,
            path,
        })
    }

    /// The process to open events on, with `enable_on_exec`.
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// What about the program will make the kernel detach per-task events at exec, such as "is setuid".
    pub fn escapes_events(&self) -> Option<&'static str> {
        program::escapes_events(&self.path)
    }

    /// Opens the gate, and returns once the exec has succeeded or failed.
    pub fn start(self) -> Result<Child, LaunchError> {
        let mut errno = [0; 4];
        let reply = fork::open_gate(&self.gate)
            .and_then(|_| retry_on_intr(|| rustix::io::read(&self.gate, &mut errno)));
        match reply {
            // A successful exec closes the other end.
            Ok(0) => Ok(self.child),
            Ok(_) => {
                let errno = Errno::from_raw_os_error(i32::from_ne_bytes(errno));
                Err(program::explain(&self.name, &self.path, errno))
            }
            Err(_) => Err(LaunchError::new(
                &self.name,
                "it was killed before it started",
            )),
        }
    }
}

#[cfg(test)]
mod tests;
