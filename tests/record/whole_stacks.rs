//! Whole stacks in a small file that perf opens.

use std::collections::HashMap;
use std::fs;

use prec_format::{Record, StackEnd, StackNote};
use prec_testkit::{Need, Perf, Run, Scratch, fixture, require};

use crate::{build, ending_in, for_each_record, from_main, record, samples, unwind_dumps};

#[test]
fn a_compiler_and_python_have_whole_stacks_in_a_twentieth_of_perfs_file() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Cpus(2),
        Need::Tool("taskset"),
        Need::Tool("g++"),
        Need::File("/usr/bin/python3")
    );
    let dir = Scratch::alone();
    let (heavy, pywork) = (fixture("programs/heavy.cpp"), fixture("programs/pywork.py"));
    let work = format!(
        "/usr/bin/python3 {} 100000 & g++ -O2 -c {}; kill $!",
        pywork.display(),
        heavy.display()
    );
    // perf records the same seconds, so the two files hold the same work.
    // Idle CPUs would add the same few bytes to both, so only two busy ones are recorded.
    let mut both = record(&dir, &["-a", "-C", "0,1", "--", "taskset", "-c", "0,1"]);
    both.args(["perf", "record", "-q", "-N", "-a", "-C", "0,1", "-F", "999"]);
    both.args([
        "--switch-events",
        "-k",
        "monotonic",
        "--call-graph",
        "dwarf",
        "-o",
        "perfs.data",
        "--",
        "sh",
        "-c",
        &work,
    ]);
    both.run().success().says("Lost: nothing").says("whole");

    let perf = Perf::installed();
    assert!(
        dir.perf(&perf, ["report", "--stdio", "-g", "none"])
            .contains("Total Lost Samples: 0")
    );
    let script = dir.perf(&perf, ["script", "--show-switch-events", "-G"]);
    assert!(script.contains("PERF_RECORD_SWITCH_CPU_WIDE OUT"));
    let header = dir.perf(&perf, ["report", "--header-only"]);
    for line in [
        "hostname",
        "os release",
        "arch",
        "nrcpus online",
        "cmdline",
        "time of first sample",
    ] {
        assert!(
            header.contains(&format!("# {line}")),
            "{line} is not in {header}"
        );
    }
    let build_ids = dir.perf(&perf, ["buildid-list"]);
    assert!(
        build_ids.contains("cc1plus") && build_ids.contains("[kernel.kallsyms]"),
        "{build_ids}"
    );

    let all = samples(&dir);
    for program in ["cc1plus", "python3"] {
        let stacks: Vec<_> = all
            .iter()
            .filter(|it| it.comm == program)
            .map(|it| it.user_stack())
            .filter(|it| !it.is_empty())
            .collect();
        let whole = stacks
            .iter()
            .filter(|it| it[0] == "_start" || it[0] == "_dl_start_user")
            .count();
        assert!(
            stacks.len() > 500 && whole * 1000 >= stacks.len() * 995,
            "{program}: {whole} of {}",
            stacks.len()
        );
        assert!(
            all.iter()
                .any(|it| it.comm == program && it.has("do_syscall_64")
                    || cfg!(not(target_arch = "x86_64")))
        );
    }
    // prec also recorded perf's start and end, which are not in perf's file.
    let mut times = Vec::new();
    for_each_record(&dir.join("perfs.data"), |_, record| {
        if let Record::Sample(sample) = record {
            times.push(sample.time);
        }
    });
    let shared = *times.iter().min().unwrap()..=*times.iter().max().unwrap();
    let [mut ours, theirs] =
        ["perf.data", "perfs.data"].map(|name| fs::metadata(dir.join(name)).unwrap().len());
    for_each_record(&dir.join("perf.data"), |raw, record| match record {
        Record::Sample(it) if !shared.contains(&it.time) => ours -= raw.bytes.len() as u64,
        Record::Switch(it) if !shared.contains(&it.trailer.time) => ours -= raw.bytes.len() as u64,
        _ => {}
    });
    println!("{ours} bytes against {theirs}");
    assert!(ours * 20 <= theirs, "{ours} bytes against {theirs}");
}

fn deep_40(side: &str) -> Option<String> {
    Some(format!("main;{side};{}spin_{side}", "descend;".repeat(41)))
}

