//! Python's frames, against the stacks that the interpreter itself reports.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::process::Command;

use prec_testkit::{Need, Perf, Python, Run, Scratch, fixture, require};

const PREC: &str = env!("CARGO_BIN_EXE_prec");

/// By default Debian's, which is stripped and keeps no frame pointers.
fn python() -> String {
    std::env::var("PREC_PYTHON").unwrap_or("/usr/bin/python3".into())
}

pub(super) fn prec(dir: &Scratch, args: &str) -> Command {
    let mut command = dir.command(PREC);
    command.args(args.split(' '));
    command
}

/// Each folded stack with its weight.
pub(super) fn folded(dir: &Scratch, options: &str) -> Vec<(Vec<String>, u64)> {
    let report = prec(dir, &format!("report --format folded {options}"))
        .run()
        .success();
    let stack = |line: &str| {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        (
            stack.split(';').map(String::from).collect(),
            weight.parse().unwrap(),
        )
    };
    report.stdout.lines().map(stack).collect()
}

/// The stacks whose last Python frame is `leaf`, as tour.py prints them.
fn python_stacks(dir: &Scratch, options: &str, leaf: &str) -> BTreeSet<String> {
    let of_python = |frame: &String| {
        let (name, place) = frame.strip_suffix(')')?.rsplit_once(" (")?;
        let (file, line) = place.rsplit_once(':')?;
        (file.ends_with(".py") || file.ends_with('>')).then(|| format!("{name}:{line}"))
    };
    let stacks = folded(dir, &format!("--lines {options}"));
    let stacks = stacks.iter().filter_map(|(stack, _)| {
        let mut frames: Vec<_> = stack.iter().filter_map(of_python).collect();
        frames
            .pop()
            .filter(|last| last.starts_with(&format!("{leaf}:")))?;
        frames.push(leaf.into());
        Some(frames.join(";"))
    });
    stacks.collect()
}

pub(super) fn tour(dir: &Scratch) -> PathBuf {
    dir.write("tour.py", include_str!("../../fixtures/python/tour.py"))
}

#[track_caller]
fn assert_as_told(found: &BTreeSet<String>, told: &str) {
    let told: BTreeSet<_> = told.lines().map(String::from).collect();
    assert!(told.len() >= 14, "{told:#?}");
    let (wrong, missing): (Vec<_>, Vec<_>) = (
        found.difference(&told).collect(),
        told.difference(found).collect(),
    );
    assert!(
        wrong.is_empty() && missing.is_empty(),
        "wrong: {wrong:#?}, missing: {missing:#?}"
    );
}

#[test]
fn running_stacks_are_those_that_python_tells() {
    require!(Need::Root, Need::File(&python()));
    let dir = Scratch::new();
    let mut record = prec(&dir, "record -q --");
    let told = record
        .arg(python())
        .arg(tour(&dir))
        .args(["spin", "0.03"])
        .run()
        .success();
    // The names are in the file.
    std::fs::remove_dir_all(dir.home().join(".debug")).unwrap();
    assert_as_told(&python_stacks(&dir, "--view cpu", "spin"), &told.stdout);
}

#[test]
fn so_are_waiting_stacks() {
    require!(Need::Root, Need::File(&python()));
    let dir = Scratch::new();
    let mut record = prec(&dir, "record -q --off-cpu --");
    let told = record
        .arg(python())
        .arg(tour(&dir))
        .args(["rest", "0.02"])
        .run()
        .success();
    assert_as_told(&python_stacks(&dir, "--view off-cpu", "rest"), &told.stdout);
}

#[test]
fn waiting_stacks_need_no_bpf() {
    require!(Need::Recording);
    for python in Python::all(11..) {
        let dir = Scratch::new();
        let mut record = prec(&dir, "record -q --off-cpu --no-bpf --no-env --");
        record.arg(&python.program).arg(tour(&dir));
        let told = record.args(["rest", "0.15"]).run().success();
        assert_as_told(&python_stacks(&dir, "--view off-cpu", "rest"), &told.stdout);
    }
}

/// For root, the stack dump of the switch would name them.
#[test]
fn an_unprivileged_user_gets_waiting_stacks_of_older_versions() {
    require!(Need::Nobody);
    for python in Python::all(..=10) {
        let dir = Scratch::new();
        let mut record = dir.command_as_nobody(PREC);
        record.args(["record", "-q", "--off-cpu", "--"]);
        record.arg(python.within_reach(&dir)).arg(tour(&dir));
        let told = record.args(["rest", "0.15"]).run().success();
        assert_as_told(&python_stacks(&dir, "--view off-cpu", "rest"), &told.stdout);
    }
}

