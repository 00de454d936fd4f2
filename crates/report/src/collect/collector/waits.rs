//! Counting `offcpu-time` samples, and placing merged waits in a range or on a timeline.
//!
//! A merged sample says how long a stack waited within a span, and the switch records say exactly
//! when the thread waited. So a range gets its exact total, divided as the samples divide it.

use std::ops::Range;
use std::time::Duration;

use prec_format::{StackEnd, StackNote, WaitNote};
use prec_pipeline::Wait;
use prec_util::time::{Timestamp, nanos};
use rustc_hash::FxHashMap;

use super::unspanned::{self, Flushes};
use super::wait_log::WaitLog;
use super::{Collector, Key, ThreadId};
use crate::collect::tracks::Switched;
use crate::collect::window::Window;
use crate::intern::PathId;
use crate::profile::{TimelineEvent, TimelineEventKind, Totals};
use crate::tracks::Event;

/// A stack is shown in a range only if it was taken at most this far outside.
pub(crate) const MAX_STACK_DISTANCE: Duration = Duration::from_millis(100);
/// On a timeline a sample is spread over its span in at most this many pieces.
const MAX_PIECES: u64 = 256;
/// Less than this is left over by rounding alone.
const ROUNDING: u64 = 1000;

/// A thread, and whether its waits were preempted.
type WaiterId = (ThreadId, bool);

/// The waits of one kind of one thread.
#[derive(Default)]
struct Waiter {
    log: WaitLog,
    flushes: Flushes,
    /// The start of the current wait, if a sample has covered it already.
    claimed: Option<u64>,
    /// The part of the log's waits that lies in the range.
    in_range: Totals,
    /// How much of that is covered by samples wholly in the range, and by samples that cross its ends.
    inside: Totals,
    crossing: Totals,
    /// Where time goes that no sample accounts for. The recorder did not follow a thread that has
    /// no samples at all.
    event: Option<usize>,
    thread: Option<u32>,
    /// For the page, all the log's waits within the range.
    logged: Vec<Range<u64>>,
    /// Under the last of its names that the filter keeps.
    kept_thread: Option<u32>,
}

/// The part of a merged sample that lies in the range.
struct Share {
    waiter: WaiterId,
    key: Key,
    totals: Totals,
    crosses_an_end: bool,
    /// The runnable part of the whole sample, and its period.
    runnable: (u64, u64),
    /// When it waited, if its stack is from another time.
    borrowed_for: Option<Range<u64>>,
    /// The part of its span that lies in the range.
    part: Range<u64>,
    /// The time of the waits is too uncertain to put them on a timeline.
    lacks_time: bool,
    /// The end and the length of each piece on the timeline.
    pieces: Vec<(u64, u64)>,
}

/// Followed only for a range or a timeline.
#[derive(Default)]
pub(super) struct MergedWaits {
    waiters: FxHashMap<WaiterId, Waiter>,
    shares: Vec<Share>,
    /// The threads and stacks that were seen in the range or near it, from when until when.
    nearby: FxHashMap<(u32, PathId), Range<u64>>,
    has_spans: bool,
}

impl MergedWaits {
    fn saw(&mut self, key: Key, during: Range<u64>) {
        let seen = self
            .nearby
            .entry((key.thread, key.stack))
            .or_insert(during.clone());
        *seen = seen.start.min(during.start)..seen.end.max(during.end);
    }

    /// A borrowed stack may fill a gap between two sightings, but not spread before the first or
    /// after the last, where the program may have been in another phase.
    fn is_far(&self, share: &Share) -> bool {
        let Some(seen) = self.nearby.get(&(share.key.thread, share.key.stack)) else {
            return true;
        };
        share
            .borrowed_for
            .as_ref()
            .is_some_and(|span| span.end <= seen.start || seen.end <= span.start)
    }

    /// Frees the waits of a thread whose samples have all come.
    pub(super) fn exit(&mut self, task: ThreadId) {
        for preempted in [false, true] {
            if let Some(waiter) = self.waiters.get_mut(&(task, preempted)) {
                waiter.log = WaitLog::default();
            }
        }
    }
}

impl Collector {
    pub(super) fn places_waits(&self) -> bool {
        self.has_waits && (self.window.is_filter() || self.options.timeline || self.options.page)
    }

