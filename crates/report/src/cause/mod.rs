//! Following waits to their causes, once frames have names.
//!
//! The views of wakers, of a critical path and of kernel locks replace a profile's stacks with
//! composed ones. What only text shows is kept beside the stacks, as [`Causes`].

mod compose;
pub(crate) mod history;
mod idle;
pub(crate) mod locks;
mod path;
mod path_tracks;
mod queues;
mod retry;
mod routes;
pub(crate) mod sums;
mod waker;

use std::cmp::Reverse;
use std::ops::Range;

use prec_format::RunQueueTime;
use prec_util::human::{duration, number, percent};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::collect::{Error, RunningTime};
use crate::frame_filter::FrameFilter;
use crate::intern::PathId;
use crate::profile::{Entry, Profile, State, Thread};
use crate::query::Stack;
use crate::wait_kind::WaitKind;
use crate::wait_stack::function_of;
use crate::{Options, View};
use compose::{Composed, Composer};
use history::{Activity, History, LifeId, WakerId};
use locks::Contention;
use path::{Inputs, Leaf};
pub(crate) use queues::Queued;
use retry::Retries;
pub(crate) use routes::Route;
use routes::Routes;
use sums::Sums;
pub(crate) use waker::{Waker, WakerKind};

/// What is known of a profile's waits beyond their stacks.
#[derive(Debug, Default)]
pub(crate) struct Causes {
    pub has_wakeups: bool,
    /// The thread that the user most likely waits for.
    pub main_tid: Option<u32>,
    wakers: Vec<Waker>,
    /// In the view of wakers, what each adds to the stack of a wait.
    pub shown_wakers: FxHashMap<WakerId, PathId>,
    /// Blocked time by thread, stack and waker. That of merged waits has no stack.
    pub woken: Vec<(Entry, WakerId)>,
    /// The longest of the main thread's routes or of the critical path's, and how many there are.
    pub routes: (Vec<Route>, usize),
    /// The tids of the threads that only wait for work.
    pub idle: FxHashSet<u32>,
    pub queued: Vec<Queued>,
    /// The longest first.
    pub stalls: Vec<Stall>,
}

/// One long wait.
#[derive(Debug)]
pub(crate) struct Stall {
    /// On the recording's clock.
    pub time: Range<u64>,
    pub runnable: u64,
    pub at: Entry,
    pub waker: WakerId,
}

impl Causes {
    pub fn waker(&self, id: WakerId) -> &Waker {
        &self.wakers[id.0 as usize]
    }
}

/// What the collector has, beside the profile's own entries.
pub(crate) struct Evidence<'a> {
    pub history: Option<History>,
    /// The history's spots, named.
    pub spots: Vec<Entry>,
    pub locks: Option<(Sums<Contention>, FxHashMap<Contention, u64>)>,
    /// By tid.
    pub ran: FxHashMap<u32, u64>,
    pub run_queues: FxHashMap<u32, RunQueueTime>,
    pub pauses: Vec<Range<u64>>,
    /// The time that was asked for.
    pub range: Range<u64>,
    pub has_lost_records: bool,
    pub chosen: &'a [usize],
    pub running: RunningTime,
    pub options: &'a Options,
}

