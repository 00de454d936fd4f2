//! The copier on rings made of plain memory, so that wrap-around and overload need no privileges.

use std::sync::Arc;

use crossbeam_channel::{Receiver, bounded, never};
use prec_format::{
    Attr, AttrFlags, ByteOrder, Codec, Event, FileId, Lost, Mmap, RawRecords, Record, Sample,
    SampleType, StackExtension, Switch, Trailer,
};

use super::copy::Copier;
use super::extensions::Extensions;
use super::ring_state::{RingState, SparseEvents};
use super::sender::BatchSender;
use crate::Batch;
use crate::ring::RingKind;

const ROOM: usize = 32 << 10;
const STALE: u8 = 0xee;

fn codec() -> Arc<Codec> {
    let attr = Attr {
        sample_type: SampleType::IDENTIFIER
            | SampleType::TID
            | SampleType::TIME
            | SampleType::STACK_USER,
        flags: AttrFlags::SAMPLE_ID_ALL,
        ..Attr::default()
    };
    Arc::new(Codec::new(
        ByteOrder::NATIVE,
        &[Event {
            attr,
            ids: vec![1, 2],
            name: "test".into(),
        }],
    ))
}

fn copier(channel: usize) -> (Copier, Receiver<Batch>) {
    let (sender, receiver) = bounded(channel);
    (
        Copier::new(codec(), BatchSender::new(sender, never(), 1 << 20)),
        receiver,
    )
}

/// A sample as the kernel leaves it: `used` real bytes, and then whatever the ring held before.
fn sample(id: u64, time: u64, used: usize) -> Vec<u8> {
    let (mut room, mut bytes) = (vec![STALE; ROOM], Vec::new());
    room[..used].fill(1);
    let sample = Sample {
        id,
        pid: 7,
        tid: 7,
        time,
        stack_user: &room,
        ..Sample::default()
    };
    codec().encode_sample(&sample, &mut bytes).unwrap();
    bytes.splice(bytes.len() - 8.., (used as u64).to_ne_bytes());
    bytes
}

fn encoded(record: Record<'_>) -> Vec<u8> {
    let mut bytes = Vec::new();
    codec().encode(&record, &mut bytes).unwrap();
    bytes
}

fn at(time: u64) -> Trailer {
    Trailer {
        time,
        ..Trailer::default()
    }
}

fn switch(time: u64) -> Vec<u8> {
    encoded(Record::Switch(Switch {
        trailer: at(time),
        ..Switch::default()
    }))
}

fn sent_bytes(copier: Copier, receiver: Receiver<Batch>) -> Vec<u8> {
    let reader = std::thread::spawn(move || receiver.iter().flat_map(|it| it.bytes).collect());
    copier.sender.close((0, u64::MAX));
    reader.join().unwrap()
}

fn decoded(bytes: &[u8]) -> Vec<Record<'_>> {
    let codec = codec();
    RawRecords::new(ByteOrder::NATIVE, bytes)
        .map(|raw| codec.decode(raw).unwrap())
        .collect()
}

#[test]
fn only_real_bytes_are_copied_wherever_the_ring_wraps() {
    let ring = [
        sample(1, 10, 100),
        switch(11),
        sample(1, 12, 0),
        sample(1, 13, ROOM),
    ]
    .concat();
    for wrap in (0..=ring.len())
        .step_by(8)
        .filter(|it| it % ROOM < 256 || it % ROOM > ROOM - 64)
    {
        let (mut copier, receiver) = copier(4);
        copier.copy(
            &mut RingState::new(RingKind::Samples, 0),
            &ring[..wrap],
            &ring[wrap..],
        );
        assert_eq!(copier.losses, Default::default());
        let bytes = sent_bytes(copier, receiver);
        assert!(!bytes.contains(&STALE));
        let dump_len = |record: &Record<'_>| {
            if let Record::Sample(it) = record {
                Some(it.stack_user.len())
            } else {
                None
            }
        };
        assert_eq!(
            decoded(&bytes).iter().map(dump_len).collect::<Vec<_>>(),
            [Some(100), None, Some(0), Some(ROOM)]
        );
    }
}

