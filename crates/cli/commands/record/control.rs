//! The main thread while recording: it waits for a reason to stop, and shows the status line.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use prec_record::Recorder;
use prec_record::host::CpuSet;
use prec_record::launch::Child;
use prec_util::human::{counted, precise_percent};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::flow::Shared;
use crate::messages::{size, warn};

const TICK: Duration = Duration::from_millis(250);
const SLOW_TICK: Duration = Duration::from_secs(1);
/// `timeout` and impatient fingers signal twice, which is no reason to abandon a file.
const REPEAT_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    Signal,
    Duration,
    CommandExited,
    TargetsExited,
    WriterEnded,
}

pub struct Control {
    signals: UnixStream,
    /// Reads as ended once the thread that writes has finished.
    writer_done: UnixStream,
    online: CpuSet,
    shows_status: bool,
    /// Gives the signals their usual effect back.
    is_over: Arc<AtomicBool>,
    /// Set by the first signal, for threads that wait elsewhere.
    pub is_stopping: Arc<AtomicBool>,
}

impl Control {
    /// Also returns what the thread that writes must hold until it is done.
    pub fn new(quiet: bool) -> io::Result<(Self, UnixStream)> {
        let (signals, sender) = UnixStream::pair()?;
        signals.set_nonblocking(true)?;
        let hang_up = (!is_ignored(SIGHUP)).then_some(SIGHUP);
        let is_over = Arc::new(AtomicBool::new(false));
        let is_stopping = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up) {
            signal_hook::flag::register_conditional_default(signal, is_over.clone())?;
            signal_hook::flag::register(signal, is_stopping.clone())?;
            signal_hook::low_level::pipe::register(signal, sender.try_clone()?)?;
        }
        // A limit on file size is then an error from write, like a full disk.
        signal_hook::flag::register(SIGXFSZ, Arc::default())?;
        let (writer_done, token) = UnixStream::pair()?;
        let shows_status = !quiet && io::stderr().is_terminal();
        Ok((
            Self {
                signals,
                writer_done,
                online: CpuSet::online(),
                shows_status,
                is_over,
                is_stopping,
            },
            token,
        ))
    }

    pub fn wait(
        &mut self,
        recorder: &Recorder,
        child: Option<&Child>,
        duration: Option<Duration>,
        shared: &Shared,
    ) -> Reason {
        let elapsed = || Duration::from_nanos(prec_record::now() - recorder.started_at());
        let reason = loop {
            // Each look at /proc and /sys costs as much as dozens of samples.
            let tick = if self.shows_status {
                TICK
            } else {
                (elapsed() / 2).clamp(TICK, SLOW_TICK)
            };
            let left = duration.map_or(tick, |it| it.saturating_sub(elapsed()));
            if left.is_zero() {
                break Reason::Duration;
            }
            if let Some(reason) = self.poll(child, left.min(tick)) {
                break reason;
            }
            if !recorder.has_targets() {
                break Reason::TargetsExited;
            }
            self.watch_cpus();
            if self.shows_status {
                show_status(elapsed(), recorder, shared);
            }
        };
        if self.shows_status {
            let _ = io::stderr().write_all(b"\r\x1b[K");
        }
        reason
    }

    /// Waits for the file to be finished. False if the user would rather not.
    pub fn wait_for_writer(&mut self) -> bool {
        let begun = Instant::now();
        loop {
            match self.poll(None, TICK) {
                Some(Reason::WriterEnded) => return true,
                Some(_) if begun.elapsed() > REPEAT_GRACE => return false,
                _ => {}
            }
        }
    }

    fn poll(&mut self, child: Option<&Child>, timeout: Duration) -> Option<Reason> {
        let sources = [
            Some(self.writer_done.as_fd()),
            Some(self.signals.as_fd()),
            child.map(AsFd::as_fd),
        ];
        let mut fds: Vec<_> = sources
            .into_iter()
            .flatten()
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
            .collect();
        // An interruption shows on the signals' socket the next time round.
        let _ = poll(&mut fds, Timespec::try_from(timeout).ok().as_ref());
        let ready = fds.iter().position(|fd| !fd.revents().is_empty())?;
        let _ = self.signals.read(&mut [0; 64]);
        Some([Reason::WriterEnded, Reason::Signal, Reason::CommandExited][ready])
    }

    fn watch_cpus(&mut self) {
        let online = CpuSet::online();
        if online != self.online {
            warn(format_args!(
                "the online CPUs are now {online}, not {}; one that comes online is not recorded",
                self.online
            ));
            self.online = online;
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

/// As nohup leaves SIGHUP.
fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 != 0)
}

fn show_status(elapsed: Duration, recorder: &Recorder, shared: &Shared) {
    let mut line = format!(
        "Recording {:.1} s: {}",
        elapsed.as_secs_f64(),
        counted(shared.samples.load(Relaxed), "sample")
    );
    if let stacks @ 1.. = shared.stacks.load(Relaxed) {
        line += &format!(
            ", {} whole",
            precise_percent(shared.whole_stacks.load(Relaxed), stacks)
        );
    }
    let losses = recorder.losses();
    let lost = losses.samples_lost + losses.samples_dropped + losses.records_lost;
    line += &format!(
        ", {lost} lost, {}. Ctrl-C stops.",
        size(shared.bytes.load(Relaxed))
    );
    let columns =
        rustix::termios::tcgetwinsize(io::stderr()).map_or(0, |it| usize::from(it.ws_col));
    if columns > 0 {
        line.truncate(columns - 1);
    }
    // The cursor goes back, so that a command's own output overwrites the line rather than follows it.
    let _ = io::stderr().write_all(format!("\r{line}\x1b[K\r").as_bytes());
}
