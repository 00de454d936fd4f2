//! The small files of `/proc/PID`. Names in them are chosen by the process, and can hold any byte.

use std::path::Path;
use std::{fs, io};

use rustc_hash::{FxHashMap, FxHashSet};
use rustix::process::{Pid, getpriority_process};
use rustix::time::{ClockId, clock_gettime};

/// Whether there is such a thread. This system call needs no permission, and costs less than /proc.
pub(crate) fn exists(tid: u32) -> bool {
    // The records of a reaped thread have -1.
    let id = tid.try_into().ok().and_then(Pid::from_raw);
    id.is_some_and(|it| getpriority_process(Some(it)).is_ok())
}

/// The clock on which processes have their starts.
pub(crate) fn ticks_since_boot() -> u64 {
    let (time, rate) = (
        clock_gettime(ClockId::Boottime),
        rustix::param::clock_ticks_per_second(),
    );
    time.tv_sec as u64 * rate + time.tv_nsec as u64 * rate / 1_000_000_000
}

/// The parent of a process, and when the process itself started.
pub(crate) fn parent_of(pid: u32) -> Option<(u32, u64)> {
    let text = fs::read(format!("/proc/{pid}/stat")).ok()?;
    Stat::parse(&text).map(|it| (it.parent, it.start))
}

/// `pids`, and their descendants that started no earlier than `since`, but for this process and its own.
pub(crate) fn with_descendants(pids: &[u32], since: u64) -> Vec<u32> {
    let mut children = FxHashMap::<u32, Vec<u32>>::default();
    for pid in processes().unwrap_or_default() {
        if let Some((parent, start)) = parent_of(pid)
            && start >= since
            && pid != std::process::id()
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let (mut all, mut pending, mut seen) = (Vec::new(), pids.to_vec(), FxHashSet::default());
    while let Some(pid) = pending.pop() {
        if seen.insert(pid) {
            all.push(pid);
            pending.extend(children.remove(&pid).unwrap_or_default());
        }
    }
    all
}

/// The processes that run now, in ascending order.
pub fn processes() -> io::Result<Vec<u32>> {
    numbers_in("/proc".as_ref())
}

/// The threads of a process, in ascending order.
pub fn threads(pid: u32) -> io::Result<Vec<u32>> {
    numbers_in(format!("/proc/{pid}/task").as_ref())
}

/// The process that a thread belongs to.
pub(crate) fn process_of(tid: u32) -> io::Result<u32> {
    let status = fs::read(format!("/proc/{tid}/status"))?;
    let tgid = status_field(&status, "Tgid").and_then(|text| text.parse().ok());
    // A task that is being reaped has no ids left.
    tgid.filter(|&pid| pid != 0)
        .ok_or(io::ErrorKind::NotFound.into())
}

pub(crate) fn numbers_in(directory: &Path) -> io::Result<Vec<u32>> {
    let entries = fs::read_dir(directory)?.map_while(Result::ok);
    let mut numbers: Vec<_> = entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect();
    numbers.sort_unstable();
    Ok(numbers)
}

/// The letter that `ps` shows for a thread.
pub(crate) fn state_of(tid: u32) -> Option<u8> {
    let stat = std::fs::read(format!("/proc/{tid}/task/{tid}/stat")).ok()?;
    stat.get(stat.iter().rposition(|&byte| byte == b')')? + 2)
        .copied()
}

/// The value on the line `NAME: value` of a file such as `status`.
pub(crate) fn status_field<'a>(text: &'a [u8], name: &str) -> Option<&'a str> {
    text.split(|&byte| byte == b'\n').find_map(|line| {
        let value = line
            .strip_prefix(name.as_bytes())?
            .trim_ascii_start()
            .strip_prefix(b":")?;
        str::from_utf8(value.trim_ascii()).ok()
    })
}

