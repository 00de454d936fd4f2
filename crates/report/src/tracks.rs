//! When each thread did what: all that the page needs to weigh any range of time by itself.
//!
//! The page's `weigh.js` follows the rules of `collect/weigh.rs` and `collect/collector/waits.rs`.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::cause::history::WakerId;
use crate::collect::RunningTime;
use crate::intern::PathId;
use crate::profile::{Entry, State, Totals, Unit};

/// Of one recording.
#[derive(Debug)]
pub(crate) struct Tracks {
    pub rows: Vec<Row>,
    pub events: Vec<Event>,
    pub running: RunningTime,
    /// What samples weigh in the view of the CPU.
    pub cpu_unit: Unit,
    /// What relative ranges count from.
    pub zero: u64,
    pub pauses: Vec<Range<u64>>,
    /// Otherwise the switches also have waits that the filter has dropped.
    pub has_all_cpus: bool,
    /// By tid and by the end of a wait's blocked part: what it waited for, and when that came.
    pub endings: FxHashMap<(u32, u64), (WakerId, u64)>,
    /// The tids whose critical paths are among the rows.
    pub paths: FxHashSet<u32>,
    /// Of those paths. Each step is a thread, its state and its function.
    pub routes: Vec<Vec<[String; 3]>>,
}

/// What events are summed by.
#[derive(Debug)]
pub(crate) struct Row {
    pub entry: Entry,
    pub role: Role,
    /// A sample's [`Role::Ran`], or a wait's [`Role::Switched`]. That in turn has the row for what
    /// was runnable among its waits without a stack.
    pub group: Option<u32>,
    /// It is part of the critical path of its entry's thread.
    pub is_path: bool,
    /// On a path, an index into [`Tracks::routes`].
    pub route: Option<u32>,
    /// If some waits at its addresses are merged, a number that all those at them share.
    pub sight: Option<u32>,
    /// By the filters on frames. The others still count towards their group.
    pub is_kept: bool,
}

impl Row {
    pub fn new(entry: Entry, role: Role, group: Option<u32>) -> Self {
        Self {
            entry,
            role,
            group,
            is_path: false,
            route: None,
            sight: None,
            is_kept: true,
        }
    }

    /// The time that a thread ran at the end of `stack`. It shows as what no sample covers.
    pub fn ran(thread: u32, stack: PathId) -> Self {
        let entry = Entry {
            thread,
            stack,
            state: State::NotSampled,
            note: None,
            totals: Totals::default(),
            weight: 0,
        };
        Self::new(entry, Role::Ran, None)
    }
}

/// `data.js` has the same numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Sample = 0,
    /// Time on a CPU, by the switch records.
    Ran = 1,
    Wait = 2,
    /// Time off the CPU, by the switch records, that only merged samples account for.
    Switched = 3,
    /// The same, where no waits were recorded. It has no weight.
    Unsampled = 4,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    pub start: u64,
    /// Zero for a sample.
    pub length: u64,
    /// A sample's period, or how much of the length was spent so.
    pub amount: u64,
    pub count: u32,
    pub row: u32,
    pub flags: u8,
}

/// `data.js` has the same flags.
impl Event {
    /// Short waits somewhere within the length.
    pub const MERGED: u8 = 1;
    /// Their stack was taken at another time.
    pub const BORROWED: u8 = 2;
    pub const ESTIMATED: u8 = 4;
    /// It is in no range, only in the whole.
    pub const TIMELESS: u8 = 8;
    /// Several of a row's events in one step of a coarse timeline.
    pub const COARSE: u8 = 16;

    pub fn during(row: u32, time: &Range<u64>) -> Self {
        let length = time.end.saturating_sub(time.start);
        Self {
            start: time.start,
            length,
            amount: length,
            count: 1,
            row,
            flags: 0,
        }
    }

    pub fn sample(row: u32, time: u64, period: u64) -> Self {
        Self {
            amount: period,
            ..Self::during(row, &(time..time))
        }
    }

    /// Waits that have these `totals`, and lie within `time`.
    pub fn waits(row: u32, time: &Range<u64>, totals: Totals, flags: u8) -> Self {
        Self {
            amount: totals.period,
            count: totals.count.try_into().unwrap_or(u32::MAX),
            flags: flags
                | if totals.estimated > 0 {
                    Self::ESTIMATED
                } else {
                    0
                },
            ..Self::during(row, time)
        }
    }
}
