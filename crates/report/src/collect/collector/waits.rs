//! Counting `offcpu-time` samples, and placing merged waits in a range or on a timeline.
//!
//! A merged sample says how long a stack waited within a span, and the switch records say exactly
//! when the thread waited. So a range gets its exact total, divided as the samples divide it.

use std::ops::Range;

use prec_format::{Attr, Sample, StackEnd, StackNote, WaitNote};
use rustc_hash::FxHashMap;

use super::ledger::Ledger;
use super::unspanned::{self, Flushes};
use super::{Collector, Key, Task, Tasks, Window};
use crate::intern::PathId;
use crate::profile::{TimelineEvent, TimelineEventKind, Totals};

/// A stack is shown in a range only if it was taken at most this far outside.
pub(in crate::collect) const MAX_STACK_DISTANCE: u64 = 100_000_000;
/// The stack of an estimated share can be from this far outside its span without being marked.
const MAX_UNBORROWED_DISTANCE: u64 = 50_000_000;
/// On a timeline a sample is spread over its span in at most this many pieces.
const MAX_PIECES: u64 = 256;
/// Less than this is left over by rounding alone.
const ROUNDING: u64 = 1000;

/// A thread, and whether its waits were preempted.
type AccountId = (Task, bool);

#[derive(Default)]
struct Account {
    ledger: Ledger,
    flushes: Flushes,
    /// The start of the current wait, if a sample has covered it already.
    claimed: Option<u64>,
    /// The part of the ledger's waits that lies in the range.
    in_range: Totals,
    /// What the samples that lie wholly in the range make of that, and those that cross its ends.
    inside: Totals,
    crossing: Totals,
    /// Where time goes that no sample accounts for. The recorder did not follow a thread that has
    /// no samples at all.
    event: Option<usize>,
    thread: Option<u32>,
}

/// The part of a merged sample that lies in the range.
struct Share {
    account: AccountId,
    key: Key,
    totals: Totals,
    crosses_an_end: bool,
    /// When it waited, if its stack is from another time.
    borrowed_for: Option<Range<u64>>,
    /// Nothing tells closely enough when the stack waited for it to go on a timeline.
    is_timeless: bool,
    /// The end and the length of each piece on the timeline.
    pieces: Vec<(u64, u64)>,
}

/// Followed only for a range or a timeline.
#[derive(Default)]
pub(super) struct MergedWaits {
    accounts: FxHashMap<AccountId, Account>,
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
    pub(super) fn exit(&mut self, task: Task) {
        for preempted in [false, true] {
            if let Some(account) = self.accounts.get_mut(&(task, preempted)) {
                account.ledger = Ledger::default();
            }
        }
    }
}

