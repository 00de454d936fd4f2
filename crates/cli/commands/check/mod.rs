//! `prec check`.

mod bpf;
mod capabilities;
mod verdict;

use std::io::{self, Write};
use std::process::ExitCode;

use prec_record::host::{HostState, Refusal};

use verdict::Verdict;

/// Test what can be recorded here, and show how to enable the rest
#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 1 if not even your own processes can be recorded.

Examples:
  prec check
  sudo prec check"
)]
pub struct Args {}

type Check = fn(&HostState) -> Result<Verdict, Refusal>;

const CHECKS: [(&str, Check); 9] = [
    ("own processes", capabilities::own_processes),
    ("kernel stacks", capabilities::kernel_stacks),
    ("whole machine", capabilities::whole_machine),
    ("hardware counters", capabilities::hardware_counters),
    ("tracepoints", capabilities::tracepoints),
    ("off-CPU", capabilities::off_cpu),
    ("BPF", bpf::deep_stacks),
    ("locked memory", capabilities::locked_memory),
    ("kernel symbols", capabilities::kernel_symbols),
];

pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    let host = HostState::read();
    let mut out = io::stdout().lock();
    let mut status = ExitCode::SUCCESS;
    for (index, (name, check)) in CHECKS.into_iter().enumerate() {
        let (mark, lines) = match check(&host).unwrap_or_else(Verdict::Fails) {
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
