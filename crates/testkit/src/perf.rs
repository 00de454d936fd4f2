//! The real perf, to check what prec writes.

use std::ffi::OsStr;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::skip::skip;
use crate::{Run, Sample, Scratch, parse_script};

/// One version of perf.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Perf {
    name: &'static str,
    program: PathBuf,
}

impl Perf {
    /// The one in `PATH`. Guard its use with [`crate::Need::Perf`].
    pub fn installed() -> Self {
        Self {
            name: "installed",
            program: "perf".into(),
        }
    }

    /// perf 5.10, which has no zstd. Its absence is a skip.
    pub fn oldest() -> Option<Self> {
        Self::unpacked("5.10").or_skip()
    }

    /// The newest perf in Debian. Its absence is a skip.
    pub fn newest() -> Option<Self> {
        Self::unpacked("newest").or_skip()
    }

    /// The installed, the oldest and the newest. Each that is absent is a skip.
    pub fn all() -> Vec<Self> {
        let all = [Self::installed().or_skip(), Self::oldest(), Self::newest()];
        all.into_iter().flatten().collect()
    }

    /// The program to run, for a test that expects warnings or records with it.
    pub fn program(&self) -> &Path {
        &self.program
    }

    /// Where `scripts/test` puts it.
    fn unpacked(name: &'static str) -> Self {
        let program = crate::unpacked(&format!("perf-{name}/perf"));
        Self { name, program }
    }

    pub(crate) fn works(&self) -> bool {
        // Ubuntu's perf is a wrapper, which exists even when it has no perf for this kernel.
        let version = Command::new(&self.program).arg("--version").output();
        version.is_ok_and(|output| output.status.success())
    }

    fn or_skip(self) -> Option<Self> {
        if self.works() {
            return Some(self);
        }
        skip(&format!("needs {self}, which scripts/test installs"));
        None
    }
}

impl fmt::Display for Perf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "perf ({})", self.name)
    }
}

impl Scratch {
    /// Runs perf here and returns its stdout. Anything on stderr fails the test, since perf
    /// can exit with 0 after giving up on a file.
    #[track_caller]
    pub fn perf<S: AsRef<OsStr>>(&self, perf: &Perf, args: impl IntoIterator<Item = S>) -> String {
        let outcome = self.command(perf.program()).args(args).run().success();
        assert!(
            outcome.stderr.trim().is_empty(),
            "`{}` warned:\n{}",
            outcome.line,
            outcome.stderr
        );
        outcome.stdout
    }

    /// The samples of a recording, at any depth and without inlined frames, as `perf script` sees them.
    #[track_caller]
    pub fn samples(&self, perf: &Perf, file: impl AsRef<Path>) -> Vec<Sample> {
        self.samples_with(perf, file, &[])
    }

    /// As [`Scratch::samples`], with more arguments for `perf script`.
    #[track_caller]
    pub fn samples_with(&self, perf: &Perf, file: impl AsRef<Path>, more: &[&str]) -> Vec<Sample> {
        let args = Sample::SCRIPT_ARGS
            .iter()
            .chain(more)
            .chain(&["-i"])
            .map(OsStr::new);
        parse_script(&self.perf(perf, args.chain([file.as_ref().as_os_str()])))
    }
}
