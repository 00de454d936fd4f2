//! How to get from a frame's registers to its caller's, at one address.

use crate::arch::{Arch, Reg};
use crate::expression;
use crate::fault::Fault;
use crate::registers::Registers;
use crate::stack::Memory;
use crate::value::Value;

/// Where the canonical frame address (CFA) is: the stack pointer as it was before the call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Cfa {
    Register(Reg, i32),
    Expression(Box<[u8]>),
    Traced(Value),
}

/// Where the caller's value of a register is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Rule {
    Undefined,
    /// In a register of this frame.
    In(Reg),
    /// In memory, at an offset from the CFA.
    At(i32),
    /// It is the CFA plus an offset.
    Is(i32),
    AtExpression(Box<[u8]>),
    IsExpression(Box<[u8]>),
    Traced(Value),
}

/// The rules for one address.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) cfa: Cfa,
    pub(crate) return_address: Rule,
    /// Registers that are not listed keep their value.
    pub(crate) saved: Vec<(Reg, Rule)>,
    /// This frame made no call: its address was planted for a function to return to.
    pub(crate) trampoline: bool,
    /// The next frame made no call either: it was interrupted, at the very address given.
    pub(crate) interrupts: bool,
}

impl Row {
    pub(crate) fn new(cfa: Cfa, return_address: Rule, saved: Vec<(Reg, Rule)>) -> Self {
        Self {
            cfa,
            return_address,
            saved,
            trampoline: false,
            interrupts: false,
        }
    }

    /// The row at a function's first instruction.
    pub(crate) fn without_frame(arch: Arch) -> Self {
        let pushed = i32::from(arch.pushed_by_call());
        let return_address = arch.link().map_or(Rule::At(-pushed), Rule::In);
        Self::new(Cfa::Register(arch.sp(), pushed), return_address, Vec::new())
    }

    /// Marks it as the row of the frame that the kernel makes to deliver a signal.
    pub(crate) fn of_signal(mut self) -> Self {
        (self.trampoline, self.interrupts) = (true, true);
        self
    }

    /// The caller's registers, with the return address as the pc.
    pub(crate) fn apply(&self, frame: &Registers, memory: &Memory) -> Result<Registers, Fault> {
        let arch = frame.arch();
        let register = |number| frame.get(number).ok_or(Fault::Register);
        let load = |address| {
            let address = arch.wrap(address);
            let value = memory.read(address, arch.word());
            value.ok_or(Fault::Memory(address))
        };
        let traced = |value: &Value| {
            value.evaluate(register(value.register().ok_or(Fault::Register)?)?, load)
        };
        let cfa = arch.wrap(match &self.cfa {
            Cfa::Register(base, offset) => register(*base)?.wrapping_add_signed((*offset).into()),
            Cfa::Expression(code) => expression::evaluate(code, None, frame, memory)?,
            Cfa::Traced(value) => traced(value)?,
        });
        let near_cfa = |offset: i32| cfa.wrapping_add_signed(offset.into());
        let evaluate = |code: &[u8]| expression::evaluate(code, Some(cfa), frame, memory);
        let value = |rule: &Rule| match rule {
            Rule::Undefined => Err(Fault::Register),
            Rule::In(number) => register(*number),
            Rule::At(offset) => load(near_cfa(*offset)),
            Rule::Is(offset) => Ok(near_cfa(*offset)),
            Rule::AtExpression(code) => load(evaluate(code)?),
            Rule::IsExpression(code) => evaluate(code),
            Rule::Traced(value) => traced(value),
        };

        let mut caller = frame.clone();
        caller.set_sp(cfa);
        caller.set_pc(value(&self.return_address)?);
        if let Some(link) = arch.link() {
            caller.assign(link, None);
        }
        // The last instructions of an epilogue still name slots that have been popped.
        let popped = |slot| frame.sp().is_some_and(|sp| slot < sp && sp <= cfa);
        for (number, rule) in &self.saved {
            let slot = match rule {
                Rule::At(offset) if self.cfa_moves_apart_from_sp(frame) => Some(near_cfa(*offset)),
                Rule::AtExpression(code) if !self.interrupts => evaluate(code).ok(),
                _ => None,
            };
            if *number == arch.sp() {
                caller.set_sp(value(rule)?);
            } else if !slot.is_some_and(popped) {
                caller.assign(*number, value(rule).ok());
            }
        }
        Ok(caller)
    }

    /// Where the CFA is a fixed distance from sp, popped slots are left out when the row is made.
    fn cfa_moves_apart_from_sp(&self, frame: &Registers) -> bool {
        !matches!(self.cfa, Cfa::Register(base, _) if base == frame.arch().sp())
    }

    pub(crate) fn rule(&self, number: Reg) -> Option<&Rule> {
        let mut saved = self.saved.iter();
        saved.find_map(|(other, rule)| (*other == number).then_some(rule))
    }
}
