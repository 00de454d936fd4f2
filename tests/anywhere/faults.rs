//! What is left after a crash, a full disk, overload or a hostile process.

use std::fs;
use std::io::Read;
use std::process::Stdio;

use prec_testkit::{Need, Perf, Run, Running, Scratch, Signal, parse_script, require, wait_until};

use crate::{assert_spins, count, now, prec, ready, record, shell, spin};

/// A recorder of `spin` whose file already holds some samples.
fn under_way(dir: &Scratch, flags: &str) -> Running {
    spin(dir);
    let recorder = prec(dir, &format!("record {flags} -- ./spin")).start();
    recorder.wait_until("the file has samples", || {
        count(dir, "perf.data", "SAMPLE") >= 20
    });
    recorder
}

/// What perf makes of a file whose header was never finished, which the newest remarks on.
fn unfinished(dir: &Scratch, perf: &Perf, file: &str) -> Vec<prec_testkit::Sample> {
    let script = dir
        .command(perf.program())
        .args(prec_testkit::Sample::SCRIPT_ARGS)
        .args(["-i", file])
        .run()
        .success();
    assert!(
        script
            .stderr
            .lines()
            .all(|line| line.contains("NRCPUS") || line.is_empty()),
        "{perf}: {}",
        script.stderr
    );
    parse_script(&script.stdout)
}

#[test]
fn a_growing_file_can_be_read_and_sigkill_costs_at_most_a_second() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::alone();
    let recorder = under_way(&dir, "-F 499");
    let started = now();
    assert_spins(&unfinished(&dir, &Perf::installed(), "perf.data"));
    wait_until("a second could be missing", || {
        now() > started + 1_200_000_000
    });

    let killed = now();
    recorder.signal(Signal::KILL);
    recorder.wait();
    for perf in Perf::all() {
        let samples = unfinished(&dir, &perf, "perf.data");
        assert_spins(&samples);
        let missing = killed.saturating_sub(samples.last().unwrap().time);
        assert!(
            missing <= 1_000_000_000,
            "{perf} lacks the last {missing} ns"
        );
    }
}

#[test]
fn a_killed_compressed_file_is_read_and_made_whole() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let recorder = under_way(&dir, "-z");
    recorder.signal(Signal::KILL);
    recorder.wait();
    assert!(
        prec(&dir, "report --format folded")
            .run()
            .success()
            .stdout
            .contains(";main;outer;inner ")
    );
    prec(&dir, "unwind -i perf.data -o whole.data")
        .run()
        .success();
    let samples = dir.samples(&Perf::installed(), "whole.data");
    assert_spins(&samples);
    assert_eq!(samples.len() as u64, count(&dir, "perf.data", "SAMPLE"));
}

#[test]
fn a_full_disk_ends_the_recording_and_leaves_it_valid() {
    require!(
        Need::Root,
        Need::Tool("gcc"),
        Need::Tool("unshare"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    let record = "$PREC record -F 4000 -o disk/perf.data -- sh -c 'echo $$ > pid; exec ./spin'";
    dir.write("full", format!("mkdir disk; mount -t tmpfs -o size=200k none disk; trap 'cp disk/perf.data .' EXIT; {record}"));
    // A limit on file size comes as a signal too, which must not be fatal.
    for (script, cause) in [
        ("unshare -m sh -e full".into(), "No space left"),
        (
            format!("ulimit -f 200; {}", record.replace("disk/", "")),
            "too large",
        ),
    ] {
        let outcome = shell(
            &dir,
            &format!(
                "status=0; ({script}) || status=$?; ! kill -0 $(cat pid) || exit 0; exit $status"
            ),
        );
        outcome.failure().says(cause);
        for perf in Perf::all() {
            assert_spins(&unfinished(&dir, &perf, "perf.data"));
        }
    }
}

#[test]
fn a_closed_pipe_ends_the_recording_with_an_error() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    let mut recorder = prec(&dir, "record -o - -- ./spin")
        .stdout(Stdio::piped())
        .start_keeping_stdout();
    let mut start = vec![0; 8192];
    recorder
        .child()
        .stdout
        .take()
        .unwrap()
        .read_exact(&mut start)
        .unwrap();
    assert!(
        start.starts_with(b"PERFILE2"),
        "the command's output is mixed into the recording"
    );
    recorder.wait().failure().says("pipe").says("ready");
    dir.write("start.data", start);
    prec(&dir, "dump -i start.data --stats").run().success();
    assert!(count(&dir, "start.data", "TOTAL") > 0);
}

#[test]
fn a_command_never_escapes_the_recording_in_silence() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    shell(
        &dir,
        "chown 65534 spin; chmod u+s spin; $PREC record -- ./spin 30",
    )
    .failure()
    .says("setuid");
    record(&dir, "-o no/such/directory -- touch ran")
        .failure()
        .says("no/such/directory");
    assert!(!dir.join("ran").exists());
}

