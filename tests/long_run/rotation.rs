//! `--switch-output`, the limits on size, and what a kill or a full disk leaves.

use std::thread::sleep;
use std::time::Duration;

use prec_testkit::{Need, Perf, Run, Signal, require};

use crate::{PREC, REQUESTS, prec, requests, series, start, weight, with_service};

#[test]
fn every_request_is_in_one_file_with_its_names_and_a_long_wait_in_all() {
    let Some(dir) = with_service() else { return };
    std::fs::copy(dir.join("service"), dir.join("gone")).unwrap();
    let running = start(
        &dir,
        &format!("{REQUESTS} --off-cpu --switch-output=500ms -- ./gone 2.2 -1"),
    );
    std::fs::remove_file(dir.join("gone")).unwrap();
    let handled = requests(&running.wait().success());
    let files = series(&dir);
    assert!(
        files.len() >= 3 && !dir.join("perf.data").exists(),
        "{files:?}"
    );

    for perf in Perf::all() {
        let samples: Vec<_> = files.iter().flat_map(|it| dir.samples(&perf, it)).collect();
        let is_request = |it: &&prec_testkit::Sample| it.event.contains("getppid");
        let mut times: Vec<_> = samples
            .iter()
            .filter(is_request)
            .map(|it| it.time)
            .collect();
        times.dedup();
        assert_eq!(times.len() as u64, handled, "{perf}");
        assert!(
            samples
                .iter()
                .filter(is_request)
                .all(|it| it.comm == "worker" && it.has("handle_request"))
        );
    }
    let waited = |files: &str| weight(&dir, &format!("--view off-cpu {files}"), "await_shutdown");
    let (pieces, all): (Vec<_>, _) = (files.iter().map(|it| waited(it)).collect(), files.join(" "));
    assert!(
        pieces[..files.len() - 1].iter().all(|&it| it > 0),
        "{pieces:?}"
    );
    assert!(pieces.iter().sum::<u64>().abs_diff(waited(&all)) <= 10 && waited(&all) > 2_100_000);
    assert_eq!(
        weight(
            &dir,
            &format!("--view cpu {all} {}", files[1]),
            "handle_request"
        ),
        handled
    );
    let waits = prec(&dir, &format!("report --view waits {all}"))
        .run()
        .success()
        .stdout;
    let is_one = |line: &str| {
        line.trim_start().starts_with("1 ")
            && line.contains(" sleep ")
            && line.contains("await_shutdown")
    };
    assert!(waits.lines().any(is_one), "{waits}");

    let without_second = format!("report {} {}", files[0], files[2]);
    assert!(
        prec(&dir, &without_second)
            .run()
            .stdout
            .contains("No file covers")
    );
    prec(&dir, "report")
        .run()
        .failure()
        .says("prec report perf.data.[0-9]*");
}

#[test]
fn different_recordings_are_added_up_where_that_makes_sense() {
    let Some(dir) = with_service() else { return };
    let record = |args: &str| {
        requests(
            &prec(&dir, &format!("record {args} -- ./service 0.2 -1"))
                .run()
                .success(),
        )
    };
    let handled =
        record(&format!("{REQUESTS} -o a.data")) + record(&format!("{REQUESTS} -o b.data"));
    assert_eq!(
        weight(&dir, "-i a.data -i b.data", "worker;handle_request"),
        handled
    );
    record("-o c.data");
    record("-o d.data -F 99");
    for (args, cause) in [
        (
            "a.data c.data",
            "one has syscalls:sys_enter_getppid and another",
        ),
        ("a.data b.data -o a.json", "name the files of one"),
        (
            "a.data service",
            "cannot read service: not a perf.data file",
        ),
        ("a.data -", "can only be read alone"),
    ] {
        prec(&dir, &format!("report {args}"))
            .run()
            .failure()
            .says(cause);
    }
    prec(&dir, "report --by-count c.data d.data")
        .run()
        .failure()
        .says("different rates");
}

