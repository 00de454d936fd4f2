//! Finds the binaries behind a recording, caches those that may disappear, and names addresses.
//!
//! Every path and every byte here may come from a hostile process, and the caller is often root.
//! Nothing in this crate opens a FIFO or a device, and a file of the wrong build is never returned.

mod binary;
mod build_id;
mod cache;
mod cache_writer;
mod checksum;
mod debug_file;
mod debuginfod;
mod displaced;
mod finder;
mod jit_keeper;
mod kallsyms;
mod kept;
mod kernel;
mod lines;
mod mapped;
mod missing;
pub mod names;
mod open;
#[doc(hidden)]
pub mod probes;
mod process;
mod sigbus;
#[doc(hidden)]
pub mod source;
mod symbol_file;
mod vdso;

pub use binary::{Binary, Origin, SharedBytes};
pub use build_id::BuildId;
pub use cache::{Cache, StoreError};
pub use cache_writer::{CacheSummary, CacheWriter, PendingCopies};
pub use debuginfod::Debuginfod;
pub use displaced::Displaced;
pub use finder::{Finder, Inode, Wanted};
pub use jit_keeper::JitKeeper;
pub use kernel::{kallsyms_checksum, kernel_build_id, module_build_id};
use mapped::MappedFile;
pub use missing::Missing;
pub use symbol_file::SymbolFile;
