//! The arguments of `prec record`, and the configuration that they produce.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, FromArgMatches, value_parser};
use prec_record::events::{Catalog, Group, Rate};
use prec_record::host::{HostState, raise_descriptor_limit};
use prec_record::launch::Stdout;
use prec_record::{CallGraph, Settings};
use prec_session::Config;

use super::control::Channel;
use super::delay::Delay;
use super::long_run::{LongRun, SwitchMode};
use super::targets::Targets;
use super::values::{Frequency, call_graph, clock, duration, frequency, ring_size, time_or_size};
use crate::commands::report::is_report_path;
use crate::destination::Compression;

/// Record a command, running processes or the whole machine
///
/// With no command and no other target, the whole machine is recorded until Ctrl-C.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    // First, since the other fields take their values out of the matches.
    #[command(flatten)]
    typed: Typed,

    /// The command to record. With another target, it only sets how long to record
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,

    #[command(flatten)]
    pub targets: Targets,

    /// Stop after this long, such as 10, 0.5, 200ms or 5m. A command that is still running is terminated
    #[arg(long, help_heading = "Target", value_name = "SECS", value_parser = duration)]
    pub duration: Option<Duration>,

    /// Start sampling after so many milliseconds, or sample only in ranges such as 100-200,300-400.
    /// With -1, wait for --control to say `enable`
    #[arg(short = 'D', long, help_heading = "Target", value_name = "MS", allow_negative_numbers = true, value_parser = Delay::parse)]
    pub delay: Option<Delay>,

    /// Take the commands enable, disable, snapshot, stop, ping and evlist from fifo:PATH or fd:N. A second path or number, after a comma, gets the acks
    #[arg(long, help_heading = "Target", value_name = "CHANNEL", value_parser = Channel::parse)]
    pub control: Option<Channel>,

    /// The events to sample, in perf's syntax, or uprobe:BINARY:FUNCTION or usdt:BINARY:PROVIDER:NAME;
    /// see `prec list` [default: cycles, or else cpu-clock]
    #[arg(short, long, help_heading = "Sampling")]
    event: Vec<String>,

    /// Keep only some hits of the tracepoints in the -e before it, as with 'count > 4096 && fd == 1'
    #[arg(long, help_heading = "Sampling", value_name = "EXPRESSION")]
    filter: Vec<String>,

    /// Samples per second, or `max` [default: 999, or 19 with --push]
    #[arg(short = 'F', long, help_heading = "Sampling", value_name = "HZ", value_parser = frequency)]
    freq: Option<Frequency>,

    /// Take one sample every N events
    #[arg(
        short,
        long,
        help_heading = "Sampling",
        value_name = "N",
        conflicts_with = "freq"
    )]
    #[arg(value_parser = value_parser!(u64).range(1..=i64::MAX as u64))]
    count: Option<u64>,

    /// Also record where threads wait and, where that is permitted, what wakes them
    #[arg(long, help_heading = "Sampling", conflicts_with = "no_switch_events")]
    off_cpu: bool,

    /// With --off-cpu, leave out the wake-ups, for a smaller file and less overhead
    #[arg(long, help_heading = "Sampling")]
    no_wakeups: bool,

    /// Also record waits for the kernel's locks, for `prec report --view kernel-locks`
    #[arg(long, help_heading = "Sampling")]
    pub kernel_locks: bool,

    /// Do not record context switches
    #[arg(long, help_heading = "Sampling", overrides_with = "switch_events")]
    pub no_switch_events: bool,

    /// Size of each CPU's ring buffers for samples and for switch records, in pages or with a unit,
    /// such as 2048 or 8M [default: depends on the sample rate]
    #[arg(short, long, help_heading = "Sampling", value_name = "SIZE", value_parser = ring_size)]
    pub mmap_pages: Option<usize>,

    /// Record stacks, which is the default
    #[arg(short = 'g', help_heading = "Stacks")]
    stacks: bool,

    /// How to get stacks: dwarf or dwarf,BYTES copies the stack and unwinds it; fp has the kernel
    /// follow frame pointers; none records no stacks
    #[arg(long, help_heading = "Stacks", value_name = "MODE", default_value = "dwarf", value_parser = call_graph)]
    pub call_graph: CallGraph,

    /// Keep registers and stack dumps in the file, for `prec unwind` or perf to unwind later
    #[arg(long, help_heading = "Stacks")]
    pub no_unwind: bool,

    /// Unwind only the stack dump (at most 64 KiB), so that deeper stacks are cut
    #[arg(long, help_heading = "Stacks")]
    pub no_deep_stacks: bool,

    /// Do not use BPF. Stacks deeper than the stack dump are then inferred where that is safe, and
    /// otherwise cut. Python 3.11 and later may lack their own frames
    #[arg(long, help_heading = "Stacks")]
    pub no_bpf: bool,

    /// Record only native frames, and none of Python, Java or JavaScript
    #[arg(long, help_heading = "Stacks")]
    pub no_runtimes: bool,

    /// Leave the command's environment alone. Otherwise Python 3.12 and later get PYTHONPERFSUPPORT=1
    /// when BPF is not in use
    #[arg(long, help_heading = "Stacks")]
    pub no_env: bool,

    /// Unwind on at most N threads [default: as the load needs, up to one for each CPU]
    #[arg(long, help_heading = "Stacks", value_name = "N")]
    pub unwind_threads: Option<NonZeroUsize>,

    /// Where to write; - is standard output. An existing recording is kept as FILE.old. With .html, .svg or
    /// another extension that `prec report` knows, that report is written instead, and replaces any
    /// existing file
    #[arg(
        short,
        long,
        help_heading = "Output",
        value_name = "FILE",
        default_value = "perf.data"
    )]
    pub output: PathBuf,

    #[command(flatten, next_help_heading = "Output")]
    pub compression: Compression,

    /// Do not copy the sampled binaries to the build-id cache in ~/.debug, which keeps their names past a
    /// rebuild, or JIT symbol files out of containers
    #[arg(short = 'N', long, help_heading = "Output")]
    pub no_buildid_cache: bool,

    /// With -o FILE.html, put no source code into the page
    #[arg(long, help_heading = "Output")]
    pub no_source: bool,

    /// Print only errors, warnings and losses
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,

    #[command(flatten)]
    pub long_run: LongRun,

    #[command(flatten)]
    _perf_flags: PerfFlags,
}

