//! Go's stack switches, and the JIT code of node and the JVM.

use std::process::Command;

use prec_format::StackEnd;
use prec_testkit::{Go, Need, Run, Sample, Scratch, fixture, require};

use crate::{Stacks, assert_stacks, record};

/// Builds the Go fixture, and records it stripped. perf names the frames by the full file.
fn go(dir: &Scratch, flags: &[&str], sources: &[&str], args: &str) -> Stacks {
    let program = dir.join("tour");
    // Not in the scratch home, so that Go's build cache is used.
    let mut build = Command::new("go");
    build.arg("build").args(flags).arg("-o").arg(&program);
    build.args(sources.iter().map(fixture)).run().success();
    let built = std::fs::read(&program).unwrap();
    dir.command("strip").arg(&program).run().success();
    record(dir, args.split(' '));
    std::fs::write(&program, built).unwrap();
    let _ = std::fs::remove_dir_all(dir.home().join(".debug"));
    Stacks::read(dir)
}

fn own_go_function(name: &str) -> Option<&str> {
    (name.starts_with("main.") && !name.contains("func") || name == "spin_in_c").then_some(name)
}

const IN_GO: [&str; 2] = [
    "main.main;main.outer;main.spin",
    "main.worker;main.outer;main.spin",
];

fn is_draining(sample: &Sample) -> bool {
    sample.has("runtime.gcDrain")
}

#[track_caller]
fn assert_collector_starts_at_its_goroutine(stacks: &Stacks) {
    let whole = (stacks.0.iter())
        .filter(|(sample, note)| is_draining(sample) && note.end == StackEnd::Root);
    for (sample, _) in whole {
        let start = "runtime.goexit;runtime.gcBgMarkWorker;runtime.systemstack;runtime.gcBgMarkWorker.func2;";
        let stack = sample.folded().replace(".abi0", "");
        // Later versions wrap the function of a `go` statement.
        let frames: Vec<_> = stack
            .split(';')
            .filter(|name| !name.contains("gowrap"))
            .collect();
        assert!(frames.join(";").starts_with(start), "{stack}");
    }
}

#[test]
fn go_and_its_collector() {
    require!(Need::Recording, Need::Perf, Need::Tool("go"));
    let stacks = go(&Scratch::new(), &[], &["stacks/tour.go"], "./tour 300");
    assert_stacks(&stacks.ending_in("spin", own_go_function), &IN_GO);
    stacks.assert_whole(0.01, |_| true);
    stacks.assert_whole(0.01, is_draining);
    assert_collector_starts_at_its_goroutine(&stacks);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn go_in_a_signal_handler_on_top_of_its_collector() {
    require!(Need::Recording, Need::Perf, Need::Tool("go"));
    let sources = ["stacks/tour.go", "stacks/tour_signals.go"];
    let stacks = go(&Scratch::new(), &[], &sources, "-F 4999 ./tour 1000");
    let is_in_handler = |it: &Sample| it.folded().contains(";runtime.sigtramp");
    stacks.assert_whole(0.2, |it| is_draining(it) && is_in_handler(it));
    assert_collector_starts_at_its_goroutine(&stacks);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn go_skips_no_caller_at_any_instruction_of_a_stack_switch() {
    require!(Need::Recording, Need::Perf, Need::Tool("go"));
    for go in Go::all() {
        let dir = Scratch::new();
        let sources = ["stacks/tour.go", "stacks/tour_callers.go"];
        go.build(&dir.join("tour"), &[], &sources);
        record(&dir, ["-F", "4999", "./tour", "300"]);
        let found = Stacks::read(&dir).ending_in("systemstack", |it| Some(it));
        let traced = found.iter().filter(|it| it.contains("main.trace"));
        let callers: Vec<_> = traced.flat_map(|it| it.rsplit(';').nth(1)).collect();
        let skips = |it: &&str| ["main.trace", "runtime.Callers"].contains(it);
        let is_right = callers.contains(&"runtime.callers") && !callers.iter().any(skips);
        assert!(is_right, "{found:#?}");
    }
}

#[test]
fn go_calling_c_in_a_position_independent_program() {
    require!(
        Need::Recording,
        Need::Perf,
        Need::Tool("go"),
        Need::Tool("gcc")
    );
    let stacks = go(
        &Scratch::new(),
        &["-buildmode=pie"],
        &["stacks/tour.go", "stacks/tour_cgo.go"],
        "./tour 300",
    );
    let expected = [IN_GO[0], IN_GO[1], "main.main;main.viaC;spin_in_c"];
    assert_stacks(&stacks.ending_in("spin", own_go_function), &expected);
    stacks.assert_whole(0.01, |_| true);
}

#[test]
fn node() {
    require!(Need::Recording, Need::Perf, Need::Tool("node"));
    let dir = Scratch::new();
    let script = fixture("stacks/tour.js");
    let flags = [
        "node",
        "--perf-basic-prof",
        "--interpreted-frames-native-stack",
        "--no-turbo-inlining",
    ];
    record(
        &dir,
        flags.into_iter().chain([script.to_str().unwrap(), "600"]),
    );
    let stacks = read_with_jit_names(&dir);
    // Such as `JS:*spin /dir/tour.js:5:14`.
    let found = stacks.ending_in("spin", |name| {
        let (function, place) = name.split_once(' ')?;
        let function = function.rsplit([':', '*', '~', '^', '+']).next()?;
        (place.contains("tour.js") && !function.is_empty()).then_some(function)
    });
    assert_stacks(&found, &["outer;each;spin"]);
    stacks.assert_whole(0.01, |_| true);
}

#[test]
fn java_by_frame_pointers_and_a_perf_map() {
    require!(Need::Recording, Need::Perf, Need::Tool("javac"));
    let dir = Scratch::new();
    dir.command("javac")
        .args(["-d", "."])
        .arg(fixture("stacks/Tour.java"))
        .run()
        .success();
    // Each method is compiled once, so that the map at exit names every frame.
    let java = "java -XX:+PreserveFramePointer -XX:-Inline -Xbatch -XX:-TieredCompilation \
        -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit Tour 600";
    let mut prec = dir.command(env!("CARGO_BIN_EXE_prec"));
    prec.args(["record", "-q", "--no-runtimes", "--"]);
    prec.args(java.split_whitespace()).run().success();
    let stacks = read_with_jit_names(&dir);
    // Such as `int Tour.spin(int)`.
    let mut found = stacks.ending_in("spin", |name| {
        let (method, _) = name.split_once(" Tour.")?.1.split_once('(')?;
        Some(method).filter(|&method| method != "main")
    });
    // Callers are compiled after `spin`, and until then are named as the interpreter.
    let warming = ["spin", "middle;spin"];
    found.retain(|stack| !warming.contains(&stack.as_str()));
    assert_stacks(&found, &["outer;middle;spin"]);
    let stacks_of_spin = stacks.0.iter().map(|(sample, _)| sample.user_stack());
    for stack in
        stacks_of_spin.filter(|stack| stack.last().is_some_and(|last| last.contains("Tour.spin")))
    {
        let java = stack
            .iter()
            .filter(|name| name.contains("Tour.") || **name == "Interpreter");
        assert_eq!(java.count(), 4, "{stack:?}");
    }
    stacks.assert_whole(0.01, |_| true);
}

/// Reads the recording, and then removes the map that the runtime left in /tmp for perf.
fn read_with_jit_names(dir: &Scratch) -> Stacks {
    let stacks = Stacks::read(dir);
    let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", stacks.0[0].0.pid));
    stacks
}
