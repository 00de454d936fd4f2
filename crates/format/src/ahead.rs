//! Reading the next records on another thread, while those before them are worked on.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::thread;

use crate::sort::{Stop, read_batch};
use crate::{Codec, ReadError, Reader, SortedRecords, Sorter};

/// Enough to make up for starting a thread, and little enough to stay in the CPU's last cache.
const STEP_BYTES: usize = 8 << 20;
/// What a batch counts for at least, since a round can be empty.
const LEAST_BYTES: usize = 1024;

type Batches = VecDeque<(Vec<u8>, Result<Stop, ReadError>)>;

/// Gives the records of a recording in time order, exactly as [`Sorter::next_from`] does.
pub struct ReadAhead {
    reader: Reader,
    codec: Codec,
    sorter: Sorter,
    ready: Batches,
    spare: Vec<Vec<u8>>,
    has_ended: bool,
}

impl ReadAhead {
    /// Starts at the reader's next record. The sorter holds up to `max_bytes`.
    pub fn new(reader: Reader, max_bytes: usize) -> Self {
        Self {
            codec: reader.codec().clone(),
            sorter: Sorter::new(reader.byte_order(), max_bytes),
            reader,
            ready: Batches::new(),
            spare: Vec::new(),
            has_ended: false,
        }
    }

    /// The input, which is some megabytes ahead of the records.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// See [`Sorter::late_records`].
    pub fn late_records(&self) -> u64 {
        self.sorter.late_records()
    }

    /// Shows `visit` the next runs of records, possibly none, and returns false at the end.
    /// Without `in_parallel`, all happens on this thread.
    ///
    /// After an error, calling again gives the rest of the records that came before it.
    pub fn step(
        &mut self,
        in_parallel: bool,
        mut visit: impl FnMut(SortedRecords<'_>),
    ) -> Result<bool, ReadError> {
        // An error comes alone, so that the caller has had what was visited before it.
        if self.ready.front().is_some_and(|(_, stop)| stop.is_err())
            && let Some((bytes, stop)) = self.ready.pop_front()
        {
            self.sorter.push_records(&self.codec, bytes);
            stop?;
        }
        if self.has_ended && self.ready.is_empty() {
            return Ok(false);
        }
        let (mut next, has_failed) = (
            Batches::new(),
            self.ready.back().is_some_and(|it| it.1.is_err()),
        );
        let job = (!self.has_ended && !has_failed).then_some((
            &mut self.reader,
            &mut self.spare,
            &mut next,
        ));
        let (in_parallel, job) = (
            in_parallel && job.is_some() && !self.ready.is_empty(),
            Mutex::new(job),
        );
        let read = || {
            if let Some((reader, spare, next)) = job.lock().ok().and_then(|mut it| it.take()) {
                read_step(reader, spare, next);
            }
        };
        thread::scope(|scope| {
            if in_parallel {
                // If the thread cannot start, or has not by the end, this one reads.
                let _ = thread::Builder::new()
                    .name("prec-read".into())
                    .spawn_scoped(scope, read);
            }
            while let Some(&(_, Ok(stop))) = self.ready.front()
                && let Some((bytes, _)) = self.ready.pop_front()
            {
                self.sorter.push_records(&self.codec, bytes);
                if stop != Stop::Filled || self.sorter.is_full() {
                    visit(self.sorter.due_at(stop));
                }
            }
            read();
        });
        self.has_ended |= matches!(next.back(), Some((_, Ok(Stop::End))));
        self.ready.append(&mut next);
        let wanted = (2 * self.ready.len()).saturating_sub(self.spare.len());
        self.spare
            .extend(std::iter::from_fn(|| self.sorter.spare_buffer()).take(wanted));
        Ok(true)
    }
}

fn read_step(reader: &mut Reader, spare: &mut Vec<Vec<u8>>, batches: &mut Batches) {
    let mut total = 0;
    while total < STEP_BYTES {
        let mut bytes = spare.pop().unwrap_or_default();
        let stop = read_batch(reader, &mut bytes);
        let goes_on = matches!(stop, Ok(Stop::Round | Stop::Filled));
        total += bytes.len().max(LEAST_BYTES);
        batches.push_back((bytes, stop));
        if !goes_on {
            return;
        }
    }
}