const EXAMPLES: &str = "\
Examples:
  prec record -- cargo build             A command and its children
  prec record -a --duration 10           The whole machine
  prec record --off-cpu -p 1234          Where a process runs and where it waits, until Ctrl-C
  prec record -e page-faults -- ./app    Another event
  prec record -o profile.html -- ./app   Straight to a page with a timeline and a flame graph
  prec record --name nginx --overwrite   Keep the last minute, until SIGUSR2 asks for it
  prec record -a --push pyroscope=URL    Profile a machine all the time";

/// As Parca's agent does. It is prime, so that it does not keep step with a timer.
const PUSH_FREQUENCY: u64 = 19;

/// The extensions of pictures and documents. Those that `prec report` knows are tried first.
const NOT_RECORDINGS: &str = "png jpg jpeg gif webp bmp tif tiff avif heic ico svgz eps ps pdf xhtml md csv tsv xml doc docx xls xlsx ppt pptx odt ods rtf dot";

/// They ask for what prec always does, or for what makes no difference to it.
#[derive(clap::Args)]
#[group(skip)]
struct PerfFlags {
    #[arg(long, hide = true)]
    switch_events: bool,
    #[arg(short = 'T', long, hide = true)]
    timestamp: bool,
    #[arg(short = 'P', long, hide = true)]
    period: bool,
    #[arg(long, hide = true)]
    sample_cpu: bool,
    #[arg(short = 'k', long, value_name = "CLOCK", value_parser = clock, hide = true)]
    clockid: Option<()>,
    #[arg(short = 'R', long, hide = true)]
    raw_samples: bool,
    #[arg(short, long, hide = true)]
    stat: bool,
    #[arg(short = 'B', long, hide = true)]
    no_buildid: bool,
    #[arg(long, hide = true)]
    no_bpf_event: bool,
    #[arg(short, long, hide = true)]
    force: bool,
    #[arg(short, long, action = clap::ArgAction::Count, hide = true)]
    verbose: u8,
}

/// What follows from where the flags stand, or from whether they were given at all.
struct Typed {
    has_output: bool,
    /// For each --filter, how many -e come before it.
    events_before_filter: Vec<usize>,
}

impl FromArgMatches for Typed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let places = |id| matches.indices_of(id).into_iter().flatten();
        let events_before = |filter| places("event").filter(|&it| it < filter).count();
        Ok(Self {
            has_output: matches.value_source("output") == Some(ValueSource::CommandLine),
            events_before_filter: places("filter").map(events_before).collect(),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|it| *self = it)
    }
}

impl clap::Args for Typed {
    fn augment_args(command: clap::Command) -> clap::Command {
        command
    }

    fn augment_args_for_update(command: clap::Command) -> clap::Command {
        command
    }
}

impl Args {
    pub fn writes_files(&self) -> bool {
        self.typed.has_output || self.long_run.has_series() || !self.long_run.pushes()
    }

    pub fn records_waits(&self) -> bool {
        self.off_cpu || self.long_run.needs_waits()
    }

