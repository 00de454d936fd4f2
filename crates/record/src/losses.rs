//! Counting what could not be recorded.

use std::ops::AddAssign;

/// What a recording lacks, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Losses {
    /// Samples for which a ring had no room.
    pub samples_lost: u64,
    /// Samples that the kernel counts as lost although their ring had room.
    pub samples_withheld: u64,
    /// Samples dropped because the pipeline was behind.
    pub samples_dropped: u64,
    /// Dumps cut to 8 KiB because the pipeline was behind.
    pub dumps_shortened: u64,
    /// Mapping, task and switch records for which a ring had no room.
    pub records_lost: u64,
    /// Times that the kernel paused an event for sampling too fast.
    pub throttles: u64,
    /// Records that made no sense.
    pub unreadable: u64,
    /// Blocked threads whose stacks we were not permitted to read.
    pub waits_not_permitted: u64,
}

impl Losses {
    /// The samples and other records that are missing, whatever the cause.
    #[doc(hidden)]
    pub fn records(&self) -> u64 {
        self.samples_lost + self.samples_withheld + self.samples_dropped + self.records_lost
    }
}

impl AddAssign for Losses {
    fn add_assign(&mut self, other: Self) {
        self.samples_lost += other.samples_lost;
        self.samples_withheld += other.samples_withheld;
        self.samples_dropped += other.samples_dropped;
        self.dumps_shortened += other.dumps_shortened;
        self.records_lost += other.records_lost;
        self.throttles += other.throttles;
        self.unreadable += other.unreadable;
        self.waits_not_permitted += other.waits_not_permitted;
    }
}
