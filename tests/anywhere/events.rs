//! `-e`, against the real kernel and the real perf.

use std::collections::HashMap;
use std::fs;

use prec_format::{Attr, AttrFlags};
use prec_record::events::{Catalog, Rate};
use prec_testkit::{Need, Outcome, Perf, Run, Sample, Scratch, parse_script, require};

use crate::{PREC, record, spin};

/// The numbers in the first attr that `perf record -vv` tries to open.
fn first_attr(log: &str) -> HashMap<&str, u64> {
    let (_, dump) = log
        .split_once("perf_event_attr:\n")
        .unwrap_or_else(|| panic!("{log}"));
    let lines = dump.lines().take_while(|line| !line.starts_with('-'));
    let fields = lines.filter_map(|line| {
        let (name, value) = line
            .split_once('}')
            .or_else(|| line.trim().split_once(' '))?;
        let value = value.split_whitespace().next()?;
        let number = value
            .strip_prefix("0x")
            .map_or(value.parse(), |hex| u64::from_str_radix(hex, 16));
        Some((name.trim().rsplit(' ').next()?, number.ok()?))
    });
    fields.collect()
}

#[test]
fn attrs_are_those_of_perf() {
    require!(Need::Root, Need::Perf);
    let dir = Scratch::new();
    for (file, text) in [
        ("cpu/type", "4"),
        ("software/type", "1"),
        ("toy/type", "77"),
        ("toy/format/event", "config:0-7,32-35"),
        ("toy/format/umask", "config:8-15"),
        ("toy/format/inv", "config:23"),
        ("toy/format/ldlat", "config1:0-15"),
        ("toy/events/slow-loads", "event=0xcd,umask=0x1,ldlat=3"),
    ] {
        dir.write(
            format!("sys/bus/event_source/devices/{file}"),
            format!("{text}\n"),
        );
    }
    dir.write("sys/devices/system/cpu/online", "0\n");
    let catalog = Catalog::at(&dir.join("sys"), &dir.join("none"));
    let texts = "cycles:u instructions:k cache-misses:pp branches:uppp ref-cycles:uh stalled-cycles-backend:G \
        L1-dcache-load-misses LLC-stores dTLB-prefetch-misses:u iTLB-loads branch-load-misses node-store-misses l1d-miss \
        r1a8 r20c4:kH cs:I task-clock:D minor-faults/period=7/u cpu-clock/freq=77/ {major-faults:k,cs}:u \
        toy/event=0x1c2,umask=3,inv/ toy/slow-loads/u toy/config=5,config1=6,config2=7/k \
        mem:0x1000 mem:0x1000/2:w:u mem:0x1000:x";
    let runs = texts.split(' ').map(|text| {
        let mut perf = dir.command("perf");
        perf.args([
            "record",
            "-vv",
            "-o-",
            "--no-bpf-event",
            "--synth=no",
            "-e",
            text,
            "true",
        ]);
        (text, perf.env("SYSFS_PATH", dir.join("sys")).run().stderr)
    });
    for (text, log) in runs {
        let theirs = first_attr(&log);
        let event = catalog.parse(&[text]).unwrap().remove(0).events.remove(0);
        let Attr {
            kind,
            config,
            config1,
            config2,
            bp_type,
            flags,
            ..
        } = event.attr;
        let bit = |flag| u64::from(flags.contains(flag));
        let mut ours = vec![
            ("type", kind.into()),
            ("config", config),
            ("config1", config1),
            ("config2", config2),
            ("bp_type", bp_type.into()),
            ("exclude_user", bit(AttrFlags::EXCLUDE_USER)),
            ("exclude_kernel", bit(AttrFlags::EXCLUDE_KERNEL)),
            ("exclude_hv", bit(AttrFlags::EXCLUDE_HV)),
            ("exclude_host", bit(AttrFlags::EXCLUDE_HOST)),
            ("exclude_idle", bit(AttrFlags::EXCLUDE_IDLE)),
            ("pinned", bit(AttrFlags::PINNED)),
            ("precise_ip", flags.precise_ip().into()),
        ];
        match event.rate {
            Some(Rate::Period(period)) => ours.extend([("sample_freq", period), ("freq", 0)]),
            Some(Rate::Frequency(hz)) => ours.extend([("sample_freq", hz), ("freq", 1)]),
            None => {}
        }
        for (name, value) in ours {
            assert_eq!(
                value,
                theirs.get(name).copied().unwrap_or(0),
                "{name} of {text}: {theirs:?}"
            );
        }
    }
}

#[test]
fn repeated_events_keep_their_names_rates_and_levels() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    record(&dir, "-e cpu-clock/period=2000000,name=tick/u -e faults/period=1/k,minor-faults:u -c 1 -- ./spin 100").success();
    for perf in Perf::all() {
        let samples = dir.samples(&perf, "perf.data");
        let of = |event: &str| {
            let found: Vec<_> = samples.iter().filter(|it| it.event == event).collect();
            assert!(!found.is_empty(), "{perf} finds no {event}");
            found
        };
        assert!(
            of("tick")
                .iter()
                .all(|it| it.period == 2_000_000 && !it.frames[0].is_kernel())
        );
        assert!(
            of("tick")
                .iter()
                .any(|it| it.folded().ends_with("main;outer;inner"))
        );
        assert!(
            of("faults/period=1/k")
                .iter()
                .all(|it| it.period == 1 && it.frames[0].is_kernel())
        );
        assert!(
            of("minor-faults:u")
                .iter()
                .all(|it| !it.frames[0].is_kernel())
        );
    }
}

