//! Wiring the recorder, the pipeline and the writer together.
//!
//! Everything that can be refused is tried before the output gets its name or the command runs.

use std::path::Path;
use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, bail};
use prec_format::{AttrFlags, Codec, Features, OFF_CPU_EVENT};
use prec_pipeline::{Options, Pipeline, Recording, StackWatcher, WaitEvents};
use prec_record::events::Catalog;
use prec_record::host::{HostState, raise_descriptor_limit};
use prec_record::launch::{Gated, Stdout};
use prec_record::synthesize::{Kernel, Synthesizer};
use prec_record::{DumpHint, Opened, Recorder, Target};
use prec_symbols::{Cache, Finder};

use super::control::Control;
use super::flow::{Flow, Shared};
use super::live::System;
use super::running::Running;
use super::{Args, header};
use crate::destination::Destination;
use crate::messages::warn;

pub fn start<'a>(args: &'a Args, output: &'a Path) -> anyhow::Result<Running<'a>> {
    raise_descriptor_limit();
    let (host, catalog) = (HostState::read(), Catalog::system());
    let mut settings = args.settings(&catalog, &host)?;
    let tracing_data = catalog
        .tracing_data(&settings.groups)
        .context("cannot read the tracepoints' formats")?;
    let gated = fork_command(args, &mut settings.target, &host)?;
    take_precedence();
    let (control, writer_token) = Control::new(args.quiet)?;
    let destination = Destination::open_interruptible(output, control.is_stopping.clone())?;

    let (cpus, is_command) = (
        settings.cpus.as_slice().to_vec(),
        matches!(settings.target, Target::Command(_)),
    );
    let mut opened = Opened::new(settings, &catalog, &host)?;
    let has_deep_stacks = !args.no_deep_stacks && !args.no_unwind;
    let (bpf, bpf_fix) = match has_deep_stacks {
        true if args.no_bpf => (None, Some("leave out --no-bpf".into())),
        true => match opened.attach_bpf(&host) {
            Ok(program) => (Some(program), None),
            Err(refusal) => (None, Some(refusal.fix)),
        },
        false => (None, None),
    };
    let input = opened.codec().clone();
    let samples_kernel = input
        .events()
        .iter()
        .any(|it| !it.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL));
    let kernel = samples_kernel.then(Kernel::read);
    let features = header::features(&opened, tracing_data, kernel.as_ref());
    let maps = header::maps(cpus, &opened.threads());
    tell_of_limits(&opened, kernel.as_ref(), &host);

    let live = Arc::new(System::new(input.clone(), bpf));
    let mut recording = Recording::new(live.clone());
    recording.cache = Cache::of_user().filter(|_| !args.no_buildid_cache);
    recording.watcher = has_deep_stacks
        .then(|| StackWatcher::start(live.clone()))
        .transpose()?;
    let waits = opened.waits();
    recording.waits =
        waits.map(|it| WaitEvents::new(it.every_switch, it.some_switches, it.blocked));
    let watcher = recording.watcher.clone();
    let hint = watcher
        .clone()
        .map(|it| Arc::new(move |tid, time, address| it.hint(tid, time, address)) as DumpHint);
    let has_kernel_names = kernel.as_ref().is_some_and(|it| !it.is_hidden());
    let kallsyms = recording
        .cache
        .clone()
        .filter(|_| has_kernel_names)
        .map(keep_kallsyms)
        .transpose()?;

    let (recorder, batches) = Recorder::start(opened, hint).context("cannot start recording")?;
    recording.attached_at = (!is_command).then(|| recorder.started_at());
    // A cgroup's members are known only at the end.
    if args.cgroup.is_empty() {
        live.fix_threads(&recorder);
    }
    let pipeline = pipeline(args, &input, &features, recording);
    let events = pipeline.codec().events();
    let names = events
        .iter()
        .map(|it| it.name.clone())
        .filter(|it| it != OFF_CPU_EVENT)
        .collect();
    let mut writer = destination.writer(events, &features, args.compression.level)?;
    let written = maps
        .iter()
        .try_for_each(|map| writer.write_record(map))
        .and_then(|()| writer.checkpoint());
    written.with_context(|| format!("cannot write {}", output.display()))?;
    let description = describe(&recorder, &input, kernel.as_ref())?;

    let child = gated.map(Gated::start).transpose()?;
    let file = Some(output).filter(|&it| !destination.is_stream() && it == args.output);
    destination.publish()?;
    let shared = Arc::new(Shared::default());
    let flow = Flow {
        input,
        description,
        cpus: host.online.as_slice().len(),
        batches,
        pipeline,
        watcher,
        writer,
        features,
    };
    let flow = Builder::new().name("prec-pipeline".into()).spawn({
        let shared = shared.clone();
        move || (flow.run(&shared), drop(writer_token)).0
    })?;

    Ok(Running {
        args,
        output,
        file,
        events: names,
        samples_switches: waits.is_some_and(|it| it.samples_switches),
        bpf_fix,
        control,
        recorder,
        live,
        child,
        shared,
        flow,
        kallsyms,
    })
}

