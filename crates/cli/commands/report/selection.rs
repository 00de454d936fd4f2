//! The arguments that choose and name stacks, which several commands share.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use clap::builder::ArgPredicate;
use jiff::tz::TimeZone;
use prec_format::Features;
use prec_report::{Filter, FramePattern, Options, Sources, TimeRange};

use super::time_of_day::TimesOfDay;
use crate::messages::quoted;

pub const DEFAULT_INPUT: &str = "perf.data";
const FILTERS: &str = "Filters";
pub const NAMES: &str = "Names";

#[derive(clap::Args)]
#[group(skip)]
pub struct Inputs {
    /// The recordings, by prec or perf, which are taken as one [default: perf.data]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The same; - reads standard input
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_INPUT, hide_default_value = true)]
    #[arg(default_value_if("files", ArgPredicate::IsPresent, None))]
    input: Vec<PathBuf>,
}

impl Inputs {
    pub fn paths(&self) -> Vec<PathBuf> {
        [&self.input[..], &self.files].concat()
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Patterns {
    /// Keep only threads with these names, which can have * and ?. A name that the kernel has cut to
    /// 15 characters matches by its start
    #[arg(short, long, alias = "comms", value_name = "PATTERN,...", value_delimiter = ',', help_heading = FILTERS)]
    comm: Vec<String>,
    /// Keep only stacks with a frame that matches. As in pprof, a frame matches by its function, its
    /// source file or its binary
    #[arg(long, value_name = "REGEX", help_heading = FILTERS)]
    focus: Vec<FramePattern>,
    /// Drop the stacks with a frame that matches
    #[arg(long, value_name = "REGEX", help_heading = FILTERS)]
    ignore: Vec<FramePattern>,
    /// Take the frames that match out of the stacks, so that their time goes to their callers
    #[arg(long, value_name = "REGEX", help_heading = FILTERS)]
    hide: Vec<FramePattern>,
}

impl Patterns {
    pub fn apply(&self, filter: &mut Filter) {
        filter.comms.clone_from(&self.comm);
        // As in pprof, an empty pattern is none, so that a script can pass an unset variable.
        let given = |all: &[FramePattern]| {
            Vec::from_iter(all.iter().filter(|it| !it.to_string().is_empty()).cloned())
        };
        (filter.focus, filter.ignore, filter.hide) =
            (given(&self.focus), given(&self.ignore), given(&self.hide));
    }
}

#[derive(clap::Args)]
#[group(skip)]
pub struct Selection {
    /// Show this event, not the first that has samples
    #[arg(short, long, value_name = "NAME", help_heading = FILTERS)]
    event: Option<String>,
    /// Keep only these processes
    #[arg(long, value_name = "PID,...", value_delimiter = ',', help_heading = FILTERS)]
    pid: Vec<u32>,
    /// Keep only these threads; for a critical path, follow them
    #[arg(long, value_name = "TID,...", value_delimiter = ',', help_heading = FILTERS)]
    tid: Vec<u32>,
    #[command(flatten)]
    patterns: Patterns,
    /// Keep only these CPUs, such as 0,2-3
    #[arg(short = 'C', long, value_name = "CPUS", value_delimiter = ',', value_parser = cpu_range, help_heading = FILTERS)]
    cpu: Vec<(u16, u16)>,
    /// Start this many seconds into the recording
    #[arg(long, value_name = "SECS", value_parser = nanoseconds, help_heading = FILTERS)]
    from: Option<u64>,
    /// Stop this many seconds into the recording
    #[arg(long, value_name = "SECS", value_parser = nanoseconds, help_heading = FILTERS)]
    to: Option<u64>,
    /// Times of day such as 14:03:07.2,14:03:09, or one time for the two seconds around it. Or as in
    /// perf: the timestamps START,END, or 10%-20%, or 10%/2 for the second tenth
    #[arg(long, value_name = "RANGE", value_parser = time, conflicts_with_all = ["from", "to"], help_heading = FILTERS)]
    time: Option<Time>,

    /// Leave out inlined functions
    #[arg(long, help_heading = NAMES)]
    no_inline: bool,
    /// Keep the interpreter's own frames among those of Python and JavaScript
    #[arg(long, help_heading = NAMES)]
    interpreter_frames: bool,
    /// Look for binaries, debug files and JIT maps under this directory
    #[arg(long, value_name = "DIR", help_heading = NAMES)]
    pub(super) symfs: Option<PathBuf>,
    /// Also look for debug files here; it is laid out like /usr/lib/debug
    #[arg(long, value_name = "DIR", help_heading = NAMES)]
    pub(super) debug_dir: Vec<PathBuf>,
    /// Take kernel symbols from this copy of /proc/kallsyms
    #[arg(long, value_name = "FILE", help_heading = NAMES)]
    kallsyms: Option<PathBuf>,
    #[arg(long, hide = true, overrides_with = "no_inline")]
    inline: bool,
}

#[derive(Clone)]
enum Time {
    Range(TimeRange),
    OfDay(TimesOfDay),
}

impl Selection {
    pub fn options(&self) -> anyhow::Result<Options> {
        let mut options = Options::default();
        options.event = self.event.clone();
        options.detail.inlined = !self.no_inline;
        options.interpreter_frames = self.interpreter_frames;
        options.kallsyms = self.kallsyms.clone();
        let filter = &mut options.filter;
        (filter.pids, filter.tids) = (self.pid.clone(), self.tid.clone());
        self.patterns.apply(filter);
        filter.cpus = self
            .cpu
            .iter()
            .flat_map(|&(first, last)| first..=last)
            .map(u32::from)
            .collect();
        let relative = self.from.unwrap_or(0)..self.to.unwrap_or(u64::MAX);
        if relative.is_empty() {
            bail!("--to must be later than --from");
        }
        filter.time = match &self.time {
            Some(Time::Range(range)) => Some(range.clone()),
            _ => self.from.or(self.to).map(|_| TimeRange::Relative(relative)),
        };
        Ok(options)
    }

    /// The range of `--time` in the recording with these `features`, if it was given as times of day.
    pub(super) fn times_of_day(&self, features: &Features) -> anyhow::Result<Option<TimeRange>> {
        let Some(Time::OfDay(times)) = &self.time else {
            return Ok(None);
        };
        let clock = features.clock_data().context(
            "it does not say at what time of day it was made; use --from and --to, or give `perf record` -k mono",
        )?;
        let last = features.sample_time().map(|it| it.1);
        Ok(Some(TimeRange::Absolute(times.on_clock(
            clock,
            last,
            &TimeZone::system(),
        )?)))
    }

    /// What a page puts before its own range and threads, to give a command with the same numbers.
    pub fn arguments(&self, inputs: &[PathBuf]) -> Option<String> {
        let is_narrowed =
            !self.tid.is_empty() || self.time.is_some() || self.from.or(self.to).is_some();
        if is_narrowed || inputs.iter().any(|it| it == Path::new("-")) {
            return None;
        }
        let switches = [
            (self.no_inline, "--no-inline"),
            (self.interpreter_frames, "--interpreter-frames"),
        ];
        let words = [
            inputs.iter().map(|it| quoted(it)).collect(),
            given("event", &self.event),
            vec![self.filters()],
            given("symfs", self.symfs.iter().map(|it| it.display())),
            given("debug-dir", self.debug_dir.iter().map(|it| it.display())),
            given("kallsyms", self.kallsyms.iter().map(|it| it.display())),
            switches
                .iter()
                .filter(|it| it.0)
                .map(|it| it.1.into())
                .collect(),
        ];
        Some(Vec::from_iter(words.concat().into_iter().filter(|it| !it.is_empty())).join(" "))
    }

    /// The arguments that leave samples or frames out.
    pub fn filters(&self) -> String {
        let seconds = |it: u64| it as f64 / 1e9;
        let words = [
            given("pid", &self.pid),
            given("tid", &self.tid),
            given(
                "cpu",
                self.cpu
                    .iter()
                    .map(|(first, last)| format!("{first}-{last}")),
            ),
            given("comm", &self.patterns.comm),
            given("from", self.from.map(seconds)),
            given("to", self.to.map(seconds)),
            self.time.iter().map(|_| "--time".into()).collect(),
            given("focus", &self.patterns.focus),
            given("ignore", &self.patterns.ignore),
            given("hide", &self.patterns.hide),
        ];
        words.concat().join(" ")
    }
}

/// The flag with each of `values`, as it can be pasted into a shell.
fn given(flag: &str, values: impl IntoIterator<Item = impl ToString>) -> Vec<String> {
    let word = |it: String| format!("--{flag}={}", quoted(it.as_ref()));
    values.into_iter().map(|it| word(it.to_string())).collect()
}

#[derive(clap::Args)]
#[group(skip)]
pub struct SourceDirs {
    /// Look for source files here first, by the ends of their paths. A page may hold lines of any
    /// source file under it
    #[arg(long, value_name = "DIR", help_heading = NAMES)]
    source_dir: Vec<PathBuf>,
}

impl SourceDirs {
    pub fn sources(&self, selection: &Selection) -> anyhow::Result<Sources> {
        for dir in &self.source_dir {
            ensure!(
                dir.is_dir(),
                "{} is not a directory; check --source-dir",
                dir.display()
            );
        }
        Ok(Sources {
            dirs: self.source_dir.clone(),
            symfs: selection.symfs.clone(),
            here: std::env::current_dir().ok(),
        })
    }
}

fn cpu_range(text: &str) -> Result<(u16, u16), &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = first.parse().ok().zip(last.parse().ok());
    range
        .filter(|(first, last)| first <= last)
        .ok_or("expected a CPU number or a range such as 2-3")
}

/// Decimal seconds. A float would round the last digits of a timestamp.
fn nanoseconds(text: &str) -> Result<u64, &'static str> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let valid = fraction.len() <= 9 && text.contains(|c: char| c.is_ascii_digit());
    let digits = format!("{whole}{fraction:0<9}").parse().ok();
    digits
        .filter(|_| valid)
        .ok_or("expected seconds, such as 2 or 0.25")
}

