//! Which outer frames may be joined on, by how they have behaved in readings.
//!
//! A frame is trusted from the start, and distrusted once another is seen to have taken its place for a
//! moment. Until then that other caller's samples go wrong, for about one interval between readings.
//! That error is small for one frame, but a program can keep producing new frames. So the errors are
//! summed, and while the sum is over budget, a new frame is trusted only after `READINGS_TO_TRUST`
//! readings.

use std::time::Duration;

use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

/// How long a frame stays distrusted after it was last displaced, and is remembered at all.
pub(super) const KEEP_FRAME: Duration = Duration::from_secs(30);
/// The running time that may be spent on wrong frames is one part in this many.
const ERROR_BUDGET: u32 = 2000;
/// A caller that this many readings miss makes under a thousandth of the samples wrong, whatever its share.
const READINGS_TO_TRUST: u64 = 400;

#[derive(Default)]
struct Frame {
    /// The readings of its thread, as it ran, while this frame was on the stack.
    readings: u64,
    seen_at: u64,
    was_joined: bool,
    distrusted_until: u64,
}

#[derive(Default)]
pub(super) struct Trust {
    /// By process and address.
    frames: FxHashMap<(i32, u64), Frame>,
    /// The total running time of all threads with deep stacks.
    running_time: Duration,
    wrong_time: Duration,
}

/// What has happened since a thread's last deep sample.
#[derive(Clone, Copy, Default)]
pub(super) struct Progress {
    pub running_time: Duration,
    pub readings: u64,
}

impl Trust {
    /// `frame` went and came back, when readings were `spacing` apart.
    pub fn flickered(&mut self, pid: i32, frame: u64, time: u64, spacing: Duration) {
        let frame = self.frames.entry((pid, frame)).or_default();
        if std::mem::take(&mut frame.was_joined) {
            self.wrong_time += spacing;
        }
        (frame.seen_at, frame.distrusted_until) = (time, time.plus(KEEP_FRAME));
    }

    /// Takes note of a sample that readings agree on. Returns whether `frames` may be added to it.
    pub fn accept(&mut self, pid: i32, frames: &[u64], time: u64, progress: Progress) -> bool {
        self.running_time += progress.running_time;
        let needs_proof = self.wrong_time.saturating_mul(ERROR_BUDGET) > self.running_time;
        // Recursion repeats a frame.
        let distinct = || frames.chunk_by(u64::eq).map(|same| (pid, same[0]));
        let mut is_trusted = true;
        for key in distinct() {
            let frame = self.frames.entry(key).or_default();
            if std::mem::replace(&mut frame.seen_at, time) != time {
                frame.readings += progress.readings;
            }
            is_trusted &= time >= frame.distrusted_until
                && (frame.readings >= READINGS_TO_TRUST || !needs_proof);
        }
        for key in distinct().filter(|_| is_trusted) {
            self.frames.entry(key).or_default().was_joined = true;
        }
        is_trusted
    }

    pub fn sweep(&mut self, time: u64) {
        self.frames
            .retain(|_, it| time < it.seen_at.plus(KEEP_FRAME));
    }
}
