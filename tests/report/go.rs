//! Go's names in reports, and the pprof file as input to its compiler.

use prec_testkit::{Go, Need, Outcome, Run, Scratch, fixture, require};

use crate::{Folded, prec};

const SOURCE: &str = "report/stripped.go";

/// Compiles the fixture as `go build -pgo` does, which would also compile the runtime again.
fn compile(go: &Go, dir: &Scratch, profile: Option<&str>) -> Outcome {
    let mut compile = go.command();
    compile.args(["tool", "compile", "-p", "main", "-m", "-o", "main.o"]);
    compile.args(profile.map(|name| format!("-pgoprofile={name}")));
    compile.arg(fixture(SOURCE)).current_dir(dir.path()).run()
}

#[test]
fn a_profile_of_a_stripped_or_full_program_guides_the_compiler() {
    require!(Need::Recording);
    let dir = Scratch::new();
    for go in Go::all() {
        for flags in [&["-ldflags=-s -w"][..], &[]] {
            go.build(&dir.join("app"), flags, &[SOURCE]);
            prec(&dir, "record -e cpu-clock:u -- ./app").success();
            let folded = Folded::of(&dir, "--lines");
            let stack = ";main.main (stripped.go:42);main.outer (stripped.go:37);main.middle (stripped.go:31);";
            folded.assert_share(stack, 0.7);
            folded.assert_share(";main.mixer.mix (stripped.go:", 0.5);
            if go.minor_version() < 21 {
                continue;
            }
            prec(&dir, "report -o cpu.pb.gz").success();
            let guided = compile(&go, &dir, Some("cpu.pb.gz")).success().stdout;
            let plain = compile(&go, &dir, None).success().stdout;
            for decision in ["PGO devirtualizing", "inlining call to mixer.mix"] {
                let is_made = |it: &str| it.contains(".go:31:") && it.contains(decision);
                assert!(guided.lines().any(is_made), "{go:?}: {guided}");
                assert!(!plain.lines().any(is_made), "{go:?}: {plain}");
            }
        }
    }
}

#[test]
fn the_compiler_refuses_time_that_is_not_cpu_time() {
    require!(Need::Root);
    let dir = Scratch::new();
    for go in Go::all().iter().filter(|go| go.minor_version() >= 21) {
        go.build(&dir.join("app"), &[], &[SOURCE]);
        prec(&dir, "record --off-cpu -- ./app").success();
        for view in ["wall", "off-cpu", "cpu"] {
            prec(&dir, &format!("report --view {view} -o out.pb.gz")).success();
            let outcome = compile(go, &dir, Some("out.pb.gz"));
            let text = outcome.stdout + &outcome.stderr;
            let expected = match view {
                "cpu" => "PGO devirtualizing",
                _ => "does not contain a sample index",
            };
            assert!(text.contains(expected), "{view}: {text}");
        }
    }
}

#[test]
fn a_callback_on_a_thread_of_c_is_cut_and_one_below_go_is_whole() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    for go in Go::all() {
        go.build(&dir.join("app"), &[], &["report/callback.go"]);
        prec(&dir, "record -e cpu-clock:u -- ./app").success();
        let folded = Folded::of(&dir, "");
        for (callback, is_whole) in [("fromGoroutine", true), ("fromThread", false)] {
            let leaf = format!(";main.{callback};main.spin");
            assert!(folded.with(&leaf) > 0, "{:#?}", folded.0);
            for stack in folded.0.keys().filter(|it| it.ends_with(&leaf)) {
                assert_eq!(stack.contains(";runtime.goexit;"), is_whole, "{stack}");
                assert_eq!(stack.contains(";main.main;"), is_whole, "{stack}");
            }
        }
        let text = prec(&dir, "report").success().stdout;
        assert!(text.contains("no unwind information"), "{text}");
    }
}

#[test]
fn tables_of_an_unknown_version_give_one_note() {
    require!(Need::Recording);
    let (dir, go) = (Scratch::new(), &Go::all()[0]);
    let app = dir.join("app");
    go.build(&app, &["-ldflags=-s -w -B 0x0123456789abcdef"], &[SOURCE]);
    prec(&dir, "record -e cpu-clock:u -- ./app").success();
    let mut bytes = std::fs::read(&app).unwrap();
    for at in (0..bytes.len()).step_by(8) {
        if let [magic @ (0xf0 | 0xf1), 0xff, 0xff, 0xff, 0, 0, ..] = &mut bytes[at..] {
            *magic = 0xf7;
        }
    }
    dir.write("app", bytes);
    let text = prec(&dir, "report --format folded").success().stderr;
    let notes = Vec::from_iter(text.lines().filter(|it| it.contains("/app")));
    assert!(
        matches!(notes[..], [note] if note.contains("Names are missing") && note.contains("Go tables")),
        "{text}"
    );
}

#[test]
fn the_flame_graph_has_a_colour_for_go() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    let sources = ["stacks/tour.go", "stacks/tour_cgo.go"];
    Go::all()[0].build(&dir.join("app"), &[], &sources);
    prec(&dir, "record -e cpu-clock:u -- ./app 100").success();
    let svg = prec(&dir, "report --format svg").success().stdout;
    assert!(svg.contains(">Go</text>"));
    let is_pink = |name: &str| {
        let frame = svg
            .lines()
            .find(|it| it.contains(&format!("<title>{name} ")));
        let (_, fill) = frame.and_then(|it| it.split_once("fill=\"#")).expect(&svg);
        fill[2..4] < fill[4..6] && fill[4..6] < fill[..2]
    };
    assert!(is_pink("main.viaC") && !is_pink("spin_in_c"));
}
