//! Fields of `/proc/PID/status`.

/// The pid that a process has in its own namespace.
pub(crate) fn own_pid(pid: u32) -> Option<u32> {
    status_field(pid, "NSpid:").or_else(|| status_field(pid, "Pid:"))
}

/// The user as whom a process accesses files.
pub(crate) fn user_of(pid: u32) -> Option<u32> {
    status_field(pid, "Uid:")
}

/// The last number on a line of a process's status: its innermost pid, or its user for files.
fn status_field(pid: u32, label: &str) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|line| line.strip_prefix(label))?;
    numbers.split_whitespace().last()?.parse().ok()
}
