//! Waits for the kernel's locks, against `perf lock contention` on the same file.

use std::collections::BTreeMap;

use prec_testkit::{Need, Perf, Run, Scratch, require};

use super::wakers::{Folded, report};
use crate::{PREC, build, record};

/// By type: the count, the total and the maximum. perf's table and prec's have the same columns.
fn rows(table: &str) -> BTreeMap<String, [f64; 3]> {
    let mut rows = BTreeMap::<_, [f64; 3]>::new();
    for words in table
        .lines()
        .map(|it| Vec::from_iter(it.split_whitespace()))
        .filter(|it| it.len() >= 9)
    {
        let time = |at: usize| {
            let unit = ["ns", "us", "ms", "s"]
                .iter()
                .position(|&it| it == words[at + 1])?;
            Some(words[at].parse::<f64>().ok()? * 1e3f64.powi(unit as i32))
        };
        if let (Ok(count), Some(total), Some(longest)) =
            (words[0].replace(',', "").parse::<f64>(), time(1), time(3))
        {
            let row = rows.entry(words[7].to_owned()).or_default();
            *row = [row[0] + count, row[1] + total, row[2].max(longest)];
        }
    }
    rows
}

#[test]
fn counts_and_times_are_perfs_and_lead_to_the_user_stack() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"), Need::Cpus(2));
    let dir = Scratch::alone();
    let mut command = record(&dir, &["--kernel-locks"]);
    command
        .arg(build(&dir, "record/kernel_locks.c"))
        .run()
        .success()
        .says("Lost: nothing");
    let table = report(&dir, "--view kernel-locks --top 999");
    let ours = rows(table.split_once("By caller").unwrap().1);
    let perf = dir
        .command(Perf::installed().program())
        .args(["lock", "contention", "-i", "perf.data"])
        .run()
        .success();
    let theirs = rows(&(perf.stdout + &perf.stderr));
    let (found, expected) = (ours["rwsem:W"], theirs["rwsem:W"]);
    assert!(
        (0..3).all(|it| (found[it] / expected[it] - 1.0).abs() < 0.04),
        "{found:?}, not {expected:?}"
    );
    // perf finds a caller by skipping a fixed number of frames, which does not suit every kernel.
    let mut callers = table.lines().filter(|it| it.contains("  rwsem:W  "));
    assert!(
        callers.any(|it| it.contains("  __vm_munmap  ") && it.contains("run > remap")),
        "{table}"
    );
    let count = |rows: &BTreeMap<_, [f64; 3]>| rows.values().map(|it| it[0]).sum::<f64>();
    assert!(
        (count(&ours) / count(&theirs) - 1.0).abs() < 0.1,
        "{table}{theirs:?}"
    );
    let stacks = Folded::of(&dir, "--view kernel-locks");
    stacks.assert_most("[kernel lock: rwsem", ";run;remap;*[kernel lock: rwsem");
}

#[test]
fn without_the_tracepoints_both_commands_say_so() {
    require!(Need::Root);
    let dir = Scratch::new();
    // An older kernel has no such directory.
    let script = format!(
        "mount -t tracefs none /sys/kernel/tracing 2> /dev/null; mount -t tmpfs none /sys/kernel/tracing/events/lock; \
         exec {PREC} record --kernel-locks true"
    );
    let refused = dir
        .command("unshare")
        .args(["--mount", "sh", "-c", &script])
        .run()
        .failure();
    refused
        .says("this kernel has no lock:contention_begin")
        .says("Linux 5.19");
    record(&dir, &["true"]).run().success();
    let refused = dir
        .command(PREC)
        .args(["report", "--view", "kernel-locks"])
        .run()
        .failure();
    refused.says("record with --kernel-locks");
}

#[test]
fn perf_reads_a_file_with_tracepoints_without_a_warning() {
    require!(Need::Root, Need::Perf);
    let dir = Scratch::new();
    record(
        &dir,
        &["-e", "sched:sched_waking", "sh", "-c", "sleep 0.01 | cat"],
    )
    .run()
    .success();
    let outcome = dir
        .command(Perf::installed().program())
        .arg("script")
        .run()
        .success();
    assert!(
        outcome.stdout.contains("sched_waking: comm=") && outcome.stderr.is_empty(),
        "{}",
        outcome.stderr
    );
}
