//! The recording that a command reads.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use prec_format::{Feature, Features, Reader};
use prec_symbols::Finder;

/// `-` is standard input.
pub fn open(path: &Path) -> anyhow::Result<Reader> {
    if path != Path::new("-") {
        return Ok(Reader::open(path)?);
    }
    if io::stdin().is_terminal() {
        bail!("standard input is a terminal; pipe a recording in, or name one with -i");
    }
    let stdin = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    Ok(Reader::from_file(stdin)?)
}

/// Finds the binaries of a recording, also where --symfs and --debug-dir say.
pub fn finder(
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
    let finder = Finder::new().with_same_kernel(is_from_this_kernel(reader.features()));
    let finder = symfs.into_iter().fold(finder, Finder::with_symfs);
    Ok(debug_dirs.iter().fold(finder, Finder::with_debug_dir))
}

/// Whether the running kernel can stand in for the recorded one where no build id says so.
pub fn is_from_this_kernel(features: &Features) -> bool {
    let uname = rustix::system::uname();
    let same = |feature, ours: &CStr| features.text(feature).as_deref() == ours.to_str().ok();
    same(Feature::OSRELEASE, uname.release()) && same(Feature::HOSTNAME, uname.nodename())
}
