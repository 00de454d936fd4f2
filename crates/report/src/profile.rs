//! The profile: each distinct stack once, with its names and totals.

use std::ops::AddAssign;
use std::time::SystemTime;

use prec_format::{Language, StackEnd, StackNote};
use prec_symbols::BuildId;
use prec_util::human::{counted, duration, number};
use rustc_hash::FxHashMap;

use crate::View;
use crate::cause::Causes;
use crate::intern::{Interner, PathId, Paths};
use crate::tracks::Tracks;
use crate::wait_kind::WaitKind;

/// The stacks of a recording, named and summed. All text in it is printable.
#[derive(Debug)]
pub struct Profile {
    pub(crate) metadata: Metadata,
    pub(crate) view: View,
    pub(crate) unit: Unit,
    pub(crate) code: Code,
    /// Paths of indices into `code.locations`, the root first.
    pub(crate) stacks: Paths,
    pub(crate) threads: Vec<Thread>,
    pub(crate) entries: Vec<Entry>,
    pub(crate) timeline: Option<Vec<TimelineEvent>>,
    /// For the page, one for each recording.
    pub(crate) tracks: Vec<Tracks>,
    pub(crate) causes: Causes,
    /// What is missing or doubtful, and how to fix it.
    pub(crate) notes: Vec<String>,
}

/// Facts about the recording.
#[derive(Debug, Default)]
pub(crate) struct Metadata {
    pub(crate) command: Option<String>,
    pub(crate) machine: Option<String>,
    pub(crate) event: String,
    /// Its name without PMU and modifiers.
    pub(crate) base_event: String,
    /// The event's period is nanoseconds.
    pub(crate) event_is_clock: bool,
    /// The nanoseconds between samples of a busy thread, if that is fixed.
    pub(crate) interval: Option<u64>,
    /// The nanoseconds that the profile covers.
    pub(crate) duration: u64,
    /// When it began, on the recording's clock.
    pub(crate) origin: u64,
    /// What relative ranges count from. Waits that were clipped to the start can be a little earlier.
    pub(crate) zero: u64,
    /// The origin, in nanoseconds since 1970.
    pub(crate) wall_clock: Option<u64>,
    pub(crate) has_stacks: bool,
    /// The file ends early, or over a hundredth of the samples were lost.
    pub(crate) is_incomplete: bool,
}

/// What weights count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// Each sample counts once.
    Samples,
    /// Each sample counts for its period, such as a number of cycles.
    Events,
    /// Time, running or waiting.
    Nanoseconds,
}

impl Unit {
    /// What the scripts of the flame graph and the page call it.
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Samples => "sample",
            Self::Events => "event",
            Self::Nanoseconds => "ns",
        }
    }

    /// A weight for a column.
    pub(crate) fn amount(self, weight: u64) -> String {
        match self {
            Self::Nanoseconds => duration(weight),
            Self::Samples | Self::Events => number(weight),
        }
    }

    /// A weight for a sentence.
    pub(crate) fn phrase(self, weight: u64) -> String {
        match self {
            Self::Samples => counted(weight, "sample"),
            Self::Events => counted(weight, "event"),
            Self::Nanoseconds => duration(weight),
        }
    }
}

