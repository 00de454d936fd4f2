//! Any file is read, sorted and rewritten without a panic, and all that is delivered decodes.
//! Seed it with small recordings.

#![no_main]

use std::io;

use prec_format::{Feature, Reader, Sorter, WriteOptions, Writer};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let reader = match file.len() % 3 {
        0 => Reader::from_stream(io::Cursor::new(file.to_vec())),
        1 => Reader::from_bytes(file.to_vec()).map(Reader::verbatim),
        _ => Reader::from_bytes(file.to_vec()),
    };
    let Ok(mut reader) = reader else { return };
    let options = WriteOptions::default();
    let mut writer = Writer::to_pipe(io::sink(), reader.events(), reader.features(), options);
    let mut sorter = Sorter::new(reader.byte_order(), 1 << 16);
    while let Ok(Some(sorted)) = sorter.next_from(&mut reader) {
        assert_eq!(sorted.iter().count(), sorted.len());
        for (_, raw) in sorted.iter() {
            let record = reader.codec().decode(raw).unwrap();
            let _ = writer.as_mut().map(|writer| writer.write_record(&record));
        }
    }
    let features = reader.features();
    let _ = (
        features.text(Feature::ARCH),
        features.command_line(),
        features.groups(),
    );
    let _ = (
        features.cpu_count(),
        features.clock_data(),
        features.build_ids().count(),
    );
    let _ = writer.map(|writer| writer.finish(features));
});
