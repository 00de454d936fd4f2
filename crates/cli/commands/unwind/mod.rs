//! `prec unwind`.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use prec_format::Feature;
use prec_pipeline::{Options, Replay, Summary};
use prec_util::human::counted;

use crate::destination::{Compression, Destination};
use crate::input::{finder, open, with_end_time};
use crate::messages::{quoted, say, size, warn};
use crate::summary::{late, next_step, stack_lines, warn_of_omissions};

/// Readers hold two rounds in memory.
const ROUND_BYTES: usize = 1 << 20;

/// Turn the stack dumps in a recording, prec's or perf's, into call chains
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The recording; - is standard input
    #[arg(short, long, value_name = "FILE", default_value = "perf.data")]
    input: PathBuf,

    /// Where to write; - is standard output. A file of that name is kept as FILE.old
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// Look for binaries under DIR, as if it were the root of the recording machine
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,

    /// Also look for binaries and debug files in DIR, laid out like /usr/lib/debug; may be repeated
    #[arg(long, value_name = "DIR")]
    debug_dir: Vec<PathBuf>,

    #[command(flatten)]
    compression: Compression,

    /// Unwind on at most N threads; the output is the same for any number [default: one for each CPU]
    #[arg(long, value_name = "N")]
    unwind_threads: Option<NonZeroUsize>,

    /// Print no progress and no summary
    #[arg(short, long)]
    quiet: bool,
}

const EXAMPLES: &str = "\
Examples:
  prec unwind -i dumps.data -o perf.data
  prec unwind -i server.data -o perf.data --symfs ./server-root
  perf record --call-graph dwarf,65528 -o - -- ./app | prec unwind -i - -o perf.data";

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let reading = || format!("cannot read {}", args.input.display());
    let writing = || {
        format!(
            "cannot write {}, so nothing was changed",
            args.output.display()
        )
    };
    let reader = open(&args.input).with_context(reading)?;
    let finder = finder(&args.input, &reader, args.symfs.as_deref(), &args.debug_dir)?;
    let end = finder.recording_end();
    let mut options = Options::new(finder);
    options.threads = args.unwind_threads.unwrap_or(options.threads);
    let destination = Destination::open(&args.output)?;
    destination.check_keeps_input(&args.input)?;
    let progress = progress_bar(reader.size(), args.quiet)?;

    let mut replay = Replay::new(reader, options);
    let mut writer = destination.writer(
        replay.codec().events(),
        &with_end_time(replay.reader().features(), end),
        args.compression.level,
    )?;
    let mut in_round = 0;
    while let Some(records) = replay.next_records().with_context(reading)? {
        writer.write(records).with_context(writing)?;
        in_round += records.len();
        if in_round >= ROUND_BYTES {
            writer.finish_round().with_context(writing)?;
            in_round = 0;
        }
        progress.set_position(replay.reader().position());
    }
    writer.finish_round().with_context(writing)?;
    let written = writer
        .finish(&with_end_time(replay.reader().features(), end))
        .with_context(writing)?;
    // The input may be the file that is about to be renamed to FILE.old.
    if args.output.exists() {
        destination.sync().with_context(writing)?;
    }
    let is_stream = destination.is_stream();
    destination.publish()?;
    progress.finish_and_clear();

    replay.reader().warnings().iter().for_each(warn);
    warn_of_omissions(&written);
    late(replay.late_records()).iter().for_each(warn);
    let arch = replay.reader().features().text(Feature::ARCH);
    let summary = replay.finish();
    if summary.dumps_kept > 0 {
        let arch = prec_symbols::names::escape_control_chars(
            arch.as_deref().unwrap_or("this kind").as_bytes(),
        )
        .to_string();
        warn(format_args!(
            "{} kept their dumps: prec unwinds x86, x86-64 and aarch64, not {arch}",
            counted(summary.dumps_kept, "sample")
        ));
    }
    if !args.quiet {
        summarise(&args, &summary, written.bytes, is_stream);
    } else if !summary.missing.is_empty() {
        warn(format_args!(
            "stacks were cut by {} missing binaries; without -q they are listed",
            summary.missing.len()
        ));
    }
    Ok(ExitCode::SUCCESS)
}

/// It draws itself only on a terminal.
fn progress_bar(total: Option<u64>, quiet: bool) -> anyhow::Result<ProgressBar> {
    let target = if quiet {
        ProgressDrawTarget::hidden()
    } else {
        ProgressDrawTarget::stderr()
    };
    let template = match total {
        Some(_) => "Unwinding {wide_bar} {bytes} of {total_bytes}, {eta} left",
        None => "Unwinding {bytes}",
    };
    Ok(ProgressBar::with_draw_target(total, target)
        .with_style(ProgressStyle::with_template(template)?))
}

fn summarise(args: &Args, summary: &Summary, bytes: u64, is_stream: bool) {
    say(format_args!(
        "Wrote {} to {} ({})",
        counted(summary.samples, "sample"),
        quoted(&args.output),
        size(bytes)
    ));
    stack_lines(summary, usize::MAX).iter().for_each(say);
    if !summary.missing.is_empty() {
        say(
            "  Pack them with `prec archive` on the recording machine, or point --symfs at a copy of its files.",
        );
    }
    if !is_stream {
        say(next_step(&args.output, summary));
    }
}
