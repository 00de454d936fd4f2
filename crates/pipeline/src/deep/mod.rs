//! Continuing a stack beyond its dump.
//!
//! There are three ways, the surest first:
//! - The BPF program copies the rest at the moment of the sample. The workers walk those
//!   extensions, and [`planner`] steers the program.
//! - A thread that waits is read while it stands still.
//! - A thread that runs is read again and again by the [`watcher`], and [`join`] decides whether
//!   those readings justify a guess. Such a stack is inferred.

mod coverage;
mod join;
mod planner;
mod reading;
mod survey;
#[cfg(test)]
mod tests;
mod trust;
mod watcher;

use prec_format::{Attr, Sample, StackEnd, Switch};
use prec_unwind::Window;

use join::Joiner;
pub(crate) use planner::Extent;
use planner::Planner;
use reading::Reading;
use survey::{fill_holes, survey};
pub use watcher::StackWatcher;

use crate::workers::{Beyond, Context, Job, Outcome, Worker};

/// The kernel shortens a dump by the sample's other fields; one within this of the limit is full.
const DUMP_SLACK: usize = 2048;
const MAX_DUMP: u64 = prec_format::MAX_RECORD_SIZE as u64;
/// A pipeline that is this far behind is overloaded.
const MAX_DELAY: u64 = 500_000_000;
const SWEEP_INTERVAL: u64 = 2_000_000_000;

/// A sample whose walk needs more than its dump.
struct Query<'a> {
    context: Context<'a>,
    attr: &'a Attr,
    sample: &'a Sample<'a>,
    job: &'a Job,
    /// The first address that the dump lacks and the walk needs.
    wanted: u64,
    /// How many frames the dump gave.
    known_frames: usize,
    is_of_blocked_thread: bool,
}

impl Query<'_> {
    fn walk(&self, worker: &mut Worker, reading: &Reading) -> Outcome {
        self.walk_in(worker, &reading.windows().collect::<Vec<_>>())
    }

    fn walk_in(&self, worker: &mut Worker, windows: &[Window<'_>]) -> Outcome {
        self.walk_beyond(worker, Beyond::Later(windows))
    }

    fn walk_beyond(&self, worker: &mut Worker, beyond: Beyond<'_>) -> Outcome {
        worker.walk(self.context, self.attr, self.sample, self.job, beyond)
    }
}

/// What a sample is of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Subject {
    RunningThread,
    /// The thread is about to leave the CPU.
    Switch,
    BlockedThread,
}

/// Longer walks than a sample gave by itself. Their frames are among [`DeepStacks::frames`].
#[derive(Default)]
pub(crate) struct Continued {
    pub joined: Option<Outcome>,
    /// Exact, if the thread stays off the CPU from the sample until that time.
    pub if_still_until: Option<(Outcome, u64)>,
}

pub(crate) struct DeepStacks {
    watcher: StackWatcher,
    joiner: Joiner,
    planner: Planner,
    worker: Worker,
    next_sweep: u64,
}

impl DeepStacks {
    pub fn new(watcher: StackWatcher, has_switches: bool) -> Self {
        Self {
            joiner: Joiner::new(watcher.clone(), has_switches),
            watcher,
            planner: Planner::default(),
            worker: Worker::default(),
            next_sweep: 0,
        }
    }

    pub fn frames(&self, outcome: &Outcome) -> &[u64] {
        &self.worker.frames[outcome.frames.clone()]
    }

    /// Whether it needs to hear of switches at present.
    pub fn follows_switches(&self) -> bool {
        self.joiner.follows_any()
    }

    pub fn switch(&mut self, switch: &Switch) {
        self.joiner.switch(switch);
    }

    pub fn records_were_lost(&mut self) {
        self.joiner.lose_track();
    }

    /// The thread has begun, exited or become another program.
    pub fn forget(&mut self, tid: i32) {
        self.watcher.forget(tid);
        self.joiner.forget(tid);
        self.planner.forget(tid, self.watcher.live());
    }

    pub fn exited(&mut self, tid: i32) {
        self.watcher.exited(tid);
    }

