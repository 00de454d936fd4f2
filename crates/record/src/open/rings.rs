//! Sizing and mapping each CPU's rings.
//!
//! A CPU has a ring for each kind of record, so that a flood of samples cannot push out a mapping
//! or a switch, and so that every loss has a known kind.

use std::io;

use prec_format::{Attr, AttrFlags};

use super::attrs::rate_of;
use crate::dummy::dummy_attr;
use crate::events::Rate;
use crate::host::CpuSet;
use crate::ring::{CpuRings, Ring, SWITCH_RING_WAKEUPS};
use crate::sys::{EventFd, Subject};
use crate::{CallGraph, Settings};

const MIB: usize = 1 << 20;
/// How often a second the samples fill their ring. Each takes the full size of a dump.
const RING_FILLS_PER_SECOND: u64 = 8;
const MAX_RING_SIZE: usize = 64 * MIB;
/// 50 000 switch records: a tenth of a second of the worst storm.
const SIDEBAND_RING_SIZE: usize = 2 * MIB;
const SWITCH_RING_SIZE: usize = 8 * MIB;

/// The bytes in each of a CPU's rings; 0 for one that is not needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Sizes {
    pub samples: usize,
    pub sideband: usize,
    pub switches: usize,
    /// The ring of samples lasts as long as it should, so its reader can sleep through half of it.
    is_full_size: bool,
}

impl Sizes {
    pub fn wanted(settings: &Settings, samples_switches: bool) -> Self {
        let sample = match settings.call_graph {
            CallGraph::Dwarf(dump) => u64::from(dump).max(1024),
            _ => 1024,
        };
        let mut specs = settings.groups.iter().flat_map(|group| &group.events);
        // The rate of an event with a fixed period is unknown, so this is a guess.
        let rates = specs.clone().map(|spec| match rate_of(spec, settings) {
            Rate::Frequency(frequency) => frequency,
            Rate::Period(_) => 4000,
        });
        let per_second = rates.fold(0, u64::saturating_add).saturating_mul(sample);
        let samples =
            (per_second / RING_FILLS_PER_SECOND).clamp(MIB as u64, MAX_RING_SIZE as u64) as usize;
        let samples = settings
            .ring_size
            .unwrap_or(samples)
            .max(rustix::param::page_size())
            .next_power_of_two();
        let is_steady = specs.all(|spec| matches!(rate_of(spec, settings), Rate::Frequency(_)));
        Self {
            samples,
            is_full_size: is_steady && samples as u64 >= per_second / RING_FILLS_PER_SECOND,
            sideband: settings
                .ring_size
                .map_or(0, |_| samples)
                .max(SIDEBAND_RING_SIZE),
            switches: if samples_switches {
                SWITCH_RING_SIZE
            } else {
                0
            },
        }
    }

    pub fn total(self) -> usize {
        self.samples + self.sideband + self.switches
    }

    /// Halves the largest, but first a sideband ring that was enlarged. `None` at the minimum.
    pub fn smaller(self) -> Option<Self> {
        if self.sideband > SIDEBAND_RING_SIZE {
            return Some(Self {
                sideband: self.sideband / 2,
                ..self
            });
        }
        let limit = self.samples.max(self.switches).max(self.sideband * 4) / 2;
        (limit >= 4 * rustix::param::page_size()).then(|| Self {
            samples: self.samples.min(limit),
            sideband: self.sideband.min(limit / 4),
            switches: self.switches.min(limit),
            is_full_size: false,
        })
    }

    /// Shrinks until the rings of all CPUs take no more than a small part of the machine's memory.
    pub fn capped(mut self, cpus: usize, memory: usize) -> Self {
        let cap = (memory / 64).clamp(64 * MIB, 1024 * MIB);
        while self.total() * cpus > cap
            && let Some(smaller) = self.smaller()
        {
            self = smaller;
        }
        self
    }
}

pub(super) enum MapError {
    Open(io::Error),
    Map(io::Error),
}

impl From<MapError> for io::Error {
    fn from((MapError::Open(error) | MapError::Map(error)): MapError) -> Self {
        error
    }
}

/// Maps the rings of all `online` CPUs, shrinking `sizes` until the kernel grants the memory.
pub(super) fn map_all(
    online: &CpuSet,
    sampled: &CpuSet,
    sizes: &mut Sizes,
) -> Result<Vec<CpuRings>, MapError> {
    loop {
        let rings = online.as_slice().iter().map(|&cpu| {
            let optional = |size, part| {
                (size > 0 && sampled.contains(cpu))
                    .then(|| map(cpu, size, size / part))
                    .transpose()
            };
            let samples = optional(sizes.samples, if sizes.is_full_size { 2 } else { 4 })?;
            let switches = optional(sizes.switches, SWITCH_RING_WAKEUPS)?;
            Ok(CpuRings {
                cpu,
                sideband: map(
                    cpu,
                    sizes.sideband,
                    sizes.sideband.min(SIDEBAND_RING_SIZE) / 4,
                )?,
                samples,
                switches,
                scheduler: None,
            })
        });
        match (rings.collect(), sizes.smaller()) {
            (Err(MapError::Map(_)), Some(smaller)) => *sizes = smaller,
            (result, _) => return result,
        }
    }
}

/// A ring belongs to an idle event on ourselves: that of a target would hang up when its thread
/// exits, and could no longer be polled.
pub(super) fn map(cpu: u32, size: usize, wake_at: usize) -> Result<Ring, MapError> {
    let mut attr = Attr {
        wakeup: wake_at.min(u32::MAX as usize) as u32,
        ..dummy_attr()
    };
    attr.flags |= AttrFlags::WATERMARK;
    let owner =
        EventFd::open(&attr, Subject::Thread(0), Some(cpu), None).map_err(MapError::Open)?;
    Ring::map(owner, size).map_err(MapError::Map)
}

#[cfg(test)]
mod tests {
    use super::*;

    const WANTED: Sizes = Sizes {
        samples: 8 * MIB,
        sideband: 2 * MIB,
        switches: 8 * MIB,
        is_full_size: true,
    };

    #[test]
    fn a_laptop_keeps_its_rings_and_512_cpus_share_a_gigabyte() {
        assert_eq!(WANTED.capped(8, 16 << 30), WANTED);
        let large = WANTED.capped(512, 2 << 40);
        assert_eq!(
            large,
            Sizes {
                samples: MIB / 2,
                sideband: MIB / 8,
                switches: MIB / 2,
                is_full_size: false
            }
        );
    }

    #[test]
    fn shrinking_ends_with_whole_pages() {
        let smallest = std::iter::successors(Some(WANTED), |sizes| sizes.smaller())
            .last()
            .unwrap();
        assert_eq!(smallest.sideband, rustix::param::page_size());
        assert_eq!(smallest.samples, 4 * smallest.sideband);
    }
}
