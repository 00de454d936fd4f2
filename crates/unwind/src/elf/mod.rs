//! What a walk needs of an ELF file apart from its unwind tables: segments, sections and symbols.

mod address;
mod layout;
mod section;
mod symbols;

pub(crate) use address::ElfAddress;
pub use address::FileOffset;
pub(crate) use layout::Layout;
pub use layout::ModuleError;
pub(crate) use section::section_by_name;
pub(crate) use symbols::Functions;
