//! Whole recordings, written and read back.

use proptest::collection::vec;

use crate::*;

fn features(order: ByteOrder) -> Features {
    let mut features = Features::new(order);
    features.set_text(Feature::HOSTNAME, "host");
    features.set_number(Feature::TOTAL_MEM, 1 << 40);
    features.set_cpu_count(CpuCount {
        available: 8,
        online: 6,
    });
    features.set_command_line(&["prec", "", "record -a"]);
    features.set_groups(&[Group {
        name: "g".into(),
        leader: 0,
        members: 2,
    }]);
    features.set_sample_time(3, 4);
    features.set_clock_data(ClockData {
        clockid: 1,
        wall: 5,
        clock: 6,
    });
    features.set(Feature::TRACING_DATA, vec![9; 100_000]);
    features.set(Feature::BRANCH_STACK, Vec::new());
    features.set(Feature(200), b"unknown!".to_vec());
    features.add_build_id(&build_id(b"/a"));
    features
}

fn build_id(path: &[u8]) -> BuildIdEntry {
    BuildIdEntry {
        misc: misc::USER,
        pid: -1,
        id: BuildId::new(&[3; 16]),
        path: path.into(),
    }
}

fn auxtrace(codec: &Codec, payload: &[u8]) -> Vec<u8> {
    let size = match codec.byte_order() {
        ByteOrder::Little => payload.len() as u64,
        ByteOrder::Big => (payload.len() as u64).swap_bytes(),
    };
    let body = &words(&[size, 0, 0, 0, 0]);
    let kind = RecordKind::AUXTRACE;
    encode(
        codec,
        &Record::Other(Other {
            kind,
            misc: 0,
            body,
            trailer: None,
            payload,
        }),
    )
}

fn noise(len: usize, mut state: u64) -> Vec<u8> {
    let next = || {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 56) as u8
    };
    std::iter::repeat_with(next).take(len).collect()
}

#[test]
fn nothing_is_lost_from_one_form_to_the_next() {
    let events = [
        event("a", 1, SampleType::RAW),
        event("b", 2, SampleType::CPU),
    ];
    for order in ORDERS {
        let codec = Codec::new(order, &events);
        let mut records = Vec::new();
        for time in 1..30 {
            // The largest record there is, and incompressible.
            let raw = &noise(if time % 3 == 0 { 65492 } else { 12 }, time);
            let sample = Sample {
                event: time as usize % 2,
                time,
                raw,
                ..Sample::default()
            };
            codec.encode_sample(&sample, &mut records).unwrap();
            records.extend(auxtrace(&codec, &noise(time as usize * 4000, 0)));
        }
        let mut current = (features(order), records.clone());
        for form in FORMS.into_iter().chain([FILE]) {
            let (reader, found) = read(&form.write(&events, &current.0, &current.1)).unwrap();
            assert!(found == records, "{form:?}");
            assert_eq!((reader.events(), reader.warnings()), (&events[..], &[][..]));
            assert_eq!((reader.is_pipe(), reader.byte_order()), (form.pipe, order));
            assert_eq!(
                reader.features().compression_level(),
                form.zstd.then_some(1)
            );
            for (feature, body) in features(order).iter() {
                let padded = reader.features().get(feature).unwrap();
                assert!(
                    padded.starts_with(body) && padded.len() < body.len() + 8,
                    "{feature}"
                );
            }
            current = (reader.features().clone(), found);
        }
        let last = current.0;
        assert_eq!(last.text(Feature::HOSTNAME).unwrap(), "host");
        assert_eq!(last.number(Feature::TOTAL_MEM), Some(1 << 40));
        assert_eq!(
            last.cpu_count(),
            Some(CpuCount {
                available: 8,
                online: 6
            })
        );
        assert_eq!(last.command_line().unwrap(), ["prec", "", "record -a"]);
        assert_eq!(last.groups().unwrap()[0].members, 2);
        assert_eq!(last.sample_time(), Some((3, 4)));
        assert_eq!(last.clock_data().unwrap().clock, 6);
        assert!(last.build_ids().eq([build_id(b"/a")]));
    }
}

#[test]
fn the_aux_index_points_at_the_new_offsets() {
    let (events, order) = ([event("a", 1, SampleType::empty())], ByteOrder::Little);
    let codec = Codec::new(order, &events);
    let traces = [auxtrace(&codec, &[1; 16]), auxtrace(&codec, &[2; 800])];
    for form in [FILE, ZSTD] {
        let records = traces.join(&encode(&codec, &sample_at(1))[..]);
        let file = form.write(&events, &Features::new(order), &records);
        let at = |trace: &[u8]| {
            file.windows(trace.len())
                .position(|it| it == trace)
                .unwrap() as u64
        };
        let index = words(&[2, at(&traces[0]), 48, at(&traces[1]), 48]);
        assert_eq!(
            read(&file).unwrap().0.features().get(Feature::AUXTRACE),
            Some(&index[..])
        );
    }
}

#[test]
fn a_pipe_gets_late_build_ids_and_says_what_it_cannot_hold() {
    let mut features = features(ByteOrder::NATIVE);
    let (mut writer, contents) = PIPE.start(&[event("a", 1, SampleType::empty())], &features);
    writer.write_record(&sample_at(1)).unwrap();
    features.add_build_id(&build_id(b"/b"));
    features.set(Feature::BPF_BTF, vec![0; 70_000]);
    assert_eq!(
        writer.finish(&features).unwrap().omitted,
        [Feature::BPF_BTF]
    );
    let (reader, _) = read(&contents()).unwrap();
    assert!(
        reader
            .features()
            .build_ids()
            .eq([build_id(b"/a"), build_id(b"/b")])
    );
}

