//! Waits get the right time on the right stack.

mod kernel_locks;
mod runtime_locks;
mod storms;
mod threads;
mod wakers;

use std::collections::{HashMap, HashSet};
use std::process::{Command, Stdio};

use prec_format::{Record, WaitNote};
use prec_testkit::{Need, Outcome, Perf, Run, Sample, Scratch, require};

use crate::{OPTIMISED, PREC, build, for_each_record, from_main, record, samples, unwind_dumps};

fn waits(all: &[Sample]) -> impl Iterator<Item = &Sample> {
    all.iter().filter(|it| it.event == "offcpu-time")
}

fn seconds<'a>(samples: impl Iterator<Item = &'a Sample>) -> f64 {
    samples.map(|it| it.period).sum::<u64>() as f64 / 1e9
}

#[track_caller]
fn assert_near(what: &str, found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= tolerance,
        "{what}: {found} s, not {expected} s"
    );
}

/// The seconds that `prec report` gives to the stacks that hold some text.
fn reported(dir: &Scratch, arguments: &str) -> impl Fn(&str) -> f64 + use<> {
    let mut command = dir.command(PREC);
    command.args(["report", "--format", "folded"]);
    let folded = command.args(arguments.split(' ')).run().success().stdout;
    move |part| {
        let lines = folded.lines().filter(|line| line.contains(part));
        let weights = lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
        weights.sum::<f64>() / 1e6
    }
}

fn in_inner(all: &[Sample]) -> f64 {
    seconds(
        waits(all).filter(|it| from_main(it).is_some_and(|it| it.starts_with("main;outer;inner;"))),
    )
}

fn as_nobody(dir: &Scratch) -> Command {
    let mut command = dir.command_as_nobody(PREC);
    command.args(["record", "--off-cpu"]);
    command
}

#[test]
fn the_sleeper_waits_one_second_in_both_builds_for_root_and_nobody() {
    require!(Need::Nobody, Need::Perf, Need::Tool("gcc"));
    for flags in [&["-O0", "-g", "-fno-omit-frame-pointer"][..], OPTIMISED] {
        for is_root in [true, false] {
            let dir = Scratch::alone();
            let sleeper = dir.compile("gcc", "programs/sleeper.c", flags);
            let mut command = if is_root {
                record(&dir, &["--off-cpu"])
            } else {
                as_nobody(&dir)
            };
            let outcome = command.arg(sleeper).run().success();
            assert_eq!(outcome.stderr.contains("would add kernel frames"), !is_root);
            for perf in Perf::all() {
                let all = dir.samples_with(&perf, "perf.data", &["-f"]);
                assert_near("inner", in_inner(&all), 1.0, 0.03);
                assert!(all.is_sorted_by_key(|it| it.time));
                assert_eq!(waits(&all).any(|it| it.has("do_nanosleep")), is_root);
                let report = dir.perf(&perf, ["report", "-f", "--stdio", "--no-children"]);
                assert!(
                    report.contains("offcpu-time") && report.contains("outer"),
                    "{report}"
                );
            }
        }
    }
}

#[test]
fn waits_are_unwound_later_too() {
    require!(Need::Nobody, Need::Perf, Need::Tool("gcc"));
    for is_root in [true, false] {
        let dir = Scratch::alone();
        let mut command = if is_root {
            record(&dir, &["--off-cpu"])
        } else {
            as_nobody(&dir)
        };
        command
            .args(["--no-unwind", "-o", "dumps.data"])
            .arg(build(&dir, "programs/sleeper.c"))
            .run()
            .success();
        unwind_dumps(&dir);
        assert_near("inner", in_inner(&samples(&dir)), 1.0, 0.03);
    }
}

fn run_waits(dir: &Scratch, mut command: Command, mode: &str) -> (Vec<(String, f64)>, Vec<Sample>) {
    // /tmp may be in memory, where nothing waits for a disk.
    let outcome = command
        .env("DISK", "/var/tmp")
        .arg(build(dir, "record/waits.c"))
        .arg(mode)
        .run()
        .success();
    (
        measured(&outcome),
        dir.samples_with(&Perf::installed(), "perf.data", &["-f"]),
    )
}