#[test]
fn callers_that_alternate_keep_their_own_callees_in_prec_and_in_every_perf() {
    require!(Need::Root, Need::File(&python()));
    let dir = Scratch::new();
    let mut record = prec(&dir, "record -q --");
    record
        .arg(python())
        .arg(fixture("python/alternate.py"))
        .arg("1")
        .run()
        .success();

    let mut pairs = BTreeMap::<_, u64>::new();
    for (stack, count) in folded(&dir, "--view cpu") {
        if let Some(main) = stack
            .iter()
            .rposition(|it| it.split(' ').next() == Some("main"))
            && let [caller, below @ ..] = &stack[main + 1..]
            && stack[main - 1] == "<module> (alternate.py:1)"
            && let Some(callee) = below
                .iter()
                .find(|it| it.starts_with("work_") || *it == "deflate")
        {
            *pairs.entry(format!("{caller};{callee}")).or_default() += count;
        }
    }
    let names: Vec<_> = pairs.keys().collect();
    assert_eq!(
        names,
        ["left;work_left", "right;work_right", "squeeze;deflate"]
    );
    assert!(
        pairs["right;work_right"] > pairs["left;work_left"],
        "{pairs:?}"
    );

    let has = |stack: &[String], name: &str| stack.iter().any(|it| it.starts_with(name));
    let all = folded(&dir, "--interpreter-frames");
    let count = |name| {
        all.iter()
            .filter(|it| has(&it.0, name))
            .map(|it| it.1)
            .sum::<u64>()
    };
    let in_script = count("_PyRun_SimpleFile")
        .max(count("PyRun_SimpleFile"))
        .max(count("PyEval_EvalCode"));
    assert!(count("<module> (alternate.py") * 100 >= in_script * 90 && in_script > 500);
    for perf in Perf::all() {
        let samples = dir.samples(&perf, "perf.data");
        for name in ["work_left", "work_right", "squeeze"] {
            let by_perf = samples.iter().filter(|it| it.has(name)).count();
            assert_eq!(by_perf as u64, count(name), "{name} by {perf}");
        }
        dir.perf(&perf, ["report", "--stdio"]);
    }
}

/// It is in its own pid namespace, where its thread ids are not the kernel's.
#[test]
fn a_running_program_in_a_container_is_named_while_it_runs_and_waits() {
    require!(Need::Root, Need::Tool("unshare"), Need::File(&python()));
    let dir = Scratch::new();
    let script = "import threading, time\n\
                  def nap(): print('ready', flush=True); time.sleep(60)\n\
                  def idle(): threading.Event().wait()\n\
                  def busy():\n while True: pass\n\
                  for it in idle, busy: threading.Thread(target=it).start()\n\
                  nap()";
    let mut unshare = dir.command("unshare");
    let target = unshare
        .args([
            "--pid",
            "--mount-proc",
            "--kill-child",
            &python(),
            "-c",
            script,
        ])
        .start();
    target.wait_for("ready");
    let children = format!("/proc/{0}/task/{0}/children", target.pid());
    let pid = std::fs::read_to_string(children).unwrap();
    prec(
        &dir,
        &format!("record -q --off-cpu -p {} -- sleep 0.5", pid.trim()),
    )
    .run()
    .success();
    let stacks = folded(&dir, "--view wall");
    let seen = |name: &str| {
        let with = stacks
            .iter()
            .filter(|it| it.0.iter().any(|frame| frame == name));
        with.map(|it| it.1).sum::<u64>() as f64
    };
    let total = stacks.iter().map(|it| it.1).sum::<u64>() as f64;
    for name in ["nap", "idle", "busy"] {
        assert!(
            (0.2..0.4).contains(&(seen(name) / total)),
            "{name} in {stacks:#?}"
        );
    }
}

/// The weight of each stack that ends in `leaf`, by those of its frames that are in `names` or are gaps.
pub(super) fn calls(dir: &Scratch, view: &str, names: &str, leaf: &str) -> BTreeMap<String, u64> {
    let mut calls = BTreeMap::new();
    for (stack, weight) in folded(dir, &format!("--view {view}")) {
        let frames = stack.iter().map(|it| it.split(" (").next().unwrap());
        let is_wanted =
            |it: &&str| names.split(' ').any(|name| name == *it) || it.contains(" Python f");
        let frames: Vec<_> = frames
            .filter(is_wanted)
            .skip_while(|&it| it == "main")
            .collect();
        if frames.last() == Some(&leaf) {
            *calls.entry(frames.join(";")).or_default() += weight;
        }
    }
    calls
}

