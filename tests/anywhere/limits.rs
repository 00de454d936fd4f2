//! Running out of descriptors or of room in the rings, and whether the advice helps.

use prec_testkit::{Need, Perf, Scratch, require};

use crate::{assert_spins, count, ready, shell, spin};

#[track_caller]
fn number_after(text: &str, words: &str) -> usize {
    let (_, rest) = text.split_once(words).unwrap_or_else(|| panic!("{text}"));
    let digits = rest.split(|it: char| !it.is_ascii_digit()).next();
    digits.unwrap().parse().unwrap()
}

#[test]
fn the_descriptors_that_a_refusal_counts_are_those_used_and_enough() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    spin(&dir);
    let crowd = dir.compile("gcc", "faults/crowd.c", &["-O2", "-pthread"]);
    let crowd = ready(dir.command(crowd).args(["100", "100"]));
    let spinner = ready(&mut dir.command("./spin"));
    dir.write("let", crate::targets::LET_IT_RUN);
    let (pids, spinner) = (format!("{},{}", crowd.pid(), spinner.pid()), spinner.pid());
    for flags in ["", "--off-cpu", "-e {cpu-clock,page-faults} -e cs -C 0"] {
        let attach = |limit| {
            let command = format!("sh -c 'sh let {spinner}; ls /proc/$PPID/fd'");
            let record = format!("$PREC record {flags} -p {pids} -- {command}");
            shell(&dir, &format!("set +B; ulimit -n {limit}; {record}"))
        };
        let refusal = attach(64).failure().says("of 102 threads").stderr;
        let needed = number_after(&refusal, "it needs ");
        assert!(number_after(&refusal, "ulimit -Hn ") >= needed);
        attach(needed - 1).failure().says("ulimit -Hn");

        let used = attach(needed).success().stdout.lines().count();
        let each = number_after(&refusal, "descriptors, ");
        assert!(
            (each * 102..needed).contains(&used),
            "{used} were open: {refusal}"
        );
        if !flags.contains("-C") {
            assert_spins(&dir.samples(&Perf::installed(), "perf.data"));
        }
    }
}

#[test]
fn the_advice_on_lost_switch_records_keeps_them() {
    require!(
        Need::Nobody,
        Need::Tool("gcc"),
        Need::Tool("taskset"),
        Need::Tool("setpriv")
    );
    const ROUNDS: u64 = 25_000;
    const LOST: &str = "switch records in full rings";
    let dir = Scratch::new();
    dir.compile("gcc", "programs/pingpong.c", &["-O2"]);
    // The recorder gets no CPU all through the storm.
    let storm = format!("kill -STOP $PPID; taskset -c 0 ./pingpong {ROUNDS}; kill -CONT $PPID");
    dir.write("storm", storm);
    let record = |prefix: &str, flags: &str| {
        let script = format!("rm -f perf.data; {prefix} $PREC record -N -F 9 {flags} -- sh storm");
        shell(&dir, &script).success()
    };

    let summary = record("", "--off-cpu").says(LOST).stderr;
    assert!(!summary.contains("--no-switch-events"), "{summary}");
    let size = number_after(&summary, "`-m ");
    let summary = record("", &format!("--off-cpu -m {size}M")).stderr;
    assert!(!summary.contains(LOST), "{summary}");
    // In each round both processes leave the CPU and come back.
    assert!(count(&dir, "perf.data", "SWITCH") >= 4 * ROUNDS - 4);

    let nobody = "ulimit -l 1024; setpriv --reuid=65534 --regid=65534 --clear-groups";
    record(nobody, "")
        .says(LOST)
        .says("`ulimit -l ")
        .says("--no-switch-events");
    let summary = record(nobody, "--no-switch-events").stderr;
    assert!(!summary.contains(LOST), "{summary}");
}