/// The named code that stacks refer to.
#[derive(Debug, Default)]
pub(crate) struct Code {
    pub(crate) binaries: Vec<Binary>,
    /// The executable that most of the profile is of.
    pub(crate) program: Option<u32>,
    pub(crate) functions: Interner<Function>,
    pub(crate) files: Interner<String>,
    pub(crate) locations: Vec<Location>,
    /// The lines were looked up for another use than the names.
    pub(crate) hides_lines: bool,
    /// When each binary was written.
    pub(crate) built: FxHashMap<Binary, SystemTime>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Binary {
    pub(crate) path: String,
    pub(crate) build_id: Option<BuildId>,
    pub(crate) kind: BinaryKind,
}

impl Binary {
    pub(crate) fn name(&self) -> &str {
        let path = self.path.strip_suffix(" (deleted)").unwrap_or(&self.path);
        path.rsplit('/').next().unwrap_or(path)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum BinaryKind {
    User,
    Kernel,
    Jit,
    /// A source file, of a language whose functions the recording names.
    Runtime(Language),
    /// No binary: it holds the pseudo-frames inside composed stacks.
    Marker,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Function {
    /// For a function with no name, its binary and offset.
    pub(crate) name: String,
    pub(crate) is_named: bool,
    pub(crate) binary: u32,
}

/// One address in one binary.
#[derive(Debug, Default)]
pub(crate) struct Location {
    pub(crate) offset: u64,
    /// The function that holds it, then those inlined there. Empty if no entry refers to it.
    pub(crate) frames: Vec<Frame>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Frame {
    pub(crate) function: u32,
    pub(crate) inlined: bool,
    /// An index into `Code::files`, and a line.
    pub(crate) source: Option<(u32, u32)>,
    /// Where the function is declared, or 0.
    pub(crate) start_line: u32,
    /// A binary can have both Go and C.
    pub(crate) go: Option<GoFrame>,
}

impl Frame {
    /// One of which only the function is known.
    pub(crate) fn of(function: u32) -> Self {
        Self {
            function,
            inlined: false,
            source: None,
            start_line: 0,
            go: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum GoFrame {
    Function,
    /// The compiler made it, to pass a call on.
    Wrapper,
}

/// A thread under one of its names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Thread {
    pub(crate) pid: u32,
    pub(crate) tid: u32,
    pub(crate) name: String,
    pub(crate) process: String,
    /// By the filters. Another thread is here only as the cause of a wait.
    pub(crate) is_kept: bool,
}

/// What a thread was doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum State {
    /// On a CPU, where it was sampled.
    Running,
    /// On a CPU, by the switch records, for longer than the samples account for. Such time has no
    /// frames.
    NotSampled,
    /// Off the CPU.
    Waiting(WaitKind),
}

/// The samples of one thread with one stack. Views read it through [`Stack`](crate::query::Stack).
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    pub(crate) thread: u32,
    pub(crate) stack: PathId,
    pub(crate) state: State,
    pub(crate) note: Option<StackNote>,
    pub(crate) totals: Totals,
    /// In the profile's unit.
    pub(crate) weight: u64,
}

impl Entry {
    /// Why the stack lacks its root, if it is known to.
    pub(crate) fn cut(&self) -> Option<StackEnd> {
        let end = self.note?.end;
        (!matches!(end, StackEnd::Root | StackEnd::NoUserStack)).then_some(end)
    }
}

/// Sums that saturate, since a file can claim any period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Totals {
    /// Samples, or waits.
    pub(crate) count: u64,
    pub(crate) period: u64,
    pub(crate) longest: u64,
    /// The part of the period that is a share of waits of which only a few were sampled.
    pub(crate) estimated: u64,
    /// The sum of the squares of the waits' lengths in microseconds, or more where waits were merged.
    pub(crate) squares: u64,
}

impl Totals {
    pub(crate) fn one_wait(length: u64) -> Self {
        Self {
            count: 1,
            period: length,
            longest: length,
            ..Self::default()
        }
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.count = self.count.saturating_add(other.count);
        self.period = self.period.saturating_add(other.period);
        self.longest = self.longest.max(other.longest);
        self.estimated = self.estimated.saturating_add(other.estimated);
        self.squares = self.squares.saturating_add(other.squares);
    }
}

/// Something that ended at `time`, in nanoseconds since the recording began.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimelineEvent {
    pub(crate) time: u64,
    pub(crate) length: u64,
    pub(crate) what: TimelineEventKind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum TimelineEventKind {
    Sample { entry: u32 },
    SwitchedOut { thread: u32, preempted: bool },
}

impl Profile {
    /// The frames of a stack, the innermost first.
    pub(crate) fn frames(&self, stack: PathId) -> impl Iterator<Item = Frame> {
        let locations = self.stacks.backwards(stack);
        locations.flat_map(|at| {
            self.code.locations[at as usize]
                .frames
                .iter()
                .rev()
                .copied()
        })
    }

    /// The number of frames in each stack, by its index.
    pub(crate) fn depths(&self) -> Vec<u32> {
        let mut depths = vec![0u32];
        for (callers, at) in self.stacks.all().filter_map(|path| self.stacks.split(path)) {
            let frames = self.code.locations[at as usize].frames.len();
            depths.push(depths[callers.index()].saturating_add(frames as u32));
        }
        depths
    }

    /// About how many nodes a call tree of whole stacks has. Sizing its table by this avoids
    /// rehashing, which would be a third of the time to build a large one.
    pub(crate) fn estimated_tree_nodes(&self) -> usize {
        let last_locations = self.stacks.all().filter_map(|path| self.stacks.split(path));
        let frames = last_locations.map(|(_, at)| self.code.locations[at as usize].frames.len());
        frames.sum()
    }

    /// Whether no sample was kept.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

impl Code {
    pub(crate) fn binary_of(&self, function: u32) -> &Binary {
        &self.binaries[self.functions[function].binary as usize]
    }

    pub(crate) fn is_in_kernel(&self, function: u32) -> bool {
        self.binary_of(function).kind == BinaryKind::Kernel
    }

    /// A frame's function, with its source line if that is known.
    pub(crate) fn label(&self, frame: Frame) -> String {
        let name = &self.functions[frame.function].name;
        let is_runtime = matches!(self.binary_of(frame.function).kind, BinaryKind::Runtime(_));
        match frame.source.filter(|_| !self.hides_lines) {
            Some((_, 0)) if is_runtime => name.clone(),
            Some((file, line)) => {
                let file = &self.files[file];
                let file = file.rsplit('/').next().unwrap_or(file);
                // A name that says where its function starts says where it stands instead.
                let start = format!("{file}:{})", frame.start_line);
                match name.strip_suffix(&start) {
                    Some(head) => format!("{head}{file}:{line})"),
                    None => format!("{name} ({file}:{line})"),
                }
            }
            None => name.clone(),
        }
    }
}
