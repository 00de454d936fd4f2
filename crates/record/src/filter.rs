//! Choosing processes by their user and their name.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use prec_util::pattern::{MAX_COMM, glob_matches};

use crate::procfs::threads;

/// A script's name comes after its interpreter's few options.
const MAX_COMMAND_LINE: u64 = 4096;
/// With the letters of their options that take code in place of a script, and that take a value.
const INTERPRETERS: [(&str, &str, &str); 5] = [
    ("sh ash bash dash ksh zsh", "c", "oO"),
    ("python pypy", "c", "WX"),
    ("node nodejs", "ep", "r"),
    ("perl ruby lua", "eE", "Ir"),
    ("php", "r", "cd"),
];

/// Which processes to record. One must meet both lists, and an empty list takes all.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessFilter {
    /// Effective user ids.
    pub uids: Vec<u32>,
    /// Patterns with `*`, `?` and `[a-z]`, for the whole name of a program or a script, without its
    /// directory. What such a process starts meets this too.
    pub names: Vec<String>,
}

#[doc(hidden)]
impl ProcessFilter {
    /// Whether the process meets both lists now.
    pub fn matches(&self, pid: u32) -> bool {
        self.has_user(pid) == Some(true) && self.has_name(pid, None) == Some(true)
    }

    /// `None` if the process is gone.
    pub fn has_user(&self, pid: u32) -> Option<bool> {
        if self.uids.is_empty() {
            return Some(true);
        }
        let owner = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
        Some(self.uids.contains(&owner))
    }

    /// Whether the last part of `path` is one of the names.
    pub fn is_name(&self, path: &[u8]) -> bool {
        let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
        let name = String::from_utf8_lossy(file_name(path));
        (self.names.iter()).any(|it| *it == name || glob_matches(it, &name))
    }

    /// Whether a name that the kernel has cut to `comm` could be one of the names, if `exe` does
    /// not complete it.
    pub fn may_be_name(&self, comm: &[u8], exe: &[u8]) -> bool {
        let name = String::from_utf8_lossy(comm);
        let begins = |pattern: &String| {
            let mut starts = (1..=pattern.len()).filter_map(|it| pattern.get(..it));
            let says_something = |start: &str| start.contains(|it| !"*?".contains(it));
            starts.any(|it| {
                it == name
                    || says_something(it) && glob_matches(it, name.trim_end_matches('\u{fffd}'))
            })
        };
        comm.len() == MAX_COMM && !file_name(exe).starts_with(comm) && self.names.iter().any(begins)
    }

    /// Whether the process has one of the names. If the kernel called it `comm` at the time in
    /// question, /proc counts only while it still does. `None` if that is too late, and `comm`
    /// does not tell.
    pub fn has_name(&self, pid: u32, comm: Option<&[u8]>) -> Option<bool> {
        if self.names.is_empty() {
            return Some(true);
        }
        let now = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let now = now.strip_suffix(b"\n").unwrap_or(&now);
        let program = comm
            .is_none_or(|it| it == now)
            .then(|| program_of(pid))
            .flatten();
        let ((exe, arguments), comm) = match (program, comm) {
            (None, Some(comm)) => {
                return (comm.len() < MAX_COMM && self.is_name(comm)).then_some(true);
            }
            (program, _) => (program.unwrap_or_default(), comm.unwrap_or(now)),
        };
        Some(names_of(comm, &exe, &arguments).any(|it| self.is_name(it)))
    }
}

/// The path of its binary, and its arguments. /proc has neither for a thread that has exited, even
/// if that is the main one.
fn program_of(pid: u32) -> Option<(Vec<u8>, Vec<u8>)> {
    let read = |tid: u32| {
        let mut arguments = Vec::new();
        let file = File::open(format!("/proc/{pid}/task/{tid}/cmdline")).ok()?;
        file.take(MAX_COMMAND_LINE)
            .read_to_end(&mut arguments)
            .ok()
            .filter(|&it| it > 0)?;
        let exe = fs::read_link(format!("/proc/{pid}/task/{tid}/exe")).unwrap_or_default();
        Some((exe.into_os_string().into_vec(), arguments))
    };
    read(pid).or_else(|| threads(pid).ok()?.into_iter().find_map(read))
}

