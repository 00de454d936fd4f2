//! Unwinding a large file of perf's.

use std::process::Stdio;

use crate::measure::{Bench, compare};

pub fn unwind(bench: &Bench) {
    bench.run("perf record -q -e cpu-clock -F 5000 --call-graph dwarf,32768 -m 64M -o big.data -- sh -c g++ -O2 -c heavy.cpp; g++ -O2 -c heavy.cpp");
    bench.run("sync big.data");
    println!("{:.0} MB of dumps", bench.megabytes("big.data"));
    let mut names = vec![
        "prec unwind -q -i big.data -o perf.data",
        "cat big.data",
        "perf script -i big.data --no-inline",
    ];
    if bench.command("samply --version").output().is_ok() {
        names.push("samply import big.data --save-only -o profile.json");
    } else {
        println!("samply is left out: `cargo install samply`, or set SAMPLY");
    }
    compare("s", 9, &names, |line| {
        let cost = bench.run_with(line, Stdio::null());
        let whole = if line.starts_with("prec") {
            format!(", {}", bench.whole("perf.data"))
        } else {
            String::new()
        };
        (cost.wall, format!("({:.3} s CPU{whole})", cost.cpu))
    });
    std::fs::remove_file(bench.dir.join("big.data")).unwrap();
}
