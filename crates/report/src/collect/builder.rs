//! The sink that makes a profile: it sums items as they come, and names their frames at the end.

use prec_format::{
    Codec, Event, Feature, Features, Malformed, ReadError, Reader, SampleType, Warning,
};
use prec_pipeline::mapped::{BuildIdTable, WallClock};
use prec_pipeline::part::Stitcher;
use prec_pipeline::{Item, Replay, Sink};
use prec_symbols::Finder;
use prec_symbols::names::escape_control_chars;
use prec_util::human::{counted, duration};
use prec_util::time::nanos;
use prec_util::tracepoint::LOCK_STACK_EVENT;
use rustc_hash::FxHashMap;

use super::collector::{Collector, Locks};
use super::error::Error;
use super::jit::Jit;
use super::naming::Namer;
use super::weigh::RunningTime;
use super::window::Window;
use super::{caveats, events, fold, tracks, weigh};
use crate::cause::Evidence;
use crate::cause::history::History;
use crate::frame_filter::FrameFilter;
use crate::profile::{Entry, Metadata, Profile, State, Unit};
use crate::tracks::Tracks;
use crate::wait_kind::WaitKind;
use crate::{Options, View};

/// A [`Sink`] that makes a [`Profile`] of a running recording, with no file in between.
pub struct ProfileBuilder {
    collector: Collector,
    finder: Finder,
    first_error: Option<Malformed>,
}

impl Profile {
    /// Reads a recording to its end, unwinding any stack dumps, and names its frames.
    pub fn read(reader: Reader, finder: Finder, options: &Options) -> Result<Self, Error> {
        let mut replay = Replay::new(reader, prec_pipeline::Options::new(finder.clone()));
        let (codec, features) = (replay.codec(), replay.reader().features());
        let mut builder = ProfileBuilder::start(codec, features, finder, options, false)?;
        let result = replay.run(&mut builder);
        builder.check()?;
        result?;
        let reader = replay.reader();
        let warnings = reader.warnings().iter().map(|it| sentence(&it.to_string()));
        // Those of a pipe are complete only now.
        let (events, features) = (reader.events(), reader.features());
        let mut profile =
            builder.build(events, features, warnings.collect(), replay.late_records())?;
        let ends_early = |it| !matches!(it, &Warning::MissingFeature(_));
        profile.metadata.is_incomplete |= reader.warnings().iter().any(ends_early);
        Ok(profile)
    }

    /// Reads the rotated files or the snapshots of one recording, which come with their names and
    /// in the order of their starts. `features` stand for those of all. On failure, also gives the
    /// number of the file that was being read.
    #[doc(hidden)]
    pub fn read_parts(
        names: &[String],
        mut open: impl FnMut(usize) -> Result<Reader, ReadError>,
        (features, finder): (&Features, Finder),
        options: &Options,
    ) -> Result<Self, (Option<usize>, Error)> {
        let first = open(0).map_err(|it| (Some(0), it.into()))?;
        let (events, mut stitcher) = (first.events().to_vec(), Stitcher::new(first.codec()));
        let mut replay = Replay::new(first, prec_pipeline::Options::new(finder.clone()));
        let builder = ProfileBuilder::start(replay.codec(), features, finder, options, false);
        let (mut builder, mut notes, mut late) = (builder.map_err(|it| (None, it))?, Vec::new(), 0);
        for (index, name) in names.iter().enumerate() {
            let mut read = || {
                if index > 0 {
                    replay.go_on_with(open(index)?);
                }
                let result = replay.run_part(&mut stitcher, index + 1 == names.len(), &mut builder);
                builder.check()?;
                Ok(result?)
            };
            read().map_err(|it| (Some(index), it))?;
            let warnings = replay.reader().warnings().iter();
            notes.extend(warnings.map(|it| sentence(&format!("in {name}, {it}"))));
            late += replay.late_records();
        }
        if !stitcher.gaps.is_zero() {
            let gaps = duration(nanos(stitcher.gaps));
            notes.push(format!(
                "No file covers {gaps} between the others, which counts as a pause."
            ));
        }
        if !stitcher.overlap.is_zero() {
            let overlap = duration(nanos(stitcher.overlap));
            notes.push(format!(
                "The files overlap for {overlap}, which is counted once."
            ));
        }
        builder
            .build(&events, features, notes, late)
            .map_err(|it| (None, it))
    }
}