/// What the fixture's threads measured themselves.
fn measured(outcome: &Outcome) -> Vec<(String, f64)> {
    let lines = outcome
        .stdout
        .lines()
        .filter_map(|line| line.split_once(' '));
    lines
        .map(|(name, seconds)| (name.into(), seconds.parse().unwrap()))
        .collect()
}

/// The waits of the thread that spent the longest in `function`; vfork's child shares its stack.
fn under(all: &[Sample], function: &str) -> f64 {
    let mut by_thread = HashMap::<i32, u64>::new();
    waits(all)
        .filter(|it| it.has(function))
        .for_each(|it| *by_thread.entry(it.tid).or_default() += it.period);
    by_thread.into_values().max().unwrap_or(0) as f64 / 1e9
}

#[test]
fn each_kind_of_wait_gets_its_time_in_calm_and_in_a_storm() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let modes = [("calm", 6), ("storm", 8)].into_iter();
    for ((mode, kinds), has_wakeups) in modes.flat_map(|it| [(it, true), (it, false)]) {
        let dir = Scratch::alone();
        let mut command = record(&dir, &["--off-cpu"]);
        command.args((!has_wakeups).then_some("--no-wakeups"));
        let (expected, all) = run_waits(&dir, command, mode);
        assert_eq!(expected.len(), kinds);
        for (function, time) in expected {
            // A thread's own clock of CPU time and the switch records place each switch a little
            // differently, which adds up over many. And in a storm a rare class of wait stays unknown.
            let is_many = ["on_disk", "mixed"].contains(&function.as_str());
            let tolerance = if is_many {
                0.02 + time * 0.3
            } else {
                0.01 + time * 0.03
            };
            assert_near(
                &format!("{mode}, {function}"),
                under(&all, &function),
                time,
                tolerance,
            );
        }
        // A wait whose cause is on record stays a sample of its own.
        assert!(
            has_wakeups || waits(&all).count() < 2000,
            "short waits are merged"
        );
    }
}

#[test]
fn long_waits_have_their_stacks_without_privileges() {
    require!(Need::Nobody, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let (expected, all) = run_waits(&dir, as_nobody(&dir), "storm");
    for (function, time) in expected
        .iter()
        .filter(|(it, _)| it != "on_disk" && it != "mixed")
    {
        assert_near(function, under(&all, function), *time, 0.01 + time * 0.03);
    }
    let unknown = seconds(waits(&all).filter(|it| it.user_stack() == ["[unknown]"]));
    assert!(
        unknown > 0.1,
        "the storm's waits are there, with no stack: {unknown} s"
    );
}

/// Each thread's time from its fork to its exit, and its time between switches in and out.
fn lives(dir: &Scratch) -> HashMap<i32, (f64, f64)> {
    let (mut born, mut since, mut running, mut lives) = (
        HashMap::new(),
        HashMap::new(),
        HashMap::<i32, u64>::new(),
        HashMap::new(),
    );
    for_each_record(&dir.join("perf.data"), |_, record| match record {
        Record::Fork(task) => _ = born.insert(task.tid, task.time),
        Record::Switch(switch) if !switch.is_out() => {
            since.insert(switch.trailer.tid, switch.trailer.time);
        }
        Record::Switch(switch) => {
            let at = switch.trailer;
            *running.entry(at.tid).or_default() +=
                since.remove(&at.tid).map_or(0, |it| at.time - it);
        }
        Record::Exit(task) if born.contains_key(&task.tid) => {
            let ran = running.get(&task.tid).unwrap_or(&0) + task.time - since[&task.tid];
            lives.insert(
                task.tid,
                ((task.time - born[&task.tid]) as f64 / 1e9, ran as f64 / 1e9),
            );
        }
        _ => {}
    });
    lives
}

#[test]
fn each_threads_time_adds_up() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let all = run_waits(&dir, record(&dir, &["--off-cpu"]), "storm").1;
    let lives = lives(&dir);
    assert!(lives.len() >= 9);
    for (tid, (life, ran)) in lives {
        assert_near(
            "waits and runs",
            seconds(waits(&all).filter(|it| it.tid == tid)) + ran,
            life,
            0.0001,
        );
    }
}

