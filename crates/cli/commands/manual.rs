//! `prec completions` and `prec man`, both made from the argument definitions.

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::Cli;

/// Print a completion script for a shell
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  prec completions bash > ~/.local/share/bash-completion/completions/prec"
)]
pub struct CompletionsArgs {
    shell: clap_complete::Shell,
}

/// Print the manual page, or write the pages of all commands
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  prec man | man -l -\n  prec man --dir ~/.local/share/man/man1"
)]
pub struct ManArgs {
    /// Write prec.1, prec-record.1 and the rest into this directory
    #[arg(long)]
    dir: Option<PathBuf>,
}

pub fn completions(args: CompletionsArgs) -> anyhow::Result<ExitCode> {
    // clap_complete panics on a failed write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "prec", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}

pub fn man(args: ManArgs) -> anyhow::Result<ExitCode> {
    match args.dir {
        None => clap_mangen::Man::new(Cli::command()).render(&mut io::stdout())?,
        Some(dir) => std::fs::create_dir_all(&dir)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &dir))
            .with_context(|| format!("cannot write the manual pages into {}", dir.display()))?,
    }
    Ok(ExitCode::SUCCESS)
}
