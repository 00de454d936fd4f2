//! Reading the files that the user has named as one profile.
//!
//! The parts of one recording become one stream again. Different recordings are added up.

use std::io::{self, IsTerminal};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use indexmap::{IndexMap, IndexSet};
use prec_format::{Features, Part, Reader};
use prec_report::{Error, Options, Profile};
use prec_symbols::{Debuginfod, Finder};
use prec_util::human::counted;

use super::output::say;
use super::selection::Selection;
use crate::input;

pub struct Reading<'a> {
    selection: &'a Selection,
    servers: Option<Debuginfod>,
}

/// The files of one recording, in the order of their starts.
type Recording<'a> = Vec<(Option<Part>, &'a Path)>;

impl<'a> Reading<'a> {
    pub fn new(selection: &'a Selection) -> Self {
        let servers = Debuginfod::from_environment(|url| {
            if io::stderr().is_terminal() {
                say(&format!("Fetching {url}"));
            }
        });
        Self { selection, servers }
    }

    pub fn note_failures(&self) {
        for (server, why) in self.servers.iter().flat_map(Debuginfod::failures) {
            say(&format!(
                "Note: Downloads from the debuginfod server {server} failed {why}"
            ));
        }
    }

    pub fn read(&self, paths: &[PathBuf], options: &Options) -> anyhow::Result<Profile> {
        let recordings = match paths {
            [only] => vec![vec![(None, only.as_path())]],
            _ => recordings(paths)?,
        };
        let context = || {
            format!(
                "cannot report on these {}",
                counted(paths.len() as u64, "file")
            )
        };
        if let [only] = &recordings[..] {
            return self.read_recording(only, options.clone());
        }
        options.check_addable().with_context(context)?;
        let mut options = options.clone();
        options.explain_waits = false;
        let (mut sum, mut added, mut first_error) = (None::<Profile>, 0, None);
        for recording in &recordings {
            match (self.read_recording(recording, options.clone()), &mut sum) {
                (Ok(profile), Some(sum)) => sum.add(profile).with_context(context)?,
                (Ok(profile), sum) => *sum = Some(profile),
                (Err(error), _)
                    if error.is::<Unmatched>()
                        || matches!(error.downcast_ref(), Some(Error::NothingKept)) =>
                {
                    first_error.get_or_insert(error);
                    continue;
                }
                (Err(error), _) => return Err(error),
            }
            added += 1;
        }
        let mut sum =
            sum.ok_or_else(|| first_error.unwrap_or_else(|| Error::NothingKept.into()))?;
        let left_out = match recordings.len() - added {
            0 => String::new(),
            others => format!(" The filters match nothing in {others} of them."),
        };
        sum.add_note(format!(
            "The files are of {} different recordings, whose stacks are added up.{left_out}",
            recordings.len()
        ));
        Ok(sum)
    }

    fn read_recording(
        &self,
        files: &Recording<'_>,
        mut options: Options,
    ) -> anyhow::Result<Profile> {
        let names: Vec<_> = files.iter().map(|it| it.1.display().to_string()).collect();
        let whole = match &names[..] {
            [first, .., last] => format!("{first} to {last}"),
            _ => names.concat(),
        };
        let (mut features, mut last) = (None, None);
        for (_, path) in files {
            let reader = last.insert(open(path)?);
            features = Some(merged(features, reader.features()));
        }
        let (features, last) = features.zip(last).context("there is no file")?;
        let times = self.selection.times_of_day(&features).map_err(Unmatched);
        if let Some(range) = times.with_context(|| format!("cannot report on {whole}"))? {
            options.filter.time = Some(range);
        }
        let (args, last_path) = (self.selection, files[files.len() - 1].1);
        let finder = input::finder(last_path, &last, args.symfs.as_deref(), &args.debug_dir)?;
        let finder = self
            .servers
            .iter()
            .cloned()
            .fold(finder, Finder::with_debuginfod);
        let profile = match files.len() {
            1 => Profile::read(last, finder, &options).map_err(|it| (None, it)),
            _ => Profile::read_parts(
                &names,
                |it| Reader::open(files[it].1),
                (&features, finder),
                &options,
            ),
        };
        profile.or_else(|(index, error)| {
            Err(error).context(format!(
                "cannot report on {}",
                index.map_or(&whole, |it| &names[it])
            ))
        })
    }
}

/// The times of day are not those of a recording.
#[derive(Debug)]
struct Unmatched(anyhow::Error);

impl std::fmt::Display for Unmatched {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for Unmatched {}

/// Opens one file at a time, since there may be thousands. One that is named twice counts once.
fn recordings(paths: &[PathBuf]) -> anyhow::Result<Vec<Recording<'_>>> {
    let (mut seen, mut recordings) = (IndexSet::new(), IndexMap::<_, Recording<'_>>::new());
    for (index, path) in paths.iter().enumerate() {
        let status = path.metadata();
        let is_stream = path == Path::new("-")
            || status
                .as_ref()
                .is_ok_and(|it| !it.is_file() && !it.is_dir());
        ensure!(
            !is_stream,
            "{} is a stream, which can only be read alone; save it as a file first",
            path.display()
        );
        let part = open(path)?.features().part();
        if seen.insert(status.map(|it| (it.dev(), it.ino()))?) {
            let recording = part.map(|it| it.recording).ok_or(index);
            recordings.entry(recording).or_default().push((part, path));
        }
    }
    let mut recordings: Vec<_> = recordings.into_values().collect();
    for files in &mut recordings {
        files.sort_by_key(|(part, _)| part.map(|it| (it.start, it.end.wrapping_sub(1))));
    }
    Ok(recordings)
}

/// The features of a recording, from those of its parts so far and of the next.
fn merged(earlier: Option<Features>, next: &Features) -> Features {
    let Some(mut features) = earlier else {
        return next.clone();
    };
    let known: IndexSet<_> = features.build_ids().collect();
    (next.build_ids().filter(|it| !known.contains(it))).for_each(|it| features.add_build_id(&it));
    match (features.sample_time(), next.sample_time()) {
        (Some(a), Some(b)) => features.set_sample_time(a.0.min(b.0), a.1.max(b.1)),
        (None, Some(b)) => features.set_sample_time(b.0, b.1),
        // An unfinished file does not say how far it goes.
        _ if next.part().is_some_and(|it| it.end == 0) => {
            drop(features.remove(prec_format::Feature::SAMPLE_TIME))
        }
        _ => {}
    }
    features
}

fn open(input: &Path) -> anyhow::Result<Reader> {
    let name = input.display();
    let is_absent = input != Path::new("-") && input.try_exists().is_ok_and(|exists| !exists);
    ensure!(
        !is_absent || !has_series(input).unwrap_or(false),
        "there is no {name}, but there are rotated files or snapshots of it; name one, or all with `prec report {name}.[0-9]*`"
    );
    ensure!(
        !is_absent,
        "there is no {name}; make a recording with `prec record`, or name one with -i"
    );
    input::open(input).with_context(|| format!("cannot read {name}"))
}

/// Whether there is some FILE.TIMESTAMP.
fn has_series(path: &Path) -> io::Result<bool> {
    let is_stamp = |it: &std::ffi::OsStr| {
        it.len() == 16 && it.as_encoded_bytes().iter().all(u8::is_ascii_digit)
    };
    let is_of_series =
        |it: PathBuf| it.file_stem() == path.file_name() && it.extension().is_some_and(is_stamp);
    let mut entries = Path::new(".")
        .join(path)
        .with_file_name("")
        .read_dir()?
        .flatten();
    Ok(entries.any(|it| is_of_series(it.path())))
}
