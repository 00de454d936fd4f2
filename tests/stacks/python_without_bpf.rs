//! Python's frames from the stack dump, up to 3.10, and from its perf support, from 3.12.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use prec_testkit::{Need, Outcome, Python, Run, Running, Scratch, Signal, require};

use crate::python::{calls, folded, prec, tour};

const PREC: &str = env!("CARGO_BIN_EXE_prec");
const ALTERNATE: &str = include_str!("../../fixtures/python/alternate.py");
const ANNOUNCEMENT: &str = "setting PYTHONPERFSUPPORT=1";

/// All but 3.11, which needs BPF.
fn readable() -> impl Iterator<Item = Python> {
    Python::all(..).into_iter().filter(|it| it.minor != 11)
}

fn map_of(pid: impl std::fmt::Display) -> String {
    format!("/tmp/perf-{pid}.map")
}

/// What a recording of alternate.py holds.
#[derive(Debug, Default)]
struct Score {
    /// The samples in Python code.
    total: u64,
    /// Those that lack a Python frame or its name.
    unnamed: u64,
    /// Those of them that are in the interpreter's start-up or an import.
    unnamed_at_start: u64,
    impossible: Vec<String>,
    /// `CALLER;CALLEE`
    calls: BTreeSet<String>,
}

impl Score {
    const CALLS: [&str; 6] = [
        "<module>;main",
        "main;left",
        "main;right",
        "main;squeeze",
        "left;work_left",
        "right;work_right",
    ];
    const OTHER_CALLS: [&str; 4] = [
        ";<module>",
        "<module>;<genexpr>",
        "work_left;<listcomp> of work_left",
        "work_right;<listcomp> of work_right",
    ];

    fn of(dir: &Scratch) -> Self {
        let mut score = Self::default();
        for (stack, count) in folded(dir, "--view cpu --interpreter-frames") {
            let has = |start: &str| stack.iter().any(|it| it.starts_with(start));
            let is_gap = |it: &str| it.starts_with("[cut") || it.contains(" Python f");
            // The interpreter has a `main` of its own.
            let frames = stack
                .iter()
                .filter_map(|it| if is_gap(it) { Some("?") } else { function(it) });
            let frames: Vec<_> = frames.skip_while(|&it| it == "main").collect();
            let is_starting = has("Py_InitializeFromConfig") || has("PyImport_Import");
            if !has("_PyEval_EvalFrameDefault") && frames.iter().all(|&it| it == "?") {
                continue;
            }
            score.total += count;
            if frames.contains(&"?") || (frames.is_empty() && !has("_find_and_load")) {
                score.unnamed += count;
                score.unnamed_at_start += if is_starting { count } else { 0 };
            }
            let calls = [""].iter().chain(&frames).zip(&frames);
            let calls = calls.map(|(caller, callee)| format!("{caller};{callee}"));
            let calls: Vec<_> = calls.filter(|it| !it.contains('?')).collect();
            let is_possible =
                |it: &String| Self::CALLS.contains(&&**it) || Self::OTHER_CALLS.contains(&&**it);
            let is_misplaced =
                has("deflate") && !matches!(frames.last(), None | Some(&("squeeze" | "?")));
            if !calls.iter().all(is_possible) || is_misplaced || has("py::") {
                score.impossible.push(stack.join(";"));
            }
            score.calls.extend(calls);
        }
        score
    }

    /// All of the script's calls are there, and no others.
    #[track_caller]
    fn assert_right(&self, python: &Python) {
        let is_complete = Self::CALLS.iter().all(|&it| self.calls.contains(it));
        assert!(
            is_complete && self.impossible.is_empty(),
            "{python:?}: {self:#?}"
        );
    }

    #[track_caller]
    fn assert_right_and_named(&self, python: &Python) {
        self.assert_right(python);
        let unnamed = self.unnamed - self.unnamed_at_start;
        assert!(unnamed * 100 <= self.total, "{python:?}: {self:#?}");
    }
}

/// The function of alternate.py that a frame stands for.
fn function(frame: &str) -> Option<&'static str> {
    let (name, place) = frame.split_once(" (").unwrap_or((frame, "alternate.py"));
    let line = ALTERNATE
        .lines()
        .position(|it| it.contains("range(50)"))
        .unwrap()
        + 1;
    if !place.starts_with("alternate.py") {
        return None;
    }
    if name.ends_with("<listcomp>") {
        return Some(
            match name.starts_with("work_left") || place.ends_with(&format!(":{line})")) {
                true => "<listcomp> of work_left",
                false => "<listcomp> of work_right",
            },
        );
    }
    let names = "<module> <genexpr> main left right work_left work_right squeeze";
    names.split(' ').find(|&it| it == name)
}

