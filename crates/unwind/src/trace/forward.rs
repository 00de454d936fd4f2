//! Follows the code from an address to a return, to see where it takes the return address from.

use std::ops::ControlFlow;

use rustc_hash::FxHashMap;

use super::machine::Machine;
use super::paths::{Path, Search};
use super::{Flow, Text, x86};
use crate::arch::Arch;
use crate::row::{Cfa, Row, Rule};
use crate::value::Value;

/// Unrolled assembly runs for up to 20,000 instructions without a branch, as in x265.
const BUDGET: usize = 32768;
const MAX_CALLEES: usize = 16;
/// JIT code is traced anew for each sample, and only to get clear of a prologue or an epilogue.
const JIT_BUDGET: usize = 48;

/// Where a trace found the function to be left.
pub(crate) enum Exit {
    /// At a return or a tail call.
    Certain(Row),
    /// At a jump through a register, which is a tail call unless it is a `switch`.
    Possible(Row),
    /// At a return to an address that the function has computed, as in a lazy resolver.
    Computed,
}

/// Traces from `start`, which is a return address unless `exact`.
pub(crate) fn to_exit(text: &Text, start: u64, exact: bool) -> Option<Exit> {
    let mut search = Search::new(text, start, BUDGET);
    if !exact && !text.pseudo_call_before(start) {
        match text.call_before(start, |_| true) {
            Some(Flow::Call(Some(callee))) if text.ends_at_call_of(callee) => return None,
            Some(Flow::Call(callee)) => search = search.after_call(callee),
            _ => search = search.after_call(None),
        }
    }
    let mut possible = None;
    // Each look into a callee has a budget of its own, so their number is limited too.
    let mut known = FxHashMap::default();
    let mut returning = |callee| {
        let within_limit = known.len() < MAX_CALLEES;
        *known
            .entry(callee)
            .or_insert_with(|| within_limit && text.surely_returns(callee))
    };
    let certain = search.run(|path, _, flow| {
        // V8's baseline code calls a builtin to set up its frame. Both are left in one step.
        if flow == Flow::Return
            && path.calls.is_empty()
            && has_pushed_frame(&path.machine)
            && let Some(row) = by_frame_pointer(&path.machine)
        {
            return ControlFlow::Break(Exit::Certain(row));
        }
        let pushed = match flow {
            Flow::Return | Flow::Indirect => 0,
            Flow::Tail { pushed } => pushed,
            _ => return ControlFlow::Continue(()),
        };
        // V8's callees pop their arguments, so at a call sp does not say where the frame is. A tail
        // call there reloads the frame pointer without setting sp from it.
        let fp = Value::of(text.arch.fp());
        if !exact
            && flow != Flow::Indirect
            && text.arch == Arch::X86_64
            && path.machine.get(text.arch.fp()) == fp.loaded()
            && path.machine.sp().register() == Some(text.arch.sp())
        {
            return ControlFlow::Break(Exit::Certain(frame_pointer_row(text.arch)));
        }
        let row =
            row_at_return(&path.machine, pushed).filter(|_| !ran_past_end(path, &mut returning));
        match row {
            Some(row) if flow != Flow::Indirect || just_restored(&path.machine) => {
                return ControlFlow::Break(Exit::Certain(row));
            }
            None if flow == Flow::Return && overwrote_return_address(path) => {
                return ControlFlow::Break(Exit::Computed);
            }
            Some(row) if possible.is_none() => possible = Some(row),
            _ => {}
        }
        ControlFlow::Continue(())
    });
    certain.or(possible.map(Exit::Possible))
}

/// The rows to try for an interrupted function that keeps a frame pointer whenever it calls.
pub(crate) fn to_frame(text: &Text, start: u64) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut latest = Machine::new(text.arch, start);
    let fp = text.arch.fp();
    let certain = Search::new(text, start, JIT_BUDGET).run(|path, _, flow| {
        let machine = &path.machine;
        match flow {
            Flow::Return => return ControlFlow::Break(row_at_return(machine, 0)),
            Flow::Call(_) => return ControlFlow::Break(by_frame_pointer(machine)),
            // It is no tail call, and V8 leaves old return addresses in unused slots of a frame.
            Flow::Indirect if x86::jumps_by_table(text, machine.at) => {}
            Flow::Indirect | Flow::Tail { .. } if rows.is_empty() => {
                rows.extend(row_at_return(machine, 0));
            }
            // A frame pointer that was loaded is the caller's, on the way out.
            _ if machine.get(fp) != latest.get(fp)
                && machine
                    .get(fp)
                    .is_some_and(|fp| fp.above(machine.sp()).is_some()) =>
            {
                latest = machine.clone();
            }
            _ => {}
        }
        ControlFlow::Continue(())
    });
    match certain.flatten() {
        Some(row) => vec![row],
        None => rows.into_iter().chain(by_frame_pointer(&latest)).collect(),
    }
}

