//! Turns the kernel's bare errno into its likely cause and the smallest change that would help.

use std::{fmt, io};

use prec_format::{Attr, AttrFlags};

use super::state::{Capability, HostState};

/// What an event was to watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Ourselves, or a command that we launched.
    Own,
    /// A thread that already ran.
    Thread(u32),
    /// Everything on this CPU.
    Cpu(u32),
    /// A cgroup on this CPU.
    Cgroup(u32),
}

/// Why something cannot be had, and what to do about it. It displays as two lines.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refusal {
    /// The reason, as a clause.
    pub cause: String,
    /// The remedy that grants the least, first.
    pub fix: String,
}

impl Refusal {
    /// From its two parts.
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
        }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n  fix: {}", self.cause, self.fix)
    }
}

impl std::error::Error for Refusal {}

const USE_SOFTWARE: &str = "use `-e cpu-clock`, or another event that `prec list` shows";

impl HostState {
    /// Explains an error from `perf_event_open`.
    pub(crate) fn explain_open(&self, error: &io::Error, attr: &Attr, scope: Scope) -> Refusal {
        let is_cpu_counter = matches!(attr.kind, Attr::HARDWARE | Attr::HW_CACHE | Attr::RAW);
        let is_too_fast =
            attr.flags.contains(AttrFlags::FREQ) && attr.sample_period > self.max_sample_rate;
        match (error.raw_os_error().unwrap_or(0), scope) {
            (libc::ENOSYS | libc::EPERM | libc::EACCES, _) if self.paranoid.is_none() => {
                Refusal::new(
                    "this kernel has no perf events",
                    "use a kernel built with CONFIG_PERF_EVENTS; sandboxes such as gVisor and WSL 1 have none",
                )
            }
            // The kernel's own checks answer EACCES, but for a few on tracepoints and breakpoints.
            (libc::ENOSYS | libc::EPERM, _) if self.seccomp && !self.is_privileged() => {
                self.denied_by_seccomp()
            }
            (libc::EPERM | libc::EACCES, _) => self.denied(attr, scope),
            (libc::ESRCH, Scope::Thread(tid)) => Refusal::new(
                format!("there is no process or thread {tid}"),
                "check the id with `ps -eL`; a container has ids of its own",
            ),
            (libc::EMFILE, _) => Refusal::new(
                format!(
                    "the limit of {} open descriptors is reached",
                    self.descriptor_limit
                ),
                "raise the hard limit (`ulimit -Hn`), which needs root",
            ),
            (libc::ENODEV, Scope::Cpu(cpu) | Scope::Cgroup(cpu)) if !self.online.contains(cpu) => {
                Refusal::new(
                    format!("CPU {cpu} is offline"),
                    format!("choose among CPUs {}", self.online),
                )
            }
            (libc::EINVAL, _) if is_too_fast => Refusal::new(
                format!(
                    "{} Hz is above this kernel's limit of {} Hz",
                    attr.sample_period, self.max_sample_rate
                ),
                format!(
                    "use `-F {}`, or `sudo sysctl kernel.perf_event_max_sample_rate={}`",
                    self.max_sample_rate, attr.sample_period
                ),
            ),
            (libc::EINVAL, _) if attr.sample_period >> 63 == 1 => {
                Refusal::new("the period is 2^63 or more", "use a smaller one")
            }
            (libc::EOVERFLOW, _) => Refusal::new(
                format!(
                    "{} frames is above this kernel's limit of {}",
                    attr.sample_max_stack, self.max_stack
                ),
                format!(
                    "`sudo sysctl kernel.perf_event_max_stack={}`",
                    attr.sample_max_stack
                ),
            ),
            (libc::EOPNOTSUPP | libc::EINVAL, _) if attr.flags.precise_ip() > 0 => Refusal::new(
                "the CPU cannot sample this event that precisely",
                match attr.flags.contains(AttrFlags::EXCLUDE_KERNEL) {
                    true => {
                        "use `:P` for the highest precision available; on AMD, precise events must include the kernel"
                    }
                    false => "use fewer `p` modifiers, or `:P` for the highest precision available",
                },
            ),
            (libc::ENOENT | libc::ENODEV, _) if is_cpu_counter => Refusal::new(
                "this machine has no such hardware counter; most virtual machines have none",
                USE_SOFTWARE,
            ),
            (libc::ENOENT | libc::EBADF, Scope::Cgroup(_)) => Refusal::new(
                "the cgroup is gone, or lacks the perf_event controller",
                "check its name in /proc/PID/cgroup",
            ),
            (libc::ENOENT, _) => Refusal::new("this kernel does not have the event", USE_SOFTWARE),
            (libc::ENOSPC, _) if attr.kind == Attr::BREAKPOINT => Refusal::new(
                "all of the CPU's breakpoint registers are taken",
                "use fewer breakpoints",
            ),
            (libc::EINVAL, _) if attr.kind == Attr::BREAKPOINT => Refusal::new(
                "the CPU has no such breakpoint",
                "align the address to the length; x86 has `w`, `rw` and `x` but no `r`",
            ),
            (libc::EBUSY, _) => Refusal::new(
                "another program has the counters to itself",
                "stop it, or use `-e cpu-clock`",
            ),
            (libc::EOPNOTSUPP | libc::EINVAL, _)
                if attr.kind > Attr::BREAKPOINT || is_cpu_counter =>
            {
                Refusal::new(
                    "the event cannot be sampled as asked: it may only count, need -a, or not fit its group",
                    USE_SOFTWARE,
                )
            }
            _ => Refusal::new(
                format!("the kernel refused it: {error}"),
                "`prec check` shows what works here",
            ),
        }
    }

