//! The open copies of an event.

use crate::ring::RingKind;
use crate::sys::EventFd;

/// One group on one CPU for one target.
pub(crate) struct Instance {
    /// The ring that it writes to.
    pub ring: RingKind,
    pub cpu: u32,
    /// The index of each member's event, the leader first.
    pub events: Vec<usize>,
    /// One for each of `events`.
    pub fds: Vec<EventFd>,
}

impl Instance {
    /// The index of the leader's event.
    pub fn leader(&self) -> usize {
        self.events[0]
    }
}
