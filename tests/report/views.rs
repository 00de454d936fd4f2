//! Views, filters and the text report.

mod critical_path;
mod merged_waits;

use prec_format::{Comm, Lost, Record, Sample, Task, misc};
use prec_testkit::{Need, Run, Scratch, require};

use crate::made_up::{MS, MadeUp, PID, WHOLE, sample, trailer, two_threads};
use crate::{Folded, PREC, build_shop, perf_record, prec};

/// The text with single spaces between its words.
fn squeezed(text: &str) -> String {
    text.lines()
        .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ") + "\n")
        .collect()
}

#[test]
fn wall_adds_up_to_each_threads_elapsed_time() {
    let dir = Scratch::new();
    two_threads(&dir);
    let wall = Folded::of(&dir, "--symfs .");
    wall.assert_is(&[
        ("app;[cut: out of stack bytes];deep", 4_000),
        ("app;[running, not sampled]", 10_000),
        ("app;[stack unknown];[off-cpu: unknown]", 5_000),
        ("app;main;parse", 30_000),
        ("app;main;parse;[off-cpu: preempted]", 15_000),
        ("app;main;save", 6_000),
        ("app;main;save;pthread_mutex_lock;[off-cpu: lock]", 30_000),
        ("helper;serve", 2_000),
        ("helper;serve;poll;[off-cpu: poll]", 98_000),
    ]);
    assert_eq!([wall.with("app;"), wall.with("helper;")], [100_000; 2]);
    assert_eq!(
        Folded::of(&dir, "--symfs . --view off-cpu").total(),
        148_000
    );
    assert_eq!(
        Folded::of(&dir, "--symfs . -e offcpu-time").total(),
        148_000
    );
    Folded::of(
        &dir,
        "--symfs . --view cpu --mark-inferred --group-by thread",
    )
    .assert_is(&[
        ("app-10;[cut: out of stack bytes];deep", 4),
        ("app-10;[inferred];main;save", 6),
        ("app-10;main;parse", 30),
        ("helper-11;serve", 2),
    ]);
}

#[test]
fn filters_keep_what_they_name_and_clip_waits() {
    let dir = Scratch::new();
    two_threads(&dir);
    for (filter, samples) in [
        ("--pid 9,10", 42),
        ("--tid 11", 2),
        ("--comm app", 40),
        ("-C 1-3", 2),
        ("--to 0.0105", 10),
        ("--time 100.051,100.053", 3),
    ] {
        assert_eq!(
            Folded::of(&dir, &format!("--view cpu {filter}")).total(),
            samples,
            "{filter}"
        );
    }
    Folded::of(&dir, "--symfs . --from 0.075 --to 0.085 --group-by process").assert_is(&[
        ("app-10;main;parse;[off-cpu: preempted]", 5_000),
        ("app-10;main;save;pthread_mutex_lock;[off-cpu: lock]", 5_000),
        ("app-10;serve;poll;[off-cpu: poll]", 10_000),
    ]);
}

#[test]
fn text_has_the_summary_the_top_functions_and_the_tree() {
    let dir = Scratch::new();
    two_threads(&dir);
    let text = squeezed(&prec(&dir, "report --symfs . --view cpu").success().stdout);
    for part in [
        "Profile: 42 samples of cpu-clock over 100.0 ms, 2 threads in 1 process\n",
        "Stacks: 90.5% whole, 9.5% cut (out of stack bytes), 14.3% with inferred frames",
        "by self\nSelf Total Function Binary\n71.4% 30 71.4% 30 parse [jit]\n14.3% 6 14.3% 6 save [jit]\n",
        "by total\nSelf Total Function Binary\n0.0% 0 85.7% 36 main [jit]\n",
        "85.7% ├ main [jit]\n71.4% 71.4% │ ├ parse [jit]\n14.3% 14.3% │ └ save [jit]\n9.5% └ [cut: out of stack bytes]\n",
    ] {
        assert!(text.contains(part), "{part} in\n{text}");
    }
    let waits = squeezed(&prec(&dir, "report --symfs . --view waits").success().stdout);
    let table = "Count Total Maximum Average Threads Kind Caller Waits in\n\
        1 98.0 ms 98.0 ms 98.0 ms 1 poll serve poll\n\
        2 30.0 ms 20.0 ms 15.0 ms 1 lock save pthread_mutex_lock\n\
        1 15.0 ms 15.0 ms 15.0 ms 1 preempted parse\n\
        1 5.0 ms 5.0 ms 5.0 ms 1 unknown [stack unknown] in app\n";
    assert!(waits.ends_with(table), "{waits}");
}

