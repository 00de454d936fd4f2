//! Very deep stacks and full disks.

use std::fs;
use std::path::Path;

use prec_format::{Record, context};
use prec_testkit::{Need, Run, Scratch, require, skip};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use serde_json::Value;

use crate::made_up::{MadeUp, PID, WHOLE, sample, two_threads};
use crate::{PREC, prec};

/// Stacks from `main` through a recursion that branches at random, to `leaf`.
pub fn branching(dir: &Scratch, samples: u64, depth: usize) {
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
fn folded_stacks_are_abridged_only_past_64_mib() {
    for (length, depth, is_abridged) in [(8, 7000, false), (2000, 7000, true), (8000, 1000, true)] {
        let dir = Scratch::new();
        let (mut file, name) = (MadeUp::new(&dir, None), "f".repeat(length));
        for ms in 0..10 {
            let leaf = &format!("leaf{ms}");
            let stack = [vec!["main"], vec![name.as_str(); depth], vec![leaf]].concat();
            file.run(PID, ms..ms + 1, &stack, WHOLE);
        }
        file.run(PID, 10..20, &["main", "short"], WHOLE);
        file.finish("app");
        let report = prec(&dir, "report --symfs . --format folded --group-by none").success();
        let (text, size) = (&report.stdout, report.stdout.len());
        assert!(text.starts_with("main;") && text.ends_with(";leaf9 1\nmain;short 10\n"));
        assert_eq!(
            report.stderr.contains("bytes (50.0% of the profile)"),
            is_abridged
        );
        if is_abridged {
            assert!((63 << 20..=64 << 20).contains(&size), "{size}");
            assert_eq!(text.matches(";[frames left out];").count(), 10);
        } else {
            assert_eq!(text.matches(&name).count(), 10 * depth);
        }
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

#[test]
fn the_output_keeps_its_acl_and_attributes_and_inherits_none() {
    const ACL: &str = "system.posix_acl_access";
    let dir = Scratch::new();
    two_threads(&dir);
    // Version 2, then the owner, user 65534, the group, the mask and others: a tag, rights and an id.
    let entries = [
        (1, 6, !0),
        (2, 4, 65534),
        (4, 0, !0),
        (16, 4, !0),
        (32, 0, !0),
    ];
    let words = entries
        .into_iter()
        .flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    let acl: Vec<u8> = [2]
        .into_iter()
        .chain(words)
        .flat_map(u32::to_le_bytes)
        .collect();
    let set = |path: &Path, name, value: &[u8]| setxattr(path, name, value, XattrFlags::empty());
    let get = |path: &Path, name| {
        let mut value = [0; 64];
        getxattr(path, name, &mut value[..])
            .map(|size| value[..size].to_vec())
            .ok()
    };
    let [shared, tagged, plain] =
        ["shared", "tagged", "below/plain"].map(|it| dir.write(it, "old"));
    let prepared = set(&shared, ACL, &acl)
        .and(set(&tagged, "user.origin", b"here"))
        .and(set(&dir.join("below"), "system.posix_acl_default", &acl));
    if prepared.is_err() {
        return skip("the file system has no ACLs or extended attributes");
    }
    for name in ["shared", "tagged", "below/plain"] {
        prec(&dir, &format!("report --format folded -o {name}")).success();
        assert!(fs::read(dir.join(name)).unwrap().starts_with(b"app;"));
    }
    assert_eq!(get(&shared, ACL), Some(acl));
    assert_eq!(get(&tagged, "user.origin").unwrap(), b"here");
    assert_eq!(get(&plain, ACL), None);
}
