//! Each format, opened by a real reader.

use std::process::Stdio;

use prec_testkit::{Need, Run, Scratch, fixture, require};
use serde_json::Value;

use crate::made_up::{MadeUp, PID, WHOLE, two_threads};
use crate::{Folded, PREC, build_shop, node_modules, prec, words_of};

const HOSTILE: &[u8] = b"]]></script><script>x</script>&amp;\"';\x1b[2J\xff\0 9";
pub const AS_TEXT: &str = r#"]]></script><script>x</script>&amp;"';\x1b[2J\xff\x00 9"#;

pub fn hostile_names(dir: &Scratch) {
    let mut file = MadeUp::new(dir, None);
    file.name_thread(PID, b"a\n<b>;\x1b]0;x\x07");
    file.run(PID, 0..1, &[&b"main"[..], HOSTILE], WHOLE);
    file.run(PID, 1..4, &["main", "other"], WHOLE);
    file.finish("<script>\x1b[31m\n");
}

pub fn pprof(dir: &Scratch, arguments: &str) -> String {
    let mut go = dir.command("go");
    go.env("GOTOOLCHAIN", "local").env("GOPROXY", "off");
    go.args(["tool", "pprof"])
        .args(arguments.split(' '))
        .arg("out.pb.gz")
        .run()
        .success()
        .stdout
}

