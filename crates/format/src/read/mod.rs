//! Reading a recording.

mod decompress;
mod header;
mod input;
mod parts;
mod stream;

use std::collections::VecDeque;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::bytes::text_until_nul;
use crate::{
    Attr, ByteOrder, Codec, Event, EventUpdate, Feature, Features, Malformed, RawRecord, ReadError,
    Record, RecordKind as Kind, Warning, limits,
};
use input::{Input, Source};
use parts::Parts;
use stream::{Step, Stream};

/// Records that come before the first of the kernel's are held back, up to this many.
const MAX_LEADING_RECORDS: usize = 1 << 18;

/// Build id records may come compressed, so only so many are also kept as a feature. It is more
/// than the leading records can hold, and the later ones are delivered anyway.
const MAX_BUILD_ID_BYTES: usize = 2 * limits::EVENTS as usize;

/// Reads a recording in either mode and byte order, compressed or not.
///
/// Records come in file order; a [`Sorter`](crate::Sorter) puts them in time order. Every record
/// that is delivered decodes without an error.
pub struct Reader {
    stream: Stream,
    /// Read once `stream` has ended.
    parts: Parts,
    codec: Codec,
    features: Features,
    warnings: Vec<Warning>,
    /// Records that were read while looking for the events, with their offsets.
    leading: VecDeque<(u64, Vec<u8>)>,
    /// The bytes of attrs and of features that records have added.
    event_bytes: u64,
    feature_bytes: u64,
    is_pipe: bool,
    is_verbatim: bool,
    is_in_parts: bool,
    is_done: bool,
    /// An error that comes after the leading records.
    failure: Option<ReadError>,
    size: Option<u64>,
    /// Where the header says that the records end.
    data_end: Option<u64>,
    record_offset: u64,
}

