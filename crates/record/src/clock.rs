//! The clock that records are stamped with.

use rustix::time::{ClockId, clock_gettime};

/// The time on the events' clock, in nanoseconds: `CLOCK_MONOTONIC` outside any time namespace.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    (time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
        .saturating_add_signed(-crate::host::monotonic_offset())
}
