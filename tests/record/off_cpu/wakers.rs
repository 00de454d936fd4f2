//! Real waits lead to their causes, and never to a bystander.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use prec_testkit::{Need, Outcome, Perf, Run, Scratch, require};

use super::{as_nobody, assert_near, measured};
use crate::{PREC, build, record, unwind_dumps};

/// Folded stacks, with their seconds.
pub(super) struct Folded(Vec<(String, f64)>);

impl Folded {
    pub fn of(dir: &Scratch, arguments: &str) -> Self {
        let text = report(dir, &format!("--format folded --no-inline {arguments}"));
        let lines = text.lines().filter_map(|it| it.rsplit_once(' '));
        Self(Vec::from_iter(lines.map(|(stack, weight)| {
            (stack.into(), weight.parse::<f64>().unwrap() / 1e6)
        })))
    }

    /// The seconds of the stacks that have the parts of `pattern`, which `*` separates, in that order.
    pub fn with(&self, pattern: &str) -> f64 {
        let matches = |stack: &str| {
            pattern
                .split('*')
                .try_fold(stack, |rest, part| Some(rest.split_once(part)?.1))
                .is_some()
        };
        self.0
            .iter()
            .filter(|it| matches(&it.0))
            .map(|it| it.1)
            .sum()
    }

    /// A busy machine adds waits for a CPU all along a chain, so those are not counted against it.
    #[track_caller]
    pub fn assert_most(&self, of: &str, are: &str) {
        let queued = ["runnable]", "preempted]"]
            .map(|it| self.with(&format!("{of}*{it}")) - self.with(&format!("{are}*{it}")));
        let (part, whole) = (self.with(are), self.with(of) - queued[0] - queued[1]);
        assert!(
            part > 0.0 && part >= 0.85 * whole,
            "{part} of {whole} s in {are}: {:#?}",
            self.0
        );
    }
}

pub(super) fn report(dir: &Scratch, arguments: &str) -> String {
    let mut command = dir.command(PREC);
    command
        .arg("report")
        .args(arguments.split_whitespace())
        .run()
        .success()
        .stdout
}

/// All on one CPU, so that interrupts meet the bystander.
fn causes(dir: &Scratch, mut command: Command, mode: &str) -> (Outcome, HashMap<String, f64>) {
    let program = build(dir, "record/causes.c");
    let command = command.env("DISK", "/var/tmp").args(["taskset", "-c", "0"]);
    let outcome = command.arg(program).arg(mode).run().success();
    let truth = measured(&outcome).into_iter().collect();
    (outcome, truth)
}

#[test]
fn each_wait_leads_to_what_ended_it() {
    require!(Need::Root, Need::Tool("gcc"));
    let through_middle = "[woken by middle]*;relay;*[woken by worker]";
    for (mode, kind, waker, path) in [
        (
            "mutex",
            "lock",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "condition",
            "lock (condition)",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "eventfd",
            "I/O",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "pipe",
            "I/O",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "unix",
            "I/O",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "tcp",
            "I/O",
            "[woken by worker]*;release;",
            "[woken by worker]*;produce",
        ),
        (
            "chain",
            "I/O",
            "[woken by middle]*;relay;",
            &format!("{through_middle}*;produce"),
        ),
        (
            "ring",
            "I/O",
            "[woken by middle]*;relay;",
            "[threads left out];[woken by worker]*;produce",
        ),
        (
            "spawn",
            "child",
            "[woken by middle]",
            "[woken by middle]*;produce",
        ),
        ("timer", "sleep", "[woken by timer]", "[woken by timer]"),
    ] {
        let dir = Scratch::alone();
        let (_, truth) = causes(&dir, record(&dir, &["--off-cpu"]), mode);
        let [wakers, critical] =
            ["wakers", "critical-path"].map(|it| Folded::of(&dir, &format!("--view {it}")));
        wakers.assert_most(";await;", &format!(";await;*{waker}"));
        critical.assert_most(";await", &format!(";await;*{path}"));
        assert_eq!(
            wakers.with(";await;*bystander") + critical.with("bystander") + critical.with(";spin"),
            0.0,
            "{mode}"
        );
        // The program's clock misses its start and its exit.
        assert_near(
            mode,
            critical.with(";main;*"),
            truth["lived"],
            0.1 * truth["lived"],
        );
        assert_near(
            mode,
            critical.with(";await"),
            truth["waited"],
            0.03 * truth["waited"],
        );
        let table = report(&dir, "--view waits");
        let name = waker
            .trim_start_matches("[woken by ")
            .split(']')
            .next()
            .unwrap();
        let is_row = |line: &str| {
            line.contains(&format!("  {kind}  "))
                && line.contains("  await  ")
                && line.contains(name)
        };
        assert!(table.lines().any(is_row), "{mode}: {table}");
    }
}

