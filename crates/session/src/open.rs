//! Connecting the recorder to the pipeline.
//!
//! Everything that can be refused is tried here, before there is a sink and before the command runs.

use std::sync::Arc;
use std::thread::{Builder, JoinHandle};

use prec_format::{AttrFlags, Codec};
use prec_pipeline::{Options, Pipeline, Recording, Sink, StackWatcher};
use prec_record::host::{HostState, is_initial_pid_namespace};
use prec_record::launch::Gated;
use prec_record::synthesize::{Kernel, Synthesizer};
use prec_record::{CallGraph, DumpHint, Opened, ProcessFilter, Recorder, Target};
use prec_symbols::{Cache, CacheWriter, Finder};

use crate::live::LiveSystem;
use crate::perf_maps::PerfMaps;
use crate::pipeline_thread::Source;
use crate::python::Pythons;
use crate::reaper::Reaper;
use crate::select::{Matching, OwnThreads, Selector};
use crate::session::Control;
use crate::{Config, Error, Header, Session, header};

/// A recording whose events are open, and that waits for its sink.
///
/// A target that already runs is being sampled, so [`start`](Self::start) should follow at once.
pub struct OpenSession {
    control: Control,
    pub(crate) source: Source,
    command: Option<Gated>,
    starts_paused: bool,
}

impl OpenSession {
    /// Opens what `config` asks for, or the nearest that is permitted.
    pub fn new(config: Config) -> Result<Self, Error> {
        let Config {
            mut settings,
            cache,
            catalog,
            host,
            mut command,
            ..
        } = config;
        let is_unmatched = matches!(&settings.target, Target::Matching(it) if matches_nothing(it));
        let filter = watch_all_for_matches(&mut settings.target, &host);
        let (cpus, unwinds) = (settings.cpus.as_slice().to_vec(), settings.unwinds);
        let is_command = matches!(settings.target, Target::Command(_));
        let is_cgroup = matches!(settings.target, Target::Cgroups(_));
        let has_dumps = matches!(settings.call_graph, CallGraph::Dwarf(_));
        let has_deep_stacks = config.deep_stacks && unwinds;

        let mut opened = Opened::new(settings, &catalog, &host)?;
        let tracing_data = (opened.take_tracing_data())
            .map_err(|error| Error::Start("read the tracepoints' formats", error))?;
        let has_runtimes = config.runtimes && unwinds;
        let wants_bpf = config.bpf && (has_deep_stacks || has_runtimes);
        let bpf = wants_bpf.then(|| opened.attach_bpf(has_deep_stacks, &host));
        let (bpf, bpf_refusal) = match bpf.transpose() {
            Ok(program) => (program, None),
            Err(refusal) => (None, Some(refusal)),
        };
        // With another target, the command's processes could not be told from the rest.
        let may_set_variable = config.environment && is_command && cfg!(target_arch = "x86_64");
        let needs_trampolines = may_set_variable && has_runtimes && has_dumps && bpf.is_none();
        let caused = (command.as_mut().filter(|_| needs_trampolines)).and_then(|it| {
            it.turn_on_python_perf_support()
                .then(|| PerfMaps::caused_by(it.pid()))
        });
        let (perf_maps, cleanup) = caused.unzip();
        let perf_maps = perf_maps.unwrap_or_default();
        let pythons =
            has_runtimes.then(|| Pythons::new(bpf.clone(), bpf_refusal.as_ref(), perf_maps));
        if let Some(pythons) = &pythons {
            opened.set_runtime_hooks(pythons.clone());
        }
        let input = opened.codec().clone();
        let excludes_kernel =
            |it: &prec_format::Event| it.attr.flags.contains(AttrFlags::EXCLUDE_KERNEL);
        let kernel = (!input.events().iter().all(excludes_kernel)).then(Kernel::read);
        let features = header::features(&opened, tracing_data, kernel.as_ref());
        let maps = header::maps(cpus, &opened.threads());
        let mut warnings = limits(&opened, kernel.as_ref(), &host);
        warnings.extend(
            is_unmatched.then(|| "no process matches yet; any that starts will be recorded".into()),
        );
        let samples_switches = opened.waits().is_some_and(|it| it.samples_switches);

        let mut matching = filter.map(|it| Matching::new(it, opened.roles()));
        let own_threads = Some(opened.cpu_wide_events())
            .filter(|it| !it.is_empty())
            .map(OwnThreads::new);
        let roles = opened.roles().to_vec();

        let live = Arc::new(LiveSystem::new(input.clone(), bpf));
        let watcher = has_deep_stacks.then(|| StackWatcher::start(live.clone()));
        let watcher = watcher.transpose().map_err(Error::starting)?;
        let cache_writer =
            (cache.clone()).map(|it| CacheWriter::new(it).with_spares(config.caches_all_binaries));
        let mut recording = Recording::new(live.clone());
        recording.runtimes = has_runtimes;
        recording.capturer = pythons.clone().map(|it| it as _);
        recording.roles = roles;
        let formats = opened.scheduler_formats();
        let wakeup_refusal = formats.and_then(Result::err).cloned();
        recording.scheduler_formats = formats.and_then(Result::ok).unwrap_or_default().into();
        recording.is_in_pid_namespace = !is_initial_pid_namespace();
        (recording.watcher, recording.cache_writer) = (watcher.clone(), cache_writer.clone());
        let has_kernel_names = kernel.as_ref().is_some_and(|it| !it.is_hidden());
        let kallsyms = cache.filter(|_| has_kernel_names).map(store_kallsyms);

        let hint = (watcher.clone())
            .map(|it| Arc::new(move |tid, time, address| it.hint(tid, time, address)) as DumpHint);
        let (recorder, batches) = Recorder::start(opened, hint).map_err(Error::starting)?;
        recording.attached_at = (!is_command).then(|| recorder.started_at());
        // A cgroup's members are known only at the end.
        if !is_cgroup {
            live.freeze_threads(&recorder);
        }
        let mut options = Options::new(Finder::new());
        options.threads = config.unwind_threads.unwrap_or(options.threads);
        (options.unwind, options.recording) = (unwinds, Some(recording));
        let pipeline = Pipeline::new(&input, &features, options);
        let synthesized = synthesize(
            (&recorder, matching.as_mut()),
            &input,
            kernel.as_ref(),
            &mut warnings,
        )?;
        warnings.extend(recorder.follow_changes(&Vec::new));
        let selector = (matching.map(|it| Box::new(it) as Box<dyn Selector>))
            .or(own_threads.map(|it| Box::new(it) as _));
        let reaper = Reaper::new(Box::new(recorder.gone_threads()), recorder.started_at());
        if let Some(pythons) = pythons {
            pythons.mapped_before(&input, &synthesized);
        }

        Ok(Self {
            control: Control {
                header: Header {
                    codec: pipeline.codec().clone(),
                    features: features.clone(),
                    maps,
                },
                recorder,
                live,
                kallsyms: kallsyms.transpose()?,
                warnings,
                bpf_refusal,
                wakeup_refusal,
                samples_switches,
                cleanup,
            },
            source: Source {
                input,
                synthesized,
                cpus: host.online.as_slice().len(),
                batches,
                selector,
                reaper,
                pipeline,
                watcher,
                cache_writer,
                features,
            },
            command,
            starts_paused: false,
        })
    }

