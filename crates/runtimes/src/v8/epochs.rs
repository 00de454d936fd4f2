//! When a heap had its major collections. Only those move or free code and bytecode.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use super::layout::{STATE_TO_COUNT, Version};
use crate::Memory;

/// Far more than pass between a sample and its walk.
const MAX_EPOCHS: usize = 64;

/// The time between two major collections, or that of one. They alternate, counting up from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Epoch(u64);

impl Epoch {
    /// The present one. It fails once the thread has exited, since a new worker may get the address
    /// of its heap.
    pub fn read(memory: &dyn Memory, version: &Version, heap: u64) -> Option<Self> {
        const MARK_COMPACT: u32 = 2;
        const LAST_STATE: u32 = 5;
        let mut bytes = [0; STATE_TO_COUNT as usize + 8];
        let len = memory.read_as_thread(heap.checked_add(version.heap_state)?, &mut bytes);
        let int = |at: u64| {
            Some(u32::from_le_bytes(
                *bytes[..len].get(at as usize..)?.first_chunk()?,
            ))
        };
        let (state, major, all) = (int(0)?, int(STATE_TO_COUNT)?, int(STATE_TO_COUNT + 4)?);
        // A collection is counted after it has set the state, and before it moves anything.
        let number = (2 * u64::from(major)).saturating_sub((state == MARK_COMPACT).into());
        (state <= LAST_STATE && major <= all).then_some(Self(number))
    }

    pub fn is_collecting(self) -> bool {
        self.0 % 2 == 1
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

/// The times at which a heap is known to have been in each of its latest epochs.
#[derive(Default)]
pub(super) struct Epochs(VecDeque<(Epoch, RangeInclusive<u64>)>);

impl Epochs {
    /// Adds what was read at some moment of `during`, and returns the latest epoch.
    pub fn add(&mut self, epoch: Epoch, during: RangeInclusive<u64>) -> Epoch {
        let (before, after) = during.into_inner();
        match self.0.back_mut() {
            Some((last, times)) if *last == epoch => {
                *times = *times.start()..=before.max(*times.end());
            }
            // Another walk has read it since, or a collection is not yet counted.
            Some(&mut (last, _)) if last > epoch => return last,
            _ => {
                if self.0.len() == MAX_EPOCHS {
                    self.0.pop_front();
                }
                let start = if epoch.0 == 0 { 0 } else { after };
                self.0.push_back((epoch, start..=before));
            }
        }
        epoch
    }

    /// Whether a new reading could tell more about `time`.
    pub fn end_before(&self, time: u64) -> bool {
        self.0.back().is_none_or(|it| *it.1.end() < time)
    }

    /// `None` if a collection was too near to tell, or under way.
    pub fn at(&self, time: u64) -> Option<Epoch> {
        let found = self.0.iter().rfind(|it| it.1.contains(&time));
        found.map(|it| it.0).filter(|it| !it.is_collecting())
    }

    /// The last epoch between collections that had been seen by `time`, and since when.
    pub fn last_before(&self, time: u64) -> Option<(Epoch, u64)> {
        let mut seen = self.0.iter().map(|(epoch, times)| (*epoch, *times.start()));
        seen.rfind(|&(epoch, start)| start <= time && !epoch.is_collecting())
    }
}
