//! Working out the spans of merged waits in files from prec 0.1.0, which do not give them.
//!
//! That recorder stamped merged waits with the time of writing. It wrote those that had their own
//! stacks every 250 ms, and held the others back, by class of length, for up to 2 s more.

use std::ops::Range;

use prec_format::WaitNote;

use super::ledger::Ledger;

pub(super) const FLUSH_INTERVAL: u64 = 250_000_000;
const MAX_HOLD: u64 = 2_000_000_000;
/// The upper bounds of the classes. A longer wait was never merged.
pub(super) const CLASSES: [u64; 3] = [100_000, 1_000_000, 8_000_000];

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
    /// A span that holds all the waits of a sample at `time`, if the ledger has any that fit.
    pub(super) fn span(
        &mut self,
        ledger: &Ledger,
        (time, period): (u64, u64),
        note: WaitNote,
        has_own_stack: bool,
    ) -> Option<Range<u64>> {
        let mut after = self.any.before(time);
        let mut reach = FLUSH_INTERVAL;
        if !has_own_stack {
            // A small share's longest wait was cut to the share, and does not tell its class.
            let class = CLASSES.iter().position(|&bound| note.longest < bound);
            let class = class.filter(|_| !note.estimated || note.longest < period);
            after = class.map_or(0, |class| self.by_class[class].before(time));
            reach += MAX_HOLD;
        }
        let end = ledger.last_end(time)?;
        let start = ledger.next_start(after.max(end.saturating_sub(reach)))?;
        (start < end).then_some(start..end)
    }
}
