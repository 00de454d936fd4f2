//! Decides how to leave the frame at an address, from the module alone.

use std::ops::Range;

use crate::arch::{Arch, Reg};
use crate::cfi::Description;
use crate::go;
use crate::module::{ElfAddress, Module};
use crate::row::{Cfa, Row, Rule};
use crate::trace::forward::{self, Exit};
use crate::trace::idioms::{self, AfterClone};
use crate::trace::{Text, prologue};

/// How many likely starts of a function without a symbol are tried.
const MAX_STARTS: usize = 4;

/// How to leave a frame. It depends on no sample, so it can be cached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// It is the first frame of its thread.
    Root,
    /// It is the made-up caller of a coroutine's first function.
    CoroutineRoot,
    /// It is a root in the thread that `clone` has just made. The plan is for the old thread.
    AfterClone(Box<Plan>),
    /// A table describes it.
    Row(Row),
    /// The code suggests these rows. The first that leads to a call is taken.
    Guesses(Vec<Guess>),
    GoSwitch(go::Switch),
    /// The table's entry is malformed.
    Malformed,
    /// Nothing describes it.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Guess {
    pub(crate) row: Row,
    /// The row would also lead to a call if it skipped this frame's caller.
    pub(crate) may_skip: bool,
}

impl From<Row> for Guess {
    fn from(row: Row) -> Self {
        let may_skip = false;
        Self { row, may_skip }
    }
}

/// `address` is that of an interrupted instruction if `exact`, or else the last byte of a call.
pub(crate) fn make(module: &Module, address: ElfAddress, exact: bool) -> Plan {
    let mut description = module.eh_frame(address);
    if description.is_none() {
        if let Some(plan) = go::plan(module, address, exact) {
            return plan;
        }
        description = module.debug_frame(address);
    }
    // The usual case must not touch the code, whose pages may not have been read yet.
    let arm = module.arch() == Arch::Aarch64;
    let look = description.as_ref().is_none_or(|description| {
        let at_end = description.function.end.0.wrapping_sub(1) == address.0;
        let signal = description.row.as_ref().is_some_and(|row| row.interrupts);
        !exact && at_end || arm && (exact || signal)
    });
    let Some(text) = module.text(address).filter(|_| look) else {
        return description.map_or(Plan::Unknown, |found| from_table(module, found));
    };

    let pc = address.0.wrapping_add((!exact).into());
    if let Some(row) = idioms::signal_return(&text, pc, exact) {
        return Plan::Row(row);
    }
    if !exact && starts_coroutine_root(module, &text, pc) {
        return Plan::CoroutineRoot;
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

fn starts_coroutine_root(module: &Module, text: &Text, pc: u64) -> bool {
    let starts_root = |next: Description| {
        let root = next
            .row
            .is_some_and(|row| row.return_address == Rule::Undefined);
        root && next.function.start.0 == pc && text.call_before(pc, |_| true).is_none()
    };
    idioms::ends_coroutine(text, pc) || module.eh_frame(ElfAddress(pc)).is_some_and(starts_root)
}

fn from_table(module: &Module, description: Description) -> Plan {
    let layout = &module.layout;
    match description.row {
        // A `_start` that is written in C has the entry of an ordinary function.
        _ if layout.is_program && description.function.start == layout.entry => Plan::Root,
        Some(row) if row.return_address == Rule::Undefined => Plan::Root,
        Some(row) => Plan::Row(row),
        None => Plan::Malformed,
    }
}

fn from_code(module: &Module, text: &Text, address: ElfAddress, exact: bool) -> Plan {
    let layout = &module.layout;
    let pc = address.0.wrapping_add((!exact).into());
    let exit = forward::to_exit(text, pc, exact);
    if let Some(Exit::Certain(row)) = exit {
        return Plan::Guesses(vec![row.into()]);
    }
    let arrive = |function: Range<u64>| prologue::arrive(text, function, address.0, exact);
    let mut rows = Vec::new();
    match module.function(address) {
        Some(function) if layout.is_program && function.start == layout.entry.0 => {
            return Plan::Root;
        }
        Some(function) => rows.extend(arrive(function).and_then(|arrival| arrival.row())),
        None => rows.extend(
            prologue::likely_starts(text, address.0)
                .take(MAX_STARTS)
                .filter_map(|start| arrive(start..u64::MAX))
                .filter(|arrival| exact || arrival.is_aligned_for_call())
                .find_map(|arrival| arrival.row()),
        ),
    }
    if let Some(Exit::Possible(row)) = exit {
        rows.push(row);
    }
    let mut guesses: Vec<_> = rows.into_iter().map(Guess::from).collect();
    // On aarch64 a frame record may lie anywhere in its frame, so it does not give the caller's sp.
    if text.arch != Arch::Aarch64 {
        let (row, may_skip) = (forward::frame_pointer_row(text.arch), true);
        guesses.push(Guess { row, may_skip });
    }
    Plan::Guesses(guesses)
}

/// What the code offers when a table's row cannot be used, or leads nowhere.
#[derive(Default)]
pub(crate) struct Repair {
    /// Where the function starts.
    pub(crate) function: Option<ElfAddress>,
    /// The registers that point into the frame, each with its distance above sp.
    pub(crate) pointers: Vec<(Reg, i32)>,
    /// The row that the way to a return gives. Hand-written tables are sometimes wrong.
    pub(crate) traced: Option<Guess>,
}

pub(crate) fn repair(module: &Module, address: ElfAddress, exact: bool) -> Repair {
    let describe = |address| {
        module
            .eh_frame(address)
            .or_else(|| module.debug_frame(address))
    };
    let Some(text) = module.text(address) else {
        return Repair::default();
    };
    // A cold part, split off a function, has an entry of its own but starts with a frame.
    let arch = module.arch();
    let no_frame = Cfa::Register(arch.sp(), arch.pushed_by_call().into());
    let function = describe(address)
        .map(|found| found.function)
        .filter(|function| {
            let first_row = describe(function.start).and_then(|found| found.row);
            first_row.is_some_and(|row| row.cfa == no_frame)
        });
    let arrival = function.as_ref().and_then(|function| {
        prologue::arrive(&text, function.start.0..function.end.0, address.0, exact)
    });
    let pc = address.0.wrapping_add((!exact).into());
    Repair {
        function: function.map(|function| function.start),
        pointers: arrival
            .map(|arrival| arrival.pointers())
            .unwrap_or_default(),
        traced: match forward::to_exit(&text, pc, exact) {
            Some(Exit::Certain(row)) => Some(row.into()),
            _ => None,
        },
    }
}
