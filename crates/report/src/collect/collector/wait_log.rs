//! A thread's recent waits of one kind that have no sample of their own, by its switch records.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use prec_util::time::Timestamp;

/// The recorder holds merged waits back for a little over 2 s.
const KEEP_WAITS: Duration = Duration::from_secs(3);

struct Wait {
    start: u64,
    end: u64,
    /// The total of all earlier waits.
    before: u64,
}

#[derive(Default)]
pub(super) struct WaitLog {
    waits: VecDeque<Wait>,
    total: u64,
}

impl WaitLog {
    pub(super) fn is_empty(&self) -> bool {
        self.waits.is_empty()
    }

    /// Returns false for a wait that is out of order.
    pub(super) fn push(&mut self, Range { start, end }: Range<u64>) -> bool {
        let latest = self.waits.back().map_or(0, |it| it.end);
        if start < latest || end < start {
            return false;
        }
        let old = self
            .waits
            .front()
            .filter(|it| latest.since(it.end) > KEEP_WAITS);
        if old.is_some() {
            self.waits.drain(..self.ended_by(latest.minus(KEEP_WAITS)));
        }
        let before = self.total;
        self.waits.push_back(Wait { start, end, before });
        self.total += end - start;
        true
    }

    /// Takes back the latest wait, if it is this one.
    pub(super) fn pop(&mut self, wait: &Range<u64>) -> bool {
        let is_latest = self.waits.back().map(|it| it.start..it.end).as_ref() == Some(wait);
        if is_latest {
            self.waits.pop_back();
            self.total -= wait.end - wait.start;
        }
        is_latest
    }

    fn ended_by(&self, time: u64) -> usize {
        self.waits.partition_point(|it| it.end <= time)
    }

    /// The end of the last wait that ended by `time`.
    pub(super) fn last_end(&self, time: u64) -> Option<u64> {
        Some(self.waits[self.ended_by(time).checked_sub(1)?].end)
    }

    /// The start of the first wait that ended after `time`.
    pub(super) fn next_start(&self, time: u64) -> Option<u64> {
        Some(self.waits.get(self.ended_by(time))?.start)
    }

    fn total_until(&self, time: u64) -> u64 {
        let next = self.waits.get(self.ended_by(time));
        next.map_or(self.total, |it| it.before + time.saturating_sub(it.start))
    }

    /// The nanoseconds of waiting within `span`.
    pub(super) fn length(&self, span: &Range<u64>) -> u64 {
        self.total_until(span.end) - self.total_until(span.start)
    }

    /// The number of waits that overlap `span`.
    pub(super) fn count(&self, span: &Range<u64>) -> u64 {
        let begun = self.waits.partition_point(|it| it.start < span.end);
        begun.saturating_sub(self.ended_by(span.start)) as u64
    }

    /// The time by which a `fraction` of the waiting within `span` was over, if there is any.
    pub(super) fn time_at(&self, span: &Range<u64>, fraction: f64) -> Option<u64> {
        let last = self.length(span).checked_sub(1)?;
        let total = self.total_until(span.start) + last.min((last as f64 * fraction) as u64);
        let begun = self.waits.partition_point(|it| it.before <= total);
        let wait = &self.waits[begun.checked_sub(1)?];
        Some(wait.start + (total - wait.before))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_span_holds_the_parts_of_the_waits_that_overlap_it() {
        let mut log = WaitLog::default();
        for wait in [10..20, 30..34, 50..70, 80..90] {
            assert!(log.push(wait));
        }
        assert!(!log.push(85..95) && !log.pop(&(50..70)) && log.pop(&(80..90)));
        let measure = |span| (log.length(&span), log.count(&span));
        assert_eq!(
            [0..100, 15..52, 20..30, 55..56].map(measure),
            [(34, 3), (11, 3), (0, 0), (1, 1)]
        );
        let at = |fraction| log.time_at(&(15..52), fraction);
        assert_eq!([0.0, 0.6, 1.0].map(at), [15, 31, 51].map(Some));
        assert_eq!(log.time_at(&(20..30), 0.5), None);
    }
}
