//! The pipeline on constructed records, for cases that a real kernel gives rarely or never.

mod sinks;
mod wakeups;

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use prec_format::{
    Attr, AttrFlags, ByteOrder, Codec, Comm, Event, EventRole, Feature, Features, Lost, Mmap,
    RawRecords, Record, Regs, Sample, SampleType as Has, Sorter, StackEnd, StackNote, Switch, Task,
    Trailer, WaitNote, context, misc,
};
use prec_symbols::Finder;

use crate::{Live, Options, Pipeline, Recording, Summary, Tasks};

const MS: u64 = 1_000_000;
const CPU: usize = 0;
const EVERY_SWITCH: usize = 1;
const SOME_SWITCHES: usize = 2;
const BLOCKED: usize = 3;
pub(crate) const ROLES: [EventRole; 4] = [
    EventRole::Sampling,
    EventRole::EverySwitch,
    EventRole::SomeSwitches,
    EventRole::BlockedThreads,
];
/// Above any real one, so that it is never the test's own.
const PID: i32 = 5_000_000;
const KERNEL: u64 = 0xffff_ffff_8100_0000;

struct Nothing;

impl Live for Nothing {
    fn now(&self) -> u64 {
        0
    }

    fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
}

struct Stream {
    codec: Codec,
    bytes: Vec<u8>,
}

/// A wait as it comes out: where, how long, and the note.
type Wait = (u64, u64, WaitNote);

impl Stream {
    fn new() -> Self {
        let attr = Attr {
            sample_type: Has::IDENTIFIER
                | Has::IP
                | Has::TID
                | Has::TIME
                | Has::PERIOD
                | Has::CALLCHAIN
                | Has::REGS_USER
                | Has::STACK_USER,
            flags: AttrFlags::SAMPLE_ID_ALL,
            sample_regs_user: 0b11 << 7,
            sample_stack_user: 65528,
            ..Attr::default()
        };
        let events: Vec<_> = (1..=4)
            .map(|id| Event {
                attr: attr.clone(),
                ids: vec![id],
                name: "test".into(),
            })
            .collect();
        Self {
            codec: Codec::new(ByteOrder::NATIVE, &events),
            bytes: Vec::new(),
        }
    }

    fn put(&mut self, record: Record<'_>) -> &mut Self {
        self.codec.encode(&record, &mut self.bytes).unwrap();
        self
    }

    /// A thread that ran before the recording.
    fn present(&mut self, tid: i32) -> &mut Self {
        self.put(Record::Fork(Task {
            misc: misc::FORK_EXEC,
            pid: tid,
            tid,
            ..Task::default()
        }))
    }

    fn switch(&mut self, tid: i32, time: u64, misc: u16) -> &mut Self {
        self.put(Record::Switch(Switch {
            misc,
            other: Some((-1, -1)),
            trailer: at(tid, time),
        }))
    }

    /// A sample in the kernel, at an address that tells it from the others.
    fn sample(&mut self, event: usize, tid: i32, time: u64, place: u64) -> &mut Self {
        let (ip, chain) = (KERNEL + place, [context::KERNEL, KERNEL + place]);
        let sample = Sample {
            event,
            misc: misc::KERNEL,
            pid: tid,
            tid,
            time,
            ip,
            period: 10,
            ..Sample::default()
        };
        self.put(Record::Sample(Sample {
            callchain: chain[..].into(),
            ..sample
        }))
    }

    fn wait(&mut self, from: u64, length: u64, events: &[usize], place: u64) -> &mut Self {
        for &event in events {
            self.sample(event, PID, from - 1, place);
        }
        self.switch(PID, from, misc::SWITCH_OUT)
            .switch(PID, from + length, 0)
    }

