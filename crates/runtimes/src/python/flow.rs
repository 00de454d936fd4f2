//! Following the evaluator's argument through its x86-64 code, up to Python 3.10.
//!
//! The evaluator loads the code object from its frame, and the bytecode, constants and names from
//! that. Each compiler keeps them in other registers and stack slots, and a slot that is not yet
//! written still holds those of the call before. So a dataflow analysis finds, for each instruction,
//! the places that hold them on every path that leads there.

use std::collections::BTreeSet;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess,
    OpKind, Register,
};
use rustc_hash::FxHashSet;

use super::layout::{Layout, Minor};

/// Ten times those of any build.
const MAX_INSTRUCTIONS: usize = 1 << 17;
const MAX_VISITS_PER_INSTRUCTION: usize = 64;
const MAX_FACTS: usize = 48;
/// In a bytes object.
pub(super) const FIRST_OPCODE_END: i32 = 32 + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Register(Register),
    /// At this offset from the stack pointer on entry.
    Slot(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Value {
    /// The stack pointer on entry, plus this.
    Stack(i32),
    Frame,
    Code,
    Constants,
    Names,
    /// The bytes object of the bytecode, plus this.
    Bytecode(i32),
    /// The end of the opcode that is being executed, plus this.
    Opcode(i32),
    /// Somewhere in the bytecode.
    Cursor,
}

impl Value {
    fn is_in_bytecode(self) -> bool {
        matches!(self, Self::Bytecode(_) | Self::Opcode(_) | Self::Cursor)
    }

    fn plus(self, amount: i32) -> Option<Self> {
        match self {
            _ if amount == 0 => Some(self),
            Self::Stack(it) => it.checked_add(amount).map(Self::Stack),
            Self::Bytecode(it) => it.checked_add(amount).map(Self::Bytecode),
            Self::Opcode(it) => it.checked_add(amount).map(Self::Opcode),
            Self::Cursor => Some(self),
            _ => None,
        }
    }

    fn meet(self, other: Self) -> Option<Self> {
        match self == other {
            true => Some(self),
            false => (self.is_in_bytecode() && other.is_in_bytecode()).then_some(Self::Cursor),
        }
    }
}

/// What is known before an instruction.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct State {
    pub facts: Vec<(Place, Value)>,
    /// Some path to here has executed an opcode.
    pub has_begun: bool,
    /// An opcode was read, so the next indirect jump goes to its handler.
    has_fetched: bool,
}

impl State {
    pub fn get(&self, place: Place) -> Option<Value> {
        self.facts.iter().find(|it| it.0 == place).map(|it| it.1)
    }

    pub fn register(&self, register: Register) -> Option<Value> {
        self.get(Place::Register(register))
    }

    fn set(&mut self, place: Place, value: Option<Value>) {
        self.facts.retain(|it| it.0 != place);
        if self.facts.len() < MAX_FACTS {
            self.facts.extend(value.map(|it| (place, it)));
        }
    }

    /// Keeps what `other` knows too. Returns whether that changed anything.
    fn meet(&mut self, other: &Self) -> bool {
        // Such a path is not real: it goes on after a call that does not return.
        if self.register(Register::RSP) != other.register(Register::RSP) {
            return false;
        }
        let mut is_changed =
            (other.has_begun && !self.has_begun) || (other.has_fetched && !self.has_fetched);
        self.has_begun |= other.has_begun;
        self.has_fetched |= other.has_fetched;
        self.facts.retain_mut(|(place, value)| {
            let met = other.get(*place).and_then(|it| value.meet(it));
            is_changed |= met != Some(*value);
            met.map(|it| *value = it).is_some()
        });
        is_changed
    }

    /// As the handler of the next opcode finds it.
    fn dispatched(mut self) -> Self {
        for (_, value) in &mut self.facts {
            if matches!(
                value,
                Value::Opcode(_) | Value::Cursor | Value::Bytecode(FIRST_OPCODE_END..)
            ) {
                *value = Value::Opcode(0);
            }
        }
        (self.has_begun, self.has_fetched) = (true, false);
        self
    }

