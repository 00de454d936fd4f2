//! The evaluator's own variables in a stack dump, up to Python 3.10.

use iced_x86::Register;
use prec_unwind::{FrameState, Registers, Stack};

use super::flow::{Flow, Place, State, Value};

/// By DWARF number.
const REGISTERS: [Register; 16] = {
    use Register::*;
    [
        RAX, RDX, RCX, RBX, RSI, RDI, RBP, RSP, R8, R9, R10, R11, R12, R13, R14, R15,
    ]
};
const CALLEE_SAVED: [u8; 7] = [3, 6, 7, 12, 13, 14, 15];

/// A code object and what it pointed to at a sample. 0 stands for what is not known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Pointers {
    pub code: u64,
    /// Its bytecode, constants and names, which follow each other there.
    pub fields: [u64; 3],
}

/// What one native frame was evaluating.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Evaluating {
    /// With the address at which its present opcode ends.
    Code(Pointers, Option<u64>),
    /// It has not begun, or is returning.
    Nothing,
    Unknown,
}

/// Where to find a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Source {
    register: u8,
    /// The value is in memory, this far from the register.
    offset: Option<i32>,
    /// What must be taken off.
    excess: i32,
}

impl Source {
    fn of(place: Place, excess: i32, state: &State) -> Option<Self> {
        let (register, offset) = match place {
            Place::Register(register) => (register, None),
            Place::Slot(slot) => [Register::RSP, Register::RBP]
                .into_iter()
                .find_map(|base| {
                    let Value::Stack(at) = state.register(base)? else {
                        return None;
                    };
                    Some((
                        base,
                        Some(
                            slot.checked_sub(at)
                                .filter(|&it| it >= 0 || base == Register::RBP)?,
                        ),
                    ))
                })?,
        };
        Some(Self {
            register: REGISTERS.iter().position(|&it| it == register)? as u8,
            offset,
            excess,
        })
    }

    fn read(self, frame: &FrameState, registers: &Registers, stack: &Stack<'_>) -> Option<u64> {
        let is_kept = frame.is_exact || CALLEE_SAVED.contains(&self.register);
        let base = registers.get(self.register).filter(|_| is_kept)?;
        let in_memory = |offset: i32| stack.word(base.wrapping_add_signed(offset.into()));
        let value = self.offset.map_or(Some(base), in_memory)?;
        Some(value.wrapping_add_signed(-i64::from(self.excess)))
    }
}

/// For a run of instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Row {
    /// The code object, its three fields, and the end of the opcode.
    sources: [Option<Source>; 5],
    is_outside_loop: bool,
}

impl Row {
    fn of(state: &State, dispatch: &State) -> Self {
        let mut best = [None; 5];
        for &(place, value) in &state.facts {
            let (index, excess) = match value {
                Value::Code => (0, 0),
                Value::Bytecode(excess) => (1, excess),
                Value::Constants => (2, 0),
                Value::Names => (3, 0),
                Value::Opcode(excess) => (4, excess),
                _ => continue,
            };
            let Some(source) = Source::of(place, excess, state) else {
                continue;
            };
            // A scratch register is right only while the code needs it, and so is any passing copy.
            let rank = (
                CALLEE_SAVED.contains(&source.register),
                dispatch.get(place).is_some(),
            );
            // A wrong code object is found out later, but a wrong opcode would not be.
            if index == 4 && !rank.0 {
                continue;
            }
            if best[index].is_none_or(|(other, _)| rank > other) {
                best[index] = Some((rank, source));
            }
        }
        let has_frame = state.register(Register::RSP) == dispatch.register(Register::RSP);
        Self {
            sources: best.map(|it| Some(it?.1)),
            is_outside_loop: !state.has_begun || !has_frame,
        }
    }
}

/// Where one build's evaluator has its variables, by the address from which each row holds.
pub(super) struct Locals(Vec<(u64, Row)>);

impl Locals {
    /// `None` if the code object cannot be found in the evaluator's loop.
    pub fn of(flow: &Flow) -> Option<Self> {
        let row = |state: &State| Row::of(state, &flow.dispatch);
        row(&flow.dispatch).sources[0]?;
        let rows = (flow.instructions.iter().zip(&flow.states))
            .map(|(it, state)| (it.ip(), state.as_ref().map(row).unwrap_or_default()));
        let mut rows: Vec<_> = rows.collect();
        rows.dedup_by_key(|it| it.1);
        Some(Self(rows))
    }

    /// For a frame of the evaluator, in a process that adds `bias` to its addresses.
    pub fn read(
        &self,
        bias: u64,
        frame: &FrameState,
        registers: &Registers,
        stack: &Stack<'_>,
    ) -> Evaluating {
        let address = frame.address.wrapping_sub(bias);
        let rows = &self.0[..self.0.partition_point(|it| it.0 <= address)];
        let row = rows.last().map(|it| it.1).unwrap_or_default();
        let [code, fields @ .., opcode] = row.sources.map(|it| it?.read(frame, registers, stack));
        match code {
            // The address alone does not tell a code object from the next one there.
            Some(code) if fields.iter().flatten().count() >= 2 => {
                let fields = fields.map(|it| it.unwrap_or(0));
                Evaluating::Code(Pointers { code, fields }, opcode)
            }
            _ if row.is_outside_loop => Evaluating::Nothing,
            _ => Evaluating::Unknown,
        }
    }
}
