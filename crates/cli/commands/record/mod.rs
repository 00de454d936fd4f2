//! `prec record`: arguments and messages around a [`Session`].

mod args;
mod control;
mod delay;
mod driver;
mod files;
mod long_run;
mod pushed;
mod remedy;
mod series;
pub mod signals;
mod status;
mod summary;
pub mod targets;
mod triggers;
pub mod values;

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use prec_push::Pusher;
use prec_record::launch::Child;
use prec_session::outputs::{Outputs, Plan};
use prec_session::{End, Error, OpenSession, raise_priority};
use prec_util::human::counted;

pub use args::Args;

use super::report;
use crate::destination::with_suffix;
use crate::messages::{quoted, say, warn};
use control::Control;
use driver::{Driver, Session, Stop};
use files::OutputFiles;
use signals::Signals;
use summary::Place;

/// `timeout` and impatient users signal twice, which is no reason to abandon a file.
const IGNORE_REPEATED_SIGNAL: Duration = Duration::from_secs(2);
/// How long a command may take to tidy up after it was asked to end.
const GRACE_PERIOD: Duration = Duration::from_secs(5);

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    args.check()?;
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
    report::report_to(&recording, &args.output, args.no_source)
        .with_context(|| format!("the recording is kept as {}", quoted(&recording)))?;
    std::fs::remove_file(&recording)?;
    Ok(status)
}

fn record(args: &Args, output: &Path) -> anyhow::Result<ExitCode> {
    let control = args.control.as_ref().map(Control::open).transpose()?;
    let (mode, servers) = (args.long_run.file_mode()?, args.long_run.servers()?);
    // This forks the command, which must inherit neither our priority nor our signal handlers.
    let config = args.config()?;
    raise_priority();
    if args.long_run.is_long() {
        prec_record::heap::limit_slack();
    }
    let signals = Signals::catch()?;
    let open_files =
        || OutputFiles::open(output, &mode, args.compression.level, signals.stop_flag());
    let files = args.writes_files().then(open_files).transpose()?;
    let is_stream = files.as_ref().is_some_and(OutputFiles::is_stream);
    let opened = open_session(args, config)?;
    let events = opened.header().codec.events().to_vec();
    let (pusher, consumer) = servers
        .map(|it| Pusher::start(it.0, it.1))
        .transpose()?
        .unzip();
    let plan = Plan {
        files: files.clone().map(|it| (mode, Box::new(it) as _)),
        max_size: args.long_run.max_size,
        periodic: consumer.map(|it| (args.long_run.push_every, it)),
    };
    let (sink, remote) = Outputs::new(&opened, plan)
        .with_context(|| format!("cannot write {}", output.display()))?;
    let mut driver = Driver::new((args, &signals), remote, control, &events)?;
    let mut session = opened.start(sink)?;
    // Only now is it certain that the recording will not be refused.
    files.as_ref().map(OutputFiles::publish_first).transpose()?;

    let stop = driver.run(&mut session, pusher.as_ref());
    session.request_stop();
    ensure!(
        wait_for_sink(&mut session, &signals),
        "interrupted while finishing {}; its last records are missing",
        output.display()
    );
    let (command, outcome) = (session.take_command(), session.stop());
    driver.take_notices();
    let series = driver.into_series();
    let has_ended_command = command.is_some() && stop != Stop::Session(End::CommandExited);
    let status = command.map(|it| end_command(it, stop)).transpose();
    let place = match () {
        _ if args.long_run.has_series() => Place::Series(&series),
        _ if args.writes_files() && !is_stream && output == args.output => Place::File(output),
        _ => Place::Elsewhere,
    };
    // The outcome holds the sink, which keeps the pusher waiting.
    let recorded = outcome.map(|it| summary::print(args, place, &events, &it));
    drop(signals);
    let has_pushed = pusher.map(|it| pushed::finish(it, args.quiet)).transpose();

    let next_step = recorded.map_err(|error| explain_failure(error, output, has_ended_command))?;
    next_step.iter().for_each(say);
    ensure!(
        series.failed == 0 || !args.long_run.takes_snapshots(),
        "{} could not be written",
        counted(series.failed, "snapshot")
    );
    ensure!(
        has_pushed? != Some(false) || args.writes_files(),
        "a server has taken none of the profiles; -o keeps a file too"
    );
    Ok(status?.unwrap_or(ExitCode::SUCCESS))
}

fn open_session(args: &Args, config: prec_session::Config) -> anyhow::Result<OpenSession> {
    let mut opened = OpenSession::new(config)?;
    opened.take_warnings().iter().for_each(warn);
    if opened.sets_python_perf_support() {
        say(
            "prec: setting PYTHONPERFSUPPORT=1, so that Python 3.12 and later name their functions without BPF; it slows their calls and limits deep recursion, and --no-env turns it off",
        );
    }
    if args.delay.as_ref().is_some_and(|it| it.starts_disabled) {
        opened.start_paused();
    }
    Ok(opened)
}

fn explain_failure(error: Error, output: &Path, has_ended_command: bool) -> anyhow::Error {
    let ended = if has_ended_command {
        ", and the command was ended"
    } else {
        ""
    };
    match error {
        Error::Sink(error) => anyhow!(
            "cannot write {}: {error}. The recording has stopped{ended}; what was written until then is valid",
            output.display()
        ),
        other => other.into(),
    }
}

/// Waits for the file to be finished. False if another signal interrupts the wait.
fn wait_for_sink(session: &mut Session, signals: &Signals) -> bool {
    let begun = Instant::now();
    loop {
        signals.acknowledge_stop();
        match session.wait(None, Some(signals.stop_fd())) {
            Some(End::SinkEnded) => return true,
            _ if begun.elapsed() > IGNORE_REPEATED_SIGNAL => return false,
            _ => {}
        }
    }
}

/// The command's status is ours, as with perf, unless we ended it because the time was over.
fn end_command(mut child: Child, stop: Stop) -> io::Result<ExitCode> {
    if let Some(exit) = child.try_wait()? {
        return Ok(exit.code().into());
    }
    match stop {
        // Ctrl-C has reached the command too, and it may be tidying up.
        Stop::Signal => drop(child.wait_timeout(GRACE_PERIOD / 20)?),
        Stop::Requested => {}
        Stop::Duration | Stop::Session(_) => {
            return child.terminate(GRACE_PERIOD).map(|_| ExitCode::SUCCESS);
        }
    }
    Ok(child.terminate(GRACE_PERIOD)?.code().into())
}
