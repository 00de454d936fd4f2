//! The Go code of one ELF file.

use super::table::{Function, Table};
use crate::elf::Layout;

/// An ELF file together with its `.gopclntab`.
pub(crate) struct Binary<'a> {
    pub(crate) image: &'a [u8],
    pub(crate) layout: &'a Layout,
    pub(crate) table: &'a Table,
}

impl<'a> Binary<'a> {
    pub(crate) fn function_at(&self, address: u64) -> Option<Function<'a>> {
        self.table.around(self.image, address)
    }
}