pub fn percentage(text: &str) -> Result<f64, &'static str> {
    let number = text.strip_suffix('%').unwrap_or(text).parse().ok();
    number
        .filter(|n| (0.0..=100.0).contains(n))
        .ok_or("expected a percentage from 0 to 100")
}

fn time(text: &str) -> Result<Time, &'static str> {
    match text.contains(':') {
        true => TimesOfDay::parse(text).map(Time::OfDay),
        false => time_range(text).map(Time::Range),
    }
}

fn time_range(text: &str) -> Result<TimeRange, &'static str> {
    const EMPTY: &str = "the range is empty, or lies outside the recording";
    let percents = if let Some((size, index)) = text.split_once("%/") {
        let index = f64::from(
            index
                .parse::<u32>()
                .map_err(|_| "expected the number of a slice after /")?,
        );
        (index - 1.0) * percentage(size)?..index * percentage(size)?
    } else if let Some((start, end)) = text.split_once("%-") {
        percentage(start)?..percentage(end)?
    } else if text.ends_with('%') {
        0.0..percentage(text)?
    } else {
        let (start, end) = text
            .split_once(',')
            .ok_or("expected START,END or a range such as 10%-20%")?;
        let bound = |text: &str, open| {
            if text.is_empty() {
                Ok(open)
            } else {
                nanoseconds(text)
            }
        };
        // perf keeps a sample that falls exactly on the end.
        let range = bound(start, 0)?..bound(end, u64::MAX)?.saturating_add(1);
        return if range.is_empty() {
            Err(EMPTY)
        } else {
            Ok(TimeRange::Absolute(range))
        };
    };
    match percents.is_empty() || !(0.0..100.0).contains(&percents.start) {
        true => Err(EMPTY),
        false => Ok(TimeRange::Fraction(
            percents.start / 100.0..percents.end / 100.0,
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_ranges_mean_what_they_do_in_perf() {
        assert_eq!(
            time_range("123456789.000000001,"),
            Ok(TimeRange::Absolute(123_456_789_000_000_001..u64::MAX))
        );
        assert_eq!(time_range(",.5"), Ok(TimeRange::Absolute(0..500_000_001)));
        assert_eq!(time_range("25%/2"), Ok(TimeRange::Fraction(0.25..0.5)));
        assert_eq!(time_range("50%-100%"), Ok(TimeRange::Fraction(0.5..1.0)));
        for wrong in [
            "",
            "5",
            "2,1",
            "-1,2",
            ".,",
            "10%/0",
            "10%/11",
            "20%-10%",
            "NaN%",
            "99999999999999,",
        ] {
            assert!(time_range(wrong).is_err(), "{wrong}");
        }
    }
}
