//! Very deep stacks and full disks.

use std::fs;

use prec_format::{Record, context};
use prec_testkit::{Need, Run, Scratch, require};
use serde_json::Value;

use crate::made_up::{MadeUp, PID, WHOLE, sample, two_threads};
use crate::{PREC, prec};

/// Stacks from `main` through a recursion that branches at random, to `leaf`.
fn branching(dir: &Scratch, samples: u64, depth: usize) {
    let mut file = MadeUp::new(dir, None);
    let [_, leaf, left, right, main] = file.chain(&["main", "right", "left", "leaf"])[..] else {
        unreachable!()
    };
    let mut state = 1u64;
    for ms in 0..samples {
        let step = |_| {
            state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
            if state >> 63 == 0 { left } else { right }
        };
        let chain = [context::USER, leaf]
            .into_iter()
            .chain((0..depth).map(step));
        let chain: Vec<_> = chain.chain([main]).collect();
        file.add(Record::Sample(sample(PID, ms + 1, &chain, WHOLE)));
    }
    file.finish("app");
}

/// The flame graph's size, and the weight of the nodes in its data that have each of `names`.
fn flame_graph<const N: usize>(dir: &Scratch, names: [&str; N]) -> (usize, [u64; N]) {
    let svg = fs::read_to_string(dir.join("graph.svg")).unwrap();
    assert!(svg.matches("<g><title>").count() <= 40_000);
    let (_, data) = svg.split_once(r#"<metadata id="data">"#).unwrap();
    let (head, nodes) = data.split_once(r#","nodes":[["#).unwrap();
    let head: Value = serde_json::from_str(&format!("{head}}}")).unwrap();
    let labels = head["labels"].as_array().unwrap();
    let numbers = names.map(|name| labels.iter().position(|it| it[0][0] == name));
    let mut weights = [0; N];
    for node in nodes.split_once("]]").unwrap().0.split("],[") {
        let mut fields = node
            .split(',')
            .skip(1)
            .map(|it| it.parse::<usize>().unwrap());
        let label = fields.next();
        if let Some(index) = numbers.iter().position(|&it| it == label) {
            weights[index] += fields.next().unwrap() as u64;
        }
    }
    (svg.len(), weights)
}

#[test]
fn very_deep_stacks_lose_their_middles_and_say_so() {
    let dir = Scratch::new();
    branching(&dir, 300, 7000);
    let note = "deeper than 1,024 frames (100.0% of the profile)";
    let report = prec(&dir, "report --symfs . -o graph.svg").success();
    report.says(note).says("only the widest 40,000 are drawn");
    let (size, weights) = flame_graph(&dir, ["main", "[frames left out]", "leaf"]);
    assert!(size < 16 << 20, "{size}");
    assert_eq!(weights, [300; 3]);

    let firefox = prec(&dir, "report --symfs . --format firefox").success();
    assert!(firefox.bytes.len() < 8 << 20 && firefox.stdout.contains(note));
}

#[test]
fn folded_stacks_are_abridged_only_if_a_deep_recursion_has_long_names() {
    for (length, frames) in [(8, 7002), (8000, 1025)] {
        let dir = Scratch::new();
        let (mut file, name) = (MadeUp::new(&dir, None), "f".repeat(length));
        for (ms, leaf) in [(0, "left"), (1, "right")] {
            let stack = [vec!["main"], vec![name.as_str(); 7000], vec![leaf]].concat();
            file.run(PID, ms..ms + 1, &stack, WHOLE);
        }
        file.finish("app");
        let report = prec(&dir, "report --symfs . --format folded --group-by none").success();
        let depths: Vec<_> = report
            .stdout
            .lines()
            .map(|it| it.split(';').count())
            .collect();
        assert_eq!(depths, [frames; 2]);
        assert!(report.stdout.starts_with("main;") && report.stdout.ends_with(";right 1\n"));
        assert_eq!(report.stderr.contains("deeper than 1,024"), frames == 1025);
    }
}

#[test]
fn a_flame_graph_of_too_many_frames_merges_the_thinnest() {
    let dir = Scratch::new();
    branching(&dir, 6000, 200);
    let report = prec(&dir, "report --symfs . -o graph.svg").success();
    report.says("at most 1,000,000 frames");
    let (size, [main, merged, leaf]) =
        flame_graph(&dir, ["main", "[thin callees left out]", "leaf"]);
    assert!(size < 16 << 20, "{size}");
    assert_eq!([main, merged + leaf], [6000; 2]);
}

/// Runs `script` in a mount namespace of its own, where `small` is a file system of 64 KiB.
fn with_small_disk(dir: &Scratch, script: &str) -> prec_testkit::Outcome {
    let script = format!("mkdir -p small; mount -t tmpfs -o size=64k none small\n{script}");
    let mut unshare = dir.command("unshare");
    unshare.args(["--mount", "sh", "-exc", &script]);
    unshare.env("PREC", PREC).run().success()
}

#[test]
fn a_full_disk_leaves_the_old_report_as_it_was() {
    require!(Need::Root, Need::Tool("unshare"));
    let dir = Scratch::new();
    two_threads(&dir);
    let script = "seq 1000 > old; cp old small/plain; cp old small/linked
        ln small/linked small/hard; ln -s small/plain soft
        cat /dev/zero > small/filler || true
        for format in text folded svg pprof firefox; do
            for output in small/plain small/hard soft small/new; do
                if $PREC report --format $format -o $output; then exit 1; fi
            done
        done
        cmp old small/plain; cmp old small/linked; ls -A small";
    let outcome = with_small_disk(&dir, script).says("cannot write soft: No space left");
    assert_eq!(outcome.stdout, "filler\nhard\nlinked\nplain\n");
}

#[test]
fn the_output_keeps_its_links_owner_and_mode_and_may_be_a_fifo_or_a_descriptor() {
    require!(Need::Root, Need::Tool("unshare"));
    let dir = Scratch::new();
    two_threads(&dir);
    let script = "report() { $PREC report --format folded \"$@\"; }
        report > expected
        for name in plain linked mounted point; do seq 1000 > $name; done
        chown 65534 plain; chmod 640 plain; ln -s plain soft; ln -s absent dangling; ln linked hard
        mount --bind mounted point; mkfifo fifo; cat fifo > piped &
        for output in soft dangling hard point fifo; do report -o $output; done
        wait; report -o /dev/stdout > redirected
        for result in plain absent linked mounted piped redirected; do cmp expected $result; done
        stat -c %F soft dangling fifo; stat -c '%u %a' plain";
    assert_eq!(
        with_small_disk(&dir, script).stdout,
        "symbolic link\nsymbolic link\nfifo\n65534 640\n"
    );
}