    /// Learns from the walk of `job`, and tries to lengthen it if it ran out of stack bytes.
    pub fn continue_walk(
        &mut self,
        context: Context<'_>,
        attr: &Attr,
        sample: &Sample<'_>,
        job: &Job,
        subject: Subject,
    ) -> Continued {
        let (tid, time, outcome) = (sample.tid, sample.time, &job.outcome);
        let is_full = sample.stack_user.len() + DUMP_SLACK > attr.sample_stack_user as usize;
        if !is_full && outcome.wanted.is_none() && outcome.kernel_tid.is_none() {
            return Continued::default();
        }
        if time >= self.next_sweep {
            self.next_sweep = time.saturating_add(SWEEP_INTERVAL);
            self.joiner.sweep(time);
        }
        let live = self.watcher.live();
        if outcome.kernel_tid.is_some() || outcome.wanted.is_some() {
            self.planner.introduce(tid, outcome.kernel_tid);
        }
        let stack = &outcome.extent.stack;
        let seam = stack.start.saturating_add(sample.stack_user.len() as u64);
        let top = (outcome.note.end == StackEnd::Root).then_some(stack.end);
        match outcome.wanted {
            Some(wanted) => self.planner.missed(tid, time, seam, wanted, live),
            None if stack.end > seam => {
                if top.is_some() {
                    self.planner.needed(tid, time, seam, &outcome.extent, live);
                }
                return Continued::default();
            }
            None => {
                if outcome.kernel_tid.is_some() {
                    self.planner.wasted(tid, time, top, live);
                }
                if is_full {
                    self.watcher.dismiss(tid);
                }
                return Continued::default();
            }
        }

        // Under overload dumps are shortened, and reading on from each would add to the load.
        if subject == Subject::RunningThread && live.now().saturating_sub(time) > MAX_DELAY {
            return Continued::default();
        }
        // Not every sample has extensions, so readings start at the end of the dump.
        self.worker.frames.clear();
        let alone = match outcome.kernel_tid {
            Some(_) => &self
                .worker
                .walk(context, attr, sample, job, Beyond::Nothing),
            None => outcome,
        };
        let Some(wanted) = alone.wanted else {
            return Continued::default();
        };
        let query = Query {
            context,
            attr,
            sample,
            job,
            wanted,
            known_frames: alone.frames.len(),
            is_of_blocked_thread: subject == Subject::BlockedThread,
        };
        self.read_on(&query, subject != Subject::RunningThread, is_full, seam)
    }

    fn read_on(&mut self, query: &Query<'_>, is_wait: bool, is_full: bool, seam: u64) -> Continued {
        let (tid, time) = (query.sample.tid, query.sample.time);
        self.watcher.want(tid, time, query.wanted);
        let mut continued = Continued {
            joined: self.joiner.join(&mut self.worker, query),
            if_still_until: None,
        };
        if is_wait && let Some(reading) = self.watcher.reading_after(tid, time) {
            let windows: Vec<_> = reading.windows().collect();
            let outcome = query.walk_beyond(&mut self.worker, Beyond::Unchanged(&windows));
            let is_whole = matches!(outcome.note.end, StackEnd::Root | StackEnd::TooDeep);
            continued.if_still_until = is_whole.then_some((outcome, reading.ended));
        }
        let is_cut = continued.joined.is_none() && continued.if_still_until.is_none();
        let live = self.watcher.live();
        // With extensions that fall short, the plan has something to learn too.
        let has_gaps = !is_full || query.job.outcome.kernel_tid.is_some();
        if !(is_cut || has_gaps) || !self.watcher.claim_survey(tid) {
            return continued;
        }
        let sp = query.job.outcome.extent.stack.start;
        if !is_full {
            // A program that has one such frame tends to have more below it.
            fill_holes(
                live,
                tid,
                sp.saturating_sub(MAX_DUMP)..seam.saturating_add(MAX_DUMP),
            );
        }
        if let Some(found) = survey(&mut self.worker, query, live) {
            let read_at = live.now();
            if has_gaps {
                let extent = &found.outcome.extent;
                fill_holes(live, tid, extent.stack.clone());
                self.planner.needed(tid, time, seam, extent, live);
            }
            if is_cut {
                self.watcher.focus(tid, found.ranges());
            }
            if is_wait && continued.if_still_until.is_none() {
                let outcome =
                    query.walk_beyond(&mut self.worker, Beyond::Unchanged(&found.windows()));
                continued.if_still_until = Some((outcome, read_at));
            }
        }
        continued
    }
}
