//! What sinks get: items of their own moment, across pauses and changes of sink.

use prec_format::{BuildId, BuildIdEntry, FileId, Ksymbol, Malformed};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{Encoder, Item, Sink, ThreadState};

/// The address that [`Log`] looks up for every sample.
const CODE: u64 = 0x1800;

/// Items as lines.
#[derive(Debug, Default, PartialEq)]
struct Log {
    samples: Vec<String>,
    /// Where, the start and the end.
    waits: Vec<(u64, u64, u64)>,
    intervals: Vec<(String, u64, u64, ThreadState)>,
    pauses: Vec<(u64, u64)>,
    records: Vec<String>,
}

fn text(name: Option<&[u8]>) -> String {
    name.unwrap_or(b"?").escape_ascii().to_string()
}

impl Sink for Log {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        match item {
            Item::Wakeup(_) => {}
            Item::Sample(it) => {
                let mapping = it.task.space().and_then(|space| space.find(CODE));
                let code = mapping.map_or("none".into(), |it| {
                    let offset = it.offset + CODE - it.start;
                    format!("{}+{offset:#x}", text(Some(&it.backing.path)))
                });
                let (name, process) = (text(it.task.name()), text(it.task.process_name()));
                self.samples.push(format!("{name} of {process} in {code}"));
            }
            Item::Wait(it) => {
                let Sample {
                    ip, time, period, ..
                } = *it.resolved.sample;
                self.waits
                    .push((ip.saturating_sub(KERNEL), time - period, time));
            }
            Item::Interval(it) => {
                let name = text(it.task.name());
                self.intervals
                    .push((name, it.time.start, it.time.end, it.state));
            }
            Item::Pause(it) => self.pauses.push((it.start, it.end)),
            Item::Record(it) => self.records.push(match &*it.decode()? {
                Record::Mmap(it) => format!("{} {:?}", text(Some(it.path)), it.file),
                Record::Ksymbol(it) => text(Some(it.name)),
                other => other.kind().to_string(),
            }),
        }
        Ok(())
    }
}

/// A pipeline that is fed a stream bit by bit.
struct Feeder {
    pipeline: Pipeline,
    sorter: Sorter,
}

impl Feeder {
    fn new(codec: &Codec, bytes: &[u8], features: &Features, recording: Option<Recording>) -> Self {
        let mut options = Options::new(Finder::new());
        options.recording = recording;
        let mut sorter = Sorter::new(ByteOrder::NATIVE, usize::MAX);
        sorter.push_records(codec, bytes.to_vec());
        Self {
            pipeline: Pipeline::new(codec, features, options),
            sorter,
        }
    }

    fn of_file(codec: &Codec, bytes: &[u8]) -> Self {
        Self::new(codec, bytes, &Features::default(), None)
    }

    fn live(stream: &Stream, set_up: impl FnOnce(&mut Recording)) -> Self {
        let mut recording = Recording::new(Arc::new(Nothing));
        (recording.roles, recording.attached_at) = (ROLES.into(), Some(MS));
        set_up(&mut recording);
        Self::new(
            &stream.codec,
            &stream.bytes,
            &Features::default(),
            Some(recording),
        )
    }

    fn feed(&mut self, until: u64, sink: &mut dyn Sink) {
        self.pipeline.feed(self.sorter.flush_until(until), sink);
    }

    fn finish(mut self, end: u64, mut log: Log) -> Log {
        self.feed(u64::MAX, &mut log);
        assert_eq!(self.pipeline.finish_into(end, &mut log).malformed, 0);
        log
    }
}

impl Stream {
    fn name(&mut self, (pid, tid): (i32, i32), time: u64, name: &str, misc: u16) -> &mut Self {
        self.put(Record::Comm(Comm {
            misc,
            pid,
            tid,
            name: name.as_bytes(),
            trailer: at(tid, time),
        }))
    }

    fn map(&mut self, pid: i32, time: u64, start: u64, len: u64, path: &str) -> &mut Self {
        self.put(Record::Mmap(Mmap {
            misc: if pid < 0 { misc::KERNEL } else { misc::USER },
            pid,
            start,
            len,
            path: path.as_bytes(),
            trailer: at(pid, time),
            ..Mmap::default()
        }))
    }
}

