//! The settings and privileges that decide what may be recorded.

use std::fs;
use std::str::FromStr;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::CpuSet;

/// A privilege that bears on profiling, by its number in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub(crate) enum Capability {
    /// Lifts the limit on locked memory.
    IpcLock = 14,
    /// Opens other users' processes.
    SysPtrace = 19,
    /// Includes `Perfmon`, and passes Debian's paranoid level 3.
    SysAdmin = 21,
    /// Shows kernel addresses.
    Syslog = 34,
    /// Lifts `perf_event_paranoid`, since Linux 5.8.
    Perfmon = 38,
    /// With `Perfmon`, loads programs that run at samples.
    Bpf = 39,
}

/// What the kernel will allow this process, as plain data.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HostState {
    /// `kernel.perf_event_paranoid`, which a kernel without perf events lacks.
    pub paranoid: Option<i32>,
    /// `kernel.perf_event_max_sample_rate`, which the kernel lowers by itself when samples are slow.
    pub max_sample_rate: u64,
    /// `kernel.perf_event_max_stack`.
    pub(crate) max_stack: u32,
    /// `kernel.perf_event_mlock_kb`.
    pub(crate) mlock_kb: u64,
    /// `kernel.kptr_restrict`.
    pub(crate) kptr_restrict: u32,
    /// The effective capabilities, a bit each.
    pub(crate) capabilities: u64,
    /// Whether we are in a user namespace, whose capabilities perf events ignore.
    pub(crate) in_user_namespace: bool,
    /// Whether a seccomp filter is in force, as in most containers.
    pub(crate) seccomp: bool,
    /// `ulimit -l` in bytes, if limited.
    pub(crate) memlock_limit: Option<u64>,
    /// `ulimit -n`.
    pub(crate) descriptor_limit: u64,
    /// The online CPUs.
    pub online: CpuSet,
    /// The kernel's major and minor version.
    pub(crate) kernel: (u32, u32),
    /// Our own program, for advice that names it.
    pub(crate) program: String,
}

impl HostState {
    /// Reads the present state. What cannot be read is taken to be the kernel's default.
    pub fn read() -> Self {
        let status = fs::read("/proc/self/status").unwrap_or_default();
        let field = |name| crate::procfs::status_field(&status, name);
        let uid_map = fs::read_to_string("/proc/self/uid_map");
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let mut version = release
            .split(|c: char| !c.is_ascii_digit())
            .map(|part| part.parse().unwrap_or(0));
        Self {
            paranoid: sysctl("perf_event_paranoid"),
            max_sample_rate: sysctl("perf_event_max_sample_rate").unwrap_or(100_000),
            max_stack: sysctl("perf_event_max_stack").unwrap_or(127),
            mlock_kb: sysctl("perf_event_mlock_kb").unwrap_or(516),
            kptr_restrict: sysctl("kptr_restrict").unwrap_or(0),
            capabilities: field("CapEff")
                .and_then(|hex| u64::from_str_radix(hex, 16).ok())
                .unwrap_or(0),
            in_user_namespace: uid_map
                .is_ok_and(|map| !map.split_whitespace().eq(["0", "0", "4294967295"])),
            seccomp: field("Seccomp") == Some("2"),
            memlock_limit: getrlimit(Resource::Memlock).current,
            descriptor_limit: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            online: CpuSet::online(),
            kernel: (version.next().unwrap_or(0), version.next().unwrap_or(0)),
            program: std::env::current_exe()
                .map_or("prec".into(), |path| path.display().to_string()),
        }
    }

    /// Whether we hold `capability` over the whole machine.
    pub(crate) fn has(&self, capability: Capability) -> bool {
        !self.in_user_namespace && self.capabilities >> capability as u32 & 1 == 1
    }

    /// Whether `perf_event_paranoid`, up to its mainline level 2, does not apply to us.
    pub fn is_privileged(&self) -> bool {
        self.has(Capability::Perfmon) || self.has(Capability::SysAdmin)
    }

    /// The most bytes of rings, header pages included, that we can map; `None` if there is no limit.
    /// The user's other recorders draw on the same allowance, so a mapping within it can still fail.
    pub(crate) fn locked_memory_allowance(&self) -> Option<u64> {
        if self.has(Capability::IpcLock) || self.paranoid.is_some_and(|level| level < 0) {
            return None;
        }
        let per_user = self
            .mlock_kb
            .saturating_mul(1024 * self.online.as_slice().len() as u64);
        Some(per_user.saturating_add(self.memlock_limit?))
    }
}

fn sysctl<T: FromStr>(name: &str) -> Option<T> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

static ORIGINAL_DESCRIPTOR_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Raises the soft limit on descriptors to the hard one, and returns the limit now in force.
/// A command launched later gets the original back, as `select` breaks above 1,024.
pub fn raise_descriptor_limit() -> u64 {
    let original = *ORIGINAL_DESCRIPTOR_LIMIT.get_or_init(|| getrlimit(Resource::Nofile));
    // If this is refused, the limit that is read back shows it.
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: original.maximum,
            ..original
        },
    );
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub(crate) fn original_descriptor_limit() -> Option<Rlimit> {
    ORIGINAL_DESCRIPTOR_LIMIT.get().copied()
}
