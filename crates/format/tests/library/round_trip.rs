//! Every record type survives encoding and decoding, for any event and byte order.

use proptest::collection::vec;
use proptest::sample::select;

use crate::*;

/// The values that records are built from.
#[derive(Debug)]
struct Values {
    words: Vec<u64>,
    bytes: Vec<u8>,
    text: String,
    count: usize,
}

fn values() -> impl Strategy<Value = Values> {
    (
        vec(any::<u64>(), 80),
        vec(any::<u8>(), 80),
        "[^\0]{0,30}",
        0..9_usize,
    )
        .prop_map(|(words, bytes, text, count)| Values {
            words,
            bytes,
            text,
            count,
        })
}

fn kernel_records(values: &Values, trailer: Trailer) -> Vec<Record<'_>> {
    let (word, name) = (&values.words, values.text.as_bytes());
    let (pid, tid, misc) = (word[0] as i32, word[1] as i32, word[2] as u16 & 0xbfff);
    let (start, len, time, id) = (word[3], word[4], word[5], word[6]);
    let (major, minor) = (word[7] as u32, word[8] as u32);
    let mmap = Mmap {
        misc,
        pid,
        tid,
        start,
        len,
        offset: id,
        path: name,
        trailer,
        ..Mmap::default()
    };
    let mmap2 = |file| {
        Record::Mmap(Mmap {
            file,
            prot: major,
            flags: minor,
            ..mmap
        })
    };
    let task = Task {
        misc,
        pid,
        ppid: !pid,
        tid,
        ptid: !tid,
        time,
        trailer,
    };
    let lost = Lost {
        misc,
        id,
        count: len,
        trailer,
    };
    let throttle = Throttle {
        misc,
        time,
        id,
        stream_id: len,
        trailer,
    };
    let switch = |other| {
        Record::Switch(Switch {
            misc,
            other,
            trailer,
        })
    };
    let callchain = word[..values.count].into();
    let mut records = vec![
        Record::Mmap(mmap),
        mmap2(FileId::Inode {
            major,
            minor,
            inode: id,
            generation: time,
        }),
        mmap2(FileId::BuildId(BuildId::new(
            &values.bytes[..values.count * 3],
        ))),
        Record::Comm(Comm {
            misc,
            pid,
            tid,
            name,
            trailer,
        }),
        Record::Fork(task),
        Record::Exit(task),
        Record::Lost(lost),
        Record::LostSamples(Lost { id: 0, ..lost }),
        Record::Throttle(throttle),
        Record::Unthrottle(throttle),
        switch(None),
        switch(Some((pid, tid))),
        Record::Ksymbol(Ksymbol {
            misc,
            start,
            len: major,
            kind: misc,
            flags: !misc,
            name,
            trailer,
        }),
        Record::CallchainDeferred(CallchainDeferred {
            misc,
            cookie: id,
            callchain,
            trailer,
        }),
    ];
    records.extend([8, 11, 12, 16, 18, 19, 20, 21, 63].map(|kind| {
        let body = &values.bytes[..values.count * 8];
        Record::Other(Other {
            kind: RecordKind(kind),
            misc,
            body,
            trailer: Some(trailer),
            payload: &[],
        })
    }));
    records
}

fn tool_records(values: &Values) -> Vec<Record<'_>> {
    let (id, some) = (values.words[0], values.words[..values.count].iter());
    let cpus = CpuMap {
        any: id & 1 != 0,
        cpus: some.clone().map(|&it| it as u32 % 65535).collect(),
    };
    let thread = |&it: &u64| ThreadEntry {
        tid: it as i32,
        name: values.text.bytes().take(15).collect(),
    };
    let place = |&it: &u64| IdEntry {
        id: it,
        ring: !it,
        cpu: it as i32,
        tid: id as i32,
    };
    let update = |update| Record::EventUpdate { id, update };
    let mut records = vec![
        Record::FinishedRound,
        Record::FinishedInit,
        Record::BuildId(BuildIdEntry {
            misc: misc::USER,
            pid: id as i32,
            id: BuildId::new(&values.bytes[..values.count * 3]),
            path: values.text.clone().into(),
        }),
        Record::CpuMap(cpus.clone()),
        Record::ThreadMap(some.clone().map(thread).collect()),
        Record::IdIndex(some.map(place).collect()),
        update(EventUpdate::Name(values.text.clone())),
        update(EventUpdate::Unit(values.text.clone())),
        update(EventUpdate::Scale(id as f64 / 7.0)),
        update(EventUpdate::Cpus(cpus)),
    ];
    records.extend([64, 65, 70, 72, 75, 76, 77, 79, 80, 84, 200].map(|kind| {
        let body = &values.bytes[..values.count * 8];
        Record::Other(Other {
            kind: RecordKind(kind),
            misc: 0,
            body,
            trailer: None,
            payload: &[],
        })
    }));
    records
}

