//! Pairing the BPF program's records with their sample.
//!
//! They are paired by order alone: a sample follows its records at once, and if it found no room,
//! a LOST record comes in its place.

use std::ops::Range;

use prec_format::{RawRecord, RecordKind};

/// What comes before the raw field: the header, the id, the thread, the time and the CPU.
const BEFORE_RAW: usize = 40;
/// Where the raw field has the thread and time of one run of the program.
const RUN: Range<usize> = 4..16;

pub(super) struct Extensions {
    /// The id of the event that the program writes through.
    id: u64,
    /// How many of its records have found no room.
    pub lost_count: Box<dyn Fn() -> u64 + Send>,
    /// The thread that the held records are of.
    tid: i32,
    bytes: Vec<u8>,
    ends: Vec<usize>,
}

impl Extensions {
    pub fn new(id: u64, lost_count: impl Fn() -> u64 + Send + 'static) -> Self {
        Self {
            id,
            lost_count: Box::new(lost_count),
            tid: 0,
            bytes: Vec::new(),
            ends: Vec::new(),
        }
    }

    /// Keeps the record if it is the program's, and returns whether it was.
    pub fn hold(&mut self, raw: RawRecord<'_>) -> bool {
        let Some((head, body)) = raw.bytes.split_first_chunk::<BEFORE_RAW>() else {
            return false;
        };
        if raw.kind != RecordKind::SAMPLE || head[8..16] != self.id.to_ne_bytes() {
            return false;
        }
        // The kernel drops a rare sample silently, and its records must not pass to the next.
        if self.bytes.get(RUN) != body.get(RUN) {
            self.clear();
        }
        self.tid = i32::from_ne_bytes([head[20], head[21], head[22], head[23]]);
        self.bytes.extend_from_slice(body);
        self.ends.push(self.bytes.len());
        true
    }

    /// The bodies of the held records, if they are of thread `tid`.
    pub fn of(&self, tid: i32) -> impl Iterator<Item = &[u8]> {
        let ends = if tid == self.tid { &self.ends[..] } else { &[] };
        let starts = std::iter::once(&0).chain(ends);
        starts
            .zip(ends)
            .map(|(&start, &end)| &self.bytes[start..end])
    }

    pub fn clear(&mut self) {
        self.bytes.clear();
        self.ends.clear();
    }
}
