//! JavaScript names from a node that was given no perf flag. `PREC_NODE` chooses another node.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::process::Command;
use std::{env, fs};

use prec_testkit::{Need, Outcome, Perf, Run, Scratch, fixture, require, skip};

use crate::{Stacks, assert_stacks};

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
    let version = Command::new(node())
        .args(["-p", "parseInt(process.versions.node)"])
        .output();
    let major = version
        .ok()
        .and_then(|it| String::from_utf8(it.stdout).ok()?.trim().parse().ok());
    let is_usable = major.is_some_and(|it: u32| it >= 20);
    if !is_usable {
        skip("needs node 20 or later");
    }
    is_usable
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
    ["[jit]", "[unknown JavaScript function]"].contains(&frame)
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
        let is_ours = stack.iter().any(|it| it.ends_with("Queue::RunMicrotasks"));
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
fn no_caller_is_skipped_where_a_frame_is_half_made_even_if_its_code_is_gone() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    for (script, tier) in [
        ("tiny.js", "--max-opt=1"),
        ("tiny.js", "--no-turbo-inlining"),
        ("discard.js", "--no-turbo-inlining --allow-natives-syntax"),
    ] {
        let dir = with(script);
        record(
            dir.command(PREC),
            &format!("-F 5000 -- node {tier} {script} 600"),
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
fn a_caller_keeps_its_line_and_inlined_frames_once_its_code_is_invalid() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("invalid.js");
    record(
        dir.command(PREC),
        "-- node --allow-natives-syntax invalid.js",
    );
    let found = callers_of(&dir, "slow", "invalid.js");
    assert_stacks(&found, &["outer (invalid.js:25);middle (invalid.js:20)"]);
}

#[test]
fn a_call_that_is_inlined_in_a_peeled_loop_does_not_get_the_line_of_the_loop() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("peeled.js");
    // Compiled, the top level would inline `loop` too, and node 24 would not record that.
    record(
        dir.command(PREC),
        "-- node --max-opt=2 --no-use-osr peeled.js 400",
    );
    let mut found = callers_of(&dir, "step", "peeled.js");
    // Those with no line.
    found.remove("");
    let is_right = |it: &String| it == "loop (peeled.js:10)";
    assert!(found.iter().all(is_right), "{found:?}");
    assert!(!callers_of(&dir, "loop", "peeled.js").is_empty());
}

#[test]
fn a_builtin_is_not_called_by_the_function_whose_frame_it_reuses() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("stale.js");
    record(
        dir.command(PREC),
        "-F 5000 -- node --max-opt=0 stale.js 500",
    );
    let stacks = folded(&dir, "");
    let weight = |names: &[&str]| {
        let has_all =
            |stack: &[String]| names.iter().all(|&name| stack.iter().any(|it| it == name));
        (stacks.iter().filter(|it| has_all(&it.0)).map(|it| it.1)).sum::<u64>()
    };
    assert_eq!(weight(&["earlier", "Builtins_MathHypot"]), 0, "{stacks:?}");
    // A stripped node does not name the builtin, which takes about half of the time.
    let (earlier, all) = (weight(&["earlier"]), weight(&["top"]));
    assert!(all > 300 && earlier < all / 4, "{earlier} of {all}");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn nor_is_a_native_function() {
    require!(Need::Recording, Need::Tool("gcc"));
    if !has_node() {
        return;
    }
    let dir = with("unwritten.js");
    let flags = ["-O2", "-shared", "-fPIC"];
    dir.compile_as("unwritten.node", "gcc", "node/unwritten.c", &flags);
    for tier in ["--max-opt=0", "--max-opt=1", "--no-maglev"] {
        record(
            dir.command(PREC),
            &format!("-F 5000 -- node {tier} unwritten.js 400"),
        );
        let leaf_with_caller = |(stack, _): (Vec<String>, u64)| {
            let is_leaf = |pair: &&[String]| ["padded", "buffered"].contains(&&*pair[1]);
            stack.windows(2).find(is_leaf).map(|it| it.join(";"))
        };
        let found = folded(&dir, "").into_iter().filter_map(leaf_with_caller);
        assert_stacks(&found.collect(), &["run;buffered", "run;padded"]);
    }
}

