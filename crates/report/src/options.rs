//! What to take from a recording, and how to show it.

use std::ops::Range;
use std::path::{Path, PathBuf};

use prec_symbols::names::{Detail, escape_control_chars};
use prec_util::pattern::comm_matches;

use crate::FramePattern;

/// Which time or events a profile is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum View {
    /// The samples of one event.
    Cpu,
    /// Time spent waiting.
    OffCpu,
    /// Time spent running and waiting, which adds up to each thread's elapsed time.
    Wall,
    /// Time spent blocked, with the stack that ended each wait after the waiter's.
    Wakers,
    /// The elapsed time of the threads that the filter names, or of the main thread, with each wait
    /// replaced by what its waker did meanwhile. Memory grows with the waits and the samples.
    CriticalPath,
    /// Like `OffCpu`. Its text lists the longest single waits.
    Stalls,
    /// Time spent waiting for the kernel's locks, spinning or asleep.
    KernelLocks,
}

impl View {
    /// Whether a stack is put together from several, with pseudo-frames among its frames.
    pub(crate) fn is_composed(self) -> bool {
        matches!(self, Self::Wakers | Self::CriticalPath | Self::KernelLocks)
    }

    /// Whether it has both running and waiting.
    pub(crate) fn is_elapsed_time(self) -> bool {
        matches!(self, Self::Wall | Self::CriticalPath)
    }
}

/// A part of a recording's time.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum TimeRange {
    /// Nanoseconds on the recording's clock.
    Absolute(Range<u64>),
    /// Nanoseconds since the recording began.
    Relative(Range<u64>),
    /// Fractions, from 0 to 1, of the time between the first sample and the last.
    Fraction(Range<f64>),
}

/// Which samples to keep. An empty list keeps all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Filter {
    /// Process ids.
    pub pids: Vec<u32>,
    /// Thread ids.
    pub tids: Vec<u32>,
    /// Thread names, or shell patterns for them. A name that the kernel has cut to 15 bytes matches
    /// by its start.
    pub comms: Vec<String>,
    /// CPU numbers.
    pub cpus: Vec<u32>,
    /// A wait that crosses its bounds is clipped.
    pub time: Option<TimeRange>,
    /// A stack must have a frame that matches one of these.
    pub focus: Vec<FramePattern>,
    /// A stack must have no frame that matches one of these.
    pub ignore: Vec<FramePattern>,
    /// Frames that match are taken out of the stacks, and a stack with no others is dropped.
    pub hide: Vec<FramePattern>,
}

impl Filter {
    pub(crate) fn keeps(&self, (pid, tid): (u32, u32), comm: &[u8]) -> bool {
        let is_named = |it: &String| comm_matches(it, comm) || *it == escape_control_chars(comm);
        (self.pids.is_empty() || self.pids.contains(&pid))
            && (self.tids.is_empty() || self.tids.contains(&tid))
            && (self.comms.is_empty() || self.comms.iter().any(is_named))
    }

    pub(crate) fn has_patterns(&self) -> bool {
        [&self.focus, &self.ignore, &self.hide]
            .iter()
            .any(|it| !it.is_empty())
    }

    /// Whether it keeps every thread at all times.
    pub(crate) fn keeps_all(&self) -> bool {
        let lists = [&self.pids, &self.tids, &self.cpus];
        lists.iter().all(|list| list.is_empty()) && self.comms.is_empty() && self.time.is_none()
    }
}

