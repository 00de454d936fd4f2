//! Reading the next records on another thread, while those before them are worked on.

use std::cell::OnceCell;
use std::collections::VecDeque;

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::sort::{BatchEnd, read_batch};
use crate::{Codec, ReadError, Reader, SortedRecords, Sorter};

/// Enough to make up for waking a thread, and little enough to stay in the CPU's last-level cache.
const STEP_BYTES: usize = 8 << 20;
/// A step goes on to the end of its round, up to this size. Records are released round by round, so
/// then each step has as much to work on as to read.
const MAX_STEP_BYTES: usize = 4 * STEP_BYTES;
/// A batch counts as at least this much of a step, since a round can be empty.
const MIN_BATCH_BYTES: usize = 1024;

/// Only the last can have an error.
type Batches = VecDeque<(Vec<u8>, Result<BatchEnd, ReadError>)>;

/// Gives the records of a recording in time order, exactly as [`Sorter::next_from`] does.
pub struct ReadAhead {
    reader: Reader,
    codec: Codec,
    sorter: Sorter,
    ready: Batches,
    spare: Vec<Vec<u8>>,
    has_ended: bool,
    /// One thread, started on first need. `None` if it could not start.
    pool: OnceCell<Option<ThreadPool>>,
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
            pool: OnceCell::new(),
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
        visit: impl FnMut(SortedRecords<'_>),
    ) -> Result<bool, ReadError> {
        self.take_error()?;
        if self.has_ended && self.ready.is_empty() {
            return Ok(false);
        }
        let has_failed = self.ready.back().is_some_and(|(_, end)| end.is_err());
        if self.has_ended || has_failed {
            sort_batches(&mut self.ready, &mut self.sorter, &self.codec, visit);
        } else {
            self.sort_and_read(in_parallel, visit);
        }
        self.recycle_buffers();
        Ok(true)
    }

    /// An error gets a step of its own, so that the caller has handled the records before it.
    fn take_error(&mut self) -> Result<(), ReadError> {
        if self.ready.front().is_some_and(|(_, end)| end.is_err())
            && let Some((bytes, end)) = self.ready.pop_front()
        {
            self.sorter.push_records(&self.codec, bytes);
            end?;
        }
        Ok(())
    }

    /// Sorts the batches that are ready, and reads those of the next step.
    fn sort_and_read(&mut self, in_parallel: bool, visit: impl FnMut(SortedRecords<'_>)) {
        let pool = match in_parallel && !self.ready.is_empty() {
            true => self.pool.get_or_init(start_pool).as_ref(),
            false => None,
        };
        let mut next = Batches::new();
        let sort = || sort_batches(&mut self.ready, &mut self.sorter, &self.codec, visit);
        let mut read = || read_step(&mut self.reader, &mut self.spare, &mut next);
        match pool {
            Some(pool) => pool.in_place_scope(|scope| {
                scope.spawn(|_| read());
                sort();
            }),
            None => {
                sort();
                read();
            }
        }
        self.has_ended = matches!(next.back(), Some((_, Ok(BatchEnd::EndOfInput))));
        self.ready.append(&mut next);
    }

    /// Takes buffers for the next read from the sorter, which the reading thread cannot borrow.
    fn recycle_buffers(&mut self) {
        let wanted = (2 * self.ready.len()).saturating_sub(self.spare.len());
        self.spare
            .extend(std::iter::from_fn(|| self.sorter.spare_buffer()).take(wanted));
    }
}

fn start_pool() -> Option<ThreadPool> {
    let builder = ThreadPoolBuilder::new().num_threads(1);
    builder.thread_name(|_| "prec-read".into()).build().ok()
}

/// Moves the batches before any error into `sorter`, and shows `visit` what that releases.
fn sort_batches(
    batches: &mut Batches,
    sorter: &mut Sorter,
    codec: &Codec,
    mut visit: impl FnMut(SortedRecords<'_>),
) {
    while let Some(&(_, Ok(end))) = batches.front()
        && let Some((bytes, _)) = batches.pop_front()
    {
        sorter.push_records(codec, bytes);
        if sorter.release_after(end) {
            visit(sorter.released());
        }
    }
}

fn read_step(reader: &mut Reader, spare: &mut Vec<Vec<u8>>, batches: &mut Batches) {
    let mut total = 0;
    while total < MAX_STEP_BYTES {
        let mut bytes = spare.pop().unwrap_or_default();
        let end = read_batch(reader, &mut bytes);
        total += bytes.len().max(MIN_BATCH_BYTES);
        let has_more = match end {
            Ok(BatchEnd::EndOfRound) => total < STEP_BYTES,
            _ => matches!(end, Ok(BatchEnd::BufferFull)),
        };
        batches.push_back((bytes, end));
        if !has_more {
            return;
        }
    }
}
