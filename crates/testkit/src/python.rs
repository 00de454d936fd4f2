//! The Python interpreters that tests run.

use std::env;
use std::fs::{self, Permissions};
use std::ops::RangeBounds;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use crate::{Run, Scratch, skip};

/// A CPython 3.
#[derive(Debug)]
pub struct Python {
    /// The interpreter, or a script that becomes it.
    pub program: PathBuf,
    /// The 11 of 3.11.
    pub minor: u32,
}

impl Python {
    /// Those with such a minor version: `$PREC_PYTHON` if that is set, and otherwise the system's and
    /// the two that `scripts/test` unpacks. If those two are missing, the test counts as skipped.
    pub fn all(minors: impl RangeBounds<u32>) -> Vec<Self> {
        let chosen = env::var_os("PREC_PYTHON").map(|it| vec![it.into()]);
        let all = chosen.unwrap_or_else(defaults).into_iter().map(Self::at);
        all.filter(|it| minors.contains(&it.minor)).collect()
    }

    /// The same interpreter or a copy in `dir`, which any user can run wherever it is installed.
    pub fn within_reach(&self, dir: &Scratch) -> PathBuf {
        if self.program.starts_with("/usr") {
            return self.program.clone();
        }
        let mut parents = self.program.ancestors().skip(1);
        let home = parents
            .find(|it| !it.ends_with("bin"))
            .expect("a directory");
        let name = format!("python3.{}", self.minor);
        // Hard links are quicker, but cannot leave a filesystem.
        let copy = r#"cp -alT "$0" "$1" || { rm -rf "$1"; cp -aT "$0" "$1"; }"#;
        dir.command("sh")
            .args(["-c", copy])
            .arg(home)
            .arg(&name)
            .run()
            .success();
        let (copy, within) = (
            dir.join(&name),
            self.program.strip_prefix(home).expect("an ancestor"),
        );
        let (copy, within) = (copy.display(), within.display());
        let script =
            format!("#!/bin/sh\nLD_LIBRARY_PATH='{copy}/lib' exec '{copy}/{within}' \"$@\"\n");
        let script = dir.write(format!("bin/{name}"), script);
        fs::set_permissions(&script, Permissions::from_mode(0o755)).expect("making it executable");
        script
    }

    fn at(program: PathBuf) -> Self {
        let version = Command::new(&program).arg("--version").run().success();
        let minor = version
            .stdout
            .split('.')
            .nth(1)
            .and_then(|it| it.parse().ok());
        let minor = minor.expect("a version such as 3.11.2");
        Self { program, minor }
    }
}

fn defaults() -> Vec<PathBuf> {
    let mut all = vec![PathBuf::from("/usr/bin/python3")];
    all.extend(["python3.9", "python3.13"].map(|it| crate::unpacked(it).join(it)));
    if !all.iter().all(|it| it.is_file()) {
        skip("needs Python, and the 3.9 and 3.13 that scripts/test unpacks");
    }
    all.retain(|it| it.is_file());
    all
}