#[test]
fn text_fits_the_terminal_and_owns_up_to_losses() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, None);
    let long = format!("space::Table<{}>::find", "Pair<Key, Value>, ".repeat(20));
    file.run(PID, 0..10, &vec![long.as_str(); 5000], WHOLE);
    file.add(Record::Lost(Lost {
        misc: 0,
        id: 1,
        count: 1234,
        trailer: trailer(PID, 11),
    }));
    file.finish(&"word ".repeat(100));
    let text = dir
        .command(PREC)
        .args(["report", "--symfs", "."])
        .env("COLUMNS", "64")
        .run()
        .success()
        .stdout;
    assert!(
        text.lines().all(|line| line.chars().count() <= 64),
        "{text}"
    );
    for part in [
        "lost 1,234 records",
        "100.0% 10 100.0% 10 space::Table<…>::find",
        "... 4995 frames",
    ] {
        assert!(squeezed(&text).contains(part), "{part} in\n{text}");
    }
}

#[test]
fn perfs_own_waits_are_read_in_both_layouts() {
    const BPF_OUTPUT: u64 = 10;
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, Some(BPF_OUTPUT));
    let chain = file.chain(&["main", "read"]);
    let head = [PID as u64 * 0x1_0000_0001, 600 * MS, chain.len() as u64];
    let mut raw: Vec<u8> = head
        .iter()
        .chain(&chain)
        .chain(&[0])
        .flat_map(|word| word.to_ne_bytes())
        .collect();
    raw.extend([0; 4]);
    let unmarked = |sample| Sample {
        event: 1,
        misc: misc::USER,
        ..sample
    };
    file.add(Record::Sample(Sample {
        raw: &raw,
        pid: 0,
        tid: 0,
        ..unmarked(sample(PID, 700, &[], WHOLE))
    }));
    let time = trailer(PID, 800).time;
    file.add(Record::Exit(Task {
        misc: 0,
        pid: PID,
        ppid: 1,
        tid: PID,
        ptid: 1,
        time,
        trailer: trailer(PID, 800),
    }));
    let chain = file.chain(&["main", "poll"]);
    file.add(Record::Sample(Sample {
        time: 0xffff_ffff_0000_0000,
        period: 7 * MS,
        ..unmarked(sample(PID, 0, &chain, WHOLE))
    }));
    file.finish("app");
    Folded::of(&dir, "--symfs .").assert_is(&[
        ("app;main;poll;[off-cpu: poll]", 7_000),
        ("app;main;read;[off-cpu: I/O]", 600_000),
    ]);
    prec(&dir, "report --format folded")
        .success()
        .says("over 800.0 ms")
        .says("each sum counts as one wait");
}

