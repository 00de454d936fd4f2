//! A file of another build than the recorded one must lend it neither names nor unwind tables.

use std::fs;

use prec_testkit::{Need, Perf, Run, Scratch, require};

use crate::{Folded, PREC, perf_record, prec};

const STACK: &str = ";main;outer;inner";

/// `renamed` differs from `app` only in a name of the same length, and `unrolled` in its code too.
fn builds_without_id(dir: &Scratch) {
    for (name, flags) in [
        ("app", "-O2"),
        ("renamed", "-O2 -Dinner=wrong"),
        ("unrolled", "-O0 -Dinner=wrong"),
    ] {
        let flags: Vec<_> = flags.split(' ').chain(["-Wl,--build-id=none"]).collect();
        dir.compile_as(name, "gcc", "faults/spin.c", &flags);
    }
    shell(dir, "cp app original");
}

fn shell(dir: &Scratch, script: &str) {
    dir.command("sh").args(["-ec", script]).run().success();
}

#[test]
fn a_program_overwritten_after_the_recording_gives_no_names_and_unwinds_nothing() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    builds_without_id(&dir);
    prec(&dir, "record -e cpu-clock:u -o chains.data -- ./app 60").success();
    prec(
        &dir,
        "record -e cpu-clock:u --no-unwind -o dumps.data -- ./app 60",
    )
    .success();
    perf_record(&dir, "-e cpu-clock:u --call-graph dwarf ./app 60");
    let files = ["chains.data", "dumps.data", "perf.data"];
    let named = || files.map(|file| Folded::of(&dir, &format!("-i {file}")).with(STACK));
    let before = named();
    assert!(before.iter().all(|&count| count > 10), "{before:?}");
    for perf in Perf::all() {
        for (file, ours) in files.into_iter().zip(before).take(2) {
            let samples = dir.samples(&perf, file);
            let theirs = samples.iter().filter(|it| it.folded().contains(STACK));
            assert_eq!(theirs.count() as u64, ours, "{perf} {file}");
        }
    }

    for other in ["renamed", "unrolled"] {
        shell(&dir, &format!("cp -p {other} app"));
        for (file, count) in files.into_iter().zip(before) {
            let report = prec(&dir, &format!("report --format folded -i {file}"));
            let folded = Folded::parse(&report.success().says("it has no build id").stdout);
            assert_eq!(folded.with("wrong") + folded.with("outer"), 0, "{file}");
            assert!(folded.with("app+0x") >= count, "{file}");
            assert!(file == "chains.data" || folded.with("[cut: ") >= count);
        }
    }
    prec(&dir, "archive chains.data")
        .success()
        .says("Not packed");

    // prec recorded what was in the file, so any copy serves. perf recorded only the inode.
    shell(&dir, "rm app; cp original app");
    assert_eq!(named(), [before[0], before[1], 0]);
}

#[test]
fn each_run_of_a_program_that_is_overwritten_while_recording_has_its_own_names_or_none() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    builds_without_id(&dir);
    // A run's thread is named after its link. The short runs are over before prec sees them.
    let script = "ln -s app old; ln -s app new; ./old 150
        for i in 1 2 3 4 5; do cp unrolled app; ./new 15; cp original app; ./old 15; done
        cp unrolled app; ./new 150";
    let mut record = dir.command(PREC);
    record.args(["record", "-e", "cpu-clock:u", "--", "sh", "-ec", script]);
    record.run().success();

    let check = |arguments: &str, named: &str| {
        let folded = Folded::of(&dir, arguments);
        for stack in folded.0.keys() {
            let is_borrowed = stack.starts_with("old;") && stack.contains("wrong")
                || stack.starts_with("new;") && stack.contains("inner");
            assert!(!is_borrowed, "{arguments}: {stack}");
        }
        assert!(folded.with(named) > 30, "{arguments}: {:#?}", folded.0);
    };
    check("", ";main;outer;wrong");
    prec(&dir, "archive").success().says("Not packed");
    prec(&dir, "archive --unpack perf.data.tar.zst -o run").success();
    shell(&dir, "cp original app");
    check("", STACK);
    check("--symfs run", ";main;outer;wrong");
}

#[test]
fn a_stripped_program_takes_names_from_its_own_unstripped_copy_only() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Tool("strip"));
    let dir = Scratch::new();
    builds_without_id(&dir);
    shell(&dir, "strip app");
    prec(&dir, "record -e cpu-clock:u -- ./app 60").success();
    for (copy, is_named) in [("original", true), ("unrolled", false)] {
        shell(&dir, &format!("mkdir -p root$PWD; cp {copy} root$PWD/app"));
        let named = Folded::of(&dir, "--symfs root").with(";main;outer;");
        assert_eq!(named > 0, is_named, "{copy}");
    }
}

/// The running kernel's symbols, as if a function near the start had grown by 64 bytes. Everything
/// from the address `until` on stays where it was.
fn kallsyms_of_another_build(until: u64) -> String {
    let text = fs::read_to_string("/proc/kallsyms").unwrap();
    let line = |(index, line): (usize, &str)| {
        let (address, rest) = line.split_once(' ').unwrap();
        let address = u64::from_str_radix(address, 16).unwrap();
        let moves = index > 2000 && address < until;
        format!("{:016x} {rest}\n", address + 64 * u64::from(moves))
    };
    text.lines().enumerate().map(line).collect()
}

#[test]
fn kallsyms_of_another_build_are_set_aside() {
    require!(Need::Perf, Need::Root);
    let dir = Scratch::new();
    let text = fs::read_to_string("/proc/kallsyms").unwrap();
    let end = text.lines().find(|line| line.ends_with(" _etext")).unwrap();
    let end = u64::from_str_radix(&end[..16], 16).unwrap();
    dir.write("same-size", kallsyms_of_another_build(end));
    dir.write("larger", kallsyms_of_another_build(u64::MAX));
    let work = "-e cpu-clock:k --no-buildid-cache -- dd if=/dev/zero of=/dev/null count=200000";
    prec(&dir, &format!("record -o prec.data {work}")).success();
    perf_record(&dir, work);

    let id = prec_symbols::kernel_build_id().unwrap();
    // Of a kernel that is not at hand, perf's recording tells only the size.
    for (file, other) in [("prec.data", "same-size"), ("perf.data", "larger")] {
        let report = |kallsyms: &str| {
            let arguments = format!("report --format folded -i {file} --kallsyms {kallsyms}");
            prec(&dir, &arguments).success()
        };
        let named = Folded::of(&dir, &format!("-i {file}"));
        assert!(named.total() > 0 && named.with("[kernel.kallsyms]+") == 0);
        let here = report("same-size").says("another build");
        assert_eq!(Folded::parse(&here.stdout).0, named.0);

        let mut bytes = fs::read(dir.join(file)).unwrap();
        while let Some(at) = (bytes.windows(id.as_bytes().len())).position(|it| it == id.as_bytes())
        {
            bytes[at] ^= 1;
        }
        dir.write(file, bytes);
        let elsewhere = Folded::parse(&report(other).says("another build").stdout);
        let leaves = elsewhere.0.keys().map(|it| it.rsplit(';').next().unwrap());
        assert!(
            leaves.clone().all(|leaf| leaf.contains("+0x")),
            "{:?}",
            elsewhere.0
        );
        let right = report("/proc/kallsyms");
        assert_eq!(Folded::parse(&right.stdout).0, named.0);
        assert_eq!(right.stderr.contains("only its size"), file == "perf.data");
    }
}
