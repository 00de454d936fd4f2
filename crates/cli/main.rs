//! The `prec` command: arguments, messages and the wiring of the libraries.

mod commands;
mod destination;
mod input;
mod messages;
mod summary;
mod tips;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{annotate, archive, check, diff, dump, list, manual, record, report, top, unwind};

/// A sampling profiler: whole stacks without frame pointers, on and off the CPU, in a small perf.data
#[derive(Parser)]
#[command(name = "prec", version, after_help = EXAMPLES, max_term_width = 110)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  prec record -- make -j8         Profile a command and its children
  prec record -a --duration 10    Profile the whole machine for ten seconds
  prec record --off-cpu -p 1234   See where a running process waits
  prec report                     Show where the time went
  prec report -o profile.html     Explore it in a browser
  prec diff before.data           See what has changed since then
  prec top                        Watch the machine's functions live";

#[derive(Subcommand)]
enum Command {
    Record(Box<record::Args>),
    Report(Box<report::Args>),
    Diff(Box<diff::Args>),
    Annotate(Box<annotate::Args>),
    Top(Box<top::Args>),
    Unwind(unwind::Args),
    Dump(dump::Args),
    List(list::Args),
    Check(check::Args),
    Archive(archive::Args),
    Completions(manual::CompletionsArgs),
    Man(manual::ManArgs),
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| {
        let command = std::env::args_os().nth(1).unwrap_or_default();
        tips::improve(
            error,
            &<Cli as clap::CommandFactory>::command(),
            &command.to_string_lossy(),
        )
        .exit()
    });
    let result = match cli.command {
        Command::Record(args) => record::run(*args),
        Command::Report(args) => report::run(*args),
        Command::Diff(args) => diff::run(&args),
        Command::Annotate(args) => annotate::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Unwind(args) => unwind::run(args),
        Command::Dump(args) => dump::run(args),
        Command::List(args) => list::run(args),
        Command::Check(args) => check::run(args),
        Command::Archive(args) => archive::run(args),
        Command::Completions(args) => manual::completions(args),
        Command::Man(args) => manual::man(args),
    };
    result.unwrap_or_else(|error| {
        if is_closed_pipe(&error) {
            return ExitCode::SUCCESS;
        }
        // If stderr is closed too, only the exit status reports the error.
        let _ = writeln!(io::stderr(), "prec: {error:#}");
        ExitCode::FAILURE
    })
}

/// A reader such as `head` has seen enough. `prec record` reports this itself, since there it loses data.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}
