//! The open copies of an event, and the ring that each writes to.

use super::CpuRings;
use crate::ring::Ring;
use crate::sys::EventFd;

/// What a set of descriptors is for, which decides its ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Sideband,
    Samples,
    EverySwitch,
    SomeSwitches,
}

/// One group on one CPU for one target, the leader first.
pub(crate) struct Instance {
    pub role: Role,
    pub cpu: u32,
    pub event: usize,
    pub fds: Vec<EventFd>,
}

impl CpuRings {
    pub(crate) fn of(&self, role: Role) -> &Ring {
        let ring = match role {
            Role::Sideband => None,
            Role::Samples => self.samples.as_ref(),
            Role::EverySwitch | Role::SomeSwitches => self.switches.as_ref(),
        };
        ring.unwrap_or(&self.sideband)
    }
}
