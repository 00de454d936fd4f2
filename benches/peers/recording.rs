//! The overhead of recording, in the recorder and in the recorded program.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use prec_testkit::Run;

use crate::measure::{Bench, anonymous_megabytes, compare, print_paired, quartiles};

const PYWORK: &str = "/usr/bin/python3 pywork.py";
const PERF_DWARF: &str = "perf record -F 999 --call-graph dwarf";
const BOTH: &str = "sh -c g++ -O2 -c heavy.cpp & /usr/bin/python3 pywork.py 40; wait";

/// The file's size and its whole stacks. perf's dumps are judged by how far prec can unwind them.
fn remark(bench: &Bench, recorder: &str) -> String {
    match recorder.split(' ').next() {
        Some("prec") => format!(
            "({:.1} MB, {})",
            bench.megabytes("perf.data"),
            bench.whole("perf.data")
        ),
        Some("perf") if recorder.contains("dwarf") => {
            let size = bench.megabytes("perf.data");
            bench
                .command("prec unwind -q -o chains.data")
                .run()
                .success();
            format!("({size:.1} MB, {})", bench.whole("chains.data"))
        }
        Some("perf") => format!("({:.1} MB)", bench.megabytes("perf.data")),
        _ => String::new(),
    }
}

/// The recorder's own CPU time while attached to Python for five seconds.
pub fn recorder_cpu(bench: &Bench) {
    let python = bench.command(&format!("{PYWORK} 1000000")).start();
    sleep(Duration::from_millis(300));
    let mut recorders = vec!["prec record --no-runtimes", "prec record", PERF_DWARF];
    match std::env::var_os("STACKPULSE") {
        Some(_) => recorders.push("stackpulse"),
        None => println!("stackpulse is left out: build benches/stackpulse, and set STACKPULSE"),
    }
    compare("s CPU", 9, &recorders, |recorder| {
        let cost = bench.run(&match recorder {
            "stackpulse" => format!("stackpulse {} 5", python.pid()),
            _ => format!("{recorder} -p {} -- sleep 5", python.pid()),
        });
        (cost.cpu, remark(bench, recorder))
    });
}

/// Python's own measure of its time, in many short paired runs.
pub fn slowdown(bench: &Bench) {
    // The machine's speed drifts, so pairs must be close. BPF events would hold perf up a second.
    let names = [
        "env",
        "perf record -N -B --no-bpf-event -F 999 -g --",
        "prec record --",
    ];
    let times = compare("s", 601, &names, |recorder| {
        (
            bench.run(&format!("{recorder} {PYWORK} 2")).printed(),
            remark(bench, recorder),
        )
    });
    for (label, more, less) in [("perf", 1, 0), ("prec", 2, 0), ("prec beyond perf", 2, 1)] {
        print_paired(label, &times[more], &times[less]);
    }
}

/// What a small dump would save, if BPF copied the rest of each stack.
pub fn small_dumps(bench: &Bench) {
    let names = [
        "env",
        "prec record --no-runtimes --",
        "prec record --no-runtimes --call-graph dwarf,4096 --",
    ];
    let times = compare("s", 151, &names, |recorder| {
        let cost = bench.run(&format!("{recorder} {PYWORK} 2"));
        (cost.printed(), remark(bench, recorder))
    });
    for (label, more, less) in [("64 KiB", 1, 0), ("4 KiB", 2, 0), ("4 KiB beyond 64", 2, 1)] {
        print_paired(label, &times[more], &times[less]);
    }
}

pub fn start_up(bench: &Bench) {
    compare(
        "s",
        9,
        &[
            "prec record -- true",
            "perf record --call-graph dwarf -- true",
        ],
        |line| (bench.run(line).wall, String::new()),
    );
}

pub fn file_size(bench: &Bench) {
    let perf = format!("{PERF_DWARF} -a --switch-events");
    compare(
        "MB",
        3,
        &["prec record -a", &perf, "prec record -a -z"],
        |recorder| {
            bench.run(&format!("{recorder} -- {BOTH}"));
            (bench.megabytes("perf.data"), remark(bench, recorder))
        },
    );
}

/// The whole machine with two CPUs kept busy, at rising rates.
pub fn loss_free_rate(bench: &Bench) {
    for rate in [10_000, 10_000, 10_000, 15_000, 20_000, 30_000] {
        let cost = bench.run(&format!("prec record -a -F {rate} -- {BOTH}"));
        println!(
            "prec {rate:6} Hz: {}, {}",
            cost.summary("Lost"),
            bench.whole("perf.data")
        );
    }
    let cost = bench.run(&format!("{PERF_DWARF},65528 -a -- {BOTH}"));
    let loss = cost.summary("Processed");
    println!(
        "perf    999 Hz with 64 KiB dumps: {}",
        if loss.is_empty() {
            "lost nothing"
        } else {
            &loss
        }
    );
}

/// The recorder's memory during a parallel build of half a minute.
pub fn memory(bench: &Bench) {
    let build = "sh -c for job in 1 2 3 4; do (while :; do g++ -O1 -c heavy.cpp -o $job.o; done) & done; sleep 30; kill $(pgrep -P $$); wait";
    let mut recorder = bench
        .command(&format!("prec record -q -a -- {build}"))
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut readings = Vec::new();
    while recorder.try_wait().unwrap().is_none() {
        readings.extend(anonymous_megabytes(recorder.id()));
        sleep(Duration::from_millis(100));
    }
    let peaks = readings
        .chunks(readings.len().div_ceil(6))
        .map(|part| format!("{:.1}", part.iter().copied().fold(0.0, f64::max)));
    println!(
        "peak MB in each sixth: {}  ({})",
        peaks.collect::<Vec<_>>().join(" "),
        bench.whole("perf.data")
    );
    // The last compilers finish on their own.
    sleep(Duration::from_secs(10));
}

/// pingpong on one CPU, by its own clock.
pub fn off_cpu(bench: &Bench) {
    let perf = "perf record -N -B -e context-switches -c 1 --call-graph dwarf --";
    compare(
        "s",
        15,
        &[
            "env",
            "prec record --no-switch-events --",
            "prec record --",
            "prec record --off-cpu --no-wakeups --",
            "prec record --off-cpu --",
            perf,
        ],
        |recorder| {
            let time = bench
                .run(&format!("{recorder} taskset -c 0 ./pingpong 50000"))
                .printed();
            if !recorder.contains("--off-cpu") {
                return (time, remark(bench, recorder));
            }
            let folded = bench
                .command("prec report --view off-cpu --format folded")
                .output()
                .unwrap()
                .stdout;
            let folded = String::from_utf8_lossy(&folded);
            let total = |part: &str| {
                folded
                    .lines()
                    .filter(|it| it.contains(part))
                    .filter_map(|it| it.rsplit(' ').next()?.parse::<usize>().ok())
                    .sum()
            };
            let share = crate::measure::percent(total("main;relay"), total(""));
            (
                time,
                format!(
                    "({:.1} MB, {share} of the waiting under main;relay)",
                    bench.megabytes("perf.data")
                ),
            )
        },
    );
}

/// The share of whole stacks beyond the kernel's 64 KiB.
pub fn deep(bench: &Bench) {
    let shares = compare("% whole", 5, &["./deep 40", "./deep 200"], |program| {
        bench.run(&format!("prec record -- {program}"));
        let whole = bench.whole("perf.data");
        (
            whole.split('%').next().unwrap().parse().unwrap(),
            String::new(),
        )
    });
    assert!(
        quartiles(&shares[1])[1] >= 95.0,
        "deep 200 is under its target"
    );
}
