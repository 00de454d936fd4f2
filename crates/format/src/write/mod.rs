//! Writing a recording.

mod compress;
mod file;
mod pipe;

use std::fs::File;
use std::io::{self, Write};

use crate::layout::Section;
use crate::{
    ByteOrder, Codec, Event, EventUpdate, Feature, Features, Malformed, RawRecord, Record,
    RecordKind,
};
use compress::Compressor;
use file::FileOutput;
use pipe::PipeOutput;

const BUFFER_SIZE: usize = 512 << 10;

/// How to write a recording.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct WriteOptions {
    /// The zstd level, from 1 to 22, if the records are to be compressed.
    pub compression: Option<i32>,
}

impl WriteOptions {
    /// Sets [`compression`](Self::compression).
    pub fn with_compression(mut self, level: Option<i32>) -> Self {
        self.compression = level;
        self
    }
}

/// What [`Writer::finish`] wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Written {
    /// The size of the recording.
    pub bytes: u64,
    /// Features that were left out of a pipe, which holds at most 64 KiB of each.
    pub omitted: Vec<Feature>,
}

enum Output {
    File(FileOutput),
    Pipe(PipeOutput),
}

/// Writes a recording, in the byte order of its [`Features`].
///
/// A file is valid after every call, even one that fails: it holds whole records up to some point.
///
/// For the sake of older perf, attrs are made [portable](crate::Attr::portable), and FINISHED_INIT,
/// which no reader needs and at which perf 5.10 gives up, is left out.
///
/// Once a write has failed, all later ones do. Dropping the writer loses what is still buffered.
pub struct Writer {
    output: Output,
    codec: Codec,
    compressor: Option<Compressor>,
    buffer: Vec<u8>,
    scratch: Vec<u8>,
    aux_index: Vec<Section>,
    failure: Option<io::Error>,
}

impl Writer {
    /// Replaces the content of `file` with a recording in file mode.
    ///
    /// `features` are those known so far. They must include TRACING_DATA if an event is a
    /// tracepoint, and they survive if the writer never finishes.
    pub fn to_file(
        file: File,
        events: &[Event],
        features: &Features,
        options: WriteOptions,
    ) -> io::Result<Self> {
        Self::new(events, features, options, |events, features| {
            FileOutput::create(file, events, features).map(Output::File)
        })
    }

    /// Starts a recording in pipe mode. `features` are as for [`to_file`](Self::to_file).
    pub fn to_pipe(
        stream: impl Write + Send + 'static,
        events: &[Event],
        features: &Features,
        options: WriteOptions,
    ) -> io::Result<Self> {
        Self::new(events, features, options, |events, features| {
            PipeOutput::create(Box::new(stream), events, features).map(Output::Pipe)
        })
    }

    fn new(
        events: &[Event],
        features: &Features,
        options: WriteOptions,
        create: impl FnOnce(&[Event], &Features) -> io::Result<Output>,
    ) -> io::Result<Self> {
        let order = features.byte_order();
        let compressor = options
            .compression
            .map(|level| Compressor::new(order, level));
        let compressor = compressor.transpose()?;
        let events = &mut events.to_vec()[..];
        events
            .iter_mut()
            .for_each(|event| event.attr = event.attr.portable());
        let codec = Codec::new(order, events);
        let mut buffer = Vec::new();
        // An unfinished file has no EVENT_DESC. These also keep the data from being empty, which
        // perf takes for a crash.
        for event in &*events {
            if let Some(id) = event
                .ids
                .first()
                .copied()
                .or((events.len() == 1).then_some(0))
            {
                let update = EventUpdate::Name(event.name.clone());
                codec.encode(&Record::EventUpdate { id, update }, &mut buffer)?;
            }
        }
        let mut writer = Self {
            output: create(
                events,
                &describe_file(features, events, compressor.as_ref()),
            )?,
            codec,
            compressor,
            buffer,
            scratch: Vec::new(),
            aux_index: Vec::new(),
            failure: None,
        };
        writer.checkpoint()?;
        Ok(writer)
    }

    /// The codec for the records that this writer takes.
    pub fn codec(&self) -> &Codec {
        &self.codec
    }