impl Evidence<'_> {
    /// Fills in the profile's causes, and gives it the stacks of its view.
    pub fn explain(
        self,
        profile: &mut Profile,
        mut frame_filter: Option<&mut FrameFilter<'_>>,
    ) -> Result<(), Error> {
        let mut causes = Causes::default();
        let view = profile.view;
        if !matches!(view, View::Cpu | View::KernelLocks) {
            let held = self.history.as_ref().map(|it| &it.held);
            causes.queued = queues::find(profile, &self.ran, &self.run_queues, held);
            profile.notes.extend(queues::notes(&causes.queued));
            profile
                .notes
                .extend(crate::wait_stack::unseen_waits(&profile.code));
        }
        let Some(history) = &self.history else {
            profile.causes = causes;
            return Ok(());
        };
        causes.has_wakeups = history.has_wakeups;
        let sightings = history.wakers.values().iter();
        causes.wakers = sightings
            .map(|&it| Waker::of(it, &self.spots, profile))
            .collect();
        let retries = Retries::new(profile, &self.spots, &causes.wakers);
        let (mut retried, mut blocked) = (0_u64, 0_u64);
        for ([own, last], totals) in history.woken.iter() {
            let waker = if retries.goes_on(own, last.0) {
                last.1
            } else {
                own.1
            };
            let (entry, weight) = (self.spots[own.0.0 as usize].clone(), totals.period);
            causes.woken.push((
                Entry {
                    totals,
                    weight,
                    ..entry
                },
                waker,
            ));
            retried = retried.saturating_add(if waker == own.1 { 0 } else { weight });
            blocked = blocked.saturating_add(weight);
        }
        if retried > blocked / 1000 {
            profile.notes.push(format!(
                "{} of waiting for locks timed out and went on at the same place. It counts for the waker that came in the end.",
                duration(retried)
            ));
        }
        let roots = self.roots(history, profile);
        causes.main_tid = match roots[..] {
            [only] => history[only]
                .thread
                .map(|it| profile.threads[it as usize].tid),
            _ => None,
        };
        let filter = &self.options.filter;
        if filter.tids.is_empty() && filter.comms.is_empty() && filter.focus.is_empty() {
            causes.idle = idle::find(profile, &causes, &self.ran);
        }
        frame_filter
            .iter_mut()
            .for_each(|it| it.hide(&mut profile.code));
        let inputs = Inputs {
            history,
            spots: &self.spots,
            wakers: &causes.wakers,
            retries: &retries,
            chosen: self.chosen,
            running: &self.running,
            pauses: &self.pauses,
            has_lost_records: self.has_lost_records,
            has_timeline: self.options.timeline && view == View::CriticalPath,
            has_log: self.options.page,
        };
        self.add_paths(profile, &inputs, causes.main_tid);
        let follow = |profile: &mut Profile| {
            let mut composer = Composer::new(profile, self.options.name_wakers_by);
            path::follow(
                &inputs,
                &mut composer,
                frame_filter,
                &roots,
                self.range.clone(),
            )
        };

        match view {
            View::Wakers => show_wakers(profile, &mut causes, history, self.options),
            View::CriticalPath if roots.is_empty() && filter.keeps_all() => {
                return Err(Error::NoMainThread);
            }
            View::CriticalPath => {
                let path = follow(profile);
                causes.routes = path.routes.finish();
                show(profile, path.leaves);
                if profile.is_empty() {
                    return Err(Error::NothingKept);
                }
                if path.abridged > 0 {
                    profile.notes.push(format!(
                        "{} of the path goes through more than {1} threads. Its stacks show the first {1} and the last.",
                        percent(path.abridged, profile.query().weight().total),
                        path::MAX_THREADS_SHOWN
                    ));
                }
            }
            View::Wall
                if causes.main_tid.is_some() && !filter.has_patterns() && !self.options.page =>
            {
                let path = history.has_room().then(|| follow(profile));
                // In a storm the profile has estimated stacks, and a path has none.
                let total = |it: &path::Path| {
                    it.leaves
                        .iter()
                        .fold(0u64, |sum, it| sum.saturating_add(it.1.period))
                };
                let routes = path.filter(|it| it.unknown < total(it) / 4 && filter.cpus.is_empty());
                causes.routes = routes
                    .map_or_else(|| first_steps(profile, &causes), |it| it.routes)
                    .summarise();
            }
            View::Stalls => causes.stalls = self.stalls(history, &retries),
            View::KernelLocks => {
                if let Some((sums, periods)) = &self.locks {
                    let mut composer = Composer::new(profile, self.options.name_wakers_by);
                    let leaves = locks::leaves(sums, periods, &self.spots, &mut composer);
                    show(profile, leaves);
                }
            }
            _ => {}
        }
        profile.causes = causes;
        Ok(())
    }

    /// The threads that the filters name, or else the main thread of those processes or of the target.
    fn roots(&self, history: &History, profile: &Profile) -> Vec<LifeId> {
        let filter = &self.options.filter;
        let lives = kept_lives(history, profile);
        let is_main = |it: &&(LifeId, &Thread)| it.1.pid == it.1.tid;
        if !filter.tids.is_empty() || !filter.comms.is_empty() {
            return lives.iter().map(|it| it.0).collect();
        }
        if !filter.pids.is_empty()
            || lives.iter().all(|it| it.1.pid == lives[0].1.pid)
                && lives.iter().any(|it| is_main(&it))
        {
            return lives.iter().filter(is_main).map(|it| it.0).collect();
        }
        let targets: FxHashSet<_> = history.targets.iter().map(|&it| it as u32).collect();
        let targets = lives.iter().filter(|it| targets.contains(&it.1.tid));
        let first = targets.min_by_key(|it| (!is_main(it), it.1.tid, it.0));
        first.map(|it| it.0).into_iter().collect()
    }

    /// Gives a page its wakers and critical paths.
    fn add_paths(&self, profile: &mut Profile, inputs: &Inputs<'_>, main_tid: Option<u32>) {
        let Some(mut tracks) = profile.tracks.pop_if(|_| inputs.history.has_wakeups) else {
            return;
        };
        if inputs.history.has_room() {
            let lives = kept_lives(inputs.history, profile).into_iter();
            let lives: Vec<_> = lives.map(|(life, thread)| (life, thread.tid)).collect();
            let profile_has_paths = profile.view.is_elapsed_time();
            let mut composer = Composer::new(profile, self.options.name_wakers_by);
            path_tracks::add_endings(&mut tracks, inputs, &lives, self.range.end);
            // A path follows its threads to any CPU.
            if profile_has_paths && self.options.filter.cpus.is_empty() && !self.options.skips_paths
            {
                path_tracks::add(
                    &mut tracks,
                    inputs,
                    &mut composer,
                    (lives, main_tid),
                    self.range.clone(),
                );
            }
        } else {
            profile.notes.push(format!(
                "With over {} samples and switches, the page has no wakers and no critical path. Narrow it with --from and --to.",
                number(history::MAX_LOGGED_FOR_PAGE as u64)
            ));
        }
        profile.tracks.push(tracks);
    }

    fn stalls(&self, history: &History, retries: &Retries) -> Vec<Stall> {
        let longest = history.stalls.iter().flat_map(|it| it.values()).flatten();
        let stalls = longest.filter_map(|&Reverse((_, segment))| match segment.activity {
            Activity::Waiting { own, last } => Some(Stall {
                time: segment.start..segment.end,
                runnable: segment.end.saturating_sub(own.time),
                at: self.spots[own.spot.0 as usize].clone(),
                waker: retries.decisive(own, last).waker,
            }),
            Activity::Running { .. } => None,
        });
        let mut stalls: Vec<_> = stalls.collect();
        stalls.sort_by_key(|it| {
            (
                Reverse(it.time.end - it.time.start),
                it.time.start,
                it.at.thread,
            )
        });
        stalls
    }
}

