//! Finding out where the rest of a stack lies, by following it in the live process.

use std::ops::Range;

use prec_unwind::Window;

use super::query::Query;
use super::watcher::page_of_frame;
use crate::Live;
use crate::walk::{Beyond, Extent, Walker};

const STEP: usize = 8 << 10;
const MAX_STEPS: usize = 256;
/// The usual limit of a stack.
const MAX_BYTES: usize = 8 << 20;

/// A walk to the root, on the stack as it was at some time after the sample.
pub(super) struct Survey {
    pub extent: Extent,
    parts: Vec<Part>,
}

impl Survey {
    /// The memory that it read.
    pub fn windows(&self) -> Vec<Window<'_>> {
        windows(&self.parts)
    }

    pub fn ranges(&self) -> Vec<Range<u64>> {
        self.parts.iter().map(|it| it.0..end_of(it)).collect()
    }
}

/// An address and the bytes there.
type Part = (u64, Vec<u8>);

fn end_of((start, bytes): &Part) -> u64 {
    start.saturating_add(bytes.len() as u64)
}

fn windows(parts: &[Part]) -> Vec<Window<'_>> {
    let all = parts.iter().map(|(start, bytes)| Window {
        start: *start,
        bytes,
    });
    all.collect()
}

/// Reads only where the walk leads. rustc's stack is 600 KiB of a few huge frames, too costly to
/// read whole.
pub(super) fn survey(walker: &mut Walker, query: &Query<'_>, live: &dyn Live) -> Option<Survey> {
    let mut parts: Vec<Part> = Vec::new();
    let mut wanted = query.wanted;
    for _ in 0..MAX_STEPS {
        let continues = |last| wanted.wrapping_sub(end_of(last)) < STEP as u64;
        if !parts.last().is_some_and(continues) {
            parts.push((page_of_frame(wanted), Vec::new()));
        }
        let total: usize = parts.iter().map(|(_, bytes)| bytes.len()).sum();
        let (start, bytes) = parts.last_mut()?;
        let known = bytes.len();
        bytes.resize(known + (known / 2).max(STEP), 0);
        let next = start.checked_add(known as u64)?;
        let read = live.read_stack(query.sample.tid, next, &mut bytes[known..]);
        bytes.truncate(known + read);
        if read == 0 || total > MAX_BYTES {
            return None;
        }
        let walk = query.walk_beyond(walker, Beyond::Later(&windows(&parts)));
        let Some(further) = walk.outcome.wanted else {
            let (is_complete, extent) = (walk.is_complete(), walk.outcome.extent);
            return is_complete.then_some(Survey { extent, parts });
        };
        wanted = further;
    }
    None
}

/// The kernel's copies stop at a page that was never touched, as in the middle of x264's large
/// frames. Reading such a page from outside maps it, and the thread's later copies are complete.
pub(super) fn fill_holes(live: &dyn Live, tid: i32, range: Range<u64>) {
    let mut buffer = vec![0; 64 << 10];
    let end = range.end.min(range.start.saturating_add(MAX_BYTES as u64));
    for start in (range.start..end).step_by(buffer.len()) {
        let len = buffer.len().min((end - start) as usize);
        live.read_stack(tid, start, &mut buffer[..len]);
    }
}

/// A program whose dump has stopped at one such page tends to have more of them nearby.
pub(super) fn fill_holes_near_dump(live: &dyn Live, query: &Query<'_>) {
    const MAX_DUMP: u64 = prec_format::MAX_RECORD_SIZE as u64;
    let outcome = &query.job.outcome;
    let (sp, dump_end) = (outcome.extent.stack.start, outcome.dump_end(&query.sample));
    let range = sp.saturating_sub(MAX_DUMP)..dump_end.saturating_add(MAX_DUMP);
    fill_holes(live, query.sample.tid, range);
}
