//! Each capability, tried by recording something.

use std::fmt::Display;
use std::time::{Duration, Instant};
use std::{hint, io, iter, thread};

use prec_format::software::{CONTEXT_SWITCHES, CPU_CLOCK};
use prec_format::{
    Attr, AttrFlags as Flag, ByteOrder, Codec, Event, RawRecords, Record, SampleType, context,
};
use prec_record::events::{Catalog, EventError, Rate};
use prec_record::host::{HostState, Refusal, check_namespaces};
use prec_record::launch::{Gated, Stdout};
use prec_record::synthesize::{Kernel, SyscallState};
use prec_record::{CallGraph, OpenError, Opened, Recorder, Settings, Target};
use prec_util::time::nanos;

use super::verdict::Verdict;

type Outcome = Result<Verdict, Refusal>;

/// Small enough to map under any limit on locked memory.
const SMALL_RING: u64 = 32 << 10;
const CLOCK_INTERVAL: Duration = Duration::from_micros(500);

/// A software event that samples every [`CLOCK_INTERVAL`] if it is the clock, and otherwise every hit.
fn software(config: u64, flags: Flag, fields: SampleType) -> Attr {
    let sample_period = if config == CPU_CLOCK {
        nanos(CLOCK_INTERVAL)
    } else {
        1
    };
    Attr {
        kind: Attr::SOFTWARE,
        config,
        sample_period,
        flags,
        sample_type: fields | SampleType::IP,
        ..Attr::default()
    }
}

