//! `prec top`: one short profile after another, on a screen or as plain text.

mod frame;
mod sampler;
mod screen;
mod terminal;

use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::process::ExitCode;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;

use prec_report::Style;
use signal_hook::consts::signal::*;

use super::record::signals::is_ignored;
use super::record::targets::Targets;
use super::record::values::{Frequency, MIN_INTERVAL, duration, frequency};
use super::report::output::columns;
use super::report::selection::Patterns;
use crate::messages::{say, warn};
use frame::{Frame, Table};
use sampler::Sampler;
use screen::Ending;
use terminal::Terminal;

/// Watch which functions run or wait, live
///
/// With no target, the whole machine is watched. Enter shows a function's callers, Tab changes the
/// table, Space pauses and q quits. Into a pipe, it prints one plain table after another.
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    targets: Targets,
    /// Also show where threads wait
    #[arg(long)]
    off_cpu: bool,
    /// The event to sample, in perf's syntax [default: cycles, or else cpu-clock]
    #[arg(short, long)]
    event: Option<String>,
    /// Samples per second, or `max` [default: 999]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = frequency)]
    freq: Option<Frequency>,
    /// The time that each table covers, such as 2 or 500ms
    #[arg(short, long, value_name = "SECS", default_value = "1", value_parser = interval)]
    delay: Duration,
    /// Stop after so many tables
    #[arg(long, value_name = "N")]
    frames: Option<NonZeroU64>,
    /// The number of rows in a plain table
    #[arg(short = 'E', long, alias = "entries", value_name = "N", default_value_t = Style::default().rows)]
    top: usize,
    /// Print plain tables on a terminal too
    #[arg(long)]
    stdio: bool,
    /// perf needs it for callers.
    #[arg(short = 'g', hide = true)]
    _stacks: bool,
    #[command(flatten)]
    patterns: Patterns,
}

const EXAMPLES: &str = "\
Examples:
  sudo prec top                       The whole machine
  prec top -p 1234 --off-cpu          Where a process runs and where it waits
  prec top -p 1234 --frames 5 > log   Five seconds, as text";

fn interval(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?)
        .filter(|it| *it >= MIN_INTERVAL)
        .ok_or("the shortest time is 100ms")
}

/// What the main thread waits for.
enum Event {
    Frame(Box<Frame>),
    /// The sampler has stopped, with whether that is because its targets have exited.
    Ended(anyhow::Result<bool>),
    Terminal(io::Result<crossterm::event::Event>),
    Signal(i32),
}

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    // The sampler waits for a slow reader, whose next table then covers more time.
    let (sender, events) = mpsc::sync_channel(1);
    let mut sampler = Sampler::open(args)?;
    sampler.take_warnings().iter().for_each(warn);
    let wants_screen = !args.stdio
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|it| it != "dumb");
    if wants_screen {
        forward_signals(sender.clone())?;
    }
    let terminal = wants_screen
        .then(|| Terminal::enter(sender.clone()).ok())
        .flatten();
    sampler.spawn(sender)?;
    let have_exited = match terminal {
        Some(terminal) => match screen::run(terminal, &events, args.off_cpu)? {
            // The screen is gone, and the user has not asked for that.
            Some(Ending { have_exited, last }) => {
                last.map(|it| print_frame(args, &it, &mut Vec::new()))
                    .transpose()?;
                have_exited
            }
            None => false,
        },
        None => print(args, &events)?,
    };
    if have_exited {
        say("prec: the target has exited");
    }
    Ok(ExitCode::SUCCESS)
}

/// Each of these would end or stop prec with the terminal still raw.
fn forward_signals(sender: SyncSender<Event>) -> io::Result<()> {
    let all = [
        SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGABRT, SIGUSR1, SIGUSR2, SIGALRM, SIGVTALRM, SIGPROF,
        SIGXCPU, SIGXFSZ, SIGTSTP, SIGCONT,
    ];
    let all = all.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX());
    let mut signals = signal_hook::iterator::Signals::new(all.filter(|&it| !is_ignored(it)))?;
    let forward = move || {
        signals
            .forever()
            .try_for_each(|it| sender.send(Event::Signal(it)).ok())
    };
    std::thread::Builder::new()
        .name("prec-signals".into())
        .spawn(forward)
        .map(drop)
}

/// Returns whether the targets have exited.
fn print(args: &Args, events: &Receiver<Event>) -> anyhow::Result<bool> {
    let mut said = Vec::new();
    for event in events {
        match event {
            Event::Frame(frame) => print_frame(args, &frame, &mut said)?,
            Event::Ended(result) => return result,
            Event::Signal(signal) => signal_hook::low_level::emulate_default_handler(signal)?,
            Event::Terminal(_) => {}
        }
    }
    anyhow::bail!("the thread that samples has failed")
}

/// It leaves out the notes that were `said` with the last frame.
fn print_frame(args: &Args, frame: &Frame, said: &mut Vec<String>) -> io::Result<()> {
    let mut style = Style::default();
    (style.width, style.rows) = (columns(), args.top);
    let mut lines = frame.heading();
    let notes = frame.notes();
    lines.extend(
        notes
            .iter()
            .filter(|&it| !said.contains(it))
            .map(|it| format!("Note: {it}")),
    );
    *said = notes;
    for table in &Table::ALL[..if args.off_cpu { 2 } else { 1 }] {
        let stacks = frame.stacks(*table);
        let top = stacks.top_table(&style);
        lines.extend([String::new(), frame.title(*table)]);
        lines.extend((!top.rows.is_empty()).then_some(top.heading));
        lines.extend(top.rows.into_iter().map(|it| it.0));
        lines.extend((top.omitted > 0).then(|| format!("  and {} more (see --top)", top.omitted)));
    }
    io::stdout().write_all((lines.join("\n") + "\n\n").as_bytes())
}
