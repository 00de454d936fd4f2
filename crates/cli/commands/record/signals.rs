//! The signals that stop a recording, and the one that asks for a file.

use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR2, SIGXFSZ};

/// Catches the signals that stop for as long as it lives, and SIGUSR2 for good.
pub struct Signals {
    socket: UnixStream,
    file_requests: UnixStream,
    /// Gives the signals their usual effect back.
    is_dropped: Arc<AtomicBool>,
    /// Set by the first signal, for threads that wait elsewhere.
    is_stopping: Arc<AtomicBool>,
}

impl Signals {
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
        let (file_requests, sender) = UnixStream::pair()?;
        file_requests.set_nonblocking(true)?;
        signal_hook::low_level::pipe::register(SIGUSR2, sender)?;
        // A limit on file size is then an error from write, like a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        Ok(Self {
            socket,
            file_requests,
            is_dropped,
            is_stopping,
        })
    }

    pub fn stop_flag(&self) -> Arc<AtomicBool> {
        self.is_stopping.clone()
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.load(Relaxed)
    }

    /// Readable when a signal to stop has come.
    pub fn stop_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Makes that descriptor wait for the next one.
    pub fn acknowledge_stop(&self) {
        let _ = (&self.socket).read(&mut [0; 64]);
    }

    /// Readable when SIGUSR2 has come.
    pub fn file_request_fd(&self) -> BorrowedFd<'_> {
        self.file_requests.as_fd()
    }

    /// Whether it has, since the last call.
    pub fn take_file_request(&self) -> bool {
        (&self.file_requests).read(&mut [0; 64]).is_ok()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        self.is_dropped.store(true, Relaxed);
    }
}

/// Whether `signal` is ignored, as SIGHUP is under nohup.
pub fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 != 0)
}
