//! Contention in servers and runtimes does not look like idleness.

use std::fs;

use prec_testkit::{Go, Need, Run, Scratch, fixture, require, skip};

use super::wakers::{Folded, report};
use crate::record;

#[test]
fn the_gil_is_a_lock_and_an_event_is_not() {
    require!(Need::Root, Need::File("/usr/bin/python3"));
    let dir = Scratch::alone();
    record(&dir, &["--off-cpu", "/usr/bin/python3"])
        .arg(fixture("python/gil.py"))
        .run()
        .success();
    let waits = Folded::of(&dir, "--view off-cpu");
    waits.assert_most(";compute", ";compute*[off-cpu: lock]");
    waits.assert_most(";idle", ";idle*[off-cpu: lock (condition)]");
}

#[test]
fn javas_monitors_and_locks_are_locks() {
    require!(Need::Root, Need::Tool("javac"));
    let dir = Scratch::alone();
    dir.command("javac")
        .args(["-d", "."])
        .arg(fixture("record/Monitors.java"))
        .run()
        .success();
    record(&dir, &["--off-cpu", "java", "Monitors"])
        .run()
        .success();
    let waits = Folded::of(&dir, "--view off-cpu");
    for (method, kind) in [
        ("enter", "lock"),
        ("acquire", "lock"),
        ("idle", "lock (condition)"),
        ("main;*sleep", "sleep"),
    ] {
        let method = format!(";Monitors.{method}");
        waits.assert_most(&method, &format!("{method}*[off-cpu: {kind}]"));
    }
    let table = report(&dir, "--view waits --top 99");
    let (busy, idle) = table.split_once("Threads that only wait for work").unwrap();
    assert!(
        busy.contains("  Monitors.enter ") && idle.contains("ReferenceQueue"),
        "{table}"
    );
}

#[test]
fn go_says_that_its_mutexes_cannot_be_seen() {
    require!(Need::Root, Need::Tool("go"));
    let dir = Scratch::new();
    Go::all()[0].build(&dir.join("mutex"), &[], &["record/mutex.go"]);
    record(&dir, &["--off-cpu", "./mutex"]).run().success();
    let table = report(&dir, "--view waits");
    assert!(
        table.contains("Go parks goroutines, not threads"),
        "{table}"
    );
}

#[test]
fn a_row_lock_leads_to_the_backend_that_holds_it() {
    require!(Need::Root, Need::Nobody);
    let versions = fs::read_dir("/usr/lib/postgresql")
        .into_iter()
        .flatten()
        .flatten();
    let Some(bin) = versions
        .map(|it| it.path().join("bin"))
        .filter(|it| it.join("initdb").exists())
        .max()
    else {
        return skip("needs PostgreSQL");
    };
    let dir = Scratch::alone();
    let socket = dir.path().to_str().unwrap();
    let tool = |name: &str, arguments: &[&str]| {
        let mut command = dir.command_as_nobody(bin.join(name));
        command.args(arguments);
        command
    };
    tool("initdb", &["--no-sync", "-U", "test", "--locale=C", "data"])
        .run()
        .success();
    let server = tool("postgres", &["-D", "data", "-F", "-h", "", "-k", socket]).start();
    server.wait_for("ready to accept");
    let psql = |statements: &[&str]| {
        let mut command = tool("psql", &["-XAtq", "-U", "test", "-h", socket, "postgres"]);
        command.args(statements.iter().flat_map(|it| ["-c", it]));
        command
    };
    psql(&["create table stock as select 1 as amount"])
        .run()
        .success();

    let pid = server.pid().to_string();
    let recorder = record(&dir, &["--off-cpu", "-p", &pid]).start();
    recorder.wait_until("the file", || dir.join("perf.data").exists());
    let (whoami, update) = (
        "select pg_backend_pid()",
        "update stock set amount = amount + 1",
    );
    let until_awaited = "do $$ begin while not exists (select from pg_locks where not granted) loop \
        perform pg_sleep(0.01); end loop; end $$";
    let holder = psql(&[
        whoami,
        "begin",
        update,
        "select 'held'",
        until_awaited,
        // Past the second after which the waiter looks for a deadlock.
        "select pg_sleep(1.2)",
        "commit",
    ])
    .start();
    holder.wait_for("held");
    let waiter = psql(&[whoami, update]).run().success().stdout;
    let holder = holder.wait().success().stdout;
    recorder.signal(rustix::process::Signal::INT);
    recorder.wait().success();
    server.signal(rustix::process::Signal::INT);
    server.wait();

    let [waiter, holder] = [&waiter, &holder].map(|it| it.lines().next().unwrap());
    let path = Folded::of(
        &dir,
        &format!("--view critical-path --group-by thread --tid {waiter}"),
    );
    let through_holder = format!("XactLockTableWait*[woken by postgres-{holder}]");
    path.assert_most("XactLockTableWait", &through_holder);
    assert!(path.with(&format!("{through_holder}*pg_sleep*[woken by timer]")) > 1.1);
    let table = report(&dir, &format!("--view waits --tid {waiter} --top 1"));
    let is_row = |it: &str| it.contains("  lock  ") && it.contains(&format!("postgres-{holder}"));
    assert!(table.lines().any(is_row), "{table}");
}