#[test]
fn each_item_has_the_task_of_its_own_moment_although_all_come_in_one_run() {
    let (mut stream, main) = (Stream::new(), (PID, PID));
    stream
        .name(main, 1, "old", 0)
        .map(PID, 2, 0x1000, 0x1000, "/a");
    stream.switch(PID, 10, 0).sample(CPU, PID, 11, 0);
    stream
        .map(PID, 12, 0x1400, 0x1000, "/b")
        .sample(CPU, PID, 13, 0);
    stream
        .name(main, 20, "new", misc::COMM_EXEC)
        .sample(CPU, PID, 21, 0);
    stream.switch(PID, 30, misc::SWITCH_OUT).switch(PID, 70, 0);
    stream.put(Record::Exit(task(PID, PID, 1, 80)));
    let log = Feeder::of_file(&stream.codec, &stream.bytes).finish(0, Log::default());
    assert_eq!(
        log.samples,
        [
            "old of old in /a+0x800",
            "old of old in /b+0x400",
            "new of new in none"
        ]
    );
    let ran = ThreadState::Running(u32::MAX);
    let expected = [
        ("old", 10, 20, ran),
        ("new", 20, 30, ran),
        ("new", 30, 70, ThreadState::Blocked),
        ("new", 70, 80, ran),
    ];
    assert_eq!(
        log.intervals,
        expected.map(|(name, a, b, c)| (name.to_owned(), a, b, c))
    );
}

#[test]
fn an_open_wait_is_split_between_two_sinks_and_keeps_its_stack() {
    let mut stream = Stream::new();
    stream
        .present(PID)
        .wait(10 * MS, 90 * MS, &[EVERY_SWITCH], 7);
    let (mut feeder, mut first) = (Feeder::live(&stream, |_| {}), Log::default());
    feeder.feed(40 * MS, &mut first);
    feeder.pipeline.detach(40 * MS, &mut first);
    assert_eq!(first.waits, [(7, 10 * MS, 40 * MS)]);
    assert_eq!(
        feeder.finish(200 * MS, Log::default()).waits,
        [(7, 40 * MS, 100 * MS)]
    );
}

#[test]
fn a_pause_has_neither_samples_nor_waiting() {
    let mut stream = Stream::new();
    stream.present(PID).sample(CPU, PID, 5 * MS, 0);
    stream
        .wait(10 * MS, 20 * MS, &[EVERY_SWITCH], 1)
        .sample(CPU, PID, 35 * MS, 0);
    stream
        .wait(40 * MS, MS / 2, &[EVERY_SWITCH], 2)
        .name((PID, PID), 45 * MS, "renamed", 0);
    stream
        .wait(50 * MS, 30 * MS, &[EVERY_SWITCH], 3)
        .sample(CPU, PID, 85 * MS, 0);
    let (mut feeder, mut log) = (Feeder::live(&stream, |_| {}), Log::default());
    for (time, is_paused) in [(20 * MS, true), (25 * MS, true), (60 * MS, false)] {
        feeder.feed(time, &mut log);
        feeder.pipeline.set_paused(is_paused, time, &mut log);
    }
    let log = feeder.finish(100 * MS, log);
    assert_eq!(
        log.samples,
        ["? of ? in none", "renamed of renamed in none"]
    );
    assert_eq!(log.waits, [(1, 10 * MS, 20 * MS), (3, 60 * MS, 80 * MS)]);
    assert_eq!(log.pauses, [(20 * MS, 60 * MS)]);
    let off_cpu = log
        .intervals
        .iter()
        .filter(|it| it.3 == ThreadState::Blocked);
    let off_cpu: Vec<_> = off_cpu.map(|it| (it.1 / MS, it.2 / MS)).collect();
    assert_eq!(off_cpu, [(10, 20), (60, 80)]);
    assert!((log.intervals.iter()).all(|it| it.2 <= 20 * MS || it.1 >= 60 * MS));
}

#[test]
fn a_pause_is_split_between_files_and_ends_with_the_records_of_a_killed_one() {
    let mut stream = Stream::new();
    stream.present(PID).wait(40 * MS, 10 * MS, &[], 1);
    let mut feeder = Feeder::live(&stream, |_| {});
    let codec = feeder.pipeline.codec().clone();
    let [mut first, mut second] = [(); 2].map(|()| Encoder::new(&codec));
    feeder.feed(10 * MS, &mut first);
    feeder.pipeline.set_paused(true, 10 * MS, &mut first);
    feeder.pipeline.detach(30 * MS, &mut first);
    feeder.pipeline.synthesize(&mut second);
    feeder.feed(u64::MAX, &mut second);
    for (file, pause) in [(first, (10 * MS, 30 * MS)), (second, (30 * MS, 50 * MS))] {
        let log = Feeder::of_file(&codec, file.records()).finish(0, Log::default());
        assert_eq!((log.pauses, log.intervals), (vec![pause], vec![]));
    }
}