    /// Explains an error from mapping a ring of `bytes`.
    pub(crate) fn explain_mmap(&self, error: &io::Error, bytes: u64) -> Refusal {
        let kb = bytes.div_ceil(1024);
        match (error.raw_os_error(), self.locked_memory_allowance()) {
            (Some(libc::EPERM), Some(allowance)) => Refusal::new(
                format!(
                    "{kb} KiB more cannot be locked: the allowance is {} KiB, shared with this user's other recorders",
                    allowance / 1024
                ),
                format!(
                    "raise `ulimit -l`, stop other recorders, or {}",
                    self.grant(Capability::IpcLock)
                ),
            ),
            _ => Refusal::new(
                format!("a ring of {kb} KiB cannot be mapped: {error}"),
                "ask for smaller rings with -m",
            ),
        }
    }

    /// Explains why kernel addresses read as zeros.
    pub fn explain_hidden_kernel(&self) -> Refusal {
        match self.kptr_restrict {
            0 => Refusal::new(
                "kernel addresses are hidden while kernel.perf_event_paranoid is above 1",
                format!(
                    "{}, or `sudo sysctl kernel.perf_event_paranoid=1`",
                    self.grant(Capability::Syslog)
                ),
            ),
            1 => Refusal::new(
                "kernel addresses are hidden, as kernel.kptr_restrict is 1",
                format!("{}, or run as root", self.grant(Capability::Syslog)),
            ),
            level => Refusal::new(
                format!(
                    "kernel addresses are hidden even from root, as kernel.kptr_restrict is {level}"
                ),
                "`sudo sysctl kernel.kptr_restrict=1`, and run as root",
            ),
        }
    }

    fn denied_by_seccomp(&self) -> Refusal {
        Refusal::new(
            "a seccomp filter forbids perf_event_open, as containers do by default",
            "start the container with `--cap-add PERFMON` (before Docker 23, SYS_ADMIN), or record it from the host with -p or -G",
        )
    }

