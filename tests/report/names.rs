//! Names in recordings of real programs.

use std::collections::BTreeMap;
use std::fs;

use prec_testkit::{Need, Perf, Run, Scratch, corpus, require, wait_until};

use crate::other_builds::kallsyms_with_an_alias;
use crate::{Folded, PREC, perf_record, prec};

/// Self counts by binary and function, with all code that has no name as `?`.
type Counts = BTreeMap<(String, String), u64>;

fn count(counts: &mut Counts, samples: &str, binary: &str, name: &str) {
    let name = if name.contains("0x") {
        "?"
    } else if name == "_init" {
        // perf stretches this symbol, which has no size, over the PLT that follows it.
        "stub"
    } else {
        name.split('@').next().unwrap()
    };
    *counts.entry((binary.into(), name.into())).or_default() +=
        samples.replace(',', "").parse::<u64>().unwrap();
}

fn assert_same_self_counts(dir: &Scratch) {
    let arguments = "report --stdio -q --no-children --no-inline -g none -F sample,dso,sym";
    let (mut theirs, mut ours) = (Counts::new(), Counts::new());
    for line in dir.perf(&Perf::installed(), arguments.split(' ')).lines() {
        if let [samples, binary, _, name] = line.split_whitespace().collect::<Vec<_>>()[..] {
            // perf 6.1 pairs PLT stubs with names by position, which is wrong in libc.
            count(
                &mut theirs,
                samples,
                binary,
                if name.ends_with("@plt") { "stub" } else { name },
            );
        }
    }
    let text = prec(dir, "report --top 10000").success().stdout;
    let table = text.split("\n\n").nth(1).unwrap();
    for line in table.lines().skip(2) {
        let words: Vec<_> = line.split_whitespace().collect();
        count(
            &mut ours,
            words[1],
            words[5],
            if words[4].ends_with("plt") {
                "stub"
            } else {
                words[4]
            },
        );
    }
    assert!(ours[&("shares".into(), "heavy".into())] > 20, "{text}");
    assert_eq!(ours, theirs);
}