/// Records alternate.py with `record`, and `arguments` for the interpreter.
fn launch(dir: &Scratch, mut record: Command, python: &Path, arguments: &str) -> Outcome {
    dir.write("alternate.py", ALTERNATE);
    record
        .arg("--")
        .arg(python)
        .args(arguments.split(' '))
        .run()
        .success()
}

/// Starts alternate.py, and waits until it has used a fifth of a second.
fn start(dir: &Scratch, mut python: Command) -> Running {
    dir.write("alternate.py", ALTERNATE);
    let target = python.args(["alternate.py", "60"]).start();
    target.wait_until("it has begun", || {
        let stat = fs::read_to_string(format!("/proc/{}/stat", target.pid())).unwrap();
        let ticks = stat.rsplit_once(')').unwrap().1.split(' ').nth(12).unwrap();
        ticks.parse::<u32>().unwrap() >= 20
    });
    target
}

/// Records for as long as another program takes to use most of a second.
fn attach(mut record: Command, target: &Running) -> Outcome {
    let busy = "ulimit -t 1; (while :; do :; done); true";
    record
        .args(["-p", &target.pid().to_string(), "--", "sh", "-c", busy])
        .run()
        .success()
}

#[test]
fn a_command_is_named_with_no_bpf() {
    require!(Need::Recording);
    for python in readable() {
        let dir = Scratch::new();
        let said = launch(
            &dir,
            prec(&dir, "record --no-bpf"),
            &python.program,
            "alternate.py 1",
        );
        assert_eq!(
            said.stderr.contains(ANNOUNCEMENT),
            python.minor >= 12,
            "{}",
            said.stderr
        );
        Score::of(&dir).assert_right_and_named(&python);
    }
}

#[test]
fn an_unprivileged_user_gets_names_for_a_command_and_a_running_program() {
    require!(Need::Nobody);
    for python in readable() {
        let dir = Scratch::new();
        let program = python.within_reach(&dir);
        let record = || {
            let mut record = dir.command_as_nobody(PREC);
            record.arg("record");
            record
        };
        launch(&dir, record(), &program, "alternate.py 1");
        Score::of(&dir).assert_right_and_named(&python);

        // Yama lets a user read only its own descendants.
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        if python.minor <= 10 && scope.is_ok_and(|it| it.trim() != "0") {
            continue;
        }
        let mut target = dir.command_as_nobody(&program);
        target.env("PYTHONPERFSUPPORT", "1");
        let target = start(&dir, target);
        attach(record(), &target);
        let is_kept = fs::remove_file(map_of(target.pid())).is_ok();
        assert_eq!(is_kept, python.minor >= 12);
        Score::of(&dir).assert_right_and_named(&python);
    }
}

#[test]
fn stacks_are_those_that_python_tells_or_say_what_they_lack() {
    require!(Need::Recording);
    for python in readable() {
        let dir = Scratch::new();
        let mut record = prec(&dir, "record -q --no-bpf --");
        let told = record
            .arg(&python.program)
            .arg(tour(&dir))
            .args(["spin", "0.1"])
            .run()
            .success();
        // The perf support tells no lines.
        let frame = |it: &str| match it.split_once(':') {
            Some((name, _)) if python.minor >= 12 => name.to_owned(),
            _ => it.to_owned(),
        };
        let told: Vec<Vec<_>> = told
            .stdout
            .lines()
            .map(|it| it.split(';').map(frame).collect())
            .collect();
        let names: BTreeSet<_> = told
            .iter()
            .flatten()
            .flat_map(|it| it.split(':').next())
            .collect();
        let of_python = |frame: &String| {
            let (name, place) = frame.split_once(" (").unwrap_or((frame, ""));
            match place.trim_end_matches(')').rsplit_once(':') {
                _ if frame.contains(" Python f") => Some("?".into()),
                Some((file, _)) if !file.ends_with(".py") && !file.ends_with('>') => None,
                Some((_, line)) if name != "spin" => Some(format!("{name}:{line}")),
                _ => names.contains(name).then(|| name.to_owned()),
            }
        };
        let mut found = BTreeSet::new();
        for (stack, _) in folded(&dir, "--view cpu --lines") {
            let frames = stack
                .iter()
                .filter_map(of_python)
                .skip_while(|it| it == "main");
            let mut frames: Vec<_> = frames.collect();
            let Some(leaf) = frames.iter().position(|it| it == "spin") else {
                continue;
            };
            frames.truncate(leaf + 1);
            let is_cut = stack[1].starts_with("[cut");
            // The dump can end within a frame, between its code and its place in that code.
            let lacks_line =
                |ours: &str, its: &str| frames.len() > 100 && its.split(':').next() == Some(ours);
            let fits = |told: &Vec<String>| {
                let mut pairs = frames.iter().rev().zip(told.iter().rev());
                (frames.len() == told.len() || (is_cut && frames.len() < told.len()))
                    && pairs.all(|(ours, its)| ours == its || ours == "?" || lacks_line(ours, its))
            };
            assert!(told.iter().any(fits), "{python:?}: {frames:?}");
            found.insert(frames);
        }
        let may_lack = |stack: &[String]| match python.minor {
            // Deeper than a dump.
            _ if stack.len() > 700 => true,
            // Freed before it can be read.
            ..=10 => stack.concat().contains("made_"),
            // It calls a hot `__init__` without a trampoline.
            13 => stack.concat().contains("Shape.__init__"),
            _ => false,
        };
        let lacking: Vec<_> = told
            .iter()
            .filter(|it| !found.contains(*it) && !may_lack(it))
            .collect();
        assert!(
            told.len() >= 14 && lacking.is_empty(),
            "{python:?}: {lacking:#?}"
        );
    }
}

