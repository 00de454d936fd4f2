//! The arguments of `prec record`, and the configuration that they produce.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::value_parser;
use prec_record::events::{Catalog, Rate};
use prec_record::host::{Cgroup, CpuSet, HostState, raise_descriptor_limit};
use prec_record::launch::Stdout;
use prec_record::{CallGraph, Settings, Target};
use prec_session::Config;

use crate::destination::Compression;

const MAX_RING_SIZE: u64 = 1 << 30;

/// Record a command, running processes or the whole machine
///
/// With no command and no other target, the whole machine is recorded until Ctrl-C.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The command to record. With another target, it only sets how long to record
    #[arg(trailing_var_arg = true, value_name = "COMMAND")]
    pub command: Vec<OsString>,

    /// Record everything on the machine
    #[arg(short, long, help_heading = "Target", conflicts_with_all = ["pid", "tid"])]
    all_cpus: bool,

    /// Record these processes, with the threads and children that they start
    #[arg(short, long, help_heading = "Target", value_name = "PID,...", value_delimiter = ',', value_parser = task_id)]
    pid: Vec<u32>,

    /// Record these threads
    #[arg(short, long, help_heading = "Target", value_name = "TID,...", value_delimiter = ',', value_parser = task_id)]
    tid: Vec<u32>,

    /// Record what runs in these cgroups, with every event in each
    #[arg(
        short = 'G',
        long,
        help_heading = "Target",
        value_name = "NAME,...",
        value_delimiter = ','
    )]
    #[arg(conflicts_with_all = ["pid", "tid"])]
    pub cgroup: Vec<String>,

    /// Sample only on these CPUs, such as 0,2-5. Without -p, -t or -G it implies -a
    #[arg(short = 'C', long, help_heading = "Target", value_name = "LIST")]
    cpu: Option<String>,

    /// Stop after this long, such as 10, 0.5, 200ms or 5m. A command that is still running is terminated
    #[arg(long, help_heading = "Target", value_name = "SECS", value_parser = duration)]
    pub duration: Option<Duration>,

    /// The events to sample, in perf's syntax; see `prec list` [default: cycles, or else cpu-clock]
    #[arg(short, long, help_heading = "Sampling")]
    event: Vec<String>,

    /// Samples per second, or `max` [default: 999]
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
    pub off_cpu: bool,

    /// With --off-cpu, leave out the wake-ups, for a smaller file and less overhead
    #[arg(long, help_heading = "Sampling", requires = "off_cpu")]
    pub no_wakeups: bool,

    /// Also record waits for the kernel's locks, for `prec report --view kernel-locks`
    #[arg(long, help_heading = "Sampling")]
    pub kernel_locks: bool,

    /// Do not record context switches
    #[arg(long, help_heading = "Sampling", overrides_with = "switch_events")]
    pub no_switch_events: bool,

    /// The default; accepted for compatibility with perf
    #[arg(long, hide = true)]
    switch_events: bool,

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

    /// Where to write; - is standard output. An existing recording is kept as FILE.old. With .svg or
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

    /// Do not copy binaries to the build-id cache in ~/.debug, or JIT symbol files out of containers
    #[arg(short = 'N', long, help_heading = "Output")]
    pub no_buildid_cache: bool,

    /// Print only errors, warnings and losses
    #[arg(short, long, help_heading = "Output")]
    pub quiet: bool,
}

const EXAMPLES: &str = "\
Examples:
  prec record -- cargo build             A command and its children
  prec record -a --duration 10           The whole machine
  prec record --off-cpu -p 1234          Where a process runs and where it waits, until Ctrl-C
  prec record -e page-faults -- ./app    Another event
  prec record -o profile.svg -- ./app    Straight to a flame graph";

#[derive(Clone, Copy)]
enum Frequency {
    Hertz(u64),
    Max,
}

impl Args {
    /// The configuration. If there is a command, this forks its process.
    pub fn config(&self) -> anyhow::Result<Config> {
        raise_descriptor_limit();
        let (host, catalog) = (HostState::read(), Catalog::system());
        let mut config = Config::new(self.settings(&catalog, &host)?, catalog, host)?;
        (config.deep_stacks, config.bpf) = (!self.no_deep_stacks, !self.no_bpf);
        (config.runtimes, config.environment) = (!self.no_runtimes, !self.no_env);
        config.cache.take_if(|_| self.no_buildid_cache);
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
        anyhow::ensure!(
            !self.off_cpu || self.cpu.is_none(),
            "--off-cpu needs the switches of every CPU, since time on the other CPUs would look like waiting; leave out -C here, and give it to `prec report`, which then keeps the waits that began on those CPUs"
        );
        let target = if !self.pid.is_empty() || !self.tid.is_empty() {
            Target::Running {
                pids: self.pid.clone(),
                tids: self.tid.clone(),
            }
        } else if !self.cgroup.is_empty() {
            let mut names = self.cgroup.clone();
            // perf takes one name for each event, so its users repeat them.
            names.dedup();
            Target::Cgroups(
                names
                    .iter()
                    .map(|name| Cgroup::open(name))
                    .collect::<Result<_, _>>()?,
            )
        } else if self.all_cpus || self.cpu.is_some() || self.command.is_empty() {
            Target::System
        } else {
            Target::Command(0)
        };
        let mut settings = Settings::new(target);
        if let Some(list) = &self.cpu {
            settings.cpus = CpuSet::select(list, &host.online, &CpuSet::present())?;
        }
        settings.groups = catalog.parse(&self.event)?;
        settings.rate =
            self.count
                .map(Rate::Period)
                .or(self.freq.map(|frequency| match frequency {
                    Frequency::Hertz(hertz) => Rate::Frequency(hertz),
                    Frequency::Max => Rate::Frequency(host.max_sample_rate),
                }));
        settings.call_graph = self.call_graph;
        settings.unwinds = !self.no_unwind;
        settings.switch_records = !self.no_switch_events;
        (settings.off_cpu, settings.wakeups) = (self.off_cpu, !self.no_wakeups);
        settings.kernel_locks = self.kernel_locks;
        settings.ring_size = self.mmap_pages;
        Ok(settings)
    }
}