fn file_name(path: &[u8]) -> &[u8] {
    path.rsplit(|&it| it == b'/').next().unwrap_or(path)
}

/// A process goes by what it was run as, its binary, its `argv[0]`, and the script that it runs.
fn names_of<'a>(
    comm: &'a [u8],
    exe: &'a [u8],
    arguments: &'a [u8],
) -> impl Iterator<Item = &'a [u8]> {
    let mut arguments = arguments.split(|&it| it == 0).map(file_name);
    let (first, script) = (arguments.clone().next(), script_of(arguments.clone()));
    let uncut = arguments.find(|it| comm.len() == MAX_COMM && it.starts_with(comm));
    let is_cut = comm.len() == MAX_COMM && file_name(exe).starts_with(comm);
    let run_as = uncut.or((!is_cut).then_some(comm));
    [
        run_as,
        Some(file_name(exe)),
        first,
        script.filter(|&it| Some(it) != run_as),
    ]
    .into_iter()
    .flatten()
    .filter(|it| !it.is_empty())
}

/// After `#!/usr/bin/env`, this is all that is left of a script's name.
fn script_of<'a>(mut arguments: impl Iterator<Item = &'a [u8]>) -> Option<&'a [u8]> {
    let program = str::from_utf8(arguments.next()?).ok()?;
    let program = program.trim_end_matches(|it: char| it.is_ascii_digit() || it == '.');
    let (_, take_code, take_value) = INTERPRETERS
        .iter()
        .find(|it| it.0.split(' ').any(|it| it == program))?;
    loop {
        match arguments.next()? {
            b"--eval" | b"--print" => return None,
            b"--require" | b"--import" | b"--rcfile" => _ = arguments.next(),
            [b'-', b'-', ..] => {}
            // The rest is its value, as in -Wignore.
            [b'-', first, _, ..] if take_value.as_bytes().contains(first) => {}
            [b'-', .., last] if take_code.as_bytes().contains(last) => return None,
            [b'-', .., last] if take_value.as_bytes().contains(last) => _ = arguments.next(),
            [b'-', ..] => {}
            script => return Some(script),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_name_must_fit_more_than_a_wildcard() {
        let may_be = |pattern: &str| {
            let filter = ProcessFilter {
                names: vec![pattern.into()],
                ..ProcessFilter::default()
            };
            filter.may_be_name(b"nightly-report-", b"/bin/sh")
        };
        let patterns = ["nightly-report-writer", "night*er", "*.py", "daily*"];
        assert_eq!(patterns.map(may_be), [true, true, false, false]);
    }

    #[test]
    fn a_name_that_the_kernel_has_cut_is_completed_and_no_other_argument_counts() {
        let names = |comm: &str, exe: &str, arguments: &str| {
            let arguments = arguments.replace(' ', "\0");
            let names = names_of(comm.as_bytes(), exe.as_bytes(), arguments.as_bytes());
            names
                .map(|it| it.escape_ascii().to_string())
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(
            names(
                "nightly-report-",
                "/bin/python3.11",
                "python3 -u ./nightly-report-writer x"
            ),
            "nightly-report-writer python3.11 python3"
        );
        assert_eq!(names("less", "/bin/less", "less nginx"), "less less less");
        assert_eq!(
            names("payment-service", "/opt/payment-service-canary", "worker"),
            "payment-service-canary worker"
        );
        assert_eq!(
            names("bash", "/bin/bash", "bash -e ./job x"),
            "bash bash bash job"
        );
        assert_eq!(names("sh", "/bin/dash", "sh -ec /log/nginx"), "sh dash sh");
        for line in [
            "python3 -W ignore job",
            "python3 -Wonce job",
            "bash -euo pipefail --norc job",
        ] {
            assert!(names("x", "", line).ends_with(" job"), "{line}");
        }
        assert_eq!(names("kswapd0", "", ""), "kswapd0");
    }
}
