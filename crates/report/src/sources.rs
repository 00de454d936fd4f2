//! Finding a function's source file, and deciding whether it may be shown.
//!
//! A path in debug information is the word of whoever made the binary, and another project may be at
//! that path by now. So a file must be source code by its name, and must hold the function.

use std::collections::BTreeSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use prec_format::Language;
use prec_symbols::names::escape_control_chars;
use prec_symbols::source::{self, SourceFile};
use prec_util::symbol::identifier;
use rustc_hash::FxHashSet;

use crate::fit::truncate;
use crate::profile::{BinaryKind, Profile};

/// A name is this close to the line of its declaration, after decorators or before Java's first statement.
const NAME_DISTANCE: u32 = 12;
const MAX_COLUMNS: usize = 300;
/// Around each line that has time.
const CONTEXT_LINES: u32 = 3;
/// A shorter stretch between two that are shown is not left out.
const MIN_GAP: u32 = 20;

/// Where to look for source files, beside their recorded paths.
#[derive(Clone, Debug, Default)]
#[doc(hidden)]
pub struct Sources {
    /// Any end of a recorded path may be under one of these.
    pub dirs: Vec<PathBuf>,
    /// Recorded paths may be under this.
    pub symfs: Option<PathBuf>,
    /// The working directory.
    pub here: Option<PathBuf>,
}

/// A function that a file must have, and the first line of it that is known.
#[derive(Clone, Copy)]
pub(crate) struct Expected {
    pub function: u32,
    pub line: u32,
}

pub(crate) struct Source {
    pub path: String,
    text: Vec<u8>,
    starts: Vec<usize>,
    /// Why its lines may not be those that ran.
    pub warning: Option<String>,
    /// Those of the expected functions that it has. No other's lines may be shown.
    pub holds: FxHashSet<u32>,
}

/// Why there is no source. The later ones say more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Absent {
    NotFound,
    Unreadable,
    NotSource,
    Unrelated,
    Changed,
    Private,
}

impl Absent {
    pub fn explain(self) -> &'static str {
        match self {
            Self::NotFound => "it was not found; name its directory with --source-dir",
            Self::Unreadable => "it cannot be read, or is over 32 MiB",
            Self::NotSource => "it is not a text file with the extension of source code",
            Self::Unrelated => {
                "the file at that path does not have the function there; name the right sources with --source-dir"
            }
            Self::Changed => {
                "it is outside the current project, and has changed since it was compiled; name its directory with --source-dir"
            }
            Self::Private => {
                "it is outside the current project, and not every user may read it; name its directory with --source-dir"
            }
        }
    }
}

impl Sources {
    /// Reads the profile's file number `file`. If it `is_for_others`, then it must also be one that
    /// the user has chosen, or that anyone may read.
    pub(crate) fn read(
        &self,
        profile: &Profile,
        file: u32,
        expected: &[Expected],
        is_for_others: bool,
    ) -> Result<Source, Absent> {
        let mut why = Absent::NotFound;
        for path in self.candidates(profile, file, expected) {
            let read = source::read(&path).map_err(|error| match error.kind() {
                io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Absent::NotSource,
                io::ErrorKind::PermissionDenied | io::ErrorKind::FileTooLarge => Absent::Unreadable,
                _ => Absent::NotFound,
            });
            let checked = read.and_then(|found| {
                let is_trusted = !is_for_others || self.is_chosen(&found);
                match is_trusted || found.is_public {
                    true => Source::new(profile, found, expected, is_trusted),
                    false => Err(Absent::Private),
                }
            });
            match checked {
                Ok(source) => return Ok(source),
                Err(error) => why = why.max(error),
            }
        }
        Err(why)
    }