    /// What a sink is made from.
    pub fn header(&self) -> &Header {
        &self.control.header
    }

    /// What differs from the configuration or will be missing, in sentences for the user. Those that
    /// are not taken here stay for [`Session::take_warnings`].
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.control.warnings)
    }

    /// Whether the command gets `PYTHONPERFSUPPORT=1`; see [`Config::environment`].
    pub fn sets_python_perf_support(&self) -> bool {
        self.control.cleanup.is_some()
    }

    /// Has the recording begin in a [pause](Session::pause).
    pub fn start_paused(&mut self) {
        self.starts_paused = true;
    }

    pub(crate) fn started_at(&self) -> u64 {
        self.control.recorder.started_at()
    }

    /// Runs the command, if there is one, and begins to give items to `sink`.
    pub fn start<S: Sink + Send + 'static>(self, sink: S) -> Result<Session<S>, Error> {
        let command = self.command.map(Gated::start).transpose()?;
        Session::start(self.control, self.source, command, sink, self.starts_paused)
    }
}

fn matches_nothing(filter: &ProcessFilter) -> bool {
    let mut pids = prec_record::processes().unwrap_or_default().into_iter();
    !pids.any(|pid| pid != std::process::id() && filter.matches(pid))
}

/// Where whole CPUs may be watched, no process that matches is missed, however short its life.
/// Returns the filter that the records then need.
fn watch_all_for_matches(target: &mut Target, host: &HostState) -> Option<ProcessFilter> {
    let Target::Matching(filter) = target else {
        return None;
    };
    let filter = filter.clone();
    (host.is_privileged() || host.paranoid.is_some_and(|level| level <= 0)).then(|| {
        *target = Target::System;
        filter
    })
}

fn limits(opened: &Opened, kernel: Option<&Kernel>, host: &HostState) -> Vec<String> {
    let mut warnings = opened.notices().to_vec();
    if opened.is_user_only() {
        warnings.push(
            "only user code is sampled, so time in the kernel is missing; `prec check` shows how to allow more".into(),
        );
    }
    if kernel.is_some_and(Kernel::is_hidden) {
        warnings.push(host.explain_hidden_kernel().to_string());
    }
    warnings
}

/// On a thread of its own, because the kernel is slow to list its symbols. It may give a warning.
fn store_kallsyms(cache: Cache) -> Result<JoinHandle<Option<String>>, Error> {
    let store = move || {
        let error = cache.store_kallsyms().err()?;
        Some(format!(
            "no copy was kept of the kernel's symbols, so they have names only until a reboot: {error}"
        ))
    };
    let builder = Builder::new().name("prec-kallsyms".into());
    builder.spawn(store).map_err(Error::starting)
}

/// Records of the kernel, and of the target's processes that already run.
fn synthesize(
    (recorder, matching): (&Recorder, Option<&mut Matching>),
    codec: &Codec,
    kernel: Option<&Kernel>,
    warnings: &mut Vec<String>,
) -> Result<Vec<u8>, Error> {
    let mut records = Vec::new();
    let mut synthesizer = Synthesizer::new(codec, 0, &mut records);
    if let Some(kernel) = kernel {
        synthesizer.kernel(kernel);
    }
    let described = match matching {
        Some(matching) => matching.describe(&mut synthesizer),
        None => recorder.describe(&mut synthesizer),
    };
    described.map_err(|error| Error::Start("list the processes in /proc", error))?;
    if let hidden @ 1.. = synthesizer.not_permitted() {
        let noun = if hidden == 1 { "process" } else { "processes" };
        let cause = match rustix::process::geteuid().is_root() {
            true => "even root needs CAP_SYS_PTRACE, and a security module can still deny access",
            false => "that needs root or CAP_SYS_PTRACE",
        };
        warnings.push(format!(
            "no permission to read the mappings of {hidden} running {noun}, so stacks there will be cut; {cause}"
        ));
    }
    Ok(records)
}
