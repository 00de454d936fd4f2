//! What a sample weighs, beside perf's percentages.

use std::collections::BTreeMap;

use prec_testkit::{Need, Run, Scratch, corpus, require};
use serde_json::Value;

use crate::{Folded, perf_record, prec};

/// The samples and the sum of periods of each thread name, by perf.
fn by_perf(dir: &Scratch, file: &str) -> BTreeMap<String, [u64; 2]> {
    let arguments = "report --stdio -q --no-children -g none -t , -F sample,period,comm -i";
    let mut perf = dir.command("perf");
    let text = perf
        .args(arguments.split(' '))
        .arg(file)
        .run()
        .success()
        .stdout;
    let row = |line: &str| {
        let fields: Vec<_> = line.splitn(3, ',').map(str::trim).collect();
        (
            fields[2].to_owned(),
            [0, 1].map(|i| fields[i].parse().unwrap()),
        )
    };
    // Each event has a table, and a blank line after it.
    let first = text
        .trim_start()
        .lines()
        .take_while(|line| !line.is_empty());
    first.map(row).collect()
}

fn assert_same_as_perf(dir: &Scratch, file: &str) {
    let theirs = by_perf(dir, file);
    assert!(theirs.values().any(|[samples, period]| samples < period));
    for (column, flag) in ["--by-count", ""].into_iter().enumerate() {
        let mut ours = BTreeMap::<_, u64>::new();
        for (stack, weight) in Folded::of(dir, &format!("-i {file} {flag}")).0 {
            *ours
                .entry(stack.split(';').next().unwrap().to_owned())
                .or_default() += weight;
        }
        let theirs = theirs.iter().map(|(name, row)| (name.clone(), row[column]));
        assert_eq!(ours, theirs.collect(), "{file} {flag}");
    }
}

#[test]
fn events_at_a_frequency_weigh_their_periods() {
    require!(Need::Perf, Need::Recording);
    let dir = Scratch::new();
    perf_record(&dir, "-e page-faults:u perf list");
    assert_same_as_perf(&dir, "perf.data");
    let total = Folded::of(&dir, "").total();
    assert_eq!(Folded::of(&dir, "--by-period").total(), total);

    let report = prec(&dir, "report --format firefox").success();
    let json: Value = serde_json::from_str(&report.stdout).unwrap();
    let threads = json["threads"].as_array().unwrap().iter();
    let weights = threads.flat_map(|it| it["samples"]["weight"].as_array().unwrap());
    let weights: Vec<_> = weights.map(|it| it.as_u64().unwrap()).collect();
    // Each is rounded.
    assert!(weights.iter().sum::<u64>().abs_diff(total) <= weights.len() as u64 / 2);
}

#[test]
fn cycles_on_real_hardware_weigh_what_they_do_in_perf() {
    require!(Need::Perf, Need::Corpus);
    let dir = Scratch::new();
    for name in ["armv7-3.4", "callgraph-3.8", "i686-3.4", "systemwide.0-3.8"] {
        // perf refuses another user's file.
        let bytes = std::fs::read(corpus().join(format!("perf.data.{name}"))).unwrap();
        dir.write(name, bytes);
        assert_same_as_perf(&dir, name);
    }
}
