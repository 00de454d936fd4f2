//! `prec report`, and what the other commands that read recordings share with it.

mod args;
pub mod inputs;
pub mod output;
mod perf_flags;
mod replace;
pub mod selection;
mod time_of_day;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::Parser;
use prec_report::{Format, Profile};

pub use args::{Args, GroupName, PlainView};
use inputs::Reading;

/// Whether the extension of `path` names a report format, as that of `profile.svg` does.
pub fn is_report_path(path: &Path) -> bool {
    Format::of_path(path).is_some()
}

/// Reports the recording `input`, which is about to be deleted, as `prec report` does by default.
pub fn report_to(input: &Path, output: &Path, no_source: bool) -> anyhow::Result<()> {
    let mut args = Args::try_parse_from(["report".as_ref(), "--".as_ref(), input])?;
    (args.output.output, args.page_sources.no_source) = (Some(output.into()), no_source);
    report(&args, None)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    report(&args, args.arguments()).map(|()| ExitCode::SUCCESS)
}

fn report(args: &Args, arguments: Option<String>) -> anyhow::Result<()> {
    let (format, mut style) = (args.format()?, args.style());
    let options = args.options(format)?;
    (style.sources, style.arguments) = (args.page_sources.sources(&args.selection)?, arguments);
    args.output.check(format)?;
    let reading = Reading::new(&args.selection);
    let profile = reading.read(&args.inputs.paths(), &options)?;

    let omissions = match &args.callers {
        Some(name) => {
            let functions = profile
                .find_functions(name)
                .context("cannot show callers")?;
            (args.output).write(|out| {
                profile
                    .write_callers(&functions, &style, out)
                    .map(|()| Vec::new())
            })?
        }
        None => (args.output).write(|out| profile.write_with_omissions(format, &style, out))?,
    };
    (args.output).summarise(
        format,
        summary(&profile),
        [profile.notes(), &omissions].concat(),
    );
    if !args.has_format() {
        args.output.note_unknown_extension();
    }
    reading.note_failures();
    Ok(())
}

pub fn summary(profile: &Profile) -> Vec<String> {
    let stacks = (!profile.is_empty()).then(|| format!("Stacks: {}", profile.completeness()));
    [profile.headline()].into_iter().chain(stacks).collect()
}