#[test]
fn a_preempted_thread_is_not_blocked() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let all = run_waits(
        &dir,
        record(&dir, &["--off-cpu", "-e", "cpu-clock"]),
        "rivals",
    )
    .1;
    let mut by_kind = HashMap::<(bool, bool), f64>::new();
    for_each_record(&dir.join("perf.data"), |_, record| {
        if let Record::Sample(sample) = record
            && let Some(note) = WaitNote::from_raw(sample.raw)
        {
            *by_kind
                .entry((sample.pid == sample.tid, note.preempted))
                .or_default() += sample.period as f64 / 1e9;
        }
    });
    assert!(
        by_kind[&(true, false)] > 0.5,
        "the main thread is blocked: {by_kind:?}"
    );
    assert!(
        by_kind[&(false, true)] > 0.5 && by_kind.get(&(false, false)).is_none_or(|&it| it < 0.05),
        "{by_kind:?}"
    );
    for (tid, (life, _)) in lives(&dir) {
        // Time that the hypervisor takes away has no samples.
        assert_near(
            "samples and waits",
            seconds(all.iter().filter(|it| it.tid == tid)),
            life,
            life * 0.1,
        );
    }
}

#[test]
fn attaching_to_a_deadlock_shows_each_thread_with_the_whole_time() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let stuck = dir
        .command(build(&dir, "record/waits.c"))
        .arg("deadlock")
        .start();
    stuck.wait_for("stuck");
    for target in [&["-p", &stuck.pid().to_string()][..], &["-a"]] {
        let running = record(&dir, &["--off-cpu", "--duration", "1"])
            .args(target)
            .start();
        let own_pid = running.pid() as i32;
        running.wait().success();
        let all = samples(&dir);
        assert!(
            waits(&all).all(|it| it.pid > 0 && it.pid != own_pid),
            "idle tasks and prec are left out"
        );
        assert!(waits(&all).any(|it| it.has("take_ab")
            && it.frames[0].is_kernel()
            && it.frames[0].symbol.contains("futex")));
        for function in ["take_ab", "take_ba", "on_join"] {
            assert_near(function, under(&all, function), 1.0, 0.05);
        }
    }
}

#[test]
fn a_wait_that_outlasts_the_recording_is_clipped() {
    require!(Need::Recording, Need::Perf);
    let dir = Scratch::alone();
    record(&dir, &["--off-cpu", "--duration", "0.5", "sleep", "1000"])
        .run()
        .success();
    let all = samples(&dir);
    assert_near(
        "sleep",
        seconds(waits(&all).filter(|it| it.folded().contains("nanosleep"))),
        0.5,
        0.1,
    );
}

#[test]
fn the_children_of_a_single_thread_are_not_taken_to_wait() {
    require!(Need::Recording, Need::Perf);
    let dir = Scratch::new();
    let parent = dir
        .command("sh")
        .args(["-c", "while :; do sleep 0.02; done"])
        .start();
    record(
        &dir,
        &[
            "--off-cpu",
            "--duration",
            "0.3",
            "-t",
            &parent.pid().to_string(),
        ],
    )
    .run()
    .success();
    let tids: HashSet<_> = waits(&samples(&dir)).map(|it| it.tid as u32).collect();
    assert_eq!(tids, [parent.pid()].into());
}

#[test]
fn a_loss_that_no_record_follows_does_not_become_a_wait() {
    require!(
        Need::Recording,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("taskset")
    );
    let dir = Scratch::alone();
    let pingpong = build(&dir, "programs/pingpong.c");
    // The storm overflows the ring of a stopped recorder, and then the target is silent.
    let script = "kill -STOP $PPID; $0 50000; kill -CONT $PPID; read line";
    let mut command = record(
        &dir,
        &[
            "--off-cpu",
            "--duration",
            "3",
            "taskset",
            "-c",
            "0",
            "sh",
            "-c",
            script,
        ],
    );
    command
        .arg(pingpong)
        .stdin(Stdio::piped())
        .run()
        .success()
        .says("switch records in full rings");
    let mut shell = None;
    let mut longest = 0;
    for_each_record(&dir.join("perf.data"), |_, record| match record {
        Record::Comm(comm) => shell = shell.or(Some(comm.pid)),
        Record::Sample(it) if Some(it.pid) != shell => {
            longest = longest.max(WaitNote::from_raw(it.raw).map_or(0, |it| it.longest));
        }
        _ => {}
    });
    assert!((1..150_000_000).contains(&longest), "{longest} ns");
}
