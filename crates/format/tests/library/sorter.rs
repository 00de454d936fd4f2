//! Time order.

use proptest::collection::vec;

use crate::*;

fn codec() -> Codec {
    Codec::new(ByteOrder::NATIVE, &[event("a", 1, SampleType::IP)])
}

/// Samples with these times and addresses.
fn batch(samples: &[(u64, u64)]) -> Vec<u8> {
    let sample = |&(time, ip)| {
        encode(
            &codec(),
            &Record::Sample(Sample {
                time,
                ip,
                ..Sample::default()
            }),
        )
    };
    samples.iter().flat_map(sample).collect()
}

fn contents(sorted: SortedRecords<'_>) -> Vec<(u64, u64)> {
    let codec = codec();
    sorted
        .iter()
        .map(|(time, raw)| (time, codec.decode_sample(raw).unwrap().ip))
        .collect()
}

#[test]
fn a_late_record_is_counted_and_still_delivered() {
    let mut sorter = Sorter::new(ByteOrder::NATIVE, 1 << 20);
    sorter.push(batch(&[(9, 0), (5, 0)]), [(9, 0), (5, 40)]);
    assert_eq!(contents(sorter.flush_until(8)), [(5, 0)]);
    assert_eq!(sorter.spare_buffer(), None);
    sorter.push_records(&codec(), batch(&[(4, 0), (0, 0)]));
    assert_eq!(contents(sorter.flush_until(9)), [(0, 0), (4, 0), (9, 0)]);
    assert_eq!((sorter.late_records(), sorter.held_bytes()), (1, 0));
    assert!(
        sorter
            .spare_buffer()
            .is_some_and(|it| it.is_empty() && it.capacity() >= 80)
    );
}

#[test]
fn a_file_without_rounds_is_sorted_in_bounded_memory() {
    let limit = 1 << 20;
    let samples: Vec<_> = (0..100_000).map(|index| ((index ^ 63) + 1, 0)).collect();
    let file = FILE.write(codec().events(), &Features::default(), &batch(&samples));
    let mut reader = Reader::from_bytes(file).unwrap();
    let mut sorter = Sorter::new(ByteOrder::NATIVE, limit);
    let mut times = Vec::new();
    while let Some(sorted) = sorter.next_from(&mut reader).unwrap() {
        assert!(sorted.len() * 40 <= limit);
        times.extend(sorted.iter().map(|(time, _)| time));
        assert!(sorter.held_bytes() <= limit);
    }
    assert!(times.is_sorted());
    assert_eq!((times.len(), sorter.late_records()), (samples.len(), 0));
}

#[test]
fn reading_ahead_gives_the_same_runs_and_the_same_error() {
    let mut records = Vec::new();
    for round in 0..40 {
        let times = (0..round * round * 11).map(|index| (round * 50_000 + (index ^ 63) + 1, index));
        records.extend(batch(&times.collect::<Vec<_>>()));
        records.extend(record(RecordKind::FINISHED_ROUND, &[]));
    }
    let corrupt = [
        &records[..],
        &batch(&[(1 << 40, 0)]),
        &record(RecordKind::SAMPLE, &[]),
    ]
    .concat();
    for records in [records, corrupt] {
        let file = PIPE.write(codec().events(), &Features::default(), &[]);
        let open = || Reader::from_bytes([&file[..], &records].concat()).unwrap();
        let (mut reader, mut sorter) = (open(), Sorter::new(ByteOrder::NATIVE, 64 << 20));
        let mut expected: Vec<_> = std::iter::from_fn(|| {
            sorter
                .next_from(&mut reader)
                .transpose()
                .map(|it| it.ok().map(contents))
        })
        .collect();
        expected.retain(|run| run != &Some(Vec::new()));
        for in_parallel in [false, true] {
            let (mut ahead, mut runs) = (ReadAhead::new(open(), 64 << 20), Vec::new());
            loop {
                match ahead.step(in_parallel, |sorted| runs.push(Some(contents(sorted)))) {
                    Ok(true) => {}
                    Ok(false) => break,
                    Err(_) => runs.push(None),
                }
            }
            runs.retain(|run| run != &Some(Vec::new()));
            assert!(runs == expected && runs.len() > 30);
        }
    }
}

proptest! {
    #![proptest_config(cases(200))]

    #[test]
    fn a_round_releases_up_to_the_newest_time_of_the_one_before(
        rounds in vec(vec(vec(1..40_u64, 0..6), 0..5), 1..8),
    ) {
        let mut sorter = Sorter::new(ByteOrder::NATIVE, 1 << 20);
        let (mut waiting, mut serial, mut limit, mut newest) = (Vec::new(), 0.., 0, 0);
        for (round, rings) in (0..).zip(rounds) {
            for times in rings {
                let ring: Vec<_> = times.iter().map(|time| time + 20 * round).zip(&mut serial).collect();
                sorter.push_records(&codec(), batch(&ring));
                newest = ring.iter().fold(newest, |newest, it| it.0.max(newest));
                waiting.extend(ring);
            }
            waiting.sort();
            let sorted: Vec<_> = waiting.extract_if(.., |it| it.0 <= limit).collect();
            prop_assert_eq!(contents(sorter.finish_round()), sorted);
            limit = newest;
        }
        let parts = sorter.flush_until(u64::MAX).chunks(3);
        prop_assert_eq!(parts.flat_map(contents).collect::<Vec<_>>(), waiting);
    }
}
