//! Files that are cut, corrupt, or something else.

use proptest::collection::vec;

use crate::*;

const SAMPLE_SIZE: usize = 32;

/// Five samples, their bytes, and where those start if they are not compressed.
fn recording(form: Form) -> (Vec<u8>, Vec<u8>, usize) {
    let events = [
        event("a", 1, SampleType::empty()),
        event("b", 2, SampleType::empty()),
    ];
    let codec = Codec::new(ByteOrder::Little, &events);
    let records: Vec<u8> = (1..=5)
        .flat_map(|time| encode(&codec, &sample_at(time)))
        .collect();
    let file = form.write(&events, &Features::new(ByteOrder::Little), &records);
    let start = file.windows(records.len()).position(|it| it == records);
    (file, records, start.unwrap_or(0))
}

fn error(file: &[u8]) -> String {
    read(file).err().expect("an error").to_string()
}

fn patched(file: &[u8], at: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = file.to_vec();
    file[at..at + bytes.len()].copy_from_slice(bytes);
    file
}

#[test]
fn a_cut_anywhere_keeps_every_whole_record() {
    for form in [FILE, PIPE] {
        let (file, records, start) = recording(form);
        for len in start..file.len() {
            let (reader, found) = read(&file[..len]).unwrap();
            let whole = ((len - start) / SAMPLE_SIZE).min(5) * SAMPLE_SIZE;
            assert_eq!(found, records[..whole]);
            let offset = (start + whole) as u64;
            let is_told = reader.warnings().contains(&Warning::Truncated { offset });
            // A pipe that ends between two records looks complete.
            let can_tell = whole < records.len() && !(form.pipe && len == start + whole);
            assert_eq!(is_told, can_tell, "{form:?} cut at {len}");
            assert!(form.pipe || !reader.warnings().is_empty());
        }
    }
}

#[test]
fn a_killed_perf_leaves_no_size_and_no_features() {
    for form in [FILE, ZSTD] {
        let (file, records, _) = recording(form);
        let word = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap()) as usize;
        let killed = patched(&file[..word(40) + word(48)], 48, &[0; 8]);
        let (reader, found) = read(&killed).unwrap();
        assert_eq!(
            (reader.warnings(), found),
            (&[Warning::Unfinished][..], records)
        );
    }
}

#[test]
fn corruption_is_reported_with_its_offset() {
    let (file, _, start) = recording(FILE);
    let third = start + 2 * SAMPLE_SIZE;
    let cases: [(usize, &[u8], &str); 5] = [
        (6, &[0, 0], "too short"),
        (6, &[16, 0], "too short"),
        (6, &[0, 1], "past the end"),
        (0, &[0xff; 4], "no record starts here"),
        (8, &[99], "the id 99"),
    ];
    for (at, bytes, cause) in cases {
        let text = error(&patched(&file, third + at, bytes));
        assert!(
            text.contains(&format!("offset {third} ")) && text.contains(cause),
            "{text}"
        );
    }
    let (file, ..) = recording(ZSTD);
    let frame = file
        .windows(4)
        .position(|it| it == b"\x28\xb5\x2f\xfd")
        .unwrap();
    assert!(error(&patched(&file, frame, b"junk")).contains(&format!("offset {} ", frame - 8)));
}

#[test]
fn claims_beyond_the_limits_are_refused() {
    let (file, ..) = recording(FILE);
    assert!(error(&patched(&file, 32, &words(&[1 << 40]))).contains("over the limit"));
    let (pipe, ..) = recording(PIPE);
    let with = |record: Vec<u8>| error(&[&pipe[..], &record].concat());
    assert!(with(record(RecordKind::AUXTRACE, &words(&[u64::MAX]))).contains("over the limit"));
    // A frame header that asks for a window of 2 GiB.
    let greedy = b"\x28\xb5\x2f\xfd\x00\xa8\x08\0\0x";
    assert!(with(record(RecordKind::COMPRESSED, greedy)).contains("more memory"));
}

#[test]
fn other_files_are_named() {
    assert_eq!(error(b""), "not a perf.data file: it is empty");
    assert!(error(b"\x7fELF\x02\x01\x01").contains("not a perf.data file: it is an ELF binary"));
    assert!(error(b"\x1f\x8b\x08").contains("gzip"));
    assert!(error(&[b'x'; 200]).starts_with("not a perf.data file"));
    assert!(error(b"PERFILE2h\0").contains("truncated"));
}

#[test]
fn a_record_may_span_compressed_records_of_either_type() {
    let (pipe, records, start) = recording(PIPE);
    let [first, second] =
        [&records[..50], &records[50..]].map(|it| zstd::encode_all(it, 1).unwrap());
    let mut second = [words(&[second.len() as u64]), second].concat();
    second.resize(second.len().next_multiple_of(8), 0);
    let cut = [&pipe[..start], &record(RecordKind::COMPRESSED, &first)].concat();
    assert!(matches!(
        read(&cut).unwrap().0.warnings(),
        [Warning::Truncated { .. }]
    ));
    let whole = [cut, record(RecordKind::COMPRESSED2, &second)].concat();
    assert_eq!(read(&whole).unwrap().1, records);
}

proptest! {
    #![proptest_config(cases(2000))]

    #[test]
    fn whatever_is_delivered_decodes(form in 0..4_usize, changes in vec(any::<(usize, u8)>(), 1..4)) {
        let (mut file, ..) = recording(FORMS[form]);
        for (at, byte) in changes {
            let at = at % file.len();
            file[at] = byte;
        }
        if let Ok((reader, records)) = read(&file) {
            let mut walk = RawRecords::new(reader.byte_order(), &records);
            prop_assert!(walk.all(|raw| reader.codec().decode(raw).is_ok()));
            prop_assert!(walk.rest().is_empty());
        }
    }
}
