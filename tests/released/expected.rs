//! The totals in an `.expected` file, and the same totals from other tools' output.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use prec_testkit::Sample;

const WORKLOAD: [&str; 10] = [
    "_start", "main", "left", "right", "spin", "rest", "nap", "chatter", "echo", "relay",
];

/// By event, then by stack.
pub type Events = BTreeMap<String, BTreeMap<String, Totals>>;

#[derive(Debug, Default, PartialEq)]
pub struct Totals {
    pub samples: u64,
    pub period: u64,
}

#[derive(Debug, Default, PartialEq)]
pub struct Waits {
    pub count: u64,
    /// Samples that hold several exact waits.
    pub merged: u64,
    /// Samples that hold an estimated share.
    pub estimated: u64,
}

#[derive(Debug, Default)]
pub struct Expected {
    pub records: BTreeMap<String, u64>,
    pub events: Events,
    pub waits: Waits,
}

fn number(text: &str) -> u64 {
    text.parse().unwrap()
}

impl Expected {
    pub fn read(release: &Path, kind: &str) -> Self {
        let text = fs::read_to_string(release.join(format!("{kind}.expected"))).unwrap();
        let mut expected = Self::default();
        for line in text.lines() {
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["records", kind, count] => {
                    expected.records.insert(kind.into(), number(count));
                }
                ["stack", event, stack, samples, period] => {
                    let (samples, period) = (number(samples), number(period));
                    let stacks = expected.events.entry(event.into()).or_default();
                    stacks.insert(stack.into(), Totals { samples, period });
                }
                ["waits", count, merged, estimated] => {
                    expected.waits = Waits {
                        count: number(count),
                        merged: number(merged),
                        estimated: number(estimated),
                    };
                }
                _ => panic!("{kind}.expected: {line}"),
            }
        }
        assert!(expected.records.contains_key("SAMPLE") && !expected.events.is_empty());
        expected
    }
}

impl Waits {
    pub fn in_dump(dump: &str) -> Self {
        let mut waits = Self::default();
        for line in dump.lines().filter(|it| it.starts_with("    wait: ")) {
            let count = number(
                line.split(' ')
                    .find_map(|it| it.strip_prefix("count="))
                    .unwrap(),
            );
            let is_estimated = line.contains(" estimated");
            waits.count += count;
            waits.merged += u64::from(count > 1 && !is_estimated);
            waits.estimated += u64::from(is_estimated);
        }
        waits
    }
}

/// A stack as an `.expected` file has it.
pub fn workload_frames<'a>(frames: impl IntoIterator<Item = &'a str>) -> String {
    let own: Vec<_> = frames
        .into_iter()
        .filter(|it| WORKLOAD.contains(it))
        .collect();
    if own.is_empty() {
        "-".into()
    } else {
        own.join(";")
    }
}

pub fn events_of(samples: &[Sample]) -> Events {
    let mut events = Events::new();
    for sample in samples {
        let stacks = events.entry(sample.event.clone()).or_default();
        let totals = stacks
            .entry(workload_frames(sample.user_stack()))
            .or_default();
        totals.samples += 1;
        totals.period += sample.period;
    }
    events
}
