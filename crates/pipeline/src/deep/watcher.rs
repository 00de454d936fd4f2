//! The thread that keeps reading the outer parts of deep stacks.

use std::collections::{BTreeSet, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use prec_util::time::{Timestamp, nanos};
use rustc_hash::{FxHashMap, FxHashSet};

use super::coverage::Coverage;
use super::reading::Reading;
use crate::Live;

/// The mean time between readings at first. It grows with the thread's running time, and stays at
/// half of what [`Coverage::max_spacing`] allows.
const MIN_INTERVAL: Duration = Duration::from_micros(250);
/// It stops growing here, unless readings are so costly that `SLEEP_RATIO` asks for more.
const MAX_INTERVAL: Duration = Duration::from_millis(2);
/// In the long run the thread sleeps this many times as long as it takes to read a stack, which
/// bounds its CPU time to a small share of that of the threads it watches.
const SLEEP_RATIO: u32 = 25;
/// A thread that hardly runs is taken to run for this part of the time, so that its pace slows too.
const MIN_DUTY: u32 = 10;
/// With the usual delay of samples, this leaves time for many readings after each.
const EXTRA_DELAY: Duration = Duration::from_millis(25);
/// A watch ends this long after the last sample that needed it.
const WATCH_TIMEOUT: Duration = Duration::from_millis(300);
/// A watch needs this many deep samples within that time. Briefly deep stacks, as in a compiler,
/// could never be joined anyway.
const MIN_DEEP_SAMPLES: usize = 3;
/// Readings are kept until the pipeline, which runs behind, has seen their samples.
const KEEP_READINGS: Duration = Duration::from_secs(1);
const MAX_HISTORY_BYTES: usize = 16 << 20;
const MAX_WATCHES: usize = 64;
/// Reading stops by itself at the end of most stacks, so a first guess can be generous. rustc
/// has a frame of half a megabyte.
const FIRST_RANGE_SIZE: u64 = 1 << 20;
/// Of a guess that turns out wider than twice this, only this much at each end is read again. A
/// range grows down by no more at a time, since what lies further may be one huge frame.
const RANGE_STEP: u64 = 96 << 10;
/// How often the joiner may look for the parts of one stack that its walk needs.
const SURVEY_INTERVAL: Duration = Duration::from_millis(30);

/// Where to start reading for a frame that ends near `address`.
pub(super) fn page_of_frame(address: u64) -> u64 {
    address.saturating_sub(256) & !4095
}

#[derive(Default)]
struct Watch {
    ranges: Vec<Range<u64>>,
    /// The ranges are what a walk needed, and no longer a guess.
    is_focused: bool,
    until: u64,
    next_survey: u64,
    created_at: u64,
    running_time: Duration,
    /// The times of the thread's deep samples.
    samples: BTreeSet<u64>,
    readings: VecDeque<Reading>,
    /// The bytes of the readings, of which neighbours share the equal ones.
    held: usize,
}

impl Watch {
    /// A guess that is used until the joiner has found out what the walk needs.
    fn cover(&mut self, address: u64) {
        let start = page_of_frame(address);
        if self.ranges.is_empty() {
            self.ranges
                .push(start..start.saturating_add(FIRST_RANGE_SIZE));
        } else if !self.ranges.iter().any(|range| range.contains(&address))
            && let Some(above) = self
                .ranges
                .iter_mut()
                .find(|it| it.start.wrapping_sub(start) < RANGE_STEP)
        {
            above.start = start;
        }
    }

    fn push(&mut self, reading: Reading) {
        if let Some(end) = reading.end().filter(|_| !self.is_focused) {
            self.narrow_guess(end);
        }
        self.held += reading.size_beside(self.readings.back());
        self.readings.push_back(reading);
    }

    /// A first reading has shown that the stack goes on until `end`.
    fn narrow_guess(&mut self, end: u64) {
        if let [guess] = &self.ranges[..]
            && guess.end - guess.start >= FIRST_RANGE_SIZE
            && end.saturating_sub(guess.start) > 2 * RANGE_STEP
        {
            self.ranges = vec![guess.start..guess.start + RANGE_STEP, end - RANGE_STEP..end];
        }
    }

    fn interval(&self, now: u64) -> Duration {
        let age = now.since(self.created_at);
        (self.running_time.max(age / MIN_DUTY) / 2000).max(MIN_INTERVAL)
    }

    fn forget(&mut self, before: u64, max_bytes: usize) {
        while self.samples.first().is_some_and(|&it| it < before) {
            self.samples.pop_first();
        }
        while let Some(oldest) = self.readings.front()
            && (oldest.ended < before || self.held > max_bytes)
        {
            self.held -= oldest.size_beside(self.readings.get(1));
            self.readings.pop_front();
        }
    }
}

#[derive(Default)]
struct State {
    watches: FxHashMap<i32, Watch>,
    /// Threads whose dumps are full only because readable memory follows their stack.
    shallow: FxHashSet<i32>,
}

struct Shared {
    live: Arc<dyn Live>,
    state: Mutex<State>,
    wake: Sender<()>,
}

/// Reads the stacks of threads that are deeper than a dump. Its thread ends with the last clone.
#[derive(Clone)]
pub struct StackWatcher(Arc<Shared>);

impl StackWatcher {
    /// Starts the thread, which sleeps until a stack needs it.
    pub fn start(live: Arc<dyn Live>) -> std::io::Result<Self> {
        let (watcher, woken) = Self::idle(live);
        let shared = Arc::downgrade(&watcher.0);
        std::thread::Builder::new()
            .name("prec-watch".into())
            .spawn(move || run(&shared, &woken))?;
        Ok(watcher)
    }

    pub(super) fn idle(live: Arc<dyn Live>) -> (Self, Receiver<()>) {
        let (wake, woken) = crossbeam_channel::bounded(1);
        (
            Self(Arc::new(Shared {
                live,
                state: Mutex::default(),
                wake,
            })),
            woken,
        )
    }

    /// Says that a dump of thread `tid` at `time` was full and ended at `address`. It never blocks.
    ///
    /// A sample needs a reading from before it, so calling this as soon as samples leave the ring
    /// saves the stacks of those that are still on their way to the unwinder.
    pub fn hint(&self, tid: i32, time: u64, address: u64) {
        if let Ok(mut state) = self.0.state.try_lock()
            && !state.shallow.contains(&tid)
        {
            self.watch(&mut state, tid, time, address);
        }
    }

    /// How many nanoseconds longer than usual samples should now be held back.
    pub fn lag(&self) -> u64 {
        if self.active().is_some() {
            nanos(EXTRA_DELAY)
        } else {
            0
        }
    }

    pub(super) fn live(&self) -> &dyn Live {
        &*self.0.live
    }

    pub(super) fn want(&self, tid: i32, time: u64, address: u64) {
        let mut state = self.state();
        state.shallow.remove(&tid);
        self.watch(&mut state, tid, time, address);
    }

    /// Whether it is time to look again for the parts of this stack that the walk needs.
    pub(super) fn claim_survey(&self, tid: i32) -> bool {
        let now = self.0.live.now();
        let mut state = self.state();
        let watch = state
            .watches
            .get_mut(&tid)
            .filter(|it| now >= it.next_survey);
        watch
            .map(|it| it.next_survey = now.plus(SURVEY_INTERVAL))
            .is_some()
    }

    /// From now on, only these ranges are read.
    pub(super) fn focus(&self, tid: i32, ranges: Vec<Range<u64>>) {
        if let Some(watch) = self.state().watches.get_mut(&tid) {
            (watch.ranges, watch.is_focused) = (ranges, true);
        }
    }

    /// A full dump of this thread held its whole stack.
    pub(super) fn mark_shallow(&self, tid: i32) {
        self.state().shallow.insert(tid);
    }

    pub(super) fn exited(&self, tid: i32) {
        self.state().watches.remove(&tid);
    }

    /// The thread has exited or become another program.
    pub(super) fn forget(&self, tid: i32) {
        self.state().shallow.remove(&tid);
    }

    fn watch(&self, state: &mut State, tid: i32, time: u64, address: u64) {
        if state.watches.len() < MAX_WATCHES || state.watches.contains_key(&tid) {
            let is_new = !state.watches.contains_key(&tid);
            let (watch, now) = (state.watches.entry(tid).or_default(), self.0.live.now());
            watch.samples.insert(time);
            let mut recent = watch.samples.range(time.minus(WATCH_TIMEOUT)..);
            let stays_deep = recent.nth(MIN_DEEP_SAMPLES - 1).is_some();
            if is_new {
                watch.created_at = now;
            }
            let was_idle = watch.until <= now;
            if was_idle {
                (watch.ranges, watch.is_focused) = (Vec::new(), false);
            }
            if stays_deep {
                watch.until = now.plus(WATCH_TIMEOUT);
            }
            if is_new || was_idle && stays_deep {
                let _ = self.0.wake.try_send(());
            }
            watch.cover(address);
        }
    }

    /// Brings `coverage` up to `time`, and paces further readings by it.
    pub(super) fn advance(&self, tid: i32, coverage: &mut Coverage, time: u64) {
        let mut state = self.state();
        let Some(watch) = state.watches.get_mut(&tid) else {
            return coverage.advance(time, []);
        };
        let first = watch
            .readings
            .partition_point(|it| it.begun <= coverage.until());
        let times = watch.readings.range(first..).map(|it| it.begun);
        coverage.advance(time, times.take_while(|&it| it <= time));
        watch.running_time = coverage.running_time();
    }

    /// The `neighbours` readings before `time`, all that follow, and all that began after `since`.
    pub(super) fn readings(
        &self,
        tid: i32,
        time: u64,
        neighbours: usize,
        since: u64,
    ) -> Vec<Reading> {
        let state = self.state();
        let Some(Watch { readings, .. }) = state.watches.get(&tid) else {
            return Vec::new();
        };
        let near = readings
            .partition_point(|it| it.ended <= time)
            .saturating_sub(neighbours);
        let new = readings.partition_point(|it| it.begun <= since);
        readings.range(near.min(new)..).cloned().collect()
    }

    /// The first reading that began after `time`.
    pub(super) fn reading_after(&self, tid: i32, time: u64) -> Option<Reading> {
        let state = self.state();
        let readings = &state.watches.get(&tid)?.readings;
        readings
            .get(readings.partition_point(|it| it.begun <= time))
            .cloned()
    }

    /// Reads every watched stack once.
    fn read_all(&self, buffer: &mut Vec<u8>) {
        let live = &*self.0.live;
        let now = live.now();
        let active: Vec<_> = {
            let mut state = self.state();
            let share = MAX_HISTORY_BYTES / state.watches.len().max(1);
            state.watches.retain(|_, watch| {
                watch.forget(now.minus(KEEP_READINGS), share);
                now < watch.until || !watch.readings.is_empty() || !watch.samples.is_empty()
            });
            let active = state.watches.iter().filter(|(_, watch)| now < watch.until);
            active
                .map(|(&tid, watch)| (tid, watch.ranges.clone(), watch.readings.back().cloned()))
                .collect()
        };
        for (tid, ranges, last) in active {
            let reading = Reading::take(live, tid, &ranges, &last.unwrap_or_default(), buffer);
            if let Some(watch) = self.state().watches.get_mut(&tid) {
                watch.push(reading);
            }
        }
    }

    /// How many stacks are being read, and the shortest interval that one of them asks for.
    fn active(&self) -> Option<(u32, Duration)> {
        let (now, state) = (self.0.live.now(), self.state());
        let active = state.watches.values().filter(|watch| now < watch.until);
        let interval = active.clone().map(|it| it.interval(now)).min()?;
        Some((active.count() as u32, interval))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the reading thread keeps between its rounds.
#[derive(Default)]
pub(super) struct Rounds {
    buffer: Vec<u8>,
    /// The latest durations of a round.
    costs: [Duration; 3],
}

impl Rounds {
    /// Reads every watched stack. Returns how long to sleep, unless no stack needs reading.
    pub fn read(&mut self, watcher: &StackWatcher) -> Option<Duration> {
        let begun = watcher.live().now();
        watcher.read_all(&mut self.buffer);
        let ended = watcher.live().now();
        let (stacks, interval) = watcher.active()?;
        // Use the shortest recent round, since one that was preempted says nothing about the cost.
        self.costs = [self.costs[1], self.costs[2], ended.since(begun)];
        let cost = self.costs.into_iter().min().unwrap_or_default();
        let pause = interval
            .min(MAX_INTERVAL.max(SLEEP_RATIO * cost / stacks))
            .max(cost);
        // Random intervals keep the readings from synchronising with a cycle in the program.
        let jitter = BuildHasherDefault::<DefaultHasher>::new().hash_one(ended);
        Some(pause / 2 + Duration::from_nanos(jitter % nanos(pause)))
    }
}

fn run(shared: &Weak<Shared>, woken: &Receiver<()>) {
    let mut rounds = Rounds::default();
    if let Some(shared) = shared.upgrade() {
        shared.live.prioritise_this_thread();
    }
    while let Some(watcher) = shared.upgrade().map(StackWatcher) {
        let pause = rounds.read(&watcher);
        let has_history = !watcher.state().watches.is_empty();
        drop(watcher);
        if let Some(pause) = pause {
            std::thread::sleep(pause);
        } else if has_history {
            let _ = woken.recv_timeout(KEEP_READINGS);
        } else {
            rounds = Rounds::default();
            let _ = woken.recv();
        }
    }
}
