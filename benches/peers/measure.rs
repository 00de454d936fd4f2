//! Running contestants in turn, and printing what they took.

use std::fs;
use std::process::{Command, Output, Stdio};
use std::time::Instant;

use prec_format::{RawRecord, Reader, Record, StackEnd, StackNote};
use prec_testkit::{Scratch, fixture};

pub struct Bench {
    pub dir: Scratch,
}

/// What one run of a command cost.
pub struct Cost {
    pub wall: f64,
    /// User and system time, with that of the children it waited for.
    pub cpu: f64,
    pub output: Output,
}

impl Cost {
    /// The number that the command printed.
    pub fn printed(&self) -> f64 {
        String::from_utf8_lossy(&self.output.stdout)
            .trim()
            .parse()
            .expect("a number")
    }

    /// The lines of prec's summary that start with `label`.
    pub fn summary(&self, label: &str) -> String {
        let text = String::from_utf8_lossy(&self.output.stderr);
        text.lines()
            .filter(|line| line.starts_with(label))
            .collect::<Vec<_>>()
            .join("; ")
    }
}

impl Bench {
    pub fn new() -> Self {
        let dir = Scratch::alone();
        for program in ["deep", "pingpong"] {
            dir.compile_as(
                program,
                "gcc",
                format!("programs/{program}.c"),
                &["-O2", "-fomit-frame-pointer"],
            );
        }
        for input in ["heavy.cpp", "pyreal.py", "pywork.py"] {
            fs::copy(fixture("programs").join(input), dir.join(input)).unwrap();
        }
        let bench = Self { dir };
        // Both recorders fill the build-id cache on their first run.
        bench.run("prec record -a -- true");
        bench.run("perf record -a -- /usr/bin/python3 pywork.py 1");
        bench
    }

    /// A command from words with spaces between them; the one after `sh -c` takes the rest.
    pub fn command(&self, line: &str) -> Command {
        // perf writes to its stdout if that is a pipe.
        let line = match line.contains(" -o ") {
            true => line.into(),
            false => line.replace("perf record", "perf record -o perf.data"),
        };
        let (words, script) = line
            .split_once(" sh -c ")
            .map_or((&*line, None), |(words, script)| (words, Some(script)));
        let mut words = words.split(' ').map(|word| match word {
            "prec" => env!("CARGO_BIN_EXE_prec").into(),
            "samply" | "stackpulse" => std::env::var(word.to_uppercase()).unwrap_or(word.into()),
            _ => word.into(),
        });
        let mut command = self.dir.command(words.next().unwrap());
        command
            .args(words)
            .args(script.into_iter().flat_map(|script| ["sh", "-c", script]));
        command
    }

    pub fn run(&self, line: &str) -> Cost {
        self.run_with(line, Stdio::piped())
    }

    pub fn run_with(&self, line: &str, stdout: Stdio) -> Cost {
        // Neither recorder should pay for deleting the other's last file.
        for name in ["perf.data", "perf.data.old"] {
            let _ = fs::remove_file(self.dir.join(name));
        }
        let (cpu, begun) = (cpu_seconds(libc::RUSAGE_CHILDREN), Instant::now());
        let output = self
            .command(line)
            .stdout(stdout)
            .output()
            .unwrap_or_else(|it| panic!("{line}: {it}"));
        let cost = Cost {
            wall: begun.elapsed().as_secs_f64(),
            cpu: cpu_seconds(libc::RUSAGE_CHILDREN) - cpu,
            output,
        };
        assert!(
            cost.output.status.success(),
            "{line}: {}",
            String::from_utf8_lossy(&cost.output.stderr)
        );
        cost
    }

    pub fn megabytes(&self, name: &str) -> f64 {
        fs::metadata(self.dir.join(name)).unwrap().len() as f64 / 1e6
    }

    /// The share of whole stacks among the user stacks in a file that prec unwound.
    pub fn whole(&self, name: &str) -> String {
        let mut reader = Reader::open(self.dir.join(name)).unwrap();
        let (mut bytes, mut whole, mut all) = (Vec::new(), 0, 0);
        while reader.read_into(&mut bytes).unwrap() {
            let raw = RawRecord::parse(reader.byte_order(), &bytes).unwrap();
            if let Ok(Record::Sample(sample)) = reader.codec().decode(raw) {
                let end = StackNote::from_misc(sample.misc).map(|note| note.end);
                whole += usize::from(end == Some(StackEnd::Root));
                all += usize::from(end != Some(StackEnd::NoUserStack));
            }
            bytes.clear();
        }
        format!("{} whole of {all}", percent(whole, all))
    }
}

pub fn percent(part: usize, all: usize) -> String {
    format!("{:.2}%", (part * 10_000 / all.max(1)) as f64 / 100.0)
}

/// The CPU time of this process, or of the children that it has waited for.
#[allow(unsafe_code)]
pub fn cpu_seconds(who: libc::c_int) -> f64 {
    // SAFETY: all zeros are a valid `rusage`, and the call writes only that.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime]
        .iter()
        .map(|it| it.tv_sec as f64 + it.tv_usec as f64 / 1e6)
        .sum()
}

/// A process's memory apart from rings and mapped files, in MB.
pub fn anonymous_megabytes(pid: u32) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.split_whitespace().next()?.parse::<f64>().ok()? * 1024.0 / 1e6)
}

/// The quartiles.
pub fn quartiles(values: &[f64]) -> [f64; 3] {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[((sorted.len() - 1) * quarter + 2) / 4])
}

/// Runs the contestants in turn and prints each one's median, its quartiles, its ratio to the
/// first and its last remark. Returns all values, by contestant.
pub fn compare(
    unit: &str,
    rounds: usize,
    names: &[&str],
    mut run: impl FnMut(&str) -> (f64, String),
) -> Vec<Vec<f64>> {
    let mut results = vec![(Vec::new(), String::new()); names.len()];
    for round in 0..rounds {
        // The order rotates, as whoever follows a heavy contestant inherits its dirty pages.
        for index in (0..names.len()).map(|it| (it + round) % names.len()) {
            let (value, remark) = run(names[index]);
            results[index].0.push(value);
            results[index].1 = remark;
        }
    }
    let first = quartiles(&results[0].0)[1];
    for (name, (values, remark)) in names.iter().zip(&results) {
        let [low, median, high] = quartiles(values);
        println!(
            "{median:9.3} {unit} [{low:.3} to {high:.3}] {:6.2}x  {name}  {remark}",
            median / first
        );
    }
    results.into_iter().map(|(values, _)| values).collect()
}

/// By how much the times in `more` exceed those of the same rounds in `less`.
pub fn print_paired(label: &str, more: &[f64], less: &[f64]) {
    let pairs = more.iter().zip(less);
    let points: Vec<f64> = pairs
        .map(|(more, less)| (more / less - 1.0) * 100.0)
        .collect();
    let [low, median, high] = quartiles(&points);
    let doubt = 1.57 * (high - low) / (points.len() as f64).sqrt();
    println!("{label}, paired: {median:+.2} points, give or take {doubt:.2} at 95%");
}
