//! Under any attr, encoding a decoded record is stable, and trimming a sample does not change it.
//! Run it with `-- -max_len=1024 -len_control=0`.

#![no_main]

use prec_format::{Attr, ByteOrder, Codec, Event, RawRecord, Record};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((attr, bytes)) = input.split_at_checked(104) else {
        return;
    };
    let order = [ByteOrder::Little, ByteOrder::Big][usize::from(attr[0] & 1)];
    let event = |id| Event {
        attr: Attr::from_bytes(order, attr),
        ids: vec![id],
        name: String::new(),
    };
    let codec = Codec::new(order, &[event(1), event(2)][..1 + usize::from(attr[1] & 1)]);
    let layout = codec.locate_dump(bytes);
    let Ok(raw) = RawRecord::parse(order, bytes) else {
        return;
    };
    let _ = codec.time(raw);
    let Ok(record) = codec.decode(raw) else {
        return;
    };

    if let (Record::Sample(sample), Some(layout)) = (&record, layout.unwrap()) {
        let used = layout
            .used(*bytes[layout.room().end..].first_chunk().unwrap())
            .unwrap();
        let mut trimmed = Vec::new();
        layout.append_trimmed(used, &mut trimmed, |range, out| out.extend(&bytes[range]));
        assert_eq!(
            codec.decode_sample(RawRecord::parse(order, &trimmed).unwrap()),
            Ok(*sample)
        );
    }

    let (mut first, mut second) = (Vec::new(), Vec::new());
    if codec.encode(&record, &mut first).is_ok() {
        let again = codec
            .decode(RawRecord::parse(order, &first).unwrap())
            .unwrap();
        codec.encode(&again, &mut second).unwrap();
        // Padding can complete a record that was too short to interpret.
        assert!(first == second || first.len() > raw.bytes.len());
    }
});
