//! `prec list` and `prec check`.

use std::process::Command;

use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::{PREC, assert_spins, record, shell, spin};

fn names(list: &mut Command) -> Vec<String> {
    let text = list.run().success().stdout;
    text.lines()
        .map(|line| line.split(' ').next().unwrap().to_owned())
        .collect()
}

#[test]
fn list_shows_what_can_be_recorded() {
    require!(Need::Root);
    let dir = Scratch::new();
    let all = names(dir.command(PREC).arg("list"));
    assert!(all.contains(&"cpu-clock".into()) && all.contains(&"sched:sched_switch".into()));
    assert_eq!(
        names(dir.command(PREC).args(["list", "*-clock"])),
        ["cpu-clock", "task-clock"]
    );
    assert_eq!(
        names(dir.command(PREC).args(["list", "SCHED_SWITCH"])),
        ["sched:sched_switch"]
    );
    // Listed or not, each must be as good as its word.
    for event in ["instructions", "LLC-loads", "msr/tsc/", "major-faults"] {
        let recorded = record(&dir, &format!("-e {event} -- true"));
        assert_eq!(
            all.contains(&event.into()),
            recorded.status.success(),
            "{event}: {}",
            recorded.stderr
        );
    }
    dir.command(PREC)
        .args(["list", "zzz"])
        .run()
        .failure()
        .says("zzz");
}

/// What `prec check` says of one capability, up to the next one.
fn verdict<'a>(report: &'a str, name: &str) -> &'a str {
    let at = report
        .find(&format!("  {name}  "))
        .unwrap_or_else(|| panic!("no {name} in {report}"));
    let rest = &report[report[..at].rfind('\n').map_or(0, |end| end + 1)..];
    let end = rest
        .match_indices('\n')
        .find(|(end, _)| !rest[end + 1..].starts_with(' '));
    &rest[..end.map_or(rest.len(), |(end, _)| end)]
}

#[test]
fn check_tells_root_from_nobody() {
    require!(Need::Nobody);
    let dir = Scratch::new();
    let root = dir.command(PREC).arg("check").run().success().stdout;
    for name in [
        "own processes",
        "kernel stacks",
        "whole machine",
        "tracepoints",
        "off-CPU",
        "locked memory",
    ] {
        assert!(verdict(&root, name).starts_with("ok "), "{root}");
    }
    let has_counters = record(&dir, "-e instructions -- true").status.success();
    assert_eq!(
        verdict(&root, "hardware counters").starts_with("ok "),
        has_counters,
        "{root}"
    );

    let nobody = dir
        .command_as_nobody(PREC)
        .arg("check")
        .run()
        .success()
        .stdout;
    assert!(
        verdict(&nobody, "own processes").starts_with("ok "),
        "{nobody}"
    );
    for (name, start, fix) in [
        ("kernel stacks", "no ", "perf_event_paranoid=1"),
        ("whole machine", "no ", "perf_event_paranoid=0"),
        ("off-CPU", "part ", "cap_perfmon"),
        ("kernel symbols", "no ", "cap_syslog"),
    ] {
        let verdict = verdict(&nobody, name);
        assert!(
            verdict.starts_with(start) && verdict.contains(fix),
            "{verdict}"
        );
    }
}

#[test]
fn the_command_that_check_advises_is_enough() {
    require!(
        Need::Nobody,
        Need::Tool("setcap"),
        Need::Tool("gcc"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    // A copy, since a link would give the capabilities to the original too.
    let copy = dir.join("privileged");
    std::fs::copy(PREC, &copy).unwrap();
    let check = || {
        dir.command_as_nobody(&copy)
            .arg("check")
            .run()
            .success()
            .stdout
    };
    let before = check();
    let advice = verdict(&before, "kernel symbols")
        .split('`')
        .find_map(|it| it.strip_prefix("sudo "));
    shell(&dir, advice.unwrap()).success();

    let after = check();
    for name in [
        "kernel stacks",
        "whole machine",
        "off-CPU",
        "kernel symbols",
    ] {
        assert!(verdict(&after, name).starts_with("ok "), "{after}");
    }
    dir.command_as_nobody(&copy)
        .args(["record", "-e", "cpu-clock:uk", "./spin", "60"])
        .run()
        .success();
    assert_spins(&dir.samples(&Perf::installed(), "perf.data"));
}

#[test]
fn a_seccomp_filter_is_named_as_the_cause() {
    require!(Need::Nobody, Need::Tool("gcc"));
    let dir = Scratch::new();
    let filtered = dir.compile("gcc", "faults/filtered.c", &[]);
    let run = |args: &[&str]| {
        dir.command_as_nobody(&filtered)
            .arg(dir.within_reach(PREC.as_ref()))
            .args(args)
            .run()
            .failure()
    };
    assert!(verdict(&run(&["check"]).stdout, "own processes").contains("--cap-add PERFMON"));
    run(&["record", "--", "true"]).says("seccomp");
}

#[test]
fn check_list_and_record_agree_on_apple_silicon() {
    require!(
        Need::Root,
        Need::Tool("gcc"),
        Need::Tool("unshare"),
        Need::Cpus(2),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    dir.compile("gcc", "faults/apple.c", &["-shared", "-fPIC", "-ldl"]);
    for (pmu, kind, cpus) in [("icestorm", "8", "0"), ("firestorm", "9", "1-4095")] {
        dir.write(format!("pmus/apple_{pmu}_pmu/type"), kind);
        dir.write(format!("pmus/apple_{pmu}_pmu/cpus"), cpus);
    }
    dir.write(
        "there",
        r#"mount --bind pmus /sys/bus/event_source/devices; LD_PRELOAD=./apple exec "$PREC" "$@""#,
    );
    let there = |args: &str| shell(&dir, &format!("unshare -m sh -e there {args}"));

    let report = there("check").success().stdout;
    assert!(
        verdict(&report, "hardware counters").starts_with("ok "),
        "{report}"
    );
    let listed = there("list hw cache").success().stdout;
    let listed: Vec<_> = listed.lines().flat_map(|it| it.split(' ').next()).collect();
    assert_eq!(listed, ["cycles", "instructions"]);
    there("record -e instructions -- true").success();
    there("record -e cache-misses -- true")
        .failure()
        .says("no such hardware counter");
    there("record -- ./spin 100")
        .success()
        .says("apple_firestorm_pmu/cycles/, apple_icestorm_pmu/cycles/");
    assert_spins(&dir.samples(&Perf::installed(), "perf.data"));
}

#[test]
fn list_leaves_out_what_this_user_would_be_refused() {
    require!(Need::Nobody);
    let dir = Scratch::new();
    let listed = names(dir.command_as_nobody(PREC).args(["list", "sw"]));
    for (event, is_permitted) in [("page-faults", true), ("context-switches", false)] {
        let mut record = dir.command_as_nobody(PREC);
        let recorded = record.args(["record", "-e", event, "true"]).run();
        assert_eq!(recorded.status.success(), is_permitted, "{event}");
        assert_eq!(listed.contains(&event.into()), is_permitted, "{event}");
    }
}
