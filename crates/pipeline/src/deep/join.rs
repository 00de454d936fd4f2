//! Deciding whether readings from other moments justify continuing a sample's stack.
//!
//! Frames that match where the dump ends prove nothing, since two callers with frames of the same size
//! look alike. Nor do two readings that agree, since another caller may have come and gone between
//! them. But readings come at random moments and more often than samples, so they nearly always catch
//! such a caller first. The frames that it displaced are then no longer joined on.

use std::time::Duration;

use prec_format::{Attr, EventRole, Switch};
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::coverage::{Coverage, State};
use super::evidence::{Evidence, MAX_FLICKER, NEIGHBOURS, Search};
use super::query::{Query, Walk};
use super::trust::{KEEP_FRAME, Progress, Trust};
use super::watcher::StackWatcher;

/// The readings next to a sample may be this many times further apart than the average.
const MAX_GAP_RATIO: u32 = 5;
/// Events such as page faults can crowd into moments that readings seldom hit.
const READINGS_FOR_UNTIMED_EVENT: u64 = 1000;

struct Thread {
    coverage: Coverage,
    last_sample: u64,
    /// Its coverage at that sample.
    counted: Progress,
    search: Search,
}

impl Thread {
    /// The progress since the last call, capped at what can be credited to the present sample's stack.
    fn progress(&mut self) -> Progress {
        let now = Progress {
            running_time: self.coverage.running_time(),
            readings: self.coverage.readings(),
        };
        let before = std::mem::replace(&mut self.counted, now);
        Progress {
            running_time: (now.running_time - before.running_time).min(MAX_FLICKER),
            readings: (now.readings - before.readings).min(NEIGHBOURS as u64),
        }
    }
}

/// How well a thread had been read by the time of one sample.
#[derive(Clone, Copy)]
pub(super) struct CoverageAtSample {
    is_enough: bool,
    max_spacing: Duration,
    progress: Progress,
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
    pub fn records_were_lost(&mut self) {
        for thread in self.threads.values_mut() {
            thread.coverage.set(State::Stopped);
        }
    }

    pub fn forget(&mut self, tid: i32) {
        self.threads.remove(&tid);
    }

    /// Forgets threads and frames that have not been seen for a long time.
    pub fn sweep(&mut self, time: u64) {
        self.threads
            .retain(|_, it| time < it.last_sample.plus(KEEP_FRAME));
        self.trust.sweep(time);
    }

    /// Follows the thread up to the sample. Call it in time order with [`switch`](Self::switch).
    pub fn advance(&mut self, query: &Query<'_>) -> CoverageAtSample {
        let (tid, time) = (query.sample.tid, query.sample.time);
        let thread = self.threads.entry(tid).or_insert_with(|| Thread {
            coverage: Coverage::starting_at(time),
            last_sample: 0,
            counted: Progress::default(),
            search: Search::default(),
        });
        let since_last = time.since(std::mem::replace(&mut thread.last_sample, time));
        if !self.has_switches {
            // Samples that follow each other at full pace show that the thread ran between them.
            let interval = query
                .attr
                .sample_interval()
                .filter(|_| is_timed(query.attr));
            thread.coverage.set(match interval {
                Some(it) if since_last <= it + it / 16 => State::Running,
                _ => State::Stopped,
            });
        }
        self.watcher.advance(tid, &mut thread.coverage, time);
        let progress = thread.progress();
        let coverage = &mut thread.coverage;
        if query.role != EventRole::BlockedThreads {
            coverage.set(State::Running);
        }
        CoverageAtSample {
            is_enough: coverage.is_enough()
                && (is_timed(query.attr) || coverage.readings() >= READINGS_FOR_UNTIMED_EVENT),
            max_spacing: coverage.max_spacing(),
            progress,
        }
    }

    /// How far the readings of a followed thread have been searched.
    pub fn search(&mut self, tid: i32) -> Option<&mut Search> {
        Some(&mut self.threads.get_mut(&tid)?.search)
    }

    /// The sample's whole stack, if the evidence is enough. Call it in time order.
    pub fn decide(
        &mut self,
        query: &Query<'_>,
        coverage: CoverageAtSample,
        evidence: Evidence,
    ) -> Option<Walk> {
        let (pid, time) = (query.sample.pid, query.sample.time);
        for frame in evidence.flickered {
            self.trust.flickered(pid, frame, time, coverage.max_spacing);
        }
        let joined = evidence.walk.frames.get(query.known_frames..)?;
        let is_sound = evidence.agreement? <= coverage.max_spacing * MAX_GAP_RATIO
            && coverage.is_enough
            && self.trust.accept(pid, joined, time, coverage.progress);
        is_sound.then_some(evidence.walk)
    }
}

/// Whether the event's samples are spread over running time, or over waits that are weighed by it.
fn is_timed(attr: &Attr) -> bool {
    const CYCLES_AND_INSTRUCTIONS: [u64; 3] = [0, 1, 9];
    match attr.kind {
        Attr::SOFTWARE => attr.is_clock() || attr.config == prec_format::software::CONTEXT_SWITCHES,
        // A hybrid machine's events have their PMU in the high half.
        Attr::HARDWARE => CYCLES_AND_INSTRUCTIONS.contains(&(attr.config & 0xffff_ffff)),
        _ => false,
    }
}