/// The start of `/proc/PID/stat`.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Stat<'a> {
    pub comm: &'a [u8],
    pub parent: u32,
    pub is_kernel_thread: bool,
    /// When it started, in [ticks](ticks_since_boot).
    pub start: u64,
}

impl<'a> Stat<'a> {
    pub fn parse(text: &'a [u8]) -> Option<Self> {
        const PF_KTHREAD: u32 = 0x0020_0000;
        let open = text.iter().position(|&byte| byte == b'(')?;
        let close = text.iter().rposition(|&byte| byte == b')')?;
        let mut fields = str::from_utf8(&text[close + 1..]).ok()?.split_whitespace();
        Some(Self {
            comm: text.get(open + 1..close)?,
            parent: fields.nth(1)?.parse().ok()?,
            is_kernel_thread: fields.nth(4)?.parse::<u32>().ok()? & PF_KTHREAD != 0,
            start: fields.nth(12).and_then(|it| it.parse().ok()).unwrap_or(0),
        })
    }
}

/// What `/proc/PID/task/TID/syscall` says of a thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SyscallState {
    /// It runs or could run, so its registers cannot be read.
    Running,
    /// It is blocked. A kernel thread or a zombie has zeros for `sp` and `pc`.
    Blocked {
        /// The system call and its arguments; `None` in a page fault or when stopped.
        syscall: Option<(u64, [u64; 6])>,
        /// The user stack pointer.
        sp: u64,
        /// The user program counter.
        pc: u64,
    },
}

impl SyscallState {
    /// Reads it. This needs ptrace permission on the thread, but does not stop it.
    pub fn of(pid: u32, tid: u32) -> io::Result<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/task/{tid}/syscall"))?;
        Self::parse(&text).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Parses the file's text.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_whitespace();
        let number: i64 = match words.next()? {
            "running" => return Some(Self::Running),
            number => number.parse().ok()?,
        };
        let values = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        match values.collect::<Option<Vec<_>>>()?[..] {
            [sp, pc] if number < 0 => Some(Self::Blocked {
                syscall: None,
                sp,
                pc,
            }),
            [ref arguments @ .., sp, pc] => Some(Self::Blocked {
                syscall: Some((number.try_into().ok()?, arguments.try_into().ok()?)),
                sp,
                pc,
            }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_the_idle_task_nor_a_reaped_thread_exists() {
        let ids = [std::process::id(), 0, -1i32 as u32];
        assert_eq!(ids.map(exists), [true, false, false]);
    }

    #[test]
    fn a_name_cannot_forge_the_fields_after_it() {
        let stat = Stat::parse(b"12 (a) S 99\n\xff() S 7 12 12 0 -1 4194560 90 0").unwrap();
        assert_eq!(
            stat,
            Stat {
                comm: b"a) S 99\n\xff(",
                parent: 7,
                is_kernel_thread: false,
                start: 0,
            }
        );
        assert!(
            Stat::parse(b"2 (kthreadd) S 0 0 0 0 -1 2129984 0")
                .unwrap()
                .is_kernel_thread
        );
        assert_eq!(Stat::parse(b") S 0 0 0 0 -1 0 ("), None);
    }

    #[test]
    fn reads_each_form_of_the_syscall_file() {
        use SyscallState::*;
        let blocked = |syscall| {
            Some(Blocked {
                syscall,
                sp: 0x7ffc,
                pc: 0x4010,
            })
        };
        assert_eq!(SyscallState::parse("running\n"), Some(Running));
        assert_eq!(SyscallState::parse("-1 0x7ffc 0x4010\n"), blocked(None));
        assert_eq!(
            SyscallState::parse("202 0x1 0x2 0x3 0x4 0x5 0x6 0x7ffc 0x4010\n"),
            blocked(Some((202, [1, 2, 3, 4, 5, 6])))
        );
        for cut in ["", "202", "202 0x1 0x2", "202 0x1 0x2 0x3", "-1 7ffc 4010"] {
            assert_eq!(SyscallState::parse(cut), None, "{cut}");
        }
    }
}
