//! What the main thread does while a recording runs: signals, commands, delays and messages.

use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use prec_format::EventRole;
use prec_push::Pusher;
use prec_record::{Losses, heap, now};
use prec_session::End;
use prec_session::outputs::{Notice, Outputs, Remote};
use prec_symbols::names::escape_control_chars;
use prec_util::human::counted;
use rustix::event::epoll;

use super::args::Args;
use super::control::{Command, Control};
use super::delay::Delay;
use super::series::Series;
use super::signals::Signals;
use super::status;
use crate::messages::{say, warn};

pub type Session = prec_session::Session<Outputs>;

const STATUS_INTERVAL: Duration = Duration::from_millis(250);
/// With no status line, how soon a warning is shown.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(10);

/// Why a recording ends.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Duration,
    Signal,
    /// By --max-size or --control.
    Requested,
    Session(End),
}

pub struct Driver<'a> {
    args: &'a Args,
    signals: &'a Signals,
    remote: Remote,
    control: Option<Control>,
    delay: Delay,
    series: Series,
    /// Readable when there is something to do.
    poller: OwnedFd,
    polls_control: bool,
    /// The time of a snapshot whose ack is due once it is written. Later commands wait for that.
    awaited: Option<u64>,
    /// For each of the user's events.
    enabled: Vec<(String, bool)>,
    has_warned_of_request: bool,
    lost_when_warned: u64,
}

impl<'a> Driver<'a> {
    pub fn new(
        (args, signals): (&'a Args, &'a Signals),
        remote: Remote,
        control: Option<Control>,
        events: &[prec_format::Event],
    ) -> io::Result<Self> {
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        for fd in [signals.stop_fd(), signals.file_request_fd(), remote.as_fd()] {
            epoll::add(
                &poller,
                fd,
                epoll::EventData::new_u64(0),
                epoll::EventFlags::IN,
            )?;
        }
        let delay = args.delay.clone().unwrap_or_default();
        let own = events
            .iter()
            .take_while(|it| !it.role().is_waits() && it.role() != EventRole::Wakeups);
        Ok(Self {
            args,
            signals,
            remote,
            control,
            enabled: own
                .map(|it| (it.name.clone(), !delay.starts_disabled))
                .collect(),
            delay,
            series: Series::new(args),
            poller,
            polls_control: false,
            awaited: None,
            has_warned_of_request: false,
            lost_when_warned: 0,
        })
    }

    pub fn into_series(self) -> Series {
        self.series
    }

    /// Runs until there is a reason to stop.
    pub fn run(&mut self, session: &mut Session, pusher: Option<&Pusher>) -> Stop {
        let shows_status = !self.args.quiet && io::stderr().is_terminal();
        let interval = if shows_status {
            STATUS_INTERVAL
        } else {
            WARNING_INTERVAL
        };
        let mut next_upkeep = UPKEEP_INTERVAL;
        loop {
            self.poll_control();
            let deadlines = [self.args.duration, self.delay.next_change()]
                .into_iter()
                .flatten();
            let left = deadlines.map(|it| it.saturating_sub(session.elapsed()));
            let has_work =
                self.awaited.is_none() && self.control.as_ref().is_some_and(Control::has_lines);
            let timeout = left.fold(
                if has_work { Duration::ZERO } else { interval },
                Duration::min,
            );
            let end = match session.wait(Some(timeout), Some(self.poller.as_fd())) {
                // A stream of commands must not hide that the target has gone.
                Some(End::Interrupted) if !self.signals.is_stopping() => {
                    session.wait(Some(Duration::ZERO), None)
                }
                end => end,
            };
            if shows_status {
                status::clear();
            }
            session.take_warnings().iter().for_each(warn);
            pusher.iter().flat_map(|it| it.warnings()).for_each(warn);
            if self.args.long_run.is_long() && session.elapsed() >= next_upkeep {
                heap::trim();
                self.warn_of_losses(&session.statistics().losses);
                next_upkeep = session.elapsed() + UPKEEP_INTERVAL;
            }
            let stop = match end {
                Some(End::Interrupted) => Some(Stop::Signal),
                Some(end) => Some(Stop::Session(end)),
                None if self.args.duration.is_some_and(|it| session.elapsed() >= it) => {
                    Some(Stop::Duration)
                }
                None => self.step(session),
            };
            if let Some(stop) = stop {
                return stop;
            }
            if shows_status {
                status::show(session.elapsed(), &session.statistics());
            }
        }
    }

