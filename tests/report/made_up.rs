//! Writes recordings whose every number is known.
//!
//! All code is JIT code, named by a map file under `--symfs .`, so that any bytes can be a name.

use std::fs::File;

use prec_format::{
    Attr, AttrFlags, Comm, Event, Features, Mmap, OFF_CPU_EVENT, Record, Sample, SampleType,
    StackEnd, StackNote, Switch, Trailer, WAKEUP_EVENT, WaitNote, WriteOptions, Writer, context,
    misc,
};
use prec_testkit::Scratch;

pub const MS: u64 = 1_000_000;
/// The clock's reading when the recording begins.
pub const START: u64 = 100_000 * MS;
pub const PID: i32 = 10;
pub const WHOLE: StackNote = StackNote::new(StackEnd::Root);
const INFERRED: StackNote = {
    let mut note = WHOLE;
    note.inferred = true;
    note
};
const CODE: u64 = 0x10000;

pub struct MadeUp<'a> {
    dir: &'a Scratch,
    pub writer: Writer,
    names: Vec<Vec<u8>>,
}

impl<'a> MadeUp<'a> {
    /// Has cpu-clock at 1000 Hz and, if `waits` gives its `config`, offcpu-time.
    pub fn new(dir: &'a Scratch, waits: Option<u64>) -> Self {
        Self::with_events(dir, waits, false)
    }

    /// Has wake-ups too.
    pub fn with_wakeups(dir: &'a Scratch) -> Self {
        Self::with_events(dir, Some(3), true)
    }

    fn with_events(dir: &'a Scratch, waits: Option<u64>, has_wakeups: bool) -> Self {
        let fields = SampleType::IDENTIFIER
            | SampleType::IP
            | SampleType::TID
            | SampleType::TIME
            | SampleType::CPU;
        let event = |id, name: &str, config| Event {
            attr: Attr {
                kind: Attr::SOFTWARE,
                config,
                sample_period: MS,
                sample_type: fields | SampleType::PERIOD | SampleType::CALLCHAIN | SampleType::RAW,
                flags: AttrFlags::SAMPLE_ID_ALL | AttrFlags::CONTEXT_SWITCH,
                ..Attr::default()
            },
            ids: vec![id],
            name: name.into(),
        };
        let mut events = vec![event(1, "cpu-clock", 0)];
        events.extend(waits.map(|config| event(2, OFF_CPU_EVENT, config)));
        events.extend(has_wakeups.then(|| event(3, WAKEUP_EVENT, 3)));
        let file = File::create(dir.join("perf.data")).unwrap();
        let writer =
            Writer::to_file(file, &events, &Features::default(), WriteOptions::default()).unwrap();
        let mut made_up = Self {
            dir,
            writer,
            names: Vec::new(),
        };
        made_up.name_thread(PID, b"app");
        made_up.add(Record::Mmap(Mmap {
            misc: misc::USER,
            pid: PID,
            tid: PID,
            start: CODE,
            len: CODE,
            path: b"//anon",
            trailer: trailer(PID, 0),
            ..Mmap::default()
        }));
        made_up
    }

    pub fn add(&mut self, record: Record<'_>) {
        self.writer.write_record(&record).unwrap();
    }

    pub fn name_thread(&mut self, tid: i32, name: &[u8]) {
        self.name_thread_at(tid, name, 0);
    }

    pub fn name_thread_at(&mut self, tid: i32, name: &[u8], ms: u64) {
        self.add(Record::Comm(Comm {
            misc: 0,
            pid: PID,
            tid,
            name,
            trailer: trailer(tid, ms),
        }));
    }

    /// The callchain of a stack that is given root first.
    pub fn chain(&mut self, stack: &[impl AsRef<[u8]>]) -> Vec<u64> {
        let address = |name: &[u8]| {
            let index = self
                .names
                .iter()
                .position(|known| known == name)
                .unwrap_or_else(|| {
                    self.names.push(name.to_vec());
                    self.names.len() - 1
                });
            CODE + index as u64
        };
        [context::USER]
            .into_iter()
            .chain(stack.iter().rev().map(AsRef::as_ref).map(address))
            .collect()
    }

