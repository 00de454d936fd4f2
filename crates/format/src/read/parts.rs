//! The files `data.0`, `data.1` and so on, in which `perf record --threads` keeps one ring each.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io;
use std::path::Path;

use super::input::{Input, Source};
use super::stream::{Step, Stream};
use crate::{Codec, RawRecord, ReadError, Record};

/// The parts have no rounds, so one is made up after so many records. A ring is out of order only
/// where an interrupt overtook a write, which spans far fewer.
const RECORDS_PER_ROUND: u32 = 1024;

struct Part {
    stream: Stream,
    /// Its next record, and where that is.
    record: Vec<u8>,
    offset: u64,
}

/// Merges the parts by time.
#[derive(Default)]
pub(super) struct Parts {
    parts: Vec<Part>,
    /// The time and the index of each part whose next record is read.
    ready: BinaryHeap<Reverse<(u64, usize)>>,
    unread: Vec<usize>,
    since_round: u32,
    /// Where a part ended within a record.
    truncated_at: Option<u64>,
    pub(super) size: u64,
    pub(super) position: u64,
}

impl Parts {
    pub(super) fn open(directory: &Path) -> io::Result<Self> {
        let mut parts = Self::default();
        let paths = (0..).map(|number| directory.join(format!("data.{number}")));
        for path in paths.take_while(|path| path.is_file()) {
            let file = File::open(path)?;
            let size = file.metadata()?.len();
            parts.size = parts.size.saturating_add(size);
            parts.unread.push(parts.parts.len());
            parts.parts.push(Part {
                stream: Stream::new(Input::new(Source::File(file), 0, size)),
                record: Vec::new(),
                offset: 0,
            });
        }
        Ok(parts)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.parts.is_empty()
    }

    /// As [`Stream::next`]. Offsets are within a part.
    pub(super) fn next(
        &mut self,
        codec: &Codec,
        trim: bool,
        out: &mut Vec<u8>,
    ) -> Result<Step, ReadError> {
        while let Some(index) = self.unread.pop() {
            let part = &mut self.parts[index];
            let before = part.stream.input.offset();
            part.record.clear();
            match part.stream.next(codec, trim, &mut part.record)? {
                Step::Record(offset) => {
                    let raw = RawRecord::parse(codec.byte_order(), &part.record);
                    let time = raw.ok().and_then(|raw| codec.time(raw));
                    self.ready.push(Reverse((time.unwrap_or(0), index)));
                    part.offset = offset;
                }
                Step::Truncated(offset) => self.truncated_at = Some(offset),
                Step::End => {}
            }
            self.position += part.stream.input.offset() - before;
        }
        let Some(&Reverse((_, index))) = self.ready.peek() else {
            return Ok(self.truncated_at.map_or(Step::End, Step::Truncated));
        };
        let part = &self.parts[index];
        // Untrimmed reading shows only what is stored.
        if trim && self.since_round == RECORDS_PER_ROUND {
            self.since_round = 0;
            codec
                .encode(&Record::FinishedRound, out)
                .map_err(|cause| cause.at(part.offset))?;
        } else {
            self.since_round += u32::from(trim);
            out.extend_from_slice(&part.record);
            self.ready.pop();
            self.unread.push(index);
        }
        Ok(Step::Record(part.offset))
    }
}
