//! Finds out what the kernel allows by asking for it.

use std::io;

use prec_format::{Attr, AttrFlags};

use super::{HostState, Refusal, Scope};
use crate::ring::Ring;
use crate::sys::{EventFd, Subject};

impl HostState {
    /// Whether the event can be sampled, in user mode at least: on this thread, or else on all of `cpu`.
    pub fn try_open(&self, attr: &Attr, cpu: Option<u32>) -> Result<(), Refusal> {
        let mut attr = Attr {
            sample_period: 1_000_000,
            flags: attr.flags | AttrFlags::DISABLED,
            ..attr.clone()
        };
        let opened = open(&attr, cpu).or_else(|error| {
            if error.kind() != io::ErrorKind::PermissionDenied {
                return Err(error);
            }
            attr.flags |= AttrFlags::EXCLUDE_KERNEL | AttrFlags::EXCLUDE_HV;
            open(&attr, cpu)
        });
        opened
            .map(drop)
            .map_err(|error| self.explain_open(&error, &attr, scope(cpu)))
    }

    /// Records exactly `attr` while `work` runs, and returns the records that fit a ring of `bytes`.
    pub fn try_recording(
        &self,
        attr: &Attr,
        cpu: Option<u32>,
        bytes: u64,
        work: impl FnOnce(),
    ) -> Result<Vec<u8>, Refusal> {
        let event = open(attr, cpu).map_err(|error| self.explain_open(&error, attr, scope(cpu)))?;
        let size = (bytes as usize)
            .max(rustix::param::page_size())
            .next_power_of_two();
        let mut ring = Ring::map(event, size).map_err(|error| self.explain_mmap(&error, bytes))?;
        work();
        let mut records = Vec::new();
        ring.consume(|first, second| records = [first, second].concat());
        Ok(records)
    }
}

fn open(attr: &Attr, cpu: Option<u32>) -> io::Result<EventFd> {
    let subject = cpu.map_or(Subject::Thread(0), |_| Subject::Everything);
    EventFd::open(attr, subject, cpu, None)
}

fn scope(cpu: Option<u32>) -> Scope {
    cpu.map_or(Scope::Own, Scope::Cpu)
}