/// How to build a [`Profile`](crate::Profile).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// By default, [`View::Wall`] for a recording with waits and otherwise [`View::Cpu`].
    pub view: Option<View>,
    /// The name of the event to show, by default the first that has samples.
    pub event: Option<String>,
    /// In [`View::Cpu`], weigh a clock's samples by their period, as other events' are by default.
    pub by_period: bool,
    /// In [`View::Cpu`], count each sample once, whatever its event. It overrides `by_period`.
    pub by_count: bool,
    /// Which samples to keep.
    pub filter: Filter,
    /// Whether to look up inlined functions and source lines.
    pub detail: Detail,
    /// Keep an interpreter's own frames in the stacks that have those of the program that it runs.
    pub interpreter_frames: bool,
    /// A copy of the recorded machine's /proc/kallsyms.
    pub kallsyms: Option<PathBuf>,
    /// Keep each sample's time, as [`Format::Firefox`] needs. Memory then grows with the samples.
    pub timeline: bool,
    /// Keep all that [`Format::Html`] needs. Memory then grows with the samples and the switches.
    pub page: bool,
    /// Look up the source lines of user code, whether or not `detail` puts them into the names.
    #[doc(hidden)]
    pub source_lines: bool,
    /// A page is to have no critical paths, as that of a comparison has not.
    #[doc(hidden)]
    pub skips_paths: bool,
    /// Give an empty profile where the filters keep nothing, and no error.
    #[doc(hidden)]
    pub allows_empty: bool,
    /// In [`View::OffCpu`] and [`View::Wall`], also find what text says about the causes of waits.
    pub explain_waits: bool,
    /// How `[woken by ...]` names a thread.
    pub name_wakers_by: GroupBy,
}

/// A way to write a profile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// A summary, the top functions and a call tree.
    Text,
    /// A summary and a table of waits by kind and caller.
    Waits,
    /// One line for each stack, the root first.
    Folded,
    /// An interactive flame graph.
    Svg,
    /// pprof's gzipped protocol buffer.
    Pprof,
    /// The Firefox Profiler's JSON.
    Firefox,
    /// The same, gzipped.
    FirefoxGzip,
    /// One page with a timeline, a flame graph and tables, which needs no network.
    Html,
}

impl Format {
    /// The format that a file's extension stands for.
    pub fn of_path(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_ascii_lowercase();
        let (name, gzip) = name
            .strip_suffix(".gz")
            .map_or((&*name, false), |name| (name, true));
        match (name.rsplit_once('.')?.1, gzip) {
            ("txt", false) => Some(Self::Text),
            ("folded" | "collapsed", false) => Some(Self::Folded),
            ("svg", false) => Some(Self::Svg),
            ("html" | "htm", false) => Some(Self::Html),
            ("pprof" | "pb", _) => Some(Self::Pprof),
            ("json", false) => Some(Self::Firefox),
            ("json", true) => Some(Self::FirefoxGzip),
            _ => None,
        }
    }
}

/// What the outermost frame of each stack names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupBy {
    /// The thread's name.
    #[default]
    Comm,
    /// The process's name and id.
    Process,
    /// The thread's name and id.
    Thread,
    /// There is no such frame.
    Nothing,
    /// The process's name.
    #[doc(hidden)]
    ProcessName,
}

/// What the rows of a table can differ in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Column {
    /// The thread's name.
    Comm,
    /// The process's name and id.
    Process,
    /// The thread's name and id.
    Thread,
    /// The binary of the innermost frame.
    Binary,
    /// Its function, with the line if the profile has lines.
    Function,
    /// Its source file, if the profile has lines.
    File,
}

/// How to lay a profile out.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Style {
    /// What the outermost frame of each stack names.
    pub group_by: GroupBy,
    /// Gather stacks with inferred frames under a root of their own.
    pub mark_inferred: bool,
    /// The columns that text may take. Without a limit no name is shortened.
    pub width: Option<usize>,
    /// The rows of a table in text.
    pub rows: usize,
    /// The smallest share, in percent, that the call tree in text shows. By default it is chosen to
    /// keep the tree short.
    pub percent_limit: Option<f64>,
    /// With any of these, text has one table of self weight by them, in place of the top functions.
    pub columns: Vec<Column>,
    /// Whether text has a call tree.
    pub call_tree: bool,
    /// Where a page's source lines come from. Without this it has only their numbers.
    #[doc(hidden)]
    pub sources: Option<crate::Sources>,
    /// The arguments with which `prec report` reads the same stacks, for a page to show.
    #[doc(hidden)]
    pub arguments: Option<String>,
    /// The arguments that have narrowed the profile, likewise.
    #[doc(hidden)]
    pub filters: String,
}

impl Default for Style {
    fn default() -> Self {
        Self {
            group_by: GroupBy::default(),
            mark_inferred: false,
            width: None,
            rows: 15,
            percent_limit: None,
            columns: Vec::new(),
            call_tree: true,
            sources: None,
            arguments: None,
            filters: String::new(),
        }
    }
}