#[test]
fn a_lock_that_times_out_leads_to_its_holder_and_one_that_never_comes_to_nobody() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    causes(&dir, record(&dir, &["--off-cpu"]), "timed");
    let wakers = Folded::of(&dir, "--view wakers");
    // The lock can also come free just after a timeout.
    assert!(
        wakers.with(";await;*[woken by worker]*;release;") > 0.3 * wakers.with(";await;"),
        "{:#?}",
        wakers.0
    );
    assert!(report(&dir, "--view waits").contains("timed out and went on"));

    causes(&dir, record(&dir, &["--off-cpu"]), "stuck");
    let path = Folded::of(&dir, "--view critical-path");
    path.assert_most(";await;", ";await;*[killed by worker];[off-cpu: lock]");
    record(
        &dir,
        &[
            "--off-cpu",
            "sh",
            "-c",
            "sleep 9 & sleep 0.1; kill $!; wait",
        ],
    )
    .run()
    .success();
    let wakers = Folded::of(&dir, "--view wakers --comm sleep");
    assert!(
        wakers.with("nanosleep*[signalled by sh]") > 0.03,
        "{:#?}",
        wakers.0
    );
}

#[test]
fn a_last_signal_is_neither_called_fatal_nor_followed() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    for mode in ["sigsuspend", "sigwait"] {
        causes(&dir, record(&dir, &["--off-cpu"]), mode);
        let path = Folded::of(&dir, "--view critical-path");
        path.assert_most(";await;", ";await;*[woken by worker]*;produce");
        let last = path.with(";await;*[signalled by worker];[off-cpu");
        assert!(last > 0.0, "{:#?}", path.0);
        assert_eq!(path.with(";await;*[killed by"), 0.0, "{:#?}", path.0);
    }
}

#[test]
fn a_disk_is_no_thread_of_the_program() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    causes(&dir, record(&dir, &["--off-cpu"]), "disk");
    let wakers = Folded::of(&dir, "--view wakers");
    let reads = ";await;*pread";
    // Some drivers complete a request in a kernel thread.
    let ended = ["[woken by disk interrupt]", "[woken by *];[not recorded]"]
        .map(|it| wakers.with(&format!("{reads}*{it}")));
    let known = wakers.with(reads) - wakers.with(&format!("{reads}*[waker unknown]"));
    assert!(
        known > 0.0 && ended[0] + ended[1] > 0.99 * known,
        "{:#?}",
        wakers.0
    );
    // One slow read can take longer than all the others, so the unknown ones go by their number.
    let samples = dir.samples(&Perf::installed(), "perf.data");
    let wakeups = samples.iter().filter(|it| it.event == "wakeups").count();
    assert!(wakeups >= 170, "{wakeups} for 100 reads and 100 sleeps");
    assert_eq!(
        wakers.with("[woken by bystander") + wakers.with(";spin"),
        0.0
    );
}

#[test]
fn a_waker_outside_the_recording_ends_the_path_by_name() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    dir.command("mkfifo").arg("fifo").run().success();
    let script =
        "printf visitor > /proc/self/comm; while sleep 0.03; do printf 12345678; done > fifo";
    let _visitor = dir.command("bash").args(["-c", script]).start();
    causes(
        &dir,
        record(&dir, &["--off-cpu", "--no-unwind", "-o", "dumps.data"]),
        "fifo",
    );
    let dumps = dir
        .command(PREC)
        .args(["dump", "-i", "dumps.data"])
        .run()
        .success()
        .stdout;
    let outsiders: Vec<_> = dumps
        .split("\n0x")
        .filter(|it| it.contains("outsider=\"visitor\""))
        .collect();
    assert!(
        !outsiders.is_empty() && outsiders.iter().all(|it| !it.contains("sp=")),
        "{outsiders:?}"
    );
    unwind_dumps(&dir);
    Folded::of(&dir, "--view critical-path")
        .assert_most(";await", ";await;*[woken by visitor];[not recorded]");
}

