//! Between bytes and [`Record`]s, for one list of events.

use std::collections::BTreeMap;

use crate::raw::{Header, append_record};
use crate::record::{kernel_body, tool_body};
use crate::{
    Attr, ByteOrder, Event, Malformed, Other, RawRecord, Record, RecordKind, Sample,
    SampleType as Has, Trailer,
};

/// Decodes and encodes the records of a recording, whose layout depends on its events.
///
/// A record decoded by one codec can be encoded by another whose events have the same indices:
/// the encoder writes just the fields that its own attr asks for.
#[derive(Clone, Debug)]
pub struct Codec {
    order: ByteOrder,
    events: Vec<Event>,
    /// Not hashed, since a file could choose ids that collide.
    by_id: BTreeMap<u64, usize>,
    /// Where a sample's id is, from its start, if ids are needed to tell events apart.
    sample_id_at: Option<usize>,
    /// Where a trailer's id is, from the record's end.
    trailer_id_at: Option<usize>,
}

/// The bytes that `among` take up in a record that has `fields`, at a word each.
#[inline]
fn size_of_fields(fields: Has, among: Has) -> usize {
    (fields & among).bits().count_ones() as usize * 8
}

fn id_position(fields: Has, before_id: Has) -> Option<usize> {
    if fields.contains(Has::IDENTIFIER) {
        return Some(8);
    }
    let position = 8 + size_of_fields(fields, before_id);
    fields.contains(Has::ID).then_some(position)
}

impl Codec {
    /// A codec for records of `events` in `order`.
    pub fn new(order: ByteOrder, events: &[Event]) -> Self {
        let mut codec = Self {
            order,
            events: Vec::new(),
            by_id: BTreeMap::new(),
            sample_id_at: None,
            trailer_id_at: None,
        };
        events.iter().for_each(|event| codec.push(event.clone()));
        codec
    }

    pub(crate) fn push(&mut self, event: Event) {
        let index = self.events.len();
        self.by_id.extend(event.ids.iter().map(|&id| (id, index)));
        self.events.push(event);
        if index == 1 {
            // The format demands that all events keep their id in the same place.
            let attr = &self.events[0].attr;
            self.sample_id_at =
                id_position(attr.sample_type, Has::IP | Has::TID | Has::TIME | Has::ADDR);
            self.trailer_id_at = id_position(Trailer::fields(attr), Has::STREAM_ID | Has::CPU);
        }
    }

    pub(crate) fn rename(&mut self, index: usize, name: String) {
        self.events[index].name = name;
    }

    /// The byte order of the records.
    #[inline]
    pub fn byte_order(&self) -> ByteOrder {
        self.order
    }

