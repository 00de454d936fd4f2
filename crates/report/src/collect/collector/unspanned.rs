//! Working out the spans of merged waits in files from prec 0.1.0, which do not give them.
//!
//! That recorder stamped merged waits with the time of writing. It wrote those that had their own
//! stacks every 250 ms, and held the others back, by class of length, for up to 2 s more.

use std::ops::Range;
use std::time::Duration;

use prec_format::WaitNote;
use prec_util::time::{Timestamp, nanos};

use super::wait_log::WaitLog;

pub(super) const FLUSH_INTERVAL: Duration = Duration::from_millis(250);
const MAX_HOLD: Duration = Duration::from_secs(2);
/// The upper bounds of the classes. A longer wait was never merged.
pub(super) const CLASSES: [Duration; 3] = [
    Duration::from_micros(100),
    Duration::from_millis(1),
    Duration::from_millis(8),
];

/// The last two times at which something was written.
#[derive(Clone, Copy, Default)]
struct Writes([u64; 2]);

impl Writes {
    /// Takes note of `time`, and returns the one before.
    fn before(&mut self, time: u64) -> u64 {
        if self.0[1] != time {
            self.0 = [self.0[1], time];
        }
        self.0[0]
    }
}

/// When one thread's merged waits of one kind were written.
#[derive(Default)]
pub(super) struct Flushes {
    any: Writes,
    by_class: [Writes; CLASSES.len()],
}

impl Flushes {
    /// A span that holds all the waits of a sample at `time`, if the log has any that fit.
    pub(super) fn span(
        &mut self,
        log: &WaitLog,
        (time, period): (u64, u64),
        note: WaitNote,
        has_own_stack: bool,
    ) -> Option<Range<u64>> {
        let mut after = self.any.before(time);
        let mut reach = FLUSH_INTERVAL;
        if !has_own_stack {
            // A small share's longest wait was cut to the share, and does not tell its class.
            let class = CLASSES
                .iter()
                .position(|&bound| note.longest < nanos(bound));
            let class = class.filter(|_| !note.estimated || note.longest < period);
            after = class.map_or(0, |class| self.by_class[class].before(time));
            reach += MAX_HOLD;
        }
        let end = log.last_end(time)?;
        let start = log.next_start(after.max(end.minus(reach)))?;
        (start < end).then_some(start..end)
    }
}
