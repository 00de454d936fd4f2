//! Telling when a CPU switches too often to take a stack at every switch, and by how much.

use std::time::Duration;

use prec_util::time::{Timestamp, nanos};

/// The switches per second at which each level of storm begins. A stack costs up to 10 µs, and
/// each level takes about 5,000 a second at its top.
const LEVELS: [u64; 3] = [5000, 45_000, 120_000];
/// A burst of fewer switches is no storm, however fast.
const MIN_SWITCHES: u64 = 100;
const WINDOW: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct StormDetector {
    /// 0 while the CPU is calm.
    pub level: usize,
    since: u64,
    switches: u64,
}

impl StormDetector {
    pub fn starting_at(level: usize, since: u64) -> Self {
        Self {
            level,
            since,
            switches: 0,
        }
    }

    /// Adds switches. The level rises at once, and falls after a window at half its rate.
    pub fn observe(&mut self, switches: u64, now: u64) {
        self.switches += switches;
        let elapsed = now.since(self.since).max(Duration::from_nanos(1));
        let level_of = |switches: u64, elapsed: Duration| {
            LEVELS
                .partition_point(|&threshold| switches * 1_000_000_000 / nanos(elapsed) > threshold)
        };
        let counted = elapsed.min(WINDOW * 2);
        if self.switches >= MIN_SWITCHES {
            self.level = self.level.max(level_of(self.switches, counted));
        }
        if elapsed >= WINDOW {
            self.level = self.level.min(level_of(self.switches * 2, counted));
            (self.since, self.switches) = (now, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_grows_at_once_and_abates_after_a_calmer_window() {
        let mut storm = StormDetector::default();
        let mut at = |millisecond: u64, switches| {
            storm.observe(switches, millisecond * 1_000_000);
            storm.level
        };
        assert_eq!(at(50, 100), 0, "2000 a second are affordable");
        assert_eq!(at(51, 60), 0, "a short burst is");
        assert_eq!(at(54, 60), 1);
        assert_eq!(at(56, 5000), 3);
        assert_eq!(at(100, 0), 3, "the window still holds the storm");
        assert_eq!(at(150, 2000), 2);
        assert_eq!(at(170, 10), 2);
        assert_eq!(at(200, 10), 0);
    }
}
