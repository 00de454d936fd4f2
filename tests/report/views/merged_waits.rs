//! Merged waits in ranges and on the timeline, with spans and as prec 0.1.0 wrote them.

use std::ops::Range;

use prec_format::{Record, Sample, WaitNote, misc};
use prec_testkit::Scratch;

use super::squeezed;
use crate::made_up::{MS, MadeUp, PID, START, WHOLE, sample};
use crate::{Folded, prec};

/// The switch records of a thread that waits for the first 3 of every 4 ms.
fn naps(file: &mut MadeUp<'_>, during: Range<u64>) {
    for ms in during.step_by(4) {
        file.switch(PID, ms, misc::SWITCH_OUT);
        file.switch(PID, ms + 3, 0);
    }
}

/// An estimated share of `count` such waits, written at `ms`.
fn share(file: &mut MadeUp<'_>, ms: u64, caller: &str, count: u64, edit: impl Fn(&mut WaitNote)) {
    let mut note = WaitNote::new(3 * MS, false);
    (note.count, note.estimated) = (count as u32, true);
    edit(&mut note);
    let chain = file.chain(&[caller]);
    file.add(Record::Sample(Sample {
        event: 1,
        period: count * 3 * MS,
        raw: &note.to_whole_raw(&[]),
        ..sample(PID, ms, &chain, WHOLE)
    }));
}

/// Naps under `first` for 400 ms and then under `second`. From 400 to 600 ms none was sampled, so
/// those borrow the stack of `first`, and are written late.
fn with_spans(dir: &Scratch) {
    let mut file = MadeUp::new(dir, Some(3));
    let span = |ms: u64| Some((START + ms * MS, START + (ms + 39) * MS));
    for ms in (0..1000).step_by(40) {
        naps(&mut file, ms..ms + 40);
        match ms {
            0..400 => share(&mut file, ms + 40, "first", 10, |it| it.span = span(ms)),
            400..600 => {}
            _ => share(&mut file, ms + 40, "second", 10, |it| it.span = span(ms)),
        }
    }
    for ms in (400..600).step_by(40) {
        share(&mut file, 1000, "first", 10, |it| {
            (it.span, it.borrowed) = (span(ms), true)
        });
    }
    file.finish("app");
}

/// Naps under `first` for 1 s, `second` for 1 s and `third` for 1 s. The first two are held back
/// together, and the rest is written every 200 ms.
fn without_spans(dir: &Scratch) {
    let mut file = MadeUp::new(dir, Some(3));
    naps(&mut file, 0..2000);
    share(&mut file, 2000, "first", 250, |_| {});
    share(&mut file, 2000, "second", 250, |_| {});
    for ms in (2000..3000).step_by(200) {
        naps(&mut file, ms..ms + 200);
        share(&mut file, ms + 200, "third", 50, |_| {});
    }
    file.finish("app");
}

/// The milliseconds under each caller in a range, and those with no stack.
fn in_range(dir: &Scratch, ms: Range<u64>) -> [u64; 4] {
    let [from, to] = [ms.start, ms.end].map(|it| it as f64 / 1e3);
    let folded = Folded::of(
        dir,
        &format!("--symfs . --view off-cpu --from {from} --to {to}"),
    );
    ["first", "second", "third", "[stack unknown]"].map(|it| (folded.with(it) + 500) / 1000)
}

/// Each sample of the timeline, as its milliseconds, its weight and its functions.
fn timeline(dir: &Scratch) -> Vec<(f64, u64, String)> {
    let json = prec(dir, "report --symfs . --view off-cpu --format firefox").success();
    let json: serde_json::Value = serde_json::from_str(&json.stdout).unwrap();
    let thread = &json["threads"][0];
    let index = |table: &str, column: &str, row: usize| {
        thread[table][column][row].as_u64().map(|it| it as usize)
    };
    let mut time = 0.0;
    let rows = 0..thread["samples"]["length"].as_u64().unwrap() as usize;
    rows.map(|row| {
        time += thread["samples"]["timeDeltas"][row].as_f64().unwrap();
        let stacks = std::iter::successors(index("samples", "stack", row), |&stack| {
            index("stackTable", "prefix", stack)
        });
        let names = stacks.filter_map(|stack| {
            let function = index("frameTable", "func", index("stackTable", "frame", stack)?)?;
            thread["stringArray"][index("funcTable", "name", function)?].as_str()
        });
        let weight = index("samples", "weight", row).unwrap() as u64;
        (time, weight, names.collect::<Vec<_>>().join(";"))
    })
    .collect()
}

