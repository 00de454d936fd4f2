//! The thread that takes batches through time order and the pipeline into the file.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prec_format::{Codec, Features, Sorter, StackEnd, Writer, Written};
use prec_pipeline::{Pipeline, StackWatcher, Summary};
use prec_record::Batches;

use super::header;

const MILLISECOND: u64 = 1_000_000;
/// Runs of records this long are worth sorting, and on a large machine worth sharing out.
const STRIDE: u64 = 10 * MILLISECOND;
/// A kill costs what came since the last checkpoint.
const CHECKPOINT_INTERVAL: u64 = 400 * MILLISECOND;
/// A tenth of a second of a CPU that is busy with deep stacks.
const SORT_BYTES_PER_CPU: usize = 24 << 20;

/// What the main thread and this one tell each other.
#[derive(Default)]
pub struct Shared {
    pub samples: AtomicU64,
    pub stacks: AtomicU64,
    pub whole_stacks: AtomicU64,
    pub bytes: AtomicU64,
    /// When the sampling ended; set before the batches end.
    pub stopped_at: AtomicU64,
}

pub struct Flow {
    pub input: Codec,
    /// Records of what already ran, which come before all others.
    pub description: Vec<u8>,
    pub cpus: usize,
    pub batches: Batches,
    pub pipeline: Pipeline,
    pub watcher: Option<StackWatcher>,
    pub writer: Writer,
    pub features: Features,
}

/// What went into a finished file.
pub struct Flowed {
    pub summary: Summary,
    pub written: Written,
    pub late_records: u64,
}

impl Flow {
    pub fn run(mut self, shared: &Shared) -> io::Result<Flowed> {
        let mut sorter = Sorter::new(
            self.input.byte_order(),
            SORT_BYTES_PER_CPU * self.cpus.max(3),
        );
        sorter.push_records(&self.input, std::mem::take(&mut self.description));
        let (mut flushed, mut saved, mut is_dirty) = (0, 0, false);
        while let Some(batch) = self.batches.receive() {
            sorter.push_records(&self.input, batch.bytes);
            // At the end it is u64::MAX, while the reader of blocked threads may have more to send.
            let complete = self.batches.complete_until();
            let until = complete.saturating_sub(self.watcher.as_ref().map_or(0, StackWatcher::lag));
            let due = if complete != u64::MAX && until >= flushed + STRIDE {
                flushed = until;
                sorter.flush_until(until)
            } else if sorter.is_full() {
                sorter.make_room()
            } else {
                continue;
            };
            let records = self.pipeline.process(due);
            is_dirty |= !records.is_empty();
            self.writer.write(records)?;
            while let Some(buffer) = sorter.spare_buffer() {
                self.batches.recycle(buffer);
            }
            if is_dirty && flushed >= saved + CHECKPOINT_INTERVAL {
                self.writer.finish_round()?;
                self.writer.checkpoint()?;
                (saved, is_dirty) = (flushed, false);
            }
            self.show(shared);
        }
        let end = shared.stopped_at.load(Relaxed);
        self.writer
            .write(self.pipeline.process(sorter.flush_until(u64::MAX)))?;
        let (records, summary) = self.pipeline.finish(end);
        self.writer.write(&records)?;
        self.writer.finish_round()?;
        header::complete(&mut self.features, &summary);
        Ok(Flowed {
            summary,
            written: self.writer.finish(&self.features)?,
            late_records: sorter.late_records(),
        })
    }

    fn show(&self, shared: &Shared) {
        let progress = self.pipeline.progress();
        shared.samples.store(progress.samples, Relaxed);
        shared.stacks.store(progress.stacks.user_stacks(), Relaxed);
        shared
            .whole_stacks
            .store(progress.stacks.ending(StackEnd::Root), Relaxed);
        shared.bytes.store(self.writer.bytes_written(), Relaxed);
    }
}