#[test]
fn a_command_with_file_capabilities_is_refused_to_a_user_who_lacks_them() {
    require!(Need::Nobody, Need::Tool("gcc"), Need::Tool("setcap"));
    let dir = Scratch::new();
    spin(&dir);
    shell(&dir, "setcap cap_net_raw=ep spin").success();
    let mut unprivileged = dir.command_as_nobody(crate::PREC);
    unprivileged
        .args(["record", "./spin", "50"])
        .run()
        .failure()
        .says("file capabilities");
    record(&dir, "./spin 50").success();
    assert!(count(&dir, "perf.data", "SAMPLE") > 10);
}

#[test]
fn an_output_that_cannot_be_renamed_is_refused_before_the_command_starts() {
    require!(Need::Recording);
    let dir = Scratch::new();
    dir.write("perf.data", "precious");
    dir.write("perf.data.old/file", "");
    record(&dir, "-- touch ran")
        .failure()
        .says("perf.data.old is a directory");
    assert!(!dir.join("ran").exists());
}

#[test]
fn another_users_link_does_not_lead_the_output_to_a_device() {
    require!(Need::Root);
    let dir = Scratch::new();
    shell(
        &dir,
        "ln -s /dev/full ours; ln -s /dev/full theirs; chown -h 65534 theirs",
    )
    .success();
    record(&dir, "-o ours -- true")
        .failure()
        .says("No space left");
    record(&dir, "-o theirs -- true").success();
    assert!(fs::symlink_metadata(dir.join("theirs")).unwrap().is_file());
}

#[test]
fn unwinding_never_rotates_the_previous_output_over_its_input() {
    require!(Need::Recording);
    let dir = Scratch::new();
    record(&dir, "--no-unwind -- true").success();
    let dumps = fs::read(dir.join("perf.data")).unwrap();
    shell(&dir, "$PREC unwind -i perf.data -o perf.data").success();
    for input in ["perf.data.old", "- < perf.data.old"] {
        shell(&dir, &format!("$PREC unwind -o perf.data -i {input}"))
            .failure()
            .says("which is the input");
    }
    assert!(fs::read(dir.join("perf.data.old")).unwrap() == dumps);
}

#[test]
fn the_command_inherits_nothing_of_ours() {
    require!(Need::Recording);
    let dir = Scratch::new();
    dir.write(
        "state",
        "ls /proc/self/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status",
    );
    // A shell's background jobs ignore these two, which prec does not pass on.
    let direct = shell(&dir, "env --default-signal=INT,QUIT sh state 7< state")
        .success()
        .stdout;
    assert_eq!(
        shell(&dir, "$PREC record -- sh state 7< state")
            .success()
            .stdout,
        direct
    );
}

/// The samples that `perf report` says were lost.
fn lost(dir: &Scratch) -> u64 {
    let report = dir
        .command("perf")
        .args(["report", "--stdio", "-g", "none", "--no-children"])
        .run()
        .success()
        .stdout;
    let number = |line: &str| line.strip_prefix("# Total Lost Samples: ")?.parse().ok();
    report
        .lines()
        .find_map(number)
        .unwrap_or_else(|| panic!("{report}"))
}

