//! Decides how to leave the frame at an address, from the module alone.

use crate::module::{ElfAddress, Module};
use crate::row::{Row, Rule};

/// How to leave a frame. It depends on no sample, so it can be cached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// It is the first frame of its thread.
    Root,
    /// A table describes it.
    Row(Row),
    /// The table's entry is malformed.
    Malformed,
    /// Nothing describes it.
    Unknown,
}

pub(crate) fn make(module: &Module, address: ElfAddress, _exact: bool) -> Plan {
    let description = module.eh_frame(address);
    let Some(description) = description.or_else(|| module.debug_frame(address)) else {
        let after_entry = address.0.wrapping_sub(module.layout.entry.0);
        return if after_entry < 64 {
            Plan::Root
        } else {
            Plan::Unknown
        };
    };
    match description.row {
        _ if module.layout.is_program && description.function.start == module.layout.entry => {
            Plan::Root
        }
        Some(row) if row.return_address == Rule::Undefined => Plan::Root,
        Some(row) => Plan::Row(row),
        None => Plan::Malformed,
    }
}
