//! `--focus`, `--ignore` and `--hide`: choosing stacks by their frames, as pprof does.

use std::fmt;
use std::str::FromStr;

use prec_util::human::{counted, percent};
use regex_lite::Regex;
use rustc_hash::FxHashSet;

use crate::intern::PathId;
use crate::profile::{BinaryKind, Code, Entry, Profile, TimelineEventKind};
use crate::query::Weight;
use crate::{Error, Filter, View};

/// A regular expression for frames. It is looked for in the function's name, and in the paths of
/// its source file and its binary. A function whose whole name is the pattern's text matches too.
#[derive(Clone, Debug)]
pub struct FramePattern(Regex);

impl FromStr for FramePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let regex = Regex::new(text).map_err(|error| Error::BadPattern {
            cause: error.to_string(),
            escaped: regex_lite::escape(text),
        });
        regex.map(Self)
    }
}

impl fmt::Display for FramePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

const FOCUSED: u8 = 1;
const IGNORED: u8 = 2;
const HIDDEN: u8 = 4;
/// It has a frame that is not hidden.
const SHOWN: u8 = 8;
const FLAGS: [(u8, &str); 3] = [
    (FOCUSED, "--focus"),
    (IGNORED, "--ignore"),
    (HIDDEN, "--hide"),
];

/// Remembers what matches. A profile's code and stacks may grow between calls.
pub(crate) struct FrameFilter<'a> {
    patterns: [&'a [FramePattern]; 3],
    by_function: Vec<u8>,
    by_file: Vec<u8>,
    by_binary: Vec<u8>,
    by_location: Vec<u8>,
    by_stack: Vec<u8>,
    /// The functions that match only by a path, for each flag.
    by_path_alone: [FxHashSet<u32>; 3],
}

impl<'a> FrameFilter<'a> {
    /// `None` if `filter` has no patterns.
    pub fn new(filter: &'a Filter) -> Option<Self> {
        filter.has_patterns().then(|| Self {
            patterns: [&filter.focus, &filter.ignore, &filter.hide].map(Vec::as_slice),
            by_function: Vec::new(),
            by_file: Vec::new(),
            by_binary: Vec::new(),
            by_location: Vec::new(),
            by_stack: vec![0],
            by_path_alone: Default::default(),
        })
    }

    /// Takes the hidden frames out of `code`. Whatever needs them must be done by then.
    pub fn hide(&mut self, code: &mut Code) {
        let patterns = self.patterns;
        let flags = |text: &str| {
            let matches = |it: &FramePattern| it.0.as_str() == text || it.0.is_match(text);
            let matching = patterns
                .iter()
                .zip(FLAGS)
                .filter(|it| it.0.iter().any(matches));
            matching.fold(0, |flags, (_, (flag, _))| flags | flag)
        };
        let functions = &code.functions.values()[self.by_function.len()..];
        self.by_function
            .extend(functions.iter().map(|it| flags(&it.name)));
        let files = &code.files.values()[self.by_file.len()..];
        self.by_file.extend(files.iter().map(|it| flags(it)));
        let binaries = &code.binaries[self.by_binary.len()..];
        self.by_binary
            .extend(binaries.iter().map(|it| flags(&it.path)));

        let mut freed = FxHashSet::default();
        for location in &mut code.locations[self.by_location.len()..] {
            let mut all = 0;
            let is_inlined = location.frames.first().is_some_and(|it| it.inlined);
            location.frames.retain(|frame| {
                let binary = code.functions[frame.function].binary as usize;
                let by_name = self.by_function[frame.function as usize];
                if code.binaries[binary].kind == BinaryKind::Marker {
                    all |= by_name & !HIDDEN;
                    return true;
                }
                let by_path = self.by_binary[binary]
                    | frame.source.map_or(0, |it| self.by_file[it.0 as usize]);
                for (functions, (flag, _)) in self.by_path_alone.iter_mut().zip(FLAGS) {
                    functions.extend((by_path & !by_name & flag != 0).then_some(frame.function));
                }
                let is_shown = (by_name | by_path) & HIDDEN == 0;
                all |= by_name | by_path | if is_shown { SHOWN } else { 0 };
                is_shown
            });
            let outermost = location
                .frames
                .first()
                .filter(|it| it.inlined && !is_inlined);
            freed.extend(outermost.map(|it| it.function));
            self.by_location.push(all);
        }
        // What was inlined into a hidden function has no holder to count for. So that its row is
        // whole, it counts for itself everywhere.
        if !freed.is_empty() {
            let frames = code.locations.iter_mut().flat_map(|it| &mut it.frames);
            frames.for_each(|it| it.inlined &= !freed.contains(&it.function));
        }
    }