fn task_id(text: &str) -> Result<u32, &'static str> {
    let id = text.trim().parse::<i32>().ok().filter(|&id| id > 0);
    id.map(i32::unsigned_abs)
        .ok_or("give ids above 0, separated by commas, as `pgrep -d,` prints them")
}

/// Splits `200ms` into its number and its unit.
fn number_and_unit(text: &str) -> (&str, &str) {
    let text = text.trim();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    (number.trim_end(), unit)
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    const HELP: &str = "give a time above 0 in seconds, such as 10 or 0.5, or with ms, s, m or h";
    let (number, unit) = number_and_unit(text);
    let scale = match unit {
        "ms" => 0.001,
        "" | "s" => 1.0,
        "m" | "min" => 60.0,
        "h" => 3600.0,
        _ => return Err(HELP),
    };
    let seconds = number
        .parse::<f64>()
        .ok()
        .and_then(|it| Duration::try_from_secs_f64(it * scale).ok());
    seconds.filter(|it| !it.is_zero()).ok_or(HELP)
}

fn frequency(text: &str) -> Result<Frequency, &'static str> {
    match text.trim() {
        "max" => Ok(Frequency::Max),
        text => text
            .parse()
            .ok()
            .filter(|&it| it > 0)
            .map(Frequency::Hertz)
            .ok_or("give a whole number above 0, or `max`"),
    }
}

/// Rounded up to a power of two, as in perf.
fn ring_size(text: &str) -> Result<usize, &'static str> {
    let (number, unit) = number_and_unit(text);
    let scale = match unit.to_ascii_uppercase().as_str() {
        "" => Some(rustix::param::page_size() as u64),
        "B" => Some(1),
        "K" => Some(1 << 10),
        "M" => Some(1 << 20),
        "G" => Some(1 << 30),
        _ => None,
    };
    let bytes = scale
        .zip(number.parse().ok())
        .and_then(|(scale, number)| scale.checked_mul(number));
    let bytes = bytes.filter(|bytes| (1..=MAX_RING_SIZE).contains(bytes));
    bytes
        .map(|it| it.next_power_of_two() as usize)
        .ok_or("give a number of pages, or a size with B, K, M or G, up to 1G")
}

fn call_graph(text: &str) -> Result<CallGraph, &'static str> {
    match text.split_once(',') {
        None if text == "dwarf" => Ok(CallGraph::Dwarf(CallGraph::LARGEST_DUMP)),
        None if text == "fp" => Ok(CallGraph::FramePointers),
        None if text == "none" || text == "no" => Ok(CallGraph::None),
        Some(("dwarf", size)) => {
            let size = size
                .trim()
                .parse::<u32>()
                .ok()
                .filter(|size| (1..=CallGraph::LARGEST_DUMP).contains(size));
            size.map(|it| CallGraph::Dwarf(it.next_multiple_of(8)))
                .ok_or("the kernel copies from 8 to 65528 bytes of stack")
        }
        _ => Err("give dwarf, dwarf,BYTES, fp or none"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_perf_reads_them() {
        assert_eq!(duration("0.5"), Ok(Duration::from_millis(500)));
        assert_eq!(duration("2 m"), Ok(Duration::from_secs(120)));
        assert_eq!(ring_size("3M"), Ok(4 << 20));
        assert_eq!(ring_size("8"), Ok(8 * rustix::param::page_size()));
        assert_eq!(call_graph("dwarf,4093"), Ok(CallGraph::Dwarf(4096)));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in [
            "",
            "0",
            "-1",
            "nan",
            "inf",
            "1e400",
            "99999999999999999999999",
            "1,5",
            "5x",
        ] {
            assert!(
                duration(text).is_err() && ring_size(text).is_err(),
                "{text}"
            );
            assert!(frequency(text).is_err() && task_id(text).is_err(), "{text}");
            assert!(call_graph(&format!("dwarf,{text}")).is_err(), "{text}");
        }
    }
}
