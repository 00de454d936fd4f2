//! Continuing a sample's stack with readings from other moments, where they justify it.
//!
//! Frames that match at the seam prove nothing, since two callers with frames of one size look
//! alike. Nor do two readings that agree, since another caller may have come and gone between them.
//! But readings come at random moments and more often than samples, so they nearly always catch such
//! a caller first. The frames that it displaced are then no longer joined on.

use prec_format::{Attr, StackEnd, Switch};
use rustc_hash::FxHashMap;

use super::coverage::{Coverage, State};
use super::reading::Reading;
use super::trust::{MEMORY, Progress, Trust};
use super::{Query, StackWatcher};
use crate::workers::{Outcome, Worker};

const MILLISECOND: u64 = 1_000_000;
/// A caller that stays this long is always seen, and does no harm.
const BRIEF: u64 = 20 * MILLISECOND;
/// The readings on each side of a sample that are searched for such a caller.
const NEIGHBOURS: usize = 12;
/// Those of them that must agree.
const MUST_AGREE: usize = 2;
/// The readings next to a sample may be this many times further apart than the average.
const MAX_GAP: u64 = 5;
/// Events such as page faults can crowd into moments that readings seldom hit.
const READINGS_FOR_UNTIMED_EVENT: u64 = 1000;

/// What one reading says about a chain.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Agrees,
    /// This frame of the chain was not there.
    Displaced(u64),
    /// It lacks the memory to tell.
    Silent,
}

/// Follows verdicts in order, to find frames that were displaced and came back.
#[derive(Default)]
struct Flicker {
    has_agreed: bool,
    /// Since when, and which frame.
    displaced: Option<(u64, u64)>,
}

impl Flicker {
    fn observe(&mut self, time: u64, verdict: Verdict) -> Option<u64> {
        match verdict {
            Verdict::Agrees => {
                self.has_agreed = true;
                let (since, frame) = self.displaced.take()?;
                return (time.saturating_sub(since) < BRIEF).then_some(frame);
            }
            Verdict::Displaced(frame) if self.has_agreed => {
                self.displaced.get_or_insert((time, frame));
            }
            _ => {}
        }
        None
    }
}

struct Thread {
    coverage: Coverage,
    last_sample: u64,
    /// Its coverage at that sample.
    counted: Progress,
    /// All readings are searched once, whether or not they are near a sample.
    searched_until: u64,
    flicker: Flicker,
}

impl Thread {
    /// Since the last call, as far as that can have been on the stack of the present sample.
    fn progress(&mut self) -> Progress {
        let now = Progress {
            running_time: self.coverage.running_time(),
            readings: self.coverage.readings(),
        };
        let before = std::mem::replace(&mut self.counted, now);
        Progress {
            running_time: (now.running_time - before.running_time).min(BRIEF),
            readings: (now.readings - before.readings).min(NEIGHBOURS as u64),
        }
    }
}

pub(super) struct Joiner {
    watcher: StackWatcher,
    has_switches: bool,
    threads: FxHashMap<i32, Thread>,
    trust: Trust,
}

impl Joiner {
    pub fn new(watcher: StackWatcher, has_switches: bool) -> Self {
        Self {
            watcher,
            has_switches,
            threads: FxHashMap::default(),
            trust: Trust::default(),
        }
    }

    pub fn follows_any(&self) -> bool {
        !self.threads.is_empty()
    }

    pub fn switch(&mut self, switch: &Switch) {
        let at = switch.trailer;
        if let Some(thread) = self.threads.get_mut(&at.tid) {
            self.watcher.advance(at.tid, &mut thread.coverage, at.time);
            thread
                .coverage
                .set(match (switch.is_out(), switch.is_preempted()) {
                    (false, _) => State::Running,
                    (true, true) => State::Preempted,
                    (true, false) => State::Stopped,
                });
        }
    }

    /// Switch records may be missing from here on.
    pub fn lose_track(&mut self) {
        for thread in self.threads.values_mut() {
            thread.coverage.set(State::Stopped);
        }
    }

    pub fn forget(&mut self, tid: i32) {
        self.threads.remove(&tid);
    }

    /// Lets go of what has not been of use for a long time.
    pub fn sweep(&mut self, time: u64) {
        self.threads
            .retain(|_, it| time < it.last_sample.saturating_add(MEMORY));
        self.trust.sweep(time);
    }

