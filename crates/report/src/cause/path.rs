//! The critical path: a thread's elapsed time, with each wait replaced by what its waker did meanwhile.
//!
//! A waker's own waits end before it wakes anyone. So wake-ups get earlier along a chain, no chain
//! is a circle, and each wait is followed once.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::compose::{Composed, Composer, Marker, NOT_RECORDED};
use super::history::{Activity, History, LifeId, Segment, Spot, WakerId};
use super::path_tracks::PathLog;
use super::retry::Retries;
use super::routes::{NOT_STARTED, RUNNING, Routes};
use super::sums::Sums;
use super::waker::{Waker, WakerKind};
use crate::collect::RunningTime;
use crate::frame_filter::FrameFilter;
use crate::intern::PathId;
use crate::profile::{Entry, State, Totals};
use crate::query::Stack;
use crate::tracks::Event;
use crate::wait_kind::WaitKind;
use crate::wait_stack::function_of;

/// A stack shows this many threads and then the last. In a ring of thousands each would hold them all.
pub(super) const MAX_THREADS_SHOWN: u32 = 32;

/// The threads that are waiting, from the first one on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Chain {
    /// The thread whose time this is.
    root: u32,
    composed: Composed,
    route: PathId,
    threads: u32,
    /// How the last of them waits.
    state: State,
    /// Where the chain stood when it became too long to show.
    cut: Option<(Composed, PathId)>,
}

/// What is left to do: say what `life` did `during` some time.
struct Visit {
    life: LifeId,
    /// `None` for the thread whose path this is.
    chain: Option<Chain>,
    during: Range<u64>,
    /// When it woke the chain's last thread, or started it.
    woke_at: u64,
}

/// The root thread, the stack and the state.
pub(super) type Leaf = (u32, Composed, State);

pub(super) struct Inputs<'a> {
    pub history: &'a History,
    pub spots: &'a [Entry],
    pub wakers: &'a [Waker],
    pub retries: &'a Retries,
    /// The events whose samples stand for running time.
    pub chosen: &'a [usize],
    pub running: &'a RunningTime,
    /// In order.
    pub pauses: &'a [Range<u64>],
    pub has_lost_records: bool,
    pub has_timeline: bool,
    pub has_log: bool,
}

pub(super) struct Path {
    pub leaves: Sums<Leaf>,
    pub routes: Routes,
    /// The time in chains that are too long to show whole.
    pub abridged: u64,
    /// The first threads' time in waits without a stack.
    pub unknown: u64,
    pub log: Option<PathLog>,
}

#[derive(Default)]
struct Run {
    time: u64,
    samples: FxHashMap<Spot, Totals>,
}

struct Walker<'a, 'p, 'f> {
    inputs: &'a Inputs<'a>,
    composer: &'a mut Composer<'p>,
    frame_filter: Option<&'a mut FrameFilter<'f>>,
    path: Path,
    pending: Vec<Visit>,
    /// By chain, and by the thread that ran at its end.
    runs: indexmap::IndexMap<(Chain, u32), Run, rustc_hash::FxBuildHasher>,
    steps: FxHashMap<(Spot, State), u32>,
    /// The marker of each waker, and its step.
    wakers: FxHashMap<WakerId, (Marker, u32)>,
}

/// The paths of `roots`, each `during` the same time. The routes have only what `frame_filter` keeps.
pub(super) fn follow(
    inputs: &Inputs<'_>,
    composer: &mut Composer<'_>,
    frame_filter: Option<&mut FrameFilter<'_>>,
    roots: &[LifeId],
    during: Range<u64>,
) -> Path {
    let mut walker = Walker {
        inputs,
        composer,
        frame_filter,
        path: Path {
            leaves: Sums::new(inputs.has_timeline),
            routes: Routes::default(),
            abridged: 0,
            unknown: 0,
            log: inputs.has_log.then(PathLog::default),
        },
        pending: Vec::new(),
        runs: Default::default(),
        steps: FxHashMap::default(),
        wakers: FxHashMap::default(),
    };
    for &life in roots {
        let segments = &inputs.history[life].segments;
        if let (Some(first), Some(last)) = (segments.first(), segments.last()) {
            walker.pending.push(Visit {
                life,
                chain: None,
                during: first.start.max(during.start)..last.end.min(during.end),
                woke_at: u64::MAX,
            });
        }
    }
    while let Some(visit) = walker.pending.pop() {
        walker.visit(&visit);
    }
    walker.weigh_runs();
    walker.path
}