#[test]
fn made_code_is_not_trusted_for_naming_a_file() {
    require!(Need::Recording);
    let script = "import time\n\
                  def work_a(): sum(range(300))\n\
                  def work_b(): sum(range(300))\n\
                  while time.thread_time() < 0.5:\n for it in 'ab':\n  \
                  names = {'work': globals()['work_' + it]}\n  \
                  exec(compile(f'def {it}():\\n for _ in range(9): work()\\n{it}()', '/no/such.py', 'exec'), names)\n  \
                  names.clear()";
    for python in Python::all(..=10) {
        let dir = Scratch::new();
        let mut record = prec(&dir, "record -q --no-bpf --");
        record
            .arg(&python.program)
            .args(["-c", script])
            .run()
            .success();
        for (other, leaf) in [("b", "work_a"), ("a", "work_b")] {
            let found = calls(&dir, "cpu", &format!("{other} {leaf}"), leaf);
            let is_wrong = |it: &String| it.split(';').any(|it| it == other);
            assert!(
                !found.is_empty() && !found.keys().any(is_wrong),
                "{python:?}: {found:?}"
            );
        }
    }
}

#[track_caller]
fn assert_native_with_one_note(dir: &Scratch, advice: &str) {
    let frames: BTreeSet<_> = folded(dir, "--view cpu")
        .into_iter()
        .flat_map(|it| it.0)
        .collect();
    assert!(
        frames.contains("_PyEval_EvalFrameDefault") && !frames.contains("left"),
        "{frames:?}"
    );
    let report = prec(dir, "report").run().success().stdout;
    let notes: Vec<_> = report
        .lines()
        .filter(|it| it.contains("Python frames"))
        .collect();
    assert!(
        matches!(notes[..], [it] if it.contains(advice) && it.contains("--no-bpf")),
        "{report}"
    );
}

#[test]
fn frames_that_cannot_be_known_leave_the_native_stack_and_one_note() {
    require!(Need::Recording);
    for python in Python::all(11..) {
        let dir = Scratch::new();
        let (options, advice) = match python.minor {
            11 => ("record --no-bpf", "only with BPF"),
            _ => ("record --no-bpf --no-env", "PYTHONPERFSUPPORT=1 or -X perf"),
        };
        let said = launch(
            &dir,
            prec(&dir, options),
            &python.program,
            "alternate.py 0.1",
        );
        assert!(!said.stderr.contains(ANNOUNCEMENT), "{}", said.stderr);
        assert_native_with_one_note(&dir, advice);
        attach(
            prec(&dir, "record --no-bpf"),
            &start(&dir, dir.command(&python.program)),
        );
        assert_native_with_one_note(&dir, advice);
    }
}

#[test]
fn the_users_own_perf_support_doubles_no_frame_and_keeps_its_file() {
    require!(Need::Root);
    for python in Python::all(12..) {
        for options in ["record", "record --no-bpf"] {
            let dir = Scratch::new();
            dir.write("alternate.py", ALTERNATE);
            let script = r#"echo $$; exec "$0" -X perf alternate.py 0.7"#;
            let mut record = prec(&dir, options);
            let said = record
                .args(["--", "sh", "-c", script])
                .arg(&python.program)
                .run()
                .success();
            assert!(!said.stderr.contains(ANNOUNCEMENT), "{}", said.stderr);
            // A doubled frame needs the file, and a right one does not.
            Score::of(&dir).assert_right(&python);
            fs::remove_file(map_of(said.stdout.trim())).unwrap();
            Score::of(&dir).assert_right(&python);
        }
    }
}

