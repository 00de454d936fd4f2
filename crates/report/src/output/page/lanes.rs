//! The timeline's lanes: one for each thread, whatever names it has had.

use std::cmp::Reverse;

use indexmap::IndexMap;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde_json::{Value, json};

use crate::Comparison;
use crate::profile::{Profile, Thread};
use crate::tracks::{Role, Row};

/// A side of a comparison, a pid and a tid.
pub(super) type LaneId = (usize, u32, u32);

pub(super) struct Lanes<'a> {
    profile: &'a Profile,
    comparison: Option<&'a Comparison>,
    /// With the profile's threads, of which there is one for each name. The longest held comes first.
    lanes: IndexMap<LaneId, Vec<u32>, FxBuildHasher>,
}

impl<'a> Lanes<'a> {
    /// Each of `rows` comes with its side and the sum of its events.
    ///
    /// The processes that ran the longest come first, and in each its main thread and then likewise.
    /// Threads that only wait for work come last. The sides of a comparison take turns.
    pub fn new(
        profile: &'a Profile,
        comparison: Option<&'a Comparison>,
        rows: impl Iterator<Item = (&'a Row, usize, u128)>,
    ) -> Self {
        let (mut ran, mut held) = (
            FxHashMap::<_, u128>::default(),
            FxHashMap::<_, u128>::default(),
        );
        for (row, side, amount) in rows {
            let (thread, amount) = (
                &profile.threads[row.entry.thread as usize],
                if row.is_path { 0 } else { amount },
            );
            *held.entry((side, row.entry.thread)).or_default() += amount;
            if matches!(row.role, Role::Sample | Role::Ran) && thread.tid != 0 {
                for tid in [None, Some(thread.tid)] {
                    *ran.entry((side, thread.pid, tid)).or_default() += amount;
                }
            }
        }
        let mut held: Vec<_> = held.into_iter().collect();
        held.sort_by_key(|&(key, amount)| (Reverse(amount), key));
        let mut all = IndexMap::<_, Vec<_>, FxBuildHasher>::default();
        for ((side, number), _) in held {
            let thread = &profile.threads[number as usize];
            all.entry((side, thread.pid, thread.tid))
                .or_default()
                .push(number);
        }
        let mut lanes = Self {
            profile,
            comparison,
            lanes: IndexMap::default(),
        };
        all.sort_by_cached_key(|&(side, pid, tid), threads| {
            let [process, own] =
                [None, Some(tid)].map(|it| Reverse(ran.get(&(side, pid, it)).copied()));
            let is_main = profile.causes.main_tid == Some(tid);
            (
                side,
                lanes.is_idle(threads[0]),
                !is_main,
                process,
                pid,
                pid != tid,
                own,
                tid,
            )
        });
        let first_after = all.keys().take_while(|it| it.0 == 0).count();
        let mut ranked: Vec<_> = all.into_iter().enumerate().collect();
        ranked.sort_by_key(|(at, (id, threads))| {
            (lanes.is_idle(threads[0]), at - id.0 * first_after, id.0)
        });
        lanes.lanes = ranked.into_iter().map(|it| it.1).collect();
        lanes
    }

    pub fn count(&self) -> usize {
        self.lanes.len()
    }

    pub fn find(&self, id: LaneId) -> Option<usize> {
        self.lanes.get_index_of(&id)
    }

    /// Each under the name that it held the longest.
    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.lanes
            .values()
            .map(|it| &self.profile.threads[it[0] as usize])
    }

    fn is_idle(&self, thread: u32) -> bool {
        match self.comparison {
            Some(comparison) => comparison.is_idle[thread as usize],
            None => (self.profile.causes.idle).contains(&self.profile.threads[thread as usize].tid),
        }
    }

    pub fn describe(&self) -> Value {
        let lane = |(&(side, pid, tid), threads): (&LaneId, &Vec<u32>)| {
            let thread = |&it: &u32| &self.profile.threads[it as usize];
            json!({
                "side": side,
                "pid": pid as i32,
                "tid": tid as i32,
                "name": thread(&threads[0]).name,
                "otherNames": Vec::from_iter(threads[1..].iter().map(|it| &thread(it).name)),
                "process": thread(&threads[0]).process,
                "isIdle": self.is_idle(threads[0]),
                "isMain": self.profile.causes.main_tid == Some(tid),
                "hasPath": self.profile.tracks[side].paths.contains(&tid),
            })
        };
        self.lanes.iter().map(lane).collect()
    }
}
