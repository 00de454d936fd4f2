//! The BPF program, tried on a deep stack of our own.

use std::hint::black_box;
use std::time::{Duration, Instant};

use prec_format::{ByteOrder, RawRecords, StackExtension};
use prec_record::events::Catalog;
use prec_record::host::{HostState, Refusal};
use prec_record::{Opened, Recorder, Settings, Target};

use super::verdict::Verdict;

/// A busy machine may take this many tries to give a sample.
const MAX_TRIES: usize = 5;

pub fn deep_stacks(host: &HostState) -> Result<Verdict, Refusal> {
    let why = match (0..MAX_TRIES)
        .map(|_| extends_a_sample(host))
        .find(|it| *it != Ok(false))
    {
        Some(Ok(_)) => {
            return Ok(Verdict::Works(
                "stacks beyond 64 KiB and Python's frames are copied at the sample, and are exact"
                    .into(),
            ));
        }
        Some(Err(why)) => why,
        None => Refusal::new(
            "the BPF program loads, but copies nothing",
            "look in `dmesg`; lockdown or a security module may keep it from reading memory",
        ),
    };
    let cause = format!(
        "stacks beyond 64 KiB are inferred or cut, where BPF would make them exact, and running Python lacks some frames or lines: {}",
        why.cause
    );
    Err(Refusal::new(cause, why.fix))
}

fn extends_a_sample(host: &HostState) -> Result<bool, Refusal> {
    let cannot_record = |_| Refusal::new("nothing can be recorded", "see the first line");
    let catalog = Catalog::system();
    let mut settings = Settings::new(Target::Running {
        pids: Vec::new(),
        tids: vec![rustix::thread::gettid().as_raw_pid() as u32],
    });
    settings.groups = catalog.parse(&["cpu-clock"]).unwrap_or_default();
    settings.ring_size = Some(1 << 20);
    let mut opened = Opened::new(settings, &catalog, host)
        .map_err(drop)
        .map_err(cannot_record)?;
    opened.attach_bpf(true, host)?;
    let (recorder, mut batches) = Recorder::start(opened, None)
        .map_err(drop)
        .map_err(cannot_record)?;
    compute_below_a_large_frame();
    recorder.stop(drop);
    let mut is_extended = false;
    while let Some(batch) = batches.receive() {
        let mut records = RawRecords::new(ByteOrder::NATIVE, &batch.bytes);
        is_extended |= records.any(|raw| raw.kind == StackExtension::KIND);
    }
    recorder.finish();
    Ok(is_extended)
}

#[inline(never)]
fn compute_below_a_large_frame() {
    let (mut frame, started) = ([1_u8; 96 << 10], Instant::now());
    while started.elapsed() < Duration::from_millis(10) {
        black_box(&mut frame);
    }
}