    /// One sample at the end of each of the milliseconds `during`.
    pub fn run(
        &mut self,
        tid: i32,
        during: std::ops::Range<u64>,
        stack: &[impl AsRef<[u8]>],
        note: StackNote,
    ) {
        let chain = self.chain(stack);
        for ms in during {
            self.add(Record::Sample(sample(tid, ms + 1, &chain, note)));
        }
    }

    pub fn wait(
        &mut self,
        tid: i32,
        during: std::ops::Range<u64>,
        stack: &[&str],
        preempted: bool,
    ) {
        let period = (during.end - during.start) * MS;
        let raw = WaitNote::new(period, preempted).to_raw();
        let end = if stack.is_empty() {
            StackEnd::NotTaken
        } else {
            StackEnd::Root
        };
        let chain = self.chain(stack);
        let preempt = if preempted {
            misc::SWITCH_OUT_PREEMPT
        } else {
            0
        };
        self.switch(tid, during.start, misc::SWITCH_OUT | preempt);
        self.switch(tid, during.end, 0);
        self.add(Record::Sample(Sample {
            event: 1,
            period,
            raw: &raw,
            ..sample(tid, during.end, &chain, StackNote::new(end))
        }));
    }

    pub fn switch(&mut self, tid: i32, ms: u64, misc: u16) {
        self.add(Record::Switch(Switch {
            misc,
            other: None,
            trailer: trailer(tid, ms),
        }));
    }

    pub fn finish(self, command: &str) {
        let mut features = Features::default();
        features.set_command_line(&["prec", "record", "--", command]);
        self.writer.finish(&features).unwrap();
        let line = |(address, name): (u64, &Vec<u8>)| {
            [format!("{address:x} 1 ").as_bytes(), name, b"\n"].concat()
        };
        self.dir.write(
            format!("tmp/perf-{PID}.map"),
            (CODE..).zip(&self.names).flat_map(line).collect::<Vec<_>>(),
        );
    }
}

pub fn trailer(tid: i32, ms: u64) -> Trailer {
    Trailer {
        pid: PID,
        tid,
        time: START + ms * MS,
        ..Trailer::default()
    }
}

/// A thread runs on the CPU whose number is its distance from the main thread.
pub fn sample(tid: i32, ms: u64, chain: &[u64], note: StackNote) -> Sample<'_> {
    Sample {
        misc: note.into_misc(misc::USER),
        ip: chain.get(1).copied().unwrap_or(0),
        pid: PID,
        tid,
        cpu: (tid - PID) as u32,
        time: START + ms * MS,
        period: MS,
        callchain: chain.into(),
        ..Sample::default()
    }
}

/// 100 ms of two threads. The main one runs for 50 ms, of which 10 have no samples.
pub fn two_threads(dir: &Scratch) {
    let mut file = MadeUp::new(dir, Some(3));
    let helper = PID + 1;
    file.name_thread(helper, b"helper");
    file.switch(PID, 0, 0);
    file.run(PID, 0..30, &["main", "parse"], WHOLE);
    file.wait(PID, 30..50, &["main", "save", "pthread_mutex_lock"], false);
    file.run(PID, 50..56, &["main", "save"], INFERRED);
    file.run(PID, 56..60, &["deep"], StackNote::new(StackEnd::OutOfStack));
    file.wait(PID, 70..80, &["main", "save", "pthread_mutex_lock"], false);
    file.wait(PID, 80..95, &["main", "parse"], true);
    file.wait(PID, 95..100, &[], false);
    file.wait(helper, 0..98, &["serve", "poll"], false);
    file.run(helper, 98..100, &["serve"], WHOLE);
    file.finish("app");
}