/// The distinct chains of named functions of `file` that lead to the function `leaf`.
fn callers_of(dir: &Scratch, leaf: &str, file: &str) -> BTreeSet<String> {
    let chain = |(stack, _): (Vec<String>, u64)| {
        let end = (stack.iter()).position(|it| it.split(' ').next() == Some(leaf))?;
        let is_ours = |it: &&String| it.contains(file) && !it.starts_with("(anonymous)");
        let callers: Vec<_> = stack[..end].iter().filter(is_ours).cloned().collect();
        (!stack.iter().any(|it| is_unnamed(it))).then(|| callers.join(";"))
    };
    folded(dir, "--lines")
        .into_iter()
        .filter_map(chain)
        .collect()
}

#[test]
fn modules_initializers_async_generators_and_namesakes_on_one_line_are_named() {
    require!(Need::Recording, Need::Perf);
    if !has_node() {
        return;
    }
    let dir = with("forms.mjs");
    record(dir.command(PREC), "-- node --max-opt=1 forms.mjs");
    let stacks = Stacks::read(&dir);
    stacks.assert_whole(0.05, |it| it.has("generate"));
    let caller = |(stack, _): (Vec<String>, u64)| {
        let end = stack.iter().position(|it| it == "spin")?;
        let is_javascript = |it: &&String| !it.starts_with("Builtins_") && !it.contains("+0x");
        (stack[..end].iter().rfind(is_javascript).cloned()).filter(|it| !is_unnamed(it))
    };
    let expected = [
        "(anonymous) (forms.mjs:1)",
        "(anonymous) (forms.mjs:17:21)",
        "(anonymous) (forms.mjs:17:35)",
        "<instance_members_initializer> (forms.mjs:7)",
        "generate",
    ];
    let found = folded(&dir, "").into_iter().filter_map(caller).collect();
    assert_stacks(&found, &expected);
}

#[test]
fn interpreted_functions_are_named_beside_those_of_nodes_own_map() {
    require!(Need::Recording);
    if !has_node() {
        return;
    }
    let dir = with("forms.mjs");
    let pid = record(dir.command(PREC), "-- node --perf-basic-prof forms.mjs").stdout;
    let stacks = folded(&dir, "");
    fs::remove_file(format!("/tmp/perf-{}.map", pid.trim())).unwrap();
    let has_both = |stack: &[String]| {
        let is_mapped = |it: &String| it.starts_with("JS:") && it.contains("spin");
        stack.iter().any(|it| it == "generate") && stack.iter().any(is_mapped)
    };
    assert!(stacks.iter().any(|it| has_both(&it.0)), "{stacks:?}");
}

#[test]
fn an_unprivileged_user_attaches_to_a_running_node() {
    require!(Need::Nobody, Need::Tool("setpriv"));
    if !has_node() {
        return;
    }
    let dir = with("calls.js");
    // The node under test may lie in root's home. The capability only opens files.
    let as_nobody = |program: &str| {
        let mut setpriv = dir.command("setpriv");
        setpriv
            .args(["--reuid=65534", "--regid=65534", "--clear-groups"])
            .args(["--inh-caps=+dac_override", "--ambient-caps=+dac_override"])
            .arg(program);
        setpriv
    };
    let target = as_nobody(&node()).args(["calls.js", "60000"]).start();
    target.wait_until("node to run", || target.stdout().contains("running"));
    let busy = "env node -e while(process.cpuUsage().user<6e5);";
    record(as_nobody(PREC), &format!("-p {} -- {busy}", target.pid()));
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
