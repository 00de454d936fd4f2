//! Starts a command only once its events are open, so that none of it runs unprofiled.

mod child;
mod error;
mod fork;
mod program;
mod python;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::io::{Errno, retry_on_intr};

pub use child::{Child, Exit};
pub use error::LaunchError;
use fork::Environment;
pub use fork::Stdout;
#[doc(hidden)]
pub use python::{asks_for_perf_support, has_own_environment};

/// A forked process that does not exec the command until [`start`](Self::start), so that events can
/// be opened on it first. If this is dropped, or the parent dies, it exits instead.
#[derive(Debug)]
pub struct Gated {
    child: Child,
    /// The socket that the process is blocked on.
    gate: OwnedFd,
    name: OsString,
    arguments: Vec<OsString>,
    path: PathBuf,
    environment: Environment,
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
            arguments: command.iter().skip(1).cloned().collect(),
            path,
            environment: Environment::Inherited,
        })
    }

    /// The process to open events on, with `enable_on_exec`.
    pub fn pid(&self) -> u32 {
        self.child.pid()
    }

    /// The property of the program, if any, that will make the kernel detach per-task events at exec, such as "is setuid".
    pub fn escapes_events(&self) -> Option<&'static str> {
        program::escapes_events(&self.path)
    }

    /// Sets `PYTHONPERFSUPPORT=1` for the command, if it may run Python 3.12 or later and the user has
    /// not decided about that. Returns whether it did.
    #[doc(hidden)]
    pub fn turn_on_python_perf_support(&mut self) -> bool {
        let is_wanted = python::wants_perf_support(&self.path, &self.arguments);
        if is_wanted {
            self.environment = Environment::WithPythonPerfSupport;
        }
        is_wanted
    }

    /// Lets the process exec, and returns once that has succeeded or failed.
    pub fn start(self) -> Result<Child, LaunchError> {
        let mut errno = [0; 4];
        let reply = fork::open_gate(&self.gate, self.environment)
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
