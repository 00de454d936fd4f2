//! The file format, judged by perf itself and by other readers.

mod corpus;
mod dump;
mod library;
mod recorded;
mod unwind;

use std::path::Path;
use std::process::Command;

use prec_format::{RawRecord, Reader};
use prec_testkit::{Perf, Run, Scratch};

const PREC: &str = env!("CARGO_BIN_EXE_prec");

fn prec(dir: &Scratch, arguments: &str) -> Command {
    let mut command = dir.command(PREC);
    command.args(arguments.split_whitespace());
    command
}

/// Runs a bash script in which `prec` is the binary under test.
fn shell(dir: &Scratch, script: &str) -> Command {
    let mut command = dir.command("bash");
    let script = format!("set -e -o pipefail; prec() {{ \"$0\" \"$@\"; }}; {script}");
    command.args(["-c", &script, PREC]);
    command
}

/// The count on the first line about samples, from `prec dump --stats` or `perf report --stats`.
fn sample_count(stats: &str) -> usize {
    let line = stats
        .lines()
        .find_map(|line| line.trim().strip_prefix("SAMPLE "));
    let count = line.and_then(|line| line.split_whitespace().find_map(|word| word.parse().ok()));
    count.unwrap_or(0)
}

fn count_with_prec(dir: &Scratch, file: impl AsRef<Path>) -> usize {
    sample_count(
        &prec(dir, "dump --stats -i")
            .arg(file.as_ref())
            .run()
            .success()
            .stdout,
    )
}

fn count_with_perf(dir: &Scratch, perf: &Perf, file: &str) -> usize {
    sample_count(&dir.perf(perf, ["report", "--stats", "-i", file]))
}

/// Every perf that has zstd.
fn perfs_with_zstd() -> Vec<Perf> {
    [Some(Perf::installed()), Perf::newest()]
        .into_iter()
        .flatten()
        .collect()
}

/// Calls `visit` with each record in file order, and returns the finished reader.
fn each_record(file: impl AsRef<Path>, mut visit: impl FnMut(&Reader, RawRecord<'_>)) -> Reader {
    let mut reader = Reader::open(file).unwrap();
    let mut bytes = Vec::new();
    while reader.read_into(&mut bytes).unwrap() {
        visit(
            &reader,
            RawRecord::parse(reader.byte_order(), &bytes).unwrap(),
        );
        bytes.clear();
    }
    reader
}

/// Builds `threads` in `dir`.
fn build_threads(dir: &Scratch, pages: u32) {
    let pages = format!("-DPAGES={pages}");
    let flags = [
        "-O2",
        "-fomit-frame-pointer",
        "-pthread",
        "-Wl,--build-id",
        &pages,
    ];
    dir.compile("gcc", "format/threads.c", &flags);
}
