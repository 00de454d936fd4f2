//! Pipe mode, in which the header travels as records.

use std::collections::HashSet;
use std::io::{self, Write};

use crate::layout::{MAGIC, PIPE_HEADER_SIZE};
use crate::raw::append_record;
use crate::{Attr, Codec, Event, Feature, Features, Malformed, Record, RecordKind};

pub(super) struct PipeOutput {
    stream: Box<dyn Write + Send>,
    /// The features that the reader already has.
    sent: Features,
    pub(super) written: u64,
    /// Features that no record can hold.
    pub(super) omitted: Vec<Feature>,
}

impl PipeOutput {
    pub(super) fn create(
        stream: Box<dyn Write + Send>,
        events: &[Event],
        features: &Features,
    ) -> io::Result<Self> {
        let order = features.byte_order();
        let mut preamble = Vec::new();
        order
            .sink(&mut preamble)
            .words([MAGIC, PIPE_HEADER_SIZE][..].into());
        let attr_size = Attr::common_size(events);
        for event in events {
            append_record(order, (RecordKind::ATTR, 0), &mut preamble, |sink| {
                sink.bytes(&event.attr.to_bytes(order, attr_size));
                sink.words(event.ids[..].into());
                Ok(())
            })
            .map_err(|_| {
                Malformed::Invalid(
                    "a pipe holds about 8,000 ids per event; write to a file instead",
                )
            })?;
        }
        let mut output = Self {
            stream,
            sent: Features::new(order),
            written: 0,
            omitted: Vec::new(),
        };
        output.append(&preamble)?;
        output.send_features(features)?;
        Ok(output)
    }

    pub(super) fn append(&mut self, records: &[u8]) -> io::Result<()> {
        self.stream.write_all(records)?;
        self.written += records.len() as u64;
        self.stream.flush()
    }

    /// Sends what is new in `features`.
    pub(super) fn send_features(&mut self, features: &Features) -> io::Result<()> {
        let order = features.byte_order();
        let mut out = Vec::new();
        for (feature, body) in features.iter() {
            match feature {
                _ if self.sent.get(feature) == Some(body) => {}
                Feature::BUILD_ID => {
                    let mut sent: HashSet<_> = self.sent.build_ids().collect();
                    let codec = Codec::new(order, &[]);
                    for entry in features.build_ids().filter(|it| sent.insert(it.clone())) {
                        codec.encode(&Record::BuildId(entry), &mut out)?;
                    }
                }
                Feature::TRACING_DATA => {
                    let size = body.len().next_multiple_of(8);
                    append_record(order, (RecordKind::TRACING_DATA, 0), &mut out, |sink| {
                        sink.u32(size as u32);
                        Ok(())
                    })?;
                    order.sink(&mut out).fixed(body, size);
                }
                _ => {
                    let result = append_record(order, (RecordKind::FEATURE, 0), &mut out, |sink| {
                        sink.u64(feature.0.into());
                        sink.bytes(body);
                        Ok(())
                    });
                    // The attrs and the names have records of their own.
                    if result.is_err() && feature != Feature::EVENT_DESC {
                        self.omitted.push(feature);
                    }
                }
            }
        }
        self.sent = features.clone();
        self.append(&out)
    }
}