#[test]
fn roles_hold_wherever_their_events_are_in_the_list() {
    let run = |[cpu, every_switch]: [usize; 2], set_up: &dyn Fn(&mut Recording)| {
        let mut stream = Stream::new();
        stream
            .present(PID)
            .sample(cpu, PID, 5 * MS, 0)
            .wait(10 * MS, 20 * MS, &[every_switch], 1);
        let mut feeder = Feeder::live(&stream, set_up);
        let codec = feeder.pipeline.codec().clone();
        let mut file = Encoder::new(&codec);
        feeder.feed(u64::MAX, &mut file);
        let log = Feeder::of_file(&codec, file.records()).finish(0, Log::default());
        (log.samples.len(), log.waits)
    };
    let expected = (1, vec![(1, 10 * MS, 30 * MS)]);
    assert_eq!(run([CPU, EVERY_SWITCH], &|_| {}), expected);
    assert_eq!(run([3, 2], &|it| it.roles.reverse()), expected);
    #[expect(deprecated, reason = "it is released, and must keep working")]
    let by_index = |it: &mut Recording| {
        (it.roles, it.waits) = (Vec::new(), Some(crate::WaitEvents::new(1, 2, 3)));
    };
    assert_eq!(run([CPU, EVERY_SWITCH], &by_index), expected);
}

#[test]
fn a_new_sink_is_told_of_the_kernel_and_of_build_ids_but_not_of_what_has_gone() {
    let (mut stream, mut features) = (Stream::new(), Features::default());
    let id = BuildId::new(&[7; 20]);
    features.add_build_id(&BuildIdEntry {
        misc: misc::USER,
        pid: -1,
        id,
        path: b"/app".into(),
    });
    stream.map(-1, 1, KERNEL, 0x1000, "[kernel]");
    for (name, start, flags) in [("stays", 1, 0), ("goes", 2, 0), ("goes", 2, 1)] {
        stream.put(Record::Ksymbol(Ksymbol {
            misc: 0,
            start,
            len: 1,
            kind: 1,
            flags,
            name: name.as_bytes(),
            trailer: at(0, 2),
        }));
    }
    stream
        .present(PID)
        .map(PID, 3, 0x1000, 0x1000, "/old")
        .map(PID, 4, 0x1000, 0x1000, "/app");
    stream
        .present(PID + 1)
        .map(PID + 1, 5, 0x1000, 0x1000, "/gone");
    stream.put(Record::Exit(task(PID + 1, PID + 1, 1, 6)));
    let (mut feeder, mut log) = (
        Feeder::new(&stream.codec, &stream.bytes, &features, None),
        Log::default(),
    );
    feeder.feed(u64::MAX, &mut Log::default());
    feeder.pipeline.synthesize(&mut log);
    let kernel = format!("[kernel] {:?}", FileId::default());
    let app = format!("/app {:?}", FileId::BuildId(id));
    assert_eq!(log.records, ["stays", &kernel, "FORK", &app, "FORK"]);
}

/// Forks, execs, renames, maps and exits as `choices` say, and samples every living thread after each.
fn lives(choices: &[(u8, usize, u64)]) -> Stream {
    let (mut stream, mut living) = (Stream::new(), vec![(PID, PID)]);
    stream.present(PID).name((PID, PID), 0, "first", 0);
    for (step, &(action, pick, size)) in (1..).zip(choices) {
        let (time, new, label) = (step as u64 * 10, PID + step, format!("/{step}"));
        let thread @ (pid, tid) = living[pick % living.len()];
        match action {
            0 | 1 => {
                let child = if action == 0 { new } else { pid };
                stream.put(Record::Fork(Task {
                    ptid: tid,
                    ..task(child, new, pid, time)
                }));
                living.push((child, new));
            }
            2 if pid == tid => {
                stream.name(thread, time, &label, misc::COMM_EXEC);
                living.retain(|it| it.0 != pid || *it == thread);
            }
            3 => drop(stream.name(thread, time, &label, 0)),
            4 if living.len() > 1 => {
                stream.put(Record::Exit(task(pid, tid, 1, time)));
                living.retain(|it| *it != thread);
            }
            _ => drop(stream.map(pid, time, pick as u64 * 0x100, size * 0x100, &label)),
        }
        for &(pid, tid) in &living {
            stream.put(Record::Sample(Sample {
                pid,
                tid,
                time: time + 1,
                ..Sample::default()
            }));
        }
    }
    stream
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(12), ..Default::default() })]

    #[test]
    fn two_files_read_apart_give_what_one_would(
        choices in prop::collection::vec((0..8_u8, 0..32_usize, 1..32_u64), 1..40),
        split_at in 0..400_u64,
    ) {
        let stream = lives(&choices);
        let whole = Feeder::of_file(&stream.codec, &stream.bytes).finish(0, Log::default());

        let mut feeder = Feeder::of_file(&stream.codec, &stream.bytes);
        let codec = feeder.pipeline.codec().clone();
        let [mut first, mut second] = [(); 2].map(|()| Encoder::new(&codec));
        feeder.feed(split_at, &mut first);
        feeder.pipeline.detach(split_at, &mut first);
        feeder.pipeline.synthesize(&mut second);
        feeder.feed(u64::MAX, &mut second);
        let read = |file: Encoder| Feeder::of_file(&codec, file.records()).finish(0, Log::default());
        prop_assert_eq!([read(first).samples, read(second).samples].concat(), whole.samples);
    }
}
