//! Every kind of file that a release wrote can still be read in full. See fixtures/released/README.md.

mod expected;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use prec_testkit::{Need, Perf, Run, Scratch, fixture, require};

use expected::{Expected, Waits, workload_frames};

const OFF_CPU: &str = "offcpu-time";

fn prec(dir: &Scratch, args: &[&str]) -> Command {
    let mut command = dir.command(env!("CARGO_BIN_EXE_prec"));
    command.args(args);
    command
}

fn releases() -> Vec<PathBuf> {
    let entries = fs::read_dir(fixture("released")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    let releases: Vec<_> = paths.filter(|path| path.is_dir()).collect();
    assert!(!releases.is_empty());
    releases
}

/// Calls `check` in a directory that has each release's `kind` as perf.data, and its workload under `root`.
fn for_each_release(kind: &str, check: impl Fn(&Scratch, &Expected)) {
    for release in releases() {
        eprintln!("checking {}", release.display());
        let dir = Scratch::new();
        let read = |name: &str| fs::read(release.join(name)).unwrap();
        dir.write("root/srv/workload", read("workload"));
        dir.write("perf.data", read(&format!("{kind}.data")));
        check(&dir, &Expected::read(&release, kind));
    }
}

fn assert_dumped_whole(dir: &Scratch, file: &str, expected: &Expected) {
    let stats = prec(dir, &["dump", "--stats", "-i", file]).run().success();
    let dump = prec(dir, &["dump", "-i", file]).run().success().stdout;
    for (kind, &count) in &expected.records {
        let row = format!("{kind} {count}");
        let mut rows = stats.stdout.lines().map(str::split_whitespace);
        assert!(rows.any(|it| it.eq(row.split(' '))), "{row}: {stats:?}");
        let is_kind = |line: &&str| line.starts_with("0x") && line.split(' ').nth(1) == Some(kind);
        assert_eq!(dump.lines().filter(is_kind).count() as u64, count, "{kind}");
    }
    assert_eq!(Waits::in_dump(&dump), expected.waits);
}

fn folded(dir: &Scratch, input: &[&str], flags: &[&str]) -> BTreeMap<String, u64> {
    let mut report = prec(dir, &["report", "--format", "folded"]);
    let mut stacks = BTreeMap::new();
    for line in report
        .args(input)
        .args(flags)
        .run()
        .success()
        .stdout
        .lines()
    {
        let (stack, count) = line.rsplit_once(' ').unwrap();
        *stacks.entry(workload_frames(stack.split(';'))).or_default() +=
            count.parse::<u64>().unwrap();
    }
    stacks
}

fn assert_reported_whole(dir: &Scratch, input: &[&str], expected: &Expected) {
    for (event, stacks) in &expected.events {
        let flags: &[&str] = match event.as_str() {
            OFF_CPU => &["--view", "off-cpu"],
            _ => &["--view", "cpu", "--by-period", "-e", event],
        };
        let reported = folded(dir, input, flags);
        assert!(reported.keys().eq(stacks.keys()), "{event}: {reported:?}");
        for (stack, totals) in stacks {
            // Each of the few lines that make up a stack is rounded to microseconds.
            let error = reported[stack].abs_diff(totals.period / 1000);
            assert!(error <= 10, "{event}: {reported:?}, not {stacks:?}");
        }
    }
    for format in ["text", "svg", "firefox"] {
        let mut report = prec(dir, &["report", "--format", format]);
        let output = report.args(input).run().success().stdout;
        assert!(output.contains("spin"), "{format}: {output}");
    }
}

fn assert_opens_whole(dir: &Scratch, expected: &Expected) {
    assert_dumped_whole(dir, "perf.data", expected);
    assert_reported_whole(dir, &["--symfs", "root"], expected);

    let unwind = ["unwind", "--symfs", "root", "-o", "unwound.data"];
    prec(dir, &unwind).run().success();
    assert_dumped_whole(dir, "unwound.data", expected);
    assert_reported_whole(dir, &["--symfs", "root", "-i", "unwound.data"], expected);

    require!(Need::Perf);
    // perf changes directory if a recorded pid now belongs to a process in another mount namespace.
    let symfs = format!("--symfs={}", dir.join("root").display());
    let samples = dir.samples_with(&Perf::installed(), "unwound.data", &[&symfs]);
    assert_eq!(expected::events_of(&samples), expected.events);
}

macro_rules! kinds {
    ($($kind:ident),+) => {$(
        #[test]
        fn $kind() {
            for_each_release(&stringify!($kind).replace('_', "-"), assert_opens_whole);
        }
    )+};
}

kinds!(
    plain,
    compressed,
    pipe,
    compressed_pipe,
    frame_pointers,
    group
);
kinds!(dumps, unwound, killed, killed_compressed);
kinds!(off_cpu, off_cpu_dumps, off_cpu_storm);

#[test]
fn the_storm_has_merged_and_estimated_waits() {
    for_each_release("off-cpu-storm", |dir, expected| {
        assert!(expected.waits.merged > 0 && expected.waits.estimated > 0);
        let mut report = prec(dir, &["report", "--symfs", "root", "--view", "waits"]);
        let table = report.run().success().stdout;
        assert!(table.contains("relay") && table.contains("nap"), "{table}");
    });
}

#[test]
fn a_pipe_is_read_from_standard_input() {
    for kind in ["pipe", "compressed-pipe"] {
        for_each_release(kind, |dir, expected| {
            let input = fs::File::open(dir.join("perf.data")).unwrap();
            let mut unwind = prec(dir, &["unwind", "-i", "-", "-o", "file.data"]);
            unwind.stdin(input).run().success();
            assert_dumped_whole(dir, "file.data", expected);
        });
    }
}

fn assert_same_tree(dir: &Scratch, ours: &str, archive: &Path) {
    fs::create_dir(dir.join("by-tar")).unwrap();
    let tar = ["--zstd", "-C", "by-tar", "-xf"];
    dir.command("tar").args(tar).arg(archive).run().success();
    let diff = dir.command("diff").args(["-r", ours, "by-tar"]).run();
    assert!(diff.status.success(), "{diff:?}");
}

#[test]
fn an_archive_unpacks_whole_and_brings_its_names() {
    require!(Need::Tool("tar"), Need::Tool("zstd"), Need::Tool("diff"));
    for release in releases() {
        let (dir, archive) = (Scratch::new(), release.join("archive.tar.zst"));
        let mut unpack = prec(&dir, &["archive", "-o", "run", "--unpack"]);
        unpack.arg(&archive).run().success();
        assert_same_tree(&dir, "run", &archive);

        let input = ["-i", "run/perf.data", "--symfs", "run"];
        assert_reported_whole(&dir, &input, &Expected::read(&release, "off-cpu"));
        let mut report = prec(&dir, &["report", "--format", "folded"]);
        let stacks = report.args(input).run().success().stdout;
        assert!(stacks.contains(";do_nanosleep"), "{stacks}");
    }
}