impl Walker<'_, '_, '_> {
    fn visit(&mut self, visit: &Visit) {
        let (life, Range { start, end }) = (&self.inputs.history[visit.life], visit.during.clone());
        let chain_of = |thread| {
            visit.chain.unwrap_or(Chain {
                root: thread,
                composed: Composed::EMPTY,
                route: PathId::EMPTY,
                threads: 0,
                state: State::Waiting(WaitKind::Unknown),
                cut: None,
            })
        };
        let mut time = start;
        if let (Some(chain), Some(birth)) = (visit.chain, life.birth.filter(|it| start < it.time)) {
            time = birth.time.min(end);
            let chain = self.with_state(chain, life.thread, NOT_STARTED);
            match self.inputs.history[birth.parent].thread {
                Some(parent) => {
                    let marker = self.composer.thread_marker("started", parent);
                    let woke_at = birth.time.min(visit.woke_at);
                    self.descend(chain, marker, birth.parent, start..time, woke_at)
                }
                None => self.leaf(chain, Some(NOT_RECORDED), start..time),
            }
        }
        let first = life.segments.partition_point(|it| it.end <= time);
        for segment in life.segments[first..]
            .iter()
            .take_while(|it| it.start < end)
        {
            let thread = match segment.activity {
                Activity::Running { thread } => thread,
                Activity::Waiting { own, .. } => self.inputs.spots[own.spot.0 as usize].thread,
            };
            let (chain, during) = (
                chain_of(thread),
                segment.start.max(time)..segment.end.min(end),
            );
            let gap = match self.inputs.has_lost_records {
                true => "[records lost]",
                false => NOT_RECORDED,
            };
            self.gap(chain, Some(thread), gap, time..during.start);
            time = during.end;
            match segment.activity {
                Activity::Running { .. } => self.run(visit.life, chain, thread, during),
                Activity::Waiting { .. } => self.wait(segment, chain, during, visit.woke_at),
            }
        }
        let is_over = life.has_exited && life.segments.last().is_some_and(|it| it.end <= time);
        let gap = if is_over { "[exiting]" } else { NOT_RECORDED };
        self.gap(
            chain_of(life.thread.unwrap_or(0)),
            life.thread,
            gap,
            time..end,
        );
    }

    /// Time of which the thread's records say nothing. A pause is left out.
    fn gap(&mut self, chain: Chain, thread: Option<u32>, what: &'static str, during: Range<u64>) {
        if during.is_empty() {
            return;
        }
        let chain = self.with_state(chain, thread, what.trim_matches(['[', ']']));
        let pauses = self.inputs.pauses;
        let pauses = &pauses[pauses.partition_point(|it| it.end <= during.start)..];
        let mut time = during.start;
        for pause in pauses.iter().take_while(|it| it.start < during.end) {
            self.leaf(chain, Some(what), time..pause.start);
            time = pause.end;
        }
        self.leaf(chain, Some(what), time..during.end);
    }

    fn wait(&mut self, segment: &Segment, chain: Chain, during: Range<u64>, woke_at: u64) {
        let Activity::Waiting { own, last } = segment.activity else {
            return;
        };
        let (inputs, spot) = (self.inputs, own.spot);
        let split = own.time.max(during.start).min(during.end);
        let entry = &inputs.spots[spot.0 as usize];
        if chain.threads == 0 && entry.stack == PathId::EMPTY {
            self.path.unknown = self
                .path
                .unknown
                .saturating_add(during.end.saturating_sub(during.start));
        }
        if split < during.end {
            let kind = match entry.state {
                State::Waiting(WaitKind::Preempted) => WaitKind::Preempted,
                _ => WaitKind::Runnable,
            };
            let chain = self.with_wait(chain, spot, State::Waiting(kind));
            self.leaf(chain, None, split..during.end);
        }
        let during = during.start..split;
        if during.is_empty() {
            return;
        }
        let mut ending = inputs.retries.decisive(own, last);
        // It cannot have been blocked when it woke another, so some of its records are missing.
        if ending.time >= woke_at {
            ending.waker = WakerId::UNKNOWN;
        }
        let mut chain = self.with_wait(chain, spot, entry.state);
        let found = &inputs.wakers[ending.waker.0 as usize];
        let (marker, step) = *self.wakers.entry(ending.waker).or_insert_with(|| {
            let step = self.path.routes.step_of(self.composer.profile, found);
            (self.composer.waker_marker(found), step)
        });
        let is_recorded = |it: &LifeId| inputs.history[*it].thread.is_some();
        if let (WakerKind::Thread, Some(life)) = (found.kind, ending.waker_life.filter(is_recorded))
        {
            chain.composed.note.inferred |= found.is_inferred;
            return self.descend(chain, marker, life, during, ending.time);
        }
        chain.composed = self.composer.push(chain.composed, marker);
        if let WakerKind::Thread | WakerKind::Outsider = found.kind {
            return self.gap(chain, Some(found.at.thread), NOT_RECORDED, during);
        }
        let tid = found.is_thread().then(|| self.tid(found.at.thread));
        chain.route = self.path.routes.push(chain.route, step, tid);
        self.leaf(chain, None, during)
    }

    fn descend(
        &mut self,
        mut chain: Chain,
        marker: Marker,
        life: LifeId,
        during: Range<u64>,
        woke_at: u64,
    ) {
        chain.threads = MAX_THREADS_SHOWN.min(chain.threads + 1);
        if chain.threads == MAX_THREADS_SHOWN {
            let (composed, route) = chain.cut.unwrap_or_else(|| {
                const LEFT_OUT: &str = "[threads left out]";
                let step = self.path.routes.step(LEFT_OUT, "", String::new());
                let route = self.path.routes.push(chain.route, step, None);
                (self.composer.push_text(chain.composed, LEFT_OUT), route)
            });
            // The first time, the thread that follows is the next one, and none is left out yet.
            if chain.cut.replace((composed, route)).is_some() {
                (chain.composed.stack, chain.route) = (composed.stack, route);
            }
        }
        chain.composed = self.composer.push(chain.composed, marker);
        let chain = Some(chain);
        self.pending.push(Visit {
            life,
            chain,
            during,
            woke_at,
        });
    }

    fn with_wait(&mut self, mut chain: Chain, spot: Spot, state: State) -> Chain {
        let entry = &self.inputs.spots[spot.0 as usize];
        let step = self.steps.entry((spot, state));
        let step = *step.or_insert_with(|| {
            self.path
                .routes
                .step_at(self.composer.profile, entry, state)
        });
        chain.composed = self.composer.append(chain.composed, entry);
        chain.route = self.path.routes.push(
            chain.route,
            step,
            Some(self.composer.profile.threads[entry.thread as usize].tid),
        );
        Chain { state, ..chain }
    }

    fn with_state(&mut self, mut chain: Chain, thread: Option<u32>, state: &'static str) -> Chain {
        let thread = thread.map(|it| &self.composer.profile.threads[it as usize]);
        let step = (self.path.routes).step(thread.map_or("", |it| &it.name), state, String::new());
        chain.route = self
            .path
            .routes
            .push(chain.route, step, thread.map(|it| it.tid));
        chain
    }

    fn tid(&self, thread: u32) -> u32 {
        self.composer.profile.threads[thread as usize].tid
    }

    fn leaf(&mut self, mut chain: Chain, marker: Option<&str>, during: Range<u64>) {
        let length @ 1.. = during.end.saturating_sub(during.start) else {
            return;
        };
        if let Some(text) = marker {
            chain.composed = self.composer.push_text(chain.composed, text);
        }
        let leaf = (chain.root, chain.composed, chain.state);
        (self.path.leaves).add(leaf, Totals::one_wait(length), Some((during.end, length)));
        if let Some(log) = &mut self.path.log {
            let row = log.row(leaf, chain.route, None);
            log.push(Event::during(row, &during));
        }
        self.count(chain, chain.composed, length);
    }

    /// Returns whether the filter keeps the stack `composed`.
    fn count(&mut self, chain: Chain, composed: Composed, time: u64) -> bool {
        let filter = self.frame_filter.as_mut();
        let is_kept = filter.is_none_or(|it| it.keeps(self.composer.profile, &[composed.stack]));
        self.path
            .routes
            .add(chain.route, if is_kept { time } else { 0 });
        if chain.cut.is_some() {
            self.path.abridged = self.path.abridged.saturating_add(time);
        }
        is_kept
    }

    fn run(&mut self, life: LifeId, chain: Chain, thread: u32, during: Range<u64>) {
        let Inputs {
            history,
            chosen,
            spots,
            running,
            ..
        } = self.inputs;
        let route = match self.inputs.has_log {
            true => self.with_state(chain, Some(thread), RUNNING).route,
            false => chain.route,
        };
        let run = self.runs.entry((chain, thread));
        let (group, run) = (Some((run.index(), chain.composed)), run.or_default());
        if let Some(log) = &mut self.path.log {
            let row = log.row(
                (chain.root, chain.composed, State::NotSampled),
                route,
                group,
            );
            log.push(Event::during(row, &during));
        }
        run.time = run
            .time
            .saturating_add(during.end.saturating_sub(during.start));
        let samples = &history[life].samples;
        let samples = &samples[samples.partition_point(|it| it.time < during.start)..];
        let samples = samples.iter().take_while(|it| it.time < during.end);
        for sample in samples.filter(|it| chosen.contains(&history.spots[it.spot.0].event)) {
            *run.samples.entry(sample.spot).or_default() += Totals {
                count: 1,
                period: sample.period,
                ..Totals::default()
            };
            let mut composed = || {
                self.composer
                    .append(chain.composed, &spots[sample.spot.0 as usize])
            };
            if let Some(log) = &mut self.path.log {
                let row = log.row((chain.root, composed(), State::Running), route, group);
                log.push(Event::sample(row, sample.time, sample.period));
            }
            if self.inputs.has_timeline {
                let composed = composed();
                let when = (sample.time, running.interval.unwrap_or(0));
                (self.path.leaves).add(
                    (chain.root, composed, State::Running),
                    Totals::default(),
                    Some(when),
                );
            }
        }
    }

    /// Divides the time that each chain ran among its samples, as the wall view does for each thread.
    fn weigh_runs(&mut self) {
        let mut functions = FxHashMap::default();
        for ((chain, thread), run) in std::mem::take(&mut self.runs) {
            let chain = self.with_state(chain, Some(thread), RUNNING);
            let mut all = Totals::default();
            run.samples.values().for_each(|&it| all += it);
            let sampled = self
                .inputs
                .running
                .sampled(all, Some(run.time))
                .min(run.time);
            let (mut so_far, mut given) = (0, 0);
            for (spot, totals) in run.samples {
                // Rounding the running sums loses nothing.
                so_far = totals.period.saturating_add(so_far);
                let until =
                    u128::from(so_far) * u128::from(sampled) / u128::from(all.period.max(1));
                let period = until as u64 - std::mem::replace(&mut given, until as u64);
                let entry = &self.inputs.spots[spot.0 as usize];
                let leaf = (
                    chain.root,
                    self.composer.append(chain.composed, entry),
                    State::Running,
                );
                self.path
                    .leaves
                    .add(leaf, Totals { period, ..totals }, None);
                if !self.count(chain, leaf.1, period) {
                    continue;
                }
                let profile = &*self.composer.profile;
                let function = functions
                    .entry(spot)
                    .or_insert_with(|| function_of(Stack { profile, entry }));
                self.path
                    .routes
                    .add_running(chain.route, function.clone(), period);
            }
            if let period @ 1.. = run.time - given {
                self.count(chain, chain.composed, period);
                let leaf = (chain.root, chain.composed, State::NotSampled);
                self.path.leaves.add(
                    leaf,
                    Totals {
                        period,
                        ..Totals::default()
                    },
                    None,
                );
            }
        }
    }
}
