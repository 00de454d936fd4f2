//! Follows a function from its start to an address, to see how far its stack has grown there.

use std::ops::{ControlFlow, Range};

use super::machine::Machine;
use super::paths::Search;
use super::{Flow, Text};
use crate::arch::Reg;
use crate::row::{Cfa, Row, Rule};
use crate::value::Value;

/// All of a function is visited, to see whether it ever moves sp by a variable amount.
const BUDGET: usize = 16384;
/// How far back to look for the start of a function that has no symbol.
const MAX_GUESSED_SIZE: u64 = 4096;
const MAX_INSTRUCTION_SIZE: u64 = 15;

/// The state at one address of a function, in terms of the state on entry.
pub(crate) struct FrameState {
    machine: Machine,
    /// The distance from sp to the rest of the frame is the same every time.
    fixed_sp: bool,
}

/// Traces `function` from its start to the instruction at `address` if `exact`, or else to the
/// call whose last byte is there.
pub(crate) fn state_at(
    text: &Text,
    function: Range<u64>,
    address: u64,
    exact: bool,
) -> Option<FrameState> {
    let entry = Machine::new(text.arch, function.start);
    let mut found = (exact && address == function.start).then_some(entry);
    let mut at_switch = None;
    let mut search = Search::new(text, function.start, BUDGET).within(function);
    search.run(|path, end, flow| {
        let reaches = match flow {
            Flow::Call(_) | Flow::Next | Flow::Padding | Flow::Syscall => {
                end == address.wrapping_add((!exact).into())
            }
            Flow::Branch(target) => exact && (end == address || target == address),
            Flow::Jump(target) => exact && target == address,
            _ => false,
        };
        let machine = &path.machine;
        if reaches && found.is_none() {
            found = Some(machine.clone());
        } else if flow == Flow::Indirect && machine.sp() != Value::of(text.arch.sp()) {
            at_switch.get_or_insert_with(|| machine.clone());
        }
        ControlFlow::<()>::Continue(())
    });
    // The cases of a `switch` cannot be reached, but share its frame.
    let mut machine = found.or(at_switch)?;
    if !exact {
        machine.forget_results();
    }
    Some(FrameState {
        machine,
        fixed_sp: !search.sp_varies,
    })
}

/// The row of the frame that the code at the start of `text` makes, if that is an entry stub: it
/// saves registers, and with no branch or call jumps through one.
pub(crate) fn entry_stub(text: &Text) -> Option<Row> {
    let end = Search::new(text, text.start, BUDGET).run(|path, _, flow| match flow {
        Flow::Next | Flow::Padding => ControlFlow::Continue(()),
        _ => ControlFlow::Break((flow == Flow::Indirect).then(|| path.machine.clone())),
    });
    let (machine, fixed_sp) = (end??, true);
    let is_saved = |&register: &Reg| machine.slots_of(Value::of(register)).next().is_some();
    let saves = text.arch.callee_saved().iter().any(is_saved);
    let state = FrameState { machine, fixed_sp };
    state.row().filter(|_| saves && state.depth() > Some(0))
}

impl FrameState {
    /// How many bytes the stack has grown by, unless it was switched, realigned or `alloca`ted.
    pub(crate) fn depth(&self) -> Option<i32> {
        let entry_sp = Value::of(self.machine.arch.sp());
        entry_sp.above(self.machine.sp()).filter(|_| self.fixed_sp)
    }

    /// Whether sp still derives from what it was on entry. Where paths disagree, a function that has
    /// set up its frame pointer is taken to have moved, since that leads out either way.
    pub(crate) fn is_on_entry_stack(&self) -> bool {
        let entry_sp = Value::of(self.machine.arch.sp());
        entry_sp.above(self.machine.sp()).is_some() && (self.fixed_sp || !self.has_set_fp())
    }

    pub(crate) fn has_set_fp(&self) -> bool {
        let fp = self.machine.arch.fp();
        self.machine.get(fp) != Some(Value::of(fp))
    }

    /// The registers that point into the stack, each with its distance above sp.
    pub(crate) fn pointers(&self) -> Vec<(Reg, i32)> {
        let machine = &self.machine;
        let distance = |register| machine.get(register)?.above(machine.sp());
        let registers = machine.arch.callee_saved().iter().filter(|_| self.fixed_sp);
        registers
            .filter_map(|&register| Some((register, distance(register)?)))
            .collect()
    }

    pub(crate) fn row(&self) -> Option<Row> {
        let machine = &self.machine;
        let arch = machine.arch;
        let cfa = Value::of(arch.sp()).plus(arch.pushed_by_call().into())?;
        let sp = Some(arch.sp()).filter(|_| self.fixed_sp);
        let mut bases = sp.into_iter().chain(arch.callee_saved().iter().copied());
        let base = bases.find_map(|base| Some(Cfa::Register(base, cfa.above(machine.get(base)?)?)));
        let rule = |register| {
            let first = Value::of(register);
            // Another path than the one traced may have changed a register that is saved.
            let in_use = |slot: &Value| slot.above(machine.sp()).is_none_or(|above| above >= 0);
            let slot = machine
                .slots_of(first)
                .filter(in_use)
                .find_map(|slot| slot.above(cfa));
            let kept = (machine.get(register) == Some(first)).then_some(Rule::In(register));
            slot.map(Rule::At).or(kept).unwrap_or(Rule::Undefined)
        };
        let return_address = arch.link().map_or(Rule::At(-i32::from(arch.word())), rule);
        let saved = arch.callee_saved().iter().map(|&r| (r, rule(r)));
        let known = return_address != Rule::Undefined;
        known.then_some(Row::new(base?, return_address, saved.collect()))
    }

    /// Whether the stack is aligned as the ABI demands at a call. A wrong start seldom gives that.
    pub(crate) fn is_aligned_for_call(&self) -> bool {
        let pushed = i32::from(self.machine.arch.pushed_by_call());
        self.depth()
            .is_none_or(|depth| depth.wrapping_add(pushed) % 16 == 0)
    }
}

/// The addresses up to `address` that look like the start of a function, nearest first: what a
/// prologue starts with, after something that a function can end with.
pub(crate) fn likely_starts(text: &Text, address: u64) -> impl Iterator<Item = u64> {
    let follows_an_end = |start: u64| {
        (1..=MAX_INSTRUCTION_SIZE).any(|length| {
            text.flow(start.wrapping_sub(length))
                .is_some_and(|(actual, flow)| {
                    actual == length
                        && !matches!(flow, Flow::Next | Flow::Syscall | Flow::Branch(_))
                })
        })
    };
    // The last byte of a prologue's instruction can look like a `ret` or a `hlt`.
    let within_prologue = |start: u64| {
        let mut earlier = (1..=2 * MAX_INSTRUCTION_SIZE).map(|back| start.wrapping_sub(back));
        earlier.any(|first| {
            let mut straight = text
                .sweep(first)
                .take_while(|&(at, _, flow)| at < start && flow == Flow::Next);
            text.looks_like_prologue(first) && straight.any(|(_, end, _)| end == start)
        })
    };
    let opens_section = |start| start % 16 == 0 && text.before(start).ends_with(&[0; 4]);
    let candidates = (address.saturating_sub(MAX_GUESSED_SIZE)..=address).rev();
    candidates.filter(move |&start| {
        text.looks_like_prologue(start)
            && (follows_an_end(start) || opens_section(start))
            && !within_prologue(start)
    })
}
