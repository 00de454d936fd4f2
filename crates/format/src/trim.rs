//! Copying a sample without the unused part of its stack dump.
//!
//! The kernel reserves the dump's full size and fills only its start. The rest is stale ring
//! content, and often nine tenths of the record.

use std::ops::Range;

use crate::raw::Header;
use crate::record::sample::DUMP_OVERFLOWS;
use crate::{ByteOrder, Codec, Malformed, RawRecord, RecordKind, Regs, Sample, SampleType};

/// Where a sample keeps its stack dump. Offsets count from the start of the record.
#[derive(Clone, Copy, Debug)]
pub struct DumpLayout<'a> {
    /// The index of the sample's event.
    pub event: usize,
    /// The sample's process.
    pub pid: i32,
    /// The sample's thread.
    pub tid: i32,
    /// The sample's user registers.
    pub regs: Regs<'a>,
    order: ByteOrder,
    start: usize,
    room: usize,
    record_size: usize,
}

impl Codec {
    /// Finds the stack dump of the record that starts with `head`, which need not be all of it.
    ///
    /// `Ok(None)` means that there is nothing to trim. [`Malformed::Incomplete`] means that `head`
    /// ends before the dump starts: try again with more.
    #[inline]
    pub fn locate_dump<'a>(&self, head: &'a [u8]) -> Result<Option<DumpLayout<'a>>, Malformed> {
        let order = self.byte_order();
        let Header { kind, misc, size } =
            Header::parse(order, head).ok_or(Malformed::Incomplete)?;
        if kind != RecordKind::SAMPLE {
            return Ok(None);
        }
        let too_short = Malformed::TooShort { kind, size };
        let (bytes, ran_out) = match head.get(..size) {
            Some(whole) => (whole, too_short),
            None => (head, Malformed::Incomplete),
        };
        let (event, attr) = match self.event_of(RawRecord { kind, misc, bytes }) {
            Err(Malformed::TooShort { .. }) => return Err(ran_out),
            result => result?,
        };
        if !attr.sample_type.contains(SampleType::STACK_USER) {
            return Ok(None);
        }
        let mut sample = Sample::default();
        let mut cursor = order.at(bytes, Header::SIZE);
        sample.parse_head(attr, &mut cursor).ok_or(ran_out)?;
        let room = cursor.u64().ok_or(ran_out)?;
        if room == 0 {
            return Ok(None);
        }
        let start = bytes.len() - cursor.rest.len();
        if room.saturating_add(start as u64 + 8) > size as u64 {
            return Err(too_short);
        }
        Ok(Some(DumpLayout {
            event,
            pid: sample.pid,
            tid: sample.tid,
            regs: sample.regs_user,
            order,
            start,
            room: room as usize,
            record_size: size,
        }))
    }
}

impl DumpLayout<'_> {
    /// The room reserved for the dump. The word after it says how many bytes were used.
    #[inline]
    pub fn room(&self) -> Range<usize> {
        self.start..self.start + self.room
    }

    /// How many bytes were used, given the word at `room().end`.
    #[inline]
    pub fn used(&self, word: [u8; 8]) -> Result<usize, Malformed> {
        let used = self.order.at(&word, 0).u64();
        let used = used.filter(|&used| used <= self.room as u64);
        Ok(used.ok_or(DUMP_OVERFLOWS)? as usize)
    }

    /// Appends the sample to `out` with only the first `keep` bytes of its dump.
    ///
    /// `keep` should not exceed [`used`](Self::used). `copy` must append the given range of the
    /// original record, and is called for ascending ranges.
    #[inline]
    pub fn append_trimmed(
        &self,
        keep: usize,
        out: &mut Vec<u8>,
        mut copy: impl FnMut(Range<usize>, &mut Vec<u8>),
    ) {
        let record = out.len();
        let keep = keep.min(self.room);
        let room = keep.next_multiple_of(8).min(self.room);
        copy(0..self.start + keep, out);
        out[record + self.start - 8..][..8].copy_from_slice(&self.order.bytes64(room as u64));
        let mut sink = self.order.sink(out);
        sink.zeros(room - keep);
        sink.u64_if(keep != 0, keep as u64);
        let tail = self.room().end + 8..self.record_size;
        if !tail.is_empty() {
            copy(tail, out);
        }
        let size = out.len() - record;
        Header::set_size(self.order, &mut out[record..], size as u16);
    }
}