impl Sink for ProfileBuilder {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        (self.collector.add(item)).inspect_err(|error| {
            self.first_error.get_or_insert(*error);
        })
    }
}

impl ProfileBuilder {
    /// For the items of a pipeline with this `codec`. Fails if `options` ask for what they cannot give.
    pub fn new(
        codec: &Codec,
        features: &Features,
        finder: Finder,
        options: &Options,
    ) -> Result<Self, Error> {
        Self::start(codec, features, finder, options, true)
    }

    fn start(
        codec: &Codec,
        features: &Features,
        finder: Finder,
        options: &Options,
        is_live: bool,
    ) -> Result<Self, Error> {
        // A wrong event or view should be refused before a long read.
        let (view, _) = events::choose(codec.events(), &[], options)?;
        let samples = features.sample_time().map(|(first, last)| first..last);
        let window =
            Window::new(options.filter.time.as_ref(), samples).ok_or(Error::UnknownLength)?;
        let jit = Jit::new(finder.clone(), is_live);
        let mut collector = Collector::new(codec.clone(), options.clone(), window, jit);
        collector.history = History::new(codec.events(), view, options);
        if view == View::KernelLocks {
            let locks = Locks::new(codec, features, options.timeline);
            collector.locks = Some(locks.ok_or(Error::NoKernelLocks)?);
        }
        Ok(Self {
            collector,
            finder,
            first_error: None,
        })
    }

    /// Names the frames. `features` are the recording's, as they were at its end.
    pub fn into_profile(mut self, features: &Features) -> Result<Profile, Error> {
        self.check()?;
        let events = self.collector.codec.events().to_vec();
        self.build(&events, features, Vec::new(), 0)
    }

    fn check(&mut self) -> Result<(), Malformed> {
        self.first_error.take().map_or(Ok(()), Err)
    }

