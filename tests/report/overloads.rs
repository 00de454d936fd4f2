//! Functions that share a name stay apart, and the copies of one function stay together.

use std::collections::BTreeSet;
use std::fs;

use prec_testkit::{Need, Scratch, fixture, require};

use crate::{Folded, prec};

/// Records `program`, and gives its stacks from the frame after `root`, without kernel frames.
fn stacks(dir: &Scratch, program: &str, root: &str) -> (Folded, BTreeSet<String>) {
    prec(
        dir,
        &format!("record -e cpu-clock:u -F 4999 -- ./{program}"),
    )
    .success();
    let folded = Folded::of(dir, "");
    let below = folded.0.keys().filter_map(|stack| stack.split_once(root));
    let below = below.map(|(_, below)| below.to_owned()).collect();
    (folded, below)
}

#[track_caller]
fn assert_has(stacks: &BTreeSet<String>, expected: &[&str]) {
    for stack in expected {
        assert!(stacks.contains(*stack), "{stack} in {stacks:#?}");
    }
}

#[track_caller]
fn assert_three_to_one(folded: &Folded, [first, second]: [&str; 2]) {
    let ratio = folded.with(first) as f64 / folded.with(second) as f64;
    assert!((1.3..7.0).contains(&ratio), "{ratio}: {:#?}", folded.0);
}

/// The place of the `index`th line of the fixture that holds `text`.
fn place(file: &str, text: &str, index: usize) -> String {
    let source = fs::read_to_string(fixture(format!("report/{file}"))).unwrap();
    let mut lines = (1..).zip(source.lines()).filter(|it| it.1.contains(text));
    format!("({file}:{})", lines.nth(index).unwrap().0)
}

#[test]
fn cpp_overloads_and_lambdas() {
    require!(Need::Recording, Need::Tool("g++"), Need::Tool("clang++"));
    let dir = Scratch::new();
    for (compiler, flags) in [
        ("g++", &["-O2"][..]),
        ("g++", &["-O2", "-g"]),
        ("g++", &["-O2", "-g", "-flto"]),
        ("g++", &["-O2", "-g", "-gsplit-dwarf"]),
        ("clang++", &["-O2"]),
        ("clang++", &["-O2", "-g"]),
    ] {
        dir.compile(compiler, "report/overloads.cpp", flags);
        let (folded, found) = stacks(&dir, "overloads", ";main;");
        assert_three_to_one(&folded, [";parse(char const*)", ";parse(int)"]);
        let lambdas = found.iter().filter(|it| it.starts_with("main::"));
        let lambdas: BTreeSet<_> = lambdas.map(|it| it.split(';').next().unwrap()).collect();
        assert_three_to_one(&folded, Vec::from_iter(lambdas).try_into().unwrap());
        assert_has(
            &found,
            &[
                "Box::get()",
                "Box::get() const",
                "Box::take &",
                "Box::take &&",
            ],
        );
        assert_has(&found, &["put<int>(int)", "put<int>(int, int)"]);
        assert_has(&found, &["alone", "both", "Middle::Middle"]);
        if !flags.contains(&"-g") {
            continue;
        }
        assert_has(
            &found,
            &["parse(int);step", "Derived::Derived;Middle::Middle"],
        );
        assert_has(
            &found,
            &["inlines;both", "inlines;mix(int)", "inlines;mix(double)"],
        );
        let twins = found.iter().filter(|it| it.starts_with("twins;"));
        assert_eq!(twins.count(), 4, "{found:#?}");
        if compiler == "g++" {
            let at = place("overloads.cpp", "void hold()", 0);
            assert_has(&found, &[&format!("twins;Holder<twins()::Two>::hold {at}")]);
        }
        for index in 0..2 {
            let expected = match compiler {
                "g++" => {
                    [("local", "void local("), ("operator()", "[]() __attr")].map(|(name, text)| {
                        format!("inlines;{name} {}", place("overloads.cpp", text, index))
                    })
                }
                _ => [
                    format!("inlines;local({})", ["int", "Box const&"][index]),
                    format!("inlines;inlines()::$_{index}::operator() const"),
                ],
            };
            assert_has(&found, &[&expected[0], &expected[1]]);
        }
    }
}

#[test]
fn static_functions_of_different_files() {
    require!(Need::Recording, Need::Tool("g++"), Need::Tool("clang++"));
    let dir = Scratch::new();
    let other = fixture("report/statics_other.c");
    for compiler in ["gcc", "g++", "clang++"] {
        for debug in ["-g0", "-g"] {
            let flags = ["-O2", debug, other.to_str().unwrap()];
            dir.compile(compiler, "report/statics.c", &flags);
            let (folded, found) = stacks(&dir, "statics", ";main;");
            let named = |name: &str| {
                ["statics.c", "statics_other.c"].map(|file| match debug {
                    "-g" => format!("{name} {}", place(file, &format!("void {name}("), 0)),
                    _ => format!("{name} ({file})"),
                })
            };
            let [first, second] = named("helper");
            assert_three_to_one(&folded, [&first, &second]);
            if debug == "-g" {
                let [inlined, _] = named("step");
                assert_has(&found, &[&inlined, "shared", "other;shared"]);
                assert_eq!(folded.with(&format!("other;{inlined}")), 0);
            }
        }
    }
}

#[test]
fn rust_closures() {
    require!(Need::Recording, Need::Tool("rustc"));
    let dir = Scratch::new();
    for debug in ["-Cdebuginfo=0", "-Cdebuginfo=2"] {
        dir.compile("rustc", "report/closures.rs", &["-O", debug]);
        let (folded, _) = stacks(&dir, "closures", ";");
        let closures_of = |function: &str| {
            let frames = folded.0.keys().flat_map(|stack| stack.split(';'));
            let names = frames.filter(|it| it.starts_with(&format!("closures::{function}::{{")));
            let mut names = Vec::from_iter(BTreeSet::from_iter(names));
            names.sort_by_key(|name| std::cmp::Reverse(folded.with(name)));
            names
        };
        let of_main = closures_of("main");
        assert_three_to_one(&folded, of_main.clone().try_into().unwrap());
        assert_eq!(closures_of("generic"), ["closures::generic::{{closure}}"]);
        if debug.ends_with('2') {
            assert!(
                of_main[0].ends_with(&place("closures.rs", "spin!(9)", 0)),
                "{of_main:?}"
            );
            let mut inner = closures_of("nested");
            inner.retain(|name| name.contains("{{closure}}::{{closure}}"));
            assert_eq!(inner.len(), 2, "{:#?}", folded.0);
            assert_eq!(closures_of("inlines").len(), 2, "{:#?}", folded.0);
        }
    }
}