#[test]
fn wakers_are_found_in_a_pid_namespace_on_the_whole_machine_and_after_unwinding_later() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    for way in ["namespace", "machine", "later"] {
        let dir = Scratch::alone();
        let mut command = dir.command("unshare");
        command.args(if way == "namespace" {
            &["--pid", "--fork", "--mount-proc"][..]
        } else {
            &[]
        });
        command.args([PREC, "record", "--off-cpu"]).args(match way {
            "machine" => &["-a"][..],
            "later" => &["--no-unwind", "-o", "dumps.data"],
            _ => &[],
        });
        causes(&dir, command, "chain");
        if way == "later" {
            unwind_dumps(&dir);
        }
        if way == "machine" {
            let refused = dir
                .command(PREC)
                .args(["report", "--view", "critical-path"])
                .run();
            refused.failure().says("name a thread with --tid");
        }
        let path = Folded::of(&dir, "--view critical-path --comm causes");
        path.assert_most(
            ";await",
            ";await;*[woken by middle]*;relay;*[woken by worker]*;produce",
        );
        for perf in Perf::all() {
            let all = dir.samples_with(&perf, "perf.data", &["-f"]);
            assert!(
                all.iter()
                    .any(|it| it.event == "wakeups" && it.has("release")),
                "{way}"
            );
        }
    }
}

#[test]
fn another_programs_storm_leaves_the_wakers_their_stacks() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let pingpong = build(&dir, "programs/pingpong.c");
    let _storm = dir
        .command("taskset")
        .args(["-c", "0"])
        .arg(pingpong)
        .arg("100000000")
        .start();
    // A burst of other wake-ups costs the stacks for 250 ms, which is all of one run.
    let five_times = "for i in 1 2 3 4 5; do \"$@\"; done";
    let command = record(&dir, &["--off-cpu", "sh", "-c", five_times, "sh"]);
    causes(&dir, command, "pipe");
    let wakers = Folded::of(&dir, "--view wakers");
    let known = wakers.with(";await;*[woken by worker]*;release;");
    assert!(known > 0.6 * wakers.with(";await;"), "{:#?}", wakers.0);
}

#[test]
fn a_storms_wakeups_are_unknown_and_its_time_still_adds_up() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let mut command = record(&dir, &["--off-cpu", "-m", "32M", "taskset", "-c", "0"]);
    let elapsed = command
        .arg(build(&dir, "programs/pingpong.c"))
        .arg("100000")
        .run()
        .success()
        .stdout;
    let (path, elapsed) = (
        Folded::of(&dir, "--view critical-path"),
        elapsed.trim().parse().unwrap(),
    );
    assert_near("the path", path.with(""), elapsed, 0.05 + 0.05 * elapsed);
    assert!(path.with("[waker unknown]") > 0.0 && path.with("[woken by pingpong]") > 0.0);
}

/// The seconds before the thread's name in the table of waits for a CPU: as shown, and by schedstat.
fn queued(table: &str, thread: &str) -> [f64; 2] {
    let rows = table
        .split_once("Waiting for a CPU")
        .expect(table)
        .1
        .lines();
    let row = rows
        .map(|it| Vec::from_iter(it.split_whitespace()))
        .find(|it| it.get(4).is_some_and(|it| it.starts_with(thread)));
    let row = row.expect(table);
    [0, 2].map(|at| {
        row[at].parse::<f64>().unwrap()
            / 1e3f64.powi(
                ["s", "ms", "us", "ns"]
                    .iter()
                    .position(|&it| it == row[at + 1])
                    .unwrap() as i32,
            )
    })
}

