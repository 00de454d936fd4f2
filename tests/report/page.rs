//! The page, in Chromium. The scripts in `page/` drive it.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::Duration;

use base64::Engine;
use prec_format::misc;
use prec_testkit::{Need, Run, Scratch, project, require};

use crate::formats::{AS_TEXT, hostile_names};
use crate::limits::branching;
use crate::made_up::{MadeUp, PID, WHOLE, two_threads};
use crate::{PREC, build_shop, node_modules, perf_record, prec};

fn has_browser() -> bool {
    let driver = node_modules() + "/playwright-core";
    [
        Need::Tool("chromium"),
        Need::Tool("node"),
        Need::File(&driver),
    ]
    .iter()
    .all(|it| it.is_met_or_skip())
}

#[track_caller]
fn drive(dir: &Scratch, script: &str, arguments: &[&str]) -> String {
    let mut node = dir.command("node");
    node.env("NODE_PATH", node_modules()).env("PREC", PREC);
    node.arg(project().join("tests/report/page").join(script))
        .args(arguments);
    node.start()
        .wait_within(Duration::from_secs(300))
        .success()
        .stdout
}

/// Makes a page of each recording, and compares it with text in `rounds` ranges of each view.
#[track_caller]
fn assert_same_as_text(dir: &Scratch, rounds: &str, recordings: &[&str]) {
    let pages: Vec<_> = (0..recordings.len())
        .map(|it| format!("{it}.html"))
        .collect();
    for (recording, page) in recordings.iter().zip(&pages) {
        prec(dir, &format!("report {recording} -o {page}")).success();
    }
    let arguments = Vec::from_iter([rounds].into_iter().chain(pages.iter().map(String::as_str)));
    let rows: usize = drive(dir, "numbers.mjs", &arguments)
        .trim()
        .parse()
        .unwrap();
    assert!(rows > 10 * pages.len(), "only {rows} rows were compared");
}

/// The page's data, unpacked.
fn contents(dir: &Scratch, page: &str) -> String {
    let page = fs::read_to_string(dir.join(page)).unwrap();
    let block = page
        .split_once("octet-stream\">")
        .unwrap()
        .1
        .split_once('<')
        .unwrap()
        .0;
    let (packed, mut bytes) = (
        base64::engine::general_purpose::STANDARD
            .decode(block)
            .unwrap(),
        Vec::new(),
    );
    flate2::read::GzDecoder::new(&packed[..])
        .read_to_end(&mut bytes)
        .unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}

#[test]
fn it_answers_by_mouse_and_by_keyboard_with_the_numbers_of_text() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    build_shop(&dir, "");
    prec(&dir, "record --off-cpu -- ./shop 250").success();
    if has_browser() {
        assert_same_as_text(&dir, "2", &["perf.data"]);
        drive(&dir, "use.mjs", &["0.html"]);
    }
}

#[test]
fn its_numbers_are_those_of_text_in_a_storm_and_under_filters_and_for_perf() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    dir.compile("gcc", "programs/pingpong.c", &["-O2"]);
    prec(&dir, "record --off-cpu -o storm.data -- ./pingpong 30000").success();
    build_shop(&dir, "");
    perf_record(&dir, "-g -o perfs.data ./shop 30");
    two_threads(&dir);
    if has_browser() {
        assert_same_as_text(
            &dir,
            "2",
            &[
                "storm.data",
                "perfs.data",
                "storm.data -C 0",
                "--symfs . --ignore parse --hide save",
            ],
        );
    }
}

#[test]
fn a_comparison_has_the_rows_of_text() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    for flags in ["", "-DEXTRA=140 -DNAP=1000"] {
        build_shop(&dir, flags);
        prec(&dir, "record --off-cpu -e cpu-clock -- ./shop 100").success();
    }
    if has_browser() {
        drive(&dir, "changes.mjs", &[]);
    }
}

#[test]
fn names_and_source_stay_text_and_an_empty_page_says_why() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    hostile_names(&dir);
    prec(&dir, "report --symfs . -o names.html").success();
    MadeUp::new(&dir, None).finish("true");
    prec(&dir, "report -o empty.html").success();
    let source = fs::read_to_string(prec_testkit::fixture("report/shop.c")).unwrap();
    dir.write(
        "shop.c",
        source.replace("the first loop", "</script><img src=x onerror=alert(1)>"),
    );
    build_shop(&dir, "");
    prec(&dir, "record -o source.html -- ./shop 30 0")
        .success()
        .says("holds lines of 1 source file");
    if has_browser() {
        drive(&dir, "text.mjs", &[AS_TEXT]);
    }
}

