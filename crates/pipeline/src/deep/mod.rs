//! Continuing a stack beyond its dump, from the live process.
//!
//! The outer part of a deep stack changes slowly, so it is read again and again while a thread's
//! samples need it. Frames that match at the seam prove nothing, since two callers with frames of
//! one size look alike. The evidence is that readings from before and after the sample agree.

mod reading;
mod watcher;

use prec_format::{Sample, StackEnd};
use prec_unwind::Window;

pub use watcher::StackWatcher;
use watcher::page_of_frame;

use crate::workers::{Context, Job, Outcome, Worker};

/// Two readings also agree when the stack changed and changed back between them. A stack that
/// flickers so gives itself away in the neighbouring readings, of which this many are needed.
const LEAST_READINGS: usize = 12;
/// Among this many, one change is a program moving on rather than flicker.
const READINGS_TO_EXCUSE_A_CHANGE: usize = 20;
const SURVEY_STEP: usize = 8 << 10;
const MOST_SURVEY_STEPS: usize = 256;
/// The usual limit of a stack.
const MOST_BYTES: usize = 8 << 20;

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
        is_full: bool,
    ) -> Option<(Outcome, &[u64])> {
        self.watcher.want(sample.tid, sample.time, wanted);
        self.worker.frames.clear();
        let agreed = self.agreed(context, sample, job, wanted);
        // Bytes that lead nowhere are more likely stale than the thread's own.
        let sound = agreed.filter(|it| matches!(it.note.end, StackEnd::Root | StackEnd::TooDeep));
        if (sound.is_none() || !is_full) && self.watcher.claim_survey(sample.tid) {
            if !is_full {
                fill_hole(context, sample);
            }
            if sound.is_none() {
                self.survey(context, sample, job, wanted);
            }
        }
        let outcome = sound?;
        Some((outcome.clone(), &self.worker.frames[outcome.frames]))
    }

    /// The walk that the readings around the sample agree on.
    fn agreed(
        &mut self,
        context: Context<'_>,
        sample: &Sample<'_>,
        job: &Job,
        wanted: u64,
    ) -> Option<Outcome> {
        let (readings, first_after) =
            self.watcher
                .readings_around(sample.tid, sample.time, wanted)?;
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
        let changes = outcomes.windows(2).filter(|pair| differ(pair)).count();
        let steps = || outcomes.windows(2).filter(|pair| differ(pair));
        let returns = |left: &[Outcome]| {
            steps().any(|later| {
                later[0].frames.start > left[0].frames.start
                    && frames(&later[1]) == frames(&left[0])
            })
        };
        if changes > 1 && steps().any(returns) {
            self.watcher.distrust(sample.tid, sample.time, wanted);
        }
        let is_steady = readings.len() >= LEAST_READINGS
            && changes <= usize::from(readings.len() >= READINGS_TO_EXCUSE_A_CHANGE)
            && !differ(&outcomes[first_after - 1..=first_after]);
        is_steady.then(|| outcomes.swap_remove(first_after))
    }

    /// Follows the stack as it is now, reading only where the walk leads, and has those parts
    /// watched. rustc's stack is 600 KiB of a few huge frames, too costly to read whole.
    fn survey(&mut self, context: Context<'_>, sample: &Sample<'_>, job: &Job, mut wanted: u64) {
        let Some(live) = context.live else { return };
        let mut parts: Vec<(u64, Vec<u8>)> = Vec::new();
        for _ in 0..MOST_SURVEY_STEPS {
            let end_of = |(start, bytes): &(u64, Vec<u8>)| start + bytes.len() as u64;
            let continues = |last| wanted.wrapping_sub(end_of(last)) < SURVEY_STEP as u64;
            if !parts.last().is_some_and(continues) {
                parts.push((page_of_frame(wanted), Vec::new()));
            }
            let total: usize = parts.iter().map(|(_, bytes)| bytes.len()).sum();
            let Some((start, bytes)) = parts.last_mut() else {
                return;
            };
            let known = bytes.len();
            bytes.resize(known + (known / 2).max(SURVEY_STEP), 0);
            let read = live.read_stack(sample.tid, *start + known as u64, &mut bytes[known..]);
            bytes.truncate(known + read);
            if read == 0 || total > MOST_BYTES {
                return;
            }
            let windows: Vec<_> = parts
                .iter()
                .map(|(start, bytes)| Window {
                    start: *start,
                    bytes,
                })
                .collect();
            self.worker.frames.clear();
            let outcome = self.worker.walk(context, sample, job, &windows);
            match (outcome.wanted, outcome.note.end) {
                (Some(further), _) => wanted = further,
                (None, StackEnd::Root | StackEnd::TooDeep) => {
                    return self.watcher.focus(
                        sample.tid,
                        parts.iter().map(|part| part.0..end_of(part)).collect(),
                    );
                }
                (None, _) => return,
            }
        }
    }
}

/// The kernel's copy stops at a page that was never touched, as in the middle of x264's large
/// frames. Reading that page from outside maps it, and the thread's later dumps are complete.
fn fill_hole(context: Context<'_>, sample: &Sample<'_>) {
    if let (Some(live), Some(position)) = (context.live, context.machine.position(sample.regs_user))
    {
        let end = position.sp.saturating_add(sample.stack_user.len() as u64);
        let mut buffer = vec![0; prec_format::MAX_RECORD_SIZE];
        // A program that has one such frame tends to have more below it.
        for start in [end, position.sp.saturating_sub(buffer.len() as u64)] {
            live.read_stack(sample.tid, start, &mut buffer);
        }
    }
}