    /// The events.
    #[inline]
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    /// The index of the event that has `id`.
    #[inline]
    pub fn event_with_id(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The index of the event that a kernel record belongs to, without decoding the rest.
    #[inline]
    pub fn event_index(&self, raw: RawRecord<'_>) -> Option<usize> {
        let event = raw.kind.is_from_kernel().then(|| self.event_of(raw))?;
        Some(event.ok()?.0)
    }

    /// A record's time, without decoding the rest.
    ///
    /// `None` for those that take effect at once: tool records, records whose event stores no
    /// time, and those stamped 0 or `u64::MAX`.
    #[inline]
    pub fn time(&self, raw: RawRecord<'_>) -> Option<u64> {
        let attr = &self.events[self.event_index(raw)?].attr;
        let (fields, at) = if raw.kind == RecordKind::SAMPLE {
            let before = size_of_fields(attr.sample_type, Has::IDENTIFIER | Has::IP | Has::TID);
            (attr.sample_type, before)
        } else {
            let fields = Trailer::fields(attr);
            let from_end = size_of_fields(fields, !Has::TID);
            (fields, raw.body().len().checked_sub(from_end)?)
        };
        let time = self
            .order
            .at(raw.body(), at)
            .u64_if(fields.contains(Has::TIME));
        time.filter(|&time| time != 0 && time != u64::MAX)
    }

    #[inline]
    pub(crate) fn event_of(&self, raw: RawRecord<'_>) -> Result<(usize, &Attr), Malformed> {
        let id_at = |at| self.order.at(raw.bytes, at).u64();
        let index = if raw.kind != RecordKind::SAMPLE {
            // Tools write these with a zeroed trailer, or with whatever was in their buffer.
            self.trailer_id_at
                .and_then(|from_end| id_at(raw.bytes.len().checked_sub(from_end)?))
                .and_then(|id| self.event_with_id(id))
                .unwrap_or(0)
        } else if let Some(at) = self.sample_id_at {
            let id = id_at(at).ok_or(raw.too_short())?;
            let index = self.event_with_id(id).or((id == 0).then_some(0));
            index.ok_or(Malformed::UnknownId(id))?
        } else {
            0
        };
        Ok((index, &self.event(index)?.attr))
    }

    #[inline]
    fn event(&self, index: usize) -> Result<&Event, Malformed> {
        self.events.get(index).ok_or(Malformed::UnknownEvent(index))
    }

    /// Decodes any record.
    #[inline]
    pub fn decode<'a>(&self, raw: RawRecord<'a>) -> Result<Record<'a>, Malformed> {
        if raw.kind == RecordKind::SAMPLE {
            self.decode_sample(raw).map(Record::Sample)
        } else if raw.kind.is_from_kernel() {
            self.decode_kernel(raw, self.event_of(raw)?)
        } else {
            self.decode_tool(raw)
        }
    }

    /// Decodes a record that is known to be a sample.
    #[inline]
    pub fn decode_sample<'a>(&self, raw: RawRecord<'a>) -> Result<Sample<'a>, Malformed> {
        Sample::parse(raw, self.event_of(raw)?, self.order.at(raw.body(), 0))
    }

    fn decode_kernel<'a>(
        &self,
        raw: RawRecord<'a>,
        (event, attr): (usize, &Attr),
    ) -> Result<Record<'a>, Malformed> {
        let with_trailer = |fields| {
            let body = raw.body();
            let (body, trailer) =
                body.split_at(body.len().checked_sub(size_of_fields(fields, fields))?);
            let trailer = Trailer::parse(event, fields, self.order.at(trailer, 0))?;
            kernel_body::parse(raw.kind, raw.misc, self.order.at(body, 0), trailer)
        };
        // Some tools leave the trailer off the records that they make up.
        with_trailer(Trailer::fields(attr))
            .or_else(|| with_trailer(Has::empty()))
            .ok_or(raw.too_short())
    }

    fn decode_tool<'a>(&self, raw: RawRecord<'a>) -> Result<Record<'a>, Malformed> {
        let RawRecord { kind, misc, bytes } = raw;
        let (body, payload) = Header::parse(self.order, bytes)
            .and_then(|header| {
                raw.body()
                    .split_at_checked(header.size.checked_sub(Header::SIZE)?)
            })
            .ok_or(raw.too_short())?;
        let other = Other {
            kind,
            misc,
            body,
            trailer: None,
            payload,
        };
        Ok(tool_body::parse(kind, misc, self.order.at(body, 0)).unwrap_or(Record::Other(other)))
    }

    /// Appends `record` to `out`. On failure `out` is as it was.
    pub fn encode(&self, record: &Record<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        if let Record::Sample(sample) = record {
            return self.encode_sample(sample, out);
        }
        append_record(self.order, record.header(), out, |sink| {
            let Some(trailer) = record.trailer() else {
                return tool_body::write(record, sink);
            };
            let (attr, id) = self.attr_and_id(trailer.event, trailer.id)?;
            kernel_body::write(record, sink);
            trailer.write(Trailer::fields(attr), id, sink);
            Ok(())
        })?;
        if let Record::Other(other) = record {
            out.extend_from_slice(other.payload);
        }
        Ok(())
    }

    /// Appends `sample` to `out`. On failure `out` is as it was.
    #[inline]
    pub fn encode_sample(&self, sample: &Sample<'_>, out: &mut Vec<u8>) -> Result<(), Malformed> {
        let (attr, id) = self.attr_and_id(sample.event, sample.id)?;
        append_record(self.order, (RecordKind::SAMPLE, sample.misc), out, |sink| {
            sample.write(attr, id, sink)
        })
    }

    /// Readers take id 0 for the first event, so the others need a real one.
    #[inline]
    fn attr_and_id(&self, index: usize, id: u64) -> Result<(&Attr, u64), Malformed> {
        let event = self.event(index)?;
        let stand_in = event.ids.first().filter(|_| id == 0 && index != 0);
        Ok((&event.attr, stand_in.copied().unwrap_or(id)))
    }
}
