//! A launched process: a descriptor to poll for its exit, and its exit status.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions, kill_process, pidfd_open, waitid,
    waitpid,
};

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It exited with this status.
    Code(u8),
    /// This signal killed it.
    Signal(u8),
}

impl Exit {
    /// The status to pass on: as in a shell, a signal gives 128 plus its number.
    pub fn code(self) -> u8 {
        match self {
            Exit::Code(code) => code,
            Exit::Signal(signal) => 128 | signal,
        }
    }
}

/// A launched process. Its descriptor polls as ready once it has ended. Dropping it while it
/// runs terminates it, so that no early return leaves it running unprofiled.
#[derive(Debug)]
pub struct Child {
    pid: Pid,
    ended: OwnedFd,
    exit: Option<Exit>,
}

impl Child {
    pub(super) fn watch(pid: Pid) -> io::Result<Self> {
        // Kernels before 5.3 have no pidfd, and some seccomp filters refuse it.
        match pidfd_open(pid, PidfdFlags::empty()) {
            Ok(ended) => Ok(Self {
                pid,
                ended,
                exit: None,
            }),
            Err(_) => Self::watch_from_thread(pid),
        }
    }

    pub(super) fn watch_from_thread(pid: Pid) -> io::Result<Self> {
        let (reader, mut writer) = io::pipe()?;
        thread::Builder::new()
            .name("prec-wait".into())
            .spawn(move || {
                let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
                let _ = retry_on_intr(|| waitid(WaitId::Pid(pid), options));
                // Nobody may be listening any more.
                let _ = io::Write::write(&mut writer, &[0]);
            })?;
        Ok(Self {
            pid,
            ended: reader.into(),
            exit: None,
        })
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_nonzero().get().unsigned_abs()
    }

    /// Sends a signal, unless the process has been reaped and its id may be another's.
    pub(crate) fn signal(&self, signal: Signal) -> io::Result<()> {
        match self.exit {
            Some(_) => Ok(()),
            None => Ok(kill_process(self.pid, signal)?),
        }
    }

    /// How it ended, if it has.
    pub fn try_wait(&mut self) -> io::Result<Option<Exit>> {
        self.reap(WaitOptions::NOHANG)
    }

    /// Waits for it to exit.
    pub(crate) fn wait(&mut self) -> io::Result<Exit> {
        loop {
            if let Some(exit) = self.reap(WaitOptions::empty())? {
                return Ok(exit);
            }
        }
    }

    /// Waits for it to exit, but no longer than `limit`.
    pub fn wait_timeout(&mut self, limit: Duration) -> io::Result<Option<Exit>> {
        let started = Instant::now();
        while self.try_wait()?.is_none() {
            let Some(left) = limit.checked_sub(started.elapsed()) else {
                break;
            };
            let timeout = Timespec::try_from(left).ok();
            match poll(
                &mut [PollFd::new(&self.ended, PollFlags::IN)],
                timeout.as_ref(),
            ) {
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(self.exit)
    }

    /// Sends SIGTERM, and SIGKILL if it outlives `grace`.
    pub fn terminate(&mut self, grace: Duration) -> io::Result<Exit> {
        self.signal(Signal::TERM)?;
        // A stopped process would not see the request.
        self.signal(Signal::CONT)?;
        self.wait_timeout(grace)?;
        self.signal(Signal::KILL)?;
        self.wait()
    }

    fn reap(&mut self, options: WaitOptions) -> io::Result<Option<Exit>> {
        if self.exit.is_none()
            && let Some((_, status)) = retry_on_intr(|| waitpid(Some(self.pid), options))?
        {
            let code = status.exit_status().map(|code| Exit::Code(code as u8));
            self.exit = code.or(status
                .terminating_signal()
                .map(|signal| Exit::Signal(signal as u8)));
        }
        Ok(self.exit)
    }
}

impl AsFd for Child {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ended.as_fd()
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // Only a process that became another user can refuse, and nothing more can be done about that.
        let _ = self.terminate(Duration::from_secs(2));
    }
}