    fn run(&self, end: u64, threads: usize) -> (Codec, Vec<u8>, Summary) {
        let mut recording = Recording::new(Arc::new(Nothing));
        (recording.roles, recording.attached_at) = (ROLES.into(), Some(MS));
        recording
            .roles
            .resize(self.codec.events().len(), EventRole::Scheduler);
        recording.scheduler_formats = wakeups::FORMATS.into();
        let mut options = Options::new(Finder::new());
        (options.recording, options.threads) =
            (Some(recording), NonZeroUsize::new(threads).unwrap());
        let mut features = Features::default();
        features.set_text(Feature::ARCH, "x86_64");
        let mut pipeline = Pipeline::new(&self.codec, &features, options);
        let mut sorter = Sorter::new(ByteOrder::NATIVE, usize::MAX);
        sorter.push_records(&self.codec, self.bytes.clone());
        let (codec, mut bytes) = (
            pipeline.codec().clone(),
            pipeline.process(sorter.flush_until(u64::MAX)).to_vec(),
        );
        let (last, summary) = pipeline.finish(end);
        bytes.extend(last);
        (codec, bytes, summary)
    }

    fn waits(&self, end: u64) -> Vec<Wait> {
        let (codec, bytes, _) = self.run(end, 1);
        let samples = RawRecords::new(ByteOrder::NATIVE, &bytes).filter_map(|raw| {
            match codec.decode(raw).unwrap() {
                Record::Sample(it) => Some((
                    it.ip.saturating_sub(KERNEL),
                    it.period,
                    WaitNote::from_raw(it.raw)?,
                )),
                _ => None,
            }
        });
        samples.collect()
    }

    /// Where and how long; place 0 is unknown.
    fn lengths(&self, end: u64) -> Vec<(u64, u64)> {
        self.waits(end)
            .into_iter()
            .map(|(place, length, _)| (place, length))
            .collect()
    }
}

fn at(tid: i32, time: u64) -> Trailer {
    Trailer {
        pid: tid,
        tid,
        time,
        ..Trailer::default()
    }
}

fn task(pid: i32, tid: i32, ppid: i32, time: u64) -> Task {
    Task {
        pid,
        tid,
        ppid,
        ptid: ppid,
        time,
        trailer: at(tid, time),
        misc: 0,
    }
}

#[test]
fn reaped_and_idle_tasks_pass_through_and_never_wait() {
    let mut stream = Stream::new();
    for tid in [-1, 0] {
        stream
            .sample(CPU, tid, 2 * MS, 1)
            .sample(EVERY_SWITCH, tid, 3 * MS, 1);
        stream
            .switch(tid, 4 * MS, misc::SWITCH_OUT)
            .switch(tid, 50 * MS, 0);
    }
    let (_, bytes, summary) = stream.run(100 * MS, 1);
    assert_eq!(RawRecords::new(ByteOrder::NATIVE, &bytes).count(), 6);
    assert_eq!(
        (
            summary.samples,
            summary.stacks.ending(StackEnd::NoUserStack),
            summary.malformed
        ),
        (2, 2, 0)
    );
    assert_eq!(summary.waits, Default::default());
}

#[test]
fn waits_are_clipped_to_the_recording() {
    let mut stream = Stream::new();
    stream
        .present(PID)
        .sample(BLOCKED, PID, 5 * MS, 1)
        .switch(PID, 21 * MS, 0);
    stream.sample(EVERY_SWITCH, PID, 30 * MS - 1, 2);
    stream.switch(PID, 30 * MS, misc::SWITCH_OUT | misc::SWITCH_OUT_PREEMPT);
    let waits = stream.waits(100 * MS);
    let seen: Vec<_> = waits
        .iter()
        .map(|&(place, length, note)| (place, length, note.preempted))
        .collect();
    assert_eq!(seen, [(1, 20 * MS, false), (2, 70 * MS, true)]);
}

#[test]
fn a_long_wait_without_a_stack_is_unknown_and_not_its_neighbours() {
    let mut stream = Stream::new();
    stream
        .present(PID)
        .wait(2 * MS, 20 * MS, &[SOME_SWITCHES], 1)
        .wait(30 * MS, 20 * MS, &[], 0);
    assert_eq!(stream.lengths(60 * MS), [(1, 20 * MS), (0, 20 * MS)]);
}

