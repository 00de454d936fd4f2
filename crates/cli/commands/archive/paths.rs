//! The paths that both packing and unpacking use.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// The recording's name in every archive.
pub const RECORDING: &str = "perf.data";

/// A private directory on the file system of `path`, since /tmp may be small.
pub fn stage_beside(path: &Path) -> Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder
        .prefix(".prec-")
        .permissions(PermissionsExt::from_mode(0o700));
    builder
        .tempdir_in(parent(path))
        .with_context(|| format!("cannot create {}", path.display()))
}

pub fn parent(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| *parent != Path::new(""))
        .unwrap_or(".".as_ref())
}
