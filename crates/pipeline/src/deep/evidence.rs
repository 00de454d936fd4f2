//! What the readings around a sample say about the rest of its stack.
//!
//! This is the costly half of a join, since each reading that differs takes a walk. It needs nothing
//! of other threads, so threads are searched in parallel.

use std::time::Duration;

use prec_util::time::Timestamp;

use super::query::{Query, Walk};
use super::reading::Reading;
use super::watcher::StackWatcher;
use crate::walk::Walker;

/// A caller that stays this long is always seen, and does no harm.
pub(super) const MAX_FLICKER: Duration = Duration::from_millis(20);
/// The readings on each side of a sample that are searched for a briefer caller.
pub(super) const NEIGHBOURS: usize = 12;
/// How many of the nearest readings on each side must agree.
const MUST_AGREE: usize = 2;

pub(super) struct Evidence {
    /// The whole stack, by the first reading after the sample.
    pub walk: Walk,
    /// Its frames that were seen to go and come back.
    pub flickered: Vec<u64>,
    /// If the readings next to the sample all agree: the time that the nearest two span.
    pub agreement: Option<Duration>,
}

/// What one reading says about a chain.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Agrees,
    /// This frame of the chain was not there.
    Displaced(u64),
    /// It lacks the memory to tell.
    Unknown,
}

impl Verdict {
    fn of(chain: &[u64], other: &Walk) -> Self {
        let pairs = chain.iter().zip(&other.frames);
        let common = pairs.take_while(|(a, b)| a == b).count();
        let has_ended = other.frames.len() == common;
        match chain.get(common) {
            None if has_ended => Self::Agrees,
            _ if has_ended && other.outcome.wanted.is_some() => Self::Unknown,
            frame => Self::Displaced(frame.or(chain.last()).copied().unwrap_or(0)),
        }
    }
}

/// Follows verdicts in order, to find frames that were displaced and came back.
#[derive(Clone, Copy, Default)]
struct FlickerDetector {
    has_agreed: bool,
    /// Since when, and which frame.
    displaced: Option<(u64, u64)>,
}

impl FlickerDetector {
    fn observe(&mut self, time: u64, verdict: Verdict) -> Option<u64> {
        match verdict {
            Verdict::Agrees => {
                self.has_agreed = true;
                let (since, frame) = self.displaced.take()?;
                return (time.since(since) < MAX_FLICKER).then_some(frame);
            }
            Verdict::Displaced(frame) if self.has_agreed => {
                self.displaced.get_or_insert((time, frame));
            }
            _ => {}
        }
        None
    }
}

/// The search through one thread's readings. Each is searched once, even if it is near no sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Search {
    searched_until: u64,
    detector: FlickerDetector,
}

impl Search {
    /// `None` if no reading leads to the root. A thread's queries must come in time order.
    pub fn examine(
        &mut self,
        watcher: &StackWatcher,
        walker: &mut Walker,
        query: &Query<'_>,
    ) -> Option<Evidence> {
        let (tid, time) = (query.sample.tid, query.sample.time);
        let readings = watcher.readings(tid, time, NEIGHBOURS, self.searched_until);
        let before = readings.partition_point(|it| it.ended <= time);
        let after = readings.partition_point(|it| it.begun < time);
        // If the walk does not complete, the reading is probably stale.
        let walk = Some(query.walk(walker, readings.get(after)?)).filter(Walk::is_complete)?;
        let near = before.saturating_sub(NEIGHBOURS)..after + NEIGHBOURS;
        let next_to = before
            .checked_sub(MUST_AGREE)
            .map(|it| it..after + MUST_AGREE);

        let (mut nearby, mut flickered, mut agreeing) = (FlickerDetector::default(), Vec::new(), 0);
        let mut last: (&Reading, _) = (&readings[after], Verdict::Agrees);
        for (index, reading) in readings.iter().enumerate() {
            let is_new = reading.begun > self.searched_until;
            if !is_new && !near.contains(&index) {
                continue;
            }
            // Most readings are the same as the one before, and need no walk.
            if !reading.is_same_as(last.0) {
                last = (
                    reading,
                    Verdict::of(&walk.frames, &query.walk(walker, reading)),
                );
            }
            let verdict = last.1;
            if is_new {
                self.searched_until = reading.begun;
                flickered.extend(self.detector.observe(reading.begun, verdict));
            }
            if near.contains(&index) {
                flickered.extend(nearby.observe(reading.begun, verdict));
            }
            let is_next = next_to.as_ref().is_some_and(|it| it.contains(&index));
            agreeing += usize::from(is_next && verdict == Verdict::Agrees);
        }
        // What was displaced may have belonged to an earlier chain, which did not come back.
        flickered.retain(|frame| walk.frames.contains(frame));
        let all_agree = next_to.is_some_and(|it| it.len() == agreeing);
        Some(Evidence {
            walk,
            flickered,
            agreement: all_agree.then(|| readings[after].ended.since(readings[before - 1].begun)),
        })
    }
}
