//! The lines that perf's users type.

use prec_testkit::{Run, Scratch};

use crate::{prec, weight, with_service};

/// The twenty commonest sets of flags in public tutorials, and then some rarer ones.
const RECORD: &[&str] = &[
    "-F 99 -p PID -g -- sleep 0.1",
    "-g CMD",
    "-F99 -ag -- sleep 0.1",
    "--call-graph dwarf CMD",
    "CMD",
    "-F 99 -g -- CMD",
    "-F max -- CMD",
    "-g --call-graph=fp CMD",
    "-g -p PID sleep 0.1",
    "-F 997 --call-graph dwarf,64000 CMD",
    "-a -F 99 sleep 0.1",
    "-F 99 -a -g -p PID sleep 0.1",
    "-e cycles -F 250 CMD",
    "-F 99 -o perf.data -p PID -g -- sleep 0.1",
    "-a sleep 0.1",
    "-a -g -s sleep 0.1",
    "-e cpu-clock:u CMD",
    "-e cpu-clock -g -- CMD",
    "-g -o perf.data -p PID sleep 0.1",
    "-T -k mono -v -P CMD",
    "-k 1 -B --no-bpf-event --sample-cpu CMD",
    "--clockid CLOCK_MONOTONIC -u root sleep 0.1",
];

/// The ten commonest, and more.
const REPORT: &[&str] = &[
    "--stdio",
    "-i perf.data",
    "perf.data",
    "-g",
    "--sort comm,dso,symbol",
    "--stdio -n",
    "--no-children",
    "--stdio -n -g",
    "-g -i perf.data",
    "-n",
    "--stdio -n -f --no-children",
    "-g graph,0.5,caller --children",
    "-n --stdio -g folded",
    "-s sym,srcline",
];

#[test]
fn the_common_lines_work() {
    let Some(dir) = with_service() else { return };
    let running = dir.command("./service").args(["100", "-1"]).start();
    for line in RECORD {
        let line = line
            .replace("PID", &running.pid().to_string())
            .replace("CMD", "./service 0.01 -1");
        prec(&dir, &format!("record {line}"))
            .run()
            .success()
            .says("Recorded");
    }
    prec(&dir, "record -e cpu-clock ./service 0.5 -1")
        .run()
        .success();
    for line in REPORT {
        let text = prec(&dir, &format!("report {line}")).run().success().stdout;
        assert!(text.contains("handle_request"), "{line}: {text}");
    }
    let text = prec(&dir, "report --sort=comm -g none")
        .run()
        .success()
        .stdout;
    let row = text.lines().find(|it| it.ends_with(" worker")).unwrap();
    assert_eq!(
        row.split_whitespace().nth(1).unwrap(),
        weight(&dir, "--comm worker", "").to_string()
    );
    assert!(!text.contains("handle_request"), "{text}");
}

#[test]
fn the_others_name_their_equivalent_and_no_tip_misleads() {
    let dir = Scratch::new();
    for (line, tip) in [
        ("record -i -g -e cycles:u -- true", Some("--tid")),
        ("record --time 5 true", Some("use --duration")),
        ("record --switch true", None),
        ("record --unwind true", Some("that is the default")),
        ("record -z3 true", Some("-z=LEVEL")),
        ("report --group", Some("`perf report` has it")),
        ("record -b true", Some("use `perf record`")),
        ("record --call-graph lbr true", Some("dwarf")),
        (
            "record -k realtime true",
            Some("always uses CLOCK_MONOTONIC"),
        ),
        ("record --all-user true", Some("cycles:u")),
        ("record --of-cpu true", Some("did you mean --off-cpu?")),
        ("record --runtimes true", Some("that is the default")),
        (
            "record --switch-output 10s true",
            Some("--switch-output=10s"),
        ),
        (
            "record --switch-output=10 true",
            Some("such as 60s or 200M"),
        ),
        ("report --header-only", Some("prec dump --header-only")),
        ("report --sort cpu", Some("prec has comm, pid")),
        ("report -g fractal,callee", Some("starts at the root")),
        ("script", Some("--format folded")),
        ("record -x true", None),
        ("record --no-delay true", None),
        ("report --symbol main", None),
    ] {
        let stderr = prec(&dir, line).run().failure().stderr;
        assert!(
            tip.map_or(!stderr.contains("tip"), |it| stderr.contains(it)),
            "{line}: {stderr}"
        );
        assert!(!stderr.contains("as a value"), "{line}: {stderr}");
    }
}

#[test]
fn a_picture_or_a_document_is_not_filled_with_a_recording() {
    let dir = Scratch::new();
    for name in ["flame.png", "Report.PDF", "a.jpg", "a.svg.gz", "a.csv"] {
        prec(&dir, &format!("record -o {name} -- touch ran"))
            .run()
            .failure()
            .says(".svg for a flame graph");
        assert!(!dir.join(name).exists() && !dir.join("ran").exists());
    }
    for output in ["a.svg", "-", "/dev/null"] {
        prec(&dir, &format!("record --overwrite -o {output} true"))
            .run()
            .failure()
            .says("--overwrite write");
    }
}
