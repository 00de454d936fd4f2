//! What an event's samples mean.

use std::time::Duration;

use crate::software::{BPF_OUTPUT, CONTEXT_SWITCHES, CPU_CLOCK, DUMMY, TASK_CLOCK};
use crate::{Attr, AttrFlags, Event, OFF_CPU_EVENT, SampleType, WAKEUP_EVENT};

/// What an event is for. Code asks this, and never relies on the event's place in a list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventRole {
    /// The user asked for its samples.
    Sampling,
    /// It has no samples, and only brings mapping, task and switch records.
    Sideband,
    /// Each sample is time off the CPU.
    Waits,
    /// The same from perf's BPF program, whose sums of short waits come at the end of the file.
    PerfWaits,
    /// Takes the stack at every context switch, as long as switches are few. Never in a file.
    EverySwitch,
    /// Takes the stack at some context switches, in a storm. Never in a file.
    SomeSwitches,
    /// Stacks of blocked threads, read through /proc. A sample's time is when the reading ended,
    /// and its period is how long the reading took. Never in a file.
    BlockedThreads,
    /// Each sample is the wake-up that ended a wait.
    Wakeups,
    /// One of the scheduler's tracepoints, from which wake-ups are made. Never in a file.
    Scheduler,
}

impl EventRole {
    /// Whether the samples are time off the CPU.
    pub fn is_waits(self) -> bool {
        matches!(self, Self::Waits | Self::PerfWaits)
    }

    /// Whether the samples only bring the stacks of waits, and so never reach a file.
    pub fn is_wait_source(self) -> bool {
        matches!(
            self,
            Self::EverySwitch | Self::SomeSwitches | Self::BlockedThreads
        )
    }
}

impl Event {
    /// The role of an event in a file. Only the recorder knows the roles that are in none.
    pub fn role(&self) -> EventRole {
        match (self.name == OFF_CPU_EVENT, self.attr.kind, self.attr.config) {
            (true, _, BPF_OUTPUT) => EventRole::PerfWaits,
            (true, ..) => EventRole::Waits,
            (false, Attr::SOFTWARE, DUMMY) => EventRole::Sideband,
            (false, Attr::SOFTWARE, CONTEXT_SWITCHES) if self.is_wakeups() => EventRole::Wakeups,
            (false, ..) => EventRole::Sampling,
        }
    }

    fn is_wakeups(&self) -> bool {
        self.name == WAKEUP_EVENT && self.attr.sample_type.contains(SampleType::RAW)
    }
}

impl Attr {
    /// Whether the event's period is nanoseconds on the CPU.
    pub fn is_clock(&self) -> bool {
        self.kind == Self::SOFTWARE && matches!(self.config, CPU_CLOCK | TASK_CLOCK)
    }

    /// The time between the samples of a busy thread, if that is fixed.
    pub fn sample_interval(&self) -> Option<Duration> {
        let nanoseconds = match self.flags.contains(AttrFlags::FREQ) {
            true => 1_000_000_000_u64.checked_div(self.sample_period)?,
            false => self.is_clock().then_some(self.sample_period)?,
        };
        (nanoseconds > 0).then(|| Duration::from_nanos(nanoseconds))
    }
}