#[test]
fn every_sample_that_a_stopped_recorder_misses_is_counted() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    const FAULTS: u64 = 20_000;
    let dir = Scratch::new();
    let program = dir.compile("gcc", "faults/faults.c", &["-O2"]);
    let target = ready(dir.command(program).arg(FAULTS.to_string()));
    let flags = format!(
        "-e page-faults:u -c 1 --no-switch-events -p {}",
        target.pid()
    );
    let recorder = prec(&dir, &format!("record {flags} -- sh -c"))
        .arg("echo attached; exec sleep 1000")
        .start();
    recorder.wait_for("attached");
    recorder.signal(Signal::STOP);
    target.signal(Signal::USR1);
    target.wait().success();
    recorder.signal(Signal::CONT);
    recorder.signal(Signal::TERM);
    recorder.wait().says("samples in full rings");

    let (kept, lost) = (count(&dir, "perf.data", "SAMPLE"), lost(&dir));
    // The program's exit takes a few faults of its own.
    assert!(
        lost > 0 && (FAULTS..FAULTS + 100).contains(&(kept + lost)),
        "{kept} kept and {lost} lost"
    );
}

#[test]
fn the_highest_rate_in_a_fork_storm_gives_a_valid_file_in_bounded_memory() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::alone();
    let program = dir.compile("gcc", "faults/faults.c", &["-O2"]);
    let storm = ready(dir.command(program).args(["0", "100000000"]));
    storm.signal(Signal::USR1);
    // The data limit turns memory without a bound into a failure: the dumps come at gigabytes a second.
    let summary = shell(
        &dir,
        "ulimit -d $((512 * 1024)); $PREC record -a -F max --duration 1",
    )
    .success()
    .stderr;
    drop(storm);
    let told = summary.lines().filter_map(|line| {
        let (number, what) = line.strip_prefix("Lost: ")?.split_once(' ')?;
        what.starts_with("sample")
            .then(|| number.replace(',', "").parse::<u64>().unwrap())
    });
    assert_eq!(told.sum::<u64>(), lost(&dir), "{summary}");
    let stats = dir
        .command("perf")
        .args(["report", "--stats"])
        .run()
        .success()
        .stdout;
    let seen = |line: &str| {
        line.trim()
            .strip_prefix("SAMPLE events:")?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    };
    assert_eq!(
        stats.lines().find_map(seen),
        Some(count(&dir, "perf.data", "SAMPLE")),
        "{stats}"
    );
    assert!(count(&dir, "perf.data", "EXIT") > 10);
}

#[test]
fn a_process_that_spoils_its_files_cannot_hurt_the_recorder() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    dir.compile_as(
        "library",
        "gcc",
        "faults/spoil.c",
        &["-O2", "-shared", "-fPIC", "-DLIBRARY"],
    );
    dir.compile("gcc", "faults/spoil.c", &["-O2", "-ldl"]);
    dir.write("bystander", "untouched");
    let ways = [
        "truncate",
        "scramble",
        "fifo",
        "device",
        "symlink",
        "directory",
    ];
    // Some are spoilt before the recorder has opened them, some after.
    let each = "for ms in 0 150; do cp library $how-$ms; ./spoil ./$how-$ms $how $ms & done";
    dir.write(
        "all",
        format!("for how in {}; do {each}; done; wait", ways.join(" ")),
    );
    record(&dir, "-F 499 -- sh all").success();

    let folded = prec(&dir, "report --format folded").run().success().stdout;
    assert!(folded.contains(";callback;spin "), "{folded}");
    prec(&dir, "archive").run().success();
    assert_eq!(fs::read(dir.join("bystander")).unwrap(), b"untouched");
    let expected = ["all", "bystander", "home", "library", "spoil", "perf.data"];
    for entry in fs::read_dir(dir.path()).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        assert!(
            expected.iter().chain(&ways).any(|it| name.starts_with(it)),
            "{name} was written"
        );
    }
}
