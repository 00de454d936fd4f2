//! `prec diff`.

use std::fs;

use prec_testkit::{Need, Run, Scratch, require};

use crate::made_up::{MadeUp, PID, WHOLE};
use crate::{PREC, build_shop, prec, words_of};

const NAMES: &[&str] = &[
    "main.run.func1",
    "main.run.func2",
    "main.run.func3",
    "<genexpr> (m.py:3)",
    "<genexpr> (m.py:4)",
    "main",
    "parse",
    "hash",
    "save",
    "nanosleep",
    "pthread_mutex_lock",
    "read(int)",
    "read(char*)",
    "read",
    "helper (a.c:9)",
    "helper (a.c:12)",
    "helper (b.c:3)",
];

/// Milliseconds in some functions, and then a number of waits of some length in `save`.
fn record(dir: &Scratch, name: &str, running: &[(&str, u64)], waits: Option<(&str, u64, u64)>) {
    let mut file = MadeUp::new(dir, waits.map(|_| 3));
    // Both recordings are named by one map file.
    file.chain(NAMES);
    file.switch(PID, 0, 0);
    let mut now = 0;
    for &(function, length) in running {
        file.run(PID, now..now + length, &["main", function], WHOLE);
        now += length;
    }
    for (call, count, length) in waits.into_iter() {
        for start in (0..count).map(|it| now + it * length) {
            file.wait(PID, start..start + length, &["main", "save", call], false);
        }
    }
    file.finish("app");
    fs::rename(dir.join("perf.data"), dir.join(name)).unwrap();
}

fn diff(dir: &Scratch, arguments: &str) -> prec_testkit::Outcome {
    prec(dir, &format!("diff a b --symfs . {arguments}"))
}

#[test]
fn a_change_beyond_noise_comes_first_and_sets_the_status() {
    let dir = Scratch::new();
    record(&dir, "a", &[("parse", 9000), ("hash", 1000)], None);
    record(
        &dir,
        "b",
        &[("parse", 8700), ("hash", 1250), ("save", 3)],
        None,
    );
    let text = diff(&dir, "").success().stdout;
    let rows: Vec<_> = text
        .lines()
        .skip_while(|it| !it.contains("Of itself"))
        .skip(1)
        .collect();
    assert_eq!(
        words_of(rows[0], "hash").join(" "),
        "+250.0 ms +2.5% +25.0% ±128.8 ms 1.00 s 1.25 s hash [jit]"
    );
    assert_eq!(words_of(rows[1], "parse")[..3], ["~", "-300.0", "ms"]);
    assert_eq!(
        words_of(rows[2], "save")[..5],
        ["~", "+3.0", "ms", "+0.0%", "new"]
    );
    assert_eq!(
        words_of(&diff(&dir, "--share").stdout, "hash")[..3],
        ["+2.56", "pt", "+25.6%"]
    );

    let status = |arguments| diff(&dir, arguments).status.code();
    assert_eq!(
        [
            "--fail-over 2.4",
            "--fail-over 2.6%",
            "--fail-over 0 --ignore hash"
        ]
        .map(status),
        [Some(3), Some(0), Some(0)]
    );
    diff(&dir, "--fail-over 1 -o out.svg")
        .says("hash has grown by 250.0 ms, or 2.5% of the total before");
    prec(&dir, "diff b a --symfs . --fail-over 0").success();
    let script = "set -o pipefail; \"$0\" diff a b --symfs . --fail-over 1 | true";
    assert_eq!(
        dir.command("bash")
            .args(["-c", script, PREC])
            .run()
            .status
            .code(),
        Some(3)
    );

    let folded = diff(&dir, "--format folded").success().stdout;
    assert_eq!(
        folded,
        "main;hash 1000000 1250000\nmain;parse 9000000 8700000\nmain;save 0 3000\n"
    );
    let svg = fs::read_to_string(dir.join("out.svg")).unwrap();
    let fill = |name| {
        words_of(&svg, &format!("<g><title>{name} ("))
            .into_iter()
            .find(|it| it.starts_with("fill="))
            .unwrap()
    };
    assert!(
        fill("hash").starts_with("fill=\"#fa") && fill("parse").starts_with("fill=\"#e4e4e4"),
        "{svg}"
    );
}

#[test]
fn a_slower_machine_is_no_functions_fault() {
    let dir = Scratch::new();
    record(&dir, "a", &[("parse", 6000), ("hash", 4000)], None);
    record(&dir, "b", &[("parse", 7200), ("hash", 4800)], None);
    let text = diff(&dir, "").success().stdout;
    assert!(
        text.contains("(+20.0%), beyond the noise") && text.contains("No one function stands out"),
        "{text}"
    );
    assert_eq!(words_of(&text, "parse")[0], "=");
    diff(&dir, "--fail-over 10")
        .failure()
        .says("the total has grown by 2.00 s");
    diff(&dir, "--fail-over 0 --share").success();
}