#[test]
fn a_starved_thread_is_runnable_for_as_long_as_the_kernel_says() {
    require!(Need::Root, Need::Nobody, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let (_, truth) = causes(&dir, record(&dir, &["--off-cpu"]), "starved");
    let (off_cpu, tolerance) = (
        Folded::of(&dir, "--view off-cpu --comm causes"),
        0.1 * truth["queued"],
    );
    assert_near(
        "queued",
        off_cpu.with("runnable]") + off_cpu.with("preempted]"),
        truth["queued"],
        tolerance,
    );
    assert!(off_cpu.with(";await;*runnable]") > 2.0 * off_cpu.with("sleep]"));
    let text = report(&dir, "");
    assert!(
        text.lines()
            .take(8)
            .any(|it| it.contains("held back by") && it.contains("bystander")),
        "{text}"
    );

    let dir = Scratch::alone();
    let (outcome, truth) = causes(&dir, as_nobody(&dir), "starved");
    outcome.says("Wake-ups: not recorded");
    let [_, by_kernel] = queued(&report(&dir, "--view waits"), "causes-");
    assert_near(
        "by schedstat",
        by_kernel,
        truth["queued"],
        0.1 * truth["queued"],
    );
    for view in ["wakers", "critical-path"] {
        dir.command(PREC)
            .args(["report", "--view", view])
            .run()
            .failure()
            .says("it has no wake-ups");
    }
}

#[test]
fn a_cgroups_quota_is_named() {
    require!(Need::Root, Need::Tool("gcc"));
    let (name, dir) = (
        format!("prec-test-quota-{}", std::process::id()),
        Scratch::alone(),
    );
    let (cgroup, file) = match fs::exists("/sys/fs/cgroup/cpu/cpu.cfs_quota_us").unwrap() {
        true => (format!("/sys/fs/cgroup/cpu/{name}"), "cpu.cfs_quota_us"),
        false => (format!("/sys/fs/cgroup/{name}"), "cpu.max"),
    };
    if fs::create_dir(&cgroup)
        .and_then(|()| fs::write(format!("{cgroup}/{file}"), "5000"))
        .is_err()
    {
        let _ = fs::remove_dir(&cgroup);
        return prec_testkit::skip("needs a cgroup with the cpu controller");
    }
    let script =
        format!("echo $$ > {cgroup}/cgroup.procs; for ((SECONDS = 0; SECONDS < 2;)); do :; done");
    let outcome = record(&dir, &["--off-cpu", "bash", "-c", &script]).run();
    fs::remove_dir(&cgroup).unwrap();
    outcome.success();
    let text = report(&dir, "");
    assert!(
        text.contains("held back by the quota of cgroup /")
            && text.contains(&format!("{name} was throttled")),
        "{text}"
    );
    assert!(text.contains("quota of 5.0 ms in each 100.0 ms"), "{text}");
}

#[test]
fn a_stall_leads_to_its_moment_by_its_range_and_by_its_time_of_day() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let script = "sleep 0.1; date +%T.%N; sleep 0.4; date +%T.%N; sleep 0.1";
    let mut command = record(&dir, &["--off-cpu", "bash", "-c", script]);
    let log = command.env("TZ", "XYZ-5:30").run().success().stdout;
    let report = |arguments: &[&str]| {
        let mut command = dir.command(PREC);
        command
            .env("TZ", "XYZ-5:30")
            .arg("report")
            .args(arguments)
            .run()
            .success()
            .stdout
    };
    let [before, after] = [0, 1].map(|it| log.lines().nth(it).unwrap());
    let stalls = report(&["--view", "stalls", "--comm", "sleep", "--top", "1"]);
    let lines: Vec<_> = stalls
        .split_once("The longest waits\n")
        .unwrap()
        .1
        .lines()
        .collect();
    let words: Vec<_> = lines[0].split_whitespace().collect();
    assert!(
        words[4] == "+05:30"
            && lines[1].contains("nanosleep")
            && lines[2].contains("woken by timer"),
        "{stalls}"
    );
    assert!(
        before[..8] > after[..8] || (before..after).contains(&words[3]),
        "{log}{stalls}"
    );
    let range = &words[words.len() - 4..];
    let between = format!("{before},{after}");
    for range in [range, &["--time", &between]] {
        let folded = report(
            &[
                &["--view", "off-cpu", "--format", "folded", "--comm", "sleep"],
                range,
            ]
            .concat(),
        );
        let asleep = folded
            .lines()
            .filter_map(|it| it.split_once("sleep] ")?.1.parse::<f64>().ok());
        assert_near("asleep", asleep.sum::<f64>() / 1e6, 0.4, 0.02);
    }
}