#[test]
fn a_reading_counts_only_if_the_thread_stood_still_all_through_it() {
    let mut stream = Stream::new();
    // The first reading began 5 ns before its wait did.
    stream
        .present(PID)
        .wait(2 * MS, 20 * MS, &[], 0)
        .sample(BLOCKED, PID, 2 * MS + 5, 1);
    stream
        .wait(30 * MS, 20 * MS, &[], 0)
        .sample(BLOCKED, PID, 31 * MS, 2);
    stream
        .wait(60 * MS, 20 * MS, &[], 0)
        .sample(BLOCKED, PID, 80 * MS + 1, 3);
    assert_eq!(
        stream.lengths(90 * MS),
        [(0, 20 * MS), (2, 20 * MS), (0, 20 * MS)]
    );
}

#[test]
fn lost_records_end_a_wait_rather_than_stretch_it() {
    let lost = |count, time| {
        Record::Lost(Lost {
            count,
            trailer: at(0, time),
            ..Lost::default()
        })
    };
    let mut stream = Stream::new();
    stream
        .present(PID)
        .wait(2 * MS, 98 * MS, &[EVERY_SWITCH], 1)
        .put(lost(0, 12 * MS))
        .put(lost(9, 80 * MS));
    assert_eq!(stream.lengths(200 * MS), [(1, 10 * MS), (0, 20 * MS)]);
    let (codec, bytes, _) = stream.run(200 * MS, 1);
    let losses = RawRecords::new(ByteOrder::NATIVE, &bytes)
        .filter(|&raw| matches!(codec.decode(raw), Ok(Record::Lost(_))));
    assert_eq!(
        losses.count(),
        1,
        "the mark at the gap's start is not for the file"
    );
}

#[test]
fn in_a_storm_the_total_is_exact_and_the_shares_are_right() {
    let mut stream = Stream::new();
    // A calm start elsewhere must not attract any of the storm's time.
    stream
        .present(PID)
        .wait(2 * MS, 50_000, &[EVERY_SWITCH, SOME_SWITCHES], 9);
    let rounds = 61 * 3 * 40;
    for round in 0..rounds {
        let (place, length) = if round % 3 == 0 {
            (1, 18_001)
        } else {
            (2, 3000)
        };
        let events: &[usize] = if round % 61 == 0 {
            &[SOME_SWITCHES]
        } else {
            &[]
        };
        stream.wait(3 * MS + round * 20_000, length, events, place);
    }
    let waits = stream.waits(200 * MS);
    let total = |place| {
        waits
            .iter()
            .filter(|it| it.0 == place)
            .map(|it| it.1)
            .sum::<u64>()
    };
    assert_eq!(
        [total(0), total(1), total(2), total(9)],
        [0, rounds / 3 * 18_001, rounds / 3 * 6000, 50_000]
    );
    assert_eq!(
        waits.iter().map(|it| u64::from(it.2.count)).sum::<u64>(),
        rounds + 1
    );
    assert!(waits.len() <= 20 && waits.iter().any(|it| it.2.estimated));
}

/// A thread that waits in `cycle`, given as place, length and repeats, until `end`. Each wait is
/// sampled if `is_sampled` says so of its number, and then loses `shortened_by` to its sample,
/// or gains it if that is negative.
/// Returns the true time of each place.
fn storm(
    stream: &mut Stream,
    during: std::ops::Range<u64>,
    cycle: &[(u64, u64, usize)],
    shortened_by: i64,
    mut is_sampled: impl FnMut(u64) -> bool,
) -> BTreeMap<u64, u64> {
    let waits = cycle
        .iter()
        .flat_map(|&(place, length, times)| std::iter::repeat_n((place, length), times));
    let (mut time, mut truth) = (during.start, BTreeMap::new());
    for (number, (place, length)) in (0..).zip(waits.cycle()) {
        if time + length >= during.end {
            break;
        }
        let (mut from, mut to) = (time + 1, time + length);
        if is_sampled(number) {
            stream.sample(SOME_SWITCHES, PID, time, place);
            from += shortened_by.max(0).unsigned_abs();
            to += shortened_by.min(0).unsigned_abs();
        }
        stream.wait(from, to - from, &[], 0);
        *truth.entry(place).or_default() += to - from;
        time = to + 2000;
    }
    truth
}

