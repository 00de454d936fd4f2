//! Cutting the input into records, inflated and trimmed.

use super::inflate::Inflater;
use super::input::Input;
use crate::raw::Header;
use crate::{Codec, Malformed, RawRecord, ReadError, limits};

/// Leaping costs a system call or two, which is about what copying this much does.
const WORTH_A_LEAP: usize = 4096;
/// A dump is mostly about as long as the last. One that is this much longer takes another read.
const SLACK: usize = 2048;

pub(super) enum Step {
    /// A record was appended. It, or the compressed record around it, is at this offset.
    Record(u64),
    /// The input ended after a whole record.
    End,
    /// The input ended within the record at this offset.
    Cut(u64),
}

pub(super) struct Stream {
    pub(super) input: Input,
    inflater: Option<Inflater>,
    compressed_at: u64,
    /// The part of a sample that was buffered before a leap.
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
            inflater: None,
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
        if let Some(inflater) = &mut self.inflater {
            let corrupt = |cause: Malformed| cause.at(self.compressed_at);
            if let Some(record) = inflater.next().map_err(corrupt)? {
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
                Step::Cut(offset)
            }
        };
        let buffered = self.input.peek(Header::SIZE)?;
        let Some(header) = Header::parse(order, buffered) else {
            let mid_record = self.inflater.as_ref().is_some_and(Inflater::is_mid_record);
            let is_clean = buffered.is_empty() && !mid_record;
            return Ok(if is_clean {
                Step::End
            } else {
                Step::Cut(offset)
            });
        };
        let Header { kind, size, .. } = header.checked().map_err(corrupt)?;
        if trim
            && buffered.len() + WORTH_A_LEAP < size
            && self.input.can_leap()
            && let Some(whole) = self.leap_over_dump(codec, size, out)?
        {
            return Ok(outcome(whole));
        }

        let Some(record) = self.input.peek(size)?.get(..size) else {
            return Ok(Step::Cut(offset));
        };
        let payload = header.payload_size(order, record);
        let payload = payload.ok_or(corrupt(Malformed::TooShort { kind, size }))?;
        limits::check("trace data", payload, limits::PAYLOAD, offset)?;
        append(codec, record, trim, out).map_err(corrupt)?;
        if kind.is_compressed() {
            let inflater = match &mut self.inflater {
                Some(inflater) => inflater,
                none => none.insert(Inflater::new(order)?),
            };
            let record = RawRecord::parse(order, record).map_err(corrupt)?;
            inflater.feed(record).map_err(corrupt)?;
            self.compressed_at = offset;
        }
        self.input.consume(size);
        Ok(outcome(self.input.take(payload, out)?))
    }

    /// Reads only the used part of a sample, and says whether it was whole. `None` leaves the
    /// record unread.
    fn leap_over_dump(
        &mut self,
        codec: &Codec,
        size: usize,
        out: &mut Vec<u8>,
    ) -> Result<Option<bool>, ReadError> {
        let (offset, input) = (self.input.offset(), &mut self.input);
        self.head.clear();
        self.head.extend_from_slice(input.peek(512)?);
        let Ok(Some(layout)) = codec.locate_dump(&self.head) else {
            return Ok(None);
        };
        let leap = layout.room().end;
        if leap <= self.head.len() || input.remaining() < size as u64 {
            return Ok(None);
        }
        input.leap(leap, self.last_used + SLACK);
        let tail = input.peek(size - leap)?.get(..size - leap);
        let Some(&word) = tail.and_then(<[u8]>::first_chunk) else {
            return Ok(Some(false));
        };
        let used = layout.used(word).map_err(|cause| cause.at(offset))?;
        self.last_used = used;
        let mut whole = Ok(true);
        layout.append_trimmed(used, out, |range, out| {
            if range.start > leap {
                return out
                    .extend_from_slice(&input.buffered()[range.start - leap..range.end - leap]);
            }
            let (known, end) = (self.head.len().min(range.end), out.len() + range.end);
            out.extend_from_slice(&self.head[..known]);
            whole = input
                .source
                .append(offset + known as u64, range.end - known, out);
            out.resize(end, 0);
        });
        input.consume(size - leap);
        Ok(Some(whole?))
    }
}