    fn candidates(&self, profile: &Profile, file: u32, expected: &[Expected]) -> Vec<PathBuf> {
        const MAX_TAILS: usize = 32;
        let recorded = in_package(profile, file, expected);
        let names = recorded
            .components()
            .filter(|it| !matches!(it, Component::RootDir | Component::CurDir));
        let names: Vec<_> = names.collect();
        let tails = (names.len().saturating_sub(MAX_TAILS)..names.len())
            .map(|at| PathBuf::from_iter(&names[at..]));
        let tails: Vec<_> = tails.collect();
        let under = |dir: &PathBuf| Vec::from_iter(tails.iter().map(|it| dir.join(it)));
        let mut all: Vec<_> = self.dirs.iter().flat_map(under).collect();
        all.extend(
            self.symfs
                .iter()
                .map(|it| it.join(PathBuf::from_iter(&names))),
        );
        match recorded.is_absolute() {
            true => all.push(recorded),
            false => {
                all.extend(self.here.iter().flat_map(under));
                let maven = self.here.iter().chain(&self.dirs);
                all.extend(maven.map(|it| it.join("src/main/java").join(&recorded)));
            }
        }
        all
    }

    /// Whether it is under a directory that the user has named, or is a plain file of the project
    /// that the user is in.
    fn is_chosen(&self, file: &SourceFile) -> bool {
        let is_under = |dir: &PathBuf| dir.canonicalize().is_ok_and(|it| file.path.starts_with(it));
        let is_of_project = || {
            let here = self.here.as_deref()?;
            let root = here
                .ancestors()
                .find(|it| it.join(".git").exists())
                .unwrap_or(here);
            let (inside, status) = (file.path.strip_prefix(root).ok()?, root.metadata().ok()?);
            let is_hidden = inside
                .iter()
                .any(|it| it.as_encoded_bytes().starts_with(b"."));
            let is_shared = root.parent().is_none() || status.mode() & 0o002 != 0;
            Some(!is_hidden && !is_shared && status.uid() == file.uid)
        };
        self.dirs.iter().any(is_under) || is_of_project() == Some(true)
    }
}

/// A Java class names only its file. The directories are its package.
fn in_package(profile: &Profile, file: u32, expected: &[Expected]) -> PathBuf {
    let code = &profile.code;
    let is_java =
        |it: &&Expected| code.binary_of(it.function).kind == BinaryKind::Runtime(Language::Java);
    let method = expected
        .iter()
        .find(is_java)
        .filter(|_| !code.files[file].contains('/'));
    let name = method.map_or("", |it| {
        prec_util::symbol::stem(&code.functions[it.function].name)
    });
    let package = name.rsplitn(3, '.').nth(2).unwrap_or_default();
    Path::new(&package.replace('.', "/")).join(&code.files[file])
}

impl Source {
    fn new(
        profile: &Profile,
        file: SourceFile,
        expected: &[Expected],
        is_trusted: bool,
    ) -> Result<Self, Absent> {
        let mut text = file.bytes;
        text.drain(
            ..if text.starts_with("\u{feff}".as_bytes()) {
                3
            } else {
                0
            },
        );
        let is_end = |&at: &usize| {
            text[at] == b'\n' || text[at] == b'\r' && text.get(at + 1) != Some(&b'\n')
        };
        let starts = [0]
            .into_iter()
            .chain((0..text.len()).filter(is_end).map(|at| at + 1));
        let mut starts: Vec<_> = starts.chain([text.len()]).collect();
        starts.dedup();
        let mut source = Self {
            path: escape_control_chars(file.path.as_os_str().as_encoded_bytes()),
            text,
            starts,
            warning: None,
            holds: FxHashSet::default(),
        };
        source.holds = source.find(profile, expected, is_trusted);
        if source.holds.is_empty() {
            return Err(Absent::Unrelated);
        }
        let built = expected
            .iter()
            .filter_map(|it| profile.code.built.get(profile.code.binary_of(it.function)))
            .min();
        let recorded = (profile.metadata.wall_clock)
            .map(|it| SystemTime::UNIX_EPOCH + Duration::from_nanos(it));
        let is_short = expected.iter().any(|it| it.line > source.line_count());
        let cause = match (built, recorded) {
            // Some package managers give all their files the first second of 1970.
            (Some(&built), _)
                if file.modified > built.max(SystemTime::UNIX_EPOCH + Duration::from_secs(1)) =>
            {
                Some("is newer than the binary")
            }
            (_, Some(recorded)) if file.modified > recorded => Some("is newer than the recording"),
            _ if is_short => Some("is shorter than the file that was compiled"),
            _ => None,
        };
        // Nothing says that the user means this file, and it is not the one that was compiled.
        if cause.is_some() && !is_trusted {
            return Err(Absent::Changed);
        }
        source.warning = cause.map(|it| {
            format!(
                "{} {it}, so the times may be beside the wrong lines.",
                source.path
            )
        });
        Ok(source)
    }

