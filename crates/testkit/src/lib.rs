//! What the tests share: skipping, building fixtures and running perf.
//!
//! ```no_run
//! use prec_testkit::{Need, Perf, Run, Scratch, require};
//!
//! require!(Need::Root, Need::Tool("gcc"), Need::Perf);
//! let dir = Scratch::new();
//! let deep = dir.compile("gcc", "programs/deep.c", &["-O2"]);
//! dir.command("perf").args(["record", "-g", "--"]).arg(deep).run().success();
//! for perf in Perf::all() {
//!     assert!(dir.samples(&perf, "perf.data").iter().any(|s| s.has("spin_left")));
//! }
//! ```

pub mod elf;
mod go;
mod lock;
mod need;
mod perf;
mod python;
mod run;
mod scratch;
mod script;
mod skip;

use std::path::{Path, PathBuf};

pub use go::Go;
pub use need::Need;
pub use perf::Perf;
pub use python::Python;
pub use run::{Outcome, Run, Running, wait_until};
pub use rustix::process::Signal;
pub use scratch::{NOBODY, Scratch};
pub use script::{Frame, Sample, parse_script};
pub use skip::skip;

/// Where `scripts/test` puts the tool `name`.
pub fn unpacked(name: &str) -> PathBuf {
    let variable = |name| {
        Some(PathBuf::from(
            std::env::var_os(name).filter(|it| !it.is_empty())?,
        ))
    };
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    cache.unwrap_or_default().join("prec-tests").join(name)
}

/// The root of the checkout.
pub fn project() -> &'static Path {
    let this_crate = Path::new(env!("CARGO_MANIFEST_DIR"));
    this_crate.ancestors().nth(2).expect("crates/testkit")
}

/// A path under `fixtures/`.
pub fn fixture(path: impl AsRef<Path>) -> PathBuf {
    project().join("fixtures").join(path)
}

/// Other people's recordings, which are kept beside the checkout or in `$PREC_CORPUS`.
pub fn corpus() -> PathBuf {
    std::env::var_os("PREC_CORPUS").map_or_else(|| project().join("../shared/corpus"), Into::into)
}