    /// The whole walk of a sample, if the readings allow it. Its frames are left in `worker`.
    pub fn join(&mut self, worker: &mut Worker, query: &Query<'_>) -> Option<Outcome> {
        let (pid, tid, time) = (query.sample.pid, query.sample.tid, query.sample.time);
        let thread = self.threads.entry(tid).or_insert_with(|| Thread {
            coverage: Coverage::starting_at(time),
            last_sample: 0,
            counted: Progress::default(),
            searched_until: 0,
            flicker: Flicker::default(),
        });
        let since_last = time.saturating_sub(std::mem::replace(&mut thread.last_sample, time));
        if !self.has_switches {
            // Samples that follow each other at full pace show that the thread ran between them.
            let is_busy = interval(query.attr).is_some_and(|it| since_last <= it + it / 16);
            let state = if is_busy {
                State::Running
            } else {
                State::Stopped
            };
            thread.coverage.set(state);
        }
        self.watcher.advance(tid, &mut thread.coverage, time);
        let progress = thread.progress();
        if !query.is_of_blocked_thread {
            thread.coverage.set(State::Running);
        }

        let readings = self
            .watcher
            .readings(tid, time, NEIGHBOURS, thread.searched_until);
        let before = readings.partition_point(|it| it.ended <= time);
        let after = readings.partition_point(|it| it.begun < time);
        let outcome = query.walk(worker, readings.get(after)?);
        // Bytes that lead nowhere are more likely stale than the thread's own.
        if !matches!(outcome.note.end, StackEnd::Root | StackEnd::TooDeep) {
            return None;
        }
        let mut judge = Judge {
            worker,
            query,
            outcome: &outcome,
            last: (&readings[after], Verdict::Agrees),
        };
        let near = before.saturating_sub(NEIGHBOURS)..after + NEIGHBOURS;
        let next_to = before
            .checked_sub(MUST_AGREE)
            .map(|it| it..after + MUST_AGREE);
        let (mut flicker, mut agreeing) = (Flicker::default(), 0);
        for (index, reading) in readings.iter().enumerate() {
            let is_new = reading.begun > thread.searched_until;
            if !is_new && !near.contains(&index) {
                continue;
            }
            let verdict = judge.verdict(reading);
            let mut displaced = [None; 2];
            if is_new {
                thread.searched_until = reading.begun;
                displaced[0] = thread.flicker.observe(reading.begun, verdict);
            }
            if near.contains(&index) {
                displaced[1] = flicker.observe(reading.begun, verdict);
            }
            // What was displaced may have belonged to an earlier chain, which did not come back.
            let chain = &judge.worker.frames[outcome.frames.clone()];
            for frame in displaced
                .into_iter()
                .flatten()
                .filter(|it| chain.contains(it))
            {
                self.trust
                    .flickered(pid, frame, time, thread.coverage.max_spacing());
            }
            let is_next = next_to.as_ref().is_some_and(|it| it.contains(&index));
            agreeing += usize::from(is_next && verdict == Verdict::Agrees);
        }

        let joined = worker.frames[outcome.frames.clone()].get(query.known_frames..)?;
        let coverage = &thread.coverage;
        let is_sound = agreeing == next_to?.len()
            && readings[after].ended - readings[before - 1].begun
                <= MAX_GAP * coverage.max_spacing()
            && coverage.is_enough()
            && (is_timed(query.attr) || coverage.readings() >= READINGS_FOR_UNTIMED_EVENT)
            && self.trust.accept(pid, joined, time, progress);
        is_sound.then_some(outcome)
    }
}

/// Compares readings with one walk.
struct Judge<'a, 'b> {
    worker: &'a mut Worker,
    query: &'a Query<'b>,
    outcome: &'a Outcome,
    /// Most readings are the same as the one before, and need no walk.
    last: (&'a Reading, Verdict),
}

impl<'a> Judge<'a, '_> {
    fn verdict(&mut self, reading: &'a Reading) -> Verdict {
        if !reading.is_same_as(self.last.0) {
            let other = self.query.walk(self.worker, reading);
            let frames = &self.worker.frames;
            let (ours, theirs) = (
                &frames[self.outcome.frames.clone()],
                &frames[other.frames.clone()],
            );
            let common = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
            let verdict = match ours.get(common) {
                None if theirs.len() == common => Verdict::Agrees,
                _ if theirs.len() == common && other.wanted.is_some() => Verdict::Silent,
                frame => Verdict::Displaced(frame.or(ours.last()).copied().unwrap_or(0)),
            };
            self.worker.frames.truncate(other.frames.start);
            self.last = (reading, verdict);
        }
        self.last.1
    }
}

/// Whether the event's samples are spread over running time, or over waits that are weighed by it.
fn is_timed(attr: &Attr) -> bool {
    use prec_format::software::{CONTEXT_SWITCHES, CPU_CLOCK, TASK_CLOCK};
    const CYCLES_AND_INSTRUCTIONS: [u64; 3] = [0, 1, 9];
    match attr.kind {
        Attr::SOFTWARE => matches!(attr.config, CPU_CLOCK | TASK_CLOCK | CONTEXT_SWITCHES),
        // A hybrid machine's events have their PMU in the high half.
        Attr::HARDWARE => CYCLES_AND_INSTRUCTIONS.contains(&(attr.config & 0xffff_ffff)),
        _ => false,
    }
}

/// The nanoseconds between the samples of a busy thread.
fn interval(attr: &Attr) -> Option<u64> {
    match attr.flags.contains(prec_format::AttrFlags::FREQ) {
        true => 1_000_000_000_u64.checked_div(attr.sample_period),
        false => (attr.kind == Attr::SOFTWARE).then_some(attr.sample_period),
    }
    .filter(|_| is_timed(attr))
}
