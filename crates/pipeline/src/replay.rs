//! Running a file through the pipeline.

use prec_format::{Codec, ReadError, Reader, Sorter};

use crate::{Options, Pipeline, Summary};

/// The most bytes that wait for their turn, in a file whose rounds are huge or missing.
const SORT_BYTES: usize = 128 << 20;

/// The records of a file in time order, with chains in place of dumps.
pub struct Replay {
    reader: Reader,
    sorter: Sorter,
    pipeline: Pipeline,
}

impl Replay {
    /// Starts at the reader's first record.
    pub fn new(reader: Reader, options: Options) -> Self {
        let pipeline = Pipeline::new(reader.codec(), reader.features(), options);
        let sorter = Sorter::new(reader.byte_order(), SORT_BYTES);
        Self {
            reader,
            sorter,
            pipeline,
        }
    }

    /// The events and layout of the records that come out.
    pub fn codec(&self) -> &Codec {
        self.pipeline.codec()
    }

    /// The input, for its features, warnings and progress.
    pub fn reader(&self) -> &Reader {
        &self.reader
    }

    /// The next records, back to back and possibly none; `None` at the end.
    pub fn next_records(&mut self) -> Result<Option<&[u8]>, ReadError> {
        let due = self.sorter.next_from(&mut self.reader)?;
        Ok(due.map(|due| self.pipeline.process(due)))
    }

    /// How many records came too late to be put in order.
    pub fn late_records(&self) -> u64 {
        self.sorter.late_records()
    }

    /// The counts.
    pub fn finish(self) -> Summary {
        self.pipeline.finish(0).1
    }
}
