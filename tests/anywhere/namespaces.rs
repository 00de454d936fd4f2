//! prec itself in a time or pid namespace.

use std::time::SystemTime;

use prec_format::Reader;
use prec_testkit::{Need, Perf, Scratch, require};

use crate::{assert_spins, now, shell, spin};

fn time_of_day() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

#[test]
fn a_shifted_clock_changes_no_time_in_the_recording() {
    require!(
        Need::Nobody,
        Need::File("/proc/self/ns/time"),
        Need::Tool("unshare"),
        Need::Tool("setpriv"),
        Need::Tool("gcc"),
        Need::Perf
    );
    let dir = Scratch::alone();
    dir.compile("gcc", "programs/sleeper.c", &["-O2"]);
    // A clock cannot be set back past the boot.
    let back = -((now() / 2_000_000_000) as i64);
    // Without privilege the stacks come from /proc, and count only if they line up with the switches.
    let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    for (offset, fork, user) in [
        (500, "--fork", ""),
        (back, "--fork", nobody),
        (100_000, "", nobody),
    ] {
        let (begun, begun_day) = (now(), time_of_day());
        let record = format!("{user} $PREC record --off-cpu -N -- ./sleeper");
        let script =
            format!("rm -f perf.data; unshare --time --monotonic={offset} {fork} {record}");
        let outcome = shell(&dir, &script);
        if fork.is_empty() && outcome.stderr.contains("outside the time namespace") {
            // A kernel before 6.2.
            outcome.failure().says("--fork");
            continue;
        }
        let summary = outcome.success().says("Lost: nothing").stderr;
        let (run, run_day) = (begun..now(), begun_day..time_of_day());

        let samples = dir.samples_with(&Perf::installed(), "perf.data", &["-f"]);
        let waits = || samples.iter().filter(|it| it.event == "offcpu-time");
        let in_inner: u64 = waits()
            .filter(|it| it.has("inner"))
            .map(|it| it.period)
            .sum();
        let all: u64 = waits().map(|it| it.period).sum();
        assert!(
            in_inner >= 950_000_000 && all <= run.end - run.start,
            "{offset}: {in_inner} of {all} ns\n{summary}"
        );
        let reader = Reader::open(dir.join("perf.data")).unwrap();
        let clock = reader.features().clock_data().unwrap();
        for sample in &samples {
            let day = (clock.wall + sample.time).wrapping_sub(clock.clock);
            assert!(
                run.contains(&sample.time) && run_day.contains(&day),
                "{offset}: {clock:?} {sample:?}"
            );
        }
    }
}

#[test]
fn another_pid_namespaces_proc_is_refused_and_each_fix_works() {
    require!(
        Need::Root,
        Need::Tool("unshare"),
        Need::Tool("nsenter"),
        Need::Tool("gcc"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    let container = crate::ready(dir.command("unshare").args([
        "--pid",
        "--fork",
        "--mount-proc",
        "sh",
        "-c",
        "echo ready; exec sleep 1000",
    ]));
    let ns = format!("/proc/{}/ns", container.pid());
    let mounts_only = format!("nsenter --mount={ns}/mnt --wd=.");
    let pids_only = format!("nsenter --pid={ns}/pid_for_children");
    for (prefix, fix) in [
        ("unshare --pid --fork", "--mount-proc"),
        (&pids_only, "both --pid and --mount"),
        (&mounts_only, "both --pid and --mount"),
        ("unshare --pid", "--fork"),
        (&format!("{pids_only} --no-fork"), "--no-fork"),
    ] {
        shell(&dir, &format!("{prefix} $PREC record -- touch ran"))
            .failure()
            .says("pid namespace")
            .says(fix);
        assert!(!dir.join("ran").exists() && !dir.join("perf.data").exists());
    }
    let check = shell(&dir, "unshare --pid --fork $PREC check").failure();
    assert!(check.stdout.contains("--mount-proc"), "{}", check.stdout);

    for prefix in [
        "unshare --pid --fork --mount-proc",
        "unshare --pid --fork unshare --mount-proc",
        &format!("{mounts_only} --pid={ns}/pid_for_children"),
    ] {
        shell(&dir, &format!("{prefix} $PREC record -- ./spin 60")).success();
        let samples = dir.samples(&Perf::installed(), "perf.data");
        assert_spins(&samples);
        assert!(
            samples
                .iter()
                .all(|it| !it.has("inner") || it.comm == "spin")
        );
    }
}
