//! The Firefox Profiler's format: a timeline for each thread.

use std::io::{self, Write};
use std::time::Duration;

use fxprof_processed_profile as fx;
use fxprof_processed_profile::{
    CategoryColor, CategoryHandle, StringHandle, ThreadHandle, Timestamp,
};
use prec_util::time::nanos;
use rustc_hash::FxHashMap;

use crate::Style;
use crate::abridge::MaxDepth;
use crate::label::{Label, Role};
use crate::profile::{BinaryKind, Profile, Thread, TimelineEvent, TimelineEventKind, Unit};
use crate::query::Stack;

/// The most rows in the threads' tables of stacks. Browsers refuse JSON of more than 512 MB.
const MAX_NODES: usize = 2_000_000;

/// The format needs a sampling interval even for an event that has none.
const DEFAULT_INTERVAL: Duration = Duration::from_millis(1);

/// The viewer colours a sample by the category of its innermost frame, and merges a function's
/// frames whatever their categories. So inferred and estimated stacks get categories of their own:
/// they show on the timeline, and split no branch of the call tree.
const CATEGORIES: [[(&str, CategoryColor); 2]; 5] = [
    [
        ("User", CategoryColor::Yellow),
        ("User, inferred stack", CategoryColor::Brown),
    ],
    [
        ("Kernel", CategoryColor::Orange),
        ("Kernel, inferred stack", CategoryColor::Red),
    ],
    [
        ("JIT", CategoryColor::Green),
        ("JIT, inferred stack", CategoryColor::LightGreen),
    ],
    [
        ("Off-CPU", CategoryColor::LightBlue),
        ("Off-CPU, inferred stack", CategoryColor::Blue),
    ],
    [
        ("Off-CPU, estimated", CategoryColor::Purple),
        ("Off-CPU, estimated, inferred stack", CategoryColor::Magenta),
    ],
];

/// A time during which a thread was switched out.
struct Switch {
    name: StringHandle,
    category: CategoryHandle,
}

impl fx::StaticSchemaMarker for Switch {
    const UNIQUE_MARKER_TYPE_NAME: &'static str = "Switch";
    const LOCATIONS: fx::MarkerLocations = fx::MarkerLocations::MARKER_CHART
        .union(fx::MarkerLocations::MARKER_TABLE)
        .union(fx::MarkerLocations::TIMELINE_OVERVIEW);
    const FIELDS: &'static [fx::StaticSchemaMarkerField] = &[];

    fn name(&self, _: &mut fx::Profile) -> StringHandle {
        self.name
    }

    fn category(&self, _: &mut fx::Profile) -> CategoryHandle {
        self.category
    }

    fn string_field_value(&self, _: u32) -> StringHandle {
        self.name
    }

    fn number_field_value(&self, _: u32) -> f64 {
        0.0
    }
}

struct Track {
    handle: ThreadHandle,
    process: fx::ProcessHandle,
    start: u64,
    /// Waiting time that has not made up a whole sample yet.
    carried: u64,
}

struct Builder<'a> {
    profile: &'a Profile,
    style: &'a Style,
    out: fx::Profile,
    interval: u64,
    depth: MaxDepth,
    /// As in [`CATEGORIES`].
    categories: [[CategoryHandle; 2]; 5],
    /// The events that one unit of weight stands for, since a weight has 31 bits.
    events_per_weight: u64,
    processes: FxHashMap<u32, fx::ProcessHandle>,
    tracks: FxHashMap<(u32, u32), Track>,
    stacks: FxHashMap<u32, Option<fx::StackHandle>>,
}

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    let no_timeline = || io::Error::other("the profile was read without its timeline");
    let timeline = profile.timeline.as_ref().ok_or_else(no_timeline)?;
    let interval = profile
        .metadata
        .interval
        .unwrap_or(nanos(DEFAULT_INTERVAL))
        .max(1);
    let began = Duration::from_nanos(profile.metadata.wall_clock.unwrap_or(0));
    let began = fx::ReferenceTimestamp::from_duration_since_unix_epoch(began);
    let depth = MaxDepth::to_fit(profile, MAX_NODES, |stack| stack.entry.thread);
    omissions.extend(depth.note(profile));
    let mut fx = fx::Profile::new(
        &title(profile, omissions),
        began,
        fx::SamplingInterval::from_nanos(interval),
    );
    fx.set_os_name(profile.metadata.machine.as_deref().unwrap_or("Linux"));
    fx.set_symbolicated(true);
    // In this order, the plain categories have the numbers 1 to 4.
    let [plain, inferred] =
        [0, 1].map(|i| CATEGORIES.map(|pair| fx.add_category(pair[i].0, pair[i].1)));
    let categories = std::array::from_fn(|i| [plain[i], inferred[i]]);
    let heaviest = profile.query().stacks().map(mean_weight).max();
    let mut builder = Builder {
        profile,
        style,
        depth,
        categories,
        events_per_weight: heaviest.unwrap_or(0) / i32::MAX as u64 + 1,
        out: fx,
        interval,
        processes: FxHashMap::default(),
        tracks: FxHashMap::default(),
        stacks: FxHashMap::default(),
    };
    timeline.iter().for_each(|event| builder.add(event));
    Ok(serde_json::to_writer(out, &builder.out)?)
}

