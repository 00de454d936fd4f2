//! Threads whose time is easily lost: one that execs, and those too short for a sample.

use prec_testkit::{Need, Run, Scratch, require};

use super::{assert_near, reported};
use crate::{PREC, build, record};

#[test]
fn a_thread_that_execs_has_all_its_time_in_the_wall_view() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let outcome = record(&dir, &["--off-cpu", "-e", "cpu-clock"])
        .arg(build(&dir, "record/threads.c"))
        .arg("exec")
        .run()
        .success();
    let elapsed: f64 = outcome.stdout.trim().parse().unwrap();
    let wall = reported(&dir, "--view wall");
    // The main thread waits in pthread_join until the exec.
    let own = wall("") - wall("join");
    assert_near("the thread", own, elapsed, 0.05);
    assert_near("its sleep", wall("usleep"), 0.2, 0.05);
    assert!(wall("") - wall("[off-cpu") > 0.28);
}

#[test]
fn the_report_says_when_threads_were_too_short_for_their_samples() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    let program = build(&dir, "record/threads.c");
    for (mode, is_said) in [("short", true), ("exec", false)] {
        let mut command = record(&dir, &["-e", "cpu-clock"]);
        command.arg(&program).arg(mode).run().success();
        let report = dir.command(PREC).arg("report").run().success().stdout;
        assert_eq!(report.contains("undercounted"), is_said, "{report}");
    }
}
