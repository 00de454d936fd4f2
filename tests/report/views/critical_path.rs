//! Critical paths and wakers in made-up recordings, to the microsecond.

use std::ops::Range;

use prec_format::{Lost, Record, Sample, WaitNote, WakerContext, WakeupNote, misc};
use prec_testkit::Scratch;

use crate::made_up::{MS, MadeUp, PID, WHOLE, sample, trailer};
use crate::prec;

const HOLDER: i32 = PID + 1;
const SERVER: i32 = PID + 2;

fn start(dir: &Scratch) -> MadeUp<'_> {
    let mut file = MadeUp::with_wakeups(dir);
    for (tid, name) in [(PID, "app"), (HOLDER, "holder"), (SERVER, "server")] {
        file.name_thread(tid, name.as_bytes());
        file.switch(tid, 0, 0);
    }
    file
}

/// A wait in `function`, and the thread that wakes it and when.
fn wait(
    file: &mut MadeUp<'_>,
    tid: i32,
    ms: Range<u64>,
    function: &str,
    woken: Option<(i32, u64)>,
) {
    let mut note = WaitNote::new((ms.end - ms.start) * MS, false);
    file.switch(tid, ms.start, misc::SWITCH_OUT);
    if let Some((waker, at)) = woken {
        note.runnable = (ms.end - at) * MS;
        let (chain, raw) = (
            file.chain(&["signal"]),
            WakeupNote::new(tid, WakerContext::Thread).to_raw(),
        );
        file.add(Record::Sample(Sample {
            event: 2,
            raw: &raw,
            ..sample(waker, at, &chain, WHOLE)
        }));
    }
    let (chain, raw) = (file.chain(&[function]), note.to_whole_raw(&[]));
    file.add(Record::Sample(Sample {
        event: 1,
        period: note.longest,
        raw: &raw,
        ..sample(tid, ms.end, &chain, WHOLE)
    }));
    file.switch(tid, ms.end, 0);
}

fn finish(mut file: MadeUp<'_>, ms: u64) {
    for tid in [PID, HOLDER, SERVER] {
        file.switch(tid, ms, misc::SWITCH_OUT);
    }
    file.finish("app");
}

fn folded(dir: &Scratch, arguments: &str) -> Vec<String> {
    let text = prec(
        dir,
        &format!("report --symfs . --format folded {arguments}"),
    )
    .success()
    .stdout;
    let mut lines: Vec<_> = text
        .lines()
        .map(|it| it.replace("[off-cpu: other]", "[wait]"))
        .collect();
    lines.sort();
    lines
}

/// The main thread waits for the holder, which began to wait for the server before that.
fn convoy(dir: &Scratch) {
    let mut file = start(dir);
    wait(&mut file, PID, 10..92, "request", Some((HOLDER, 90)));
    wait(&mut file, HOLDER, 5..83, "refresh", Some((SERVER, 80)));
    file.run(HOLDER, 83..89, &["store"], WHOLE);
    wait(&mut file, SERVER, 2..20, "accept", None);
    file.run(SERVER, 20..79, &["lookup"], WHOLE);
    file.run(SERVER, 85..95, &["later"], WHOLE);
    finish(file, 100);
}

#[test]
fn a_wait_is_replaced_by_what_its_waker_did_during_it() {
    let dir = Scratch::new();
    convoy(&dir);
    let to_server = "app;request;[woken by holder];refresh;[woken by server]";
    assert_eq!(
        folded(&dir, "--view critical-path"),
        [
            "app;[running, not sampled] 18000",
            "app;request;[off-cpu: runnable] 2000",
            "app;request;[woken by holder];[running, not sampled] 1000",
            "app;request;[woken by holder];refresh;[off-cpu: runnable] 3000",
            &format!("{to_server};[running, not sampled] 1000"),
            &format!("{to_server};accept;[waker unknown];[off-cpu: I/O] 10000"),
            &format!("{to_server};lookup 59000"),
            "app;request;[woken by holder];store 6000",
        ]
    );
    assert_eq!(
        folded(&dir, "--view critical-path --from 0.03 --to 0.04"),
        [format!("{to_server};lookup 10000")]
    );
    assert_eq!(
        folded(
            &dir,
            &format!("--view critical-path --tid {HOLDER} --group-by thread --from 0.03 --to 0.04")
        ),
        ["holder-11;refresh;[woken by server-12];lookup 10000"]
    );
    assert_eq!(
        folded(&dir, "--view wakers"),
        [
            "app;request;[woken by holder];signal 80000",
            "holder;refresh;[woken by server];signal 75000",
            "server;accept;[waker unknown] 18000",
        ]
    );
}

