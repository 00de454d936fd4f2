//! Records the command in its arguments, and prints folded stacks. No recording is written.
//!
//! cargo run -p prec-session --example profile -- gzip -k large.txt

use std::{error::Error, process::ExitCode};

use prec_report::{Format, Options, ProfileBuilder, Style};
use prec_session::{Config, OpenSession};

fn profile() -> Result<ExitCode, Box<dyn Error>> {
    let command: Vec<_> = std::env::args_os().skip(1).collect();
    if command.is_empty() {
        return Err("usage: profile COMMAND [ARGUMENT...]".into());
    }
    let opened = OpenSession::new(Config::for_command(&command)?)?;
    let (header, mut options) = (opened.header(), Options::default());
    options.detail.inlined = true;
    let finder = prec_symbols::Finder::new().with_same_kernel(true);
    let builder = ProfileBuilder::new(&header.codec, &header.features, finder, &options)?;

    let mut session = opened.start(builder)?;
    session.wait(None, None);
    let exit = session.take_command().map(|mut it| it.try_wait());
    let outcome = session.stop()?;

    let profile = outcome.sink.into_profile(&outcome.features)?;
    let stdout = std::io::stdout().lock();
    let omissions = profile.write_with_omissions(Format::Folded, &Style::default(), stdout)?;
    eprintln!("{}\nStacks: {}", profile.headline(), profile.completeness());
    for note in [&outcome.warnings, profile.notes(), &omissions].concat() {
        eprintln!("Note: {note}");
    }
    for failure in &outcome.summary.copy_failures {
        eprintln!("No copy was kept of {}", failure.escape_debug());
    }
    if outcome.losses != Default::default() {
        eprintln!("{:?}", outcome.losses);
    }
    let status = exit.transpose()?.flatten().map_or(1, |it| it.code());
    Ok(status.into())
}

fn main() -> ExitCode {
    let result = profile().inspect_err(|error| eprintln!("profile: {error}"));
    result.unwrap_or(ExitCode::FAILURE)
}
