//! JavaScript names from a node that was given no perf flag. `PREC_NODE` chooses another node.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;
use std::{env, fs};

use prec_testkit::{Need, Outcome, Perf, Run, Scratch, fixture, require};

use crate::Stacks;

const PREC: &str = env!("CARGO_BIN_EXE_prec");
/// All that `calls.js` can do below `main`. A line's comment names its function, and may add the callee.
const CALLS: [&str; 11] = [
    "main round allocate",
    "main round left spin",
    "main round right spin",
    "main round Shape spin",
    "main round get_área spin",
    "main round table.inferred spin",
    "main round fresh each spin",
    "main round parse revive spin",
    "main round generate spin",
    "main round evaluated spin",
    "later spin",
];

fn node() -> String {
    env::var("PREC_NODE").unwrap_or("node".into())
}

fn has_node() -> bool {
    env::var_os("PREC_NODE").is_some() || Need::Tool("node").is_met_or_skip()
}

fn with(script: &str) -> Scratch {
    let dir = Scratch::new();
    fs::copy(fixture("node").join(script), dir.join(script)).unwrap();
    dir
}

/// Runs `prec record`. The word `node` stands for the one under test.
fn record(mut prec: Command, args: &str) -> Outcome {
    let args = args
        .split(' ')
        .map(|it| if it == "node" { node() } else { it.into() });
    prec.arg("record").args(args).run().success()
}

/// The frames of each stack, outermost first, with its weight.
fn folded(dir: &Scratch, args: &str) -> Vec<(Vec<String>, u64)> {
    let mut report = dir.command(PREC);
    report
        .args(["report", "--format", "folded"])
        .args(args.split_whitespace());
    let parse = |line: &str| {
        let (stack, weight) = line.rsplit_once(' ').unwrap();
        (
            stack.split(';').map(String::from).collect(),
            weight.parse().unwrap(),
        )
    };
    report.run().success().stdout.lines().map(parse).collect()
}

fn is_unnamed(frame: &str) -> bool {
    ["[jit]", "Builtins_InterpreterEntryTrampoline"].contains(&frame)
}

/// The name in `CALLS` and the line, of a frame such as `left (calls.js:18)`.
fn function_of_calls(frame: &str) -> Option<(String, Option<usize>)> {
    let (name, place) = frame.split_once(" (").unwrap_or((frame, ""));
    let name = name.replace(' ', "_");
    let line = place
        .trim_end_matches(')')
        .rsplit_once(':')
        .and_then(|it| it.1.parse().ok());
    let is_ours = ["", "calls.js", "<eval>"].contains(&place.split(':').next()?);
    let is_known = CALLS
        .iter()
        .any(|calls| calls.split(' ').any(|it| it == name));
    (is_ours && is_known).then_some((name, line))
}

/// Checks a recording of `calls.js`, and returns the stacks that it has.
fn check_calls(dir: &Scratch) -> BTreeSet<String> {
    let source = fs::read_to_string(dir.join("calls.js")).unwrap();
    let lines: Vec<_> = source.lines().collect();
    let (mut found, mut named, mut unnamed, mut with_lines) = (BTreeSet::new(), 0, 0, 0);
    for (stack, weight) in folded(dir, "--lines") {
        let is_ours = stack.iter().any(|it| it == "Builtins_RunMicrotasks");
        if !is_ours || stack.iter().any(|it| is_unnamed(it)) {
            unnamed += weight * u64::from(is_ours);
            continue;
        }
        let frames: Vec<_> = stack
            .iter()
            .filter_map(|it| function_of_calls(it))
            .collect();
        let mut names: Vec<_> = frames.iter().map(|it| &*it.0).collect();
        // Until its first `await`.
        if names == ["main", "later"] {
            names.pop();
        }
        let chain = names.join(" ");
        assert!(
            CALLS.iter().any(|it| it.starts_with(&chain)),
            "impossible: {stack:?}"
        );
        for (pair, callee) in frames.windows(2).zip(names.iter().skip(1)) {
            let (name, Some(line)) = &pair[0] else {
                continue;
            };
            let comment = lines[line - 1]
                .rsplit_once("// ")
                .map(|it| it.1.replace(' ', "_"));
            let is_right = match &**name {
                "evaluated" => *line == 2,
                "round" => comment == Some(format!("round>{callee}")),
                _ => comment.as_ref() == Some(name),
            };
            assert!(
                is_right,
                "{name} does not call {callee} on line {line}: {stack:?}"
            );
            with_lines += weight;
        }
        named += weight;
        found.insert(chain);
    }
    assert!(
        named > 100 && named > 2 * unnamed,
        "{named} named, {unnamed} not"
    );
    assert!(
        with_lines > named / 2,
        "{with_lines} lines in {named} samples"
    );
    found
}

#[test]
fn every_tier_has_only_possible_stacks_with_the_lines_of_their_calls() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("calls.js");
    for tier in [
        "--max-opt=0",
        "--max-opt=1 --always-sparkplug",
        "--max-opt=2",
        "--no-maglev",
    ] {
        record(dir.command(PREC), &format!("-- node {tier} calls.js 700"));
        let found = check_calls(&dir);
        // Maglev does not say which inlined function an instruction belongs to.
        let is_enough =
            |calls: &str| found.contains(calls) || (tier == "--max-opt=2" && found.len() > 3);
        assert!(
            CALLS[1..].iter().all(|it| is_enough(it)),
            "{tier}: {found:#?}"
        );
    }
}