/// Chooses one number in about `period`, by no pattern that a cycle could share.
fn by_chance(period: u64) -> impl Fn(u64) -> bool {
    move |number| {
        let mixed = number.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ mixed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32).is_multiple_of(period)
    }
}

#[track_caller]
fn assert_shares(waits: &[Wait], truth: &BTreeMap<u64, u64>, tolerance: f64) {
    let total = |place| {
        waits
            .iter()
            .filter(|it| it.0 == place)
            .map(|it| it.1)
            .sum::<u64>()
    };
    for (&place, &time) in truth {
        let ratio = total(place) as f64 / time as f64;
        assert!((ratio - 1.0).abs() <= tolerance, "place {place}: {ratio}");
    }
    assert_eq!(
        waits.iter().map(|it| it.1).sum::<u64>(),
        truth.values().sum::<u64>()
    );
}

#[test]
fn a_rare_caller_with_longer_waits_gets_its_time_from_few_examples() {
    for cycle in [
        [(1, 3000, 30), (2, 90_000, 1)],
        [(1, 9000, 60), (2, 85_000, 1)],
        [(1, 20_000, 300), (2, 900_000, 1)],
        [(1, 40_000, 8), (2, 60_000, 1)],
    ] {
        let mut stream = Stream::new();
        let truth = storm(stream.present(PID), MS..1000 * MS, &cycle, 0, by_chance(59));
        assert_shares(&stream.waits(1000 * MS), &truth, 0.001);
    }
}

#[test]
fn a_wait_that_its_sample_shortened_stands_for_its_own_caller() {
    // Sampled, the second caller's waits are as long as the first caller's usual ones.
    let cycle = [(1, 30_000, 5), (2, 45_000, 1)];
    let mut stream = Stream::new();
    let truth = storm(
        stream.present(PID),
        MS..500 * MS,
        &cycle,
        15_000,
        by_chance(23),
    );
    assert_shares(&stream.waits(500 * MS), &truth, 0.001);
}

#[test]
fn a_wait_that_its_peers_sample_lengthened_is_not_taken_for_a_longer_callers() {
    // The two threads share a count of switches, so a wait never has both of their samples.
    const COST: u64 = 8000;
    let (mut stream, is_sampled, peer) = (Stream::new(), by_chance(23), PID + 1);
    stream.present(PID).present(peer);
    let (mut time, mut truth) = (MS, BTreeMap::new());
    for number in 0..20_000 {
        let (place, length) = match number % 20 {
            0 => (2, 16_000 + COST),
            _ => (1, 16_000),
        };
        let mut end = time + length;
        if is_sampled(number) {
            stream.sample(SOME_SWITCHES, PID, time - 1, place);
        }
        stream
            .switch(PID, time, misc::SWITCH_OUT)
            .switch(peer, time + 500, 0);
        if !is_sampled(number) && is_sampled(number + 1_000_000) {
            stream.sample(SOME_SWITCHES, peer, end - 500, 9);
            end += COST;
        }
        stream
            .switch(peer, end - 500, misc::SWITCH_OUT)
            .switch(PID, end, 0);
        *truth.entry(place).or_insert(0) += end - time;
        time = end + 2000;
    }
    let waits = stream.waits(time);
    let found: u64 = waits.iter().filter(|it| it.0 == 2).map(|it| it.1).sum();
    assert!(
        found.abs_diff(truth[&2]) * 100 <= truth[&2],
        "{found} of {truth:?}"
    );
}

#[test]
fn waits_that_their_samples_lengthened_keep_their_shares_at_any_length() {
    // Each is just below a multiple of 1,024 ns, where a boundary could part waits from their samples.
    for length in (4..=32).map(|it| it * 1024 - 100) {
        for (other, lengthened_by) in [(length, 300), (length, 1500), (11_000, 300)] {
            let cycle = [(1, other, 49), (2, length, 12)];
            let mut stream = Stream::new();
            let during = MS..MS + 10_000 * (other + 2000);
            let truth = storm(
                stream.present(PID),
                during.clone(),
                &cycle,
                -lengthened_by,
                |it| it % 7 == 0,
            );
            assert_shares(&stream.waits(during.end), &truth, 0.05);
        }
    }
}

