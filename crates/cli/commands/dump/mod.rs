//! `prec dump`.

mod header;
mod record;
mod values;

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use prec_format::RawRecord;

/// Print a recording's header and records as text
#[derive(clap::Args)]
#[command(after_help = "Examples:
  prec dump --header-only
  prec dump --stats -i other.data
  prec dump | less")]
pub struct Args {
    /// The recording, from prec or perf; - for standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,

    /// Print only how many records there are of each type
    #[arg(long)]
    stats: bool,

    /// Print only the header
    #[arg(long, conflicts_with = "stats")]
    header_only: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let cannot_read = || format!("cannot read {}", args.input.display());
    let mut reader = crate::input::open(&args.input)
        .with_context(cannot_read)?
        .verbatim();
    let mut out = BufWriter::new(io::stdout().lock());
    if !args.stats {
        header::print(&reader, &mut out)?;
    }

    let mut counts = BTreeMap::<_, u64>::new();
    let mut bytes = Vec::new();
    let outcome = loop {
        bytes.clear();
        match (!args.header_only).then(|| reader.read_into(&mut bytes)) {
            Some(Ok(true)) => {}
            Some(Err(error)) => break Err(error),
            _ => break Ok(()),
        }
        let raw = RawRecord::parse(reader.byte_order(), &bytes)?;
        if args.stats {
            *counts.entry(raw.kind).or_default() += 1;
        } else {
            record::print(&reader, raw, &mut out)?;
        }
    };

    // What came before a damaged record is still worth seeing.
    if args.stats {
        for (kind, count) in &counts {
            writeln!(out, "{kind}  {count}")?;
        }
        writeln!(out, "TOTAL  {}", counts.values().sum::<u64>())?;
    }
    out.flush()?;
    for warning in reader.warnings() {
        writeln!(io::stderr(), "prec: warning: {warning}")?;
    }
    outcome.with_context(cannot_read)?;
    Ok(ExitCode::SUCCESS)
}