#[test]
fn a_worker_is_named_while_its_heap_is_compacted_and_perf_shows_the_same() {
    require!(Need::Recording, Need::Perf);
    if !has_node() {
        return;
    }
    let dir = with("calls.js");
    record(
        dir.command(PREC),
        "-- node --compact-on-every-full-gc --max-semi-space-size=1 calls.js 1000 worker",
    );
    check_calls(&dir);
    let (mut ours, mut perfs) = (BTreeMap::<_, u64>::new(), BTreeMap::new());
    for (stack, weight) in folded(&dir, "") {
        for (name, _) in stack.iter().filter_map(|it| function_of_calls(it)) {
            *ours.entry(name).or_default() += weight;
        }
    }
    for sample in dir.samples(&Perf::installed(), "perf.data") {
        for (name, _) in sample
            .frames
            .iter()
            .filter_map(|it| function_of_calls(&it.symbol))
        {
            *perfs.entry(name).or_default() += 1;
        }
    }
    assert_eq!(ours, perfs);
}

#[test]
fn a_function_gets_only_samples_from_while_it_ran_though_addresses_are_reused() {
    require!(Need::Recording, Need::Perf);
    if !has_node() {
        return;
    }
    let dir = with("churn.js");
    let mut named = 0;
    for flag in ["--no-expose-gc", "--expose-gc"] {
        let output = record(
            dir.command(PREC),
            &format!("-- node {flag} churn.js 1000 40"),
        )
        .stdout;
        let numbers = |line: &str| {
            line.split(' ')
                .map(|it| it.parse().unwrap())
                .collect::<Vec<u64>>()
        };
        let runs: HashMap<_, _> = output
            .lines()
            .map(numbers)
            .map(|it| (it[0], it[1]..=it[2]))
            .collect();
        for sample in dir.samples(&Perf::installed(), "perf.data") {
            for frame in &sample.frames {
                let number = ["inner", "outer"]
                    .iter()
                    .find_map(|it| frame.symbol.strip_prefix(it)?.parse().ok());
                if let Some(number) = number {
                    assert!(runs[&number].contains(&sample.time), "{flag}: {sample:#?}");
                    named += 1;
                }
            }
        }
    }
    assert!(named > 100, "only {named} frames are named");
}

#[test]
fn no_caller_is_skipped_where_a_frame_is_half_made() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("tiny.js");
    for tier in ["--max-opt=1", "--no-turbo-inlining"] {
        record(
            dir.command(PREC),
            &format!("-F 5000 -- node {tier} tiny.js 600"),
        );
        let (mut all, mut wrong) = (0, Vec::new());
        for (stack, weight) in folded(&dir, "") {
            let is_ours = |it: &&String| it.len() == 2 && it.ends_with(['1', '2', '3']);
            let chain = stack
                .iter()
                .filter(is_ours)
                .map(|it| it.to_lowercase())
                .collect::<String>();
            let is_possible = ["a1a2a3", "b1b2b3", "c1c2c3"]
                .iter()
                .any(|it| it.starts_with(&chain));
            let is_named = !stack.iter().any(|it| is_unnamed(it));
            if is_named && !chain.is_empty() && stack.iter().any(|it| it == "node::Start") {
                all += weight;
                if !is_possible || !stack.iter().any(|it| it == "top") {
                    wrong.push(stack);
                }
            }
        }
        assert!(all > 300 && wrong.is_empty(), "{tier}, of {all}: {wrong:?}");
    }
}

#[test]
fn frames_that_the_deoptimizer_has_rebuilt_are_walked_and_named() {
    require!(Need::Recording, Need::Perf);
    if !has_node() {
        return;
    }
    let dir = with("deopt.js");
    record(dir.command(PREC), "-- node --allow-natives-syntax deopt.js");
    let stacks = Stacks::read(&dir);
    stacks.assert_whole(0.05, |it| it.has("slow"));
    let found = stacks.ending_in("slow", |name| {
        ["outer", "middle", "slow"]
            .into_iter()
            .find(|&it| it == name)
    });
    assert!(found.contains("outer;middle;slow"), "{found:?}");
}

#[test]
fn an_unprivileged_user_attaches_to_a_running_node() {
    require!(Need::Nobody, Need::Tool("node"));
    let dir = with("calls.js");
    // Other nodes may lie where only their owner can run them.
    let target = dir
        .command_as_nobody("node")
        .args(["calls.js", "60000"])
        .start();
    target.wait_until("node to run", || target.stdout().contains("running"));
    let args = format!(
        "-o nobody/perf.data -p {} -- node -e while(process.cpuUsage().user<6e5);",
        target.pid()
    );
    dir.command_as_nobody(PREC)
        .arg("record")
        .args(args.split(' '))
        .run()
        .success();
    fs::copy(dir.join("nobody/perf.data"), dir.join("perf.data")).unwrap();
    check_calls(&dir);
}

#[test]
fn a_node_in_a_container_is_named_where_it_was_already_waiting() {
    require!(Need::Root, Need::Tool("unshare"));
    if !has_node() {
        return;
    }
    let dir = Scratch::new();
    dir.write(
        "wait.js",
        "function nap(word) {\n require('fs').writeSync(1, 'napping')\n Atomics.wait(word, 0, 0) }
        nap(new Int32Array(new SharedArrayBuffer(4)))",
    );
    let mut unshare = dir.command("unshare");
    let target = unshare
        .args(["--mount", "--pid", "--fork", &node(), "wait.js"])
        .start();
    target.wait_until("node to wait", || target.stdout().contains("napping"));
    let children = format!("/proc/{0}/task/{0}/children", target.pid());
    let pid = fs::read_to_string(children).unwrap();
    record(
        dir.command(PREC),
        &format!("--off-cpu -p {} -- sleep 0.5", pid.trim()),
    );
    let stacks = folded(&dir, "--lines --view off-cpu");
    let is_nap = |it: &String| it == "nap (wait.js:3)";
    assert!(
        stacks.iter().any(|it| it.0.iter().any(is_nap)),
        "{stacks:?}"
    );
}
