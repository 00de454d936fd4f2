//! Names from real runtimes, in prec and in perf.

use std::fs;

use prec_testkit::{Need, Perf, Run, Scratch, fixture, require};

use crate::{Folded, PREC, perf_record, prec};

/// Runs `prec record` on a command, and removes the map files of its processes when dropped.
struct Recording<'a>(&'a Scratch);

impl<'a> Recording<'a> {
    fn new(dir: &'a Scratch, command: &[&str]) -> Self {
        dir.command(PREC)
            .args(["record", "--"])
            .args(command)
            .run()
            .success();
        Self(dir)
    }

    fn assert_named(&self, file: &str, name: &str) {
        let samples = self.0.samples(&Perf::installed(), file);
        let theirs = samples
            .iter()
            .filter(|s| s.frames.iter().any(|f| f.symbol.contains(name)))
            .count();
        assert!(
            theirs > 50,
            "perf named {name} in {theirs} of {} samples",
            samples.len()
        );
        let ours = Folded::of(self.0, "").with(name);
        assert!(
            ours.abs_diff(theirs as u64) <= ours / 50,
            "{ours} against perf's {theirs}"
        );
    }
}

impl Drop for Recording<'_> {
    fn drop(&mut self) {
        let stacks = prec(self.0, "report --format folded --group-by process").stdout;
        for pid in stacks
            .lines()
            .filter_map(|line| line.split(';').next()?.rsplit('-').next())
        {
            let _ = fs::remove_file(format!("/tmp/perf-{pid}.map"));
        }
    }
}

fn with_script() -> Scratch {
    let dir = Scratch::new();
    fs::copy(fixture("report/hot.js"), dir.join("hot.js")).unwrap();
    dir
}

fn inject(dir: &Scratch) {
    dir.perf(
        &Perf::installed(),
        "inject --jit -i perf.data -o injected.data".split(' '),
    );
}

#[test]
fn node_is_named_from_its_map_file() {
    require!(Need::Perf, Need::Recording, Need::Tool("node"));
    let dir = with_script();
    Recording::new(&dir, &["node", "--perf-basic-prof", "hot.js"])
        .assert_named("perf.data", "hotLoop");
}

#[test]
fn node_is_named_from_its_jitdump_with_or_without_injection() {
    require!(Need::Perf, Need::Recording, Need::Tool("node"));
    let dir = with_script();
    let recording = Recording::new(&dir, &["node", "--perf-prof", "hot.js"]);
    inject(&dir);
    recording.assert_named("injected.data", "hotLoop");
    assert!(Folded::of(&dir, "-i injected.data").with("hotLoop") > 50);

    perf_record(&dir, "-e cpu-clock:u -k mono -g node --perf-prof hot.js");
    assert!(Folded::of(&dir, "").with("hotLoop") > 50);
}

#[test]
fn node_in_a_container_is_named_after_the_container_is_gone() {
    require!(
        Need::Perf,
        Need::Root,
        Need::Tool("node"),
        Need::Tool("unshare")
    );
    for (flag, file) in [
        ("--perf-basic-prof", "perf.data"),
        ("--perf-prof", "injected.data"),
    ] {
        let dir = with_script();
        let script =
            format!("exec < hot.js; mount -t tmpfs none /tmp && cd /tmp && exec node {flag} -");
        let recording = Recording::new(
            &dir,
            &["unshare", "--mount", "--pid", "--fork", "sh", "-c", &script],
        );
        inject(&dir);
        recording.assert_named(file, "hotLoop");
    }
}

#[test]
fn the_jvm_is_named_from_the_map_that_it_writes_at_exit() {
    require!(Need::Perf, Need::Recording, Need::Tool("javac"));
    let dir = Scratch::new();
    dir.command("javac")
        .args(["-d", "."])
        .arg(fixture("report/Hot.java"))
        .run()
        .success();
    let java = "java -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit -XX:+PreserveFramePointer -XX:-Inline Hot";
    Recording::new(&dir, &java.split(' ').collect::<Vec<_>>())
        .assert_named("perf.data", "Hot.hotLoop");
}

#[test]
#[cfg(target_arch = "x86_64")]
fn code_in_a_memfd_or_a_named_mapping_is_named() {
    require!(Need::Perf, Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    dir.compile("gcc", "report/generated.c", &["-O1"]);
    let recording = Recording::new(&dir, &["./generated"]);
    recording.assert_named("perf.data", "in memfd");
    recording.assert_named("perf.data", "in named mapping");
    let folded = Folded::of(&dir, "");
    for name in ["in memfd", "in named mapping"] {
        assert_eq!(
            folded.with(&format!("main;run;{name}")),
            folded.with(name),
            "the walk goes on from generated code"
        );
    }
    drop(recording);

    perf_record(&dir, "-e cpu-clock:u ./generated");
    let _by_perf = Recording(&dir);
    let folded = Folded::of(&dir, "");
    folded.assert_share("in memfd", 0.3);
    folded.assert_share("in named mapping", 0.3);
}
