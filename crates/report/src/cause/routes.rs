//! Summing a thread's time by route: one step for each thread that it passed through.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::waker::{Waker, WakerKind};
use crate::intern::{Interner, PathId, Paths};
use crate::profile::{Entry, Profile, State};
use crate::query::Stack;
use crate::wait_stack::function_of;

/// No table is longer.
const MAX_ROUTES: usize = 1000;

pub(super) const RUNNING: &str = "running";
pub(super) const NOT_STARTED: &str = "not yet started";
const KILLING: &str = "exit";
const SIGNALLING: &str = "last signal";

/// What one thread did, in a few words.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub thread: String,
    pub state: &'static str,
    pub function: String,
}

impl Step {
    /// What its thread did to that of the step `before`.
    pub fn verb(&self, before: &Self) -> &'static str {
        match (before.state, self.state) {
            (NOT_STARTED, _) => "started",
            (_, KILLING) => "killed",
            (_, SIGNALLING) => "signalled",
            _ => "woken",
        }
    }
}

/// Some of a thread's time, and the threads that it waited for in turn. The first step has a time,
/// and so has any other that may be only a part of that.
#[derive(Debug)]
pub(crate) struct Route(pub Vec<(Step, Option<u64>)>);

impl Route {
    pub fn time(&self) -> u64 {
        self.0.first().and_then(|it| it.1).unwrap_or(0)
    }
}

#[derive(Default)]
pub(super) struct Routes {
    steps: Interner<Step>,
    paths: Paths,
    /// The thread of each path's last step; `None` if there are several.
    tids: FxHashMap<PathId, Option<u32>>,
    times: FxHashMap<PathId, u64>,
    /// Running is one step wherever it is, and is named after its hottest function.
    running_in: FxHashMap<(PathId, String), u64>,
}

impl Routes {
    pub fn step(&mut self, thread: &str, state: &'static str, function: String) -> u32 {
        let thread = thread.into();
        self.steps.intern(Step {
            thread,
            state,
            function,
        })
    }

    /// The step of a thread at `entry`'s stack, in that state.
    pub fn step_at(&mut self, profile: &Profile, entry: &Entry, state: State) -> u32 {
        let stack = Stack { profile, entry };
        match state {
            State::Waiting(kind) => {
                let function = function_of(stack);
                self.step(stack.thread_name(), kind.name(), function)
            }
            State::Running | State::NotSampled => {
                self.step(stack.thread_name(), RUNNING, String::new())
            }
        }
    }

    /// The last step of a route that is not followed into its waker.
    pub fn step_of(&mut self, profile: &Profile, waker: &Waker) -> u32 {
        let (state, function) = match waker.kind {
            WakerKind::Thread => (
                "",
                function_of(Stack {
                    profile,
                    entry: &waker.at,
                }),
            ),
            WakerKind::Killer => (KILLING, String::new()),
            WakerKind::Signaller => (SIGNALLING, String::new()),
            WakerKind::Outsider => ("not recorded", String::new()),
            _ => ("", String::new()),
        };
        self.step(waker.name(profile), state, function)
    }

    pub fn push(&mut self, route: PathId, step: u32, tid: Option<u32>) -> PathId {
        let route = self.paths.push(route, step);
        let known = self.tids.entry(route).or_insert(tid);
        known.take_if(|it| Some(*it) != tid);
        route
    }

    pub fn add(&mut self, route: PathId, time: u64) {
        let sum = self.times.entry(route).or_default();
        *sum = sum.saturating_add(time);
    }

    /// Says where some of a route's running time was.
    pub fn add_running(&mut self, route: PathId, function: String, time: u64) {
        let sum = self.running_in.entry((route, function)).or_default();
        *sum = sum.saturating_add(time);
    }

    /// The longest first, and how many there are in all.
    pub fn finish(self) -> (Vec<Route>, usize) {
        let mut times: Vec<_> = self.times.iter().filter(|it| *it.1 > 0).collect();
        times.sort_by_key(|&(route, time)| (Reverse(time), route));
        let hottest = self.hottest();
        let routes = times.iter().take(MAX_ROUTES).map(|&(&route, &time)| {
            let prefixes = std::iter::successors(Some(route), |&it| Some(self.paths.split(it)?.0));
            let mut steps: Vec<_> = prefixes
                .filter_map(|it| Some((self.describe(it, &hottest)?, None)))
                .collect();
            steps.reverse();
            steps.iter_mut().take(1).for_each(|it| it.1 = Some(time));
            Route(steps)
        });
        (routes.collect(), times.len())
    }

    /// One route for each first step, with all of that step's time. It goes on through the longest
    /// next step, while that has a fifth of the time.
    pub fn summarise(self) -> (Vec<Route>, usize) {
        let mut totals = vec![0_u64; self.paths.all().len()];
        let (mut longest_next, mut firsts) = (FxHashMap::default(), Vec::new());
        for route in self.paths.all().rev() {
            let total =
                totals[route.index()].saturating_add(self.times.get(&route).copied().unwrap_or(0));
            if let Some((before, _)) = self.paths.split(route).filter(|_| total > 0) {
                totals[before.index()] = totals[before.index()].saturating_add(total);
                let longest = longest_next.entry(before).or_insert((total, route));
                *longest = (total, route).max(*longest);
                firsts.extend((before == PathId::EMPTY).then_some((total, route)));
            }
        }
        firsts.sort_by_key(|&(time, route)| (Reverse(time), route));
        let hottest = self.hottest();
        let routes = firsts.iter().take(MAX_ROUTES).map(|&first| {
            let steps = std::iter::successors(Some(first), |it| longest_next.get(&it.1).copied());
            let steps = steps.take_while(|it| it.0 >= first.0 / 5);
            Route(
                steps
                    .filter_map(|(time, it)| Some((self.describe(it, &hottest)?, Some(time))))
                    .collect(),
            )
        });
        (routes.collect(), firsts.len())
    }

    /// The thread, the state and the function of each step of `route`. Running has no function.
    pub fn texts(&self, route: PathId) -> Vec<[String; 3]> {
        let prefixes = std::iter::successors(Some(route), |&it| Some(self.paths.split(it)?.0));
        let steps = prefixes.filter_map(|it| self.describe(it, &FxHashMap::default()));
        let mut texts: Vec<_> = steps
            .map(|it| [it.thread, it.state.into(), it.function])
            .collect();
        texts.reverse();
        texts
    }

    fn hottest(&self) -> FxHashMap<PathId, (u64, &str)> {
        let mut hottest = FxHashMap::default();
        for ((route, function), &time) in &self.running_in {
            let best = hottest.entry(*route).or_insert((time, function.as_str()));
            *best = (time, function.as_str()).max(*best);
        }
        hottest
    }

    /// The last step of a route.
    fn describe(&self, route: PathId, hottest: &FxHashMap<PathId, (u64, &str)>) -> Option<Step> {
        let mut step = self.steps[self.paths.split(route)?.1].clone();
        if let Some(tid) = self.tids[&route].filter(|&it| it > 0) {
            step.thread += &format!("-{tid}");
        }
        if let (Some(&(part, function)), Some(&time)) =
            (hottest.get(&route), self.times.get(&route))
        {
            step.function = match u128::from(part) * 100 / u128::from(time.max(1)) {
                90.. => function.into(),
                share => format!("{function} ({share}%) and elsewhere"),
            };
        }
        Some(step)
    }
}
