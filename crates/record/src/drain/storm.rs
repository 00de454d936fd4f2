//! Telling when a CPU switches too often to take a stack at every switch.

/// Switches per second. A stack costs some microseconds, so this is about 2% of a CPU.
const STORM_RATE: u64 = 5000;
/// A burst of fewer switches is no storm, however fast.
const LEAST_SWITCHES: u64 = 100;
const WINDOW: u64 = 50_000_000;

#[derive(Default)]
pub(super) struct StormGuard {
    pub is_storm: bool,
    since: u64,
    switches: u64,
}

impl StormGuard {
    /// Adds switches, and returns whether that began or ended a storm.
    pub fn observe(&mut self, switches: u64, now: u64) -> bool {
        self.switches += switches;
        let elapsed = now.saturating_sub(self.since).max(1);
        let rate = self.switches * 1_000_000_000 / elapsed.min(WINDOW * 2);
        let was_storm = self.is_storm;
        if self.switches >= LEAST_SWITCHES && rate > STORM_RATE {
            self.is_storm = true;
        } else if elapsed >= WINDOW && rate < STORM_RATE / 2 {
            self.is_storm = false;
        }
        if elapsed >= WINDOW {
            (self.since, self.switches) = (now, 0);
        }
        self.is_storm != was_storm
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_begins_at_once_and_ends_after_a_calm_window() {
        let mut guard = StormGuard::default();
        let mut at = |millisecond: u64, switches| guard.observe(switches, millisecond * 1_000_000);
        assert!(!at(50, 100), "2000 a second are affordable");
        assert!(!at(51, 60), "a short burst is");
        assert!(at(52, 600));
        assert!(!at(100, 0), "the window still holds the storm");
        assert!(!at(120, 10));
        assert!(at(150, 10));
    }
}
