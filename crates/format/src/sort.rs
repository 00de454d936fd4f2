//! Putting records from several rings into time order.

use prec_util::prefetch::prefetch;

use crate::{ByteOrder, Codec, RawRecord, RawRecords, ReadError, Reader, RecordKind};

/// How much [`Sorter::next_from`] reads into one buffer.
const BATCH_SIZE: usize = 256 << 10;

#[derive(Clone, Copy)]
struct Entry {
    time: u64,
    batch: usize,
    offset: usize,
}

#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    /// How many of its records have not been released.
    waiting: usize,
}

/// Holds records until nothing older can arrive, and releases them by time without copying them.
///
/// Records with equal times keep the order in which they were pushed. Time 0 marks a record that
/// takes effect at once: it comes first in the next release.
pub struct Sorter {
    order: ByteOrder,
    batches: Vec<Batch>,
    free_slots: Vec<usize>,
    /// The first `released` have been released; the rest wait.
    entries: Vec<Entry>,
    released: usize,
    /// Batches that only the last [`SortedRecords`] still refers to.
    emptied: Vec<usize>,
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
    held_bytes: usize,
    max_bytes: usize,
    newest: u64,
    newest_at_last_round: u64,
    delivered_until: u64,
    late: u64,
}

/// Records that a [`Sorter`] has released, oldest first. It can be shared between threads.
#[derive(Clone, Copy)]
pub struct SortedRecords<'a> {
    order: ByteOrder,
    batches: &'a [Batch],
    entries: &'a [Entry],
}

impl<'a> SortedRecords<'a> {
    /// How many there are.
    pub fn len(self) -> usize {
        self.entries.len()
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.entries.is_empty()
    }

    /// The time and the record at `index`.
    #[inline]
    pub fn get(self, index: usize) -> Option<(u64, RawRecord<'a>)> {
        let entry = self.entries.get(index)?;
        let bytes = self.batches[entry.batch].bytes.get(entry.offset..)?;
        Some((entry.time, RawRecord::parse(self.order, bytes).ok()?))
    }

    /// Starts loading the first `len` bytes of a record into the CPU's cache.
    #[doc(hidden)]
    #[inline]
    pub fn prefetch(self, index: usize, len: usize) {
        if let Some(entry) = self.entries.get(index) {
            // The fields that follow a dump lie just before the next record.
            let bytes = self.batches[entry.batch]
                .bytes
                .get(entry.offset.saturating_sub(1)..);
            prefetch(bytes.map_or(&[], |it| &it[..len.min(it.len())]));
        }
    }

    /// The times and the records.
    pub fn iter(self) -> impl DoubleEndedIterator<Item = (u64, RawRecord<'a>)> + Clone {
        (0..self.len()).filter_map(move |index| self.get(index))
    }

    /// Consecutive parts of at most `len` records, which must not be 0.
    pub fn chunks(self, len: usize) -> impl ExactSizeIterator<Item = Self> {
        let chunks = self.entries.chunks(len);
        chunks.map(move |entries| Self { entries, ..self })
    }
}

impl Sorter {
    /// A sorter that [is full](Self::is_full) when it holds more than `max_bytes`.
    pub fn new(order: ByteOrder, max_bytes: usize) -> Self {
        Self {
            order,
            batches: Vec::new(),
            free_slots: Vec::new(),
            entries: Vec::new(),
            released: 0,
            emptied: Vec::new(),
            spare: Vec::new(),
            spare_bytes: 0,
            held_bytes: 0,
            max_bytes,
            newest: 0,
            newest_at_last_round: 0,
            delivered_until: 0,
            late: 0,
        }
    }

    /// Takes a buffer, with the time and the offset of each record in it that is to be sorted.
    pub fn push(&mut self, bytes: Vec<u8>, keys: impl IntoIterator<Item = (u64, usize)>) {
        let batch = self.free_slot();
        for (time, offset) in keys {
            self.add(batch, time, offset);
        }
        self.store(batch, bytes);
    }

    /// Takes a buffer of whole records, and finds their times itself.
    pub fn push_records(&mut self, codec: &Codec, bytes: Vec<u8>) {
        let (batch, mut offset) = (self.free_slot(), 0);
        for raw in RawRecords::new(self.order, &bytes) {
            self.add(batch, codec.time(raw).unwrap_or(0), offset);
            offset += raw.bytes.len();
        }
        self.store(batch, bytes);
    }

    fn free_slot(&mut self) -> usize {
        self.reclaim();
        self.free_slots.pop().unwrap_or_else(|| {
            self.batches.push(Batch::default());
            self.batches.len() - 1
        })
    }

    #[inline]
    fn add(&mut self, batch: usize, time: u64, offset: usize) {
        self.entries.push(Entry {
            time,
            batch,
            offset,
        });
        self.batches[batch].waiting += 1;
        self.newest = self.newest.max(time);
        self.late += u64::from(time != 0 && time < self.delivered_until);
    }

    fn store(&mut self, batch: usize, bytes: Vec<u8>) {
        self.batches[batch].bytes = bytes;
        if self.batches[batch].waiting == 0 {
            self.emptied.push(batch);
        } else {
            self.held_bytes += self.batches[batch].bytes.capacity();
        }
    }

