//! Whether a command may run a Python that has perf support, which came with 3.12.
//!
//! Nothing is run to find out. A wrong yes costs a variable that nobody reads, and a wrong no a note.

use std::ffi::{CStr, OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::program;

/// Python reads it as 1. The zero tells it from the same variable that a program sets for its child.
pub(super) const SETTING: &CStr = c"PYTHONPERFSUPPORT=01";
const VARIABLES: [&str; 2] = ["PYTHONPERFSUPPORT", "PYTHON_PERF_JIT_SUPPORT"];
/// They stand for an interpreter of any version, or choose one.
const ANY_VERSION: &str = "python python3 conda hatch mamba micromamba nox pdm pipenv pipx pixi \
                           poetry pyenv rye tox uv uvx";
/// Wrappers such as `env`, `timeout` and `sh -c` name their program early.
const MAX_ARGUMENTS: usize = 32;
const SCRIPT_START: u64 = 4096;

/// Whether the command line, or a script that it names, mentions such a Python, and the user has
/// left its perf support alone.
pub(super) fn wants_perf_support(path: &Path, arguments: &[OsString]) -> bool {
    let arguments = arguments.iter().flat_map(|it| words(it.as_bytes()));
    let mut all = vec![path.as_os_str().as_bytes()];
    all.extend(arguments.take(MAX_ARGUMENTS));
    let scripts: Vec<_> = all.iter().filter_map(|it| script(&locate(it))).collect();
    all.extend(scripts.iter().flat_map(|it| words(it)));
    all.iter().any(|it| may_be_recent_python(it))
        && !asks_for_perf_support(&all)
        && VARIABLES.iter().all(|it| std::env::var_os(it).is_none())
}

/// Whether a command line has `-X perf`, or one of the variables.
pub fn asks_for_perf_support(words: &[&[u8]]) -> bool {
    let is_option = |(index, word): (usize, &&[u8])| {
        let word = word.strip_suffix(b"_jit").unwrap_or(word);
        let flags = match word.strip_suffix(b"perf") {
            Some(b"") if index > 0 => words[index - 1],
            rest => rest.unwrap_or_default(),
        };
        flags.starts_with(b"-") && flags.ends_with(b"X")
    };
    let is_variable = |word: &&[u8]| VARIABLES.iter().any(|it| word.starts_with(it.as_bytes()));
    words.iter().enumerate().any(is_option) || words.iter().any(is_variable)
}

/// Whether the contents of `/proc/PID/environ` show that a process has not inherited prec's setting.
pub fn has_own_environment(environ: &[u8]) -> bool {
    let entries = environ.strip_suffix(b"\0").unwrap_or(environ);
    // A process that sets its title writes over them, and one that has exited has none.
    (entries.split(|&it| it == 0)).all(|it| it.contains(&b'=') && it != SETTING.to_bytes())
}

fn may_be_recent_python(word: &[u8]) -> bool {
    let name_of = |path: &Path| Some(path.file_name()?.to_str()?.to_owned());
    let name = name_of(OsStr::from_bytes(word).as_ref()).unwrap_or_default();
    let mut minor = minor_version(&name);
    if minor.is_none() && ANY_VERSION.split(' ').any(|it| it == name) {
        // `python3` is mostly a link to the name with the version.
        let real = locate(word).canonicalize().ok().and_then(|it| name_of(&it));
        minor = real.and_then(|it| minor_version(&it)).or(Some(u32::MAX));
    }
    minor >= Some(12)
}

/// The 13 of `python3.13t`, or 0 for Python 2.
fn minor_version(name: &str) -> Option<u32> {
    if name.starts_with("python2") {
        return Some(0);
    }
    let version = name.strip_prefix("python3.")?;
    version
        .split(|it: char| !it.is_ascii_digit())
        .next()?
        .parse()
        .ok()
}

fn locate(word: &[u8]) -> PathBuf {
    let name = OsStr::from_bytes(word);
    program::find(name, std::env::var_os("PATH").as_deref()).unwrap_or_else(|_| name.into())
}

fn words(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let words = text.split(|it| it.is_ascii_whitespace() || b"\"'`;&|()".contains(it));
    words.filter(|it| !it.is_empty())
}

/// The interpreter's line of a script, and for a shell the commands at its start.
fn script(path: &Path) -> Option<Vec<u8>> {
    // Reading a pipe, a device or a file of the kernel could block, or take input from the command.
    path.metadata()
        .ok()
        .filter(|it| it.is_file() && it.len() > 0)?;
    let mut start = Vec::new();
    File::open(path)
        .ok()?
        .take(SCRIPT_START)
        .read_to_end(&mut start)
        .ok()?;
    let mut lines = start
        .strip_prefix(b"#!")?
        .split_inclusive(|&it| it == b'\n');
    let first = lines.next()?;
    let is_shell = words(first).any(|it| it.ends_with(b"sh"));
    let commands = lines.filter(|it| is_shell && !it.trim_ascii_start().starts_with(b"#"));
    Some(first.iter().chain(commands.flatten()).copied().collect())
}

#[cfg(test)]
mod tests {
    use prec_testkit::Scratch;

    use super::*;

    #[test]
    fn an_environment_is_a_programs_own_if_it_is_intact_and_lacks_the_setting() {
        for (environ, expected) in [
            ("A=b\0PYTHONPERFSUPPORT=01\0", false),
            ("A=b\0PYTHONPERFSUPPORT=1\0", true),
            ("A=b\0", true),
            ("title a=b\0\0\0", false),
            ("", false),
        ] {
            assert_eq!(
                has_own_environment(environ.as_bytes()),
                expected,
                "{environ:?}"
            );
        }
    }

    #[test]
    fn a_recent_python_is_found_behind_links_wrappers_and_scripts() {
        let dir = Scratch::new();
        for (home, name) in [("old", "python3.11"), ("new", "python3.13t")] {
            dir.write(format!("{home}/{name}"), "");
            std::os::unix::fs::symlink(name, dir.join(home).join("python3")).unwrap();
        }
        let here = |text: &str| text.replace('@', dir.path().to_str().unwrap());
        dir.write("old.py", here("#!@/old/python3\nprint('python3.13')"));
        dir.write("new.py", here("#!/usr/bin/env @/new/python3\n"));
        dir.write("run", "#!/bin/sh\nexec \"$VENV/bin/python\" app.py");
        dir.write("comment", "#!/bin/sh\n# Not python3.13\nls");
        dir.write("own", "#!/bin/sh\nPYTHONPERFSUPPORT=0 python3.13");
        for (command, expected) in [
            ("@/new/python3,app.py", true),
            ("@/old/python3,app.py", false),
            ("@/new.py", true),
            ("@/old.py", false),
            ("/bin/timeout,5,@/new.py", true),
            ("/bin/sh,-c,cd /;python3.12 app.py", true),
            ("/bin/sh,@/run", true),
            ("/opt/uv,run,app.py", true),
            ("@/comment", false),
            ("/bin/cat,/dev/stdin,@/old", false),
            ("@/own", false),
            ("@/new/python3,-X,perf", false),
            ("@/new/python3,-uXperf_jit", false),
            ("@/new/python3,app.py,perf", true),
        ] {
            let words: Vec<_> = here(command).split(',').map(OsString::from).collect();
            let found = wants_perf_support(words[0].as_ref(), &words[1..]);
            assert_eq!(found, expected, "{command}");
        }
    }
}
