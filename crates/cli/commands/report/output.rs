//! Where a report goes, and the summary that goes to stderr beside it.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use prec_report::{Format, Sources};
use prec_symbols::names::escape_control_chars;

use super::replace;
use super::selection::{NAMES, Selection, SourceDirs};

#[derive(clap::Args)]
#[group(skip)]
pub struct Output {
    /// Write to this file, not to standard output
    #[arg(short, long, value_name = "FILE")]
    pub(super) output: Option<PathBuf>,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct PageSources {
    #[command(flatten)]
    dirs: SourceDirs,
    /// Put no source code into a page
    #[arg(long, help_heading = NAMES)]
    pub(super) no_source: bool,
}

impl PageSources {
    pub fn sources(&self, selection: &Selection) -> anyhow::Result<Option<Sources>> {
        Ok(Some(self.dirs.sources(selection)?).filter(|_| !self.no_source))
    }
}

impl Output {
    pub fn file(&self) -> Option<&Path> {
        (self.output.as_deref()).filter(|path| *path != Path::new("-"))
    }

    /// The columns that text may take.
    pub fn width(&self) -> Option<usize> {
        columns().filter(|_| self.file().is_none())
    }

    /// Refuses what would be regretted, before a long read.
    pub fn check(&self, format: Format) -> anyhow::Result<()> {
        check_output(self.file(), format)
    }

    pub fn write<T>(
        &self,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<T>,
    ) -> anyhow::Result<T> {
        let buffered = |out: &mut dyn Write| {
            let mut out = BufWriter::new(out);
            let result = fill(&mut out)?;
            out.flush().map(|()| result)
        };
        match self.file() {
            Some(path) => replace::write(path, |mut file| buffered(&mut file))
                .with_context(|| format!("cannot write {}", path.display())),
            None => buffered(&mut io::stdout().lock()).context("cannot write the report"),
        }
    }

    /// Says what was written, unless that was text on standard output, which has it all already.
    pub fn summarise(
        &self,
        format: Format,
        lines: Vec<String>,
        notes: impl IntoIterator<Item = String>,
    ) {
        if self.file().is_none() && matches!(format, Format::Text | Format::Waits) {
            return;
        }
        let mut place = self
            .file()
            .map(|path| format!("Wrote {}: ", path.display()));
        for line in lines {
            say(&(place.take().unwrap_or_default() + &line));
        }
        notes
            .into_iter()
            .for_each(|note| say(&format!("Note: {note}")));
    }

    /// For when there is no --format.
    pub fn note_unknown_extension(&self) {
        if (self.file()).is_some_and(|it| it.extension().is_some() && Format::of_path(it).is_none())
        {
            say("Note: The file is text, since its extension names no format (see --format).");
        }
    }
}

/// Escapes control characters, since the line may hold names from the recording.
pub(super) fn say(line: &str) {
    crate::messages::say(escape_control_chars(line.as_bytes()));
}

fn check_output(output: Option<&Path>, format: Format) -> anyhow::Result<()> {
    let Some(path) = output else {
        let is_binary_to_terminal = format == Format::Pprof && io::stdout().is_terminal();
        ensure!(
            !is_binary_to_terminal,
            "pprof is a binary format; write it to a file with -o profile.pb.gz"
        );
        ensure!(
            format != Format::Html || !io::stdout().is_terminal(),
            "a page is for a browser; write it to a file with -o profile.html"
        );
        return Ok(());
    };
    // -o is easily typed for -i, and a recording may not be repeatable.
    let mut magic = [0; 8];
    if path.is_file()
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut magic))
            .is_ok()
        && matches!(&magic, b"PERFILE2" | b"2ELIFREP")
    {
        bail!(
            "{} is a recording, which -o would overwrite; -o is for the report, and a recording to read needs no flag",
            path.display()
        );
    }
    Ok(())
}

/// The width of the terminal on standard output. `COLUMNS` overrides it, and holds for pipes too.
pub fn columns() -> Option<usize> {
    let asked = std::env::var("COLUMNS")
        .ok()
        .and_then(|text| text.parse().ok());
    let measured = || {
        Some(
            rustix::termios::tcgetwinsize(io::stdout())
                .ok()?
                .ws_col
                .into(),
        )
    };
    asked.or_else(measured).filter(|&columns| columns > 0)
}
