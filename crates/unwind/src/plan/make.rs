//! Makes the plan for an address: from a table if one describes it, or else from the code.

use std::ops::Range;

use super::{Guess, Plan, Risk, go};
use crate::arch::Arch;
use crate::cfi::{Description, Detail};
use crate::elf::ElfAddress;
use crate::module::Module;
use crate::row::{Row, Rule};
use crate::trace::forward::{self, Exit};
use crate::trace::idioms::{self, AfterClone};
use crate::trace::{Text, prologue};

/// How many likely starts of a function without a symbol are tried.
const MAX_STARTS: usize = 4;

/// `address` is that of an interrupted instruction if `exact`, or else the last byte of a call.
pub(crate) fn make(module: &Module, address: ElfAddress, exact: bool, detail: Detail) -> Plan {
    let mut description = module.eh_frame(address, detail);
    if description.is_none() {
        if let Some(plan) = go::plan(module, address, exact) {
            return plan;
        }
        description = module.debug_frame(address, detail);
    }
    let arm = module.arch() == Arch::Aarch64;
    description.take_if(|found| arm && is_arm_resolver(module, found));

    // The usual case must not touch the code, whose pages may not have been read yet.
    let needs_code = description.as_ref().is_none_or(|description| {
        let at_end = description.function.end.0.wrapping_sub(1) == address.0;
        let signal = description.row.as_ref().is_some_and(|row| row.interrupts);
        let entry = description.function.start == module.layout.entry;
        entry || !exact && at_end || arm && (exact || signal)
    });
    let Some(text) = module.text(address).filter(|_| needs_code) else {
        return description.map_or(Plan::Unknown, |found| from_table(module, found));
    };

    let pc = address.0.wrapping_add((!exact).into());
    // The entry of a 32-bit `_start` also covers the thunk that it calls.
    let thunk = || idioms::pc_thunk(&text, pc).filter(|_| exact);
    if let Some(row) = idioms::signal_return(&text, pc, exact).or_else(thunk) {
        return Plan::Row(row);
    }
    if !exact && idioms::ends_coroutine(&text, pc) {
        return Plan::CoroutineRoot;
    }
    if !exact && idioms::resumes_v8_frame(&text, pc) {
        return Plan::Row(forward::frame_pointer_row(text.arch));
    }
    let clone = idioms::after_clone(&text, address.0, exact);
    let plan = match description {
        _ if clone == Some(AfterClone::Child) => Plan::Root,
        Some(description) => from_table(module, description),
        None if idioms::in_entry_code(&text, module.layout.entry.0, address.0) => Plan::Root,
        None => from_code(module, &text, address, exact),
    };
    match clone {
        Some(AfterClone::Either) => Plan::AfterClone(Box::new(plan)),
        _ => plan,
    }
}

/// The table of glibc's lazy resolver for aarch64 is wrong: it puts the CFA below the two
/// registers that the PLT has pushed, and says so from the second instruction on.
fn is_arm_resolver(module: &Module, description: &Description) -> bool {
    let second = ElfAddress(description.function.start.0.wrapping_add(4));
    let row = module
        .eh_frame(second, Detail::Brief)
        .and_then(|found| found.row);
    row.is_some_and(|row| !row.interrupts && row.return_address == Rule::At(8))
}

fn from_table(module: &Module, description: Description) -> Plan {
    let (layout, function) = (&module.layout, &description.function);
    let ends_as_root = || {
        let last = module.eh_frame(ElfAddress(function.end.0.wrapping_sub(1)), Detail::Brief);
        last.and_then(|last| last.row)
            .is_some_and(|row| row.return_address == Rule::Undefined)
    };
    match description.row {
        // A `_start` that is written in C has the table of an ordinary function. That of the loader
        // for aarch64 marks it as a root only from its second instruction on.
        _ if function.start == layout.entry && (layout.is_program || ends_as_root()) => Plan::Root,
        Some(row) if row.return_address == Rule::Undefined => Plan::Root,
        Some(row) => Plan::Row(row),
        None => Plan::Malformed,
    }
}

fn from_code(module: &Module, text: &Text, address: ElfAddress, exact: bool) -> Plan {
    let layout = &module.layout;
    let pc = address.0.wrapping_add((!exact).into());
    let tail_call = match forward::to_exit(text, pc, exact) {
        Some(Exit::Certain(row)) => return Plan::Guesses(vec![row.into()]),
        Some(Exit::Computed) => return Plan::Unknown,
        Some(Exit::Possible(row)) => Some(row),
        None => None,
    };
    let state_at = |function: Range<u64>| prologue::state_at(text, function, address.0, exact);
    let mut rows = Vec::new();
    match module.function(address) {
        Some(function) if layout.is_program && function.start == layout.entry.0 => {
            return Plan::Root;
        }
        Some(function) => rows.extend(state_at(function).and_then(|state| state.row())),
        None => rows.extend(
            prologue::likely_starts(text, address.0)
                .take(MAX_STARTS)
                .filter_map(|start| state_at(start..u64::MAX))
                .filter(|state| exact || text.pseudo_call_before(pc) || state.is_aligned_for_call())
                .find_map(|state| state.row()),
        ),
    }
    rows.extend(tail_call);
    let mut guesses: Vec<_> = rows.into_iter().map(Guess::from).collect();
    if exact {
        let (row, risk) = (Row::without_frame(text.arch), Risk::StaleReturnAddress);
        guesses.push(Guess { row, risk });
    }
    // On aarch64 a frame record may lie anywhere in its frame, so it does not give the caller's sp.
    if text.arch != Arch::Aarch64 {
        let (row, risk) = (forward::frame_pointer_row(text.arch), Risk::SkipsFrame);
        guesses.push(Guess { row, risk });
    }
    Plan::Guesses(guesses)
}
