//! -p, -t, -G and -C, and recording without privilege.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::PathBuf;

use prec_record::host::{Cgroup, CpuSet};
use prec_record::synthesize::threads;
use prec_testkit::{Need, Perf, Run, Running, Scratch, require, skip};

use crate::{PREC, assert_spins, ready, record, shell, spin};

/// Waits until a process has had another 50 ms of CPU, however busy the machine is.
pub const LET_IT_RUN: &str = r#"used() { cut -d' ' -f14 /proc/$1/stat; }
for p; do until=$(($(used $p) + 5)); while [ $(used $p) -lt $until ]; do sleep 0.02; done; done"#;

fn crowd(dir: &Scratch, first: u32, most: u32) -> Running {
    let program = dir.compile("gcc", "faults/crowd.c", &["-O2", "-pthread"]);
    dir.write(
        "release",
        "kill -USR1 $1; until [ -e done ]; do sleep 0.02; done",
    );
    ready(
        dir.command(program)
            .args([first, most].map(|count| count.to_string())),
    )
}

/// How many faults in `touch` were sampled in each thread.
fn touches(dir: &Scratch) -> HashMap<i32, usize> {
    let mut counts = HashMap::new();
    for sample in dir
        .samples(&Perf::installed(), "perf.data")
        .iter()
        .filter(|it| it.has("touch"))
    {
        assert_eq!(sample.comm, "crowd");
        *counts.entry(sample.tid).or_default() += 1;
    }
    counts
}

#[track_caller]
fn assert_each_thread_once(dir: &Scratch) {
    let threads: usize = fs::read_to_string(dir.join("done"))
        .unwrap()
        .parse()
        .unwrap();
    let mut counts = touches(dir);
    assert_eq!(counts.len(), threads, "threads were missed");
    counts.retain(|_, count| *count != 3);
    assert!(
        counts.is_empty(),
        "these threads did not get 3 samples: {counts:?}"
    );
}

const FAULTS: &str = "-e page-faults:u -c 1 --call-graph none";

#[test]
fn threads_born_during_the_attach_are_recorded_exactly_once() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::alone();
    let crowd = crowd(&dir, 200, 1500);
    record(
        &dir,
        &format!("{FAULTS} -p {0} -- sh release {0}", crowd.pid()),
    )
    .success();
    assert_each_thread_once(&dir);
}

#[test]
fn six_hundred_threads_fit_under_a_soft_limit_of_1024() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let crowd = crowd(&dir, 600, 600);
    let attach = format!(
        "$PREC record {FAULTS} -p {0} -- sh -c 'ulimit -n; sh release {0}'",
        crowd.pid()
    );

    shell(&dir, &format!("ulimit -n 256; {attach}"))
        .failure()
        .says("ulimit -Hn");
    let outcome = shell(&dir, &format!("ulimit -Sn 1024; {attach}")).success();
    assert_eq!(
        outcome.stdout, "1024\n",
        "the command must get the original limit"
    );
    assert_each_thread_once(&dir);
}

#[test]
fn a_thread_list_records_those_threads_alone() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let crowd = crowd(&dir, 6, 6);
    let mut tids = threads(crowd.pid()).unwrap();
    tids.retain(|&tid| tid != crowd.pid());
    let (a, b) = (tids[1], tids[4]);
    record(
        &dir,
        &format!("{FAULTS} -t {a},{b},{a} -- sh release {}", crowd.pid()),
    )
    .success();
    assert_eq!(touches(&dir), [(a as i32, 3), (b as i32, 3)].into());
}

#[test]
fn a_trailing_command_times_an_attach_and_is_not_recorded() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let program = spin(&dir);
    let [a, b] = [(); 2].map(|()| ready(&mut dir.command(&program)));
    dir.write("wait", LET_IT_RUN);
    record(
        &dir,
        &format!("-p {0},{1} -- sh wait {0} {1}", a.pid(), b.pid()),
    )
    .success();
    assert!(!a.has_ended() && !b.has_ended());

    let samples = dir.samples(&Perf::installed(), "perf.data");
    let pids: HashSet<_> = samples.iter().map(|it| it.pid as u32).collect();
    assert_eq!(pids, [a.pid(), b.pid()].into());
    for pid in pids {
        assert_spins(samples.iter().filter(|it| it.pid as u32 == pid));
    }
}

#[test]
fn an_attach_ends_with_its_target() {
    require!(Need::Recording);
    let dir = Scratch::new();
    let target = dir.command("sleep").arg("1000").start();
    let recorder = crate::prec(&dir, &format!("record -p {}", target.pid())).start();
    recorder.wait_until("it writes", || dir.join("perf.data").exists());
    drop(target);
    recorder.wait().success();
}

#[test]
fn targets_that_do_not_exist_are_refused() {
    require!(Need::Root);
    let dir = Scratch::new();
    let online = format!("online CPUs are {}", CpuSet::online());
    for (args, message) in [
        ("-C 12323431", online.as_str()),
        ("-a -C 0-4294967295", &online),
        ("-C 1-0", "not a CPU list"),
        ("-p 4194305", "4194305"),
        ("-t 4194305", "4194305"),
        ("-p 0", "ids above 0"),
        ("-p 4294967295", "4294967295"),
        ("-G no/such/group", "cgroup"),
    ] {
        record(&dir, &format!("{args} -- touch ran"))
            .failure()
            .says(message);
        assert!(
            !dir.join("ran").exists() && !dir.join("perf.data").exists(),
            "{args}"
        );
    }
}

