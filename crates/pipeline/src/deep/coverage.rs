//! How well the readings of a thread's stack cover the time in which it ran.
//!
//! Samples are spread over running time. A reading of a blocked thread says nothing about that time,
//! and on a shared CPU the reader may get its turn only then.

use std::collections::VecDeque;
use std::time::Duration;

use prec_util::time::Timestamp;

/// The spacing of readings that is always enough.
const MIN_SPACING: Duration = Duration::from_millis(1);
/// Coverage is judged over this many of the latest readings.
const RECENT_READINGS: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Running,
    /// Stopped at an arbitrary point of its work, so one reading counts as a reading of it running.
    Preempted,
    /// Blocked, or not known to run.
    Stopped,
}

pub(super) struct Coverage {
    state: State,
    until: u64,
    running_time: Duration,
    /// How many readings found the thread running.
    readings: u64,
    /// The running time at each of the latest of them.
    recent: VecDeque<Duration>,
}

impl Coverage {
    pub fn starting_at(time: u64) -> Self {
        Self {
            state: State::Stopped,
            until: time,
            running_time: Duration::ZERO,
            readings: 0,
            recent: VecDeque::new(),
        }
    }

    /// The time up to which readings have been counted.
    pub fn until(&self) -> u64 {
        self.until
    }

    pub fn running_time(&self) -> Duration {
        self.running_time
    }

    pub fn readings(&self) -> u64 {
        self.readings
    }

    /// Says what the thread does from [`until`](Self::until) on.
    pub fn set(&mut self, state: State) {
        self.state = state;
    }

    /// Moves on to `time`, past readings that began at the given ascending times.
    pub fn advance(&mut self, time: u64, readings: impl IntoIterator<Item = u64>) {
        for begun in readings {
            self.pass(begun);
            match self.state {
                State::Stopped => break,
                State::Preempted => self.state = State::Stopped,
                State::Running => {}
            }
            self.readings += 1;
            if self.recent.len() == RECENT_READINGS {
                self.recent.pop_front();
            }
            self.recent.push_back(self.running_time);
        }
        self.pass(time);
    }

    fn pass(&mut self, time: u64) {
        if self.state == State::Running {
            self.running_time += time.since(self.until);
        }
        self.until = self.until.max(time);
    }

    /// The most running time that may lie between readings, on average.
    ///
    /// A caller that comes and goes between readings is misattributed for about this long before one of
    /// them catches it. So the bound is a thousandth of the running time so far.
    pub fn max_spacing(&self) -> Duration {
        (self.running_time / 1000).max(MIN_SPACING)
    }

    /// Whether the latest running time was read often enough.
    pub fn is_enough(&self) -> bool {
        let since = |first| self.running_time - first;
        self.recent.len() == RECENT_READINGS
            && since(self.recent[0]) <= self.max_spacing() * RECENT_READINGS as u32
    }
}