    fn denied(&self, attr: &Attr, scope: Scope) -> Refusal {
        let (needed, what) = match scope {
            Scope::Cpu(_) => (0, "recording whole CPUs"),
            Scope::Cgroup(_) => (0, "recording a cgroup"),
            _ if !attr.flags.contains(AttrFlags::EXCLUDE_KERNEL) => (1, "sampling in the kernel"),
            _ => (2, "recording at all"),
        };
        let level = self.paranoid.unwrap_or(2);
        let lower = |needed| format!("`sudo sysctl kernel.perf_event_paranoid={needed}`");
        // Debian's level 3 and Ubuntu's 4 are patches that only CAP_SYS_ADMIN passes.
        if level > 2 && !self.has(Capability::SysAdmin) {
            let needed = if self.is_privileged() { 2 } else { needed };
            let cause = format!(
                "kernel.perf_event_paranoid is {level}, with which Debian and Ubuntu forbid {what} to all but root"
            );
            return Refusal::new(cause, format!("{}, or run as root", lower(needed)));
        }
        let by_paranoid_level = |needed, what| {
            let fix = match self.in_user_namespace {
                true => format!(
                    "root in a user namespace has no privilege here; on the host, {}",
                    lower(needed)
                ),
                false => format!(
                    "{} for this program alone, or {} for all users, or run as root",
                    self.grant(Capability::Perfmon),
                    lower(needed)
                ),
            };
            Refusal::new(
                format!("kernel.perf_event_paranoid is {level}, and {what} needs {needed} or less"),
                fix,
            )
        };
        match scope {
            _ if level > needed && !self.is_privileged() => by_paranoid_level(needed, what),
            Scope::Thread(tid) if !self.has(Capability::SysPtrace) => Refusal::new(
                format!("process {tid} is another user's, or has changed its privileges"),
                format!(
                    "run as its user or as root, or {}",
                    self.grant(Capability::SysPtrace)
                ),
            ),
            _ if attr.kind == Attr::TRACEPOINT && level >= 0 && !self.is_privileged() => {
                by_paranoid_level(-1, "reading this tracepoint's fields")
            }
            _ if self.seccomp && !self.has(Capability::SysAdmin) => self.denied_by_seccomp(),
            _ => Refusal::new(
                "not permitted, although kernel.perf_event_paranoid allows it",
                "look in `dmesg` and the audit log for SELinux, AppArmor or lockdown; some events need root",
            ),
        }
    }

    /// setcap replaces the whole set, so the command repeats what we were granted before. It always
    /// has `perfmon`, without which a program with any capability may not watch even its own child.
    fn grant(&self, wanted: Capability) -> String {
        let others = [
            (Capability::SysPtrace, ",cap_sys_ptrace"),
            (Capability::Syslog, ",cap_syslog"),
            (Capability::IpcLock, ",cap_ipc_lock"),
        ];
        let others = others
            .into_iter()
            .filter(|&(capability, _)| capability == wanted || self.has(capability));
        let others: String = others.map(|(_, name)| name).collect();
        let perfmon = if self.kernel >= (5, 8) {
            "cap_perfmon"
        } else {
            "cap_sys_admin"
        };
        format!("`sudo setcap {perfmon}{others}+ep {}`", self.program)
    }
}

#[cfg(test)]
mod tests {
    use libc::{EACCES, EINVAL, EMFILE, ENODEV, ENOENT, ENOSYS, EPERM};

    use super::*;

    fn user(paranoid: i32) -> HostState {
        HostState {
            paranoid: Some(paranoid),
            max_sample_rate: 25_000,
            max_stack: 127,
            mlock_kb: 516,
            kptr_restrict: 0,
            capabilities: 0,
            in_user_namespace: false,
            seccomp: false,
            memlock_limit: Some(0),
            descriptor_limit: 1024,
            online: [0, 2].into_iter().collect(),
            kernel: (6, 1),
            program: "/bin/prec".into(),
        }
    }

