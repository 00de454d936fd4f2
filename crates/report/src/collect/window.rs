//! The time that a recording spans, and the part of it that was asked for.

use std::ops::Range;
use std::time::Duration;

use prec_util::time::Timestamp;

use crate::TimeRange;

/// perf stamps its totals of short waits with made-up times from here on.
const FIRST_FAKE_TIME: u64 = 0xffff_ffff_0000_0000;

pub(super) struct Window {
    asked: Range<u64>,
    is_relative: bool,
    is_filter: bool,
    /// From the start of the first record to the end of the last, so far.
    span: Option<Range<u64>>,
    /// The start of the first record, which a relative range counts from.
    pub(super) zero: Option<u64>,
}

impl Window {
    /// A fraction needs `samples`, the times of the first sample and the last.
    pub(super) fn new(asked: Option<&TimeRange>, samples: Option<Range<u64>>) -> Option<Self> {
        let range = match asked {
            None => 0..u64::MAX,
            Some(TimeRange::Absolute(range) | TimeRange::Relative(range)) => range.clone(),
            Some(TimeRange::Fraction(part)) => {
                let samples = samples?;
                let length = samples.end.saturating_sub(samples.start) as f64 + 1.0;
                let at = |fraction: f64| samples.start.saturating_add((length * fraction) as u64);
                at(part.start)..at(part.end)
            }
        };
        Some(Self {
            asked: range,
            is_relative: matches!(asked, Some(TimeRange::Relative(_))),
            is_filter: asked.is_some(),
            span: None,
            zero: None,
        })
    }

    /// Takes note of something that ended at `time`. Records about the past have time zero.
    pub(super) fn extend(&mut self, time: u64, length: u64) {
        if time == 0 || time >= FIRST_FAKE_TIME {
            return;
        }
        let start = time.saturating_sub(length);
        self.zero.get_or_insert(start);
        let span = self.span.get_or_insert(start..time);
        span.end = span.end.max(time);
        // A relative range must stay where it was once samples have been filtered by it.
        if !self.is_relative {
            span.start = span.start.min(start);
        }
    }

    pub(super) fn origin(&self) -> u64 {
        self.span.as_ref().map_or(0, |span| span.start)
    }

    pub(super) fn end(&self) -> u64 {
        self.span.as_ref().map_or(0, |span| span.end)
    }

    /// What was asked for.
    pub(super) fn range(&self) -> Range<u64> {
        let origin = if self.is_relative { self.origin() } else { 0 };
        self.asked.start.saturating_add(origin)..self.asked.end.saturating_add(origin)
    }

    pub(super) fn contains(&self, time: u64) -> bool {
        !self.is_filter || time < FIRST_FAKE_TIME && self.range().contains(&time)
    }

    /// The end and the length of the part that was asked for, of something that ended at `time`.
    pub(super) fn clip(&self, time: u64, length: u64) -> Option<(u64, u64)> {
        if !self.is_filter {
            return Some((time, length));
        }
        let range = self.range();
        let (start, end) = (
            time.saturating_sub(length).max(range.start),
            time.min(range.end),
        );
        (start < end && time < FIRST_FAKE_TIME).then(|| (end, end - start))
    }

    /// The part of `span` that was asked for.
    pub(super) fn part_of(&self, span: &Range<u64>) -> Option<Range<u64>> {
        let (end, length) = self.clip(span.end, span.end - span.start)?;
        Some(end - length..end)
    }

    /// Whether `span` reaches no more than `margin` outside what was asked for.
    pub(super) fn holds(&self, span: &Range<u64>, margin: Duration) -> bool {
        let range = self.range();
        range.start <= span.start.plus(margin) && span.end.minus(margin) <= range.end
    }

    pub(super) fn is_filter(&self) -> bool {
        self.is_filter
    }

    /// How much of the recording was asked for.
    pub(super) fn duration(&self) -> u64 {
        let clip = |span: &Range<u64>| self.clip(span.end, span.end - span.start);
        self.span
            .as_ref()
            .and_then(clip)
            .map_or(0, |(_, length)| length)
    }

    pub(super) fn is_real(time: u64) -> bool {
        time < FIRST_FAKE_TIME
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_is_clipped_to_the_range() {
        let mut window = Window::new(Some(&TimeRange::Relative(10..30)), None).unwrap();
        window.extend(0, 0);
        window.extend(1100, 100);
        window.extend(FIRST_FAKE_TIME + 1, 5);
        assert_eq!(window.clip(1100, 100), Some((1030, 20)));
        assert_eq!(window.clip(1015, 100), Some((1015, 5)));
        assert_eq!(window.clip(1100, 70), None);
        assert_eq!(
            [1009, 1010, 1030].map(|time| window.contains(time)),
            [false, true, false]
        );
        assert_eq!(window.duration(), 20);
    }
}
