//! Records real programs with prec, reads them with perf, and demands their exact stacks.

#[cfg(target_arch = "x86_64")]
mod java;
mod moved;
mod native;
#[cfg(target_arch = "x86_64")]
mod node;
mod python;
#[cfg(target_arch = "x86_64")]
mod python_without_bpf;
mod runtimes;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;

use prec_format::{Reader, Record, Sorter, StackEnd, StackNote};
use prec_testkit::{Perf, Run, Sample, Scratch};

fn record<S: AsRef<OsStr>>(dir: &Scratch, args: impl IntoIterator<Item = S>) {
    let mut prec = dir.command(env!("CARGO_BIN_EXE_prec"));
    prec.args(["record", "-q"]).args(args).run().success();
}

/// The samples that have a user stack, as perf names them, each with prec's note.
struct Stacks(Vec<(Sample, StackNote)>);

impl Stacks {
    fn read(dir: &Scratch) -> Self {
        let mut notes = HashMap::new();
        let mut reader = Reader::open(dir.join("perf.data")).unwrap();
        let mut sorter = Sorter::new(reader.byte_order(), 64 << 20);
        while let Some(sorted) = sorter.next_from(&mut reader).unwrap() {
            for (time, raw) in sorted.iter() {
                if let Record::Sample(sample) = reader.codec().decode(raw).unwrap() {
                    notes.insert(time, StackNote::from_misc(sample.misc).unwrap());
                }
            }
        }
        let samples = dir.samples(&Perf::installed(), "perf.data").into_iter();
        let noted = samples.map(|sample| (notes[&sample.time], sample));
        let user = noted.filter(|(note, _)| note.end != StackEnd::NoUserStack);
        Self(user.map(|(note, sample)| (sample, note)).collect())
    }

    /// The distinct whole stacks that end in a function whose name has `leaf` in it, reduced to the
    /// frames for which `name` gives one.
    fn ending_in(&self, leaf: &str, name: impl Fn(&str) -> Option<&str>) -> BTreeSet<String> {
        let whole = self.0.iter().filter(|(_, note)| note.end == StackEnd::Root);
        let stacks = whole.map(|(sample, _)| sample.user_stack());
        stacks
            .filter(|stack| {
                stack
                    .last()
                    .is_some_and(|last| name(last).is_some_and(|last| last.contains(leaf)))
            })
            .map(|stack| {
                stack
                    .into_iter()
                    .filter_map(&name)
                    .collect::<Vec<_>>()
                    .join(";")
            })
            .collect()
    }

    /// Fails if more than `allowed` of the chosen stacks, as a share, are not whole. The number is
    /// rounded up, since one stack among a few dozen says nothing about a share of 1%.
    #[track_caller]
    fn assert_whole(&self, allowed: f64, chosen: impl Fn(&Sample) -> bool) {
        let mut cut = BTreeMap::<_, usize>::new();
        let mut total = 0;
        for (sample, note) in self.0.iter().filter(|(sample, _)| chosen(sample)) {
            total += 1;
            if note.end != StackEnd::Root {
                *cut.entry((sample.folded(), note.end)).or_default() += 1;
            }
        }
        let count: usize = cut.values().sum();
        assert!(total >= 5, "only {total} samples");
        assert!(
            count as f64 <= (allowed * f64::from(total)).ceil(),
            "of {total}: {cut:#?}"
        );
    }
}

#[track_caller]
fn assert_stacks(found: &BTreeSet<String>, expected: &[&str]) {
    let expected = expected.iter().map(ToString::to_string).collect();
    assert_eq!(*found, expected);
}
