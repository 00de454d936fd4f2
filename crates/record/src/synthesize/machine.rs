//! The facts about this machine that go into a recording's header.

use std::fs::File;
use std::io::Read;

use rustix::time::{ClockId, clock_getres, clock_gettime};

use crate::host::CpuSet;
use crate::procfs::status_field;

/// This machine.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// Its name.
    pub hostname: String,
    /// The kernel's release.
    pub release: String,
    /// The architecture, as `uname -m` has it.
    pub arch: String,
    /// The highest CPU number plus one. perf moves samples from beyond it to CPU 0.
    pub cpus_available: u32,
    /// How many CPUs are online.
    pub cpus_online: u32,
    /// The CPU's model, where the kernel names one.
    pub cpu_description: Option<String>,
    /// Memory in KiB.
    pub memory_kb: Option<u64>,
    /// What ties the records' times to the time of day.
    pub clock: ClockReading,
}

/// `CLOCK_MONOTONIC` and the time of day at one moment, in nanoseconds.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClockReading {
    /// Since 1970.
    pub wall: u64,
    /// Since boot, as records are stamped: a time namespace does not shift it.
    pub monotonic: u64,
    /// The monotonic clock's resolution.
    pub resolution: u64,
}

impl Machine {
    /// Reads the facts.
    pub fn read() -> Self {
        let system = rustix::system::uname();
        let (online, present) = (CpuSet::online(), CpuSet::present());
        let highest = online.as_slice().last().max(present.as_slice().last());
        let (cpuinfo, meminfo) = (start_of("/proc/cpuinfo"), start_of("/proc/meminfo"));
        let model = ["model name", "cpu", "uarch"]
            .iter()
            .find_map(|name| status_field(&cpuinfo, name));
        let nanos = |time: rustix::time::Timespec| {
            time.tv_sec.max(0) as u64 * 1_000_000_000 + time.tv_nsec as u64
        };
        Self {
            hostname: system.nodename().to_string_lossy().into_owned(),
            release: system.release().to_string_lossy().into_owned(),
            arch: system.machine().to_string_lossy().into_owned(),
            cpus_available: highest.map_or(1, |cpu| cpu + 1),
            cpus_online: online.as_slice().len() as u32,
            cpu_description: model.map(String::from),
            memory_kb: status_field(&meminfo, "MemTotal")
                .and_then(|text| text.strip_suffix(" kB")?.parse().ok()),
            clock: ClockReading {
                monotonic: crate::now(),
                wall: nanos(clock_gettime(ClockId::Realtime)),
                resolution: nanos(clock_getres(ClockId::Monotonic)),
            },
        }
    }
}

/// Reading all of cpuinfo would visit every CPU.
fn start_of(path: &str) -> Vec<u8> {
    let mut start = vec![0; 1024];
    let length = File::open(path).and_then(|mut file| file.read(&mut start));
    start.truncate(length.unwrap_or(0));
    start
}