#[test]
fn a_group_member_is_weighed_by_what_its_counter_read() {
    require!(Need::Perf, Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    dir.compile("gcc", "report/shares.c", &["-O1", "-pthread"]);
    perf_record(&dir, "--no-inherit -e {cpu-clock,task-clock}:uS ./shares");
    let samples = dir.samples(&prec_testkit::Perf::installed(), "perf.data");
    let theirs: u64 = samples
        .iter()
        .filter(|s| s.event.starts_with("task-clock"))
        .map(|s| s.period)
        .sum();
    assert!(theirs > 100 * MS);
    assert_eq!(
        Folded::of(&dir, "-e task-clock").total(),
        (theirs + 500) / 1000
    );
    let halves =
        ["0%-50%", "50%/2"].map(|range| Folded::of(&dir, &format!("--time {range}")).total());
    assert!(halves[0] > 0 && halves[1] > 0);
    assert_eq!(halves[0] + halves[1], Folded::of(&dir, "").total());
}

#[test]
fn a_real_contended_lock_is_told_from_other_waits() {
    require!(Need::Root, Need::Nobody, Need::Tool("gcc"));
    for privileged in [true, false] {
        let dir = Scratch::alone();
        dir.compile("gcc", "report/waits.c", &["-O1", "-pthread"]);
        let run = |arguments: &str| {
            let mut prec = if privileged {
                dir.command(PREC)
            } else {
                dir.command_as_nobody(PREC)
            };
            prec.args(arguments.split(' ')).run().success().stdout
        };
        run("record --off-cpu -- ./waits");
        let table = squeezed(&run("report --view waits --top 100"));
        for row in [
            "2 lock update pthread_mutex_lock",
            "1 lock (condition) idle pthread_cond_wait",
            "1 poll serve poll",
            "1 sleep nap usleep",
        ] {
            assert!(table.contains(row), "{row} in\n{table}");
        }
        let wall = Folded::parse(&run("report --format folded --group-by thread"));
        let main = wall
            .0
            .keys()
            .find(|stack| stack.contains(";main;nap;"))
            .unwrap()
            .split(';')
            .next()
            .unwrap();
        let headline = table.split_once(" over ").unwrap().1;
        let (length, unit) = headline.split_once(',').unwrap().0.split_once(' ').unwrap();
        let elapsed = length.parse::<f64>().unwrap() * if unit == "s" { 1e6 } else { 1e3 };
        let accounted = wall.with(&format!("{main};")) as f64;
        assert!(
            (accounted / elapsed - 1.0).abs() < 0.03,
            "{accounted} of {elapsed} in {:#?}",
            wall.0
        );
    }
}

#[test]
fn mistakes_are_refused_with_the_fix() {
    let dir = Scratch::new();
    prec(&dir, "report")
        .failure()
        .says("make a recording with `prec record`");
    let mut file = MadeUp::new(&dir, None);
    file.run(PID, 0..1, &["main"], WHOLE);
    file.finish("app");
    for (arguments, message) in [
        ("--view wall", "record with --off-cpu"),
        ("--view waits -o x.svg", "use --view off-cpu"),
        ("-e cycles", "the events are cpu-clock"),
        ("--pid 1", "none of its samples match the filters"),
        ("--from 2 --to 1", "later than --from"),
        ("--symfs nowhere", "nowhere is not a directory"),
        ("-o perf.data", "a recording to read needs no flag"),
        ("-o /dev/full", "No space left"),
        ("-i tmp/perf-10.map", "cannot read tmp/perf-10.map"),
    ] {
        prec(&dir, &format!("report {arguments}"))
            .failure()
            .says(message);
    }
    prec(&dir, "report --format folded")
        .success()
        .says("run node with --perf-basic-prof");
}

#[test]
fn a_thread_that_execs_keeps_its_running_time_under_both_ids() {
    let dir = Scratch::new();
    let mut file = MadeUp::new(&dir, Some(3));
    let worker = PID + 1;
    file.name_thread(worker, b"worker");
    file.switch(worker, 0, 0);
    file.run(worker, 0..20, &["prepare"], WHOLE);
    file.add(Record::Exit(Task {
        pid: PID,
        tid: PID,
        time: trailer(PID, 20).time,
        trailer: trailer(PID, 20),
        ..Task::default()
    }));
    file.add(Record::Comm(Comm {
        misc: misc::COMM_EXEC,
        pid: PID,
        tid: PID,
        name: b"new",
        trailer: trailer(PID, 21),
    }));
    file.run(PID, 21..50, &["work"], WHOLE);
    file.wait(PID, 50..60, &["nap"], false);
    file.finish("app");
    let wall = Folded::of(&dir, "--symfs .");
    assert_eq!([wall.with("worker;"), wall.with("new;")], [21_000, 39_000]);
}

#[test]
fn a_thread_that_sleeps_with_a_lock_is_not_idle() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    // The naps make the run over ten times as long as the stall.
    build_shop(&dir, "-DNAP=15000");
    prec(&dir, "record --off-cpu -- ./shop 150").success();
    let table = prec(&dir, "report --view waits").success().stdout;
    let (busy, idle) = table.split_once("Threads that only wait for work").unwrap();
    assert!(
        busy.contains(" flush_to_disk ") && idle.contains(" stand_by "),
        "{table}"
    );
}
