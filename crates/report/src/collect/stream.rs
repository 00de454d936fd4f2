//! Hands the records of a recording to the collector, in time order and with whole chains.

use std::rc::Rc;

use prec_format::{Codec, DeferredChains, RawRecords, Record};
use prec_pipeline::Replay;

use super::collector::Collector;
use super::sites::{Mapped, Tasks};
use super::{Error, events};

pub(super) fn feed(replay: &mut Replay, collector: &mut Collector<'_>) -> Result<(), Error> {
    let codec = replay.codec().clone();
    collector.has_waits = codec.events().iter().any(events::is_off_cpu);
    // perf writes its sums of short waits at the very end, after their threads have exited.
    let has_late_samples = codec.events().iter().any(events::is_perfs_off_cpu);
    let mut tasks = if has_late_samples {
        Tasks::keeping_exited()
    } else {
        Tasks::default()
    };
    let mut deferred = DeferredChains::default();
    let mut joined = Vec::new();
    while let Some(bytes) = replay.next_records()? {
        for raw in RawRecords::new(codec.byte_order(), bytes) {
            let record = codec.decode(raw)?;
            let is_held = deferred.take(&codec, &record, &mut joined)?;
            drain(&mut joined, &codec, &tasks, collector)?;
            if !is_held {
                collector.add(&record, &codec, &tasks);
                tasks.apply(&record, |mmap| {
                    Rc::new(Mapped {
                        path: mmap.path.to_vec(),
                        file: mmap.file,
                    })
                });
            }
        }
    }
    deferred.finish(&codec, &mut joined)?;
    drain(&mut joined, &codec, &tasks, collector)?;
    collector.end_stretches(&tasks);
    collector.settle_waits();
    Ok(())
}

fn drain(
    samples: &mut Vec<u8>,
    codec: &Codec,
    tasks: &Tasks,
    collector: &mut Collector<'_>,
) -> Result<(), Error> {
    for raw in RawRecords::new(codec.byte_order(), samples) {
        collector.add(&Record::Sample(codec.decode_sample(raw)?), codec, tasks);
    }
    samples.clear();
    Ok(())
}
