//! Address spaces that follow what a process does to itself.

use prec_testkit::{Need, Outcome, Run, Sample, Scratch, Signal, require};

use crate::{OPTIMISED, build, ending_in, from_main, record, samples};

fn live(mode: &str) -> (Outcome, Vec<Sample>) {
    let dir = Scratch::new();
    let plugin = |name: &str, frame: u32| {
        let (function, frame) = (
            format!("-DPLUGIN=plugin_{name}"),
            format!("-DFRAME={frame}"),
        );
        dir.compile_as(
            name,
            "gcc",
            "record/life.c",
            &[OPTIMISED, &["-shared", "-fPIC", &function, &frame]].concat(),
        )
    };
    let mut command = record(&dir, &["--"]);
    command.arg(build(&dir, "record/life.c")).arg(mode);
    if ["reload", "moved"].contains(&mode) {
        command.args([plugin("one", 200), plugin("two", 3000)]);
    }
    (command.run().success(), samples(&dir))
}

/// The different stacks of `burn`, in the order of their appearance.
fn stacks_of_burn(all: &[Sample]) -> Vec<String> {
    let mut stacks: Vec<_> = ending_in(all, "burn")
        .iter()
        .map(|it| from_main(it).unwrap_or_else(|| it.folded()))
        .collect();
    stacks.dedup();
    stacks
}

#[test]
fn a_child_inherits_mappings_and_a_thread_can_exec() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    for mode in ["fork", "exec"] {
        assert_eq!(stacks_of_burn(&live(mode).1), ["main;forked;burn"]);
    }
}

#[test]
fn a_process_outlives_its_main_thread() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let (outcome, all) = live("orphan");
    let stacks = stacks_of_burn(&all);
    assert!(
        stacks.len() == 1 && stacks[0].ends_with(";start_thread;outliving;burn"),
        "{stacks:?}"
    );
    assert!(!outcome.stderr.contains("no mapping"), "{}", outcome.stderr);
}

#[test]
fn a_reused_pid_is_another_process() {
    require!(Need::Root, Need::Perf, Need::Tool("gcc"));
    let all = live("reuse").1;
    assert_eq!(stacks_of_burn(&all), ["main;burn", "main;forked;burn"]);
    let burning = ending_in(&all, "burn");
    assert!(burning.iter().all(|it| it.pid == burning[0].pid));
}

#[test]
fn a_library_at_the_address_of_another_has_its_own_rules() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let (outcome, all) = live("reload");
    let addresses: Vec<_> = outcome.stdout.lines().collect();
    assert_eq!(addresses[0], addresses[1]);
    assert_eq!(
        stacks_of_burn(&all),
        ["main;load;plugin_one;burn", "main;load;plugin_two;burn"]
    );
}

#[test]
fn a_mapping_split_by_mprotect_keeps_its_offsets() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    assert_eq!(stacks_of_burn(&live("split").1), ["main;after_split;burn"]);
}

#[test]
fn code_that_no_record_tells_of_is_found_in_proc() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    assert_eq!(
        stacks_of_burn(&live("moved").1),
        ["burn", "main;after_move;plugin_one;burn"]
    );
}

#[test]
fn mappings_lost_under_load_are_recovered_from_proc() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::alone();
    let (pingpong, deep) = (
        build(&dir, "programs/pingpong.c"),
        build(&dir, "programs/deep.c"),
    );
    // While the recorder is stopped, switches fill a CPU's ring, and then the exec's records find no room.
    let script = format!(
        "echo ready; until [ -e go ]; do sleep 0.01; done; {} 40000; {} 3 & sleep 0.05; echo started; wait",
        pingpong.display(),
        deep.display()
    );
    let cpu = rustix::thread::sched_getcpu().to_string();
    let running = record(&dir, &["taskset", "-c", &cpu, "sh", "-c", &script]).start();
    running.wait_for("ready");
    running.signal(Signal::STOP);
    dir.write("go", "");
    running.wait_for("started");
    running.signal(Signal::CONT);
    running
        .wait()
        .success()
        .says("mapping, task or switch records in full rings")
        .says("read again from /proc");
    // perf warns of the loss, as it should.
    let script = dir
        .command("perf")
        .args(Sample::SCRIPT_ARGS)
        .run()
        .success()
        .says("lost");
    let all = prec_testkit::parse_script(&script.stdout);
    for sample in ending_in(&all, "spin_right") {
        assert_eq!(
            from_main(sample).unwrap(),
            "main;right;descend;descend;descend;descend;spin_right"
        );
        assert_eq!(sample.comm, "deep");
    }
}
