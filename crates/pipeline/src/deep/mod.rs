//! Continuing a stack beyond its dump.
//!
//! A reading is a copy of a thread's outer stack, made from the live process. To join is to append the
//! frames that it gives to a sample's stack. There are three ways, the most reliable first:
//! - The BPF program copies the rest at the moment of the sample. The first walk takes those
//!   extensions, and [`planner`] steers the program.
//! - A thread that waits is read while it is off the CPU.
//! - A thread that runs is read again and again by the [`watcher`]. If the [`evidence`] of those
//!   readings is enough for [`join`], the stack is inferred.
//!
//! All walks and all reading of memory are done by the [`Pool`]. What must be in time order across
//! threads is cheap, and is done in between.

mod coverage;
mod evidence;
mod join;
mod planner;
mod query;
mod reading;
mod survey;
#[cfg(test)]
mod tests;
mod trust;
mod watcher;

use std::time::Duration;

use prec_format::{EventRole, RawRecord, Record, RecordKind, StackEnd};
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use crate::pool::Pool;
use crate::walk::{Job, Run, Walker};
use evidence::{Evidence, Search};
use join::{CoverageAtSample, Joiner};
use planner::Planner;
use query::{Query, Walk};
use survey::{Survey, fill_holes, fill_holes_near_dump, survey};
pub use watcher::StackWatcher;

/// A pipeline that is this far behind is overloaded.
const MAX_DELAY: Duration = Duration::from_millis(500);
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// About how many ordinary walks the search of one sample's readings costs, and one survey.
const WALKS_PER_SEARCH: usize = 16;
const WALKS_PER_SURVEY: usize = 256;

/// Walks that go further than the sample's own bytes allowed.
pub(crate) struct Longer {
    /// The sample's place in the run of records.
    pub index: usize,
    pub joined: Option<Walk>,
    /// Exact, if the thread stays off the CPU from the sample until that time.
    pub if_still_until: Option<(Walk, u64)>,
}

/// A sample on its way through the steps.
struct Pending<'a> {
    query: Query<'a>,
    coverage: CoverageAtSample,
    evidence: Option<Evidence>,
    longer: Longer,
    survey: Option<Survey>,
}

impl Pending<'_> {
    fn is_cut(&self) -> bool {
        self.longer.joined.is_none() && self.longer.if_still_until.is_none()
    }

    /// The kernel's copy stopped early, or the extensions fell short.
    fn has_gaps(&self) -> bool {
        let outcome = &self.query.job.outcome;
        !outcome.is_dump_full || outcome.kernel_tid.is_some()
    }
}

/// One thread's samples in one run, in time order.
struct ThreadBatch<'a> {
    search: Search,
    samples: Vec<Pending<'a>>,
}

/// The batches of a run.
#[derive(Default)]
struct Batches<'a> {
    all: Vec<ThreadBatch<'a>>,
    /// By tid, unless the thread has since exited or become another program.
    current: FxHashMap<i32, usize>,
    exited: Vec<i32>,
}

pub(crate) struct DeepStacks {
    watcher: StackWatcher,
    /// Of each event of the input.
    roles: Vec<EventRole>,
    joiner: Joiner,
    planner: Planner,
    next_sweep: u64,
}

impl DeepStacks {
    pub fn new(watcher: StackWatcher, roles: Vec<EventRole>, has_switches: bool) -> Self {
        Self {
            joiner: Joiner::new(watcher.clone(), has_switches),
            watcher,
            roles,
            planner: Planner::default(),
            next_sweep: 0,
        }
    }

    /// Learns from the walks of `jobs`, and tries to lengthen those that ran out of stack bytes.
    /// The results are in the order of the records.
    pub fn continue_walks(&mut self, run: Run<'_>, jobs: &[Job], pool: &mut Pool) -> Vec<Longer> {
        let mut batches = self.gather(run, jobs);
        let (watcher, count) = (&self.watcher, batches.all.iter().map(|it| it.samples.len()));
        let walks = count.sum::<usize>() * WALKS_PER_SEARCH;
        pool.for_each(&mut batches.all, walks, |walker, batch| {
            for pending in &mut batch.samples {
                pending.evidence = batch.search.examine(watcher, walker, &pending.query);
                pending.longer.if_still_until = walk_if_still(watcher, walker, &pending.query);
            }
        });
        for (&tid, &batch) in &batches.current {
            if let Some(search) = self.joiner.search(tid) {
                *search = batches.all[batch].search;
            }
        }

        let mut samples: Vec<_> = batches.all.into_iter().flat_map(|it| it.samples).collect();
        samples.sort_unstable_by_key(|it| it.longer.index);
        for it in &mut samples {
            let decide = |evidence| self.joiner.decide(&it.query, it.coverage, evidence);
            it.longer.joined = it.evidence.take().and_then(decide);
        }
        self.survey(&mut samples, pool);
        // Exited threads are forgotten only now, since their last samples needed their readings.
        (batches.exited.into_iter()).for_each(|tid| self.watcher.exited(tid));
        samples.into_iter().map(|it| it.longer).collect()
    }

    /// Follows the run's records, and picks the samples that need more than their dumps.
    fn gather<'a>(&mut self, run: Run<'a>, jobs: &'a [Job]) -> Batches<'a> {
        let (mut batches, mut jobs) = (Batches::default(), jobs.iter().peekable());
        for (index, (_, raw)) in run.records.iter().enumerate() {
            let Some(job) = jobs.next_if(|job| job.index == index) else {
                self.observe(run, raw, &mut batches);
                continue;
            };
            let Some(query) = self.query(run, job) else {
                continue;
            };
            let (tid, coverage) = (query.sample.tid, self.joiner.advance(&query));
            let batch = *batches.current.entry(tid).or_insert_with(|| {
                batches.all.push(ThreadBatch {
                    search: self.joiner.search(tid).map(|it| *it).unwrap_or_default(),
                    samples: Vec::new(),
                });
                batches.all.len() - 1
            });
            batches.all[batch].samples.push(Pending {
                query,
                coverage,
                evidence: None,
                longer: Longer {
                    index,
                    joined: None,
                    if_still_until: None,
                },
                survey: None,
            });
        }
        batches
    }

