//! What a test needs of the machine.

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use crate::Perf;
use crate::skip::{announce, skip};

/// Returns from the test, saying so, unless every [`Need`] is met.
#[macro_export]
macro_rules! require {
    ($($need:expr),+ $(,)?) => {
        if !($($need.is_met_or_skip())&&+) {
            return;
        }
    };
}

/// Something that not every machine has.
#[derive(Clone, Copy, Debug)]
pub enum Need<'a> {
    /// User 0.
    Root,
    /// Permission to record our own processes: root, or `perf_event_paranoid` of at most 2.
    Recording,
    /// Root, to become nobody, on a machine where `perf_event_paranoid` is exactly 2.
    Nobody,
    /// A program in `PATH`.
    Tool(&'a str),
    /// A file or directory.
    File(&'a str),
    /// A working installed perf.
    Perf,
    /// The files under [`crate::corpus`]. They are not part of the checkout, so CI may lack them.
    Corpus,
    /// Hardware counters. Their absence is no failure under CI.
    Counters,
    /// So many usable CPUs. Their absence is no failure under CI.
    Cpus(usize),
}

impl Need<'_> {
    /// Whether the machine has it.
    pub fn is_met(self) -> bool {
        match self {
            Need::Root => rustix::process::geteuid().is_root(),
            Need::Recording => Need::Root.is_met() || paranoid().is_some_and(|level| level <= 2),
            Need::Nobody => Need::Root.is_met() && paranoid() == Some(2),
            Need::Tool(name) => find_tool(name).is_some(),
            Need::File(path) => Path::new(path).exists(),
            Need::Perf => Perf::installed().works(),
            Need::Corpus => crate::corpus().is_dir(),
            Need::Counters => has_counters(),
            Need::Cpus(count) => thread::available_parallelism().is_ok_and(|n| n.get() >= count),
        }
    }

    /// As [`Need::is_met`], but a lack is announced as by [`skip()`].
    pub fn is_met_or_skip(self) -> bool {
        let met = self.is_met();
        if !met {
            let reason = format!("needs {self:?}");
            match self {
                Need::Counters | Need::Cpus(_) | Need::Corpus => announce(&reason),
                _ => skip(&reason),
            }
        }
        met
    }
}

pub(crate) fn find_tool(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

fn paranoid() -> Option<i32> {
    let text = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?;
    text.trim().parse().ok()
}

fn has_counters() -> bool {
    let devices = fs::read_dir("/sys/bus/event_source/devices");
    devices.into_iter().flatten().flatten().any(|pmu| {
        let events = pmu.path().join("events");
        events.join("cpu-cycles").exists() || events.join("cpu_cycles").exists()
    })
}