#[test]
fn sigusr2_rotates_and_only_the_newest_files_stay() {
    let Some(dir) = with_service() else { return };
    let other = dir.write("perf.data.2001010100000000", "of another recording");
    let running = start(
        &dir,
        "--switch-output --switch-max-files 2 -- ./service 100 -1",
    );
    for count in 1..=3 {
        running.signal(Signal::USR2);
        running.wait_until("a file is written", || {
            running.stderr().matches("Wrote").count() == count
        });
    }
    running.signal(Signal::TERM);
    let stderr = running.wait().says("wrote 4 files").stderr;
    let written = stderr
        .lines()
        .filter_map(|it| it.strip_prefix("Wrote ")?.split(' ').next());
    assert!(
        written.skip(2).eq(&series(&dir)[1..]) && other.exists(),
        "{stderr}"
    );
}

#[test]
fn sigusr2_does_not_end_a_plain_recording() {
    let Some(dir) = with_service() else { return };
    let running = start(&dir, &format!("{REQUESTS} -- ./service 1 -1"));
    running.signal(Signal::USR2);
    let outcome = running
        .wait()
        .success()
        .says("SIGUSR2 does nothing without");
    assert_eq!(
        weight(&dir, "perf.data", "handle_request"),
        requests(&outcome)
    );
}

#[test]
fn sizes_rotate_and_stop() {
    let Some(dir) = with_service() else { return };
    let outcome = prec(
        &dir,
        "record --switch-output=40K --max-size 150K -- ./service 100 -1 0",
    )
    .run();
    assert_eq!(outcome.says("reached --max-size").status.code(), Some(143));
    let sizes: Vec<_> = series(&dir)
        .iter()
        .map(|it| dir.join(it).metadata().unwrap().len())
        .collect();
    assert!(
        sizes.len() >= 2 && sizes[..sizes.len() - 1].iter().all(|&it| it >= 40 << 10),
        "{sizes:?}"
    );
    assert!(
        (150 << 10..500 << 10).contains(&sizes.iter().sum::<u64>()),
        "{sizes:?}"
    );
}

#[test]
fn a_kill_keeps_the_open_waits_and_a_restart_keeps_the_file() {
    let Some(dir) = with_service() else { return };
    let running = start(&dir, "--off-cpu --switch-output=1h -- ./service 100 -1");
    let waited = |file: &str| weight(&dir, &format!("--view off-cpu {file}"), "await_shutdown");
    running.wait_until("two seconds are on record", || {
        sleep(Duration::from_millis(300));
        waited("perf.data") > 2_000_000
    });
    let second = prec(&dir, "record --switch-output -- true").run();
    second
        .failure()
        .says("another recording is rotating perf.data");
    running.signal(Signal::KILL);
    drop(running);
    let before = waited("perf.data");
    prec(&dir, "unwind -i perf.data -o finished.data")
        .run()
        .success();
    assert_eq!(waited("finished.data"), before);
    let samples = dir.samples(&Perf::installed(), "finished.data");
    assert_eq!(
        samples
            .iter()
            .filter(|it| it.has("await_shutdown") && it.period > 2_000_000_000)
            .count(),
        1
    );

    prec(&dir, "record --switch-output=1h -- true")
        .run()
        .success();
    assert_eq!(waited(&series(&dir)[0]), before);
}

#[test]
fn a_full_disk_loses_no_file_that_was_written() {
    require!(Need::Tool("unshare"));
    let Some(dir) = with_service() else { return };
    let script = format!(
        "mkdir disk; mount -t tmpfs -o size=300k none disk
        {PREC} record --switch-output=200ms -o disk/perf.data -- ./service 100 -1 0
        status=$?; cp disk/* .; exit $status"
    );
    let outcome = dir
        .command("unshare")
        .args(["-m", "sh", "-c", &script])
        .run();
    let stderr = outcome.failure().says("No space left on device").stderr;
    let files = series(&dir);
    assert!(
        files.len() >= 2 && files.len() == stderr.matches("Wrote").count(),
        "{stderr}"
    );
    let counts = files
        .iter()
        .map(|it| dir.samples(&Perf::installed(), it).len() as u64);
    assert_eq!(
        counts.sum::<u64>(),
        weight(&dir, &format!("--by-count {}", files.join(" ")), "")
    );
    if dir.join("perf.data").exists() {
        prec(&dir, &format!("report perf.data {}", files.join(" ")))
            .run()
            .success();
    }
}