#[test]
fn every_format_has_the_path_and_text_opens_with_it() {
    let dir = Scratch::new();
    convoy(&dir);
    for name in ["path.txt", "path.svg", "path.json", "path.pb.gz"] {
        prec(
            &dir,
            &format!("report --symfs . --view critical-path -o {name}"),
        )
        .success()
        .says("100.0 ms of critical path");
        let bytes = match name {
            "path.pb.gz" => {
                prec_testkit::Run::run(
                    dir.command("sh")
                        .args(["-c", "gzip -dc path.pb.gz | strings"]),
                )
                .stdout
            }
            _ => std::fs::read_to_string(dir.join(name)).unwrap(),
        };
        assert!(
            bytes.contains("[woken by server]")
                && bytes.contains("lookup")
                && !bytes.contains("later"),
            "{name}"
        );
    }
    let text = prec(&dir, "report --symfs .").success().stdout;
    let opening: Vec<_> = text
        .lines()
        .take(5)
        .map(|it| Vec::from_iter(it.split_whitespace()).join(" "))
        .collect();
    assert_eq!(
        opening,
        [
            "Where the 100.0 ms of the main thread app-10 went",
            "Share Time Thread State In",
            "80.0% 80.0 ms app-10 other request",
            "70.0% 70.0 ms woken by holder-11 other refresh",
            "60.0% 60.0 ms woken by server-12 running lookup",
        ]
    );
}

#[test]
fn lost_records_break_a_path() {
    let dir = Scratch::new();
    let mut file = start(&dir);
    wait(&mut file, PID, 0..20, "request", Some((HOLDER, 20)));
    wait(&mut file, HOLDER, 0..8, "refresh", None);
    // Its records from 8 to 15 are lost, and with them the wake-up that ended its wait.
    file.add(Record::Lost(Lost {
        count: 9,
        trailer: trailer(PID, 15),
        ..Lost::default()
    }));
    file.switch(HOLDER, 16, 0);
    file.run(SERVER, 0..20, &["lookup"], WHOLE);
    finish(file, 20);
    assert_eq!(
        folded(&dir, "--view critical-path"),
        [
            "app;request;[woken by holder];[records lost];[wait] 8000",
            "app;request;[woken by holder];[running, not sampled] 4000",
            "app;request;[woken by holder];refresh;[waker unknown];[wait] 8000",
        ]
    );
}

#[test]
fn threads_that_claim_to_wake_each_other_make_no_circle() {
    let dir = Scratch::new();
    let mut file = start(&dir);
    wait(&mut file, PID, 0..10, "one", Some((HOLDER, 9)));
    wait(&mut file, HOLDER, 0..10, "other", Some((PID, 9)));
    finish(file, 10);
    assert_eq!(
        folded(&dir, "--view critical-path"),
        [
            "app;one;[off-cpu: runnable] 1000",
            "app;one;[woken by holder];other;[waker unknown];[wait] 9000"
        ]
    );
}

#[test]
fn a_path_adds_up_whoever_is_said_to_wake_whom() {
    for seed in 1..=20_u64 {
        let (dir, mut state) = (Scratch::new(), seed);
        let mut dice = |sides: u64| {
            state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
            (state >> 33) % sides
        };
        let mut file = start(&dir);
        for tid in [PID, HOLDER, SERVER] {
            let mut ms = 0;
            while ms < 160 {
                let (ran, waited) = (1 + dice(5), 1 + dice(30));
                file.run(tid, ms..ms + dice(ran), &["work"], WHOLE);
                let waker = (PID + dice(4) as i32, ms + ran + 1 + dice(waited));
                wait(
                    &mut file,
                    tid,
                    ms + ran..ms + ran + waited,
                    "wait",
                    Some(waker).filter(|_| dice(8) > 0),
                );
                ms += ran + waited;
            }
        }
        finish(file, 200);
        for (range, microseconds) in [("", 200_000), ("--from 0.05 --to 0.1205", 70_500)] {
            let lines = folded(&dir, &format!("--view critical-path {range}"));
            let weights = lines
                .iter()
                .map(|it| it.rsplit(' ').next().unwrap().parse::<u64>().unwrap());
            assert!(
                weights.sum::<u64>().abs_diff(microseconds) <= 10,
                "seed {seed}: {lines:#?}"
            );
        }
    }
}