    /// Forgets the records that were last released.
    fn reclaim(&mut self) {
        self.entries.drain(..std::mem::take(&mut self.released));
        for slot in self.emptied.drain(..) {
            let mut bytes = std::mem::take(&mut self.batches[slot].bytes);
            self.free_slots.push(slot);
            let size = bytes.capacity();
            if size > 0 && self.spare_bytes + size <= self.max_bytes / 2 {
                bytes.clear();
                self.spare_bytes += size;
                self.spare.push(bytes);
            }
        }
    }

    /// An empty buffer whose records have all been released, for reuse.
    pub fn spare_buffer(&mut self) -> Option<Vec<u8>> {
        self.reclaim();
        self.spare
            .pop()
            .inspect(|bytes| self.spare_bytes -= bytes.capacity())
    }

    /// The memory that waiting records keep in use.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes + (self.entries.len() - self.released) * size_of::<Entry>()
    }

    /// Whether it is time to [make room](Self::make_room).
    pub fn is_full(&self) -> bool {
        self.held_bytes() > self.max_bytes
    }

    /// How many records arrived after newer ones had been released. They are still delivered.
    pub fn late_records(&self) -> u64 {
        self.late
    }

    /// Releases the oldest records for as long as `should_release`, given a time and the bytes held.
    fn release_while(&mut self, should_release: impl Fn(u64, usize) -> bool) -> SortedRecords<'_> {
        self.reclaim();
        // The standard stable sort finds the sorted runs, one per ring, and merges them.
        self.entries.sort_by_key(|entry| entry.time);
        while let Some(&entry) = self.entries.get(self.released)
            && should_release(entry.time, self.held_bytes())
        {
            self.released += 1;
            self.delivered_until = self.delivered_until.max(entry.time);
            let batch = &mut self.batches[entry.batch];
            batch.waiting -= 1;
            if batch.waiting == 0 {
                self.held_bytes -= batch.bytes.capacity();
                self.emptied.push(entry.batch);
            }
        }
        self.released()
    }

    /// The records of the last release, until the sorter is next changed.
    pub(crate) fn released(&self) -> SortedRecords<'_> {
        SortedRecords {
            order: self.order,
            batches: &self.batches,
            entries: &self.entries[..self.released],
        }
    }

    /// Ends a round: every ring has been read once. All that is no newer than the newest record
    /// of the previous round is released.
    pub fn finish_round(&mut self) -> SortedRecords<'_> {
        let until = std::mem::replace(&mut self.newest_at_last_round, self.newest);
        self.flush_until(until)
    }

    /// Releases all records up to and including `time`. `u64::MAX` empties the sorter.
    pub fn flush_until(&mut self, time: u64) -> SortedRecords<'_> {
        self.release_while(|entry, _| entry <= time)
    }

    /// Releases the oldest records until at most three quarters of the limit is held.
    pub fn make_room(&mut self) -> SortedRecords<'_> {
        let goal = self.max_bytes / 4 * 3;
        self.release_while(|_, held| held > goal)
    }

    /// Reads until a round ends, the sorter is full or the input ends, and releases what it
    /// can, which may be nothing. The FINISHED_ROUND records are used up. `None` is the end.
    ///
    /// After an error, calling again gives the records that came before it.
    pub fn next_from(
        &mut self,
        reader: &mut Reader,
    ) -> Result<Option<SortedRecords<'_>>, ReadError> {
        loop {
            let mut bytes = self.spare_buffer().unwrap_or_default();
            let end = read_batch(reader, &mut bytes);
            self.push_records(reader.codec(), bytes);
            let end = end?;
            if self.release_after(end) {
                let records = self.released();
                return Ok((end != BatchEnd::EndOfInput || !records.is_empty()).then_some(records));
            }
        }
    }

    /// Releases what a batch that was just pushed makes safe or necessary to release, given why it
    /// ended. Returns false if the next batch should be read first.
    pub(crate) fn release_after(&mut self, end: BatchEnd) -> bool {
        match end {
            BatchEnd::EndOfRound => self.finish_round(),
            BatchEnd::EndOfInput => self.flush_until(u64::MAX),
            BatchEnd::BufferFull if self.is_full() => self.make_room(),
            BatchEnd::BufferFull => return false,
        };
        true
    }
}

/// Why a batch ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BatchEnd {
    EndOfRound,
    EndOfInput,
    BufferFull,
}

pub(crate) fn read_batch(reader: &mut Reader, bytes: &mut Vec<u8>) -> Result<BatchEnd, ReadError> {
    let end = fill(reader, bytes);
    if bytes.len() < bytes.capacity() / 4 {
        bytes.shrink_to_fit();
    }
    end
}

fn fill(reader: &mut Reader, bytes: &mut Vec<u8>) -> Result<BatchEnd, ReadError> {
    // Stopping a record short of the size keeps the buffer from doubling once more.
    while bytes.len() + usize::from(u16::MAX) < BATCH_SIZE {
        let start = bytes.len();
        // Doubling all the way would copy each byte once more.
        if start > BATCH_SIZE / 16 {
            bytes.reserve_exact(BATCH_SIZE - start);
        }
        if !reader.read_into(bytes)? {
            return Ok(BatchEnd::EndOfInput);
        }
        if reader.byte_order().at(bytes, start).u32() == Some(RecordKind::FINISHED_ROUND.0) {
            bytes.truncate(start);
            return Ok(BatchEnd::EndOfRound);
        }
    }
    Ok(BatchEnd::BufferFull)
}
