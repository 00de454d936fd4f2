//! `prec record` on real programs, judged by the real perf.

mod command_line;
mod counters;
mod deep;
mod life;
mod off_cpu;
mod whole_stacks;

use std::path::{Path, PathBuf};
use std::process::Command;

use prec_format::{RawRecord, Reader, Record};
use prec_testkit::{Perf, Run, Sample, Scratch};

const PREC: &str = env!("CARGO_BIN_EXE_prec");
const OPTIMISED: &[&str] = &["-O2", "-fomit-frame-pointer", "-pthread"];

fn record(dir: &Scratch, args: &[&str]) -> Command {
    let mut command = dir.command(PREC);
    command.arg("record").args(args);
    command
}

/// Turns dumps.data into perf.data.
#[track_caller]
fn unwind_dumps(dir: &Scratch) {
    dir.command(PREC)
        .args(["unwind", "-i", "dumps.data", "-o", "perf.data"])
        .run()
        .success();
}

fn build(dir: &Scratch, source: &str) -> PathBuf {
    dir.compile("gcc", source, OPTIMISED)
}

fn samples(dir: &Scratch) -> Vec<Sample> {
    dir.samples(&Perf::installed(), "perf.data")
}

/// The user functions from `main` on, or `None` if the stack does not come from `_start`.
fn from_main(sample: &Sample) -> Option<String> {
    let stack = sample.user_stack();
    let main = stack.iter().position(|&it| it == "main")?;
    (stack[0] == "_start").then(|| stack[main..].join(";"))
}

fn ending_in<'a>(samples: &'a [Sample], leaf: &str) -> Vec<&'a Sample> {
    let found: Vec<_> = samples
        .iter()
        .filter(|it| it.user_stack().last() == Some(&leaf))
        .collect();
    assert!(found.len() >= 20, "only {} samples in {leaf}", found.len());
    found
}

fn for_each_record(path: &Path, mut visit: impl FnMut(RawRecord<'_>, Record<'_>)) {
    let mut reader = Reader::open(path).unwrap().verbatim();
    let mut bytes = Vec::new();
    while reader.read_into(&mut bytes).unwrap() {
        let raw = RawRecord::parse(reader.byte_order(), &bytes).unwrap();
        visit(raw, reader.codec().decode(raw).unwrap());
        bytes.clear();
    }
}