    fn build(
        self,
        events: &[Event],
        features: &Features,
        mut notes: Vec<String>,
        late_records: u64,
    ) -> Result<Profile, Error> {
        let Self {
            mut collector,
            finder,
            ..
        } = self;
        collector.finish();
        let (view, chosen) = events::choose(events, &collector.samples, &collector.options)?;
        let logged = tracks::rows(&mut collector, events, &chosen);
        let options = &collector.options;
        let mut metadata = metadata(events, features, &chosen, &collector.window);
        let lost = (collector.caveats.lost_samples).saturating_add(collector.caveats.lost_records);
        metadata.is_incomplete = lost > collector.samples.iter().sum::<u64>() / 100;
        // At a frequency, the kernel varies the period of every event but a clock.
        let is_weighed = |&event: &usize| {
            events::has_period(&events[event].attr) && !metadata.event_is_clock
                || collector.caveats.read_events.contains(&event)
        };
        let by_period = !options.by_count && (options.by_period || chosen.iter().any(is_weighed));
        let cpu_unit = match (by_period, metadata.event_is_clock) {
            (false, _) => Unit::Samples,
            (true, false) => Unit::Events,
            (true, true) => Unit::Nanoseconds,
        };
        let unit = if view == View::Cpu {
            cpu_unit
        } else {
            Unit::Nanoseconds
        };
        let (mut entries, timeline) = weigh::entries(&collector, events, view, &chosen, unit);
        let is_shown =
            |i: usize| chosen.contains(&i) || view != View::Cpu && events[i].role().is_waits();
        let has_samples = |&i: &usize| collector.samples.get(i).is_some_and(|&count| count > 0);
        let (shown, hidden): (Vec<_>, Vec<_>) = events::real(events)
            .filter(has_samples)
            .partition(|&i| is_shown(i));
        if entries.is_empty()
            && !shown.is_empty()
            && !options.filter.keeps_all()
            && !options.allows_empty
        {
            return Err(Error::NothingKept);
        }

        notes.extend(caveats::notes(&collector, events, &chosen, view));
        if late_records > 0 {
            notes.push(format!(
                "{} came out of order, so some frames may be misplaced.",
                counted(late_records, "record")
            ));
        }
        if !hidden.is_empty() && options.event.is_none() && options.view.is_none() {
            let has_locks = hidden.iter().any(|&it| events[it].name == LOCK_STACK_EVENT);
            notes.push(format!(
                "The recording also has samples of {} (see --event{}).",
                events::names(events, hidden),
                if has_locks {
                    " and --view kernel-locks"
                } else {
                    ""
                }
            ));
        }
        let spots = collector.history.iter().flat_map(|it| it.spots.values());
        let mut spots: Vec<_> = spots.map(|key| weigh::entry_of(key, events)).collect();
        let program = (collector.locator.programs).heaviest(&collector.threads, &entries);
        let rows = logged.iter().flat_map(|it| &it.0);
        let mut rows: Vec<_> = rows.map(|it| it.entry.clone()).collect();
        let mut named = namer(&finder, &collector, features)
            .name(&collector.stacks, &[&entries, &spots, &rows], program)
            .map_err(Error::Kallsyms)?;
        named.code.hides_lines = !options.detail.lines && !options.detail.user_lines;
        notes.extend(named.kernel_doubt);
        // Those of composed stacks are known only at the end.
        if !view.is_composed() {
            notes.extend(
                named
                    .missing
                    .notes(&named.code, &collector.stacks, &entries),
            );
        }
        notes.extend(named.notes);

        let running = RunningTime::new(chosen.first().map(|&it| &events[it].attr), &collector);
        let mut ran = FxHashMap::<u32, u64>::default();
        for (&thread, &time) in &collector.ran {
            let sum = ran.entry(collector.threads[thread].tid).or_default();
            *sum = sum.saturating_add(time);
        }
        let mut profile = Profile {
            metadata,
            view,
            unit,
            code: named.code,
            stacks: collector.stacks,
            threads: collector.threads.to_vec(),
            entries: Vec::new(),
            timeline: options.timeline.then_some(timeline),
            tracks: Vec::new(),
            causes: Default::default(),
            notes,
        };
        classify(
            &profile,
            entries.iter_mut().chain(&mut spots).chain(&mut rows),
        );
        // Only now, since an interpreter's frames can tell what a wait is for.
        fold::fold(
            &profile.code,
            &mut profile.stacks,
            &mut [&mut entries, &mut spots, &mut rows],
            options,
        );
        profile.entries = entries;
        if let Some((mut unnamed, events)) = logged {
            (unnamed.iter_mut().zip(rows)).for_each(|(row, entry)| row.entry = entry);
            profile.tracks.push(Tracks {
                rows: unnamed,
                events,
                running: running.clone(),
                cpu_unit,
                zero: profile.metadata.zero,
                pauses: collector.pauses.clone(),
                has_all_cpus: options.filter.cpus.is_empty(),
                endings: FxHashMap::default(),
                paths: Default::default(),
                routes: Vec::new(),
            });
        }
        let evidence = Evidence {
            history: collector.history,
            spots,
            locks: collector.locks.map(|it| (it.sums, it.periods)),
            ran,
            run_queues: collector.run_queues,
            pauses: collector.pauses,
            range: collector.window.range(),
            has_lost_records: collector.caveats.lost_records > 0,
            chosen: &chosen,
            running,
            options,
        };
        let mut frame_filter = FrameFilter::new(&options.filter);
        evidence.explain(&mut profile, frame_filter.as_mut())?;
        if let Some(filter) = frame_filter.filter(|_| !profile.is_empty()) {
            filter.apply(&mut profile);
            if profile.is_empty() && !options.allows_empty {
                return Err(Error::NothingKept);
            }
        }
        if view.is_composed() {
            let missing = named
                .missing
                .notes(&profile.code, &profile.stacks, &profile.entries);
            profile.notes.extend(missing);
        }
        Ok(profile)
    }
}

