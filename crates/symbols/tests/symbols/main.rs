//! Finding and naming, tried on real binaries and real processes.

mod cache;
mod finding;
mod go;
mod naming;
mod split_dwarf;

use std::path::Path;

use prec_symbols::{BuildId, Wanted};

fn id_of(path: &Path) -> BuildId {
    BuildId::of_elf(&std::fs::read(path).unwrap()).unwrap()
}

fn with_id(path: &Path, id: BuildId) -> Wanted<'_> {
    let mut wanted = Wanted::new(path);
    wanted.build_id = Some(id);
    wanted
}
