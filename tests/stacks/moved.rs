//! Code that was moved onto other memory, and other code that only takes a file's addresses.
#![cfg(target_arch = "x86_64")]

use std::path::PathBuf;

use prec_testkit::{Need, Perf, Run, Scratch, require};

const PREC: &str = env!("CARGO_BIN_EXE_prec");
const STACK: &str = "main;run;outer;spin";

fn build(dir: &Scratch, name: &str, source: &str, flags: &str) -> PathBuf {
    let flags = format!("-O2 -fno-toplevel-reorder -Wl,--build-id {flags} -ldl");
    dir.compile_as(
        name,
        "gcc",
        source,
        &flags.split_whitespace().collect::<Vec<_>>(),
    )
}

fn prec(dir: &Scratch, arguments: &str) -> String {
    let mut command = dir.command(PREC);
    command
        .args(arguments.split_whitespace())
        .run()
        .success()
        .stdout
}

/// The folded stacks of prec's report, with their samples.
fn reported(dir: &Scratch) -> Vec<(String, usize)> {
    let parse = |line: &str| {
        let (stack, count) = line.rsplit_once(' ').unwrap();
        (stack.to_owned(), count.parse().unwrap())
    };
    prec(dir, "report --format folded")
        .lines()
        .map(parse)
        .collect()
}

/// Nearly all of the program's user time is in `spin`.
#[track_caller]
fn assert_named(dir: &Scratch, case: &str, perfs: &[Perf]) {
    let check = |reader: &str, stacks: Vec<(String, usize)>| {
        let sum = |keep: &dyn Fn(&str) -> bool| -> usize {
            stacks.iter().filter(|it| keep(&it.0)).map(|it| it.1).sum()
        };
        let right = sum(&|it| it.contains("_start;") && it.contains(STACK));
        let all = sum(&|_| true);
        assert!(
            right >= 100 && right * 10 >= all * 8,
            "{case} in {reader}: {stacks:#?}"
        );
    };
    check("prec", reported(dir));
    for perf in perfs {
        let samples = dir.samples(perf, "perf.data");
        check("perf", samples.iter().map(|it| (it.folded(), 1)).collect());
    }
}

fn launched(dir: &Scratch, options: &str, words: &str) {
    prec(
        dir,
        &format!("record -q -e cpu-clock:u {options} -- ./moved 300 {words}"),
    );
}

fn attached(dir: &Scratch, options: &str, words: &str) {
    let mut command = dir.command(dir.join("moved"));
    let target = command.arg("100000").args(words.split_whitespace()).start();
    target.wait_until("it has moved", || target.stdout().contains("ready"));
    let arguments = format!("record -q -e cpu-clock:u {options} -p {}", target.pid());
    let recorder = dir.command(PREC).args(arguments.split_whitespace()).start();
    recorder.wait_until("the file is there", || dir.join("perf.data").exists());
    let ticks = || -> u64 {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", target.pid())).unwrap();
        stat.split(' ').nth(13).unwrap().parse().unwrap()
    };
    let goal = ticks() + 30;
    recorder.wait_until("it has run", || ticks() >= goal);
    recorder.signal(rustix::process::Signal::INT);
    recorder.wait().success();
}

/// Each case is the compiler's flags and the program's words.
fn both_ways(options: &str, cases: &[(&str, &str)]) {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    // With dumps, the stacks are those of perf's own unwinder, which older ones get wrong.
    let perfs = match options {
        "" => Perf::all(),
        _ => vec![Perf::installed()],
    };
    for (flags, words) in cases {
        let dir = Scratch::new();
        build(&dir, "moved", "stacks/moved.c", flags);
        if words.contains("lib.so") {
            build(
                &dir,
                "lib.so",
                "stacks/moved.c",
                &format!("{flags} -DLIBRARY -shared -fPIC"),
            );
        }
        attached(&dir, options, words);
        assert_named(&dir, &format!("{flags}, attached to {words}"), &perfs);
        launched(&dir, options, words);
        assert_named(&dir, &format!("{flags}, launched {words}"), &perfs);
    }
}

#[test]
fn a_program_keeps_its_stacks_and_names() {
    both_ways(
        "",
        &[("", ""), ("-no-pie", "fixed slow"), ("-no-pie", "all")],
    );
}

#[test]
fn so_does_a_library_and_a_part_of_a_text() {
    let large = "-DLARGE -Wl,-z,max-page-size=0x200000";
    both_ways(
        "",
        &[
            ("", "fixed ./lib.so"),
            (large, "middle"),
            (large, "middle ./lib.so"),
        ],
    );
}

#[test]
fn so_does_a_copy_in_a_file_even_if_it_has_the_elf_header() {
    both_ways(
        "",
        &[
            ("", "memfd"),
            ("-Wl,-z,noseparate-code", "memfd ./lib.so"),
            ("", "file"),
        ],
    );
}

#[test]
fn so_does_a_recording_of_dumps() {
    both_ways(
        "--no-unwind",
        &[
            ("", ""),
            ("-Wl,-z,noseparate-code", "memfd"),
            ("", "fixed ./lib.so"),
        ],
    );
}

#[test]
fn so_does_a_child_even_if_its_parent_is_gone() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build(&dir, "moved", "stacks/moved.c", "");
    launched(&dir, "", "fork");
    assert_named(&dir, "fork", &Perf::all());
    dir.write("daemon.sh", "./moved 300 daemon | cat");
    prec(&dir, "record -q -e cpu-clock:u -- sh daemon.sh");
    assert_named(&dir, "daemon", &Perf::all());
}

#[test]
fn other_code_at_a_librarys_addresses_does_not_get_its_names() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    build(&dir, "usurper", "stacks/usurper.c", "");
    for (name, step) in [("victim", 3), ("rival", 5)] {
        let flags = format!("-DLIBRARY={name} -DSTEP={step} -shared -fPIC");
        build(&dir, &format!("{name}.so"), "stacks/usurper.c", &flags);
    }
    for way in ["unload", "over", "patch", "other ./rival.so"] {
        prec(
            &dir,
            &format!("record -q -e cpu-clock:u -- ./usurper ./victim.so {way}"),
        );
        let samples = dir.samples(&Perf::installed(), "perf.data");
        let leaves = samples.iter().filter_map(|it| it.frames.first());
        let generated = leaves.filter(|it| it.dso.starts_with("/tmp/perf-"));
        assert!(generated.count() >= 30, "{way}");
        assert!(!samples.iter().any(|it| it.has("victim")), "{way}");
        assert!(
            !reported(&dir).iter().any(|it| it.0.ends_with(";victim")),
            "{way}"
        );
    }
}
