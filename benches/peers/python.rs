//! Python's frames, beside py-spy. `PY_SPY` names one that is not in `PATH`.

use std::collections::{BTreeMap, BTreeSet};

use prec_testkit::Run;

use crate::measure::{Bench, compare, print_paired};

/// The standard library's own code, with stacks some tens of frames deep.
const PROGRAM: &str = "/usr/bin/python3 pyreal.py";

fn py_spy(rate: u32) -> String {
    let program = std::env::var("PY_SPY").unwrap_or("py-spy".into());
    format!("{program} record --rate {rate} --format raw --nolineno --output spy.txt")
}

/// Python's own measure of its time, in many short paired runs.
pub fn slowdown(bench: &Bench) {
    let (blocking, nonblocking) = (py_spy(999) + " --", py_spy(999) + " --nonblocking --");
    let names = [
        "env",
        "prec record --no-runtimes --",
        "prec record --",
        &blocking,
        &nonblocking,
    ];
    let times = compare("s", 151, &names, |recorder| {
        // py-spy's status is an error if the program ends while it is being read.
        let outcome = bench.command(&format!("{recorder} {PROGRAM} 1")).run();
        let seconds = outcome.stdout.lines().find_map(|it| it.parse().ok());
        (seconds.expect("a time"), String::new())
    });
    for (label, more, less) in [
        ("prec without runtimes", 1, 0),
        ("prec", 2, 0),
        ("prec beyond that", 2, 1),
        ("py-spy", 3, 0),
        ("py-spy --nonblocking", 4, 0),
    ] {
        print_paired(label, &times[more], &times[less]);
    }
}

/// The share of the samples in `main` that has each function on its stack. py-spy knows no classes.
fn shares(folded: &str) -> BTreeMap<String, f64> {
    let mut totals = BTreeMap::<String, f64>::new();
    for (stack, count) in folded.lines().filter_map(|it| it.rsplit_once(' ')) {
        let function = |frame: &str| {
            let (name, place) = frame.rsplit_once(" (")?;
            let file = place.split([':', ')']).next()?.rsplit('/').next()?;
            file.ends_with(".py")
                .then_some(format!("{} ({file})", name.rsplit('.').next()?))
        };
        let functions: BTreeSet<_> = stack.split(';').filter_map(function).collect();
        if functions.contains("main (pyreal.py)") {
            functions
                .into_iter()
                .for_each(|it| *totals.entry(it).or_default() += count.parse::<f64>().unwrap());
        }
    }
    let all = totals["main (pyreal.py)"];
    println!("{all} samples, {} functions", totals.len());
    totals
        .into_iter()
        .map(|(name, count)| (name, 100.0 * count / all))
        .collect()
}

pub fn shares_beside_py_spy(bench: &Bench) {
    bench.run(&format!("prec record -- {PROGRAM} 100"));
    let ours = shares(
        &bench
            .command("prec report --lines --format folded")
            .run()
            .success()
            .stdout,
    );
    // Its default rate. At 999 Hz it falls behind on deep stacks, and counts those too often.
    bench
        .command(&format!("{} -- {PROGRAM} 500", py_spy(100)))
        .run();
    let theirs = shares(&bench.command("cat spy.txt").run().success().stdout);
    let share = |of: &BTreeMap<String, f64>, name| of.get(name).copied().unwrap_or(0.0);
    let names: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let mut rows: Vec<_> = names
        .into_iter()
        .map(|it| (share(&ours, it), share(&theirs, it), it))
        .collect();
    rows.sort_by(|a, b| (b.0 - b.1).abs().total_cmp(&(a.0 - a.1).abs()));
    println!("The largest differences:");
    for (ours, theirs, name) in &rows[..5] {
        println!("prec {ours:5.1}%  py-spy {theirs:5.1}%  {name}");
    }
}