#[test]
fn a_leader_samples_for_its_group() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    record(
        &dir,
        "-e {cpu-clock,task-clock}:S -- sh -c ./spin\t100&./spin\t100;wait",
    )
    .success();
    for perf in Perf::all() {
        assert!(
            dir.perf(&perf, ["evlist", "-g"])
                .contains("{cpu-clock,task-clock}"),
            "{perf}"
        );
        let samples = dir.samples(&perf, "perf.data");
        let of_member = samples.iter().filter(|it| it.event == "task-clock");
        let ms = of_member.map(|it| u128::from(it.period)).sum::<u128>() / 1_000_000;
        assert!(
            (150..1000).contains(&ms),
            "{perf} adds two spins of 100 ms up to {ms} ms"
        );
    }
}

#[test]
fn hardware_counters_give_whole_stacks() {
    require!(
        Need::Counters,
        Need::Recording,
        Need::Tool("gcc"),
        Need::Perf
    );
    let dir = Scratch::new();
    spin(&dir);
    record(&dir, "-e instructions:u -- ./spin 100").success();
    let samples = dir.samples(&Perf::installed(), "perf.data");
    assert!(
        samples.iter().any(
            |it| it.event.contains("instructions") && it.folded().ends_with("main;outer;inner")
        )
    );
}

#[test]
fn tracepoints_come_with_stacks_and_fields() {
    require!(Need::Root, Need::Tool("gcc"));
    let dir = Scratch::new();
    let source = "#include <unistd.h>\nvoid nap(void) { usleep(20000); }\nint main(void) { nap(); nap(); nap(); }";
    dir.compile(
        "gcc",
        dir.write("naps.c", source),
        &["-O0", "-fomit-frame-pointer"],
    );
    record(
        &dir,
        "-e sched:sched_switch -e sched:sched_process_e* -- ./naps",
    )
    .success();
    for perf in Perf::all() {
        // An old perf grumbles at a new kernel's event formats, in its own recordings too.
        let script = |args: &[&str]| {
            dir.command(perf.program())
                .args(args)
                .run()
                .success()
                .stdout
        };
        let samples = parse_script(&script(Sample::SCRIPT_ARGS));
        let is_nap = |it: &&Sample| it.folded().contains(";main;nap;") && it.has("schedule");
        let naps = samples
            .iter()
            .filter(is_nap)
            .filter(|it| it.event == "sched:sched_switch");
        assert!(naps.count() >= 3, "{perf}: {samples:#?}");
        let text = script(&["script", "-G"]);
        for field in [
            " ==> ",
            "sched_process_exec: filename=./naps",
            "sched_process_exit: comm=naps",
        ] {
            assert!(
                text.contains(field),
                "{perf} does not print {field}:\n{text}"
            );
        }
    }
}

/// Runs `script` where no tracefs is in sight, with `$PREC` and `$NOBODY` set for it.
fn without_tracefs(dir: &Scratch, script: &str) -> Outcome {
    let mut command = dir.command("unshare");
    command.args([
        "-m",
        "sh",
        "-ec",
        &format!("umount -al -t tracefs,debugfs; {script}"),
    ]);
    command.env(
        "NOBODY",
        "setpriv --reuid=65534 --regid=65534 --clear-groups",
    );
    command.env("PREC", dir.within_reach(PREC.as_ref())).run()
}

#[test]
fn tracefs_is_found_anywhere_and_its_errors_differ() {
    require!(Need::Root, Need::Tool("unshare"), Need::Tool("setpriv"));
    let dir = Scratch::new();
    let record = "$PREC record -e sched:sched_process_exit -- true";

    let private = without_tracefs(&dir, &format!("{record}; cat /proc/mounts")).success();
    assert!(
        !private.stdout.contains("tracefs"),
        "a mount was left behind"
    );
    // Without CAP_SYS_ADMIN there is no private mount to fall back on.
    let no_mounting = "setpriv --bounding-set=-sys_admin $PREC list sched:sched_switch";
    for kind in ["tracefs", "debugfs"] {
        let script = format!("mkdir 'my {kind}'; mount -t {kind} none 'my {kind}'; {no_mounting}");
        assert!(
            without_tracefs(&dir, &script)
                .success()
                .stdout
                .contains("sched:sched_switch")
        );
    }

    without_tracefs(&dir, &format!("$NOBODY {record}"))
        .failure()
        .says("tracefs is not mounted");
    let closed = "mkdir -m 700 closed; mkdir closed/t; mount -t tracefs none closed/t";
    without_tracefs(&dir, &format!("{closed}; $NOBODY {record}"))
        .failure()
        .says("not permitted to read tracefs");
    without_tracefs(&dir, "$PREC record -e sched:sched_swich -- true")
        .failure()
        .says("no such event")
        .says("`sched:sched_switch`");
}

#[test]
fn a_refused_event_runs_nothing_and_spares_the_old_file() {
    require!(Need::Recording);
    let dir = Scratch::new();
    dir.write("perf.data", "old");
    record(&dir, "-e cylces -- touch ran")
        .failure()
        .says("did you mean `cycles`?");
    record(&dir, "-e software/config=9999/u -- touch ran")
        .failure()
        .says("software/config=9999/")
        .says("fix:");
    assert_eq!(fs::read(dir.join("perf.data")).unwrap(), b"old");
    assert!(!dir.join("ran").exists());
}