/// What fixtures/report/browser.html saw in graph.svg.
pub fn browse(dir: &Scratch, search: &str) -> Value {
    std::fs::copy(fixture("report/browser.html"), dir.join("page.html")).unwrap();
    let mut chromium = dir.command("chromium");
    chromium.args([
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--allow-file-access-from-files",
        "--dump-dom",
    ]);
    chromium.args([
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]);
    let page = chromium
        .arg(format!(
            "file://{}#{search}",
            dir.join("page.html").display()
        ))
        .run()
        .success()
        .stdout;
    let result = page
        .split_once(r#"<pre id="result">"#)
        .and_then(|(_, rest)| rest.split_once("</pre>"));
    serde_json::from_str(result.expect(&page).0).expect(&page)
}

#[test]
fn the_flame_graph_zooms_and_searches_in_chromium_and_names_stay_text() {
    require!(Need::Tool("chromium"));
    let dir = Scratch::new();
    hostile_names(&dir);
    prec(&dir, "report --symfs . -o graph.svg")
        .success()
        .says("Wrote graph.svg: 4 samples");
    let seen = browse(&dir, "scr.pt");
    let widths =
        |step: &str| ["main", "other", AS_TEXT].map(|name| seen[step]["widths"][name].as_u64());
    assert_eq!(
        widths("start"),
        [Some(1180), Some(885), Some(295)],
        "{seen}"
    );
    assert_eq!(seen["start"]["scripts"], 1);
    assert_eq!(seen["searched"]["matches"], 1);
    assert_eq!(seen["searched"]["matched"], "Matched: 1 sample, 25.0%");
    assert_eq!(widths("zoomed"), [Some(1180), None, Some(1180)]);
    assert_eq!(seen["reset"], seen["start"]);
}

#[test]
fn hostile_names_are_plain_in_every_format() {
    let dir = Scratch::new();
    hostile_names(&dir);
    let thread = r"a\n<b>:\x1b]0:x\x07";
    Folded::of(&dir, "--symfs .").assert_is(&[
        (&format!("{thread};main;{}", AS_TEXT.replace(';', ":")), 1),
        (&format!("{thread};main;other"), 3),
    ]);
    for format in ["text", "folded", "svg", "firefox", "html"] {
        let report = prec(&dir, &format!("report --symfs . --format {format}")).success();
        let text = String::from_utf8(report.bytes).unwrap() + &report.stderr;
        assert!(
            !text.contains(|c: char| c.is_control() && c != '\n'),
            "{text}"
        );
        assert!(format != "text" || text.contains(AS_TEXT), "{text}");
    }
    let json: Value =
        serde_json::from_str(&prec(&dir, "report --symfs . --format firefox").stdout).unwrap();
    assert!(
        json["threads"][0]["stringArray"]
            .as_array()
            .unwrap()
            .contains(&AS_TEXT.into())
    );

    require!(Need::Tool("go"));
    prec(&dir, "report --symfs . -o out.pb.gz").success();
    assert!(pprof(&dir, "-top").contains(AS_TEXT));
}

#[test]
fn a_flame_graph_with_tiny_shares_and_a_deep_stack_is_well_formed() {
    require!(Need::Tool("python3"));
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    file.run(PID, 0..2200, &["main"], WHOLE);
    file.run(PID, 2200..2201, &[HOSTILE; 8000], WHOLE);
    file.finish("a < b && c");
    prec(&dir, "report --symfs . -o graph.svg").success();
    let last_title = "from xml.etree.ElementTree import parse\n\
        print(*[t.text for t in parse('graph.svg').findall('.//{*}title') if 'script' in t.text][-1:])";
    let title = dir
        .command("python3")
        .args(["-c", last_title])
        .run()
        .success()
        .stdout;
    assert_eq!(title, format!("{AS_TEXT} (1 sample, <0.1%)\n"));
}

#[test]
fn pprof_reads_the_same_totals_and_labels() {
    require!(Need::Tool("go"));
    let dir = Scratch::new();
    two_threads(&dir);
    prec(&dir, "report --symfs . -o out.pb.gz").success();
    let top = pprof(&dir, "-top");
    assert!(
        top.contains("Type: wall") && top.contains("100% of 200ms total"),
        "{top}"
    );
    let main: Vec<_> = top
        .lines()
        .find(|line| line.ends_with(" main"))
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!((main[0], main[3]), ("0", "81ms"));
    for (label, part) in [
        ("thread=helper", "100ms"),
        ("tid=^10$", "100ms"),
        ("process=app", "200ms"),
        ("wait=lock", "30ms"),
        ("inferred=true", "6ms"),
    ] {
        let top = pprof(&dir, &format!("-top -tagfocus={label}"));
        assert!(
            top.contains(&format!("accounting for {part},")),
            "{label}: {top}"
        );
    }
    prec(&dir, "report --symfs . --view cpu -o out.pb.gz").success();
    assert!(pprof(&dir, "-top -sample_index=samples").contains("100% of 42 total"));
    assert!(pprof(&dir, "-top").contains("100% of 42ms total"));
}

#[test]
fn firefox_gets_a_timeline_with_switches_for_each_thread() {
    let dir = Scratch::new();
    two_threads(&dir);
    prec(&dir, "report --symfs . -o out.json.gz").success();
    let json = dir
        .command("gzip")
        .args(["-dc", "out.json.gz"])
        .run()
        .success()
        .stdout;
    let json: Value = serde_json::from_str(&json).unwrap();
    let numbers = |list: &Value| {
        list.as_array()
            .unwrap()
            .iter()
            .map(|n| n.as_f64().unwrap())
            .collect::<Vec<_>>()
    };
    let [main, helper] = &json["threads"].as_array().unwrap()[..] else {
        panic!("{json}")
    };
    assert_eq!([&main["name"], &helper["name"]], ["app", "helper"]);
    for (thread, weight) in [(main, 90.0), (helper, 100.0)] {
        assert_eq!(
            numbers(&thread["samples"]["weight"]).iter().sum::<f64>(),
            weight
        );
        assert_eq!(
            numbers(&thread["samples"]["timeDeltas"])
                .iter()
                .sum::<f64>(),
            100.0
        );
    }
    let markers = &main["markers"];
    assert_eq!(numbers(&markers["startTime"]), [30.0, 70.0, 80.0, 95.0]);
    assert_eq!(numbers(&markers["endTime"]), [50.0, 80.0, 95.0, 100.0]);
    let names: Vec<_> = numbers(&markers["name"])
        .iter()
        .map(|&n| &main["stringArray"][n as usize])
        .collect();
    assert_eq!(names, ["Blocked", "Blocked", "Preempted", "Blocked"]);
}

#[test]
fn the_firefox_profilers_own_reader_has_the_same_samples() {
    let reader = node_modules() + "/.bin/profiler-cli";
    require!(
        Need::Recording,
        Need::Tool("gcc"),
        Need::Tool("node"),
        Need::File(&reader)
    );
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -- ./shop 60").success();
    prec(&dir, "report -o out.json.gz").success();
    // Its daemon leaves the process group, so one shell must live to stop it.
    let script = r#"trap '"$0" stop --all >&2' EXIT; "$0" load out.json.gz >&2
        thread=$("$0" profile info | grep -m1 shop-audit | grep -o 't-[0-9][0-9]*')
        "$0" thread functions --thread "$thread" --json"#;
    let mut shell = dir.command("sh");
    shell
        .env("PROFILER_CLI_SESSION_DIR", dir.join("session"))
        .env("PROFILER_CLI_NO_SYMBOLICATE", "1");
    let json: Value =
        serde_json::from_str(&shell.args(["-c", script, &reader]).run().success().stdout).unwrap();
    let ours = Folded::of(&dir, "--comm shop-audit");
    for name in ["serve", "parse", "hash_order"] {
        let functions = json["functions"].as_array().unwrap();
        let function = functions.iter().find(|it| it["name"] == name).expect(name);
        assert_eq!(
            function["totalSamples"],
            ours.with(&format!(";{name}")),
            "{name}"
        );
    }
}

#[test]
fn pprof_has_lines_without_being_asked() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Tool("go"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record -o out.pb.gz -- ./shop 60 0").success();
    let listing = pprof(&dir, "-list=^parse$");
    assert_ne!(words_of(&listing, "the first loop")[0], ".", "{listing}");
}

#[test]
fn a_closed_pipe_is_a_quiet_exit() {
    let dir = Scratch::new();
    two_threads(&dir);
    for format in ["text", "folded", "svg", "pprof", "firefox", "html"] {
        let (reader, writer) = std::io::pipe().unwrap();
        // A process that another test has forked but not yet started holds the pipe open.
        drop(reader);
        prec_testkit::wait_until("the pipe is closed", || {
            std::io::Write::write(&mut &writer, b"x").is_err()
        });
        let mut report = dir.command(PREC);
        let output = report
            .args(["report", "--format", format])
            .stdout(writer)
            .stderr(Stdio::piped())
            .output()
            .unwrap();
        assert!(
            output.status.success() && output.stderr.is_empty(),
            "{format}: {output:?}"
        );
    }
}

#[test]
fn record_goes_straight_to_a_flame_graph() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    dir.compile("gcc", "report/shares.c", &["-O1", "-pthread"]);
    prec(&dir, "record -o profile.svg -- ./shares").success();
    let svg = std::fs::read_to_string(dir.join("profile.svg")).unwrap();
    assert!(
        svg.starts_with("<?xml") && svg.contains("<title>heavy ("),
        "{svg}"
    );
    let host = rustix::system::uname()
        .nodename()
        .to_string_lossy()
        .into_owned();
    let origin = words_of(&svg, &format!(">{host}, Linux "));
    assert!(
        origin[origin.len() - 3].starts_with("20"),
        "no date in {origin:?}"
    );
}

#[test]
fn a_corrupt_recording_gives_a_report_or_an_error() {
    let dir = Scratch::new();
    two_threads(&dir);
    let whole = std::fs::read(dir.join("perf.data")).unwrap();
    let mut reported = 0;
    // A stride prime to the record sizes comes to every field in turn.
    for (round, at) in (104..whole.len() - 8).step_by(8 * 7).enumerate() {
        let mut bytes = whole.clone();
        bytes[at..at + 8].copy_from_slice(&[u64::MAX, 0, 1 << 63][round % 3].to_ne_bytes());
        dir.write("perf.data", bytes);
        let how = [
            "",
            "--view waits",
            "--format svg --from 0.01",
            "--format pprof",
            "--format firefox",
            "--format html",
            "--callers main --hide save",
        ][round % 7];
        let outcome = prec(&dir, &format!("report --symfs . {how}"));
        assert!(
            matches!(outcome.status.code(), Some(0 | 1)),
            "{at} {how}: {}",
            outcome.stderr
        );
        reported += usize::from(outcome.status.success());
    }
    assert!(reported > 40, "{reported}");
}
