//! Continuing a stack beyond its dump, from the live process.
//!
//! The outer part of a deep stack changes slowly, so it is read again and again while a thread's
//! samples need it. Frames that match at the seam prove nothing, since two callers with frames of
//! one size look alike. The evidence is that readings from before and after the sample agree.

mod watcher;

use prec_format::{Sample, StackEnd};
use prec_unwind::Window;

pub use watcher::StackWatcher;

use crate::workers::{Context, Job, Outcome, Worker};

/// Two readings also agree when the stack changed and changed back between them. A stack that
/// flickers so gives itself away in the neighbouring readings, of which this many are needed.
const LEAST_READINGS: usize = 8;
/// One change among the neighbours is a program moving on; more is flicker.
const MOST_CHANGES: usize = 1;

pub(crate) struct Joiner {
    pub watcher: StackWatcher,
    worker: Worker,
}

impl Joiner {
    pub fn new(watcher: StackWatcher) -> Self {
        Self {
            watcher,
            worker: Worker::default(),
        }
    }

    /// Tries to lengthen a walk that ran out of stack bytes at `wanted`.
    pub fn join(
        &mut self,
        context: Context<'_>,
        sample: &Sample<'_>,
        job: &Job,
        wanted: u64,
    ) -> Option<(Outcome, &[u64])> {
        self.watcher.want(sample.tid, wanted);
        let (readings, first_after) =
            self.watcher
                .readings_around(sample.tid, sample.time, wanted)?;
        if readings.len() < LEAST_READINGS {
            return None;
        }
        self.worker.frames.clear();
        let mut outcomes: Vec<Outcome> = Vec::with_capacity(readings.len());
        for (index, reading) in readings.iter().enumerate() {
            let outcome = match outcomes.last() {
                Some(last) if reading.is_same_as(&readings[index - 1]) => last.clone(),
                _ => {
                    let windows: Vec<Window<'_>> = reading.windows().collect();
                    self.worker.walk(context, sample, job, &windows)
                }
            };
            outcomes.push(outcome);
        }
        let frames = |outcome: &Outcome| &self.worker.frames[outcome.frames.clone()];
        let differ = |pair: &[Outcome]| {
            pair[0].note.end != pair[1].note.end || frames(&pair[0]) != frames(&pair[1])
        };
        let nearest = &outcomes[first_after - 1..=first_after];
        if let Some(further) = nearest[1].wanted {
            self.watcher.want(sample.tid, further);
        }
        if differ(nearest) || outcomes.windows(2).filter(|pair| differ(pair)).count() > MOST_CHANGES
        {
            return None;
        }
        // Bytes that lead nowhere are more likely stale than the thread's own.
        let is_sound = matches!(nearest[0].note.end, StackEnd::Root | StackEnd::TooDeep);
        is_sound.then(|| (nearest[0].clone(), frames(&nearest[0])))
    }
}