impl Collector<'_> {
    pub(super) fn places_waits(&self) -> bool {
        self.has_waits && (self.window.is_filter() || self.options.timeline)
    }

    /// Takes note of a wait that the switch records show.
    pub(super) fn switched_out(&mut self, id: AccountId, wait: Range<u64>, thread: Option<u32>) {
        let account = self.merged.accounts.entry(id).or_default();
        if account.claimed.take() != Some(wait.start)
            && account.ledger.push(wait.clone())
            && let Some(part) = self.window.part_of(&wait)
        {
            account.in_range += one_wait(part.end - part.start);
            account.thread = thread;
        }
    }

    /// `interval` is the time between samples on a timeline.
    pub(super) fn wait(&mut self, sample: &Sample<'_>, attr: &Attr, interval: u64, tasks: &Tasks) {
        self.samples[sample.event] += 1;
        self.window.extend(sample.time, sample.period);
        let note = WaitNote::from_raw(sample.raw);
        if let Some(note) = note.filter(|_| self.places_waits())
            && let Some(span) = self.span_of(sample, note)
        {
            self.merged_wait(sample, attr, (note, span), interval, tasks);
        } else {
            self.plain_wait(sample, attr, note, tasks);
        }
    }

    /// Counts a single wait, or merged ones whose times do not matter.
    fn plain_wait(
        &mut self,
        sample: &Sample<'_>,
        attr: &Attr,
        note: Option<WaitNote>,
        tasks: &Tasks,
    ) -> Option<()> {
        let (time, period) = self
            .window
            .clip(sample.time, sample.period)
            .filter(|_| self.keeps_cpu(sample.cpu))?;
        let mut key = self.key(sample, attr, tasks)?;
        let mut totals = one_wait(period);
        match note {
            Some(note) => (key.preempted, totals) = (note.preempted, totals_of(note, period)),
            None => self.gaps.uncounted_waits |= !Window::is_real(time),
        }
        if self.window.is_filter() {
            self.merged.saw(key, time.saturating_sub(period)..time);
        }
        self.count(key, totals, time, period);
        Some(())
    }

    /// When the waits of a merged sample took place; `None` for a single wait.
    fn span_of(&mut self, sample: &Sample<'_>, note: WaitNote) -> Option<Range<u64>> {
        let task = (sample.pid, sample.tid);
        let merged = &mut self.merged;
        let account = merged.accounts.entry((task, note.preempted)).or_default();
        account.event = Some(sample.event);
        if let Some((start, end)) = note.span {
            merged.has_spans = true;
            return Some(start.min(end)..end);
        }
        let whole = sample.time.saturating_sub(sample.period)..sample.time;
        let out_since = self.switches.out_since(task);
        if note.count == 1 && !note.estimated {
            // The sample comes just before the record of its switch, or just after.
            if out_since == Some(whole.start) {
                account.claimed = out_since;
                return None;
            }
            if account.ledger.pop(&whole) {
                if let Some(part) = self.window.part_of(&whole) {
                    let in_range = &mut account.in_range;
                    in_range.period = in_range.period.saturating_sub(part.end - part.start);
                    in_range.count = in_range.count.saturating_sub(1);
                }
                return None;
            }
            let is_long = unspanned::CLASSES.iter().all(|&it| sample.period >= it);
            if merged.has_spans || is_long || account.ledger.is_empty() {
                return None;
            }
        }
        let has_own_stack = !note.estimated && !is_unknown(StackNote::from_misc(sample.misc));
        let written = (sample.time, sample.period);
        let span = (account.flushes).span(&account.ledger, written, note, has_own_stack);
        let mut span = span.unwrap_or(whole.clone());
        // The wait that ends now may be one of them.
        if out_since.is_some_and(|since| since >= whole.start) {
            span.end = sample.time;
        }
        Some(span)
    }

    fn merged_wait(
        &mut self,
        sample: &Sample<'_>,
        attr: &Attr,
        (note, span): (WaitNote, Range<u64>),
        interval: u64,
        tasks: &Tasks,
    ) -> Option<()> {
        let part = self.window.part_of(&span);
        let margin = match note.estimated && note.span.is_some() {
            true => MAX_STACK_DISTANCE - MAX_UNBORROWED_DISTANCE,
            false => MAX_STACK_DISTANCE,
        };
        let is_nearby = !note.borrowed && self.window.holds(&span, margin);
        let is_wanted = (is_nearby || part.is_some()) && self.keeps_cpu(sample.cpu);
        let key = is_wanted.then(|| self.key(sample, attr, tasks)).flatten();
        let merged = &mut self.merged;
        if let Some(key) = key.filter(|_| is_nearby) {
            merged.saw(key, span.clone());
        }

        let (part, id) = (part?, ((sample.pid, sample.tid), note.preempted));
        let account = merged.accounts.get_mut(&id)?;
        let (ledger, crosses_an_end) = (&account.ledger, part != span);
        let mut totals = totals_of(note, sample.period);
        if crosses_an_end {
            let lengths = match ledger.length(&span) {
                0 => (part.end - part.start, span.end - span.start),
                whole => (ledger.length(&part), whole),
            };
            let counts = match ledger.count(&span) {
                0 => lengths,
                whole => (ledger.count(&part), whole),
            };
            // Which of a span's stacks waited on which side of the end is not on record.
            if lengths.0 < lengths.1 && sample.period != lengths.1 {
                totals.estimated = totals.period;
            }
            totals = scaled(totals, lengths, counts);
            if account.in_range.longest > 0 {
                totals.longest = totals.longest.min(account.in_range.longest);
            }
            account.crossing += totals;
        } else {
            account.inside += totals;
        }
        let key = key.filter(|_| totals.period > 0)?;
        if note.span.is_none() && (crosses_an_end || self.options.timeline) {
            let uncertain = &mut self.gaps.unspanned_waits;
            *uncertain = uncertain.saturating_add(totals.period);
        }
        let mut pieces = Vec::new();
        if self.options.timeline {
            // Steps of the golden ratio keep a span's stacks from piling up in one place.
            let offset = (merged.shares.len() as f64 * 0.618_034).fract();
            pieces = spread(totals.period, interval, offset, |fraction| {
                let evenly = part
                    .start
                    .saturating_add(((part.end - part.start) as f64 * fraction) as u64);
                ledger.time_at(&part, fraction).unwrap_or(evenly)
            });
        }
        let is_held = span.end - span.start > unspanned::FLUSH_INTERVAL + MAX_STACK_DISTANCE;
        merged.shares.push(Share {
            account: id,
            key: Key {
                preempted: note.preempted,
                ..key
            },
            totals,
            crosses_an_end,
            borrowed_for: note.borrowed.then_some(span),
            is_timeless: note.borrowed || note.estimated && is_held,
            pieces,
        });
        Some(())
    }

    /// Counts the merged waits, now that it is known which stacks were seen near the range.
    pub(in crate::collect) fn settle_waits(&mut self) {
        let mut merged = std::mem::take(&mut self.merged);
        for mut share in std::mem::take(&mut merged.shares) {
            let account = &merged.accounts[&share.account];
            // Without spans, a sample's part in the range is a guess and can be too large.
            let room = (account.in_range.period).saturating_sub(account.inside.period);
            let ratio = (room, account.crossing.period);
            if share.crosses_an_end && account.in_range.period > 0 && ratio.0 < ratio.1 {
                share.totals = scaled(share.totals, ratio, ratio);
            }
            let is_far = merged.is_far(&share);
            let is_misplaced =
                self.window.is_filter() && is_far || self.options.timeline && share.is_timeless;
            if is_misplaced && !is_unknown(share.key.note) {
                let distant = &mut self.gaps.distant_waits;
                *distant = distant.saturating_add(share.totals.period);
                share.key = unknown(share.key.event, share.key.thread, share.key.preempted);
            }
            if is_unknown(share.key.note) {
                share.totals.estimated = 0;
            }
            let entry = self.add_totals(share.key, share.totals);
            let moments = share
                .pieces
                .into_iter()
                .map(|(time, length)| TimelineEvent {
                    time,
                    length,
                    what: TimelineEventKind::Sample { entry },
                });
            self.timeline.extend(moments);
        }
        // The switch records do not say on which CPU the recorder would have counted a wait.
        if !self.window.is_filter() || !self.options.filter.cpus.is_empty() {
            return;
        }
        for ((_, preempted), account) in merged.accounts {
            let mut given = account.inside;
            given += account.crossing;
            let period = account.in_range.period.saturating_sub(given.period);
            if let (Some(event), Some(thread), ROUNDING..) = (account.event, account.thread, period)
            {
                let totals = Totals {
                    count: account.in_range.count.saturating_sub(given.count),
                    period,
                    longest: account.in_range.longest.min(period),
                    estimated: 0,
                };
                self.add_totals(unknown(event, thread, preempted), totals);
            }
        }
    }
}

fn one_wait(length: u64) -> Totals {
    Totals {
        count: 1,
        period: length,
        longest: length,
        estimated: 0,
    }
}

fn totals_of(note: WaitNote, period: u64) -> Totals {
    Totals {
        count: note.count.into(),
        period,
        longest: note.longest.min(period),
        estimated: if note.estimated { period } else { 0 },
    }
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

fn unknown(event: usize, thread: u32, preempted: bool) -> Key {
    Key {
        event,
        thread,
        stack: PathId::EMPTY,
        note: Some(StackNote::new(StackEnd::NotTaken)),
        preempted,
    }
}
