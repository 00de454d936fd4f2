//! The library through its public interface, on constructed recordings.

mod cpu_map;
mod damage;
mod files;
mod layouts;
mod round_trip;
mod sorter;

use std::io::{Cursor, Read, Seek};

use prec_format::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const ORDERS: [ByteOrder; 2] = [ByteOrder::Little, ByteOrder::Big];

fn cases(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn event(name: &str, id: u64, more: SampleType) -> Event {
    let attr = Attr {
        kind: Attr::SOFTWARE,
        sample_type: SampleType::IDENTIFIER | SampleType::TID | SampleType::TIME | more,
        flags: AttrFlags::SAMPLE_ID_ALL,
        ..Attr::default()
    };
    Event {
        attr,
        ids: vec![id],
        name: name.into(),
    }
}

fn encode(codec: &Codec, record: &Record<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec.encode(record, &mut bytes).unwrap();
    bytes
}

fn decode<'a>(codec: &Codec, bytes: &'a [u8]) -> Record<'a> {
    codec
        .decode(RawRecord::parse(codec.byte_order(), bytes).unwrap())
        .unwrap()
}

fn sample_at(time: u64) -> Record<'static> {
    Record::Sample(Sample {
        time,
        ..Sample::default()
    })
}

/// A little-endian record with this body.
fn record(kind: RecordKind, body: &[u8]) -> Vec<u8> {
    let size = (8 + body.len() as u16).to_le_bytes();
    [&kind.0.to_le_bytes()[..], &[0, 0], &size, body].concat()
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

#[derive(Clone, Copy, Debug)]
struct Form {
    pipe: bool,
    zstd: bool,
}

const FILE: Form = Form {
    pipe: false,
    zstd: false,
};
const PIPE: Form = Form { pipe: true, ..FILE };
const ZSTD: Form = Form { zstd: true, ..FILE };
const FORMS: [Form; 4] = [FILE, PIPE, ZSTD, Form { zstd: true, ..PIPE }];

impl Form {
    /// A writer, and a way to see what it has written so far.
    fn start(
        self,
        events: &[Event],
        features: &Features,
    ) -> (Writer, impl Fn() -> Vec<u8> + use<>) {
        let file = tempfile::tempfile().unwrap();
        let view = file.try_clone().unwrap();
        let options = WriteOptions::default().with_compression(self.zstd.then_some(1));
        let writer = match self.pipe {
            true => Writer::to_pipe(file, events, features, options),
            false => Writer::to_file(file, events, features, options),
        };
        (writer.unwrap(), move || {
            let mut bytes = Vec::new();
            (&view).rewind().unwrap();
            (&view).read_to_end(&mut bytes).unwrap();
            bytes
        })
    }

    fn write(self, events: &[Event], features: &Features, records: &[u8]) -> Vec<u8> {
        let (mut writer, contents) = self.start(events, features);
        writer.write(records).unwrap();
        let written = writer.finish(features).unwrap();
        assert_eq!(written.bytes, contents().len() as u64);
        contents()
    }
}

/// All records, which must be the same whether or not the reader can seek.
fn read(file: &[u8]) -> Result<(Reader, Vec<u8>), ReadError> {
    let drain = |mut reader: Reader| {
        let mut records = Vec::new();
        while reader.read_into(&mut records)? {}
        Ok((reader, records))
    };
    let seeking = Reader::from_bytes(file.to_vec()).and_then(drain);
    let streaming = Reader::from_stream(Cursor::new(file.to_vec())).and_then(drain);
    assert!(seeking.as_ref().ok().map(|it| &it.1) == streaming.as_ref().ok().map(|it| &it.1));
    seeking
}
