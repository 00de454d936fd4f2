//! What is kept of single waits, their wakers and each thread's time, until frames have names.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::{Index, IndexMut};

use prec_format::{AttrFlags, Event, EventRole, TaskName, WakerContext};
use rustc_hash::FxHashMap;

use super::sums::Sums;
use crate::collect::Key;
use crate::intern::Interner;
use crate::{Options, View};

/// The longest waits that are kept of one thread at one stack.
pub(crate) const MAX_STALLS: usize = 1000;
/// Segments and samples, of up to 72 bytes each, that are kept only for the opening of a text report.
const MAX_LOGGED_UNASKED: usize = 200_000;
/// The same for the wakers and the critical paths of a page.
pub(crate) const MAX_LOGGED_FOR_PAGE: usize = 5_000_000;

/// A thread at a stack: an index into [`History::spots`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Spot(pub u32);

/// An index into [`History::wakers`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct WakerId(pub u32);

impl WakerId {
    pub const UNKNOWN: Self = Self(0);
    pub const UNFINISHED: Self = Self(1);
}

/// A thread, from its start to its exit. Its id can be another's before and after.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct LifeId(u32);

/// What is on record of the end of a wait.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Sighting {
    Unknown,
    /// The recording ended first.
    Unfinished,
    Wakeup {
        spot: Spot,
        context: WakerContext,
        is_outsider: bool,
        /// The thread that was woken has exited without another wait.
        is_last: bool,
    },
}

/// A stretch of one thread's time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Segment {
    pub start: u64,
    pub end: u64,
    pub activity: Activity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Running {
        thread: u32,
    },
    /// After an interrupt a thread may go straight back to waiting. `last` is then the end of all
    /// that, and otherwise the same as `own`.
    Waiting {
        own: Ending,
        last: Ending,
    },
}

/// How the blocked part of a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ending {
    pub spot: Spot,
    /// From then on the thread was runnable. For a preempted one, that is the wait's start.
    pub time: u64,
    pub waker: WakerId,
    pub waker_life: Option<LifeId>,
}

/// A wait that is yet to be counted.
#[derive(Clone, Copy)]
pub(crate) struct Uncounted {
    pub start: u64,
    pub end: u64,
    pub own: Ending,
    /// By the filters.
    pub is_kept: bool,
    /// Its place among its thread's segments.
    pub logged_at: Option<usize>,
}