#[test]
fn a_handler_that_is_reached_by_throw_keeps_its_callers() {
    require!(Need::Root);
    for python in Python::all(..) {
        // Without BPF, the stack dump of the switch or the perf support would name a wait.
        let waits = match python.minor {
            ..=10 => "--off-cpu ",
            _ => "--off-cpu --no-bpf --no-env ",
        };
        for (options, work, view) in [("", "spin", "cpu"), (waits, "rest", "off-cpu")] {
            let dir = Scratch::new();
            let mut record = prec(&dir, &format!("record -q {options}--"));
            record.arg(&python.program).arg(fixture("python/throws.py"));
            record.args([work, "0.3"]).run().success();
            let names = "<module> main run_forever BaseEventLoop.run_forever task cancelled outer middle inner";
            let found = calls(&dir, view, &format!("{names} {work}"), work);
            // Up to 3.9 the interpreter links none of the generators on the way, or only the last.
            let (in_loop, direct) = match python.minor {
                8 => ("run_forever", ""),
                9 => ("run_forever;task", "middle;"),
                10 => ("run_forever;task", "outer;middle;"),
                _ => ("BaseEventLoop.run_forever;task", "outer;middle;"),
            };
            let expected = [
                format!("<module>;main;{in_loop};cancelled;{work}"),
                format!("<module>;main;{direct}inner;{work}"),
            ];
            assert_eq!(
                BTreeSet::from_iter(found.into_keys()),
                expected.into(),
                "{python:?}"
            );
        }
    }
}

/// In a pid namespace, the kernel's thread ids do not help.
#[test]
fn the_main_thread_is_named_when_another_has_set_up_the_interpreter() {
    require!(
        Need::Root,
        Need::Tool("unshare"),
        Need::Tool("gcc"),
        Need::File(&python())
    );
    let dir = Scratch::new();
    let script = "import sys, sysconfig\n\
                  print(sys.base_prefix, '{LIBDIR}/libpython{LDVERSION}.so.1.0'.format(**sysconfig.get_config_vars()))";
    let told = dir.command(python()).args(["-c", script]).run().success();
    let (home, library) = told.stdout.trim().split_once(' ').unwrap();
    require!(Need::File(library));
    let program = dir.compile("gcc", "python/embed.c", &["-pthread"]);
    for (options, view) in [("", "cpu"), ("--off-cpu --no-bpf --no-env ", "off-cpu")] {
        let mut record = prec(&dir, &format!("record -q {options}-- unshare --pid --fork"));
        record
            .arg(&program)
            .arg(library)
            .env("PYTHONHOME", home)
            .run()
            .success();
        let found = calls(&dir, view, "on_main on_second work", "work");
        assert_eq!(
            Vec::from_iter(found.keys()),
            ["on_main;work", "on_second;work"]
        );
    }
}

#[test]
fn samples_in_the_evaluators_entry_and_exit_keep_their_callers() {
    require!(Need::Root);
    let script = "import time\n\
                  def key(it): return it\n\
                  def numbers(): yield from range(1000)\n\
                  def calls():\n while time.thread_time() < 0.6: sorted(numbers(), key=key)\n\
                  calls()";
    for python in Python::all(..) {
        let dir = Scratch::new();
        let mut record = prec(&dir, "record -q -F 4000 --");
        record
            .arg(&python.program)
            .args(["-c", script])
            .run()
            .success();
        let (mut named, mut total) = (0, 0);
        for (stack, count) in folded(&dir, "--view cpu --interpreter-frames") {
            let count_of = |name: &str| stack.iter().filter(|it| it.starts_with(name)).count();
            if count_of("_PyEval_EvalFrameDefault") > 0 && count_of("Py_RunMain") > 0 {
                total += count;
                named += count * count_of("<module>").min(1) as u64;
            }
        }
        assert!(
            total > 500 && named * 100 >= total * 99,
            "{python:?}: {named} of {total}"
        );
    }
}

#[test]
fn a_version_that_is_too_old_gets_a_note() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = dir.compile("gcc", "python/old.c", &["-rdynamic"]);
    let said = prec(&dir, "record --").arg(program).run().success();
    said.says("prec reads Python 3.8 to 3.14, and this is Python 3.5 or older");
}

#[test]
fn without_runtimes_the_stacks_are_native() {
    require!(Need::Recording, Need::File(&python()));
    let dir = Scratch::new();
    let mut record = prec(&dir, "record --no-runtimes --");
    let said = record
        .arg(python())
        .arg(fixture("python/alternate.py"))
        .arg("0.1")
        .run()
        .success();
    assert!(!said.stderr.contains("Python"), "{}", said.stderr);
    let frames: BTreeSet<_> = folded(&dir, "--view cpu")
        .into_iter()
        .flat_map(|it| it.0)
        .collect();
    assert!(frames.contains("_PyEval_EvalFrameDefault") && !frames.contains("left"));
}
