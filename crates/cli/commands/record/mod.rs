//! `prec record`: arguments and messages around a [`Session`].

mod args;
mod remedy;
mod signals;
mod status;
mod summary;

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use prec_record::launch::Child;
use prec_session::{End, Error, OpenSession, PerfDataSink, raise_priority};

pub use args::Args;

use super::report;
use crate::destination::{Destination, with_suffix};
use crate::messages::{quoted, say, warn};
use signals::StopSignals;

type Session = prec_session::Session<PerfDataSink>;

const STATUS_INTERVAL: Duration = Duration::from_millis(250);
/// With no status line, how soon a warning is shown.
const WARNING_INTERVAL: Duration = Duration::from_secs(1);
/// `timeout` and impatient users signal twice, which is no reason to abandon a file.
const IGNORE_REPEATED_SIGNAL: Duration = Duration::from_secs(2);
/// How long a command may take to tidy up after it was asked to end.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let result = if report::is_report_path(&args.output) {
        record_and_report(&args)
    } else {
        record(&args, &args.output)
    };
    result.or_else(|error| match error.downcast_ref() {
        Some(Error::Launch(launch)) => {
            say(format_args!("prec: {launch}"));
            Ok(launch.exit_code().into())
        }
        // Flattened, so that a closed pipe stays an error: here it loses data.
        _ => Err(anyhow!("{error:#}")),
    })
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
    // This forks the command, which must inherit neither our priority nor our signal handlers.
    let config = args.config()?;
    raise_priority();
    let signals = StopSignals::catch()?;
    let destination = Destination::open_interruptible(output, signals.is_stopping.clone())?;
    let mut opened = OpenSession::new(config)?;
    opened.take_warnings().iter().for_each(warn);
    if opened.sets_python_perf_support() {
        say(
            "prec: setting PYTHONPERFSUPPORT=1, so that Python 3.12 and later name their functions without BPF; it slows their calls and limits deep recursion, and --no-env turns it off",
        );
    }
    let header = opened.header().clone();
    let writer = destination.writer(
        header.codec.events(),
        &header.features,
        args.compression.level,
    )?;
    let sink = PerfDataSink::new(writer, &header)
        .with_context(|| format!("cannot write {}", output.display()))?;
    let mut session = opened.start(sink)?;
    // Only now is it certain that the recording will not be refused.
    let file = Some(output).filter(|&it| !destination.is_stream() && it == args.output);
    destination.publish()?;

    let end = wait_for_end(&mut session, args, &signals);
    session.request_stop();
    let output = output.display();
    ensure!(
        wait_for_sink(&mut session, &signals),
        "interrupted while finishing {output}; its last records are missing"
    );
    let (command, outcome) = (session.take_command(), session.stop());
    let ended = match command.is_some() && end != Some(End::CommandExited) {
        true => ", and the command was ended",
        false => "",
    };
    let status = command.map(|it| end_command(it, end)).transpose();
    let outcome = outcome.map_err(|error| match error {
        Error::Sink(error) => anyhow!(
            "cannot write {output}: {error}. The recording has stopped{ended}; what was written until then is valid"
        ),
        other => other.into(),
    })?;
    summary::print(args, file, header.codec.events(), &outcome);
    Ok(status?.unwrap_or(ExitCode::SUCCESS))
}

/// Shows the status line and warnings until there is a reason to stop. `None` is the end of --duration.
fn wait_for_end(session: &mut Session, args: &Args, signals: &StopSignals) -> Option<End> {
    let shows_status = !args.quiet && io::stderr().is_terminal();
    let interval = if shows_status {
        STATUS_INTERVAL
    } else {
        WARNING_INTERVAL
    };
    let mut end = None;
    while end.is_none()
        && let Some(left) = args
            .duration
            .unwrap_or(Duration::MAX)
            .checked_sub(session.elapsed())
    {
        end = session.wait(Some(left.min(interval)), Some(signals.as_fd()));
        session.take_warnings().iter().for_each(warn);
        if shows_status && end.is_none() {
            status::show(session.elapsed(), &session.statistics());
        }
    }
    if shows_status {
        status::clear();
    }
    end
}

/// Waits for the file to be finished. False if another signal interrupts the wait.
fn wait_for_sink(session: &mut Session, signals: &StopSignals) -> bool {
    let begun = Instant::now();
    loop {
        signals.acknowledge();
        match session.wait(None, Some(signals.as_fd())) {
            Some(End::SinkEnded) => return true,
            _ if begun.elapsed() > IGNORE_REPEATED_SIGNAL => return false,
            _ => {}
        }
    }
}

/// The command's status is ours, unless we ended it because the recording was over.
fn end_command(mut child: Child, end: Option<End>) -> io::Result<ExitCode> {
    if let Some(exit) = child.try_wait()? {
        return Ok(exit.code().into());
    }
    if end != Some(End::Interrupted) {
        return child.terminate(GRACE_PERIOD).map(|_| ExitCode::SUCCESS);
    }
    // Ctrl-C has reached the command too, and it may be tidying up.
    child.wait_timeout(GRACE_PERIOD / 20)?;
    Ok(child.terminate(GRACE_PERIOD)?.code().into())
}
