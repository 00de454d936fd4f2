//! Which processes are read again from /proc after a loss of records.

use std::sync::{Arc, Mutex};

use prec_format::{
    Attr, AttrFlags, ByteOrder, Codec, Comm, Event, Features, Lost, Record, Sample, SampleType,
    Sorter, Task, Trailer, misc,
};
use prec_symbols::Finder;

use crate::{Live, Options, Pipeline, Recording};

/// The processes that it was asked about.
#[derive(Default)]
struct Proc(Mutex<Vec<i32>>);

impl Live for Proc {
    fn now(&self) -> u64 {
        0
    }

    fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
        0
    }

    fn describe(&self, pid: i32, _: u64, _: &mut Vec<u8>) {
        self.0.lock().unwrap().push(pid);
    }
}

enum Step {
    Fork(i32, i32),
    Exec(i32),
    Sample(i32),
    Loss,
}

/// Each step takes a second.
fn read_again(steps: &[Step]) -> Vec<i32> {
    let event = Event {
        attr: Attr {
            sample_type: SampleType::TID | SampleType::TIME,
            flags: AttrFlags::SAMPLE_ID_ALL,
            ..Attr::default()
        },
        ..Event::default()
    };
    let (codec, mut bytes) = (Codec::new(ByteOrder::NATIVE, &[event]), Vec::new());
    for (step, time) in steps.iter().zip((1..).map(|it| it * 1_000_000_000)) {
        let trailer = Trailer {
            time,
            ..Trailer::default()
        };
        let record = match *step {
            Step::Fork(ppid, pid) => Record::Fork(Task {
                pid,
                tid: pid,
                ppid,
                trailer,
                ..Task::default()
            }),
            Step::Exec(pid) => Record::Comm(Comm {
                misc: misc::COMM_EXEC,
                pid,
                tid: pid,
                name: b"new",
                trailer,
            }),
            Step::Sample(pid) => Record::Sample(Sample {
                pid,
                tid: pid,
                time,
                ..Sample::default()
            }),
            Step::Loss => Record::Lost(Lost {
                count: 1,
                trailer,
                ..Lost::default()
            }),
        };
        codec.encode(&record, &mut bytes).unwrap();
    }
    let proc = Arc::new(Proc::default());
    let mut options = Options::new(Finder::new());
    options.recording = Some(Recording::new(proc.clone()));
    let mut sorter = Sorter::new(ByteOrder::NATIVE, usize::MAX);
    sorter.push_records(&codec, bytes);
    Pipeline::new(&codec, &Features::default(), options).process(sorter.flush_until(u64::MAX));
    proc.0.lock().unwrap().clone()
}

#[test]
fn a_loss_casts_doubt_only_on_mappings_that_it_could_have_cost() {
    use Step::{Exec, Fork, Loss, Sample};
    let steps = [
        Fork(1, 10),
        Loss,
        // It has its parent's mappings, with whatever is missing from them.
        Fork(10, 11),
        Sample(11),
        Sample(11),
        // These start afresh, or from a parent that was read again.
        Fork(10, 12),
        Exec(12),
        Sample(12),
        Fork(12, 13),
        Sample(13),
        Fork(11, 14),
        Sample(14),
        Sample(10),
        Loss,
        Sample(13),
    ];
    assert_eq!(read_again(&steps), [11, 10, 13]);
}
