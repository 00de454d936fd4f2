//! DWARF call frame information: finds the entry (FDE) for an address and makes a row of it.

mod fast_decoder;
mod header;
mod program;
mod sections;
mod table;

use gimli::{EndianSlice, LittleEndian};

pub(crate) use sections::{find_debug_frame, find_eh_frame};
pub(crate) use table::{Description, Detail, Table};

type Slice<'a> = EndianSlice<'a, LittleEndian>;