/// A sample with just the fields that `attr` stores.
fn sample<'a>(values: &'a Values, attr: &Attr) -> Sample<'a> {
    use SampleType as Has;
    let Values {
        words,
        bytes,
        count,
        ..
    } = values;
    let has = |fields| attr.sample_type.intersects(fields);
    let word = |fields, at: usize| if has(fields) { words[at] } else { 0 };
    let or_none = |fields, at: usize| if has(fields) { words[at] as i32 } else { -1 };
    let len = |fields, len: usize| if has(fields) { len } else { 0 };
    let regs = |fields, mask: u64| match word(fields, 20) % 3 {
        0 => Regs::default(),
        abi => Regs {
            abi,
            mask,
            values: words[..mask.count_ones() as usize].into(),
        },
    };
    let read = has(Has::READ).then(|| Counters::new(attr.read_format, words[..2].into()));
    let branches = len(Has::BRANCH_STACK, *count);
    Sample {
        event: 0,
        misc: words[0] as u16,
        id: word(Has::ID | Has::IDENTIFIER, 1),
        ip: word(Has::IP, 2),
        pid: or_none(Has::TID, 3),
        tid: or_none(Has::TID, 4),
        time: word(Has::TIME, 5),
        addr: word(Has::ADDR, 6),
        stream_id: word(Has::STREAM_ID, 7),
        cpu: or_none(Has::CPU, 8) as u32,
        period: word(Has::PERIOD, 9),
        read: read.unwrap_or_default(),
        callchain: words[..len(Has::CALLCHAIN, *count)].into(),
        raw: &bytes[..len(Has::RAW, count * 8 + 4)],
        branch_stack: BranchStack {
            entries: words[..branches * 3].into(),
            ..BranchStack::default()
        },
        regs_user: regs(Has::REGS_USER, attr.sample_regs_user),
        stack_user: &bytes[..len(Has::STACK_USER, count * 5)],
        weight: word(Has::WEIGHT | Has::WEIGHT_STRUCT, 10),
        data_src: word(Has::DATA_SRC, 11),
        transaction: word(Has::TRANSACTION, 12),
        regs_intr: regs(Has::REGS_INTR, attr.sample_regs_intr),
        phys_addr: word(Has::PHYS_ADDR, 13),
        cgroup: word(Has::CGROUP, 14),
        data_page_size: word(Has::DATA_PAGE_SIZE, 15),
        code_page_size: word(Has::CODE_PAGE_SIZE, 16),
        aux: &bytes[..len(Has::AUX, count * 8)],
        tail: &bytes[..count % 2 * 8],
    }
}

fn attr() -> impl Strategy<Value = Attr> {
    any::<[u64; 4]>().prop_map(|[fields, flags, user, intr]| Attr {
        sample_type: SampleType::from_bits_truncate(fields),
        read_format: ReadFormat::ID,
        flags: AttrFlags::from_bits_retain(flags),
        sample_regs_user: user,
        sample_regs_intr: intr,
        ..Attr::default()
    })
}

proptest! {
    #![proptest_config(cases(500))]

    #[test]
    fn records(values in values(), attr in attr(), order in select(&ORDERS[..])) {
        let sample = sample(&values, &attr);
        let Sample { pid, tid, time, id, stream_id, cpu, .. } = sample;
        let trailer = match attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            true => Trailer { event: 0, pid, tid, time, id, stream_id, cpu },
            false => Trailer { pid: -1, tid: -1, cpu: u32::MAX, ..Trailer::default() },
        };
        let codec = Codec::new(order, &[Event { attr, ..Event::default() }]);
        let all = [vec![Record::Sample(sample)], kernel_records(&values, trailer), tool_records(&values)];
        for record in all.concat() {
            let bytes = encode(&codec, &record);
            prop_assert_eq!(bytes.len() % 8, 0);
            prop_assert_eq!(&decode(&codec, &bytes), &record);
            let raw = RawRecord::parse(order, &bytes).unwrap();
            let time = match raw.kind {
                RecordKind::SAMPLE => time,
                _ => record.trailer().map_or(0, |it| it.time),
            };
            prop_assert_eq!(codec.time(raw).unwrap_or(0), time);
        }
    }

    #[test]
    fn events_are_told_apart_wherever_the_id_is(mut attr in attr(), order in select(&ORDERS[..])) {
        attr.sample_type |= SampleType::ID;
        attr.flags |= AttrFlags::SAMPLE_ID_ALL;
        let events = [5, 6, 7].map(|id| Event { attr: attr.clone(), ids: vec![id], ..Event::default() });
        let codec = Codec::new(order, &events);
        for event in 0..3 {
            let trailer = Trailer { event, ..Trailer::default() };
            let sample = Record::Sample(Sample { event, ..Sample::default() });
            for record in [sample, Record::Comm(Comm { trailer, ..Comm::default() })] {
                let bytes = encode(&codec, &record);
                prop_assert_eq!(codec.event_index(RawRecord::parse(order, &bytes).unwrap()), Some(event));
            }
        }
    }

    #[test]
    fn another_codec_writes_just_its_own_fields(values in values(), mut from in attr(), keep: u64) {
        from.sample_type |= SampleType::REGS_USER | SampleType::STACK_USER;
        let to = Attr { sample_type: from.sample_type & SampleType::from_bits_retain(keep), ..from.clone() };
        let codec = Codec::new(ByteOrder::Big, &[Event { attr: to.clone(), ..Event::default() }]);
        let bytes = encode(&codec, &Record::Sample(sample(&values, &from)));
        prop_assert_eq!(decode(&codec, &bytes), Record::Sample(sample(&values, &to)));
    }

    #[test]
    fn attrs_of_every_size(mut bytes in vec(any::<u8>(), 64..200), order in select(&ORDERS[..])) {
        // Only the size and the reserved half-word are not kept.
        bytes.iter_mut().skip(110).take(2).for_each(|byte| *byte = 0);
        let attr = Attr::from_bytes(order, &bytes);
        prop_assert_eq!(&attr.to_bytes(order, bytes.len())[8..], &bytes[8..]);
        prop_assert_eq!(Attr::from_bytes(order, &attr.to_bytes(order, attr.size())), attr);
    }
}