/// Records around `work` until a record is `wanted`. A busy machine may need several tries.
fn expect_record(
    host: &HostState,
    attr: &Attr,
    cpu: Option<u32>,
    work: impl Fn(),
    wanted: impl Fn(&Record<'_>) -> bool,
) -> Result<(), Refusal> {
    let codec = Codec::new(
        ByteOrder::NATIVE,
        &[Event {
            attr: attr.clone(),
            ..Event::default()
        }],
    );
    for _ in 0..20 {
        let bytes = host.try_recording(attr, cpu, SMALL_RING, &work)?;
        if has_record(&codec, &bytes, &wanted) {
            return Ok(());
        }
    }
    Err(no_records())
}

fn has_record(codec: &Codec, records: &[u8], wanted: impl Fn(&Record<'_>) -> bool) -> bool {
    RawRecords::new(ByteOrder::NATIVE, records)
        .any(|raw| codec.decode(raw).is_ok_and(|it| wanted(&it)))
}

fn no_records() -> Refusal {
    Refusal::new(
        "the event opens, but produces no records",
        "look in `dmesg`; a hypervisor or a security module may be blocking it",
    )
}

fn is_sample(record: &Record<'_>) -> bool {
    matches!(record, Record::Sample(_))
}

fn repeat_briefly(step: impl Fn()) {
    let started = Instant::now();
    while started.elapsed() < Duration::from_millis(5) {
        step();
    }
}

fn compute() {
    repeat_briefly(|| (0..10_000).for_each(|number| _ = hint::black_box(number)));
}

fn sleep_briefly() {
    thread::sleep(Duration::from_millis(1));
}

pub fn own_processes(host: &HostState) -> Outcome {
    check_namespaces()?;
    let attr = Attr {
        sample_stack_user: 512,
        ..software(CPU_CLOCK, Flag::USER_ONLY, SampleType::STACK_USER)
    };
    expect_record(
        host,
        &attr,
        None,
        compute,
        |it| matches!(it, Record::Sample(sample) if !sample.stack_user.is_empty()),
    )?;
    Ok(Verdict::Works("samples come with the user stack".into()))
}

pub fn kernel_stacks(host: &HostState) -> Outcome {
    let attr = software(
        CPU_CLOCK,
        Flag::EXCLUDE_CALLCHAIN_USER,
        SampleType::CALLCHAIN,
    );
    let call_kernel = || repeat_briefly(|| _ = rustix::fs::stat("/"));
    expect_record(
        host,
        &attr,
        None,
        call_kernel,
        |it| matches!(it, Record::Sample(sample) if sample.callchain.get(0) == Some(context::KERNEL) && sample.callchain.len() > 2),
    )?;
    Ok(Verdict::Works(
        "samples in the kernel come with its call chain".into(),
    ))
}

pub fn whole_machine(host: &HostState) -> Outcome {
    // Under a CPU affinity or a quota, the CPU that we are on is the only one sure to be busy.
    let cpu = rustix::thread::sched_getcpu() as u32;
    expect_record(
        host,
        &software(CPU_CLOCK, Flag::empty(), SampleType::TID),
        Some(cpu),
        compute,
        is_sample,
    )?;
    Ok(Verdict::Works(format!(
        "-a, -C and -G, on CPUs {}",
        host.online
    )))
}

/// A real recording of this thread, since each kind of PMU needs its own fallbacks.
pub fn hardware_counters(host: &HostState) -> Outcome {
    let failed = |error: &dyn Display| Refusal::new(error.to_string(), "use `-e cpu-clock`");
    let catalog = Catalog::system();
    let mut settings = Settings::new(Target::Running {
        pids: Vec::new(),
        tids: vec![rustix::thread::gettid().as_raw_pid().unsigned_abs()],
    });
    settings.groups = catalog.parse(&["cycles:u"]).map_err(|it| failed(&it))?;
    settings.rate = Some(Rate::Period(200_000));
    settings.call_graph = CallGraph::None;
    let opened = Opened::new(settings, &catalog, host).map_err(|error| match error {
        OpenError::Refused(_, refusal) => refusal,
        other => failed(&other),
    })?;
    let codec = opened.codec().clone();
    let (recorder, mut batches) = Recorder::start(opened, None).map_err(|it| failed(&it))?;
    (0..4).for_each(|_| compute());
    recorder.stop(drop);
    let mut batches = iter::from_fn(|| batches.receive());
    match batches.any(|batch| has_record(&codec, &batch.bytes, is_sample)) {
        true => Ok(Verdict::Works("`cycles` can be sampled".into())),
        false => Err(no_records()),
    }
}

pub fn tracepoints(host: &HostState) -> Outcome {
    const NAME: &str = "sched:sched_switch";
    let groups = Catalog::system()
        .parse(&[NAME])
        .map_err(|error| match error {
            EventError::Tracefs(_, why) => why.refusal(),
            other => Refusal::new(other.to_string(), "`prec list tracepoint` shows the others"),
        })?;
    let attr = Attr {
        sample_period: 1,
        sample_type: SampleType::RAW,
        ..groups[0].events[0].attr.clone()
    };
    expect_record(host, &attr, None, sleep_briefly, is_sample)?;
    Ok(Verdict::Works(format!(
        "{NAME} can be recorded, and --off-cpu shows wakers"
    )))
}

pub fn off_cpu(host: &HostState) -> Outcome {
    let switches = software(
        CPU_CLOCK,
        Flag::USER_ONLY | Flag::CONTEXT_SWITCH,
        SampleType::empty(),
    );
    expect_record(host, &switches, None, sleep_briefly, |it| {
        matches!(it, Record::Switch(_))
    })?;
    let at_switch = software(CONTEXT_SWITCHES, Flag::empty(), SampleType::CALLCHAIN);
    Ok(
        match (
            expect_record(host, &at_switch, None, sleep_briefly, is_sample),
            read_blocked_child(),
        ) {
            (Ok(()), Ok(())) => {
                Verdict::Works("every wait is timed, with user and kernel stacks".into())
            }
            (Err(why), Ok(())) => Verdict::Partly(
                "every wait is timed, but only long ones get a stack, without kernel frames".into(),
                why,
            ),
            (Err(why), Err(_)) => {
                Verdict::Partly("every wait is timed, but none gets a stack".into(), why)
            }
            (Ok(()), Err(error)) => Verdict::Partly(
                "waits that began before the recording get no stack".into(),
                Refusal::new(
                    format!("/proc/PID/task/TID/syscall cannot be read: {error}"),
                    "run as root, or lower kernel.yama.ptrace_scope",
                ),
            ),
        },
    )
}

/// Reads where a child is blocked, as is done for waits that no sample caught.
fn read_blocked_child() -> io::Result<()> {
    // A container may have no programs but this one, and then the check is skipped.
    let sleep = ["sleep".into(), "60".into()];
    let Ok(child) = Gated::fork(&sleep, Stdout::Inherit).and_then(Gated::start) else {
        return Ok(());
    };
    while SyscallState::of(child.pid(), child.pid())? == SyscallState::Running {
        sleep_briefly();
    }
    Ok(())
}

pub fn locked_memory(host: &HostState) -> Outcome {
    // With the largest stack dumps, a ring of this size holds the samples of a pause of 60 ms at the default rate.
    const LARGE_RING: u64 = 4 << 20;
    let attr = software(CPU_CLOCK, Flag::USER_ONLY, SampleType::empty());
    let cpus = (host.online.as_slice().len() as u64)
        .next_power_of_two()
        .min(64);
    let map = |per_cpu: u64| host.try_recording(&attr, None, per_cpu * cpus, || {});
    let Err(why) = map(LARGE_RING) else {
        return Ok(Verdict::Works(format!(
            "rings of {} MiB for each CPU can be mapped",
            LARGE_RING >> 20
        )));
    };
    let mut smaller = (1..=10).map(|halvings| LARGE_RING >> halvings);
    Ok(match smaller.find(|&size| map(size).is_ok()) {
        Some(size) => Verdict::Partly(
            format!(
                "rings must fit into {} KiB for each CPU, so samples may be lost or their stacks cut",
                size >> 10
            ),
            why,
        ),
        None => Verdict::Fails(why),
    })
}

pub fn kernel_symbols(host: &HostState) -> Outcome {
    match Kernel::read().is_hidden() {
        true => Err(host.explain_hidden_kernel()),
        false => Ok(Verdict::Works("/proc/kallsyms shows addresses".into())),
    }
}
