//! The Go toolchains that tests build with.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::need::find_tool;
use crate::{Run, fixture, skip};

/// A `go` command.
#[derive(Debug)]
pub struct Go(PathBuf);

impl Go {
    /// Those that `$PREC_GO` lists, separated by colons. Otherwise the installed one, and the recent
    /// one that `scripts/test` unpacks. If none is recent enough for `-pgo`, the test counts as skipped.
    pub fn all() -> Vec<Self> {
        if let Some(paths) = env::var_os("PREC_GO") {
            return env::split_paths(&paths).map(Self).collect();
        }
        let found = [
            find_tool("go"),
            Some(crate::unpacked("go/go")).filter(|it| it.is_file()),
        ];
        let all: Vec<_> = found.into_iter().flatten().map(Self).collect();
        if !all.iter().any(|go| go.minor_version() >= 21) {
            skip("needs Go 1.21 or later, which scripts/test unpacks");
        }
        all
    }

    /// It runs in the user's home, so that Go's build cache is used.
    pub fn command(&self) -> Command {
        let mut go = Command::new(&self.0);
        go.env_remove("GOROOT").env("CC", "gcc");
        go.env("GOTOOLCHAIN", "local").env("GOPROXY", "off");
        go
    }

    /// 19 for Go 1.19.8.
    pub fn minor_version(&self) -> u32 {
        let text = self.command().arg("version").run().success().stdout;
        let minor = text.split(['.', ' ']).nth(3);
        minor.and_then(|it| it.parse().ok()).expect(&text)
    }

    /// Builds `sources`, which are under `fixtures/`.
    #[track_caller]
    pub fn build(&self, output: &Path, flags: &[&str], sources: &[&str]) {
        let mut go = self.command();
        go.env("CGO_ENABLED", "1").arg("build").args(flags);
        go.arg("-o").arg(output).args(sources.iter().map(fixture));
        go.run().success();
    }
}
