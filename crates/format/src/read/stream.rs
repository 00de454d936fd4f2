//! Splits the input into records, decompressed and trimmed.

use super::decompress::Decompressor;
use super::input::Input;
use crate::raw::Header;
use crate::{Codec, Malformed, RawRecord, ReadError, limits};

/// Skipping costs a system call or two, which is about what copying this much does.
const MIN_SKIP_BYTES: usize = 4096;
/// A dump is mostly about as long as the last. One that is this much longer takes another read.
const READ_MARGIN: usize = 2048;

pub(super) enum Step {
    /// A record was appended. It, or the compressed record around it, is at this offset.
    Record(u64),
    /// The input ended after a whole record.
    End,
    /// The input ended within the record at this offset.
    Truncated(u64),
}

pub(super) struct Stream {
    pub(super) input: Input,
    decompressor: Option<Decompressor>,
    compressed_at: u64,
    /// The part of a sample that was buffered before a skip.
    head: Vec<u8>,
    /// How much of the last dump was used.
    last_used: usize,
}

/// Appends a whole record, without the unused part of its stack dump if `trim`.
pub(super) fn append(
    codec: &Codec,
    record: &[u8],
    trim: bool,
    out: &mut Vec<u8>,
) -> Result<(), Malformed> {
    match if trim {
        codec.locate_dump(record)?
    } else {
        None
    } {
        None => out.extend_from_slice(record),
        Some(layout) => {
            let word = record[layout.room().end..].first_chunk();
            let used = layout.used(*word.ok_or(Malformed::Incomplete)?)?;
            layout.append_trimmed(used, out, |range, out| {
                out.extend_from_slice(&record[range])
            });
        }
    }
    Ok(())
}

impl Stream {
    pub(super) fn new(input: Input) -> Self {
        Self {
            input,
            decompressor: None,
            compressed_at: 0,
            head: Vec::new(),
            last_used: 0,
        }
    }

    /// Appends the next record. A compressed record comes first, then those inside it.
    /// Unless the result is a record, `out` may have gained a part of one.
    pub(super) fn next(
        &mut self,
        codec: &Codec,
        trim: bool,
        out: &mut Vec<u8>,
    ) -> Result<Step, ReadError> {
        if let Some(decompressor) = &mut self.decompressor {
            let corrupt = |cause: Malformed| cause.at(self.compressed_at);
            if let Some(record) = decompressor.next().map_err(corrupt)? {
                append(codec, record, trim, out).map_err(corrupt)?;
                return Ok(Step::Record(self.compressed_at));
            }
        }

        let (order, offset) = (codec.byte_order(), self.input.offset());
        let corrupt = |cause: Malformed| cause.at(offset);
        let outcome = |whole| {
            if whole {
                Step::Record(offset)
            } else {
                Step::Truncated(offset)
            }
        };
        let buffered = self.input.peek(Header::SIZE)?;
        let Some(header) = Header::parse(order, buffered) else {
            let mid_record = self
                .decompressor
                .as_ref()
                .is_some_and(Decompressor::is_mid_record);
            let is_clean = buffered.is_empty() && !mid_record;
            return Ok(if is_clean {
                Step::End
            } else {
                Step::Truncated(offset)
            });
        };
        let Header { kind, size, .. } = header.checked().map_err(corrupt)?;
        if trim
            && buffered.len() + MIN_SKIP_BYTES < size
            && self.input.can_skip()
            && let Some(whole) = self.read_trimmed_sample(codec, size, out)?
        {
            return Ok(outcome(whole));
        }

        let Some(record) = self.input.peek(size)?.get(..size) else {
            return Ok(Step::Truncated(offset));
        };
        let payload = header.payload_size(order, record);
        let payload = payload.ok_or(corrupt(Malformed::TooShort { kind, size }))?;
        limits::check("trace data", payload, limits::PAYLOAD, offset)?;
        let start = out.len();
        append(codec, record, trim, out).map_err(corrupt)?;
        if kind.is_compressed() {
            let decompressor = match &mut self.decompressor {
                Some(decompressor) => decompressor,
                none => none.insert(Decompressor::new(order)?),
            };
            let record = RawRecord::parse(order, record).map_err(corrupt)?;
            decompressor.feed(record).map_err(corrupt)?;
            self.compressed_at = offset;
        }
        // Long reads may always end near the end of a record, and so never give way to skipping.
        let kept = out.len() - start;
        if kept + 2 * MIN_SKIP_BYTES < size && self.input.can_skip() {
            self.input.expect(kept + READ_MARGIN);
        }
        self.input.consume(size);
        Ok(outcome(self.input.take(payload, out)?))
    }

    /// Reads only the used part of a sample, and says whether it was whole. `None` leaves the
    /// record unread.
    fn read_trimmed_sample(
        &mut self,
        codec: &Codec,
        size: usize,
        out: &mut Vec<u8>,
    ) -> Result<Option<bool>, ReadError> {
        let (offset, input) = (self.input.offset(), &mut self.input);
        // The buffer is about to be refilled, and what it holds of the dump is needed afterwards.
        self.head.clear();
        self.head.extend_from_slice(input.peek(512)?);
        let Ok(Some(layout)) = codec.locate_dump(&self.head) else {
            return Ok(None);
        };
        let dump_end = layout.room().end;
        if dump_end <= self.head.len() || input.remaining() < size as u64 {
            return Ok(None);
        }
        input.skip(dump_end, self.last_used + READ_MARGIN);
        let tail = input.peek(size - dump_end)?.get(..size - dump_end);
        let Some(&word) = tail.and_then(<[u8]>::first_chunk) else {
            return Ok(Some(false));
        };
        let used = layout.used(word).map_err(|cause| cause.at(offset))?;
        self.last_used = used;
        let mut whole = Ok(true);
        layout.append_trimmed(used, out, |range, out| {
            if range.start > dump_end {
                return out.extend_from_slice(
                    &input.buffered()[range.start - dump_end..range.end - dump_end],
                );
            }
            let (known, end) = (self.head.len().min(range.end), out.len() + range.end);
            out.extend_from_slice(&self.head[..known]);
            whole = input
                .source
                .append(offset + known as u64, range.end - known, out);
            out.resize(end, 0);
        });
        input.consume(size - dump_end);
        Ok(Some(whole?))
    }
}
