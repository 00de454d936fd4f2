//! Waiting for the other end of a pipe, but not for ever once a signal has asked us to stop.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

/// How often a wait looks for the signal, which may have gone to any thread.
const TICK: Duration = Duration::from_millis(100);
/// After the signal, a reader that reads nothing for this long has stalled.
const STALL_LIMIT: Duration = Duration::from_secs(2);

/// Runs `open`, which on a FIFO blocks until there is a reader.
pub fn open_unless(
    is_stopping: &AtomicBool,
    open: impl FnOnce() -> io::Result<File> + Send + 'static,
) -> io::Result<File> {
    let (sender, receiver) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(open()))?;
    loop {
        match receiver.recv_timeout(TICK) {
            Ok(opened) => return opened,
            Err(RecvTimeoutError::Timeout) if !is_stopping.load(Relaxed) => {}
            Err(_) => {
                return Err(io::Error::other(
                    "no reader had opened it when the stop signal arrived",
                ));
            }
        }
    }
}

/// A pipe or socket whose writes never block. O_NONBLOCK would affect every process that shares our stdout.
pub struct Pipe {
    pub file: File,
    pub is_stopping: Arc<AtomicBool>,
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (tick, mut stalled_since) = (Timespec::try_from(TICK).ok(), None);
        loop {
            match poll(
                &mut [PollFd::new(&self.file, PollFlags::OUT)],
                tick.as_ref(),
            ) {
                Ok(0) | Err(Errno::INTR) => {}
                // A pipe that is ready is sure to take this much at once.
                Ok(_) => return self.file.write(&bytes[..bytes.len().min(libc::PIPE_BUF)]),
                Err(errno) => return Err(errno.into()),
            }
            if self.is_stopping.load(Relaxed)
                && stalled_since.get_or_insert_with(Instant::now).elapsed() >= STALL_LIMIT
            {
                return Err(io::Error::other(format!(
                    "nothing was read from it for {} s after the stop signal, so the rest is lost",
                    STALL_LIMIT.as_secs()
                )));
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