/// Gives blocked waits their kinds.
fn classify<'a>(profile: &Profile, entries: impl Iterator<Item = &'a mut Entry>) {
    let mut kinds = FxHashMap::default();
    for entry in entries.filter(|it| it.state == State::Waiting(WaitKind::Unknown)) {
        let frames = || profile.frames(entry.stack).collect::<Vec<_>>();
        let kind = kinds.entry(entry.stack);
        entry.state =
            State::Waiting(*kind.or_insert_with(|| WaitKind::of_stack(&profile.code, &frames())));
    }
}

fn sentence(text: &str) -> String {
    let mut text = escape_control_chars(text.trim_end_matches('.').as_bytes()) + ".";
    if let Some(first) = text.get_mut(..1) {
        first.make_ascii_uppercase();
    }
    text
}

fn namer<'a>(finder: &'a Finder, collector: &'a Collector, features: &Features) -> Namer<'a> {
    let mut table = BuildIdTable::default();
    table.add_all(features);
    let mut kernel = collector.locator.kernel.recorded.clone();
    kernel.build_id = kernel.build_id.or(table.kernel());
    kernel.release = features.text(Feature::OSRELEASE);
    kernel.checksum = features.kallsyms_checksum();
    kernel.kallsyms = collector.options.kallsyms.clone();
    let (options, mut detail) = (&collector.options, collector.options.detail);
    // Patterns for frames also match the paths of source files.
    detail.user_lines |= options.source_lines || options.page || options.filter.has_patterns();
    Namer {
        finder,
        sites: &collector.locator.sites,
        kernel,
        build_ids: table.iter().map(|(path, id)| (path.into(), id)).collect(),
        detail,
        wall_clock: WallClock::of(features, finder),
        is_jit_explained: (collector.caveats.notes.iter()).any(|it| it.starts_with("Java frames")),
    }
}

fn metadata(events: &[Event], features: &Features, chosen: &[usize], window: &Window) -> Metadata {
    let text = |feature| {
        features
            .text(feature)
            .map(|text| escape_control_chars(text.as_bytes()))
    };
    let command = features.command_line().map(|mut words| {
        match words.iter().position(|word| word == "--") {
            Some(end) => drop(words.drain(..=end)),
            None => words
                .iter_mut()
                .take(1)
                .for_each(|path| drop(path.drain(..path.rfind('/').map_or(0, |at| at + 1)))),
        }
        escape_control_chars(words.join(" ").as_bytes())
    });
    let system = text(Feature::OSRELEASE).map(|release| format!("Linux {release}"));
    let machine: Vec<_> = [text(Feature::HOSTNAME), system, text(Feature::ARCH)]
        .into_iter()
        .flatten()
        .collect();
    let first = chosen.first().map(|&index| &events[index].attr);
    let with_stacks = SampleType::CALLCHAIN | SampleType::STACK_USER;
    Metadata {
        command: command.filter(|command| !command.is_empty()),
        machine: (!machine.is_empty()).then(|| machine.join(", ")),
        event: match chosen {
            [] => prec_format::OFF_CPU_EVENT.to_owned(),
            _ => events::names(events, chosen.iter().copied()),
        },
        base_event: (chosen.first()).map_or_else(String::new, |&i| {
            escape_control_chars(events::base_name(&events[i]).as_bytes())
        }),
        event_is_clock: first.is_some_and(prec_format::Attr::is_clock),
        interval: first.and_then(events::interval),
        duration: window.duration(),
        origin: window.origin(),
        zero: window.zero.unwrap_or(0),
        wall_clock: features
            .clock_data()
            .and_then(|at| at.wall.checked_add(window.origin())?.checked_sub(at.clock)),
        is_incomplete: false,
        has_stacks: first.is_none_or(|attr| attr.sample_type.intersects(with_stacks)),
    }
}
