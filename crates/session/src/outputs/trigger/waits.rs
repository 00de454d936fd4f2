//! Watching for long waits. One that never ends counts too.

use std::io;
use std::time::Duration;

use prec_format::{Malformed, RecordKind};
use prec_pipeline::part::{Checkpoint, OpenWait};
use prec_pipeline::{Item, Sink, Wait};
use prec_symbols::names::escape_control_chars;
use prec_util::human::duration;
use prec_util::pattern::comm_matches;
use prec_util::time::{Timestamp, nanos};
use rustc_hash::FxHashMap;

use super::Firing;
use super::functions::{Candidate, FunctionMatcher};
use crate::outputs::part_file::Parts;

const SCAN_INTERVAL: Duration = Duration::from_millis(100);

/// A thread is off the CPU for `limit` or longer at a time. Names are patterns with `*` and `?`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct WaitCondition {
    /// At least [`MIN_LIMIT`](Self::MIN_LIMIT).
    pub limit: Duration,
    /// The thread's name.
    pub thread: Option<String>,
    /// Its id.
    pub tid: Option<u32>,
    /// The name of its process.
    pub process: Option<String>,
    /// A function anywhere on its stack.
    pub function: Option<String>,
}

impl WaitCondition {
    /// Shorter waits may be merged.
    pub const MIN_LIMIT: Duration = Duration::from_millis(10);

    fn chooses(&self, wait: &Wait<'_>) -> bool {
        let task = wait.resolved.task;
        let is_named = |pattern: &Option<String>, name: Option<&[u8]>| {
            let name = name.unwrap_or_default();
            pattern.as_ref().is_none_or(|it| comm_matches(it, name))
        };
        self.tid.is_none_or(|it| it == task.tid as u32)
            && is_named(&self.thread, task.name())
            && is_named(&self.process, task.process_name())
    }
}

struct Watched {
    condition: WaitCondition,
    /// By tid, the start of each open wait that has been looked at.
    seen: FxHashMap<i32, u64>,
}

pub(super) struct WaitWatch {
    watched: Vec<Watched>,
    found: Found,
    /// `None` unless a condition names a function.
    matcher: Option<FunctionMatcher>,
    next_scan: u64,
}

/// The waits since the last poll that meet a condition, or do if they have its function.
#[derive(Default)]
struct Found {
    firings: Vec<Firing>,
    candidates: Vec<Candidate>,
}

impl Found {
    fn check(&mut self, condition: &WaitCondition, wait: &Wait<'_>) {
        if !condition.chooses(wait) {
            return;
        }
        let (sample, task) = (wait.resolved.sample, wait.resolved.task);
        let name = escape_control_chars(task.name().unwrap_or_default());
        let firing = Firing {
            time: sample.time,
            since: sample.time.saturating_sub(sample.period),
            what: format!(
                "thread {} ({name}) had waited for {}",
                task.tid,
                duration(sample.period)
            ),
        };
        match &condition.function {
            Some(pattern) => {
                (self.candidates).push(Candidate::new(firing, pattern, &wait.resolved))
            }
            None => self.firings.push(firing),
        }
    }
}

/// Takes the open waits for one condition.
struct Scan<'a>(&'a WaitCondition, &'a mut Found);

impl Sink for Scan<'_> {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        if let Item::Wait(wait) = item {
            self.1.check(self.0, &wait);
        }
        Ok(())
    }

    fn stores_records(&self) -> bool {
        true
    }
}

impl WaitWatch {
    pub fn new(conditions: Vec<WaitCondition>, parts: &Parts) -> io::Result<Self> {
        let has_functions = conditions.iter().any(|it| it.function.is_some());
        let watched = conditions.into_iter().map(|condition| Watched {
            condition,
            seen: FxHashMap::default(),
        });
        Ok(Self {
            watched: watched.collect(),
            found: Found::default(),
            matcher: (has_functions.then(|| FunctionMatcher::start(parts))).transpose()?,
            next_scan: 0,
        })
    }

    pub fn observe(&mut self, item: &Item<'_>) {
        match (item, &mut self.matcher) {
            (Item::Wait(wait), _) if wait.note.is_some_and(|it| it.span.is_none()) => {
                let sample = wait.resolved.sample;
                let start = sample.time.saturating_sub(sample.period);
                for Watched { condition, seen } in &self.watched {
                    if sample.period >= nanos(condition.limit)
                        && seen.get(&sample.tid) != Some(&start)
                    {
                        self.found.check(condition, wait);
                    }
                }
            }
            (Item::Record(record), Some(matcher))
                if matches!(record.kind(), RecordKind::MMAP | RecordKind::MMAP2) =>
            {
                record.decode().iter().for_each(|it| matcher.mapped(it))
            }
            _ => {}
        }
    }

    pub fn poll(&mut self, at: &mut Checkpoint<'_>) -> Vec<Firing> {
        if at.time >= self.next_scan && !at.is_paused() {
            self.next_scan = at.time.plus(SCAN_INTERVAL);
            for Watched { condition, seen } in &mut self.watched {
                let (before, time) = (std::mem::take(seen), at.time);
                let is_new = |wait: OpenWait| {
                    time.since(wait.since) >= condition.limit
                        && (wait.has_stack || condition.function.is_none())
                        && {
                            seen.insert(wait.tid, wait.since);
                            before.get(&wait.tid) != Some(&wait.since)
                        }
                };
                at.open_waits(is_new, &mut Scan(condition, &mut self.found));
            }
        }
        let mut found = std::mem::take(&mut self.found);
        if let Some(matcher) = &mut self.matcher {
            found.firings.extend(matcher.exchange(found.candidates));
        }
        found.firings
    }

    /// The last firings, and how many waits were never checked for their function.
    pub fn finish(&mut self) -> (Vec<Firing>, u64) {
        let mut found = std::mem::take(&mut self.found);
        let matched = self.matcher.take().map(|it| it.finish(found.candidates));
        let (firings, unchecked) = matched.unwrap_or_default();
        found.firings.extend(firings);
        (found.firings, unchecked)
    }
}