#[test]
fn spans_are_short_and_a_stack_from_another_time_is_marked() {
    let mut stream = Stream::new();
    // Only the first wait of the first phase is sampled, and the last few of the second.
    stream.present(PID);
    storm(&mut stream, MS..300 * MS, &[(1, 500_000, 1)], 0, |it| {
        it == 0
    });
    storm(
        &mut stream,
        300 * MS..600 * MS,
        &[(2, 500_000, 1)],
        0,
        |it| it > 590,
    );
    let waits = stream.waits(600 * MS);
    let spanned = waits
        .iter()
        .filter_map(|it| Some((it.0, it.2.span?, it.2.borrowed)));
    assert!(spanned.clone().count() >= 15);
    for (place, (start, end), borrowed) in spanned {
        assert!(end - start <= 48 * MS);
        let (to_first, to_second) = (start.saturating_sub(2 * MS), (596 * MS).saturating_sub(end));
        assert_eq!(place, if to_first < to_second { 1 } else { 2 }, "{start}");
        assert_eq!(borrowed, to_first.min(to_second) > 50 * MS, "{start}");
    }
}

#[test]
fn examples_outlive_a_new_mapping_unless_they_run_through_it() {
    for (start, keeps_example) in [(0x1000, true), (KERNEL, false)] {
        let mut stream = Stream::new();
        stream.present(PID);
        for time in [MS, 50 * MS] {
            stream.put(Record::Mmap(Mmap {
                misc: misc::USER,
                pid: PID,
                start,
                len: 0x1000,
                path: b"/no/such/file",
                trailer: at(PID, time),
                ..Mmap::default()
            }));
        }
        storm(&mut stream, 2 * MS..100 * MS, &[(1, 500_000, 1)], 0, |it| {
            it == 0
        });
        let is_known = stream.lengths(100 * MS).iter().all(|it| it.0 == 1);
        assert_eq!(is_known, keeps_example);
    }
}

#[test]
fn waits_unlike_any_example_stay_unknown() {
    let mut stream = Stream::new();
    let cycle = [(1, 10_000, 9), (2, 500_000, 1)];
    let mut truth = storm(stream.present(PID), MS..100 * MS, &cycle, 0, |it| {
        it % 10 == 0
    });
    let unsampled = truth.remove(&2).unwrap();
    truth.insert(0, unsampled);
    assert_shares(&stream.waits(100 * MS), &truth, 0.0);
}

#[test]
fn the_old_id_of_a_thread_that_execs_does_not_go_on_waiting() {
    let switch = |tid, time, misc| {
        let trailer = Trailer {
            pid: PID,
            ..at(tid, time)
        };
        Record::Switch(Switch {
            misc,
            other: Some((-1, -1)),
            trailer,
        })
    };
    let mut stream = Stream::new();
    stream
        .present(PID)
        .put(Record::Fork(task(PID, PID + 1, PID, 2 * MS)))
        .put(switch(PID + 1, 3 * MS, 0))
        .put(Record::Exit(task(PID, PID, 1, 4 * MS)))
        // The main thread's last switch, after the two have exchanged ids.
        .put(switch(PID + 1, 5 * MS, misc::SWITCH_OUT))
        .put(Record::Comm(Comm {
            misc: misc::COMM_EXEC,
            pid: PID,
            tid: PID,
            name: b"new",
            trailer: at(PID, 6 * MS),
        }))
        .wait(10 * MS, 20 * MS, &[EVERY_SWITCH], 1);
    assert_eq!(stream.lengths(100 * MS), [(0, MS), (1, 20 * MS)]);
}