    /// Takes note of a wait that the switch records show.
    pub(super) fn switched_out(&mut self, id: WaiterId, wait: Range<u64>, thread: Option<u32>) {
        let waiter = self.merged.waiters.entry(id).or_default();
        if waiter.claimed.take() != Some(wait.start)
            && waiter.log.push(wait.clone())
            && let Some(part) = self.window.part_of(&wait)
        {
            waiter.in_range += Totals::one_wait(part.end - part.start);
            (waiter.thread, waiter.kept_thread) = (thread, thread.or(waiter.kept_thread));
            waiter
                .logged
                .extend(thread.filter(|_| self.options.page).map(|_| part));
        }
    }

    pub(super) fn wait(&mut self, wait: &Wait<'_>) {
        let sample = wait.resolved.sample;
        self.samples[sample.event] += 1;
        self.window.extend(sample.time, sample.period);
        if let Some(note) = wait.note.filter(|_| self.places_waits())
            && let Some(span) = self.span_of(wait, note)
        {
            self.merged_wait(wait, note, span);
        } else {
            let key = self.plain_wait(wait);
            self.log_wait(wait, key);
        }
    }

    /// Counts a single wait, or merged ones whose times do not matter.
    fn plain_wait(&mut self, wait: &Wait<'_>) -> Option<Key> {
        let sample = wait.resolved.sample;
        let (time, period) = self
            .window
            .clip(sample.time, sample.period)
            .filter(|_| self.keeps_cpu(sample.cpu))?;
        let mut key = self.key(&wait.resolved)?;
        let mut totals = Totals::one_wait(period);
        match wait.note {
            Some(note) => (key.preempted, totals) = (note.preempted, totals_of(note, period)),
            None => self.caveats.uncounted_waits |= !Window::is_real(time),
        }
        if self.window.is_filter() {
            self.merged.saw(key, time.saturating_sub(period)..time);
        }
        // That of a single wait is at its end, which a range may have cut off.
        let runnable = wait.note.map_or(0, |it| {
            it.runnable.saturating_sub(sample.time - time).min(period)
        });
        let [blocked, queued] = split(totals, (runnable, period));
        // A wait that was woken at once has still blocked, and counts.
        if runnable < period || period == sample.period {
            self.count(
                key,
                blocked,
                time.saturating_sub(runnable),
                period - runnable,
            );
        }
        if runnable > 0 {
            self.count(
                Key {
                    runnable: true,
                    ..key
                },
                queued,
                time,
                runnable,
            );
        }
        Some(key)
    }

    /// When the waits of a merged sample took place; `None` for a single wait.
    fn span_of(&mut self, wait: &Wait<'_>, note: WaitNote) -> Option<Range<u64>> {
        let sample = wait.resolved.sample;
        let task = (sample.pid, sample.tid);
        let merged = &mut self.merged;
        let waiter = merged.waiters.entry((task, note.preempted)).or_default();
        waiter.event = Some(sample.event);
        if let Some((start, end)) = note.span {
            merged.has_spans = true;
            return Some(start.min(end)..end);
        }
        let whole = sample.time.saturating_sub(sample.period)..sample.time;
        let out_since = wait.switched_out_at;
        if note.count == 1 && !note.estimated {
            // The sample comes just before the record of its switch, or just after.
            if out_since == Some(whole.start) {
                waiter.claimed = out_since;
                return None;
            }
            if waiter.log.pop(&whole) {
                if let Some(part) = self.window.part_of(&whole) {
                    let in_range = &mut waiter.in_range;
                    in_range.period = in_range.period.saturating_sub(part.end - part.start);
                    in_range.count = in_range.count.saturating_sub(1);
                    waiter.logged.pop_if(|it| *it == part);
                }
                return None;
            }
            let is_long = unspanned::CLASSES
                .iter()
                .all(|&it| sample.period >= nanos(it));
            if merged.has_spans || is_long || waiter.log.is_empty() {
                return None;
            }
        }
        let has_own_stack = !note.estimated && !is_unknown(StackNote::from_misc(sample.misc));
        let written = (sample.time, sample.period);
        let span = (waiter.flushes).span(&waiter.log, written, note, has_own_stack);
        let mut span = span.unwrap_or(whole.clone());
        // The wait that ends now may be one of them.
        if out_since.is_some_and(|since| since >= whole.start) {
            span.end = sample.time;
        }
        Some(span)
    }

