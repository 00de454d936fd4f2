//! Exact layouts, which a round trip cannot check.

use crate::*;

#[test]
fn sample_fields_lie_in_the_kernels_order() {
    let mut event = event("all", 1, SampleType::all() - SampleType::WEIGHT_STRUCT);
    event.attr.read_format = ReadFormat::ID;
    event.attr.branch_sample_type = 1 << 17 | 1 << 19;
    (event.attr.sample_regs_user, event.attr.sample_regs_intr) = (0b1010, 0b1);
    let fields: [&[u64]; 9] = [
        &[1, 2, 4 << 32 | 3, 5, 6, 1, 7, 8, 9],
        &[10, 1],
        &[2, 11, 12],
        &[13 << 32 | 4],
        &[1, 14, 15, 16, 17, 18],
        &[2, 19, 20],
        &[8, 21, 1],
        &[22, 23, 24, 1, 25, 26, 27, 28, 29],
        &[8, 30],
    ];
    let bytes = record(RecordKind::SAMPLE, &words(&fields.concat()));
    let regs = |abi, mask, values: &'static [u64]| Regs {
        abi,
        mask,
        values: values.into(),
    };
    let expected = Record::Sample(Sample {
        id: 1,
        ip: 2,
        pid: 3,
        tid: 4,
        time: 5,
        addr: 6,
        stream_id: 7,
        cpu: 8,
        period: 9,
        read: Counters::new(ReadFormat::ID, [10, 1][..].into()),
        callchain: [11, 12][..].into(),
        raw: &[13, 0, 0, 0],
        branch_stack: BranchStack {
            hw_index: 14,
            entries: [15, 16, 17][..].into(),
            counters: [18][..].into(),
        },
        regs_user: regs(2, 0b1010, &[19, 20]),
        stack_user: &[21],
        weight: 22,
        data_src: 23,
        transaction: 24,
        regs_intr: regs(1, 1, &[25]),
        phys_addr: 26,
        cgroup: 27,
        data_page_size: 28,
        code_page_size: 29,
        aux: &[30, 0, 0, 0, 0, 0, 0, 0],
        ..Sample::default()
    });
    let codec = Codec::new(ByteOrder::Little, &[event]);
    assert_eq!(decode(&codec, &bytes), expected);
    assert_eq!(encode(&codec, &expected), bytes);
}

fn reading(read_format: ReadFormat) -> Event {
    let attr = Attr {
        sample_type: SampleType::READ,
        read_format,
        ..Attr::default()
    };
    Event {
        attr,
        ..Event::default()
    }
}

/// The words of two counters in a group, or of the first alone.
fn counter_words(format: ReadFormat) -> Vec<u64> {
    let [enabled, running, id, group, lost] = [1, 2, 4, 8, 16].map(|bit| format.bits() & bit != 0);
    let layout = [
        (true, if group { 2 } else { 100 }),
        (enabled, 7),
        (running, 6),
        (group, 100),
        (id, 11),
        (lost, 3),
        (group, 200),
        (group && id, 12),
        (group && lost, 4),
    ];
    layout.iter().filter(|it| it.0).map(|it| it.1).collect()
}

#[test]
fn counters_are_read_and_written_in_every_format() {
    let richest = counter_words(ReadFormat::all());
    let read = Counters::new(ReadFormat::all(), richest[..].into());
    for format in (0..32).map(ReadFormat::from_bits_retain) {
        let codec = Codec::new(ByteOrder::Little, &[reading(format)]);
        let bytes = encode(
            &codec,
            &Record::Sample(Sample {
                read,
                ..Sample::default()
            }),
        );
        assert_eq!(bytes[8..], words(&counter_words(format)), "{format:?}");

        let Record::Sample(Sample { read, .. }) = decode(&codec, &bytes) else {
            panic!("not a sample");
        };
        let given = |bit, value| format.contains(bit).then_some(value);
        assert_eq!(
            read.time_enabled(),
            given(ReadFormat::TOTAL_TIME_ENABLED, 7)
        );
        assert_eq!(
            read.time_running(),
            given(ReadFormat::TOTAL_TIME_RUNNING, 6)
        );
        let expected = (0..given(ReadFormat::GROUP, 2).unwrap_or(1)).map(|index| Counter {
            value: 100 * (index + 1),
            id: given(ReadFormat::ID, 11 + index).unwrap_or(0),
            lost: given(ReadFormat::LOST, 3 + index).unwrap_or(0),
        });
        assert!(read.iter().eq(expected), "{format:?}");
    }
}

#[test]
fn counts_per_thread_become_one_total_per_id() {
    let format = ReadFormat::GROUP | ReadFormat::ID | ReadFormat::LOST;
    let mut events = [reading(format)];
    events[0].attr.sample_type |= SampleType::TID;
    events[0].attr.flags = AttrFlags::INHERIT;
    let mut totals = CounterTotals::new(&mut events);
    assert_eq!(events[0].attr.read_format, format - ReadFormat::LOST);
    assert_eq!(events[0].attr.flags, AttrFlags::empty());

    let total = |totals: &mut CounterTotals, tid, first, second| {
        let words = [2, first, 11, 0, second, 12, 0];
        let read = Counters::new(format, words[..].into());
        let read = totals.rewrite(&Sample {
            tid,
            read,
            ..Sample::default()
        });
        read.iter().map(|it| it.value).collect::<Vec<_>>()
    };
    assert_eq!(total(&mut totals, 1, 100, 5), [100, 5]);
    assert_eq!(total(&mut totals, 2, 10, 1), [110, 6]);
    assert_eq!(total(&mut totals, 1, 150, 5), [160, 6]);
    totals.forget_thread(2);
    assert_eq!(total(&mut totals, 2, 30, 2), [190, 8]);
    totals.restart();
    assert_eq!(total(&mut totals, 1, 170, 6), [20, 1]);
}