    /// No pushed profile shows them.
    pub fn records_wakeups(&self) -> bool {
        !self.no_wakeups && self.writes_files()
    }

    /// Refuses the flags that do not go together.
    pub fn check(&self) -> anyhow::Result<()> {
        let (long_run, output) = (&self.long_run, self.output.display());
        let name = self
            .output
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_lowercase();
        let bare = name.strip_suffix(".gz").unwrap_or(&name).rsplit_once('.');
        let is_document = |it: &str| {
            NOT_RECORDINGS
                .split(' ')
                .chain(["svg", "txt", "html", "htm"])
                .any(|known| known == it)
        };
        if is_report_path(&self.output) {
            ensure!(
                !long_run.has_series(),
                "--switch-output and --overwrite write recordings, and {output} would be a report; name a .data file, and give those to `prec report`"
            );
        } else if bare.is_some_and(|it| is_document(it.1)) {
            bail!(
                "prec cannot write a file like {output}; use .html for a page to explore, .svg for a flame graph, .txt, .folded, .pb.gz or .json.gz for other reports, or .data for a recording"
            );
        }
        ensure!(
            self.records_waits() || !self.no_wakeups,
            "--no-wakeups needs --off-cpu"
        );
        ensure!(
            !long_run.has_triggers() || !self.no_switch_events,
            "--trigger needs the switch records; leave out --no-switch-events"
        );
        ensure!(
            !long_run.needs_functions() || !self.no_unwind,
            "a trigger's function= needs the stacks while recording; leave out --no-unwind"
        );
        ensure!(
            long_run.max_size.is_none() || self.writes_files(),
            "--max-size is for files, and with --push there is none unless -o names it"
        );
        ensure!(
            self.control.is_some() || !self.delay.as_ref().is_some_and(Delay::is_endless),
            "with --delay -1 nothing is sampled until --control says `enable`; add --control"
        );
        if let (Some(SwitchMode(None)), Some(word)) = (
            long_run.switch_output,
            self.command.first().and_then(|it| it.to_str()),
        ) {
            ensure!(
                word != "signal" && time_or_size(word).is_err(),
                "write --switch-output={word}, with the ="
            );
        }
        Ok(())
    }

    /// The configuration. If there is a command, this forks its process.
    pub fn config(&self) -> anyhow::Result<Config> {
        raise_descriptor_limit();
        let (host, catalog) = (HostState::read(), Catalog::system());
        let mut config = Config::new(self.settings(&catalog, &host)?, catalog, host)?;
        (config.deep_stacks, config.bpf) = (!self.no_deep_stacks, !self.no_bpf);
        (config.runtimes, config.environment) = (!self.no_runtimes, !self.no_env);
        config.cache.take_if(|_| self.no_buildid_cache);
        config.caches_all_binaries = self.writes_files() && !is_report_path(&self.output);
        config.unwind_threads = self.unwind_threads;
        if !self.command.is_empty() {
            let stdout = match self.output == Path::new("-") {
                true => Stdout::ToStderr,
                false => Stdout::Inherit,
            };
            config.set_command(&self.command, stdout)?;
        }
        Ok(config)
    }

    fn settings(&self, catalog: &Catalog, host: &HostState) -> anyhow::Result<Settings> {
        let mut settings =
            (self.targets).settings(host, !self.command.is_empty(), self.records_waits())?;
        settings.groups = self.groups(catalog)?;
        if self.long_run.pushes() {
            settings.default_frequency = PUSH_FREQUENCY;
        }
        settings.rate = (self.count.map(Rate::Period)).or(self.freq.map(|it| it.rate(host)));
        settings.call_graph = self.call_graph;
        settings.unwinds = !self.no_unwind;
        settings.switch_records =
            self.records_waits() || self.writes_files() && !self.no_switch_events;
        (settings.off_cpu, settings.wakeups) = (self.records_waits(), self.records_wakeups());
        settings.kernel_locks = self.kernel_locks;
        settings.ring_size = self.mmap_pages;
        Ok(settings)
    }

    fn groups(&self, catalog: &Catalog) -> anyhow::Result<Vec<Group>> {
        let lists = self.event.iter().map(|list| catalog.parse(&[list]));
        let mut lists = lists.collect::<Result<Vec<_>, _>>()?;
        for (filter, events_before) in self.filter.iter().zip(&self.typed.events_before_filter) {
            let last = events_before.checked_sub(1);
            let last = last.context("--filter is for the -e before it, and there is none")?;
            lists[last]
                .iter_mut()
                .try_for_each(|it| it.add_filter(filter))?;
        }
        match lists.is_empty() && self.long_run.pushes() {
            // Servers compare machines by time, and not all have counters.
            true => Ok(catalog.parse(&["cpu-clock"])?),
            false => Ok(lists.concat()),
        }
    }
}
