//! `prec report`, on recordings by perf and by prec, and on made-up ones whose answers are exact.

mod annotate;
mod diff;
mod doubt;
mod filters;
mod formats;
mod go;
mod jit;
mod limits;
mod made_up;
mod manual;
mod memory;
mod names;
mod other_builds;
mod overloads;
mod page;
mod pass_through;
mod pprof;
mod rebuilt;
mod saved_text;
mod top;
mod views;
mod weights;

use std::collections::BTreeMap;

use prec_testkit::{Outcome, Run, Scratch, fixture};

const PREC: &str = env!("CARGO_BIN_EXE_prec");

/// Runs prec with the words of `arguments`.
fn prec(dir: &Scratch, arguments: &str) -> Outcome {
    dir.command(PREC)
        .env_remove("COLUMNS")
        .args(arguments.split_whitespace())
        .run()
}

/// Builds fixtures/report/shop.c from a copy in `dir`, which a test may then change.
fn build_shop(dir: &Scratch, flags: &str) {
    if !dir.join("shop.c").exists() {
        std::fs::copy(fixture("report/shop.c"), dir.join("shop.c")).unwrap();
    }
    let arguments = format!("-D_GNU_SOURCE -O1 -g -pthread shop.c -o shop {flags}");
    dir.command("gcc")
        .args(arguments.split_whitespace())
        .run()
        .success();
}

/// The words of the first line of `text` that has `part`.
#[track_caller]
fn words_of<'a>(text: &'a str, part: &str) -> Vec<&'a str> {
    let line = text.lines().find(|it| it.contains(part));
    line.unwrap_or_else(|| panic!("no {part:?} in\n{text}"))
        .split_whitespace()
        .collect()
}

/// What `scripts/node-tools` has installed.
fn node_modules() -> String {
    prec_testkit::unpacked("node-tools/node_modules")
        .display()
        .to_string()
}

fn perf_record(dir: &Scratch, arguments: &str) {
    let mut perf = dir.command("perf");
    perf.args(["record", "--no-bpf-event", "-F999"]);
    perf.args(arguments.split_whitespace()).run().success();
}

struct Folded(BTreeMap<String, u64>);

impl Folded {
    #[track_caller]
    fn of(dir: &Scratch, arguments: &str) -> Self {
        Self::parse(
            &prec(dir, &format!("report --format folded {arguments}"))
                .success()
                .stdout,
        )
    }

    #[track_caller]
    fn parse(text: &str) -> Self {
        let mut stacks = BTreeMap::new();
        for line in text.lines() {
            let (stack, count) = line.rsplit_once(' ').expect(line);
            assert_eq!(
                stacks.insert(stack.to_owned(), count.parse().expect(line)),
                None,
                "{line}"
            );
        }
        Self(stacks)
    }

    /// The weight of the stacks that hold `part`.
    fn with(&self, part: &str) -> u64 {
        self.0
            .iter()
            .filter(|(stack, _)| stack.contains(part))
            .map(|(_, count)| count)
            .sum()
    }

    fn total(&self) -> u64 {
        self.with("")
    }

    #[track_caller]
    fn assert_share(&self, part: &str, least: f64) {
        assert!(
            self.with(part) as f64 > least * self.total() as f64,
            "{part} in {:#?}",
            self.0
        );
    }

    #[track_caller]
    fn assert_is(&self, expected: &[(&str, u64)]) {
        let stacks: Vec<_> = self
            .0
            .iter()
            .map(|(stack, &count)| (stack.as_str(), count))
            .collect();
        assert_eq!(stacks, expected);
    }
}