    /// The functions whose names are where they should be. In a trusted file they may be anywhere,
    /// since a closure is far from the name of its function, and a file may have been edited.
    fn find(&self, profile: &Profile, expected: &[Expected], is_trusted: bool) -> FxHashSet<u32> {
        let all_words: FxHashSet<_> = words(if is_trusted { &self.text } else { &[] }).collect();
        let (mut found, mut nameless, mut is_any_missing) = (Vec::new(), Vec::new(), false);
        for &Expected { function, line } in expected {
            let Some(name) = identifier(&profile.code.functions[function].name) else {
                nameless.push(function);
                continue;
            };
            let near = line.saturating_sub(NAME_DISTANCE)..=line.saturating_add(NAME_DISTANCE);
            let mut near = near.filter_map(|it| self.bytes(it)).flat_map(words);
            match all_words.contains(name.as_bytes()) || near.any(|it| it == name.as_bytes()) {
                true => found.push((function, name)),
                false => is_any_missing = true,
            }
        }
        // Every program has a `main`.
        let is_related = found.iter().any(|it| it.1 != "main")
            || !is_any_missing && (is_trusted || !found.is_empty());
        let all = found.into_iter().map(|it| it.0).chain(nameless);
        all.filter(|_| is_related).collect()
    }

    fn line_count(&self) -> u32 {
        self.starts.len() as u32 - 1
    }

    fn bytes(&self, line: u32) -> Option<&[u8]> {
        let (start, end) = (
            self.starts.get(line.checked_sub(1)? as usize)?,
            self.starts.get(line as usize)?,
        );
        Some(self.text[*start..*end].trim_ascii_end())
    }

    /// As printable text. Lines count from 1.
    pub fn line(&self, line: u32) -> Option<String> {
        const TAB: usize = 4;
        let mut text = String::new();
        for (index, part) in self
            .bytes(line)?
            .splitn(MAX_COLUMNS, |&it| it == b'\t')
            .enumerate()
        {
            let padding = if index > 0 {
                TAB - text.chars().count() % TAB
            } else {
                0
            };
            text += &(" ".repeat(padding) + &escape_control_chars(part));
            text = truncate(&text, MAX_COLUMNS);
        }
        Some(text)
    }
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(|it| it.is_ascii() && !it.is_ascii_alphanumeric() && *it != b'_')
}

/// The lines to show of a function that starts at `start_line`, or 0, and has time at `sampled`.
pub(crate) fn excerpt(start_line: u32, sampled: &BTreeSet<u32>) -> BTreeSet<u32> {
    let first = sampled.first().copied().unwrap_or(0);
    // A function's lines may come from another file than its declaration.
    let start = Some(start_line).filter(|it| (1..=first).contains(it));
    let mut shown = BTreeSet::<u32>::new();
    for &line in start.iter().chain(sampled) {
        let from = match shown.last() {
            Some(&last) if line.saturating_sub(last) <= MIN_GAP => last,
            _ => line.saturating_sub(CONTEXT_LINES).max(start.unwrap_or(1)),
        };
        shown.extend(from..=line.saturating_add(CONTEXT_LINES));
    }
    shown
}