#[test]
fn an_unfinished_file_has_its_names_features_and_records() {
    let events = [
        event("a", 1, SampleType::empty()),
        event("b", 2, SampleType::empty()),
    ];
    let mut features = Features::default();
    features.set_text(Feature::ARCH, "riscv64");
    for form in [FILE, ZSTD] {
        let (mut writer, contents) = form.start(&events, &features);
        let mut records = Vec::new();
        for time in 1..4 {
            records.extend(encode(writer.codec(), &sample_at(time)));
            writer.write_record(&sample_at(time)).unwrap();
            writer.checkpoint().unwrap();
            let (reader, found) = read(&contents()).unwrap();
            assert_eq!((reader.events(), &found), (&events[..], &records));
            assert_eq!(reader.warnings(), [Warning::Unfinished]);
            assert_eq!(reader.features().text(Feature::ARCH).unwrap(), "riscv64");
        }
    }
}

#[test]
fn a_growing_file_is_read_up_to_where_it_was() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let events = [event("a", 1, SampleType::empty())];
    let options = WriteOptions::default();
    let mut writer = Writer::to_file(
        file.reopen().unwrap(),
        &events,
        &Features::default(),
        options,
    )
    .unwrap();
    let mut add = |time| {
        writer
            .write_record(&sample_at(time))
            .and_then(|()| writer.checkpoint())
    };
    add(1).unwrap();
    let mut reader = Reader::open(file.path()).unwrap();
    add(2).unwrap();
    let mut records = Vec::new();
    while reader.read_into(&mut records).unwrap() {}
    assert_eq!(records, encode(reader.codec(), &sample_at(1)));
    assert_eq!(reader.warnings(), [Warning::Unfinished, Warning::Growing]);
}

#[test]
fn features_of_a_32_bit_big_endian_machine_are_found() {
    let events = [event("a", 1, SampleType::empty())];
    let mut file = FILE.write(&events, &features(ByteOrder::Big), &[]);
    file[72..104]
        .chunks_mut(8)
        .for_each(|word| word.rotate_left(4));
    assert_eq!(
        read(&file).unwrap().0.features().get(Feature(200)),
        Some(&b"unknown!"[..])
    );
}

#[test]
fn the_first_version_is_read_in_both_orders() {
    for order in ORDERS {
        let mut file = FILE.write(&[event("a", 1, SampleType::empty())], &features(order), &[]);
        file[..8].copy_from_slice(b"PERFFILE");
        assert_eq!(read(&file).unwrap().0.byte_order(), order);
    }
}

proptest! {
    #![proptest_config(cases(30))]

    #[test]
    fn no_stale_byte_of_a_dump_is_delivered(
        dumps in vec((1..6000_usize, prop_oneof![Just(0), 0..48000_usize], 0..600_usize), 1..30),
    ) {
        let more = SampleType::CALLCHAIN | SampleType::STACK_USER | SampleType::DATA_SRC;
        let events = [event("a", 1, more)];
        let codec = Codec::new(ByteOrder::Little, &events);
        let (mut padded, mut trimmed) = (Vec::new(), Vec::new());
        for (room, used, frames) in dumps {
            let (stack, chain) = (noise(room * 8, used as u64), vec![7; frames]);
            let used = used.min(stack.len());
            let callchain = chain[..].into();
            let sample = Sample { callchain, stack_user: &stack, data_src: 5, ..Sample::default() };
            codec.encode_sample(&sample, &mut padded).unwrap();
            let at = padded.len() - 16;
            padded[at..at + 8].copy_from_slice(&(used as u64).to_le_bytes());
            codec.encode_sample(&Sample { stack_user: &stack[..used], ..sample }, &mut trimmed).unwrap();
        }
        for form in FORMS {
            let file = form.write(&events, &Features::new(ByteOrder::Little), &padded);
            prop_assert!(read(&file).unwrap().1 == trimmed, "{:?}", form);
        }
    }
}

#[test]
fn the_unused_room_of_dumps_is_not_read() {
    let bytes_read = || {
        let io = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        io.split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<usize>()
            .unwrap()
    };
    let events = [event("a", 1, SampleType::STACK_USER)];
    let codec = Codec::new(ByteOrder::Little, &events);
    // Some sizes nearly divide that of a long read.
    for room in [32 << 10, 40_000, 65_000] {
        let (mut records, stack) = (Vec::new(), vec![0; room]);
        for _ in 0..300 {
            let sample = Sample {
                stack_user: &stack,
                ..Sample::default()
            };
            codec.encode_sample(&sample, &mut records).unwrap();
            let at = records.len() - 8;
            records[at..].copy_from_slice(&4000_u64.to_le_bytes());
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            FILE.write(&events, &Features::new(ByteOrder::Little), &records),
        )
        .unwrap();
        let (before, mut reader) = (bytes_read(), Reader::open(&file).unwrap());
        while reader.read_into(&mut Vec::new()).unwrap() {}
        let read = bytes_read() - before;
        assert!(read < 300 * 8000, "{read} bytes with room for {room}");
    }
}
