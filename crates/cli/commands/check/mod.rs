//! `prec check`.

mod bpf;
mod trials;

use std::io::{self, Write};
use std::process::ExitCode;

use prec_record::host::{HostState, Refusal};

/// Try what can be recorded here, and say how to allow the rest
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if not even your own processes can be recorded.

Examples:
  prec check
  sudo prec check"
)]
pub struct Args {}

/// How a trial went.
enum Verdict {
    /// It works; what was seen.
    Works(String),
    /// It works in part: what does, and why not all.
    Partly(String, Refusal),
    Fails(Refusal),
}

type Trial = fn(&HostState) -> Result<Verdict, Refusal>;

const TRIALS: [(&str, Trial); 9] = [
    ("own processes", trials::own_processes),
    ("kernel stacks", trials::kernel_stacks),
    ("whole machine", trials::whole_machine),
    ("hardware counters", trials::hardware_counters),
    ("tracepoints", trials::tracepoints),
    ("off-CPU", trials::off_cpu),
    ("BPF", bpf::deep_stacks),
    ("locked memory", trials::locked_memory),
    ("kernel symbols", trials::kernel_symbols),
];

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    let host = HostState::read();
    let mut out = io::stdout().lock();
    let mut status = ExitCode::SUCCESS;
    for (index, (name, trial)) in TRIALS.into_iter().enumerate() {
        let (mark, lines) = match trial(&host).unwrap_or_else(Verdict::Fails) {
            Verdict::Works(seen) => ("ok", vec![seen]),
            Verdict::Partly(seen, why) => {
                ("part", vec![seen, why.cause, format!("fix: {}", why.fix)])
            }
            Verdict::Fails(why) => ("no", vec![why.cause, format!("fix: {}", why.fix)]),
        };
        writeln!(
            out,
            "{mark:<4}  {name:<17}  {}",
            lines.join(&format!("\n{:25}", ""))
        )?;
        if index == 0 && mark == "no" {
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
