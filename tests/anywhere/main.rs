//! Recording anywhere and losing nothing: events, targets, containers, faults and archives.

mod aarch64;
mod archive;
mod check;
mod containers;
mod debuginfod;
mod events;
mod faults;
mod limits;
mod namespaces;
mod pipes;
mod targets;

use std::path::PathBuf;
use std::process::Command;

use prec_testkit::{Outcome, Run, Running, Sample, Scratch};
use rustix::time::{ClockId, clock_gettime};

const PREC: &str = env!("CARGO_BIN_EXE_prec");

/// prec with these arguments, which are split at spaces.
fn prec(dir: &Scratch, args: &str) -> Command {
    let mut command = dir.command(PREC);
    command.args(args.split(' '));
    command
}

#[track_caller]
fn record(dir: &Scratch, args: &str) -> Outcome {
    prec(dir, &format!("record {args}")).run()
}

/// Runs a script that knows prec as `$PREC`.
#[track_caller]
fn shell(dir: &Scratch, script: &str) -> Outcome {
    dir.command("bash")
        .args(["-ec", script])
        .env("PREC", dir.within_reach(PREC.as_ref()))
        .run()
}

fn now() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn spin(dir: &Scratch) -> PathBuf {
    dir.compile(
        "gcc",
        "faults/spin.c",
        &["-O2", "-fomit-frame-pointer", "-Wl,--build-id"],
    )
}

/// Starts a fixture and waits for its "ready".
#[track_caller]
fn ready(command: &mut Command) -> Running {
    let running = command.start();
    running.wait_for("ready");
    running
}

/// Every sample in `inner` has the whole stack of `spin`, and there are enough to tell.
#[track_caller]
fn assert_spins<'a>(samples: impl IntoIterator<Item = &'a Sample>) {
    let stacks: Vec<_> = samples.into_iter().map(Sample::folded).collect();
    let in_inner: Vec<_> = stacks
        .iter()
        .filter(|stack| stack.ends_with("inner"))
        .collect();
    assert!(
        in_inner.len() >= 5,
        "too few samples in `inner`: {stacks:#?}"
    );
    for stack in in_inner {
        assert!(
            stack.starts_with("_start;") && stack.ends_with(";main;outer;inner"),
            "{stack}"
        );
    }
}

/// How many records of a type `prec dump --stats` counts.
#[track_caller]
fn count(dir: &Scratch, file: &str, kind: &str) -> u64 {
    let stats = prec(dir, &format!("dump --stats -i {file}")).run().stdout;
    let number = |line: &str| line.trim().strip_prefix(kind)?.trim().parse().ok();
    stats.lines().find_map(number).unwrap_or(0)
}