#[test]
fn deep_40_has_exactly_its_stack_in_every_perf() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    record(&dir, &["--"])
        .arg(build(&dir, "programs/deep.c"))
        .arg("40")
        .run()
        .success();
    for perf in Perf::all() {
        let all = dir.samples(&perf, "perf.data");
        for side in ["left", "right"] {
            for sample in ending_in(&all, &format!("spin_{side}")) {
                assert_eq!(from_main(sample), deep_40(side));
            }
        }
    }
}

#[test]
fn perf_unwinds_kept_dumps_to_the_same_stacks_and_gets_no_padding() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    let deep = build(&dir, "programs/deep.c");
    record(
        &dir,
        &["--no-unwind", "-F", "299", "-o", "dumps.data", "--"],
    )
    .arg(deep)
    .arg("40")
    .run()
    .success();
    unwind_dumps(&dir);
    let ours = samples(&dir);
    let theirs = dir.samples_with(&Perf::installed(), "dumps.data", &["--no-inline"]);
    assert_eq!(ours.len(), theirs.len());
    let by_time: HashMap<_, _> = theirs.iter().map(|it| (it.time, it)).collect();
    for sample in ending_in(&ours, "spin_left") {
        assert_eq!(from_main(sample), deep_40("left"));
        let places = |it: &prec_testkit::Sample| {
            it.frames
                .iter()
                .map(|it| (it.symbol.clone(), it.offset))
                .collect::<Vec<_>>()
        };
        assert_eq!(places(sample), places(by_time[&sample.time]));
    }

    let mut dumps = 0;
    for_each_record(&dir.join("dumps.data"), |raw, record| {
        if let Record::Sample(sample) = record
            && !sample.stack_user.is_empty()
        {
            // The dump is the last field but for its length.
            let end = sample.stack_user.as_ptr_range().end.addr() - raw.bytes.as_ptr().addr();
            let padding = &raw.bytes[end..raw.bytes.len() - 8];
            assert!(
                padding.len() < 8 && padding.iter().all(|&byte| byte == 0),
                "{padding:?}"
            );
            dumps += 1;
        }
    });
    assert!(dumps >= 40);
}

#[test]
fn a_short_dump_is_cut_and_says_so() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    let mut command = record(
        &dir,
        &["--call-graph", "dwarf,8192", "--no-deep-stacks", "--"],
    );
    command
        .arg(build(&dir, "programs/deep.c"))
        .run()
        .success()
        .says("cut: out of stack bytes");
    let in_spin = ending_in(&samples(&dir), "spin_left")
        .iter()
        .inspect(|it| assert!(!it.has("main")))
        .count();
    let mut cut = 0;
    for_each_record(&dir.join("perf.data"), |_, record| {
        if let Record::Sample(sample) = record {
            cut +=
                usize::from(StackNote::from_misc(sample.misc).unwrap().end == StackEnd::OutOfStack);
        }
    });
    assert!(cut >= in_spin);
}

#[test]
fn a_storm_of_exits_is_no_error() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let mut command = record(&dir, &["-a", "--off-cpu", "-F", "4999", "--"]);
    let outcome = command
        .arg(build(&dir, "record/life.c"))
        .arg("storm")
        .run()
        .success();
    assert!(
        !outcome.stderr.contains("could not be parsed") && !outcome.stderr.contains("Dropped"),
        "{}",
        outcome.stderr
    );
    let (mut exits, mut reaped, mut idle, mut all) = (0, 0, 0, 0);
    for_each_record(&dir.join("perf.data"), |_, record| match record {
        Record::Exit(_) => exits += 1,
        Record::Sample(_) => all += 1,
        Record::Switch(switch) => {
            reaped += usize::from(switch.trailer.tid == -1);
            idle += usize::from(switch.trailer.tid == 0);
        }
        _ => {}
    });
    assert!(
        exits >= 3000 && reaped + idle > 0,
        "{exits} exits, {reaped} reaped, {idle} idle"
    );
    for perf in Perf::all() {
        dir.perf(&perf, ["script", "--show-switch-events", "-G"]);
        assert_eq!(dir.samples(&perf, "perf.data").len(), all);
    }
}
