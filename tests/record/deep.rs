//! Stacks beyond the kernel's 64 KiB, against the truth that each program's header states.

use std::process::Command;

use prec_testkit::{Need, Run, Sample, Scratch, require, skip};

use crate::{PREC, build, ending_in, record, samples};

/// The weight of a leaf's samples, by what they say of its callers.
#[derive(Clone, Copy, Debug, Default)]
struct Score {
    whole: u64,
    cut: u64,
    wrong: u64,
}

impl Score {
    /// `truth` is the stack from its thread's own first function down to the leaf.
    fn of(all: &[Sample], truth: &[&str]) -> Self {
        let mut score = Self::default();
        let leaf = truth[truth.len() - 1];
        for sample in all {
            let stack = sample.user_stack();
            let Some(at) = stack.iter().position(|&it| it == leaf) else {
                continue;
            };
            let stack = &stack[..=at];
            *match (
                stack.ends_with(truth) && stack.len() > truth.len(),
                truth.ends_with(stack),
            ) {
                (true, _) => &mut score.whole,
                (_, true) => &mut score.cut,
                _ => &mut score.wrong,
            } += sample.period;
        }
        assert!(score.total() > 0, "no samples in {leaf}");
        score
    }

    /// Of both stacks in deep.c or beyond.c.
    fn of_both_sides(all: &[Sample], first: &str, depth: usize) -> Self {
        let [left, right] = [["left", "spin_left"], ["right", "spin_right"]].map(|[side, leaf]| {
            Self::of(
                all,
                &[&[first, side][..], &vec!["descend"; depth], &[leaf]].concat(),
            )
        });
        Self {
            whole: left.whole + right.whole,
            cut: left.cut + right.cut,
            wrong: left.wrong + right.wrong,
        }
    }

    fn total(self) -> u64 {
        self.whole + self.cut + self.wrong
    }

    #[track_caller]
    fn assert_whole(self, percent: u64) {
        assert!(
            self.wrong == 0 && self.whole * 100 >= self.total() * percent,
            "{self:?}"
        );
    }
}

fn has_bpf() -> bool {
    let check = Scratch::new().command(PREC).arg("check").run();
    let works = check.stdout.lines().any(|it| it.starts_with("ok    BPF"));
    if !works {
        skip("needs BPF");
    }
    works
}

/// Records a fixture with the clock, so that periods are alike on every machine.
fn recorded(
    mut prec: Command,
    dir: &Scratch,
    source: &str,
    args: &[&str],
) -> (String, Vec<Sample>) {
    prec.args(["-e", "cpu-clock", "--"])
        .arg(build(dir, source))
        .args(args);
    (prec.run().success().stderr, samples(dir))
}

fn beyond(flags: &[&str], mode: &str) -> Vec<Sample> {
    let dir = Scratch::alone();
    recorded(record(&dir, flags), &dir, "record/beyond.c", &[mode]).1
}

/// With prec on the program's CPU, where a reader is least likely to find it at work.
fn event_loop(flags: &[&str]) -> Score {
    let dir = Scratch::alone();
    let mut prec = dir.command("taskset");
    prec.args([
        "-c",
        &rustix::thread::sched_getcpu().to_string(),
        PREC,
        "record",
    ])
    .args(flags);
    let (_, all) = recorded(prec, &dir, "programs/eventloop.c", &["5000", "300", "2"]);
    Score::of(
        &all,
        &[&["main", "serve"][..], &["descend"; 101], &["work"]].concat(),
    )
}

#[test]
fn with_bpf_every_caller_is_exact() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("taskset")
    );
    if !has_bpf() {
        return;
    }
    event_loop(&[]).assert_whole(97);
    for (mode, first) in [
        ("flicker", "main"),
        ("rare", "mostly_left"),
        ("kernel", "main"),
    ] {
        Score::of_both_sides(&beyond(&[], mode), first, 100).assert_whole(97);
    }
    let dir = Scratch::alone();
    let (said, all) = recorded(record(&dir, &[]), &dir, "programs/deep.c", &["200"]);
    Score::of_both_sides(&all, "main", 201).assert_whole(97);
    assert!(
        said.contains("--max-stack 2") && said.contains("Lost: nothing"),
        "{said}"
    );
}