#[test]
fn a_jitdump_in_place_of_the_map_still_gives_names() {
    require!(Need::Recording);
    for python in Python::all(13..) {
        let dir = Scratch::new();
        let script = "import os\ndef busy(): sum(range(10**7))\nprint(os.getpid()); busy()";
        let mut record = prec(&dir, "record -q --no-bpf --");
        let told = record
            .arg(&python.program)
            .args(["-X", "perf_jit", "-c", script])
            .run()
            .success();
        let frames: BTreeSet<_> = folded(&dir, "--view cpu")
            .into_iter()
            .flat_map(|it| it.0)
            .collect();
        fs::remove_file(format!("/tmp/jit-{}.dump", told.stdout.trim())).unwrap();
        assert!(frames.contains("py::busy:<string>"), "{frames:?}");
    }
}

#[test]
fn no_map_is_left_however_the_recording_ends() {
    require!(Need::Recording);
    for python in Python::all(12..) {
        for (options, count, signal) in [
            ("", "3", None),
            ("--duration 1 ", "600", None),
            ("", "600", Some(Signal::INT)),
        ] {
            let dir = Scratch::new();
            let script = dir.write("forks.py", include_str!("../../fixtures/python/forks.py"));
            let mut record = prec(&dir, &format!("record -q --no-bpf {options}--"));
            let running = record.arg(&python.program).arg(script).arg(count).start();
            if let Some(signal) = signal {
                running.wait_until("it forks", || running.stdout().lines().count() > 2);
                running.signal_group(signal);
            }
            let told = running.wait().success().stdout;
            assert!(told.lines().count() >= 2, "{told}");
            for line in told.lines() {
                let pid = line.strip_suffix(" True").expect("a map");
                assert!(
                    !fs::exists(map_of(pid)).unwrap(),
                    "{options}{signal:?}: {pid} of {told}"
                );
            }
        }
    }
}

#[test]
fn the_maps_of_others_stay() {
    require!(Need::Recording);
    let script = "import os, subprocess, sys, time\n\
                  nap = 'import os, time; print(os.getpid()); time.sleep(0.3)'\n\
                  subprocess.run([sys.argv[1], '-X', 'perf', '-c', nap])\n\
                  subprocess.run([sys.argv[1], '-c', nap], env={**os.environ, 'PYTHONPERFSUPPORT': '1'})\n\
                  os.system('echo $$; echo 1000 10 other > /tmp/perf-$$.map; sleep 0.3')\n\
                  while not os.path.exists('done'): time.sleep(0.01)";
    for python in Python::all(12..) {
        let dir = Scratch::new();
        let mut record = prec(&dir, "record -q --no-bpf --");
        let running = record
            .arg(&python.program)
            .arg(dir.write("own.py", script))
            .arg(&python.program)
            .start();
        running.wait_until("it has begun", || !running.stdout().is_empty());
        let mut stranger = dir.command(&python.program);
        stranger
            .env("PYTHONPERFSUPPORT", "1")
            .args(["-c", "import os; print(os.getpid())"]);
        let stranger = stranger.run().success().stdout;
        dir.write("done", "");
        let pids = running.wait().success().says(ANNOUNCEMENT).stdout + &stranger;
        let kept: Vec<_> = pids
            .lines()
            .map(|it| fs::remove_file(map_of(it)).is_ok())
            .collect();
        assert_eq!(kept, [true; 4]);
    }
}

#[test]
#[ignore = "it prints the figures of docs/python.md"]
fn measure() {
    require!(Need::Root);
    for python in Python::all(..) {
        for options in ["record", "record --no-bpf"] {
            let dir = Scratch::new();
            launch(&dir, prec(&dir, options), &python.program, "alternate.py 5");
            let Score {
                total,
                unnamed,
                impossible,
                ..
            } = Score::of(&dir);
            let named = 100.0 * (total - unnamed) as f64 / total as f64;
            let (minor, count) = (python.minor, impossible.len());
            println!("3.{minor}, {options}: {named:.1}% of {total} named, {count} impossible");
            assert!(impossible.is_empty(), "{impossible:#?}");
        }
    }
}
