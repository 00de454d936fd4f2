//! A file of another build than the recorded one must lend it neither names nor unwind tables.

use std::collections::BTreeSet;
use std::fs;

use prec_testkit::{Need, Outcome, Perf, Run, Scratch, corpus, require};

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
    prec(&dir, "record -N -e cpu-clock:u -o chains.data -- ./app 60").success();
    prec(
        &dir,
        "record -N -e cpu-clock:u --no-unwind -o dumps.data -- ./app 60",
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
            let folded = Folded::parse(&report.success().says("no build id").stdout);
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

fn with_prec(dir: &Scratch, script: &str) -> Outcome {
    let mut shell = dir.command("sh");
    shell
        .args(["-ec", script])
        .env("PREC", PREC)
        .run()
        .success()
}

fn builds_with_id(dir: &Scratch) {
    dir.compile_as("app", "gcc", "faults/spin.c", &["-O2", "-Wl,--build-id"]);
    let flags = ["-O1", "-Wl,--build-id", "-Dinner=wrong"];
    dir.compile_as("other", "gcc", "faults/spin.c", &flags);
}

#[test]
fn a_change_of_status_costs_a_binary_with_a_build_id_nothing() {
    require!(Need::Recording, Need::Perf, Need::Tool("gcc"));
    let dir = Scratch::new();
    builds_with_id(&dir);
    // The runs are over before prec opens their files.
    with_prec(
        &dir,
        "for i in $(seq 20); do cp app copy$i; done
        $PREC record -e cpu-clock:u -F 10000 -- sh -c 'for q in copy*; do ./$q 3; chmod 700 $q; done'",
    );
    let folded = Folded::of(&dir, "");
    let is_named = |stack: &&String| stack.contains(STACK);
    let programs = folded
        .0
        .keys()
        .filter(is_named)
        .map(|it| it.split(';').next());
    assert_eq!(
        programs.collect::<BTreeSet<_>>().len(),
        20,
        "{:#?}",
        folded.0
    );

    perf_record(&dir, "-B -e cpu-clock:u --call-graph dwarf ./app 60");
    shell(&dir, "sleep 0.1; chmod 700 app; ln app link");
    let report = prec(&dir, "report --format folded").success();
    assert!(report.says("status has changed").stdout.contains(STACK));
    shell(&dir, "cp other app");
    let report = prec(&dir, "report --format folded").success();
    assert!(
        !report
            .says("changed since it was mapped")
            .stdout
            .contains("wrong")
    );
}

#[test]
fn an_overwritten_program_is_noticed_however_perfs_recording_is_read() {
    require!(Need::Perf, Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    builds_with_id(&dir);
    with_prec(
        &dir,
        "record='perf record --no-bpf-event -B -F999 -e cpu-clock:u --call-graph dwarf'
        $record ./app 60; $record -o - ./app 60 > saved
        $PREC unwind -o early; sleep 0.1",
    );
    let report = |script: &str| with_prec(&dir, &format!("{script} --format folded"));
    let dated = [
        "$PREC report -i - < perf.data",
        "$PREC report -i saved",
        "cp early copy; $PREC report -i copy",
        "$PREC unwind -i saved -o late; $PREC report -i late",
        "$PREC unwind -o - | $PREC report -i -",
        "rm -rf run; $PREC archive -o packed; $PREC archive --unpack packed -o run
        $PREC report -i run/perf.data --symfs run",
    ];
    for script in dated {
        let report = report(script);
        // The C library may have a note of its own, if something has linked to it meanwhile.
        assert!(
            report.stdout.contains(STACK) && !report.stderr.contains("/app"),
            "{report:?}"
        );
    }
    shell(&dir, "cp other app; sleep 0.1");
    for script in dated {
        let report = report(script).says("changed since it was mapped");
        assert!(!report.stdout.contains("wrong"), "{script}");
    }
    for script in [
        "cat saved | $PREC report -i -",
        "cat saved | $PREC unwind -i - -o late; $PREC report -i late",
    ] {
        report(script).says("without a date");
    }
    prec(&dir, "archive late").success().says("without a date");
}

#[test]
fn a_bad_answer_from_debuginfod_is_a_failure_and_is_not_cached() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    builds_with_id(&dir);
    prec(&dir, "record -N -e cpu-clock:u -- ./app 60").success();
    let [app, other] = ["app", "other"].map(|name| fs::read(dir.join(name)).unwrap());
    let id = prec_symbols::BuildId::of_elf(&app).unwrap();
    shell(&dir, "rm app");
    let report = |answer: &[u8]| {
        for kind in ["executable", "debuginfo"] {
            dir.write(format!("server/buildid/{id}/{kind}"), answer);
        }
        let mut prec = dir.command(PREC);
        prec.env(
            "DEBUGINFOD_URLS",
            format!("file://{}", dir.join("server").display()),
        );
        prec.env("DEBUGINFOD_CACHE_PATH", "cache");
        prec.args(["report", "--format", "folded"]).run().success()
    };
    for (answer, cause) in [
        (&app[..5000], "truncated"),
        (b"<html>log in</html>", "not an ELF file"),
        (&other, "a file of another build"),
    ] {
        report(answer)
            .says("Downloads from the debuginfod server")
            .says(cause);
        let cached = fs::read_dir(dir.join(format!("cache/{id}"))).unwrap();
        assert_eq!(cached.count(), 0, "{cause}");
    }
    assert!(report(&app).stdout.contains(STACK));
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

/// Not the running kernel's symbols, though they give the same names.
pub fn kallsyms_with_an_alias() -> String {
    let text = fs::read_to_string("/proc/kallsyms").unwrap();
    let start = text.lines().find(|line| line.ends_with(" _stext")).unwrap();
    format!("{} t an_alias\n{text}", &start[..16])
}

#[test]
fn kallsyms_of_another_kind_of_machine_are_set_aside() {
    require!(Need::Corpus);
    let dir = Scratch::new();
    let table = "ffffffff81000000 T _stext\nffffffff81000001 T wrong\nffffffff91000000 T _etext\n";
    dir.write("kallsyms", table);
    for (name, evidence) in [
        ("armv7-3.4", "another width"),
        ("i686-3.4", "another width"),
        ("callgraph-3.8", "elsewhere in a page"),
    ] {
        let mut report = dir.command(PREC);
        report.args([
            "report",
            "--format",
            "folded",
            "--kallsyms",
            "kallsyms",
            "-i",
        ]);
        let report = report.arg(corpus().join(format!("perf.data.{name}"))).run();
        assert!(!report.success().says(evidence).stdout.contains("wrong"));
    }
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
    dir.write("theirs", kallsyms_with_an_alias());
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
        let right = report(if file == "prec.data" {
            "/proc/kallsyms"
        } else {
            "theirs"
        });
        assert_eq!(Folded::parse(&right.stdout).0, named.0);
        assert_eq!(right.stderr.contains("only its size"), file == "perf.data");
    }
}