    fn address(&self, it: &Instruction) -> Option<Value> {
        let [base, index] = [it.memory_base(), it.memory_index()].map(|it| self.register(it));
        match it.memory_index() {
            Register::None => base?.plus(it.memory_displacement64() as i32),
            _ => somewhere_in(base, index),
        }
    }

    fn operand(&self, it: &Instruction, number: u32, layout: &Layout) -> Option<Value> {
        match it.op_kind(number) {
            OpKind::Register => self.register(it.op_register(number)),
            OpKind::Memory if it.memory_size().size() == 8 => {
                let offset = it.memory_displacement64();
                match self.register(it.memory_base())? {
                    _ if it.memory_index() != Register::None => None,
                    Value::Stack(base) => self.get(Place::Slot(base.checked_add(offset as i32)?)),
                    Value::Frame if offset == layout.code => Some(Value::Code),
                    Value::Code => match offset.checked_sub(layout.bytecode)? {
                        0 => Some(Value::Bytecode(0)),
                        8 => Some(Value::Constants),
                        16 => Some(Value::Names),
                        _ => None,
                    },
                    _ => None,
                }
            }
            _ => None,
        }
    }

    /// What an instruction leaves in its first operand.
    fn result(&self, it: &Instruction, layout: &Layout) -> Option<Value> {
        let operand = |number| self.operand(it, number, layout);
        let immediate = || Some(it.try_immediate(1).ok()? as i32);
        match (it.mnemonic(), it.flow_control()) {
            (Mnemonic::Mov, _) => operand(1),
            (Mnemonic::Lea, _) => self.address(it),
            (Mnemonic::Add, _) => match immediate() {
                Some(amount) => operand(0)?.plus(amount),
                None => somewhere_in(operand(0), operand(1)),
            },
            (Mnemonic::Sub, _) => operand(0)?.plus(immediate()?.checked_neg()?),
            // A conditional move.
            (_, FlowControl::Next) if it.condition_code() != iced_x86::ConditionCode::None => {
                operand(0)?.meet(operand(1)?)
            }
            _ => None,
        }
    }

    fn execute(&mut self, it: &Instruction, layout: &Layout, infos: &mut InstructionInfoFactory) {
        // The other registers are taken to survive, since a compiler that knows the callee may rely
        // on that. If they do not, they are written before they are used again.
        if matches!(
            it.flow_control(),
            FlowControl::Call | FlowControl::IndirectCall
        ) {
            return self.set(Place::Register(Register::RAX), None);
        }
        let (result, address) = (self.result(it, layout), self.address(it));
        let (info, sp) = (infos.info(it), self.register(Register::RSP));
        for memory in info.used_memory() {
            let size = memory.memory_size().size() as i32;
            self.has_fetched |= size <= 2 && address.is_some_and(Value::is_in_bytecode);
            let base = self.register(memory.base());
            if let Some(Value::Stack(at)) =
                base.and_then(|it| it.plus(memory.displacement() as i32))
                && is_write(memory.access())
                && memory.index() == Register::None
            {
                let overlapped = at.saturating_sub(7)..at.saturating_add(size);
                (self.facts)
                    .retain(|it| !matches!(it.0, Place::Slot(it) if overlapped.contains(&it)));
                self.set(Place::Slot(at), result.filter(|_| size == 8));
            }
        }
        for used in (info.used_registers().iter()).filter(|it| is_write(it.access())) {
            self.set(Place::Register(used.register().full_register()), None);
        }
        if result.is_some() && it.op0_register().is_gpr64() {
            self.set(Place::Register(it.op0_register()), result);
        }
        if let step @ (..=-1 | 1..) = it.stack_pointer_increment() {
            let sp = sp.and_then(|it| it.plus(step));
            self.set(Place::Register(Register::RSP), sp);
        }
    }
}

/// The sum of two values, of which one may be a number.
fn somewhere_in(a: Option<Value>, b: Option<Value>) -> Option<Value> {
    a.xor(b)
        .filter(|it| it.is_in_bytecode())
        .map(|_| Value::Cursor)
}

fn is_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

