//! Sets of CPUs, in the list syntax that perf and the kernel share: `0-3,8`.

use std::ops::RangeInclusive;
use std::{fmt, fs};

/// Far above any kernel's `NR_CPUS`, yet small enough to enumerate.
const MAX_CPUS: u64 = 1 << 16;

/// Why a CPU list was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CpuError {
    /// It is not in the list syntax.
    #[error("`{0}` is not a CPU list; write numbers and rising ranges, such as 0,2-5")]
    Syntax(String),
    /// The machine has no such CPU.
    #[error("CPU {0} does not exist; the online CPUs are {1}")]
    Absent(String, CpuSet),
    /// The CPU is offline.
    #[error("CPU {0} is offline; the online CPUs are {1}")]
    Offline(u32, CpuSet),
}

/// CPU numbers, which need not be dense.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuSet(Vec<u32>);

impl CpuSet {
    /// The CPUs that run now. Without sysfs, those in `/proc/stat`, or else those that we may use.
    pub fn online() -> Self {
        Self::read("online")
            .or_else(Self::in_proc_stat)
            .unwrap_or_else(|| {
                let allowed = rustix::thread::sched_getaffinity(None).unwrap_or_default();
                (0..rustix::thread::CpuSet::MAX_CPU)
                    .filter(|&cpu| allowed.is_set(cpu))
                    .map(|cpu| cpu as u32)
                    .collect()
            })
    }

    /// The CPUs that the machine has, online or not.
    pub fn present() -> Self {
        Self::read("present").unwrap_or_else(Self::online)
    }

    /// Parses a list that the kernel wrote, which may be empty.
    pub(crate) fn from_kernel(text: &str) -> Option<Self> {
        let mut cpus = Vec::new();
        for item in items(text) {
            let range = range(item).filter(|range| *range.end() < MAX_CPUS)?;
            cpus.extend(range.map(|cpu| cpu as u32));
        }
        Some(cpus.into_iter().collect())
    }

    /// Parses the user's list, or `all`, and refuses any CPU that is not online.
    pub fn select(list: &str, online: &Self, present: &Self) -> Result<Self, CpuError> {
        if list.trim() == "all" {
            return Ok(online.clone());
        }
        let mut cpus = Vec::new();
        for item in items(list) {
            // The first CPU that is missing ends the walk, so a huge range costs nothing.
            for number in range(item).ok_or_else(|| CpuError::Syntax(list.to_owned()))? {
                match u32::try_from(number) {
                    Ok(cpu) if online.contains(cpu) => cpus.push(cpu),
                    Ok(cpu) if present.contains(cpu) => {
                        return Err(CpuError::Offline(cpu, online.clone()));
                    }
                    _ if number == u64::MAX => {
                        return Err(CpuError::Absent(item.to_owned(), online.clone()));
                    }
                    _ => return Err(CpuError::Absent(number.to_string(), online.clone())),
                }
            }
        }
        if cpus.is_empty() {
            return Err(CpuError::Syntax(list.to_owned()));
        }
        Ok(cpus.into_iter().collect())
    }

    /// The numbers, in ascending order.
    pub fn as_slice(&self) -> &[u32] {
        &self.0
    }

    /// Whether `cpu` is one of them.
    pub(crate) fn contains(&self, cpu: u32) -> bool {
        self.0.binary_search(&cpu).is_ok()
    }

    fn read(name: &str) -> Option<Self> {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/{name}")).ok()?;
        Self::from_kernel(&text).filter(|set| !set.0.is_empty())
    }

    fn in_proc_stat() -> Option<Self> {
        let text = fs::read_to_string("/proc/stat").ok()?;
        let number = |line: &str| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok();
        Some(text.lines().filter_map(number).collect::<Self>()).filter(|set| !set.0.is_empty())
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

fn range(item: &str) -> Option<RangeInclusive<u64>> {
    let number = |text: &str| {
        let digits = text.trim();
        let is_number = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
        is_number.then(|| digits.parse().unwrap_or(u64::MAX))
    };
    let (first, last) = item.split_once('-').unwrap_or((item, item));
    Some(number(first)?..=number(last)?).filter(|range| !range.is_empty())
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut cpus: Vec<_> = cpus.into_iter().collect();
        cpus.sort_unstable();
        cpus.dedup();
        Self(cpus)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let runs = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&runs.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select(list: &str) -> String {
        let online = CpuSet::from_kernel("0-3,8,510-511\n").unwrap();
        let present = CpuSet::from_kernel("0-8,510-511\n").unwrap();
        CpuSet::select(list, &online, &present)
            .map_or_else(|e| e.to_string(), |set| set.to_string())
    }

    #[test]
    fn takes_lists_on_a_sparse_machine() {
        assert_eq!(select("511,0-2,1, 8,"), "0-2,8,511");
        assert_eq!(select("all"), "0-3,8,510-511");
    }

    #[test]
    fn refuses_with_the_valid_range() {
        assert_eq!(
            select("12323431"),
            "CPU 12323431 does not exist; the online CPUs are 0-3,8,510-511"
        );
        assert!(select("2-5").starts_with("CPU 4 is offline"));
        assert!(select("510-18446744073709551615").starts_with("CPU 512 does not exist"));
        assert!(select("4294967296").starts_with("CPU 4294967296 does not exist"));
        assert!(select("99999999999999999999999").starts_with("CPU 99999999999999999999999 does"));
        for list in ["", ",", "-1", "3-1", "1-", "a", "+1", "1-2-3", "0x1"] {
            assert!(select(list).contains("is not a CPU list"), "{list}");
        }
        assert_eq!(CpuSet::from_kernel("0-4000000000"), None);
    }

    proptest::proptest! {
        #[test]
        fn printing_and_parsing_agree(cpus in proptest::collection::vec(0..64u32, 0..40)) {
            let set: CpuSet = cpus.into_iter().collect();
            proptest::prop_assert_eq!(CpuSet::from_kernel(&set.to_string()), Some(set));
        }
    }
}
