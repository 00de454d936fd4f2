//! The sink that writes perf.data.

use std::io;
use std::time::Duration;

use prec_format::{Features, Malformed, Writer, Written};
use prec_pipeline::{Encoder, Item, Sink};
use prec_util::time::Timestamp;

use crate::Header;

/// A kill costs what came since the last checkpoint.
const CHECKPOINT_INTERVAL: Duration = Duration::from_millis(400);

/// Writes items as perf.data, which is valid as of its last checkpoint even if we are killed.
pub struct PerfDataSink {
    encoder: Encoder,
    /// `None` once it is finished.
    writer: Option<Writer>,
    written: Option<Written>,
    /// The times of the first and the last sample.
    sample_times: Option<(u64, u64)>,
    checkpoint_at: u64,
    is_dirty: bool,
}

impl PerfDataSink {
    /// `writer` must have been made with the events and features of `header`.
    pub fn new(mut writer: Writer, header: &Header) -> io::Result<Self> {
        (header.maps.iter()).try_for_each(|map| writer.write_record(map))?;
        writer.checkpoint()?;
        Ok(Self {
            encoder: Encoder::new(&header.codec),
            writer: Some(writer),
            written: None,
            sample_times: None,
            checkpoint_at: 0,
            is_dirty: false,
        })
    }

    /// What went into the file, once it is finished.
    pub fn written(&self) -> Option<&Written> {
        self.written.as_ref()
    }
}

fn already_finished() -> io::Error {
    io::Error::other("the file is already finished")
}

impl Sink for PerfDataSink {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        let sample = match &item {
            Item::Sample(resolved) => Some(resolved.sample),
            Item::Wait(wait) => Some(wait.resolved.sample),
            Item::Wakeup(wakeup) => Some(wakeup.resolved.sample),
            _ => None,
        };
        if let Some(time) = sample.map(|it| it.time) {
            let (first, last) = self.sample_times.unwrap_or((time, time));
            self.sample_times = Some((first.min(time), last.max(time)));
        }
        self.encoder.push(item)
    }

    fn stores_records(&self) -> bool {
        true
    }

    fn flush(&mut self, time: u64) -> io::Result<()> {
        let writer = self.writer.as_mut().ok_or_else(already_finished)?;
        self.is_dirty |= !self.encoder.records().is_empty();
        writer.write(self.encoder.records())?;
        self.encoder.clear();
        if self.is_dirty && time >= self.checkpoint_at.plus(CHECKPOINT_INTERVAL) {
            writer.finish_round()?;
            writer.checkpoint()?;
            (self.checkpoint_at, self.is_dirty) = (time, false);
        }
        Ok(())
    }

    fn finish(&mut self, features: &Features) -> io::Result<()> {
        let mut writer = self.writer.take().ok_or_else(already_finished)?;
        writer.write(self.encoder.records())?;
        writer.finish_round()?;
        let mut features = features.clone();
        if let Some((first, last)) = self.sample_times {
            features.set_sample_time(first, last);
        }
        self.written = Some(writer.finish(&features)?);
        Ok(())
    }

    fn bytes_written(&self) -> u64 {
        let so_far = self.writer.as_ref().map(Writer::bytes_written);
        so_far.or(self.written().map(|it| it.bytes)).unwrap_or(0)
    }
}