    /// Each time that they have doubled, since the summary may be weeks away.
    fn warn_of_losses(&mut self, losses: &Losses) {
        let lost = losses.records();
        if lost > 2 * self.lost_when_warned {
            self.lost_when_warned = lost;
            warn(format_args!(
                "lost {} so far, so the totals are too low; raise -m, or take fewer samples",
                counted(lost, "record")
            ));
        }
    }

    /// While a command is being served, the next must not wake us.
    fn poll_control(&mut self) {
        let (fd, is_wanted) = (
            self.control.as_ref().and_then(Control::fd),
            self.awaited.is_none(),
        );
        if let Some(fd) = fd.filter(|_| is_wanted != self.polls_control) {
            let _ = match is_wanted {
                true => epoll::add(
                    &self.poller,
                    fd,
                    epoll::EventData::new_u64(0),
                    epoll::EventFlags::IN,
                ),
                false => epoll::delete(&self.poller, fd),
            };
            self.polls_control = is_wanted;
        }
    }

    fn step(&mut self, session: &mut Session) -> Option<Stop> {
        if self.take_notices() {
            if !self.args.quiet {
                say("prec: the recording has reached --max-size, and stops");
            }
            return Some(Stop::Requested);
        }
        if self.signals.take_file_request() {
            self.request_file("SIGUSR2");
        }
        while let Some(is_on) = self.delay.take_due(session.elapsed()) {
            self.set_enabled(session, is_on, None);
        }
        let control = self.control.as_mut().filter(|_| self.awaited.is_none())?;
        // The poller would go on reporting a descriptor that we close and the caller keeps.
        if let Some(fd) = control
            .fd()
            .filter(|_| std::mem::take(&mut self.polls_control))
        {
            let _ = epoll::delete(&self.poller, fd);
        }
        let command = control.next()?;
        match &command {
            Command::SetEnabled(is_on, event) => {
                self.set_enabled(session, *is_on, event.as_deref())
            }
            Command::Snapshot => self.awaited = self.request_file("`snapshot`"),
            Command::ListEvents => {
                (session.header().codec.events().iter()).for_each(|it| say(&it.name))
            }
            Command::Stop | Command::Ping => {}
        }
        if self.awaited.is_none() {
            self.control.iter_mut().for_each(Control::ack);
        }
        (command == Command::Stop).then_some(Stop::Requested)
    }

    /// Returns whether the files have reached their greatest size.
    pub fn take_notices(&mut self) -> bool {
        let mut is_full = false;
        for notice in self.remote.notices() {
            match notice {
                Notice::Wrote(file) => self.series.add(file),
                Notice::Failed { end, error } => self.series.fail(end, &error),
                Notice::Warning(warning) => warn(warning),
                Notice::SizeReached => is_full = true,
            }
        }
        if self
            .awaited
            .take_if(|it| *it <= self.series.covered_until)
            .is_some()
        {
            self.control.iter_mut().for_each(Control::ack);
        }
        is_full
    }

    /// Returns the time that the file will reach, if there will be one.
    fn request_file(&mut self, what: &str) -> Option<u64> {
        if !self.args.long_run.has_series() {
            if !std::mem::replace(&mut self.has_warned_of_request, true) {
                warn(format_args!(
                    "{what} does nothing without --switch-output or --overwrite"
                ));
            }
            return None;
        }
        let time = now();
        self.remote.request_file(time);
        Some(time)
    }

    /// The recording is paused while no event is enabled, and only then are waits left out.
    fn set_enabled(&mut self, session: &mut Session, is_on: bool, name: Option<&str>) {
        let is_meant =
            |own: &str| name.is_none_or(|it| it == own || own.strip_suffix(":u") == Some(it));
        if !self.enabled.iter().any(|it| is_meant(&it.0)) {
            let known: Vec<_> = self.enabled.iter().map(|it| &*it.0).collect();
            let name = escape_control_chars(name.unwrap_or_default().as_bytes());
            return warn(format_args!(
                "--control cannot switch {name}; it can switch {}",
                known.join(", ")
            ));
        }
        let is_sampling = |all: &[(String, bool)]| all.iter().any(|it| it.1);
        let was_sampling = is_sampling(&self.enabled);
        (self.enabled.iter_mut().filter(|it| is_meant(&it.0))).for_each(|it| it.1 = is_on);
        if !is_sampling(&self.enabled) {
            return session.pause();
        }
        let disabled = self.enabled.iter().enumerate().filter(|(_, it)| !it.1);
        session.set_disabled_events(disabled.map(|it| it.0).collect());
        if !was_sampling {
            session.resume();
        }
    }
}
