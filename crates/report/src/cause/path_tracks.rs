//! The critical paths of many threads, with their times, for the page.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::compose::{Composed, Composer};
use super::history::{Activity, LifeId};
use super::path::{self, Inputs, Leaf};
use crate::intern::{Interner, PathId};
use crate::profile::{Entry, State, Totals};
use crate::tracks::{Event, Role, Row, Tracks};

/// What the paths of the threads other than the main one may add to a page. Threads that wait for
/// the same work each repeat all of it.
const MAX_EVENTS: usize = 400_000;
const MAX_STACKS: usize = 100_000;

/// One thread's path. Its rows are numbered from zero.
#[derive(Default)]
pub(super) struct PathLog {
    rows: Vec<Row>,
    events: Vec<Event>,
    numbers: FxHashMap<(Leaf, PathId, Option<usize>), u32>,
    routes: Interner<PathId>,
}

impl PathLog {
    /// `run` numbers a chain of waiters with the thread that runs at its end.
    pub fn row(&mut self, leaf: Leaf, route: PathId, run: Option<(usize, Composed)>) -> u32 {
        let (thread, composed, state) = leaf;
        let group = run.filter(|_| state == State::Running);
        let group = group.map(|it| self.row((thread, it.1, State::NotSampled), route, run));
        let key = (leaf, route, run.map(|it| it.0));
        *self.numbers.entry(key).or_insert_with(|| {
            let entry = Entry {
                thread,
                stack: composed.stack,
                state,
                note: Some(composed.note),
                totals: Totals::default(),
                weight: 0,
            };
            let role = match state {
                State::Running => Role::Sample,
                State::NotSampled => Role::Ran,
                State::Waiting(_) => Role::Wait,
            };
            let route = Some(self.routes.intern(route));
            self.rows.push(Row {
                route,
                ..Row::new(entry, role, group)
            });
            self.rows.len() as u32 - 1
        })
    }

    pub fn push(&mut self, event: Event) {
        self.events.push(event);
    }
}

/// Notes what ended each blocked wait of `lives`, which come with their tids. The range stops at `end`.
pub(super) fn add_endings(
    tracks: &mut Tracks,
    inputs: &Inputs<'_>,
    lives: &[(LifeId, u32)],
    end: u64,
) {
    for &(life, tid) in lives {
        for segment in &inputs.history[life].segments {
            if let Activity::Waiting { own, last } = segment.activity
                && segment.start < own.time
            {
                let ending = inputs.retries.decisive(own, last);
                (tracks.endings).insert((tid, own.time.min(end)), (ending.waker, ending.time));
            }
        }
    }
}

/// Adds the paths of `lives`: that of `main_tid`, and then as many as fit, those that ran the
/// longest first.
pub(super) fn add(
    tracks: &mut Tracks,
    inputs: &Inputs<'_>,
    composer: &mut Composer<'_>,
    (lives, main_tid): (Vec<(LifeId, u32)>, Option<u32>),
    during: Range<u64>,
) {
    let mut threads = BTreeMap::<u32, (u64, Vec<LifeId>)>::new();
    for (life, tid) in lives.into_iter().filter(|it| it.1 != 0) {
        let (ran, lives) = threads.entry(tid).or_default();
        lives.push(life);
        let segments = inputs.history[life].segments.iter();
        let running = segments.filter(|it| matches!(it.activity, Activity::Running { .. }));
        *ran = running.fold(*ran, |sum, it| sum.saturating_add(it.end - it.start));
    }
    let mut threads: Vec<_> = threads.into_iter().collect();
    threads.sort_by_key(|(tid, (ran, _))| (Some(*tid) != main_tid, Reverse(*ran)));
    let mut limits = None;
    for (tid, (_, lives)) in threads {
        let path = path::follow(inputs, composer, None, &lives, during.clone());
        let log = path.log.unwrap_or_default();
        let sizes = (
            tracks.events.len() + log.events.len(),
            composer.profile.stacks.all().len(),
        );
        let limits = *limits.get_or_insert((sizes.0 + MAX_EVENTS, sizes.1 + MAX_STACKS));
        if sizes.0 > limits.0 || sizes.1 > limits.1 {
            return;
        }
        let (first, first_route) = (tracks.rows.len() as u32, tracks.routes.len() as u32);
        (tracks.routes).extend(log.routes.values().iter().map(|&it| path.routes.texts(it)));
        tracks.rows.extend(log.rows.into_iter().map(|row| Row {
            group: row.group.map(|it| first + it),
            is_path: true,
            route: row.route.map(|it| first_route + it),
            ..row
        }));
        (tracks.events).extend(log.events.into_iter().map(|it| Event {
            row: first + it.row,
            ..it
        }));
        tracks.paths.insert(tid);
    }
}