    /// Adds any number of whole records that lie back to back.
    pub fn write(&mut self, mut records: &[u8]) -> io::Result<()> {
        self.check()?;
        while !records.is_empty() {
            let raw = RawRecord::parse(self.codec.byte_order(), records)?;
            records = &records[raw.bytes.len()..];
            if raw.kind.is_compressed() {
                return Err(
                    Malformed::Invalid("records must be decompressed before writing").into(),
                );
            }
            match &mut self.compressor {
                _ if raw.kind == RecordKind::FINISHED_INIT => {}
                Some(compressor) if !raw.kind.is_never_compressed() => {
                    compressor.push(raw.bytes, &mut self.buffer)?
                }
                _ => self.write_uncompressed(raw)?,
            }
            if self.buffer.len() >= BUFFER_SIZE {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn write_uncompressed(&mut self, raw: RawRecord<'_>) -> io::Result<()> {
        if let Some(compressor) = &mut self.compressor {
            compressor.flush(&mut self.buffer)?;
        }
        if raw.kind == RecordKind::AUXTRACE {
            let size = self.codec.byte_order().at(raw.bytes, 6).u16();
            self.aux_index.push(Section {
                offset: self.bytes_written(),
                size: size.unwrap_or_default().into(),
            });
        }
        self.buffer.try_reserve(raw.bytes.len())?;
        self.buffer.extend_from_slice(raw.bytes);
        Ok(())
    }

    /// Encodes and adds a record.
    pub fn write_record(&mut self, record: &Record<'_>) -> io::Result<()> {
        let mut bytes = std::mem::take(&mut self.scratch);
        bytes.clear();
        self.codec.encode(record, &mut bytes)?;
        let result = self.write(&bytes);
        self.scratch = bytes;
        result
    }

    /// Promises that nothing from here on is older than anything before the previous such call.
    pub fn finish_round(&mut self) -> io::Result<()> {
        self.write_record(&Record::FinishedRound)
    }

    /// Writes out everything so far, so that perf can read it now, or after this process is killed.
    pub fn checkpoint(&mut self) -> io::Result<()> {
        self.check()?;
        if let Some(compressor) = &mut self.compressor {
            compressor.flush(&mut self.buffer)?;
        }
        self.flush()
    }

    fn check(&self) -> io::Result<()> {
        self.failure
            .as_ref()
            .map_or(Ok(()), |error| Err(copy_of(error)))
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.buffer.is_empty() {
            return Ok(());
        }
        let result = match &mut self.output {
            Output::File(file) => file.append(&mut self.buffer),
            Output::Pipe(pipe) => pipe.append(&self.buffer),
        };
        self.buffer.clear();
        self.failure = result.err();
        self.check()
    }

    /// The size of the recording so far, but for up to 64 KiB that wait to be compressed.
    pub fn bytes_written(&self) -> u64 {
        let flushed = match &self.output {
            Output::File(file) => file.data_end(),
            Output::Pipe(pipe) => pipe.written,
        };
        flushed + self.buffer.len() as u64
    }

    /// Ends the recording. `features` are all of them, those given at the start included.
    pub fn finish(mut self, features: &Features) -> io::Result<Written> {
        self.checkpoint()?;
        if features.byte_order() != self.codec.byte_order() {
            return Err(Malformed::Invalid("the features are in another byte order").into());
        }
        let mut features = describe_file(features, self.codec.events(), self.compressor.as_ref());
        match self.output {
            Output::File(mut file) => {
                if !self.aux_index.is_empty() {
                    let mut sink = features.write(Feature::AUXTRACE);
                    sink.u64(self.aux_index.len() as u64);
                    self.aux_index
                        .iter()
                        .for_each(|entry| entry.write(&mut sink));
                }
                Ok(Written {
                    bytes: file.finish(&features)?,
                    omitted: Vec::new(),
                })
            }
            Output::Pipe(mut pipe) => {
                // Only its ratio has changed, and the reader is already decompressing.
                features.remove(Feature::COMPRESSED);
                pipe.send_features(&features)?;
                Ok(Written {
                    bytes: pipe.written,
                    omitted: pipe.omitted,
                })
            }
        }
    }
}

fn copy_of(error: &io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::new(error.kind(), error.to_string()),
    }
}

/// Replaces the features that describe the file itself, and so cannot be carried over.
fn describe_file(
    features: &Features,
    events: &[Event],
    compressor: Option<&Compressor>,
) -> Features {
    let mut features = features.clone();
    features.set_events(events);
    features.remove(Feature::DIR_FORMAT);
    features.remove(Feature::COMPRESSED);
    if let Some(compressor) = compressor {
        compressor.describe(&mut features);
    }
    // An empty index still tells perf to look for trace data.
    if features.get(Feature::AUXTRACE).is_some() {
        features.set_number(Feature::AUXTRACE, 0);
    }
    // Without it, perf discards all features of a file in the other byte order.
    if features.byte_order() == ByteOrder::Big && features.get(Feature::HOSTNAME).is_none() {
        features.set_text(Feature::HOSTNAME, "");
    }
    features
}