impl Reader {
    /// Opens a file, or the directory that `perf record --threads` or `--kcore` writes.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, ReadError> {
        let (path, inner) = (path.as_ref(), path.as_ref().join("data"));
        if !inner.is_file() {
            return Self::from_file(File::open(path)?);
        }
        Self::with_parts(Source::File(File::open(inner)?), Parts::open(path)?)
    }

    /// Reads a regular file from its start, or a pipe or device as a stream.
    pub fn from_file(file: File) -> Result<Self, ReadError> {
        match file.metadata()?.file_type() {
            kind if kind.is_file() => Self::new(Source::File(file)),
            kind if kind.is_dir() => Err(ReadError::NotPerfData("it is a directory")),
            _ => Self::from_stream(file),
        }
    }

    /// Reads a stream. One in file mode is first read whole, within the [`limits`].
    pub fn from_stream(stream: impl Read + Send + 'static) -> Result<Self, ReadError> {
        Self::new(Source::Stream(Box::new(stream)))
    }

    /// Reads a recording that is in memory.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, ReadError> {
        Self::new(Source::Memory(bytes))
    }

    fn new(source: Source) -> Result<Self, ReadError> {
        Self::with_parts(source, Parts::default())
    }

    fn with_parts(mut source: Source, parts: Parts) -> Result<Self, ReadError> {
        let preamble = header::read(&mut source)?;
        let mut reader = Self {
            size: source.size()?,
            stream: Stream::new(Input::new(
                source,
                preamble.data.offset,
                preamble.data.end(),
            )),
            codec: Codec::new(preamble.features.byte_order(), &preamble.events),
            parts,
            features: preamble.features,
            warnings: preamble.warnings,
            leading: VecDeque::new(),
            event_bytes: 0,
            feature_bytes: 0,
            is_pipe: preamble.is_pipe,
            is_verbatim: false,
            is_in_parts: false,
            is_done: false,
            failure: None,
            data_end: preamble.is_sized.then_some(preamble.data.end()),
            record_offset: 0,
        };
        if reader.parts.is_empty() && reader.features.number(Feature::DIR_FORMAT) > Some(0) {
            reader.warnings.push(Warning::PartOfDirectory);
        }
        reader.failure = reader.read_leading().err();
        if reader.events().is_empty() {
            let none = Malformed::Invalid("the recording declares no event");
            return Err(reader.failure.unwrap_or(none.at(reader.record_offset)));
        }
        reader.name_events();
        Ok(reader)
    }

    /// Reads up to the first record that needs the events, since a pipe declares them in records.
    fn read_leading(&mut self) -> Result<(), ReadError> {
        let mut held = 0;
        while self.leading.len() < MAX_LEADING_RECORDS && held < limits::EVENTS {
            let mut record = Vec::new();
            let Some(kind) = self.read_checked(false, &mut record)? else {
                break;
            };
            let raw = self.parse(&record)?;
            self.update_events(raw)?;
            // These have limits of their own, and the events are not known without them.
            if !kind.is_never_compressed() || kind == Kind::AUXTRACE {
                held += record.len() as u64;
            }
            self.leading.push_back((self.record_offset, record));
            if kind.is_from_kernel() || matches!(kind, Kind::FINISHED_INIT | Kind::FINISHED_ROUND) {
                break;
            }
        }
        Ok(())
    }

    fn update_events(&mut self, raw: RawRecord<'_>) -> Result<(), ReadError> {
        let (order, offset) = (self.byte_order(), self.record_offset);
        if matches!(raw.kind, Kind::ATTR | Kind::EVENT_TYPE) {
            // Naming by type walks all events, so it is charged for each.
            self.event_bytes += (raw.bytes.len() + self.events().len() / 16) as u64;
            limits::check("attrs and ids", self.event_bytes, limits::EVENTS, offset)?;
        }
        if raw.kind == Kind::ATTR {
            let (attr, ids) = Attr::stated_size(order, raw.body())
                .and_then(|size| raw.body().split_at_checked(size))
                .ok_or(raw.too_short().at(offset))?;
            self.codec.push(Event::from_bytes(order, attr, ids));
        } else if raw.kind == Kind::EVENT_TYPE {
            let mut body = order.at(raw.body(), 0);
            let config = body.u64();
            let mut events = self.codec.events().iter();
            if let Some(index) =
                events.position(|it| it.name.is_empty() && Some(it.attr.config) == config)
            {
                self.codec.rename(index, text_until_nul(body.rest));
            }
        } else if let Some((id, name)) = self.name_update(raw) {
            let only = (self.events().len() == 1).then_some(0);
            if let Some(index) = self.codec.event_with_id(id).or(only) {
                self.codec.rename(index, name);
            }
        }
        Ok(())
    }

    fn name_update(&self, raw: RawRecord<'_>) -> Option<(u64, String)> {
        match self.codec.decode(raw) {
            Ok(Record::EventUpdate {
                id,
                update: EventUpdate::Name(name),
            }) => Some((id, name)),
            _ => None,
        }
    }

    fn name_events(&mut self) {
        let mut described = self.features.event_names().unwrap_or_default().into_iter();
        for index in 0..self.events().len() {
            let name = described.next().filter(|name| !name.is_empty());
            let event = &self.events()[index];
            if event.name.is_empty() {
                let name = name.unwrap_or_else(|| event.attr.generic_name());
                self.codec.rename(index, name);
            }
        }
    }

    fn update_features(&mut self, raw: RawRecord<'_>, record: Record<'_>) -> Result<(), ReadError> {
        self.feature_bytes += raw.bytes.len() as u64;
        let offset = self.record_offset;
        limits::check(
            "header features",
            self.feature_bytes,
            limits::FEATURES,
            offset,
        )?;
        let build_id_bytes = self.features.get(Feature::BUILD_ID).map_or(0, <[u8]>::len);
        match record {
            Record::BuildId(entry) if build_id_bytes < MAX_BUILD_ID_BYTES => {
                self.features.add_build_id(&entry);
            }
            Record::Other(other) if raw.kind == Kind::TRACING_DATA => {
                self.features
                    .set(Feature::TRACING_DATA, other.payload.to_vec());
            }
            Record::Other(other) if raw.kind == Kind::FEATURE => {
                let mut body = self.byte_order().at(other.body, 0);
                let number = body.u64().and_then(|number| u8::try_from(number).ok());
                // perf ends the list with an empty feature, numbered one past its own last.
                let is_real = |&it: &Feature| !body.rest.is_empty() || it <= Feature::STAT;
                if let Some(feature) = number.map(Feature).filter(is_real) {
                    self.features.set(feature, body.rest.to_vec());
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn parse<'a>(&self, record: &'a [u8]) -> Result<RawRecord<'a>, ReadError> {
        RawRecord::parse(self.byte_order(), record).map_err(|cause| cause.at(self.record_offset))
    }

    /// Appends the next record of any type, having made sure that it decodes.
    fn read_checked(&mut self, trim: bool, out: &mut Vec<u8>) -> Result<Option<Kind>, ReadError> {
        if self.is_done {
            return Ok(None);
        }
        let start = out.len();
        let result = self.read_next(trim, out).and_then(|offset| {
            let Some(offset) = offset else {
                return Ok(None);
            };
            self.record_offset = offset;
            let raw = self.parse(&out[start..])?;
            let record = self.codec.decode(raw).map_err(|cause| cause.at(offset))?;
            if matches!(
                raw.kind,
                Kind::BUILD_ID | Kind::TRACING_DATA | Kind::FEATURE
            ) {
                self.update_features(raw, record)?;
            }
            Ok(Some(raw.kind))
        });
        if !matches!(result, Ok(Some(_))) {
            out.truncate(start);
            self.is_done = true;
        }
        result
    }

    /// Appends the next record, and returns its offset.
    fn read_next(&mut self, trim: bool, out: &mut Vec<u8>) -> Result<Option<u64>, ReadError> {
        if !self.is_in_parts {
            let start = out.len();
            match self.stream.next(&self.codec, trim, out)? {
                Step::Record(offset) => return Ok(Some(offset)),
                step => self.end(step)?,
            }
            out.truncate(start);
            self.is_in_parts = true;
        }
        match self.parts.next(&self.codec, trim, out)? {
            Step::Record(offset) => return Ok(Some(offset)),
            Step::Truncated(offset) => self.warnings.push(Warning::Truncated { offset }),
            Step::End => {}
        }
        Ok(None)
    }

    /// Gives the warning or error, if any, for how the main file's records ended.
    fn end(&mut self, step: Step) -> Result<(), ReadError> {
        let input = &self.stream.input;
        let size_now = input.source.size()?;
        let is_unfinished = self.warnings.contains(&Warning::Unfinished);
        let is_all_there = self.data_end.is_some_and(|end| Some(end) <= size_now);
        match step {
            Step::Truncated(offset) if is_all_there && !is_unfinished => {
                return Err(Malformed::Invalid("a record runs past the end of the data").at(offset));
            }
            Step::Truncated(offset) => self.warnings.push(Warning::Truncated { offset }),
            _ if self.data_end.is_some_and(|end| input.offset() < end) => {
                let offset = input.offset();
                self.warnings.push(Warning::Truncated { offset });
            }
            _ => {}
        }
        if is_unfinished && size_now > self.size {
            self.warnings.push(Warning::Growing);
        }
        Ok(())
    }

    /// Delivers records as they are stored: samples keep their padding, and compressed records
    /// and those that make up a pipe's header are delivered too.
    pub fn verbatim(mut self) -> Self {
        self.is_verbatim = true;
        self
    }

    /// Appends the next record to `out`, or returns false at the end. After an error it is at the
    /// end.
    ///
    /// Stack dumps are cut to the bytes that were used. What [`events`](Self::events) and
    /// [`features`](Self::features) tell is not repeated as records.
    pub fn read_into(&mut self, out: &mut Vec<u8>) -> Result<bool, ReadError> {
        let trim = !self.is_verbatim;
        while let Some((offset, record)) = self.leading.pop_front() {
            self.record_offset = offset;
            let raw = self.parse(&record)?;
            let is_metadata = is_header(raw.kind) || raw.kind == Kind::BUILD_ID;
            if self.is_verbatim || !(is_metadata || self.name_update(raw).is_some()) {
                stream::append(&self.codec, &record, trim, out)
                    .map_err(|cause| cause.at(offset))?;
                return Ok(true);
            }
        }
        if let Some(error) = self.failure.take() {
            self.is_done = true;
            return Err(error);
        }
        let start = out.len();
        while let Some(kind) = self.read_checked(trim, out)? {
            if kind != Kind::ATTR && (self.is_verbatim || !is_header(kind)) {
                return Ok(true);
            }
            out.truncate(start);
            if kind == Kind::ATTR {
                self.is_done = true;
                return Err(ReadError::Unsupported(
                    "this stream declares an event after its records have begun; have perf write \
                     a file instead of a pipe",
                ));
            }
        }
        Ok(false)
    }

    /// The codec for the records.
    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    /// The events, each with a name.
    pub fn events(&self) -> &[Event] {
        self.codec.events()
    }

    /// The header features. A pipe may add more, such as build ids, up to its end.
    pub fn features(&self) -> &Features {
        &self.features
    }

    /// The byte order of the records.
    pub fn byte_order(&self) -> ByteOrder {
        self.codec.byte_order()
    }

    /// Whether the recording is in pipe mode, wherever it is stored.
    pub fn is_pipe(&self) -> bool {
        self.is_pipe
    }

    /// What is missing from the recording. The list is complete once the end is reached.
    pub fn warnings(&self) -> &[Warning] {
        &self.warnings
    }

    /// How far into the input reading has come, in bytes.
    pub fn position(&self) -> u64 {
        self.stream.input.offset() + self.parts.position
    }

    /// The size of the input, unless it is a stream.
    pub fn size(&self) -> Option<u64> {
        Some(self.size?.saturating_add(self.parts.size))
    }

    /// The offset of the record last delivered, or of the compressed record that held its end.
    pub fn record_offset(&self) -> u64 {
        self.record_offset
    }
}

/// Whether a record is about the file, not the recording.
fn is_header(kind: Kind) -> bool {
    kind.is_compressed()
        || matches!(
            kind,
            Kind::ATTR | Kind::EVENT_TYPE | Kind::TRACING_DATA | Kind::FEATURE
        )
}
