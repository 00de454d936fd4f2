//! Estimates and ranges on a CPU that switches too often for a stack at every switch.

use std::collections::HashMap;
use std::process::Command;

use prec_testkit::{Need, Perf, Run, Scratch, require, skip};

use super::{assert_near, measured, reported};
use crate::{build, record};

#[test]
fn each_caller_gets_its_time_whatever_the_cycle() {
    require!(
        Need::Root,
        Need::Tool("gcc"),
        Need::Tool("taskset"),
        Need::Tool("chrt"),
        Need::Cpus(2)
    );
    // Other load would stretch a few waits by chance, and its noise would hide a bias.
    let allows_realtime = Command::new("chrt").args(["-f", "1", "true"]).status();
    if !allows_realtime.is_ok_and(|it| it.success()) {
        return skip("needs real-time priority");
    }
    let dir = Scratch::alone();
    let program = build(&dir, "programs/twocallers.c");
    let error = |cycle: &str| {
        let outcome = record(
            &dir,
            &["--off-cpu", "taskset", "-c", "0", "chrt", "-f", "1"],
        )
        .arg(&program)
        .args(cycle.split(' '))
        // After 0.95 s the kernel would take the CPU away for 50 ms.
        .arg("0.8")
        .run()
        .success();
        let waits = reported(&dir, "--view off-cpu");
        // The program's clocks miss a part of each wait, which only a long one makes up for.
        let expected = match cycle.ends_with(" 5") {
            true => (waits(";few;") + waits(";many;")) * 12.0 / 61.0,
            false => measured(&outcome)[1].1,
        };
        waits(";few;") / expected - 1.0
    };
    for cycle in ["30 0 1 90", "60 5 1 85", "49 5 12 5"] {
        // A run has about a thousand samples, and as few as 15 of `few`.
        let mut errors = [(); 3].map(|()| error(cycle));
        errors.sort_by(f64::total_cmp);
        assert!(errors[1].abs() <= 0.2, "{cycle}: off by {errors:?}");
    }
}

/// The waits of the thread named `name` by perf's reading of the switch records, in seconds.
fn switched_out(dir: &Scratch, perf: &Perf, name: &str) -> Vec<(f64, f64)> {
    let arguments = "script -G --ns --show-switch-events -F comm,tid,time --comms";
    let script = dir.perf(perf, arguments.split(' ').chain([name]));
    let (mut since, mut waits) = (HashMap::new(), Vec::new());
    for line in script.lines() {
        let words: Vec<_> = line.split_whitespace().collect();
        if let [comm, tid, time, "PERF_RECORD_SWITCH", direction, ..] = words[..]
            && comm == name
        {
            let time: f64 = time.trim_end_matches(':').parse().unwrap();
            match direction {
                "OUT" => _ = since.insert(tid, time),
                _ => waits.extend(since.remove(tid).map(|start| (start, time))),
            }
        }
    }
    waits
}

#[test]
fn a_range_of_a_slow_thread_beside_a_storm_holds_its_own_phase_and_its_exact_time() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("taskset")
    );
    let dir = Scratch::alone();
    let script = "$0 100000000 & $1 500; kill $!";
    record(
        &dir,
        &["--off-cpu", "taskset", "-c", "0", "sh", "-c", script],
    )
    .args(["pingpong", "phases"].map(|it| build(&dir, &format!("programs/{it}.c"))))
    .run()
    .success();
    let waits = switched_out(&dir, &Perf::installed(), "phases");
    let start = waits[0].0;
    for (from, to, phase) in [
        (2.15, 2.85, "third"),
        (1.2, 1.23, "second"),
        (0.5, 0.8, "first"),
    ] {
        let (from, to) = (start + from, start + to);
        let clipped = waits
            .iter()
            .map(|it| (it.1.min(to) - it.0.max(from)).max(0.0));
        let expected: f64 = clipped.sum();
        let found = reported(
            &dir,
            &format!("--view off-cpu --comm phases --time {from:.9},{to:.9}"),
        );
        assert_near("the total", found(""), expected, expected * 0.001);
        assert_near(
            phase,
            found(phase) + found("[stack unknown]"),
            expected,
            expected * 0.001,
        );
        if to - from > 0.5 {
            assert_near(phase, found(phase), expected, expected * 0.1);
        }
    }
    let whole = reported(&dir, "--view off-cpu")("");
    for perf in Perf::all() {
        let report = dir.perf(
            &perf,
            [
                "report",
                "--stdio",
                "--no-children",
                "-g",
                "none",
                "-s",
                "comm",
            ],
        );
        let (_, waits) = report.split_once("offcpu-time").unwrap();
        let (_, count) = waits.split_once("(approx.): ").unwrap();
        let count: f64 = count.lines().next().unwrap().parse().unwrap();
        assert_near("perf's total", count / 1e9, whole, 0.001);
    }
}
