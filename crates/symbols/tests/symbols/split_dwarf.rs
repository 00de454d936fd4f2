//! Split DWARF must give what the same program gives with its DWARF in one piece.

use std::fs;
use std::path::Path;

use prec_symbols::names::{BinaryNames, Gap, Place};
use prec_symbols::{Finder, Wanted};
use prec_testkit::{Need, Scratch, fixture, require};

use crate::naming::{CPP_STACK, addresses_in, everything, offsets, shell, stack};

fn names(finder: &Finder, program: &Path, function: &str) -> BinaryNames {
    let offsets = offsets(
        &fs::read(program).unwrap(),
        &addresses_in(program, function),
    );
    let names = finder.name_offsets(&Wanted::new(program), 0..0, &offsets, everything());
    names.unwrap()
}

fn complete(finder: &Finder, program: &Path, function: &str) -> Vec<Place> {
    let names = names(finder, program, function);
    assert_eq!((names.gaps, names.bad_dwarf), (vec![], false));
    names.places
}

/// The function of interest is in the second unit, whose addresses and ranges do not start at zero.
fn build(dir: &Scratch, compiler: &str, flags: &str) {
    let source = fs::read(fixture("report/inlined.cpp")).unwrap();
    dir.write("inlined.cpp", source);
    let first = "static inline int f(int n) { int s = 0; while (n--) s ^= s * n + 1; return s; }
        int g(int n) { return n > 3 ? f(n) : f(n * n); }";
    dir.write("first.cpp", first);
    let compile = format!("{compiler} -O2 -g {flags} -c first.cpp inlined.cpp");
    shell(
        dir,
        &format!("rm -f *.dwo *.dwp; {compile}; {compiler} first.o inlined.o -o app"),
    );
}

#[test]
fn dwo_and_dwp_files_of_gcc_and_clang() {
    require!(
        Need::Tool("g++"),
        Need::Tool("clang++"),
        Need::Tool("llvm-dwp"),
        Need::Tool("dwp")
    );
    let dir = Scratch::new();
    let (app, finder) = (dir.join("app"), Finder::new());
    for (compiler, flags, packer) in [
        ("g++", "-gdwarf-4", Some("dwp")),
        ("g++", "-gdwarf-5", Some("llvm-dwp")),
        ("g++", "-gdwarf-5 -gz -fdebug-types-section", None),
        ("clang++", "-gdwarf-4", Some("llvm-dwp")),
        ("clang++", "-gdwarf-5 -ffunction-sections", Some("llvm-dwp")),
    ] {
        build(&dir, compiler, flags);
        let expected = complete(&finder, &app, "3sumEv");
        assert!(expected.iter().any(|place| stack(place) == CPP_STACK));
        build(&dir, compiler, &format!("{flags} -gsplit-dwarf"));
        assert_eq!(
            complete(&finder, &app, "3sumEv"),
            expected,
            "{compiler} {flags}"
        );
        if let Some(packer) = packer {
            shell(
                &dir,
                &format!("timeout 20 {packer} first.dwo inlined.dwo -o app.dwp; rm *.dwo"),
            );
            assert_eq!(
                complete(&finder, &app, "3sumEv"),
                expected,
                "{compiler} {flags} {packer}"
            );
        }
    }
}

#[test]
fn both_kinds_of_rustc() {
    require!(Need::Tool("rustc"));
    let dir = Scratch::new();
    let places = |kind| {
        let split = format!("-Csplit-debuginfo={kind}");
        let app = dir.compile_as(kind, "rustc", "report/inlined.rs", &["-O", "-g", &split]);
        let places = complete(&Finder::new(), &app, "8checksum");
        let lines = |place: &Place| match place {
            Place::Named(frames) => frames.iter().map(|it| (it.line, it.start_line)).collect(),
            Place::Unnamed { .. } => Vec::new(),
        };
        Vec::from_iter(places.iter().map(|it| (stack(it), lines(it))))
    };
    let expected = places("off");
    assert!(expected.iter().any(|it| it.0.contains(";inlined::mix;")));
    assert_eq!(places("unpacked"), expected);
    assert_eq!(places("packed"), expected);
}

