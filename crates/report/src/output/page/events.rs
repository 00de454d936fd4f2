//! The page's events, and how they are kept within a number.

use prec_util::human::{duration, number};
use rustc_hash::FxHashMap;

use super::columns::Columns;
use crate::tracks::Event;

/// Each redraw passes over them once or twice.
const MAX_EVENTS: usize = 2_500_000;
/// The finest coarse timeline has about so many steps.
const MAX_STEPS: u64 = 20_000;

/// An [`Event`] of one of the page's rows, with its time counted from the recording's start.
#[derive(Clone, Copy)]
pub(super) struct PageEvent {
    pub start: i64,
    pub event: Event,
    /// The page's number for what ended a single wait, and how long after the wait's end it came.
    pub waker: Option<(u32, u64)>,
}

/// If there are too many, sums each row's short events within steps of time, whose length it returns.
pub(super) fn coarsen(events: &mut Vec<PageEvent>, omissions: &mut Vec<String>) -> u64 {
    if events.len() <= MAX_EVENTS {
        return 0;
    }
    let end = events
        .iter()
        .map(|it| it.start)
        .max()
        .unwrap_or(0)
        .unsigned_abs();
    let steps = (3..18).flat_map(|power| [1, 2, 5].map(|it| it * 10u64.pow(power)));
    let (count, mut last) = (events.len(), 0);
    // Each step is a multiple of the one before, so that no sum is divided again.
    for step in steps.filter(|&it| it >= end / MAX_STEPS) {
        if last == 0 || step % last == 0 {
            sum_by_step(events, step);
            last = step;
        }
        if events.len() <= MAX_EVENTS || last > end {
            break;
        }
    }
    omissions.push(format!(
        "A page holds {} samples and switches, and there are {}. So ranges move in steps of {}, and shorter waits cannot be chosen one by one. Narrow it with --pid, --from or --to.",
        number(MAX_EVENTS as u64),
        number(count as u64),
        duration(last)
    ));
    last
}

fn sum_by_step(events: &mut Vec<PageEvent>, step: u64) {
    let mut sums = FxHashMap::<(u32, i64), Event>::default();
    events.retain(|&PageEvent { start, event, .. }| {
        if event.length >= step || event.flags & (Event::MERGED | Event::TIMELESS) != 0 {
            return true;
        }
        let first = start.div_euclid(step as i64) * step as i64;
        let beyond = (start.abs_diff(first) + event.length).saturating_sub(step);
        for (start, amount, count) in [
            (first, event.amount.saturating_sub(beyond), event.count),
            (first + step as i64, beyond, 0),
        ] {
            if amount > 0 || count > 0 {
                let empty = Event {
                    length: step,
                    amount: 0,
                    count: 0,
                    flags: Event::COARSE,
                    ..event
                };
                let sum = sums.entry((event.row, start)).or_insert(empty);
                (sum.amount, sum.count) = (
                    sum.amount.saturating_add(amount),
                    sum.count.saturating_add(count),
                );
            }
        }
        false
    });
    events.extend(sums.into_iter().map(|((_, start), event)| PageEvent {
        start,
        event,
        waker: None,
    }));
}

pub(super) fn write(events: &[PageEvent], columns: &mut Columns) {
    let all = || events.iter();
    columns.add_differences("eventRow", all().map(|it| it.event.row));
    columns.add_differences("eventStart", all().map(|it| it.start));
    columns.add("eventLength", all().map(|it| it.event.length));
    // Nearly always nothing, or one period again and again.
    columns.add(
        "eventAmount",
        all().map(|it| i128::from(it.event.amount) - i128::from(it.event.length)),
    );
    columns.add(
        "eventCount",
        all().map(|it| it.event.count.min(i32::MAX as u32)),
    );
    columns.add("eventFlags", all().map(|it| it.event.flags));
    columns.add(
        "eventWaker",
        all().map(|it| it.waker.map_or(-1, |it| i64::from(it.0))),
    );
    columns.add(
        "eventWokenAfter",
        all().map(|it| it.waker.map_or(0, |it| it.1)),
    );
}
