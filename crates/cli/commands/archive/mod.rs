//! `prec archive`.

mod gather;
mod limits;
mod needs;
mod paths;
mod unpack;

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use prec_format::Reader;
use tempfile::NamedTempFile;

use crate::destination::with_suffix;
use crate::input;
use crate::messages::{quoted, say, size, warn};
use paths::{RECORDING, parent, stage_beside};

/// Pack a recording with its binaries and symbols, to report it on another machine
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  prec archive -i perf.data\n  prec archive --unpack perf.data.tar.zst -o run"
)]
pub struct Args {
    /// The recording to pack
    #[arg(short, long, value_name = "FILE", default_value = RECORDING)]
    input: PathBuf,

    /// The same as --input, for compatibility with perf archive
    #[arg(value_name = "FILE", conflicts_with_all = ["input", "unpack"])]
    file: Option<PathBuf>,

    /// The archive to write [default: FILE.tar.zst], or the new directory to unpack into [default: ARCHIVE.d]
    #[arg(short, long, value_name = "PATH")]
    output: Option<PathBuf>,

    /// Unpack this archive instead
    #[arg(long, value_name = "ARCHIVE", conflicts_with_all = ["input", "symfs"])]
    unpack: Option<PathBuf>,

    /// Unpack at most N GiB [default: 128, and less for a very small archive or a full disk]
    #[arg(long, value_name = "N", requires = "unpack")]
    max_gib: Option<u64>,

    /// Look for binaries under this directory first
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(
        args.output.as_deref() != Some("-".as_ref()),
        "an archive cannot go to stdout; name a path with -o"
    );
    let output = |base, suffix| {
        args.output
            .clone()
            .unwrap_or_else(|| with_suffix(base, suffix))
    };
    if let Some(archive) = &args.unpack {
        let directory = output(archive, ".d");
        unpack::unpack(archive, &directory, args.max_gib)?;
        say_how_to_report(&directory);
    } else {
        let input = args.file.as_ref().unwrap_or(&args.input);
        pack(input, &output(input, ".tar.zst"), args.symfs.as_deref())?;
    }
    Ok(ExitCode::SUCCESS)
}

fn pack(input: &Path, output: &Path, symfs: Option<&Path>) -> Result<()> {
    let unreadable = || format!("cannot read {}", input.display());
    let source = input.metadata().with_context(unreadable)?;
    ensure!(
        source.is_file(),
        "{} is not a regular file",
        input.display()
    );
    if let Ok(old) = output.metadata() {
        ensure!(
            (old.dev(), old.ino()) != (source.dev(), source.ino()),
            "the archive would replace the recording; choose another -o"
        );
        ensure!(
            old.is_file(),
            "{} is not a regular file; choose another -o",
            output.display()
        );
    }
    let reader = Reader::open(input).with_context(unreadable)?;
    let finder = input::finder(input, &reader, symfs, &[])?;
    let needs = needs::Needs::of(reader, finder.clone()).with_context(unreadable)?;
    let stage = stage_beside(output)?;
    let gathered = gather::gather(&needs, finder, stage.path())?;
    write_tar(input, stage.path(), output)
        .with_context(|| format!("cannot write {}", output.display()))?;

    needs.warnings.iter().for_each(warn);
    for (name, why) in &gathered.missing {
        say(format_args!("Not packed: {name}: {why}"));
    }
    for (name, why) in &gathered.unverified {
        warn(format_args!(
            "{name} is the wrong file if it was overwritten after it ran: no build id was recorded, and {why}"
        ));
    }
    let (name, size) = (quoted(output), size(output.metadata()?.len()));
    say(format_args!(
        "Wrote {name} ({size}): the recording, {gathered}"
    ));
    say(format_args!("Next: prec archive --unpack {name}"));
    Ok(())
}

/// Replaces `output` only once the archive is whole. Only its owner can read it.
fn write_tar(recording: &Path, stage: &Path, output: &Path) -> io::Result<()> {
    let mut compressor =
        zstd::Encoder::new(NamedTempFile::with_prefix_in(".prec-", parent(output))?, 0)?;
    compressor.include_checksum(true)?;
    let mut tar = tar::Builder::new(compressor);
    tar.follow_symlinks(false);
    tar.sparse(false);

    // The recording may still be growing, and an entry must be as long as its header says.
    let recording = File::open(recording)?;
    let metadata = recording.metadata()?;
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&metadata);
    tar.append_data(
        &mut header,
        RECORDING,
        io::Read::take(recording, metadata.len()),
    )?;
    tar.append_dir_all("", stage)?;
    tar.into_inner()?.finish()?.persist(output)?;
    Ok(())
}

fn say_how_to_report(directory: &Path) {
    let (name, kallsyms) = (quoted(directory), directory.join(gather::KALLSYMS));
    let report = format!(
        "report -i {} --symfs {name}",
        quoted(&directory.join(RECORDING))
    );
    say(format_args!("Unpacked into {name}\nNext: prec {report}"));
    match kallsyms.exists() {
        true => say(format_args!(
            "  or: perf {report} --kallsyms {}",
            quoted(&kallsyms)
        )),
        false => say(format_args!("  or: perf {report}")),
    }
}
