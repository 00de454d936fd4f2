//! Running a file through the pipeline.

use std::num::NonZeroUsize;

use prec_format::{Codec, ReadAhead, ReadError, Reader, SortedRecords};

use crate::{Options, Pipeline, Summary};

/// The most bytes that wait for their turn, in a file whose rounds are huge or missing.
const SORT_BYTES: usize = 128 << 20;

/// The records of a file in time order, with chains in place of dumps.
pub struct Replay {
    input: ReadAhead,
    reads_in_parallel: bool,
    pipeline: Pipeline,
    records: Vec<u8>,
}

impl Replay {
    /// Starts at the reader's first record.
    pub fn new(reader: Reader, mut options: Options) -> Self {
        // Reading dumps costs as much as unwinding them, so it gets one of the threads.
        let others = NonZeroUsize::new(options.threads.get() - 1);
        options.threads = others.unwrap_or(options.threads);
        Self {
            pipeline: Pipeline::new(reader.codec(), reader.features(), options),
            input: ReadAhead::new(reader, SORT_BYTES),
            reads_in_parallel: others.is_some(),
            records: Vec::new(),
        }
    }

    /// The events and layout of the records that come out.
    pub fn codec(&self) -> &Codec {
        self.pipeline.codec()
    }

    /// The input, for its features, warnings and progress.
    pub fn reader(&self) -> &Reader {
        self.input.reader()
    }

    /// The next records, back to back and possibly none; `None` at the end.
    pub fn next_records(&mut self) -> Result<Option<&[u8]>, ReadError> {
        self.records.clear();
        let process =
            |due: SortedRecords<'_>| self.records.extend_from_slice(self.pipeline.process(due));
        let goes_on = self.input.step(self.reads_in_parallel, process)?;
        Ok(goes_on.then_some(&self.records))
    }

    /// How many records came too late to be put in order.
    pub fn late_records(&self) -> u64 {
        self.input.late_records()
    }

    /// The counts.
    pub fn finish(self) -> Summary {
        self.pipeline.finish(0).1
    }
}
