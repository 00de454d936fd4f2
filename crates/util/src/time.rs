//! Arithmetic between the times of records and [`Duration`]s.
//!
//! A time is a `u64` of nanoseconds, as in perf's records. A file can claim any time, so all of
//! this saturates.

use std::time::Duration;

/// A point on the records' clock.
pub trait Timestamp: Copy {
    /// The time `duration` later.
    fn plus(self, duration: Duration) -> Self;

    /// The time `duration` earlier.
    fn minus(self, duration: Duration) -> Self;

    /// How long after `earlier` this is, or zero.
    fn since(self, earlier: Self) -> Duration;
}

impl Timestamp for u64 {
    #[inline]
    fn plus(self, duration: Duration) -> Self {
        self.saturating_add(nanos(duration))
    }

    #[inline]
    fn minus(self, duration: Duration) -> Self {
        self.saturating_sub(nanos(duration))
    }

    #[inline]
    fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.saturating_sub(earlier))
    }
}

/// A duration in the unit of a clock event's period.
#[inline]
pub fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_overflows() {
        let second = Duration::from_secs(1);
        assert_eq!(5.plus(second), 1_000_000_005);
        assert_eq!(5.plus(Duration::MAX), u64::MAX);
        assert_eq!(5.minus(second), 0);
        assert_eq!([7.since(5), 5.since(7)].map(nanos), [2, 0]);
    }
}