#[test]
fn a_sparse_events_sample_that_raised_the_rings_interrupt_is_left_out() {
    let ring: Vec<_> = (1..=7).flat_map(|time| sample(1, time, 8)).collect();
    let size = ring.len() as u64 / 7;
    for (indexes, position, samples, expected) in [
        // A record that ends at the mark has not passed it.
        (vec![0], 0, 3, &[1, 2, 3, 5, 6][..]),
        (vec![0], 8, 3, &[1, 2, 4, 5, 7]),
        (vec![1], 8, 3, &[1, 2, 3, 4, 5, 6, 7]),
        (vec![0], 8, 1, &[1, 2, 3, 4, 5, 6, 7]),
    ] {
        let (mut copier, receiver) = copier(4);
        let mut state = RingState::new(RingKind::Switches, 0);
        let wake_at = samples * size;
        (state.position, state.sparse) = (position, Some(SparseEvents { indexes, wake_at }));
        copier.copy(&mut state, &ring[..4096], &ring[4096..]);
        let bytes = sent_bytes(copier, receiver);
        let times = decoded(&bytes).into_iter().map(|record| match record {
            Record::Sample(it) => it.time,
            _ => 0,
        });
        assert_eq!(times.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_stalled_pipeline_costs_dump_length_then_samples_and_never_switches() {
    let (mut copier, receiver) = copier(1);
    let (mut samples, mut sideband) = (
        RingState::new(RingKind::Samples, 0),
        RingState::new(RingKind::Sideband, 0),
    );
    for time in 1..=1000 {
        copier.copy(&mut samples, &sample(1, time, ROOM), &[]);
        copier.copy(&mut sideband, &switch(time), &[]);
        copier.sender.end_pass((0, 0));
    }
    let losses = copier.losses;
    let bytes = sent_bytes(copier, receiver);
    assert!(bytes.len() < 3 << 20, "the backlog is bounded");
    let (mut lengths, mut switches, mut lost_samples) = (Vec::new(), 0, 0);
    for record in decoded(&bytes) {
        match record {
            Record::Sample(sample) => lengths.push(sample.stack_user.len()),
            Record::LostSamples(lost) => lost_samples += lost.count,
            _ => switches += 1,
        }
    }
    assert_eq!(
        (switches, lost_samples, lengths.len() as u64 + lost_samples),
        (1000, losses.samples_dropped, 1000)
    );
    assert_eq!(
        lengths.iter().filter(|&&it| it == 8192).count() as u64,
        losses.dumps_shortened
    );
    lengths.dedup();
    assert!(lengths == [ROOM, 8192] && lost_samples > 0);
}

#[test]
fn a_loss_is_counted_by_its_ring_and_a_gap_is_marked_at_both_ends() {
    let ring = [
        switch(10),
        encoded(Record::Lost(Lost {
            id: 1,
            count: 5,
            trailer: at(50),
            misc: 0,
        })),
    ]
    .concat();
    let (mut copier, receiver) = copier(4);
    for kind in [RingKind::Sideband, RingKind::Samples, RingKind::Switches] {
        copier.copy(&mut RingState::new(kind, 0), &ring, &[]);
    }
    assert_eq!(
        (copier.losses.records_lost, copier.losses.samples_lost),
        (5, 5)
    );
    let bytes = sent_bytes(copier, receiver);
    let losses = decoded(&bytes)
        .into_iter()
        .filter_map(|record| match record {
            Record::Lost(it) => Some(("records", it.trailer.time, it.count)),
            Record::LostSamples(it) => Some(("samples", it.trailer.time, it.count)),
            _ => None,
        });
    assert_eq!(
        losses.collect::<Vec<_>>(),
        [("records", 10, 0), ("records", 50, 5), ("samples", 50, 5)]
    );
}

#[test]
fn a_loss_read_from_the_event_is_not_counted_again_at_its_lost_record() {
    let (mut copier, _receiver) = copier(4);
    let mut state = RingState::new(RingKind::Sideband, 0);
    copier.count_losses(&mut state, 0, 5, 40);
    for (count, total) in [(5, 5), (3, 8)] {
        let lost = Lost {
            id: 1,
            count,
            trailer: at(50),
            misc: 0,
        };
        copier.copy(&mut state, &encoded(Record::Lost(lost)), &[]);
        assert_eq!(copier.losses.records_lost, total);
    }
}

#[test]
fn a_loss_without_a_record_is_blamed_on_the_ring_only_if_that_was_full() {
    let (mut copier, _receiver) = copier(4);
    let mut state = RingState::new(RingKind::Samples, 0);
    copier.count_losses(&mut state, 0, 2, 40);
    state.was_full = true;
    copier.count_losses(&mut state, 0, 9, 50);
    assert_eq!(
        (copier.losses.samples_withheld, copier.losses.samples_lost),
        (2, 7)
    );
}

#[test]
fn records_of_dropped_samples_do_not_pile_up() {
    const ROUNDS: u64 = 200_000;
    let (mut copier, receiver) = copier(1);
    let (mut state, ring) = (RingState::new(RingKind::Samples, 0), sample(1, 1, ROOM));
    (0..ROUNDS).for_each(|_| copier.copy(&mut state, &ring, &[]));
    copier.report_drops(&state);
    let bytes = sent_bytes(copier, receiver);
    assert!(bytes.len() < 4 << 20, "{} bytes", bytes.len());
    let counts = decoded(&bytes).into_iter().map(|record| match record {
        Record::LostSamples(lost) => lost.count,
        _ => 1,
    });
    assert_eq!(counts.sum::<u64>(), ROUNDS);
}

#[test]
fn a_thread_watched_twice_is_recorded_once() {
    let (mut copier, receiver) = copier(4);
    copier.duplicates = Some(Default::default());
    let ring = [
        sample(2, 10, 8),
        sample(1, 11, 8),
        sample(1, 20, 8),
        sample(2, 21, 8),
    ]
    .concat();
    copier.copy(&mut RingState::new(RingKind::Samples, 0), &ring, &[]);
    let bytes = sent_bytes(copier, receiver);
    let times = decoded(&bytes).into_iter().map(|it| {
        if let Record::Sample(it) = it {
            it.time
        } else {
            0
        }
    });
    assert_eq!(times.collect::<Vec<_>>(), [10, 21]);
}

const OUTPUT_ID: u64 = 99;

/// A record of the BPF program's run at `time`, with one word of memory.
fn extension(time: u64, address: u64) -> Vec<u8> {
    let ids = 7 << 32 | 7;
    let words = [OUTPUT_ID, ids, time, 0, ids, time, address, 0];
    let header = [&9_u32.to_ne_bytes()[..], &[0, 0], &72_u16.to_ne_bytes()].concat();
    [header, words.map(u64::to_ne_bytes).concat()].concat()
}

fn lost(count: u64) -> Vec<u8> {
    encoded(Record::Lost(Lost {
        id: 1,
        count,
        trailer: at(25),
        misc: 0,
    }))
}

#[test]
fn extensions_go_with_their_own_sample_or_with_none() {
    let ring = [
        // Two for one sample, and none for the next.
        extension(10, 0x1000),
        extension(10, 0x2000),
        sample(1, 11, ROOM),
        sample(1, 12, ROOM),
        // This one's sample was lost, and so was one of the program's records.
        extension(20, 0x3000),
        lost(2),
        sample(1, 26, ROOM),
        // This one's was dropped silently.
        extension(30, 0x4000),
        extension(40, 0x5000),
        sample(1, 39, ROOM),
    ];
    let (mut copier, receiver) = copier(4);
    let mut state = RingState::new(RingKind::Samples, 0);
    state.extensions = Some(Extensions::new(OUTPUT_ID, || 1));
    // A pass over the ring may end between any two records.
    ring.iter().for_each(|it| copier.copy(&mut state, it, &[]));
    assert_eq!(
        (copier.losses.samples_lost, copier.losses.unreadable),
        (1, 0)
    );
    let bytes = sent_bytes(copier, receiver);
    let seen = decoded(&bytes).into_iter().filter_map(|record| {
        let extension = StackExtension::from_record(&record)?;
        Some((
            record.trailer()?.time,
            extension.address,
            extension.bytes.len(),
        ))
    });
    assert_eq!(
        seen.collect::<Vec<_>>(),
        [(11, 0x1000, 8), (11, 0x2000, 8), (39, 0x5000, 8)]
    );
}

#[test]
fn a_build_id_bit_that_leaked_from_another_recorder_is_ignored() {
    let file = FileId::Inode {
        major: 8,
        minor: 1,
        inode: 1234,
        generation: 5,
    };
    let mut ring = encoded(Record::Mmap(Mmap {
        file,
        path: b"/bin/true",
        trailer: at(10),
        ..Mmap::default()
    }));
    ring[4..6].copy_from_slice(&0x4002_u16.to_ne_bytes());
    assert!(matches!(decoded(&ring)[..], [Record::Mmap(it)] if it.file != file));
    let (mut copier, receiver) = copier(4);
    copier.copy(&mut RingState::new(RingKind::Sideband, 0), &ring, &[]);
    let bytes = sent_bytes(copier, receiver);
    assert!(matches!(decoded(&bytes)[..], [Record::Mmap(it)] if it.file == file && it.misc == 2));
}