    fn merged_wait(&mut self, wait: &Wait<'_>, note: WaitNote, span: Range<u64>) -> Option<()> {
        let sample = wait.resolved.sample;
        let part = self.window.part_of(&span);
        let margin = match note.estimated && note.span.is_some() {
            true => MAX_STACK_DISTANCE - WaitNote::MAX_UNBORROWED_DISTANCE,
            false => MAX_STACK_DISTANCE,
        };
        let is_nearby = !note.borrowed && self.window.holds(&span, margin);
        let is_wanted = (is_nearby || part.is_some()) && self.keeps_cpu(sample.cpu);
        let key = is_wanted.then(|| self.key(&wait.resolved)).flatten();
        let merged = &mut self.merged;
        if let Some(key) = key.filter(|_| is_nearby) {
            merged.saw(key, span.clone());
        }

        let (part, id) = (part?, ((sample.pid, sample.tid), note.preempted));
        let waiter = merged.waiters.get_mut(&id)?;
        let (log, crosses_an_end) = (&waiter.log, part != span);
        let mut totals = totals_of(note, sample.period);
        if crosses_an_end {
            let lengths = match log.length(&span) {
                0 => (part.end - part.start, span.end - span.start),
                whole => (log.length(&part), whole),
            };
            let counts = match log.count(&span) {
                0 => lengths,
                whole => (log.count(&part), whole),
            };
            // Which of a span's stacks waited on which side of the end is not recorded.
            if lengths.0 < lengths.1 && sample.period != lengths.1 {
                totals.estimated = totals.period;
            }
            totals = scaled(totals, lengths, counts);
            if waiter.in_range.longest > 0 {
                totals.longest = totals.longest.min(waiter.in_range.longest);
            }
            waiter.crossing += totals;
        } else {
            waiter.inside += totals;
        }
        let key = key.filter(|_| totals.period > 0)?;
        if note.span.is_none() && (crosses_an_end || self.options.timeline) {
            let uncertain = &mut self.caveats.unspanned_waits;
            *uncertain = uncertain.saturating_add(totals.period);
        }
        let mut pieces = Vec::new();
        if self.options.timeline {
            // Steps of the golden ratio keep a span's stacks from piling up in one place.
            let offset = (merged.shares.len() as f64 * 0.618_034).fract();
            pieces = spread(
                totals.period,
                nanos(self.timeline_step),
                offset,
                |fraction| {
                    let evenly = part
                        .start
                        .saturating_add(((part.end - part.start) as f64 * fraction) as u64);
                    log.time_at(&part, fraction).unwrap_or(evenly)
                },
            );
        }
        let is_held = span.end.since(span.start) > unspanned::FLUSH_INTERVAL + MAX_STACK_DISTANCE;
        merged.shares.push(Share {
            waiter: id,
            key: Key {
                preempted: note.preempted,
                ..key
            },
            totals,
            crosses_an_end,
            runnable: (note.runnable.min(sample.period), sample.period),
            borrowed_for: note.borrowed.then_some(span),
            part,
            lacks_time: note.borrowed || note.estimated && is_held,
            pieces,
        });
        Some(())
    }