#[test]
fn waits_are_compared_by_their_callers_and_kinds() {
    let dir = Scratch::new();
    record(
        &dir,
        "a",
        &[("parse", 500)],
        Some(("pthread_mutex_lock", 50, 10)),
    );
    record(
        &dir,
        "b",
        &[("parse", 500)],
        Some(("pthread_mutex_lock", 50, 13)),
    );
    for view in ["", "--view waits"] {
        let text = diff(&dir, view).success().stdout;
        let row = words_of(&text, " save ");
        assert_eq!(
            [row[0], row[3], row[10]],
            ["+150.0", "+30.0%", "lock"],
            "{text}"
        );
    }
    record(&dir, "b", &[("parse", 500)], None);
    assert!(
        !diff(&dir, "--fail-over 0")
            .success()
            .stdout
            .contains("save")
    );
    diff(&dir, "--view waits")
        .failure()
        .says("record with --off-cpu");
}

#[test]
fn an_idle_thread_is_left_out_under_all_of_its_names() {
    let dir = Scratch::new();
    for name in ["a", "b"] {
        let (mut file, spare) = (MadeUp::new(&dir, Some(3)), PID + 1);
        file.chain(NAMES);
        file.name_thread(spare, b"app");
        file.wait(spare, 0..2, &["main"], true);
        file.name_thread_at(spare, b"spare", 3);
        file.wait(PID, 0..100, &["main", "parse"], true);
        file.wait(spare, 4..1000, &["main", "save", "nanosleep"], false);
        file.finish("app");
        fs::rename(dir.join("perf.data"), dir.join(name)).unwrap();
    }
    let text = diff(&dir, "--view waits").success().stdout;
    assert!(text.contains("100.0 ms to 100.0 ms"), "{text}");
}

#[test]
fn a_function_is_the_same_when_only_its_label_has_changed() {
    let dir = Scratch::new();
    record(
        &dir,
        "a",
        &[
            ("read", 900),
            ("helper (a.c:9)", 500),
            ("helper (b.c:3)", 200),
        ],
        None,
    );
    record(
        &dir,
        "b",
        &[
            ("read(int)", 899),
            ("read(char*)", 1),
            ("helper (a.c:12)", 500),
            ("helper (b.c:3)", 200),
        ],
        None,
    );
    let folded = diff(&dir, "--format folded").success().stdout;
    assert_eq!(
        folded,
        "main;helper (a.c) 500000 500000\nmain;helper (b.c:3) 200000 200000\nmain;read 900000 900000\n"
    );
}

#[test]
fn a_closure_is_not_taken_for_the_one_that_now_has_its_line_or_number() {
    let dir = Scratch::new();
    record(
        &dir,
        "a",
        &[
            ("<genexpr> (m.py:3)", 800),
            ("main.run.func1", 100),
            ("main.run.func2", 700),
        ],
        None,
    );
    let after = [
        ("<genexpr> (m.py:3)", 1),
        ("<genexpr> (m.py:4)", 799),
        ("main.run.func2", 100),
        ("main.run.func3", 700),
    ];
    record(&dir, "b", &after, None);
    let folded = diff(&dir, "--format folded --fail-over 0").success().stdout;
    assert_eq!(
        folded,
        "main;<genexpr> (m.py) 800000 800000\nmain;main.run.funcN 800000 800000\n"
    );
    let same = prec(&dir, "diff b b --symfs . --format folded")
        .success()
        .stdout;
    assert_eq!(same.lines().count(), 4, "{same}");
}

#[test]
fn a_baseline_without_its_names_makes_no_function_new() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    for flags in ["", "-DEXTRA=1"] {
        build_shop(&dir, flags);
        prec(&dir, "record -N -e cpu-clock -- ./shop 100 0").success();
    }
    let text = prec(&dir, "diff --share --fail-over 20").success().stdout;
    assert!(
        text.contains("Only one side has names in shop") && !text.contains("parse"),
        "{text}"
    );
}

#[test]
fn nothing_to_compare_is_an_error_and_no_pass() {
    let dir = Scratch::new();
    prec(&dir, "diff")
        .failure()
        .says("there is no perf.data.old; name two recordings");
    record(&dir, "a", &[("parse", 900)], None);
    record(&dir, "b", &[], None);
    assert_eq!(
        diff(&dir, "--fail-over 5")
            .says("no samples in b")
            .status
            .code(),
        Some(1)
    );
    record(&dir, "b", &[("parse", 900), ("hash", 200)], None);
    diff(&dir, "--focus hash --fail-over 5")
        .failure()
        .says("hash has grown by 200.0 ms, from nothing");
    diff(&dir, "--focus hash --share")
        .failure()
        .says("no samples in a");
    fs::write(dir.join("b"), &fs::read(dir.join("a")).unwrap()[..20_000]).unwrap();
    assert_eq!(
        diff(&dir, "--fail-over 5")
            .says("cannot judge b, which ends early")
            .status
            .code(),
        Some(1)
    );
    diff(&dir, "-o out.pb.gz")
        .failure()
        .says("cannot hold a comparison");
}

#[test]
fn a_regression_is_found_across_a_rebuild_and_a_change_of_rate() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::alone();
    build_shop(&dir, "");
    prec(&dir, "record -e cpu-clock -- ./shop 300 0").success();
    build_shop(&dir, "-DEXTRA=40");
    prec(&dir, "record -e cpu-clock -F 1999 -- ./shop 300 0").success();
    let text = prec(&dir, "diff --fail-over 15")
        .failure()
        .says("format has grown")
        .stdout;
    let first = text
        .lines()
        .skip_while(|it| !it.contains("Of itself"))
        .nth(1)
        .unwrap();
    assert!(
        first.contains(" format ") && !text.contains("Names are missing in /tmp"),
        "{text}"
    );
}
