//! What Parca, Pyroscope and Go's compiler ask of a pprof file, as `go tool pprof` reads it.

use std::fs;

use prec_testkit::{Need, Scratch, fixture, require};

use crate::formats::pprof;
use crate::prec;

#[test]
fn types_are_bare_names_and_the_program_is_the_first_mapping() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Tool("go"));
    let dir = Scratch::new();
    dir.compile("gcc", "faults/spin.c", &["-O2"]);
    // The first page fault is in the loader.
    prec(&dir, "record -e page-faults:u -c 1 -- ./spin 1").success();
    prec(&dir, "report -o out.pb.gz").success();
    let raw = pprof(&dir, "-raw");
    for part in [
        "PeriodType: page-faults count\n",
        "samples/count page-faults/count\n",
    ] {
        assert!(raw.contains(part), "{part} in {raw}");
    }
    assert!(pprof(&dir, "-top").starts_with("File: spin\n"));
}

#[test]
fn functions_start_at_the_lines_of_their_declarations() {
    require!(Need::Recording, Need::Tool("g++"), Need::Tool("go"));
    let dir = Scratch::new();
    let source = fs::read_to_string(fixture("report/inlined.cpp")).unwrap();
    // Link-time optimisation puts the declarations into another unit than the code.
    for flag in ["-fno-lto", "-flto"] {
        dir.compile("g++", "report/inlined.cpp", &["-O2", "-g", flag]);
        prec(&dir, "record -e cpu-clock:u -- ./inlined").success();
        prec(&dir, "report -o out.pb.gz").success();
        let raw = pprof(&dir, "-raw");
        for name in ["main", "sum", "row", "mix"] {
            let declared = source
                .lines()
                .position(|it| it.contains(&format!(" {name}(")));
            let is_its = |it: &&str| {
                it.contains("inlined.cpp:") && it.split('/').next().unwrap().contains(name)
            };
            let line = raw.lines().find(is_its).expect(&raw);
            assert!(
                line.contains(&format!(" s={}(", declared.unwrap() + 1)),
                "{flag}: {line}"
            );
        }
    }
}