#[test]
fn debug_information_pulls_in_no_unrelated_file() {
    require!(Need::Recording, Need::Tool("gcc"));
    let (dir, elsewhere) = (Scratch::new(), Scratch::new());
    let secret = |name: &str, function: &str| {
        let path = elsewhere.write(name, format!("{function} SECRET\n").repeat(9));
        path.display().to_string()
    };
    let link = elsewhere.join("link.c");
    symlink(secret("passwords", "linked"), &link).unwrap();
    let fifo = elsewhere.join("fifo.c");
    dir.command("mkfifo").arg(&fifo).run().success();
    let places = [
        ("plain", secret("shadow", "plain")),
        ("linked", link.display().to_string()),
        ("other", secret("other.c", "another_project")),
        ("private", secret("own/settings.py", "private")),
        ("piped", fifo.display().to_string()),
    ];
    fs::set_permissions(elsewhere.join("own"), PermissionsExt::from_mode(0o700)).unwrap();
    let function = |(name, path): &(&str, String)| {
        format!(
            "#line 3 \"{path}\"\nvoid {name}(void) {{ for (volatile int i = 0; i < 50000000; i++); }}\n"
        )
    };
    let main = "void plain(void), linked(void), other(void), private(void), piped(void);\n\
        int main(void) { plain(); linked(); other(); private(); piped(); } // WANTED\n";
    dir.write(
        "app.c",
        main.to_owned() + &String::from_iter(places.iter().map(function)),
    );
    dir.command("gcc")
        .args(["-g", "app.c", "-o", "app"])
        .run()
        .success();
    prec(&dir, "record -- ./app").success();

    let page = |arguments: &str| {
        let outcome = prec(&dir, &format!("report -o page.html {arguments}")).success();
        let data = contents(&dir, "page.html");
        (["WANTED", "SECRET"].map(|it| data.contains(it)), outcome)
    };
    let (found, outcome) = page("");
    assert_eq!(found, [true, false]);
    outcome.says("lacks 1 source file outside the current project");
    assert_eq!(page("--no-source").0, [false, false]);
    assert_eq!(
        page(&format!("--source-dir {}", elsewhere.join("own").display())).0,
        [true, true]
    );
    // Another project's file has a `main` too.
    let ours = fs::read_to_string(dir.join("app.c")).unwrap();
    dir.write("two.c", "void crunch(void) { for (volatile int i = 0; i < 50000000; i++); }\nint main(void) { crunch(); }");
    dir.command("gcc")
        .args(["-g", "two.c", "-o", "two"])
        .run()
        .success();
    prec(&dir, "record -- ./two").success();
    dir.write("two.c", ours.replace("WANTED", "SECRET"));
    assert_eq!(page("").0, [false, false]);
    prec(&dir, "record --no-source -o page.html -- ./app").success();
    assert!(!contents(&dir, "page.html").contains("WANTED"));
}

#[test]
fn beyond_its_size_it_coarsens_and_says_so_and_keeps_its_sums() {
    let dir = Scratch::new();
    branching(&dir, 400, 1500);
    prec(&dir, "report --symfs . -o deep.html")
        .success()
        .says("A page holds 500,000 frames");
    let mut file = MadeUp::new(&dir, None);
    // The thread runs in every second millisecond, and is sampled in one of a hundred.
    for ms in (0..2_520_000).step_by(2) {
        file.switch(PID, ms, 0);
        if ms % 100 == 0 {
            file.run(
                PID,
                ms..ms + 1,
                &["main", if ms < 1_000_000 { "early" } else { "late" }],
                WHOLE,
            );
        }
        file.switch(PID, ms + 1, misc::SWITCH_OUT);
    }
    file.finish("app");
    prec(&dir, "report --symfs . -o long.html")
        .success()
        .says("ranges move in steps of 200.0 ms");
    if has_browser() {
        drive(&dir, "coarse.mjs", &[]);
    }
}