/// The command waits at a gate until its events are open.
fn fork_command(
    args: &Args,
    target: &mut Target,
    host: &HostState,
) -> anyhow::Result<Option<Gated>> {
    if args.command.is_empty() {
        return Ok(None);
    }
    let stdout = if args.output == Path::new("-") {
        Stdout::ToStderr
    } else {
        Stdout::Inherit
    };
    let gated = Gated::fork(&args.command, stdout)?;
    if let Target::Command(pid) = target {
        *pid = gated.pid();
        if let Some(cause) = gated.escapes_events() {
            let fix = if host.is_privileged() {
                "record the whole machine with -a"
            } else {
                "run prec as root, with -a"
            };
            bail!(
                "{} {cause}, so the kernel would stop recording it as it starts; {fix}",
                args.command[0].display()
            );
        }
    }
    Ok(Some(gated))
}

/// A busy machine is what people record, and a starved pipeline would cost samples. The threads
/// that are started from here on inherit this; the command, which is already forked, does not.
fn take_precedence() {
    if rustix::process::getpriority_process(None) == Ok(0) {
        let _ = rustix::process::setpriority_process(None, -10);
    }
}

fn tell_of_limits(opened: &Opened, kernel: Option<&Kernel>, host: &HostState) {
    opened.notices().iter().for_each(warn);
    if opened.is_user_only() {
        warn(
            "only user code is sampled, so time in the kernel is missing; `prec check` tells how to allow more",
        );
    }
    if kernel.is_some_and(Kernel::is_hidden) {
        warn(host.explain_hidden_kernel());
    }
}

/// On a thread of its own, because the kernel is slow to list its symbols.
fn keep_kallsyms(cache: Cache) -> std::io::Result<JoinHandle<()>> {
    Builder::new().name("prec-kallsyms".into()).spawn(move || {
        if let Err(error) = cache.store_kallsyms() {
            warn(format_args!("no copy was kept of the kernel's symbols, so they have names only until a reboot: {error}"));
        }
    })
}

fn pipeline(args: &Args, input: &Codec, features: &Features, recording: Recording) -> Pipeline {
    let mut options = Options::new(Finder::new());
    options.threads = args.unwind_threads.unwrap_or(options.threads);
    options.unwind = !args.no_unwind;
    options.recording = Some(recording);
    Pipeline::new(input, features, options)
}

fn describe(
    recorder: &Recorder,
    codec: &Codec,
    kernel: Option<&Kernel>,
) -> anyhow::Result<Vec<u8>> {
    let mut records = Vec::new();
    let mut synthesizer = Synthesizer::new(codec, 0, &mut records);
    if let Some(kernel) = kernel {
        synthesizer.kernel(kernel);
    }
    recorder
        .describe(&mut synthesizer)
        .context("cannot list the processes in /proc")?;
    if let hidden @ 1.. = synthesizer.not_permitted() {
        let noun = if hidden == 1 { "process" } else { "processes" };
        let cause = match rustix::process::geteuid().is_root() {
            true => "even root needs CAP_SYS_PTRACE, and the leave of any security module",
            false => "that takes root or CAP_SYS_PTRACE",
        };
        warn(format_args!(
            "the mappings of {hidden} running {noun} may not be read, so stacks there will be cut; {cause}"
        ));
    }
    Ok(records)
}
