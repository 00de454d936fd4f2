//! Measures prec beside its peers: `cargo bench --bench peers [-- NAME...]`, as root.
//!
//! The profilers take turns, so that each sees the same noise, and a result is a ratio of medians.
//! `SAMPLY` and `PY_SPY` name programs that are not in `PATH`, and `STACKPULSE` the one in `benches/stackpulse`.

mod critical_path;
mod frames;
mod measure;
mod offline;
mod python;
mod recording;
mod scale;

use measure::Bench;

type Measure = fn(&Bench);

const MEASURES: [(&str, Measure); 16] = [
    ("recorder-cpu", recording::recorder_cpu),
    ("slowdown", recording::slowdown),
    ("small-dumps", recording::small_dumps),
    ("python", python::slowdown),
    ("python-shares", python::shares_beside_py_spy),
    ("start-up", recording::start_up),
    ("file-size", recording::file_size),
    ("rate", recording::loss_free_rate),
    ("memory", recording::memory),
    ("off-cpu", recording::off_cpu),
    ("deep", recording::deep),
    ("unwind", offline::unwind),
    ("frames", frames::against_framehop),
    ("many-cpus", scale::many_cpus),
    ("growth", scale::growth),
    ("critical-path", critical_path::growth),
];

fn main() {
    let wanted: Vec<String> = std::env::args()
        .skip(1)
        .filter(|it| !it.starts_with('-'))
        .collect();
    let names = MEASURES.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|it| !names.contains(&it.as_str())) {
        eprintln!(
            "there is no measure `{unknown}`; there are {}",
            names.join(", ")
        );
        std::process::exit(2);
    }
    let bench = Bench::new();
    for (name, measure) in MEASURES {
        if wanted.is_empty() || wanted.iter().any(|it| it == name) {
            println!("\n== {name}");
            measure(&bench);
        }
    }
}
