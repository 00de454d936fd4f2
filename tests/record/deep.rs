//! Stacks beyond the kernel's 64 KiB.

use prec_testkit::{Need, Run, Sample, Scratch, require};

use crate::{build, ending_in, from_main, record, samples};

/// Checks that the samples in `leaf` have the right stack or a cut one, and returns the whole share.
fn share_whole(all: &[Sample], leaf: &str, is_right: impl Fn(&str) -> bool) -> f64 {
    let found = ending_in(all, leaf);
    let whole = found
        .iter()
        .filter_map(|it| from_main(it))
        .inspect(|it| assert!(is_right(it), "{it}"));
    whole.count() as f64 / found.len() as f64
}

fn descends(stack: &str, side: &str, depth: usize) -> bool {
    stack == format!("main;{side};{}spin_{side}", "descend;".repeat(depth))
}

#[test]
fn deep_200_is_continued_from_the_live_process() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let deep = build(&dir, "programs/deep.c");
    record(&dir, &["--"])
        .arg(&deep)
        .arg("200")
        .run()
        .success()
        .says("inferred")
        .says("--max-stack 2");
    let all = samples(&dir);
    let [left, right] = ["left", "right"]
        .map(|side| share_whole(&all, &format!("spin_{side}"), |it| descends(it, side, 201)));
    // The share follows the machine's load, so its target is the benchmark's to check.
    assert!(left > 0.5 && right > 0.5, "{left} and {right}");

    let outcome = record(&dir, &["--no-deep-stacks", "--"])
        .arg(&deep)
        .arg("200")
        .run()
        .success();
    outcome.says("cut: out of stack bytes");
    assert_eq!(share_whole(&samples(&dir), "spin_left", |_| false), 0.0);
}

fn beyond(mode: &str) -> Vec<Sample> {
    let dir = Scratch::alone();
    record(&dir, &["--"])
        .arg(build(&dir, "record/beyond.c"))
        .arg(mode)
        .run()
        .success();
    samples(&dir)
}

#[test]
fn a_frame_larger_than_the_dump_is_crossed() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    assert!(share_whole(&beyond("frame"), "spin", |it| it == "main;huge;spin") > 0.5);
}

#[test]
fn an_alternate_signal_stack_leads_back_to_the_threads_own() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let is_right = |it: &str| it.starts_with("main;interrupted;") && it.ends_with(";handler;spin");
    assert!(share_whole(&beyond("altstack"), "spin", is_right) > 0.5);
}

#[test]
fn outer_frames_that_flicker_are_left_cut() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let all = beyond("flicker");
    for (side, other) in [("left", "right"), ("right", "left")] {
        let wrong = ending_in(&all, &format!("spin_{side}"))
            .iter()
            .filter(|it| it.has(other))
            .count();
        assert_eq!(wrong, 0);
    }
}
