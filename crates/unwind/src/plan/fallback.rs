//! A second way out of a frame whose table has failed.

use super::Guess;
use crate::arch::Reg;
use crate::cfi::Detail;
use crate::elf::ElfAddress;
use crate::module::Module;
use crate::row::Row;
use crate::trace::forward::{self, Exit};
use crate::trace::prologue;

/// What the code offers when a table's row cannot be used, or leads nowhere.
#[derive(Default)]
pub(crate) struct Fallback {
    /// Where the function starts.
    pub(crate) function: Option<ElfAddress>,
    /// The registers that point into the frame, each with its distance above sp.
    pub(crate) pointers: Vec<(Reg, i32)>,
    /// The row that the way to a return gives. Hand-written tables are sometimes wrong.
    pub(crate) traced: Option<Guess>,
}

pub(crate) fn fallback(module: &Module, address: ElfAddress, exact: bool) -> Fallback {
    let describe = |address| {
        module
            .eh_frame(address, Detail::Brief)
            .or_else(|| module.debug_frame(address, Detail::Brief))
    };
    let Some(text) = module.text(address) else {
        return Fallback::default();
    };
    // A cold part, split off a function, has an entry of its own but starts with a frame.
    let no_frame = Row::without_frame(module.arch()).cfa;
    let function = describe(address)
        .map(|found| found.function)
        .filter(|function| {
            let first_row = describe(function.start).and_then(|found| found.row);
            first_row.is_some_and(|row| row.cfa == no_frame)
        });
    let state = function.as_ref().and_then(|function| {
        prologue::state_at(&text, function.start.0..function.end.0, address.0, exact)
    });
    let pc = address.0.wrapping_add((!exact).into());
    Fallback {
        function: function.map(|function| function.start),
        pointers: state.map(|state| state.pointers()).unwrap_or_default(),
        traced: match forward::to_exit(&text, pc, exact) {
            Some(Exit::Certain(row)) => Some(row.into()),
            _ => None,
        },
    }
}