#[test]
fn a_range_has_its_exact_total_and_no_stack_from_afar() {
    let dir = Scratch::new();
    with_spans(&dir);
    // `first` was never seen after 400 ms, so it does not get what it lent its stack to.
    assert_eq!(in_range(&dir, 0..1000), [300, 300, 0, 150]);
    assert_eq!(in_range(&dir, 101..106), [4, 0, 0, 0]);
    assert_eq!(in_range(&dir, 650..731), [0, 61, 0, 0]);
    assert_eq!(in_range(&dir, 520..800), [0, 150, 0, 60]);
    // An estimated share can have its stack from 50 ms before its span, which began at 360.
    assert_eq!(in_range(&dir, 440..480), [0, 0, 0, 30]);
    prec(&dir, "report --symfs . --format folded --from 0.52")
        .success()
        .says("60.0 ms of short waits is shown as unknown");
}

#[test]
fn without_spans_a_range_still_has_its_total_and_says_what_is_uncertain() {
    let dir = Scratch::new();
    without_spans(&dir);
    assert_eq!(in_range(&dir, 0..3000), [750, 750, 750, 0]);
    assert_eq!(in_range(&dir, 1200..1800), [0, 0, 0, 450]);
    assert_eq!(in_range(&dir, 1900..2900), [0, 0, 675, 75]);
    assert_eq!(in_range(&dir, 2250..2350), [0, 0, 75, 0]);
    prec(&dir, "report --symfs . --format folded --from 2.1")
        .success()
        .says("does not say when its merged short waits took place");
}

#[test]
fn the_timeline_has_merged_waits_where_their_thread_waited() {
    let dir = Scratch::new();
    let assert_phases = |phases: [(&str, Range<u64>); 3]| {
        let samples = timeline(&dir);
        let mut known = samples
            .iter()
            .filter(|it| !it.2.contains("[stack unknown]"));
        assert!(known.all(|(time, ..)| (time + 1e-6) % 4.0 < 3.001));
        for (name, during) in phases {
            let own = || samples.iter().filter(|it| it.2.contains(name));
            assert!(
                own().all(|it| during.contains(&((it.0 + 1e-6) as u64))),
                "{name}"
            );
            let weight: u64 = own().map(|it| it.1).sum();
            assert!(
                weight.abs_diff((during.end - during.start) * 3 / 4) <= 2,
                "{name}: {weight}"
            );
        }
    };
    with_spans(&dir);
    assert_phases([
        ("first", 0..400),
        ("[stack unknown]", 400..600),
        ("second", 600..1000),
    ]);
    without_spans(&dir);
    assert_phases([
        ("first", 0..0),
        ("[stack unknown]", 0..2000),
        ("third", 2000..3000),
    ]);
}

#[test]
fn no_row_has_an_average_above_its_maximum() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, Some(3));
    naps(&mut file, 0..40);
    // prec 0.1.0 shared out the count and the time by different weights.
    share(&mut file, 40, "first", 9, |it| it.count = 2);
    share(&mut file, 40, "second", 1, |it| it.count = 0);
    file.finish("app");
    for (range, row) in [
        ("", "~9 ~27.0 ms 3.0 ms 3.0 ms"),
        ("--to 0.002", "~1 ~1.8 ms 1.8 ms 1.8 ms"),
    ] {
        let table = prec(&dir, &format!("report --symfs . --view waits {range}")).success();
        let table = squeezed(&table.stdout);
        assert!(table.contains(row), "{row} in\n{table}");
    }
}
