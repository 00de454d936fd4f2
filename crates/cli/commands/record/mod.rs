//! `prec record`.

mod args;
mod code;
mod control;
mod flow;
mod header;
mod live;
mod remedy;
mod running;
mod start;
mod summary;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, anyhow};
use prec_record::host::check_namespaces;
use prec_record::launch::LaunchError;

pub use args::Args;

use super::report;
use crate::destination::with_suffix;
use crate::messages::{quoted, say};

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    check_namespaces()?;
    let result = if report::is_report_path(&args.output) {
        record_and_report(&args)
    } else {
        record(&args, &args.output)
    };
    match result {
        Err(error) => match error.downcast_ref::<LaunchError>() {
            Some(launch) => {
                say(format_args!("prec: {launch}"));
                Ok(launch.exit_code().into())
            }
            // Flattened, so that a closed pipe stays an error: here it costs data.
            None => Err(anyhow!("{error:#}")),
        },
        result => result,
    }
}

fn record_and_report(args: &Args) -> anyhow::Result<ExitCode> {
    let recording = with_suffix(&args.output, &format!(".{}.data", std::process::id()));
    let status = record(args, &recording)?;
    report::report_to(&recording, &args.output)
        .with_context(|| format!("the recording is kept as {}", quoted(&recording)))?;
    std::fs::remove_file(&recording)?;
    Ok(status)
}

fn record(args: &Args, output: &Path) -> anyhow::Result<ExitCode> {
    start::start(args, output)?.finish()
}
