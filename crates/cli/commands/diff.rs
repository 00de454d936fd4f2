//! `prec diff`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, bail, ensure};
use prec_format::Reader;
use prec_report::{Comparison, Format, Options, Style, View};

use super::report::inputs::Reading;
use super::report::output::{Output, PageSources};
use super::report::selection::{DEFAULT_INPUT, Selection};
use super::report::{GroupName, PlainView};
use crate::messages::say;

/// 1 is for errors, and 2 for wrong arguments.
const REGRESSION_STATUS: u8 = 3;

/// Compare two recordings: which functions' own time has changed, and whether by more than noise
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The recording from before the change
    #[arg(default_value = "perf.data.old")]
    before: PathBuf,
    /// The one from after it
    #[arg(default_value = DEFAULT_INPUT)]
    after: PathBuf,
    #[command(flatten)]
    output: Output,
    /// The output format. By default, it follows the extension of -o, and is otherwise text
    #[arg(long, value_enum)]
    format: Option<FormatName>,
    /// Which time to compare. The default is wall if both were made with --off-cpu and otherwise cpu
    #[arg(long, value_enum)]
    view: Option<PlainView>,
    /// Compare shares of each total, for runs of different lengths or on different machines
    #[arg(long, alias = "shares")]
    share: bool,
    /// Exit with status 3 if a function or the total has grown, beyond noise, by more than this
    /// percentage of the total before. With --share, it is percentage points
    #[arg(long, value_name = "PCT", value_parser = limit)]
    fail_over: Option<f64>,
    /// The number of rows. Every change beyond noise is shown too
    #[arg(long, value_name = "N", default_value_t = Style::default().rows)]
    top: usize,
    /// The root frame of each stack in a flame graph
    #[arg(long, value_enum, default_value = "none")]
    group_by: GroupName,
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    page_sources: PageSources,
}

const EXAMPLES: &str = "\
Examples:
  prec diff                                      The last two recordings in this directory
  prec diff old.data new.data --view waits       What is waited for longer (record with --off-cpu)
  prec diff old.data new.data -o diff.html       A page with a differential flame graph
  prec diff a.data b.data --share --fail-over 3  For CI, on machines whose speed varies";

#[derive(Clone, Copy, clap::ValueEnum)]
enum FormatName {
    Text,
    Folded,
    Svg,
    Html,
}

fn limit(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().trim_end_matches('%').trim_end().parse().ok();
    (number.filter(|it: &f64| it.is_finite() && *it >= 0.0))
        .ok_or("expected a percentage, such as 5 or 2.5")
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let format = args.format()?;
    let mut style = Style::default();
    (style.width, style.rows, style.group_by) =
        (args.output.width(), args.top, args.group_by.into());
    style.sources = args.page_sources.sources(&args.selection)?;
    style.filters = args.selection.filters();
    args.output.check(format)?;
    let paths = [&args.before, &args.after];
    for path in paths {
        ensure!(
            path == Path::new("-") || path.try_exists().unwrap_or(true),
            "there is no {}; name two recordings, as in `prec diff before.data after.data`",
            path.display()
        );
    }
    ensure!(
        paths != [Path::new("-"); 2],
        "standard input can be only one of the two"
    );

    let (reading, options) = (Reading::new(&args.selection), args.options(format)?);
    let read = |path: &PathBuf| {
        let profile = reading.read(std::slice::from_ref(path), &options);
        profile.map(|it| (path.display().to_string(), it))
    };
    let profiles = [read(&args.before)?, read(&args.after)?];
    // An empty side would pass every check, or fail it. But a function may be new, or gone.
    let empty: Vec<_> = profiles
        .iter()
        .filter(|it| it.1.is_empty())
        .map(|it| &*it.0)
        .collect();
    match empty[..] {
        [] => {}
        [_] if !options.filter.focus.is_empty() && !args.share => {}
        _ => bail!(
            "there are no samples in {} that match the view and the filters, so there is nothing to compare",
            empty.join(" or ")
        ),
    }
    let comparison = Comparison::new(profiles, args.share).context("cannot compare them")?;

    let written = (args.output).write(|out| comparison.write(format, &style, out));
    let regression = args.fail_over.and_then(|it| comparison.regression(it));
    match written {
        Ok(omissions) => (args.output).summarise(
            format,
            vec![comparison.verdict()],
            [comparison.notes(), omissions].concat(),
        ),
        // `| head` must not turn a failed check into a passed one.
        Err(error) if crate::is_closed_pipe(&error) => {}
        Err(error) => return Err(error),
    }
    if args.format.is_none() {
        args.output.note_unknown_extension();
    }
    reading.note_failures();
    if let Some(name) = comparison.incomplete().filter(|_| args.fail_over.is_some()) {
        bail!(
            "--fail-over cannot judge {name}, which ends early or has lost over 1% of its samples; record it again"
        );
    }
    let Some((regression, limit)) = regression.zip(args.fail_over) else {
        return Ok(ExitCode::SUCCESS);
    };
    say(format_args!(
        "prec: {regression}, which is more than --fail-over {limit} allows"
    ));
    if regression.starts_with("the total ") {
        say("prec: a slower machine has that effect too; --share looks past it");
    }
    Ok(REGRESSION_STATUS.into())
}

impl Args {
    fn format(&self) -> anyhow::Result<Format> {
        Ok(
            match (self.format, self.output.file().and_then(Format::of_path)) {
                (Some(FormatName::Text), _) | (None, None) => Format::Text,
                (Some(FormatName::Folded), _) => Format::Folded,
                (Some(FormatName::Svg), _) => Format::Svg,
                (Some(FormatName::Html), _) => Format::Html,
                (None, Some(it @ (Format::Text | Format::Folded | Format::Svg | Format::Html))) => {
                    it
                }
                (None, Some(_)) => {
                    bail!("that format cannot hold a comparison; use .html, .svg, .folded or .txt")
                }
            },
        )
    }

    fn options(&self, format: Format) -> anyhow::Result<Options> {
        let mut options = self.selection.options()?;
        // A stream can be read only once.
        let lacks_waits = |path: &PathBuf| {
            let reader = path.is_file().then(|| Reader::open(path).ok()).flatten();
            reader.is_some_and(|it| !it.events().iter().any(|it| it.role().is_waits()))
        };
        let shared = [&self.before, &self.after]
            .into_iter()
            .any(lacks_waits)
            .then_some(View::Cpu);
        options.view = self.view.map(Into::into).or(shared);
        // The two may have been sampled at different rates.
        (
            options.by_period,
            options.explain_waits,
            options.allows_empty,
        ) = (true, true, true);
        (options.page, options.skips_paths) = (format == Format::Html, true);
        Ok(options)
    }
}