    /// Whether a stack that is put together from `parts` stays.
    pub fn keeps(&mut self, profile: &mut Profile, parts: &[PathId]) -> bool {
        self.update(profile);
        self.accepts(parts)
    }

    fn update(&mut self, profile: &mut Profile) {
        self.hide(&mut profile.code);
        for (callers, at) in profile.stacks.since(self.by_stack.len()) {
            let flags = self.by_stack[callers.index()] | self.by_location[at as usize];
            self.by_stack.push(flags);
        }
    }

    fn accepts(&self, parts: &[PathId]) -> bool {
        let flags = parts
            .iter()
            .fold(0, |all, it| all | self.by_stack[it.index()]);
        (self.patterns[0].is_empty() || flags & FOCUSED != 0)
            && flags & IGNORED == 0
            && flags & (HIDDEN | SHOWN) != HIDDEN
    }

    /// Drops the other stacks from all that `profile` holds, and notes what that has cost.
    pub fn apply(mut self, profile: &mut Profile) {
        self.update(profile);
        let keeps = |entry: &Entry| self.accepts(&[entry.stack]);
        let (all, dropped) = (
            profile.query(),
            profile.query().filter(|it| !keeps(it.entry)),
        );
        let notes = self.notes(profile, all.weight().total, dropped.weight());
        profile.notes.splice(..0, notes);

        let mut next = 0..;
        let numbers = profile
            .entries
            .iter()
            .map(|it| keeps(it).then(|| next.next()).flatten());
        let numbers: Vec<Option<u32>> = numbers.collect();
        profile.entries.retain(keeps);
        if let Some(timeline) = &mut profile.timeline {
            timeline.retain_mut(|event| match &mut event.what {
                TimelineEventKind::Sample { entry } => {
                    numbers[*entry as usize].map(|it| *entry = it).is_some()
                }
                TimelineEventKind::SwitchedOut { .. } => true,
            });
        }
        for row in profile.tracks.iter_mut().flat_map(|it| &mut it.rows) {
            row.is_kept = keeps(&row.entry);
        }
        let causes = &mut profile.causes;
        causes.stalls.retain(|it| keeps(&it.at));
        let mut woken = std::mem::take(&mut causes.woken);
        woken.retain(|(wait, waker)| match profile.view {
            View::Wakers => self.accepts(&[wait.stack, causes.shown_wakers[waker]]),
            _ => keeps(wait),
        });
        causes.woken = woken;
    }

    fn notes(&self, profile: &Profile, total: u64, dropped: Weight) -> Vec<String> {
        let (kept, mut notes) = (total - dropped.total, Vec::new());
        if dropped.total > 0 {
            let mut note = format!(
                "The filters on frames keep {} of {} ({}), and shares are of that.",
                profile.unit.amount(kept),
                profile.unit.phrase(total),
                percent(kept, total)
            );
            if dropped.cut > 0 && !self.patterns[0].is_empty() {
                let cut = profile.unit.phrase(dropped.cut);
                note += &format!(
                    " Of the rest, {cut} had a cut or unknown stack, whose missing frames might match."
                );
            }
            notes.push(note);
        }
        for (index, (flag, name)) in FLAGS.into_iter().enumerate() {
            let by_name = self.by_function.iter().filter(|&it| it & flag != 0).count() as u64;
            match (by_name, self.by_path_alone[index].len() as u64) {
                (0, 0) if !self.patterns[index].is_empty() => notes.push(format!("{name} matches no frame.")),
                (1.., by_path @ 1..) => notes.push(format!(
                    "{name} matches {} by name, and {by_path} more by the path of a source file or binary; '^NAME$' matches a whole name.",
                    counted(by_name, "function")
                )),
                _ => {}
            }
        }
        notes
    }
}