/// After a call that never returns, a trace runs into the next function. That one returns with
/// the stack as it was at the call, which only assembly does that calls its own helpers.
fn ran_past_end(path: &Path, mut returning: impl FnMut(u64) -> bool) -> bool {
    let mut level = path.calls.iter().filter(|call| call.0 == path.machine.sp());
    level.any(|call| !call.1.is_some_and(&mut returning))
}

fn overwrote_return_address(path: &Path) -> bool {
    let (machine, sp) = (&path.machine, path.machine.sp());
    machine.arch.link().is_none()
        && machine.was_stored(sp)
        && path.calls.iter().all(|call| sp.above(call.0) > Some(0))
}

/// Whether a register has just been popped, as by an epilogue.
fn just_restored(machine: &Machine) -> bool {
    let arch = machine.arch;
    let below = |words: i64| machine.sp().plus(-words * i64::from(arch.word()));
    match arch.link() {
        Some(link) => machine.get(link).and_then(Value::slot).is_some(),
        None => arch.callee_saved().iter().any(|&register| {
            let value = machine.get(register);
            value.is_some() && value == machine.load(below(1))
        }),
    }
}

/// The row for a machine that is about to return, once `pushed` bytes are off the stack.
fn row_at_return(machine: &Machine, pushed: u8) -> Option<Row> {
    let arch = machine.arch;
    let sp = machine.sp().plus(pushed.into())?;
    match arch.link() {
        Some(link) => row(machine, sp, machine.get(link)?),
        None => {
            // V8 pops its arguments from under the return address, so sp may say less than that.
            let return_address = machine.load(Some(sp))?;
            let slot = return_address.slot().unwrap_or(sp);
            row(machine, slot.plus(arch.word().into())?, return_address)
        }
    }
}

/// Whether the trace has saved the frame pointer, and left it pointing there.
fn has_pushed_frame(machine: &Machine) -> bool {
    let register = machine.arch.fp();
    machine.get(register).is_some_and(|fp| {
        fp.above(machine.sp()) > Some(0) && machine.load(Some(fp)) == Some(Value::of(register))
    })
}

fn by_frame_pointer(machine: &Machine) -> Option<Row> {
    let arch = machine.arch;
    let (fp, word) = (machine.get(arch.fp())?, i64::from(arch.word()));
    let mut returned = machine.clone();
    for &register in arch.callee_saved() {
        returned.set(register, None);
    }
    returned.set(arch.fp(), machine.load(Some(fp)));
    row(&returned, fp.plus(2 * word)?, machine.load(fp.plus(word))?)
}

/// The row of a function whose frame pointer leads to its caller's and its return address.
pub(crate) fn frame_pointer_row(arch: Arch) -> Row {
    let word = i32::from(arch.word());
    let others = arch.callee_saved().iter().filter(|&&r| r != arch.fp());
    let mut saved: Vec<_> = others.map(|&other| (other, Rule::Undefined)).collect();
    saved.push((arch.fp(), Rule::At(-2 * word)));
    Row::new(Cfa::Register(arch.fp(), 2 * word), Rule::At(-word), saved)
}

fn row(machine: &Machine, cfa: Value, return_address: Value) -> Option<Row> {
    cfa.register().and(return_address.register())?;
    let saved = machine.arch.callee_saved().iter().filter_map(|&register| {
        let value = machine.get(register);
        let rule = value.map_or(Rule::Undefined, Rule::Traced);
        (value != Some(Value::of(register))).then_some((register, rule))
    });
    let return_address = Rule::Traced(return_address);
    Some(Row::new(Cfa::Traced(cfa), return_address, saved.collect()))
}
