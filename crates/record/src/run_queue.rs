//! The kernel's own counts of waiting for a CPU, which any user may read.

use std::fs;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Duration;

use prec_format::Throttling;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use crate::host::Mount;
use crate::now;

/// Reading `cpu.stat` sums over all CPUs, and many threads share one cgroup.
const KEEP_READINGS: Duration = Duration::from_millis(100);

/// Reads threads' schedstat, and the CPU quotas of their cgroups.
#[derive(Default)]
pub struct RunQueueReader {
    mounts: OnceLock<Vec<Mount>>,
    /// When it was last emptied, and the readings by the text of `/proc/PID/cgroup`.
    cache: Mutex<(u64, FxHashMap<String, Vec<Throttling>>)>,
}

impl RunQueueReader {
    /// The nanoseconds for which a thread has been runnable or preempted in all its life.
    pub fn run_delay(&self, pid: i32, tid: i32) -> Option<u64> {
        let text = fs::read_to_string(format!("/proc/{pid}/task/{tid}/schedstat")).ok()?;
        text.split(' ').nth(1)?.parse().ok()
    }

    /// The thread's cgroups that have a quota, each with the time that it has ever been throttled.
    pub fn throttling(&self, pid: i32, tid: i32) -> Vec<Throttling> {
        let text = fs::read_to_string(format!("/proc/{pid}/task/{tid}/cgroup"));
        let (emptied, cache) = &mut *self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if now().since(*emptied) > KEEP_READINGS {
            (*emptied, *cache) = (now(), FxHashMap::default());
        }
        let read = |text: &String| throttling(text, self.mounts.get_or_init(Mount::all));
        let entry = cache.entry(text.unwrap_or_default());
        entry.or_insert_with_key(read).clone()
    }
}

/// A quota holds for all that is below its cgroup.
fn throttling(cgroups: &str, mounts: &[Mount]) -> Vec<Throttling> {
    let has_cpu = |list: &str| list.split(',').any(|it| it == "cpu");
    let lines = (cgroups.lines()).filter_map(|it| it.split_once(':')?.1.split_once(':'));
    let (version_1, version_2) = (
        lines.clone().find(|it| has_cpu(it.0)),
        lines.clone().find(|it| it.0.is_empty()),
    );
    let is_usable = |mount: &&Mount| match version_1 {
        Some(_) => mount.kind == "cgroup" && has_cpu(&mount.options),
        None => mount.kind == "cgroup2",
    };
    // A cgroup outside our namespace has a name that starts with `/..`.
    let name = version_1.or(version_2).map(|it| Path::new(it.1));
    let names = name
        .filter(|it| !it.starts_with("/.."))
        .map(Path::ancestors);
    let read = |name: &Path| {
        let mut mounts = mounts.iter().filter(is_usable);
        let directory =
            mounts.find_map(|it| Some(it.point.join(name.strip_prefix(&it.root).ok()?)))?;
        let file = |name| fs::read_to_string(directory.join(name)).ok();
        let limits = match version_1 {
            Some(_) => file("cpu.cfs_quota_us")? + &file("cpu.cfs_period_us")?,
            None => file("cpu.max")?,
        };
        // No quota is -1, or `max`.
        let mut limits = limits.split_whitespace().map(str::parse::<u64>);
        let mut found = Throttling::default();
        found.cgroup = name.to_string_lossy().into_owned();
        found.quota = limits.next()?.ok()?.saturating_mul(1000);
        found.period = limits.next()?.ok()?.saturating_mul(1000);
        found.time = file("cpu.stat")?
            .lines()
            .find_map(|line| match line.split_once(' ')? {
                ("throttled_time", nanoseconds) => nanoseconds.parse().ok(),
                ("throttled_usec", microseconds) => {
                    microseconds.parse::<u64>().ok()?.checked_mul(1000)
                }
                _ => None,
            })?;
        Some(found)
    };
    names.into_iter().flatten().filter_map(read).collect()
}

#[cfg(test)]
mod tests {
    use prec_testkit::Scratch;

    use super::*;

    #[test]
    fn a_quota_is_found_above_the_thread_in_either_version() {
        let dir = Scratch::new();
        dir.write("v2/pod/cpu.max", "20000 100000\n");
        dir.write("v2/pod/cpu.stat", "nr_throttled 9\nthrottled_usec 700\n");
        dir.write("v2/pod/app/cpu.max", "max 100000\n");
        dir.write("v1/cpu.cfs_quota_us", "5000\n");
        dir.write("v1/cpu.cfs_period_us", "10000\n");
        dir.write("v1/cpu.stat", "throttled_time 42\n");
        let base = dir.path().display();
        let mounts = Mount::parse(
            format!(
                "31 1 0:26 / {base}/v2 rw - cgroup2 cgroup2 rw\n\
                 32 1 0:27 /docker/1f {base}/v1 rw - cgroup cgroup rw,cpu,cpuacct\n"
            )
            .as_bytes(),
        );
        let read = |text| {
            let all = throttling(text, &mounts).into_iter();
            Vec::from_iter(
                all.map(|it| format!("{} {} {} {}", it.cgroup, it.quota, it.period, it.time)),
            )
        };
        assert_eq!(read("0::/pod/app\n"), ["/pod 20000000 100000000 700000"]);
        assert_eq!(
            read("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/pod\n"),
            ["/docker/1f 5000000 10000000 42"]
        );
        assert!(read("0::/../v2/pod\n").is_empty() && read("").is_empty());
    }
}
