//! The signals that stop a recording.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

/// Catches the signals for as long as it lives. Its descriptor is readable when one has come.
pub struct StopSignals {
    socket: UnixStream,
    /// Gives the signals their usual effect back.
    is_dropped: Arc<AtomicBool>,
    /// Set by the first signal, for threads that wait elsewhere.
    pub is_stopping: Arc<AtomicBool>,
}

impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        let (socket, sender) = UnixStream::pair()?;
        socket.set_nonblocking(true)?;
        let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let (is_dropped, is_stopping) = <(Arc<AtomicBool>, Arc<AtomicBool>)>::default();
        for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up) {
            signal_hook::flag::register_conditional_default(signal, is_dropped.clone())?;
            signal_hook::flag::register(signal, is_stopping.clone())?;
            signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
        }
        // A limit on file size is then an error from write, like a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        Ok(Self {
            socket,
            is_dropped,
            is_stopping,
        })
    }

    /// Makes the descriptor wait for the next signal.
    pub fn acknowledge(&self) {
        let _ = (&self.socket).read(&mut [0; 64]);
    }
}

impl AsFd for StopSignals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for StopSignals {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

/// Whether `signal` is ignored, as SIGHUP is under nohup.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 != 0)
}