    #[test]
    fn names_the_cause_and_the_least_that_helps() {
        let kernel = Attr::default();
        let own = Attr {
            flags: AttrFlags::EXCLUDE_KERNEL,
            ..Attr::default()
        };
        let fast = Attr {
            flags: AttrFlags::FREQ,
            sample_period: 50_000,
            ..Attr::default()
        };
        let perfmon = |paranoid| HostState {
            capabilities: 1 << 38,
            ..user(paranoid)
        };
        let rootless = HostState {
            capabilities: u64::MAX,
            in_user_namespace: true,
            ..user(2)
        };
        let docker = HostState {
            seccomp: true,
            ..user(2)
        };
        let root = HostState {
            capabilities: u64::MAX,
            ..user(4)
        };
        for (host, errno, attr, scope, cause, fix) in [
            (
                user(2),
                EACCES,
                &kernel,
                Scope::Own,
                "sampling in the kernel needs 1",
                "setcap cap_perfmon+ep /bin/prec",
            ),
            (
                user(1),
                EACCES,
                &own,
                Scope::Cpu(0),
                "whole CPUs needs 0",
                "paranoid=0",
            ),
            (
                HostState {
                    kernel: (4, 18),
                    ..user(2)
                },
                EACCES,
                &own,
                Scope::Cgroup(0),
                "cgroup needs 0",
                "cap_sys_admin",
            ),
            (
                user(3),
                EACCES,
                &own,
                Scope::Own,
                "is 3, with which Debian",
                "paranoid=2",
            ),
            (
                user(4),
                EACCES,
                &own,
                Scope::Cpu(0),
                "is 4, with which Debian and Ubuntu",
                "paranoid=0",
            ),
            (
                perfmon(3),
                EACCES,
                &kernel,
                Scope::Cpu(0),
                "all but root",
                "paranoid=2",
            ),
            (
                user(2),
                EACCES,
                &own,
                Scope::Thread(1),
                "another user's",
                "cap_perfmon,cap_sys_ptrace+ep",
            ),
            (
                rootless,
                EACCES,
                &kernel,
                Scope::Cpu(0),
                "needs 0",
                "user namespace",
            ),
            (
                docker.clone(),
                EPERM,
                &own,
                Scope::Own,
                "seccomp",
                "--cap-add PERFMON",
            ),
            (docker, EACCES, &kernel, Scope::Own, "needs 1", "paranoid=1"),
            (
                root.clone(),
                EACCES,
                &kernel,
                Scope::Cpu(0),
                "although",
                "SELinux",
            ),
            (
                HostState {
                    paranoid: None,
                    ..user(2)
                },
                ENOSYS,
                &own,
                Scope::Own,
                "no perf events",
                "CONFIG_PERF_EVENTS",
            ),
            (
                root.clone(),
                EINVAL,
                &fast,
                Scope::Own,
                "limit of 25000 Hz",
                "-F 25000",
            ),
            (
                root.clone(),
                ENOENT,
                &kernel,
                Scope::Own,
                "hardware counter",
                "cpu-clock",
            ),
            (
                root.clone(),
                ENODEV,
                &kernel,
                Scope::Cpu(1),
                "CPU 1 is offline",
                "0,2",
            ),
            (
                root,
                EMFILE,
                &kernel,
                Scope::Thread(7),
                "limit of 1024",
                "ulimit -Hn",
            ),
        ] {
            let refusal = host.explain_open(&io::Error::from_raw_os_error(errno), attr, scope);
            assert!(
                refusal.cause.contains(cause) && refusal.fix.contains(fix),
                "{cause}: {refusal}"
            );
        }
    }

    #[test]
    fn locked_memory_is_per_cpu_plus_the_limit() {
        let host = HostState {
            memlock_limit: Some(64 << 10),
            capabilities: 1 << 38,
            ..user(2)
        };
        assert_eq!(host.locked_memory_allowance(), Some((2 * 516 + 64) << 10));
        assert_eq!(user(-1).locked_memory_allowance(), None);
        let refusal = host.explain_mmap(&io::Error::from_raw_os_error(EPERM), 4 << 20);
        assert!(
            refusal.fix.contains("cap_perfmon,cap_ipc_lock+ep"),
            "{refusal}"
        );
    }
}