    fn observe(&mut self, run: Run<'_>, raw: RawRecord<'_>, batches: &mut Batches<'_>) {
        if raw.kind == RecordKind::SAMPLE || raw.kind.is_switch() && !self.joiner.follows_any() {
            return;
        }
        // The thread that has begun, exited or become another program.
        let tid = match run.codec.decode(raw) {
            Ok(Record::Switch(switch)) => return self.joiner.switch(&switch),
            Ok(Record::Lost(lost)) if lost.count == 0 => return self.joiner.records_were_lost(),
            Ok(Record::Comm(comm)) if comm.is_exec() => comm.tid,
            Ok(Record::Fork(task)) => task.tid,
            Ok(Record::Exit(task)) => {
                batches.exited.push(task.tid);
                task.tid
            }
            _ => return,
        };
        batches.current.remove(&tid);
        self.watcher.forget(tid);
        self.joiner.forget(tid);
        self.planner.forget(tid, self.watcher.live());
    }

    /// Tells the planner and the watcher of a walk. Returns a query if readings may lengthen it.
    fn query<'a>(&mut self, run: Run<'a>, job: &'a Job) -> Option<Query<'a>> {
        let outcome = &job.outcome;
        if !outcome.is_dump_full && outcome.wanted.is_none() && outcome.kernel_tid.is_none() {
            return None;
        }
        let (sample, attr) = run.sample(job)?;
        let role = self.roles[sample.event];
        // Readings are spread over time, and say nothing of the moments at which a thread wakes others.
        if role == EventRole::Scheduler {
            return None;
        }
        let (tid, time, live) = (sample.tid, sample.time, self.watcher.live());
        if time >= self.next_sweep {
            self.next_sweep = time.plus(SWEEP_INTERVAL);
            self.joiner.sweep(time);
        }
        if outcome.kernel_tid.is_some() || outcome.wanted.is_some() {
            self.planner.add_thread(tid, outcome.kernel_tid);
        }
        let (stack, dump_end) = (&outcome.extent.stack, outcome.dump_end(&sample));
        let top = (outcome.note.end == StackEnd::Root).then_some(stack.end);
        match outcome.wanted {
            Some(wanted) => self.planner.missed(tid, time, dump_end, wanted, live),
            None if stack.end > dump_end && top.is_some() => {
                self.planner
                    .needed(tid, time, dump_end, &outcome.extent, live)
            }
            None if stack.end > dump_end => {}
            None => {
                if outcome.kernel_tid.is_some() {
                    self.planner.wasted(tid, time, top, live);
                }
                if outcome.is_dump_full {
                    self.watcher.mark_shallow(tid);
                }
            }
        }
        // Not every sample has extensions, so readings start at the end of the dump.
        let (wanted, known_frames) = outcome.dump_shortfall?;
        // Under overload dumps are shortened, and reading on from each would add to the load.
        if !role.is_wait_source() && live.now().since(time) > MAX_DELAY {
            return None;
        }
        self.watcher.want(tid, time, wanted);
        Some(Query {
            run,
            attr,
            role,
            sample,
            job,
            wanted,
            known_frames,
        })
    }

    /// Follows some stacks in the live process, to learn which parts of them to read or copy.
    fn survey(&mut self, samples: &mut [Pending<'_>], pool: &mut Pool) {
        let (watcher, live) = (&self.watcher, self.watcher.live());
        let mut chosen: Vec<_> = (samples.iter_mut())
            .filter(|it| {
                (it.is_cut() || it.has_gaps()) && watcher.claim_survey(it.query.sample.tid)
            })
            .map(|it| (it.is_cut(), it))
            .collect();
        let walks = chosen.len() * WALKS_PER_SURVEY;
        pool.for_each(&mut chosen, walks, |walker, (_, it)| {
            let query = &it.query;
            if !query.job.outcome.is_dump_full {
                fill_holes_near_dump(live, query);
            }
            let Some(found) = survey(walker, query, live) else {
                return;
            };
            let read_at = live.now();
            if it.has_gaps() {
                fill_holes(live, query.sample.tid, found.extent.stack.clone());
            }
            if query.is_wait() && it.longer.if_still_until.is_none() {
                let walk = query.walk_still(walker, &found.windows());
                it.longer.if_still_until = Some((walk, read_at));
            }
            it.survey = Some(found);
        });
        for (was_cut, it) in chosen {
            let (Some(found), sample) = (&it.survey, &it.query.sample) else {
                continue;
            };
            if it.has_gaps() {
                let dump_end = it.query.job.outcome.dump_end(sample);
                (self.planner).needed(sample.tid, sample.time, dump_end, &found.extent, live);
            }
            if was_cut {
                watcher.focus(sample.tid, found.ranges());
            }
        }
    }
}

/// For the stack of a wait: its walk by the next reading, and when that reading ended.
fn walk_if_still(
    watcher: &StackWatcher,
    walker: &mut Walker,
    query: &Query<'_>,
) -> Option<(Walk, u64)> {
    let sample = Some(&query.sample).filter(|_| query.is_wait())?;
    let reading = watcher.reading_after(sample.tid, sample.time)?;
    let walk = query.walk_still(walker, &reading.windows().collect::<Vec<_>>());
    walk.is_complete().then_some((walk, reading.ended))
}