#[test]
fn a_missing_or_stale_file_is_reported_and_symfs_finds_the_right_one() {
    require!(Need::Tool("g++"));
    let dir = Scratch::new();
    let (app, dwo) = (dir.join("app"), dir.join("inlined.dwo"));
    build(&dir, "g++", "-gsplit-dwarf");
    let expected = complete(&Finder::new(), &app, "3sumEv");
    let kept = dir.join("root").join(dwo.strip_prefix("/").unwrap());
    dir.write(&kept, fs::read(&dwo).unwrap());
    let assert_gap = |gap: fn(_) -> Gap| {
        let names = names(&Finder::new(), &app, "3sumEv");
        assert_eq!(names.gaps, [gap(vec![dwo.clone()])]);
        let outer = "shapes::Grid<long>::sum";
        assert!(names.places.iter().all(|place| stack(place) == outer));
    };

    // Another name changes gcc's id. Other code for the same source does not.
    for flag in ["-Dmix=wrong", "-falign-loops=256"] {
        shell(
            &dir,
            &format!("g++ -O2 -g -gsplit-dwarf {flag} -c inlined.cpp"),
        );
        assert_gap(Gap::SplitDwarfOfOtherBuild);
    }
    shell(&dir, "rm inlined.dwo");
    assert_gap(Gap::SplitDwarfNotFound);
    shell(&dir, "mkfifo inlined.dwo");
    assert_gap(Gap::SplitDwarfNotFound);

    dir.write(kept.with_file_name("app"), fs::read(&app).unwrap());
    let finder = Finder::new().with_symfs(dir.join("root"));
    assert_eq!(complete(&finder, &app, "3sumEv"), expected);
}

#[test]
fn each_fault_of_clangs_files_has_its_own_gap() {
    require!(Need::Tool("clang++"), Need::Tool("llvm-dwp"));
    let dir = Scratch::new();
    let (app, dwo) = (dir.join("app"), dir.join("inlined.dwo"));
    build(&dir, "clang++", "-gsplit-dwarf");
    let gaps_after = |script| {
        shell(&dir, script);
        names(&Finder::new(), &app, "3sumEv").gaps
    };
    let other_build = |path: &Path| [Gap::SplitDwarfOfOtherBuild(vec![path.into()])];
    let new_comment = "sed -i '1i //' inlined.cpp; clang++ -O2 -g -gsplit-dwarf -c inlined.cpp";
    assert_eq!(gaps_after(new_comment), other_build(&dwo));
    for script in ["truncate -s 500 inlined.dwo", "truncate -s 0 inlined.dwo"] {
        assert_eq!(gaps_after(script), other_build(&dwo));
    }
    assert_eq!(
        gaps_after("llvm-dwp first.dwo -o app.dwp; rm *.dwo"),
        [Gap::SplitDwarfNotInPackage(vec![dwo])]
    );
    let package = dir.join("app.dwp");
    assert_eq!(gaps_after("truncate -s 500 app.dwp"), other_build(&package));

    build(&dir, "clang++", "-gsplit-dwarf -fsplit-dwarf-inlining");
    shell(&dir, "rm *.dwo");
    let places = complete(&Finder::new(), &app, "3sumEv");
    assert!(places.iter().any(|it| stack(it).contains(";row;mix")));
}

#[test]
fn damaged_files_never_cost_the_functions_own_name() {
    require!(Need::Tool("g++"), Need::Tool("dwp"));
    let dir = Scratch::new();
    build(&dir, "g++", "-gsplit-dwarf -gdwarf-4");
    let mut seed = 1u64;
    let mut random = |bound: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 33) as usize % bound
    };
    for (name, prepare) in [
        ("inlined.dwo", "dwp *.dwo -o kept"),
        ("app.dwp", "mv kept app.dwp; rm *.dwo"),
    ] {
        shell(&dir, prepare);
        let bytes = fs::read(dir.join(name)).unwrap();
        let mut noted = 0;
        for _ in 0..200 {
            let mut damaged = bytes.clone();
            for _ in 0..8 {
                damaged[random(bytes.len())] = [0, 0xff, random(256) as u8][random(3)];
            }
            dir.write(name, damaged);
            let names = names(&Finder::new(), &dir.join("app"), "3sumEv");
            let is_named = |place| stack(place).starts_with("shapes::Grid<long>::sum");
            assert!(names.places.iter().all(is_named));
            noted += usize::from(names.bad_dwarf || !names.gaps.is_empty());
        }
        assert!(noted > 10, "{noted}");
    }
}