#[test]
fn a_cpu_list_records_those_cpus_alone() {
    require!(
        Need::Root,
        Need::Cpus(2),
        Need::Tool("gcc"),
        Need::Tool("taskset"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let cpu = (0..rustix::thread::CpuSet::MAX_CPU)
        .rfind(|&cpu| allowed.is_set(cpu))
        .unwrap();
    record(&dir, &format!("-C {cpu} -- taskset -c {cpu} ./spin 60")).success();
    let samples = dir.samples_with(&Perf::installed(), "perf.data", &["-F+cpu"]);
    assert!(samples.iter().all(|it| it.cpu == Some(cpu as u32)));
    assert_spins(samples.iter().filter(|it| {
        it.frames
            .iter()
            .any(|frame| frame.dso.starts_with(dir.path().to_str().unwrap()))
    }));
}

/// A cgroup with one below it, both removed on drop.
struct TestCgroup(PathBuf);

impl Drop for TestCgroup {
    fn drop(&mut self) {
        let _ = fs::remove_dir(self.0.join("below")).and_then(|()| fs::remove_dir(&self.0));
    }
}

#[test]
fn a_cgroup_records_its_members_and_nobody_else() {
    require!(Need::Root, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    let name = format!("prec-test-{}", std::process::id());
    let made = Cgroup::open("/")
        .ok()
        .map(|root| TestCgroup(root.path().join(&name)));
    let Some(cgroup) = made.filter(|it| fs::create_dir_all(it.0.join("below")).is_ok()) else {
        return skip("needs a writable cgroup hierarchy");
    };
    let program = spin(&dir);
    let [inside, outside] = [(); 2].map(|()| ready(&mut dir.command(&program)));
    fs::write(
        cgroup.0.join("below/cgroup.procs"),
        inside.pid().to_string(),
    )
    .unwrap();
    dir.write("wait", LET_IT_RUN);
    record(
        &dir,
        &format!("-G {name} -- sh wait {} {}", inside.pid(), outside.pid()),
    )
    .success();

    let samples = dir.samples(&Perf::installed(), "perf.data");
    assert!(samples.iter().all(|it| it.pid as u32 != outside.pid()));
    assert_spins(samples.iter().filter(|it| it.pid as u32 == inside.pid()));

    // A member of two of the named cgroups is sampled once.
    let crowd = crowd(&dir, 6, 6);
    fs::write(cgroup.0.join("below/cgroup.procs"), crowd.pid().to_string()).unwrap();
    record(
        &dir,
        &format!(
            "{FAULTS} -G {name},{name}/below -- sh release {}",
            crowd.pid()
        ),
    )
    .success();
    assert_each_thread_once(&dir);

    // One that leaves while it waits is not heard of again, which must not pass for waiting.
    let (top, below) = (cgroup.0.parent().unwrap().display(), cgroup.0.join("below"));
    let leave = r#"
        sh -c 'echo $$ > $0/cgroup.procs; exec sleep 0.3' $1
        sleep 0.2 & echo $! > $1/cgroup.procs; sleep 0.1; echo $! > $2/cgroup.procs; sleep 0.8
    "#;
    dir.write("leave", leave);
    drop((inside, crowd));
    record(
        &dir,
        &format!("--off-cpu -G {name} -- sh leave {} {top}", below.display()),
    )
    .success();
    let samples = dir.samples(&Perf::installed(), "perf.data");
    assert!(
        samples.iter().all(|it| it.period < 700_000_000),
        "{samples:?}"
    );
    // A member that stays gets its whole wait.
    let waits = samples.iter().filter(|it| it.event == "offcpu-time");
    let asleep = waits.filter(|it| it.folded().contains("nanosleep"));
    let asleep: u64 = asleep.map(|it| it.period).sum();
    assert!(asleep >= 290_000_000, "{samples:?}");
}

#[test]
fn nobody_gets_user_stacks_and_is_told_what_is_missing() {
    require!(Need::Nobody, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    spin(&dir);
    let run = |args: &str| {
        dir.command_as_nobody(PREC)
            .arg("record")
            .args(args.split(' '))
            .run()
    };
    run("-- ./spin 60")
        .success()
        .says("time in the kernel is missing");
    let samples = dir.samples(&Perf::installed(), "perf.data");
    assert_spins(&samples);
    assert!(samples.iter().all(|it| it.event.ends_with('u')));

    run("-e cpu-clock:k -- true")
        .failure()
        .says("perf_event_paranoid=1");
    run("-a -- true").failure().says("perf_event_paranoid=0");
    run("-p 1 -- true").failure().says("another user's");
}

#[test]
fn recorders_share_little_locked_memory() {
    require!(
        Need::Nobody,
        Need::Tool("gcc"),
        Need::Tool("setpriv"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    // The allowance is per user, so this takes one that no other test has.
    let user = 2_000_000 + std::process::id();
    let record =
        format!("HOME=$PWD setpriv --reuid={user} --regid={user} --clear-groups $PREC record");
    shell(
        &dir,
        &format!("ulimit -l 0; {record} -o alone.data -- ./spin 100"),
    )
    .success()
    .says("rings shrank");
    let first = format!(
        "{record} -o first.data -- sh -c 'touch up; ./spin 100; until [ -e down ]; do sleep 0.02; done' &"
    );
    let second =
        format!("until [ -e up ]; do sleep 0.02; done; {record} -o second.data -- ./spin 100");
    shell(
        &dir,
        &format!("ulimit -l 0; {first} {second}; touch down; wait $!"),
    )
    .success();
    for file in ["alone.data", "first.data", "second.data"] {
        assert_spins(&dir.samples(&Perf::installed(), file));
    }
}