fn kept_lives<'a>(history: &History, profile: &'a Profile) -> Vec<(LifeId, &'a Thread)> {
    let thread = |life| Some((life, &profile.threads[history[life].thread? as usize]));
    (history.life_ids().filter_map(thread))
        .filter(|it| it.1.is_kept)
        .collect()
}

/// Makes `leaves` the profile's entries.
fn show(profile: &mut Profile, leaves: Sums<Leaf>) {
    let entries = leaves
        .iter()
        .map(|((thread, composed, state), totals)| Entry {
            thread,
            stack: composed.stack,
            state,
            note: Some(composed.note),
            totals,
            weight: totals.period,
        });
    profile.entries = entries.collect();
    profile.timeline = leaves.timeline;
    if let Some(timeline) = &mut profile.timeline {
        let origin = profile.metadata.origin;
        (timeline.iter_mut()).for_each(|it| it.time = it.time.saturating_sub(origin));
        timeline.sort_by_key(|it| it.time);
    }
}

fn show_wakers(profile: &mut Profile, causes: &mut Causes, history: &History, options: &Options) {
    let (mut composer, mut leaves) = (
        Composer::new(profile, options.name_wakers_by),
        Sums::new(false),
    );
    let numbers = causes.woken.iter().map(|(wait, waker)| {
        let composed = composer.append(Composed::EMPTY, wait);
        let composed = composer.append_waker(composed, causes.waker(*waker));
        leaves.add((wait.thread, composed, wait.state), wait.totals, None)
    });
    let numbers: Vec<_> = numbers.collect();
    for &(_, id) in causes
        .woken
        .iter()
        .filter(|_| options.filter.has_patterns())
    {
        let shown = composer.append_waker(Composed::EMPTY, &causes.wakers[id.0 as usize]);
        causes.shown_wakers.insert(id, shown.stack);
    }
    leaves.timeline = history.woken.timeline.clone();
    for event in leaves.timeline.iter_mut().flatten() {
        if let crate::profile::TimelineEventKind::Sample { entry } = &mut event.what {
            *entry = numbers[*entry as usize];
        }
    }
    show(profile, leaves);
}

/// The main thread's own time, with the waker of each wait but not what that did.
fn first_steps(profile: &Profile, causes: &Causes) -> Routes {
    let mut wakers = FxHashMap::<_, Vec<_>>::default();
    for (wait, waker) in causes.woken.iter().filter(|it| it.1 != WakerId::UNKNOWN) {
        wakers
            .entry((wait.thread, wait.stack, wait.state))
            .or_default()
            .push((wait.weight, causes.waker(*waker)));
    }
    let mut routes = Routes::default();
    let own = profile
        .query()
        .filter(|it| Some(it.tid()) == causes.main_tid);
    for (key, stacks) in own.group_by(|it| (it.entry.thread, it.entry.stack, it.state())) {
        let weight = stacks.weight();
        let (Some(stack), mut time) = (stacks.stacks().next(), weight.total) else {
            continue;
        };
        let step = routes.step_at(profile, stack.entry, stack.state());
        let route = routes.push(PathId::EMPTY, step, causes.main_tid);
        if stack.state() == State::Running {
            routes.add_running(route, function_of(stack), time);
        }
        let has_wakers = !matches!(stack.state(), State::Waiting(WaitKind::Unknown));
        for (part, waker) in wakers
            .remove(&key)
            .into_iter()
            .flatten()
            .filter(|_| has_wakers)
        {
            let step = routes.step_of(profile, waker);
            let tid = waker.is_thread().then(|| {
                Stack {
                    profile,
                    entry: &waker.at,
                }
                .tid()
            });
            let route = routes.push(route, step, tid);
            // The waits that have their own stacks are a sample of the rest.
            let sampled = (weight.total - weight.estimated).max(1);
            let part = (u128::from(part.min(sampled)) * u128::from(weight.total)
                / u128::from(sampled)) as u64;
            routes.add(route, part.min(time));
            time = time.saturating_sub(part);
        }
        routes.add(route, time);
    }
    routes
}
