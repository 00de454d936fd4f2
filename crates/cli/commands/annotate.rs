//! `prec annotate`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use prec_report::{Format, Style};

use super::report::inputs::Reading;
use super::report::output::Output;
use super::report::selection::{DEFAULT_INPUT, NAMES, Selection, SourceDirs};
use super::report::{PlainView, summary};

/// Show a function's source, with the time at each line
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Its name, which may lack its modules, classes and arguments [default: the function with the
    /// most self time]
    function: Option<String>,
    /// The same, as in perf
    #[arg(short, long, conflicts_with = "function", hide = true)]
    symbol: Option<String>,
    /// The recording; - reads standard input. Several are taken as one
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_INPUT)]
    input: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
    /// Which time to show. The default is wall for a recording made with --off-cpu and otherwise cpu
    #[arg(long, value_enum)]
    view: Option<PlainView>,
    /// The number of lines of inlined code to list
    #[arg(long, value_name = "N", default_value_t = Style::default().rows)]
    top: usize,
    #[command(flatten)]
    selection: Selection,
    /// Also look up the kernel's lines, which needs its vmlinux
    #[arg(long, help_heading = NAMES)]
    lines: bool,
    #[command(flatten)]
    dirs: SourceDirs,
    #[arg(long, alias = "stdio2", hide = true)]
    stdio: bool,
}

const EXAMPLES: &str = "\
Examples:
  prec annotate parse_line                    A function of perf.data, wherever it was inlined too
  prec annotate --view waits Store::flush     The lines at which it waits
  prec annotate --source-dir ~/src/app parse  For a binary that was built elsewhere";

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut options = args.selection.options()?;
    (options.view, options.explain_waits) = (args.view.map(Into::into), true);
    (options.source_lines, options.detail.lines) = (true, args.lines);
    let format = args
        .output
        .file()
        .and_then(Format::of_path)
        .unwrap_or(Format::Text);
    ensure!(
        format == Format::Text,
        "prec annotate writes text; `prec report -o profile.html` has the source of every function"
    );
    args.output.check(format)?;
    let (sources, reading) = (
        args.dirs.sources(&args.selection)?,
        Reading::new(&args.selection),
    );
    let profile = reading.read(&args.input, &options)?;

    let functions = match args.function.as_ref().or(args.symbol.as_ref()) {
        Some(name) => profile.find_functions(name).context("cannot annotate")?,
        None => vec![
            profile
                .hottest_function()
                .context("the recording has no samples in any function")?,
        ],
    };
    let mut style = Style::default();
    (style.width, style.rows) = (args.output.width(), args.top);
    (args.output).write(|out| profile.write_annotated(&functions, &sources, &style, out))?;
    (args.output).summarise(format, summary(&profile), profile.notes().to_vec());
    reading.note_failures();
    Ok(ExitCode::SUCCESS)
}
