//! The recording that a command reads.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{bail, ensure};
use prec_format::{Feature, Features, Reader};
use prec_symbols::Finder;

/// In VERSION, after its string, where no other reader looks. Nanoseconds since 1970 follow, or 0.
const END_TAG: &[u8] = b"ENDED AT";

/// `-` is standard input.
pub fn open(path: &Path) -> anyhow::Result<Reader> {
    if path != Path::new("-") {
        return Ok(Reader::open(path)?);
    }
    if io::stdin().is_terminal() {
        bail!("standard input is a terminal; pipe a recording in, or name one with -i");
    }
    Ok(Reader::from_file(stdin()?)?)
}

fn stdin() -> io::Result<File> {
    Ok(io::stdin().as_fd().try_clone_to_owned()?.into())
}

/// When the recording at `path` was last written, unless it is a stream.
fn modified(path: &Path) -> Option<SystemTime> {
    let status = match path {
        _ if path == Path::new("-") => stdin().and_then(|file| file.metadata()),
        _ if path.is_dir() => path.join("data").metadata(),
        _ => path.metadata(),
    };
    status.ok().filter(|it| it.is_file())?.modified().ok()
}

/// The number that [`with_end_time`] has put into `features`.
fn stored_end_time(features: &Features) -> Option<u64> {
    let mut windows = features.get(Feature::VERSION)?.windows(END_TAG.len() + 8);
    let bytes = windows.find_map(|it| it.strip_prefix(END_TAG))?;
    Some(u64::from_le_bytes(bytes.try_into().ok()?))
}

/// The features for a copy of a recording that was over by `end`. The copy's own modification time
/// would hide that a binary was overwritten in between.
pub fn with_end_time(features: &Features, end: Option<SystemTime>) -> Features {
    let mut features = features.clone();
    if features.clock_data().is_none() && stored_end_time(&features).is_none() {
        if features.text(Feature::VERSION).is_none() {
            features.set_text(Feature::VERSION, "");
        }
        let end = end.and_then(|it| it.duration_since(SystemTime::UNIX_EPOCH).ok());
        let end = end.and_then(|it| u64::try_from(it.as_nanos()).ok());
        let version = features.get(Feature::VERSION).unwrap_or_default();
        let body = [version, END_TAG, &end.unwrap_or(0).to_le_bytes()].concat();
        features.set(Feature::VERSION, body);
    }
    features
}

/// Finds the binaries of the recording at `path`, also where --symfs and --debug-dir say.
pub fn finder(
    path: &Path,
    reader: &Reader,
    symfs: Option<&Path>,
    debug_dirs: &[PathBuf],
) -> anyhow::Result<Finder> {
    for dir in symfs
        .into_iter()
        .chain(debug_dirs.iter().map(PathBuf::as_path))
    {
        ensure!(
            dir.is_dir(),
            "{} is not a directory; check --symfs and --debug-dir",
            dir.display()
        );
    }
    let stored = stored_end_time(reader.features());
    let end = match stored {
        Some(end @ 1..) => Some(SystemTime::UNIX_EPOCH + Duration::from_nanos(end)),
        _ => modified(path),
    };
    let finder = Finder::new()
        .with_same_kernel(is_from_this_kernel(reader.features()))
        .with_undated(stored == Some(0));
    let finder = end.into_iter().fold(finder, Finder::with_recording_end);
    let finder = symfs.into_iter().fold(finder, Finder::with_symfs);
    Ok(debug_dirs.iter().fold(finder, Finder::with_debug_dir))
}

/// Whether the running kernel can stand in for the recorded one where no build id says so.
pub fn is_from_this_kernel(features: &Features) -> bool {
    let uname = rustix::system::uname();
    let same = |feature, ours: &CStr| features.text(feature).as_deref() == ours.to_str().ok();
    same(Feature::OSRELEASE, uname.release()) && same(Feature::HOSTNAME, uname.nodename())
}