fn falls_through(it: &Instruction) -> bool {
    use FlowControl::{Call, ConditionalBranch, IndirectCall, Next};
    matches!(
        it.flow_control(),
        Next | ConditionalBranch | Call | IndirectCall
    )
}

/// The evaluator's instructions in address order, with what is known before each.
pub(super) struct Flow {
    pub instructions: Vec<Instruction>,
    pub states: Vec<Option<State>>,
    /// At the start of every opcode's handler.
    pub dispatch: State,
}

impl Flow {
    /// `parts` are addresses and code, and the first starts with the entry. `noreturn` are the
    /// addresses of the calls that do not return.
    pub fn of(
        parts: &[(u64, Vec<u8>)],
        noreturn: &FxHashSet<u64>,
        layout: &Layout,
    ) -> Option<Self> {
        let decode = |(start, code)| Decoder::with_ip(64, code, start, DecoderOptions::NONE);
        let all = parts.iter().flat_map(|it| decode((it.0, &it.1[..])));
        let mut instructions: Vec<_> = all.take(MAX_INSTRUCTIONS).collect();
        instructions.sort_by_key(Instruction::ip);
        let index_of = |ip| instructions.binary_search_by_key(&ip, Instruction::ip).ok();
        let successors = |it: &Instruction| {
            let is_call = it.flow_control() == FlowControl::Call;
            let target = Some(it.near_branch_target()).filter(|_| !is_call);
            let goes_on = falls_through(it) && !noreturn.contains(&it.ip());
            [goes_on.then_some(it.next_ip()), target].map(|it| index_of(it?))
        };
        let successors: Vec<_> = instructions.iter().map(successors).collect();
        let entry = index_of(parts.first()?.0)?;
        let handlers = handlers(&instructions, &successors, entry);

        let frame = match layout.minor {
            Minor(8) => Register::RDI,
            _ => Register::RSI,
        };
        let facts = [(Register::RSP, Value::Stack(0)), (frame, Value::Frame)];
        let mut states = vec![None; instructions.len()];
        states[entry] = Some(State {
            facts: facts.map(|it| (Place::Register(it.0), it.1)).into(),
            has_begun: false,
            has_fetched: false,
        });
        let (mut dispatch, mut pending) = (None, BTreeSet::from([entry]));
        let (mut infos, mut index) = (InstructionInfoFactory::new(), entry);
        for _ in 0..MAX_VISITS_PER_INSTRUCTION * instructions.len() {
            // In sweeps, so that many changes travel together.
            let Some(&next) = pending.range(index..).next().or(pending.first()) else {
                return Some(Self {
                    dispatch: dispatch?,
                    instructions,
                    states,
                });
            };
            index = pending.take(&next)?;
            let (it, mut state) = (&instructions[index], states[index].clone()?);
            state.execute(it, layout, &mut infos);
            let mut targets = &successors[index][..];
            if it.flow_control() == FlowControl::IndirectBranch
                && state.has_fetched
                && merge(&mut dispatch, &state.clone().dispatched())
            {
                (state, targets) = (dispatch.clone()?, &handlers);
            }
            let targets = targets.iter().flatten();
            pending.extend(targets.filter(|&&it| merge(&mut states[it], &state)));
        }
        None
    }
}

/// Returns whether `known` changed.
fn merge(known: &mut Option<State>, state: &State) -> bool {
    match known {
        Some(known) => known.meet(state),
        None => known.replace(state.clone()).is_none(),
    }
}

/// The instructions that only an indirect jump can reach, apart from padding.
fn handlers(
    instructions: &[Instruction],
    successors: &[[Option<usize>; 2]],
    entry: usize,
) -> Vec<Option<usize>> {
    let mut is_reached = vec![false; instructions.len()];
    is_reached[entry] = true;
    for target in successors.iter().filter_map(|it| it[1]) {
        is_reached[target] = true;
    }
    let mut handlers = Vec::new();
    for (index, it) in instructions.iter().enumerate() {
        if !is_reached[index] && matches!(it.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) {
            continue;
        }
        handlers.extend((!is_reached[index]).then_some(Some(index)));
        if let Some(next) = successors[index][0] {
            is_reached[next] = true;
        }
    }
    handlers
}
