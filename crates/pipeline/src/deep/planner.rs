//! Telling the BPF program what to copy for each thread.
//!
//! With no plan, it copies from the end of the dump to the stack's top, or until memory cannot be read.
//! That is right for most stacks, from their first deep sample. It wastes time where other memory
//! follows a stack, and it cannot afford to cross very large frames for long. Walks show both, and the plan corrects them.

use std::ops::Range;
use std::time::Duration;

use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::watcher::page_of_frame;
use crate::Live;
use crate::walk::Extent;

/// The ends of ranges are rounded to this, so that they seldom change. It is a whole number of pages.
const BLOCK: u64 = 16 << 10;
const PAGE: u64 = 4096;
/// Up to this much beyond the dump is copied whole, which suits callers that were never seen.
const MAX_CONTIGUOUS: u64 = 256 << 10;
/// How far below its top a stack is taken to reach, unless it was seen to go further.
const STACK_SIZE: u64 = 8 << 20;
/// The first frames of one thread differ a little between walks, as after a `longjmp`.
const TOP_TOLERANCE: u64 = 4 * BLOCK;
/// The plan stays with one stack for at least this long.
const MIN_PLAN_AGE: Duration = Duration::from_millis(100);
/// A thread with many stacks gets a guess for this long after one of them last needed it.
const KEEP_GUESS: Duration = Duration::from_secs(10);
const MAX_THREADS: usize = 4096;

#[derive(Default, PartialEq)]
struct Plan {
    ranges: Vec<Range<u64>>,
    /// The most to copy on any other stack.
    max_guess: Option<u64>,
}

#[derive(Default)]
struct Thread {
    kernel_tid: u32,
    /// The end of the stack that the plan is for, and since when.
    top: Option<u64>,
    moved_at: u64,
    /// What walks on that stack have needed: ascending, and apart from each other.
    needed: Vec<Range<u64>>,
    skips_gaps: bool,
    /// As with coroutines, or its walks end early. Other stacks may then lie just below the planned one.
    has_many_stacks: bool,
    /// How far beyond the dump its stacks have lately gone, and when one last went beyond it.
    depth: u64,
    deep_at: u64,
    plan: Plan,
}

impl Thread {
    fn is_top(&self, address: u64) -> bool {
        self.top
            .is_some_and(|top| top.abs_diff(address) <= TOP_TOLERANCE)
    }

    fn move_to(&mut self, top: Option<u64>, time: u64) {
        (self.top, self.moved_at, self.skips_gaps) = (top, time, false);
        self.needed.clear();
    }

    fn need(&mut self, range: Range<u64>) {
        let (mut start, mut end) = (page_of_frame(range.start), round_up(range.end, BLOCK));
        self.needed.retain(|it| {
            let is_apart = it.end < start || end < it.start;
            if !is_apart {
                (start, end) = (start.min(it.start), end.max(it.end));
            }
            is_apart
        });
        let at = self.needed.partition_point(|it| it.start < start);
        self.needed.insert(at, start..end);
    }

    fn went_deep(&mut self, depth: u64, time: u64) {
        // Leave room for a deeper stack, and round up so that the size seldom changes.
        let rounded = (depth.min(MAX_CONTIGUOUS) * 5 / 4).next_multiple_of(2 * BLOCK);
        (self.depth, self.deep_at) = (self.depth.max(rounded), time);
    }

    fn replan(&mut self, live: &dyn Live) {
        let mut ranges = match self.top {
            Some(_) if self.skips_gaps => self.needed.clone(),
            top => top
                .map(|top| top..round_up(top, BLOCK))
                .into_iter()
                .collect(),
        };
        if let (Some(first), Some(top)) = (ranges.first_mut(), self.top) {
            let deepest = self.needed.first().map_or(top, |it| it.start).min(top);
            let room = if self.has_many_stacks {
                MAX_CONTIGUOUS / 4
            } else {
                STACK_SIZE
            };
            first.start = (deepest / room * room).saturating_sub(room);
        }
        // Each page beyond the top could be taken for a hole, and be probed at every sample.
        if let (Some(last), Some(top)) = (ranges.last_mut(), self.top) {
            last.end = (round_up(top, PAGE)).clamp(last.start, last.end);
        }
        let max_guess = self.has_many_stacks.then_some(self.depth);
        let plan = Plan { ranges, max_guess };
        if plan != self.plan {
            live.plan_extensions(self.kernel_tid, &plan.ranges, max_guess);
            self.plan = plan;
        }
    }
}

