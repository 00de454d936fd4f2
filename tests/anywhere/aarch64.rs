//! Recordings made on aarch64, unwound here. `scripts/aarch64` makes them.

use std::collections::BTreeSet;
use std::path::Path;

use prec_testkit::{Run, Scratch, fixture};

use crate::prec;

/// What the header of `stacks.c` states. The first six must each be sampled.
const BELOW_MAIN: [&str; 7] = [
    "plain;spin_in_leaf",
    "no_frame_record;no_frame_record_inner;spin_in_leaf",
    "grows_stack;spin_in_leaf",
    "signed_a;signed_b;spin_in_signed_leaf",
    "calls_often;signed_briefly",
    "signalled;kill_from_leaf;TRAMPOLINE;handler;spin_in_leaf",
    "calls_often",
];

fn folded(dir: &Scratch, recording: &Path, root: &Path) -> String {
    let mut report = prec(dir, "report --format folded");
    report
        .arg("-i")
        .arg(recording)
        .arg("--symfs")
        .arg(root)
        .run()
        .success()
        .stdout
}

/// Every sample that is in one of the program's loops has exactly its stack, `depth` frames below `_start`.
#[track_caller]
fn assert_exact(folded: &str, depth: usize) {
    let mut seen = BTreeSet::new();
    for line in folded.lines() {
        let (stack, _) = line.rsplit_once(' ').unwrap();
        let mut frames: Vec<_> = stack.split(';').skip(1).collect();
        if !frames.last().is_some_and(|leaf| {
            BELOW_MAIN
                .iter()
                .any(|it| it.rsplit(';').next() == Some(leaf))
        }) {
            continue;
        }
        if let Some(handler @ 1..) = frames.iter().position(|&frame| frame == "handler") {
            frames[handler - 1] = "TRAMPOLINE";
        }
        assert!(
            frames[0] == "_start" && frames.get(depth) == Some(&"main"),
            "{line}"
        );
        let below = frames[depth + 1..].join(";");
        assert!(BELOW_MAIN.contains(&&*below), "{line}");
        seen.insert(below);
    }
    for stack in &BELOW_MAIN[..6] {
        assert!(seen.contains(*stack), "no sample in {stack}:\n{folded}");
    }
}

#[test]
fn dumps_from_aarch64_unwind_to_their_exact_stacks() {
    let dir = Scratch::new();
    dir.write(
        "root/bin/freestanding",
        std::fs::read(fixture("aarch64/freestanding")).unwrap(),
    );
    let (dumps, root) = (fixture("aarch64/freestanding.data"), dir.join("root"));
    assert_exact(&folded(&dir, &dumps, &root), 1);
    prec(&dir, "unwind -o chains.data --symfs root -i")
        .arg(dumps)
        .run()
        .success();
    assert_exact(&folded(&dir, &dir.join("chains.data"), &root), 1);
}

#[test]
#[ignore = "scripts/aarch64 runs this on what it recorded"]
fn recordings_from_the_emulator_have_exact_stacks() {
    let root = std::env::var("PREC_AARCH64_ROOT").expect("scripts/aarch64 sets this");
    let (dir, root) = (Scratch::new(), Path::new(&root));
    // glibc has __libc_start_main and a helper between _start and main.
    for (recording, depth) in [
        ("freestanding.live", 1),
        ("freestanding.dumps", 1),
        ("with-glibc.live", 3),
        ("with-glibc.dumps", 3),
        ("machine.live", 3),
    ] {
        eprintln!("checking {recording}");
        assert_exact(&folded(&dir, &root.join(recording), root), depth);
    }
    assert_exact(
        &std::fs::read_to_string(root.join("with-glibc.folded")).unwrap(),
        3,
    );
}