#[test]
fn counts_of_a_cpu_start_from_zero_in_a_new_file() {
    let format = ReadFormat::GROUP | ReadFormat::ID;
    let mut totals = CounterTotals::new(&mut [reading(format)]);
    let value = |totals: &mut CounterTotals, value| {
        let words = [1, value, 11];
        let sample = Sample {
            read: Counters::new(format, words[..].into()),
            ..Sample::default()
        };
        totals.rewrite(&sample).iter().next().unwrap().value
    };
    assert_eq!([100, 130].map(|it| value(&mut totals, it)), [100, 130]);
    totals.restart();
    assert_eq!([140, 145].map(|it| value(&mut totals, it)), [10, 15]);
}

#[test]
fn big_endian_flags_fill_their_word_from_the_top() {
    let mut flags = AttrFlags::DISABLED | AttrFlags::SAMPLE_ID_ALL;
    flags.set_precise_ip(2);
    let attr = Attr {
        flags,
        ..Attr::default()
    };
    assert_eq!(
        attr.to_bytes(ByteOrder::Little, 64)[40..44],
        [0x01, 0x00, 0x05, 0]
    );
    assert_eq!(
        attr.to_bytes(ByteOrder::Big, 64)[40..44],
        [0x80, 0x01, 0x20, 0]
    );
}

#[test]
fn attrs_are_written_as_small_as_they_can_be() {
    let size = |attr: Attr| attr.size();
    assert_eq!(size(Attr::default()), 112);
    assert_eq!(
        size(Attr {
            sig_data: 1,
            ..Attr::default()
        }),
        128
    );
    assert_eq!(
        size(Attr {
            tail: vec![1],
            ..Attr::default()
        }),
        144
    );
    let needed = AttrFlags::MMAP2 | AttrFlags::DEFER_CALLCHAIN;
    let flags = needed | AttrFlags::BUILD_ID;
    assert_eq!(
        Attr {
            flags,
            ..Attr::default()
        }
        .portable()
        .flags,
        needed
    );
}

#[test]
fn old_build_ids_match_despite_their_padding() {
    let padded = BuildId::new(&[[7; 16].as_slice(), &[0; 4]].concat());
    assert!(padded.matches(&[7; 16]));
    assert!(!padded.matches(&[7; 20]));
    assert!(!BuildId::new(&[0; 20]).matches(&[]));
}

#[test]
fn a_record_that_outgrows_its_size_field_is_refused() {
    let codec = Codec::new(ByteOrder::NATIVE, &[event("a", 1, SampleType::CALLCHAIN)]);
    let mut out = Vec::new();
    let mut encode = |frames| {
        let chain = vec![1; frames];
        codec.encode_sample(
            &Sample {
                callchain: chain[..].into(),
                ..Sample::default()
            },
            &mut out,
        )
    };
    assert_eq!(encode(8186), Ok(()));
    assert!(matches!(
        encode(8187),
        Err(Malformed::TooLarge { size: 65536, .. })
    ));
    assert_eq!(out.len(), MAX_RECORD_SIZE);
}

#[test]
fn deferred_frames_join_the_samples_with_their_thread_and_cookie() {
    use context::{KERNEL, USER, USER_DEFERRED};
    let codec = Codec::new(ByteOrder::NATIVE, &[event("a", 1, SampleType::CALLCHAIN)]);
    let sample = |tid, chain: &'static [u64]| {
        Record::Sample(Sample {
            tid,
            callchain: chain.into(),
            ..Sample::default()
        })
    };
    let records = [
        sample(1, &[KERNEL, 10, USER_DEFERRED, 76]),
        sample(1, &[KERNEL, 11, USER_DEFERRED, 77]),
        sample(2, &[KERNEL, 12, USER_DEFERRED, 77]),
        sample(3, &[USER, 13]),
        Record::CallchainDeferred(CallchainDeferred {
            misc: 0,
            cookie: 77,
            callchain: [20, 21][..].into(),
            trailer: Trailer {
                tid: 1,
                ..Trailer::default()
            },
        }),
    ];
    let (mut chains, mut ready) = (DeferredChains::default(), Vec::new());
    let taken = records.map(|record| chains.take(&codec, &record, &mut ready).unwrap());
    assert_eq!(taken, [true, true, true, false, true]);
    chains.finish(&codec, &mut ready).unwrap();
    let expected = [
        sample(1, &[KERNEL, 10]),
        sample(1, &[KERNEL, 11, USER, 20, 21]),
        sample(2, &[KERNEL, 12]),
    ];
    assert_eq!(ready, expected.map(|it| encode(&codec, &it)).concat());
}

#[test]
fn of_two_ids_that_differ_the_identifier_counts() {
    let codec = Codec::new(
        ByteOrder::Little,
        &[1, 2].map(|id| event("a", id, SampleType::ID)),
    );
    let bytes = record(RecordKind::SAMPLE, &words(&[2, 0, 0, 99]));
    assert!(matches!(
        decode(&codec, &bytes),
        Record::Sample(Sample {
            event: 1,
            id: 2,
            ..
        })
    ));
}