impl Uncounted {
    pub fn segment(self, last: Ending) -> Segment {
        Segment {
            start: self.start,
            end: self.end,
            activity: Activity::Waiting {
                own: self.own,
                last,
            },
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct LoggedSample {
    pub time: u64,
    pub period: u64,
    pub spot: Spot,
}

#[derive(Clone, Copy)]
pub(crate) struct Birth {
    pub time: u64,
    /// It is always an earlier life.
    pub parent: LifeId,
}

#[derive(Default)]
pub(crate) struct Life {
    /// Under its latest name, once it has run or waited.
    pub thread: Option<u32>,
    pub birth: Option<Birth>,
    pub has_exited: bool,
    /// In order, and none overlaps another.
    pub segments: Vec<Segment>,
    /// In order.
    pub samples: Vec<LoggedSample>,
    /// Where it ran last.
    pub cpu: u32,
    /// Its latest.
    pub wakeup: Option<(u64, WakerId, Option<LifeId>)>,
    /// Its latest wait, of which a better record may yet come.
    pub pending: Option<Uncounted>,
    /// Its latest blocked wait, after those that it may have gone on from.
    pub blocked: Vec<Uncounted>,
    /// How long it has run since.
    pub ran: u64,
}

/// By length, the shortest on top.
type Longest = BinaryHeap<Reverse<(u64, Segment)>>;

pub(crate) struct History {
    pub has_wakeups: bool,
    pub wait_event: usize,
    /// The target is a command, and not something that already ran.
    pub is_launched: bool,
    /// The threads that the recording began with, if it is not of the whole machine.
    pub targets: Vec<i32>,
    pub spots: Interner<Key>,
    pub wakers: Interner<Sighting>,
    /// The blocked time that the filters keep, by its own ending and by the last.
    pub woken: Sums<[(Spot, WakerId); 2]>,
    /// By waiting tid, and by the holder's name and pid: how long that kept the thread from a CPU.
    pub held: FxHashMap<(u32, TaskName, i32), u64>,
    pub stalls: Option<FxHashMap<Spot, Longest>>,
    lives: Vec<Life>,
    by_tid: FxHashMap<i32, LifeId>,
    /// How many more segments and samples may be logged. With `None` there is no log.
    room: Option<usize>,
}

impl History {
    /// `None` if neither the view nor the options need one.
    pub fn new(events: &[Event], view: View, options: &Options) -> Option<Self> {
        let has_wakeups = events.iter().any(|it| it.role() == EventRole::Wakeups);
        let room = match view {
            View::Cpu => return None,
            View::OffCpu | View::Wall if options.page => has_wakeups.then_some(MAX_LOGGED_FOR_PAGE),
            View::OffCpu | View::Wall if !options.explain_waits => return None,
            View::Wall if has_wakeups => Some(MAX_LOGGED_UNASKED),
            View::CriticalPath => Some(usize::MAX),
            _ => None,
        };
        let mut wakers = Interner::default();
        wakers.intern(Sighting::Unknown);
        wakers.intern(Sighting::Unfinished);
        Some(Self {
            has_wakeups,
            wait_event: events
                .iter()
                .position(|it| it.role().is_waits())
                .unwrap_or(0),
            is_launched: (events.iter())
                .any(|it| it.attr.flags.contains(AttrFlags::ENABLE_ON_EXEC)),
            targets: Vec::new(),
            spots: Interner::default(),
            wakers,
            woken: Sums::new(options.timeline && view == View::Wakers),
            held: FxHashMap::default(),
            stalls: (view == View::Stalls).then(FxHashMap::default),
            lives: Vec::new(),
            by_tid: FxHashMap::default(),
            room,
        })
    }

    pub fn life_of(&mut self, tid: i32) -> LifeId {
        match self.by_tid.get(&tid) {
            Some(&life) => life,
            None => self.begin_life(tid, Life::default()),
        }
    }

    pub fn begin_life(&mut self, tid: i32, life: Life) -> LifeId {
        let id = LifeId(self.lives.len() as u32);
        self.lives.push(life);
        self.by_tid.insert(tid, id);
        id
    }

    pub fn life_ids(&self) -> impl Iterator<Item = LifeId> + use<> {
        (0..self.lives.len() as u32).map(LifeId)
    }

    /// Whether every segment and sample so far is in the log.
    pub fn has_room(&self) -> bool {
        self.room.is_some()
    }

    /// Returns its place.
    pub fn log(&mut self, life: LifeId, mut segment: Segment) -> Option<usize> {
        let last_end = self[life].segments.last().map_or(0, |it| it.end);
        segment.start = segment.start.max(last_end);
        (segment.start < segment.end && self.take_room()).then(|| {
            self[life].segments.push(segment);
            self[life].segments.len() - 1
        })
    }

    pub fn log_sample(&mut self, life: LifeId, sample: LoggedSample) {
        let is_in_order = self[life]
            .samples
            .last()
            .is_none_or(|it| it.time <= sample.time);
        if is_in_order && self.take_room() {
            self[life].samples.push(sample);
        }
    }

    fn take_room(&mut self) -> bool {
        if self.room == Some(0) {
            for life in &mut self.lives {
                (life.segments, life.samples) = Default::default();
            }
        }
        self.room = self.room.and_then(|it| it.checked_sub(1));
        self.has_room()
    }
}

impl Index<LifeId> for History {
    type Output = Life;

    fn index(&self, life: LifeId) -> &Life {
        &self.lives[life.0 as usize]
    }
}

impl IndexMut<LifeId> for History {
    fn index_mut(&mut self, life: LifeId) -> &mut Life {
        &mut self.lives[life.0 as usize]
    }
}