#[test]
fn merged_waits_are_written_before_their_threads_exit() {
    let mut stream = Stream::new();
    stream
        .present(PID)
        .wait(2 * MS, 500, &[EVERY_SWITCH], 1)
        .wait(3 * MS, 700, &[EVERY_SWITCH], 1);
    stream.wait(4 * MS, 600, &[EVERY_SWITCH], 1);
    stream
        .put(Record::Exit(task(PID, PID, 1, 5 * MS)))
        .switch(PID, 6 * MS, misc::SWITCH_OUT);
    let (codec, bytes, summary) = stream.run(100 * MS, 1);
    let records = RawRecords::new(ByteOrder::NATIVE, &bytes).map(|raw| codec.decode(raw).unwrap());
    assert!(
        !records
            .skip_while(|it| !matches!(it, Record::Exit(_)))
            .any(|it| matches!(it, Record::Sample(_)))
    );
    assert_eq!((summary.waits.blocked, summary.waits.count), (1800, 3));
}

#[test]
fn each_sample_sees_the_mappings_of_its_moment_on_any_number_of_threads() {
    let mut stream = Stream::new();
    stream.present(PID);
    for step in 0..3000 {
        let (time, start) = (MS + step * 10, 0x1000 * (step + 1));
        // Every other sample comes just before its code is mapped.
        let mapped_at = if step % 2 == 0 { time - 1 } else { time + 1 };
        let mmap = Mmap {
            misc: misc::USER,
            pid: PID,
            start,
            len: 0x1000,
            path: b"/no/such/file",
            ..Mmap::default()
        };
        stream.put(Record::Mmap(Mmap {
            trailer: at(PID, mapped_at),
            ..mmap
        }));
        let values = [0x7000_0000, start];
        let regs_user = Regs {
            abi: Regs::ABI_64,
            mask: 0b11 << 7,
            values: values[..].into(),
        };
        let sample = Sample {
            misc: misc::USER,
            pid: PID,
            tid: PID,
            time,
            regs_user,
            ..Sample::default()
        };
        stream.put(Record::Sample(Sample {
            stack_user: &[0; 8],
            ..sample
        }));
    }
    let (codec, bytes, summary) = stream.run(MS, 1);
    let ends = RawRecords::new(ByteOrder::NATIVE, &bytes).filter_map(|raw| {
        match codec.decode(raw).unwrap() {
            Record::Sample(it) => Some(StackNote::from_misc(it.misc)?.end),
            _ => None,
        }
    });
    assert!(
        ends.eq([StackEnd::NoBinary, StackEnd::Unmapped]
            .into_iter()
            .cycle()
            .take(3000))
    );
    assert_eq!(
        (summary.missing.len(), summary.missing[0].samples),
        (1, 1500)
    );
    for threads in [2, 7] {
        assert!(stream.run(MS, threads).1 == bytes);
    }
}

#[test]
fn tasks_are_forgotten_some_time_after_their_last_thread() {
    let mut tasks = Tasks::default();
    let mut apply = |record| tasks.apply(&record, |_| ());
    apply(Record::Comm(Comm {
        pid: 1,
        tid: 1,
        name: b"parent",
        ..Comm::default()
    }));
    apply(Record::Mmap(Mmap {
        misc: misc::USER,
        pid: 1,
        len: 10,
        ..Mmap::default()
    }));
    for (pid, tid, parent) in [(2, 2, 1), (2, 3, 2), (4, 4, 1), (5, 5, 1)] {
        apply(Record::Fork(task(pid, tid, parent, 1)));
    }
    for pid in [2, 4, 5] {
        apply(Record::Exit(task(pid, pid, 1, 2)));
    }
    apply(Record::Fork(task(5, 5, 1, 3)));
    apply(Record::Exit(task(9, 9, 1, 10_000 * MS)));
    let is_known = |pid| {
        tasks.space(pid).is_some_and(|it| it.find(5).is_some())
            && tasks.name(pid) == Some(b"parent")
    };
    // 2 still has a thread, and 5 is a new process.
    assert_eq!([2, 4, 5].map(is_known), [true, false, true]);
    assert!(tasks.space(4).is_none() && tasks.name(4).is_none());
}
