//! The time that a critical path takes, as the waits grow.

use std::fs::File;

use prec_format::{
    Comm, EventRole, Reader, Record, Sample, StackEnd, StackNote, Switch, Trailer, WaitNote,
    WakerContext, WakeupNote, WriteOptions, Writer, context, misc,
};

use crate::measure::{Bench, compare};

const THREADS: u64 = 16;
/// Each thread waits at this many places, each as deep.
const PLACES: u64 = 20;
const TURN: u64 = 200_000;

pub fn growth(bench: &Bench) {
    bench.run("prec record --off-cpu -o model.data -- true");
    let names = ["100000", "1000000"];
    names.iter().for_each(|it| write_relay(bench, it));
    println!("waits, of {THREADS} threads that hand a token on at random");
    compare("s", 5, &names, |name| {
        let line = format!(
            "/usr/bin/time -f %M prec report --view critical-path --tid 1 -i {name} -o path.txt"
        );
        let cost = bench.run(&line);
        let text = String::from_utf8_lossy(&cost.output.stderr);
        let peak = text.lines().last().unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6;
        (
            cost.wall,
            format!(
                "({peak:.0} MB, from a file of {:.0} MB)",
                bench.megabytes(name)
            ),
        )
    });
}

/// The file's name is its number of waits.
fn write_relay(bench: &Bench, name: &str) {
    let model = Reader::open(bench.dir.join("model.data")).unwrap();
    let event = |role| {
        model
            .events()
            .iter()
            .position(|it| it.role() == role)
            .unwrap()
    };
    let (waits, wakeups) = (event(EventRole::Waits), event(EventRole::Wakeups));
    let file = File::create(bench.dir.join(name)).unwrap();
    let mut writer = Writer::to_file(
        file,
        model.events(),
        model.features(),
        WriteOptions::default(),
    )
    .unwrap();
    let at = |tid: u64, time| Trailer {
        pid: 1,
        tid: tid as i32 + 1,
        time,
        ..Trailer::default()
    };
    for tid in 1..=THREADS as i32 {
        writer
            .write_record(&Record::Comm(Comm {
                pid: 1,
                tid,
                name: b"relay",
                ..Comm::default()
            }))
            .unwrap();
    }
    let (mut holder, mut since) = (0, [TURN; THREADS as usize]);
    for turn in 2..name.parse::<u64>().unwrap() + 2 {
        let dice = (turn.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 29)
            .wrapping_mul(0xbf58_476d_1ce4_e5b9)
            >> 32;
        let (next, time) = ((holder + 1 + dice % (THREADS - 1)) % THREADS, turn * TURN);
        let frames = (0..PLACES)
            .map(|depth| 0xffff_ffff_8100_0000 + 4096 * (depth + dice / THREADS % PLACES));
        let chain: Vec<_> = [context::KERNEL].into_iter().chain(frames).collect();
        let sample = |event, tid: u64, time, period, raw| Sample {
            event,
            misc: StackNote::new(StackEnd::NoUserStack).into_misc(misc::KERNEL),
            pid: 1,
            tid: tid as i32 + 1,
            time,
            period,
            raw,
            callchain: chain[..].into(),
            ..Sample::default()
        };
        let switch = |tid, misc| {
            Record::Switch(Switch {
                misc,
                other: None,
                trailer: at(tid, time),
            })
        };
        let length = time - since[next as usize];
        let wakeup = WakeupNote::new(next as i32 + 1, WakerContext::Thread).to_raw();
        let mut wait = WaitNote::new(length, false);
        wait.runnable = 1000;
        let wait = wait.to_whole_raw(&[]);
        for record in [
            Record::Sample(sample(wakeups, holder, time - 1000, 1, &wakeup)),
            switch(holder, misc::SWITCH_OUT),
            Record::Sample(sample(waits, next, time, length, &wait)),
            switch(next, 0),
        ] {
            writer.write_record(&record).unwrap();
        }
        (since[holder as usize], holder) = (time, next);
        if turn % 1000 == 0 {
            writer.finish_round().unwrap();
        }
    }
    writer.finish(model.features()).unwrap();
}