    /// Counts the merged waits, now that it is known which stacks were seen near the range.
    pub(super) fn count_merged_waits(&mut self) {
        let mut merged = std::mem::take(&mut self.merged);
        for mut share in std::mem::take(&mut merged.shares) {
            let waiter = &merged.waiters[&share.waiter];
            // Without spans, a sample's part in the range is a guess and can be too large.
            let room = (waiter.in_range.period).saturating_sub(waiter.inside.period);
            let ratio = (room, waiter.crossing.period);
            if share.crosses_an_end && waiter.in_range.period > 0 && ratio.0 < ratio.1 {
                share.totals = scaled(share.totals, ratio, ratio);
            }
            let is_far = merged.is_far(&share);
            let is_misplaced =
                self.window.is_filter() && is_far || self.options.timeline && share.lacks_time;
            if is_misplaced && !is_unknown(share.key.note) {
                let distant = &mut self.caveats.distant_waits;
                *distant = distant.saturating_add(share.totals.period);
                share.key = unknown(share.key.event, share.key.thread, share.key.preempted);
            }
            if is_unknown(share.key.note) {
                share.totals.estimated = 0;
            }
            let [blocked, queued] = split(share.totals, share.runnable);
            let flags = share.borrowed_for.map_or(0, |_| Event::BORROWED);
            let entry = self.add_merged(share.key, blocked, &share.part, flags);
            if queued.period > 0 {
                let key = Key {
                    runnable: true,
                    ..share.key
                };
                self.add_merged(key, queued, &share.part, flags);
            }
            let events = share
                .pieces
                .into_iter()
                .map(|(time, length)| TimelineEvent {
                    time,
                    length,
                    what: TimelineEventKind::Sample { entry },
                });
            self.timeline.extend(events);
        }
        for (&(_, preempted), waiter) in &mut merged.waiters {
            if let (Some(log), Some(thread)) = (&mut self.log, waiter.kept_thread) {
                log.switched.push(Switched {
                    thread,
                    preempted,
                    is_followed: waiter.event.is_some(),
                    waits: std::mem::take(&mut waiter.logged),
                });
            }
        }
        // The switch records do not say on which CPU the recorder would have counted a wait.
        if !self.window.is_filter() || !self.options.filter.cpus.is_empty() {
            return;
        }
        for ((_, preempted), waiter) in merged.waiters {
            let mut given = waiter.inside;
            given += waiter.crossing;
            let period = waiter.in_range.period.saturating_sub(given.period);
            if let (Some(event), Some(thread), ROUNDING..) = (waiter.event, waiter.thread, period) {
                let totals = Totals {
                    count: waiter.in_range.count.saturating_sub(given.count),
                    period,
                    longest: waiter.in_range.longest.min(period),
                    ..Totals::default()
                };
                let whole = self
                    .window
                    .part_of(&(self.window.origin()..self.window.end()));
                self.add_merged(
                    unknown(event, thread, preempted),
                    totals,
                    &whole.unwrap_or_default(),
                    0,
                );
            }
        }
    }

    /// Counts waits that lie somewhere in `span`. Returns the number of their entry.
    fn add_merged(&mut self, key: Key, totals: Totals, span: &Range<u64>, flags: u8) -> u32 {
        let entry = self.add_totals(key, totals);
        if let Some(log) = &mut self.log {
            (log.sampled).push(Event::waits(entry, span, totals, flags | Event::MERGED));
        }
        entry
    }
}

fn totals_of(note: WaitNote, period: u64) -> Totals {
    Totals {
        count: note.count.into(),
        period,
        longest: note.longest.min(period),
        estimated: if note.estimated { period } else { 0 },
        ..Totals::default()
    }
}

/// Divides waits into their blocked and their runnable part, which is a part over a whole.
fn split(totals: Totals, runnable: (u64, u64)) -> [Totals; 2] {
    let queued = scaled(totals, runnable, (1, 1));
    let period = totals.period - queued.period;
    let blocked = Totals {
        period,
        longest: totals.longest.min(period),
        estimated: totals.estimated.saturating_sub(queued.estimated),
        ..totals
    };
    [blocked, queued]
}

/// Multiplies the times and the count, each by a part over a whole.
fn scaled(totals: Totals, lengths: (u64, u64), counts: (u64, u64)) -> Totals {
    let scale = |amount: u64, (part, whole): (u64, u64)| {
        let whole = u128::from(whole.max(1));
        ((u128::from(amount) * u128::from(part) + whole / 2) / whole) as u64
    };
    let period = scale(totals.period, lengths);
    Totals {
        count: scale(totals.count, counts),
        period,
        longest: totals.longest.min(period),
        estimated: scale(totals.estimated, lengths),
        ..totals
    }
}

/// Cuts `length` into pieces of one `interval`, and asks `time_at` for evenly spaced times.
fn spread(
    length: u64,
    interval: u64,
    offset: f64,
    time_at: impl Fn(f64) -> u64,
) -> Vec<(u64, u64)> {
    let piece = interval.max(length.div_ceil(MAX_PIECES));
    let count = length.div_ceil(piece);
    let place = |index: u64| {
        let time = time_at((index as f64 + offset) / count as f64);
        (time, piece.min(length - index * piece))
    };
    (0..count).map(place).collect()
}

fn is_unknown(note: Option<StackNote>) -> bool {
    note.is_some_and(|note| note.end == StackEnd::NotTaken)
}

pub(in crate::collect) fn unknown(event: usize, thread: u32, preempted: bool) -> Key {
    Key {
        event,
        thread,
        stack: PathId::EMPTY,
        note: Some(StackNote::new(StackEnd::NotTaken)),
        preempted,
        runnable: false,
    }
}