#[test]
fn self_counts_equal_perfs() {
    require!(Need::Perf, Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    dir.compile("gcc", "report/shares.c", &["-O1", "-g", "-pthread"]);
    for call_graph in ["", "--call-graph dwarf"] {
        perf_record(&dir, &format!("-e cpu-clock {call_graph} ./shares"));
        assert_same_self_counts(&dir);
    }
    prec(&dir, "record -- ./shares").success();
    assert_same_self_counts(&dir);
}

#[test]
fn perfs_dumps_are_unwound_and_show_inlined_frames_and_lines() {
    require!(
        Need::Perf,
        Need::Recording,
        Need::Tool("g++"),
        Need::Tool("rustc")
    );
    let dir = Scratch::new();
    dir.compile("g++", "report/inlined.cpp", &["-O2", "-g"]);
    perf_record(&dir, "-e cpu-clock:u --call-graph dwarf ./inlined");
    Folded::of(&dir, "").assert_share(
        ";main;shapes::Grid<long>::sum;shapes::Grid<long>::row;shapes::mix<long>",
        0.5,
    );
    Folded::of(&dir, "--lines").assert_share(
        "sum (inlined.cpp:21);shapes::Grid<long>::row (inlined.cpp:17);",
        0.5,
    );
    assert_eq!(Folded::of(&dir, "--no-inline").with("mix"), 0);

    dir.compile("rustc", "report/inlined.rs", &["-O", "-g"]);
    let pipeline = format!(
        "perf record -q --no-bpf-event -F999 -e cpu-clock:u --call-graph dwarf -o - ./inlined | {PREC} report -i - --format folded"
    );
    let piped = Folded::parse(
        &dir.command("sh")
            .args(["-c", &pipeline])
            .run()
            .success()
            .stdout,
    );
    piped.assert_share(";inlined::main;inlined::checksum;", 0.5);
    piped.assert_share(";inlined::mix", 0.5);
}

#[test]
fn another_build_gives_offsets_and_advice_but_no_names() {
    require!(Need::Perf, Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = dir.compile("gcc", "report/shares.c", &["-O1", "-pthread"]);
    perf_record(&dir, "-e cpu-clock:u --no-buildid-cache ./shares");
    let named = Folded::of(&dir, "").with("heavy");
    dir.write("kept/shares", fs::read(program).unwrap());
    dir.compile(
        "gcc",
        "report/shares.c",
        &["-O2", "-pthread", "-Dheavy=wrong"],
    );

    let report = prec(&dir, "report --format folded")
        .success()
        .says("another build")
        .says("--symfs");
    let folded = Folded::parse(&report.stdout);
    assert_eq!(folded.with("wrong") + folded.with("light"), 0);
    assert!(folded.with("shares;shares+0x") > named && named > 20);
    assert_eq!(Folded::of(&dir, "--symfs kept").with("heavy"), named);
}

#[test]
fn another_kernel_gives_no_names_unless_its_symbols_are_given() {
    require!(Need::Perf, Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    dir.compile("gcc", "report/shares.c", &["-O1", "-pthread"]);
    perf_record(&dir, "-e cpu-clock:k -g --no-buildid-cache ./shares");
    let named = Folded::of(&dir, "");
    assert!(named.total() > 0 && named.with("[kernel.kallsyms]+") == 0);

    let id = prec_symbols::kernel_build_id().unwrap();
    let mut bytes = fs::read(dir.join("perf.data")).unwrap();
    let at = bytes
        .windows(id.as_bytes().len())
        .rposition(|window| window == id.as_bytes());
    bytes[at.unwrap()] ^= 1;
    dir.write("perf.data", bytes);
    let report = prec(&dir, "report --format folded")
        .success()
        .says("not the running kernel")
        .says("--kallsyms");
    assert_eq!(
        Folded::parse(&report.stdout).with("[kernel.kallsyms]+0x"),
        named.total()
    );
    let ours = prec(&dir, "report --format folded --kallsyms /proc/kallsyms").success();
    assert_eq!(ours.says("the running kernel's").stdout, report.stdout);
    dir.write("theirs", kallsyms_with_an_alias());
    assert_eq!(Folded::of(&dir, "--kallsyms theirs").0, named.0);
}

#[test]
fn debuginfod_serves_a_binary_that_is_gone() {
    require!(
        Need::Perf,
        Need::Root,
        Need::Tool("g++"),
        Need::Tool("debuginfod"),
        Need::Tool("curl"),
        Need::Tool("ip")
    );
    let dir = Scratch::new();
    let program = dir.compile("g++", "report/inlined.cpp", &["-O2", "-g"]);
    perf_record(
        &dir,
        "-e cpu-clock:u --call-graph dwarf --no-buildid-cache ./inlined",
    );
    let expected =
        Folded::of(&dir, "").with("main;shapes::Grid<long>::sum;shapes::Grid<long>::row");
    fs::create_dir(dir.join("served")).unwrap();
    fs::rename(program, dir.join("served/inlined")).unwrap();
    assert_eq!(Folded::of(&dir, "").with("shapes"), 0);

    // The server listens on every interface, so it gets a network that has only loopback.
    const URL: &str = "http://127.0.0.1:8002";
    let serve = "ip link set lo up && exec debuginfod -F -d :memory: -p 8002 served";
    let server = dir
        .command("unshare")
        .args(["--net", "sh", "-c", serve])
        .start();
    server.wait_for("started http server");
    let beside_server = |program| {
        let mut command = dir.command("nsenter");
        command
            .args(["--net", "--target", &server.pid().to_string(), program])
            .env("no_proxy", "*");
        command
    };
    let metrics = || {
        beside_server("curl")
            .args(["-qs", &format!("{URL}/metrics")])
            .run()
            .stdout
    };
    wait_until("the server has indexed the file", || {
        metrics().contains("found_executable_total{source=\"files\"} 1")
    });
    let report = || {
        let mut prec = beside_server(PREC);
        prec.env("DEBUGINFOD_URLS", URL)
            .env_remove("DEBUGINFOD_CACHE_PATH");
        let outcome = prec.args(["report", "--format", "folded"]).run().success();
        assert!(
            !outcome.stderr.contains("Downloads from"),
            "{}",
            outcome.stderr
        );
        Folded::parse(&outcome.stdout).with("main;shapes::Grid<long>::sum;shapes::Grid<long>::row")
    };
    assert!(expected > 20);
    assert_eq!(report(), expected);
    let requests = || server.stderr().matches("GET /buildid").count();
    let before = requests();
    assert_eq!(
        (report(), requests()),
        (expected, before),
        "hits and misses are both cached"
    );
}

#[test]
fn other_peoples_recordings_are_reported_in_every_format() {
    require!(Need::Corpus);
    let dir = Scratch::new();
    let table = fs::read_to_string(corpus().join("expected.tsv")).unwrap();
    for name in table
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split('\t').next())
    {
        let path = corpus().join(name);
        for format in ["text", "svg", "pprof", "firefox"]
            .into_iter()
            .filter(|_| path.is_file())
        {
            let report = dir
                .command(PREC)
                .args(["report", "--format", format, "-i"])
                .arg(&path)
                .run()
                .success();
            assert!(!report.bytes.is_empty(), "{name} as {format}");
        }
    }
}