/// The viewer shows this above the timelines, and has no other place for a summary.
fn title(profile: &Profile, omissions: &[String]) -> String {
    let inferred = profile
        .inferred_share()
        .map(|share| format!("{share} of stacks have inferred frames."));
    let estimated = profile
        .estimated_share()
        .map(|share| format!("{share} of the time is estimated."));
    let notes: Vec<_> = inferred
        .into_iter()
        .chain(estimated)
        .chain(omissions.iter().cloned())
        .collect();
    match notes.is_empty() {
        true => profile.title().to_owned(),
        false => format!("{} ({})", profile.title(), notes.join(" ")),
    }
}

/// The timeline has no periods, so the samples of a stack share its weight evenly.
fn mean_weight(stack: Stack<'_>) -> u64 {
    let count = stack.count().max(1);
    stack.weight().total.saturating_add(count / 2) / count
}

impl Builder<'_> {
    fn add(&mut self, event: &TimelineEvent) {
        let start = event.time.saturating_sub(event.length);
        let [from, to] = [start, event.time].map(Timestamp::from_nanos_since_reference);
        match event.what {
            TimelineEventKind::SwitchedOut { thread, preempted } => {
                let thread = &self.profile.threads[thread as usize];
                let thread = self.track(thread, start, to).handle;
                let name = self
                    .out
                    .intern_string(if preempted { "Preempted" } else { "Blocked" });
                let marker = Switch {
                    name,
                    category: self.categories[3][0],
                };
                self.out
                    .add_marker(thread, fx::MarkerTiming::Interval(from, to), marker);
            }
            TimelineEventKind::Sample { entry: index } => {
                let (stack, interval) = (self.profile.stack(index), self.interval);
                let track = self.track(stack.thread(), start, to);
                let thread = track.handle;
                if !stack.is_waiting() {
                    let handle = self.stack_handle(index, stack, thread);
                    let weight = match self.profile.unit {
                        Unit::Events => (mean_weight(stack) / self.events_per_weight) as i32,
                        _ => 1,
                    };
                    return self.out.add_sample(
                        thread,
                        to,
                        handle,
                        fx::CpuDelta::from_nanos(event.length),
                        weight,
                    );
                }
                // A wait weighs as many samples as a busy thread would have had. One at each end
                // makes the viewer draw it over its whole length.
                let waited = track.carried.saturating_add(event.length);
                track.carried = waited % interval;
                let samples = i32::try_from(waited / interval).unwrap_or(i32::MAX);
                for (time, weight) in [(from, samples / 2), (to, samples - samples / 2)] {
                    if weight > 0 {
                        let handle = self.stack_handle(index, stack, thread);
                        self.out
                            .add_sample(thread, time, handle, fx::CpuDelta::ZERO, weight);
                    }
                }
            }
        }
    }

    /// A thread's track, widened to cover `start` to `end`, under its latest name.
    fn track(&mut self, thread: &Thread, start: u64, end: Timestamp) -> &mut Track {
        let Thread {
            pid,
            tid,
            name,
            process,
            ..
        } = thread;
        let from = Timestamp::from_nanos_since_reference(start);
        let track = self.tracks.entry((*pid, *tid)).or_insert_with(|| {
            let process = *self
                .processes
                .entry(*pid)
                .or_insert_with(|| self.out.add_process(process, *pid, from));
            let handle = self.out.add_thread(process, *tid, from, pid == tid);
            self.out.set_thread_show_markers_in_timeline(handle, true);
            Track {
                handle,
                process,
                start,
                carried: 0,
            }
        });
        track.start = track.start.min(start);
        self.out.set_thread_start_time(
            track.handle,
            Timestamp::from_nanos_since_reference(track.start),
        );
        self.out.set_thread_end_time(track.handle, end);
        self.out.set_thread_name(track.handle, name);
        self.out.set_process_name(track.process, process);
        track
    }

    fn stack_handle(
        &mut self,
        index: u32,
        stack: Stack<'_>,
        thread: ThreadHandle,
    ) -> Option<fx::StackHandle> {
        *self.stacks.entry(index).or_insert_with(|| {
            let frames = self.depth.frames(stack).into_iter();
            let labels: Vec<_> = Label::roots(stack, self.style)
                .chain(frames.map(|frame| Label::of_frame(self.profile, frame)))
                .chain(Label::leaf(stack))
                .collect();
            let weight = stack.weight();
            labels.iter().zip(1..).fold(None, |parent, (label, depth)| {
                let is_inferred = depth == labels.len() && stack.is_inferred();
                let [user, kernel, jit, off_cpu, estimated] =
                    self.categories.map(|pair| pair[usize::from(is_inferred)]);
                let category = match label.role {
                    Role::Code {
                        kind: BinaryKind::User,
                        ..
                    } => user,
                    Role::Code {
                        kind: BinaryKind::Kernel,
                        ..
                    } => kernel,
                    Role::Code {
                        kind: BinaryKind::Jit | BinaryKind::Runtime(_),
                        ..
                    } => jit,
                    Role::Wait if weight.estimated > weight.total / 2 => estimated,
                    Role::Wait => off_cpu,
                    Role::Code { .. } | Role::Group | Role::Pseudo => CategoryHandle::OTHER,
                };
                let frame = fx::FrameInfo {
                    frame: fx::Frame::Label(self.out.intern_string(&label.text)),
                    category_pair: category.into(),
                    flags: fx::FrameFlags::empty(),
                };
                let frame = self.out.intern_frame(thread, frame);
                Some(self.out.intern_stack(thread, parent, frame))
            })
        })
    }
}