#[test]
fn without_bpf_a_steady_stack_is_joined_and_called_inferred() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("setpriv")
    );
    let dir = Scratch::alone();
    let mut refused = dir.command("setpriv");
    refused.args(["--bounding-set=-bpf,-sys_admin", PREC, "record"]);
    for (prec, advice) in [
        (record(&dir, &["--no-bpf"]), "leave out --no-bpf"),
        (refused, "CAP_BPF"),
    ] {
        let (said, all) = recorded(prec, &dir, "programs/deep.c", &["200", "5"]);
        // A stall of the machine cuts stacks, so `scripts/accuracy` has the exact target.
        Score::of_both_sides(&all, "main", 201).assert_whole(90);
        assert!(
            said.contains("of them inferred") && said.contains(advice),
            "{said}"
        );
    }
}

#[test]
fn without_bpf_callers_that_come_and_go_are_left_cut() {
    require!(
        Need::Recording,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("taskset")
    );
    event_loop(&["--no-bpf"]).assert_whole(0);
    Score::of_both_sides(&beyond(&["--no-bpf"], "flicker"), "main", 100).assert_whole(0);
    let rare = Score::of_both_sides(&beyond(&["--no-bpf"], "rare"), "mostly_left", 100);
    assert!(rare.wrong * 500 <= rare.total(), "{rare:?}");
}

#[test]
fn deep_stacks_can_be_turned_off() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let score = Score::of_both_sides(&beyond(&["--no-deep-stacks"], "flicker"), "main", 100);
    assert_eq!(score.cut, score.total());
}

#[test]
fn deep_waits_are_whole_with_or_without_bpf() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    for flags in [&["--off-cpu"][..], &["--off-cpu", "--no-bpf"]] {
        let mut waits = beyond(flags, "waits");
        waits.retain(|it| it.event == "offcpu-time");
        // The first few of the twenty end before the reading starts.
        Score::of_both_sides(&waits, "main", 100).assert_whole(80);
    }
}

#[test]
fn a_frame_larger_than_the_dump_is_crossed() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    for flags in [&[][..], &["--no-bpf"]] {
        Score::of(&beyond(flags, "frame"), &["main", "huge", "spin"]).assert_whole(85);
    }
}

#[test]
fn with_bpf_untouched_pages_cut_no_stack_of_a_brief_thread() {
    require!(
        Need::Root,
        Need::Perf,
        Need::Tool("gcc"),
        Need::Tool("musl-gcc")
    );
    if !has_bpf() {
        return;
    }
    let dir = Scratch::alone();
    let flags = [
        "-O2",
        "-fomit-frame-pointer",
        "-fno-stack-clash-protection",
        "-pthread",
    ];
    // Elsewhere only the top of a main thread's stack is recognised.
    let modes = ["processes", "threads", "decoys"]
        .into_iter()
        .filter(|&it| it == "processes" || cfg!(target_arch = "x86_64"));
    for compiler in ["gcc", "musl-gcc"] {
        dir.compile_as(compiler, compiler, "record/holes.c", &flags);
        for mode in modes.clone() {
            let mut prec = record(&dir, &["-e", "cpu-clock", "--"]);
            prec.arg(dir.join(compiler)).arg(mode).run().success();
            let leaf = if mode == "decoys" { "leaf" } else { "spin" };
            Score::of(&samples(&dir), &["job", "plan", "search", leaf]).assert_whole(97);
        }
    }
}

#[test]
fn an_alternate_signal_stack_leads_back_to_the_threads_own() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    for flags in [&[][..], &["--no-bpf"]] {
        let all = beyond(flags, "altstack");
        let found = ending_in(&all, "spin");
        let stacks: Vec<_> = found.iter().filter_map(|it| crate::from_main(it)).collect();
        for stack in &stacks {
            assert!(
                stack.starts_with("main;interrupted;") && stack.ends_with(";handler;spin"),
                "{stack}"
            );
        }
        assert!(
            stacks.len() * 100 >= found.len() * 85,
            "{} of {}",
            stacks.len(),
            found.len()
        );
    }
}