/// The next multiple of `unit`, with room for what a first frame reads above its stack pointer.
fn round_up(address: u64, unit: u64) -> u64 {
    address.saturating_add(unit + 64) / unit * unit
}

#[derive(Default)]
pub(super) struct Planner(FxHashMap<i32, Thread>);

impl Planner {
    /// Extensions tell the id that the program knows a thread by. Until one has come,
    /// that is taken to be `tid`, as it is outside pid namespaces.
    pub fn add_thread(&mut self, tid: i32, kernel_tid: Option<u32>) {
        if self.0.len() < MAX_THREADS {
            self.0.entry(tid).or_insert_with(|| Thread {
                kernel_tid: tid as u32,
                ..Thread::default()
            });
        }
        if let (Some(thread), Some(id)) = (self.0.get_mut(&tid), kernel_tid)
            && std::mem::replace(&mut thread.kernel_tid, id) != id
        {
            thread.plan = Plan::default();
        }
    }

    /// The walk of a sample with extensions ended within the dump, at the root if `top` is given.
    pub fn wasted(&mut self, tid: i32, time: u64, top: Option<u64>, live: &dyn Live) {
        let Some(thread) = self.0.get_mut(&tid) else {
            return;
        };
        match (top, thread.top) {
            (Some(top), _) if thread.is_top(top) => {}
            (Some(_), None) if !thread.has_many_stacks => thread.move_to(top, time),
            _ => {
                thread.has_many_stacks = true;
                if thread.needed.is_empty() {
                    thread.top = None;
                }
                if time > thread.deep_at.plus(KEEP_GUESS) {
                    thread.depth = 0;
                }
            }
        }
        thread.replan(live);
    }

    /// A walk went beyond `dump_end` and reached the root.
    pub fn needed(&mut self, tid: i32, time: u64, dump_end: u64, extent: &Extent, live: &dyn Live) {
        let Some(thread) = self.0.get_mut(&tid) else {
            return;
        };
        let Range { mut start, end } = extent.stack;
        // Nothing can be planned for a walk that leads down to another stack.
        if start >= end {
            return;
        }
        thread.went_deep(end.saturating_sub(dump_end), time);
        if !thread.is_top(end) {
            thread.has_many_stacks |= !thread.needed.is_empty();
            if !thread.needed.is_empty() && time < thread.moved_at.plus(MIN_PLAN_AGE) {
                return thread.replan(live);
            }
            thread.move_to(Some(end), time);
        }
        thread.top = thread.top.max(Some(end));
        for frame in &extent.large_frames {
            thread.need(start..frame.start.max(start));
            // The return address and the saved registers are at the end of a frame, or its start.
            start = frame.end.clamp(start, end);
        }
        thread.need(start..end);
        thread.skips_gaps |= end.saturating_sub(dump_end) > MAX_CONTIGUOUS;
        thread.replan(live);
    }

    /// A walk needed memory at `wanted`, and neither the dump nor its extensions had it.
    pub fn missed(&mut self, tid: i32, time: u64, dump_end: u64, wanted: u64, live: &dyn Live) {
        let Some(thread) = self.0.get_mut(&tid) else {
            return;
        };
        if let depth @ ..MAX_CONTIGUOUS = wanted.wrapping_sub(dump_end) {
            thread.went_deep((2 * depth).max(BLOCK * 3), time);
        }
        match (thread.needed.first(), thread.top) {
            (Some(first), Some(top)) if (first.start..top).contains(&wanted) => {
                thread.need(wanted..wanted.saturating_add(BLOCK).min(top));
            }
            // What was taken for the top was that of a coroutine below it.
            (None, Some(top)) if wanted.wrapping_sub(top) < STACK_SIZE => thread.top = None,
            _ => {}
        }
        thread.replan(live);
    }

    /// The thread has exited or become another program, and its id may be used again.
    pub fn forget(&mut self, tid: i32, live: &dyn Live) {
        if let Some(thread) = self.0.remove(&tid).filter(|it| it.plan != Plan::default()) {
            live.plan_extensions(thread.kernel_tid, &[], None);
        }
    }
}
