//! Runs x86-64 code ahead from a sample's registers, to see where its frame is.
//!
//! Generated code has no unwind tables, and a sample can fall between any two instructions of a
//! prologue, an epilogue or a stub. Only whole words are followed, and both sides of each branch.

use std::ops::ControlFlow;

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfoFactory,
    InstructionInfoOptions, Mnemonic, OpAccess, OpKind, Register,
};
use prec_unwind::{Registers, Stack};
use rustc_hash::FxHashSet;

/// DWARF's numbers, in the order of the instruction encoding.
const DWARF_NUMBERS: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
const CALLER_SAVED: [usize; 9] = [0, 1, 2, 6, 7, 8, 9, 10, 11];
/// Enough to save all registers twice.
const MAX_STORES: usize = 96;
const MAX_PENDING_PATHS: usize = 64;

pub(super) struct Code {
    pub start: u64,
    pub bytes: Box<[u8]>,
}

impl Code {
    fn offset(&self, address: u64) -> Option<usize> {
        let offset = address.checked_sub(self.start)? as usize;
        (offset <= self.bytes.len()).then_some(offset)
    }

    fn decode(&self, address: u64) -> Option<Instruction> {
        let bytes = &self.bytes[self.offset(address)?..];
        let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
        (!instruction.is_invalid()).then_some(instruction)
    }

    /// The addresses that control passes from `pc` on if no branch is taken, each as the end of an
    /// instruction. The compilers lay out the likely path that way.
    pub fn likely_path(&self, mut pc: u64) -> impl Iterator<Item = u64> {
        let mut has_ended = false;
        std::iter::from_fn(move || {
            let instruction = self.decode(pc).filter(|_| !has_ended)?;
            pc = instruction.next_ip();
            match instruction.flow_control() {
                FlowControl::UnconditionalBranch => pc = instruction.near_branch_target(),
                FlowControl::Return | FlowControl::IndirectBranch => has_ended = true,
                _ => {}
            }
            Some(instruction.next_ip())
        })
    }

    pub fn follows_call(&self, pc: u64) -> bool {
        (2..=7).any(|len| {
            let before = self.decode(pc.wrapping_sub(len));
            before.is_some_and(|it| it.mnemonic() == Mnemonic::Call && it.next_ip() == pc)
        })
    }
}

/// `None` stands for a value that cannot be followed.
#[derive(Clone)]
pub(super) struct Cpu<'a> {
    pc: u64,
    registers: [Option<u64>; 16],
    stack: Option<&'a Stack<'a>>,
    stores: Vec<(u64, Option<u64>)>,
}

impl<'a> Cpu<'a> {
    pub fn unknown(pc: u64) -> Self {
        Self {
            pc,
            registers: [None; 16],
            stack: None,
            stores: Vec::new(),
        }
    }

    pub fn new(pc: u64, registers: &Registers, stack: &'a Stack<'a>) -> Self {
        Self {
            registers: DWARF_NUMBERS.map(|it| registers.get(it)),
            stack: Some(stack),
            ..Self::unknown(pc)
        }
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        self.registers[register.is_gpr64().then(|| register.number())?]
    }

    pub fn load(&self, address: u64) -> Option<u64> {
        match self.stores.iter().find(|it| it.0 == address) {
            Some(store) => store.1,
            None => self.stack?.word(address),
        }
    }

    pub fn has_stored(&self, address: u64) -> bool {
        self.stores.iter().any(|it| it.0 == address)
    }

    pub fn set(&mut self, register: Register, value: Option<u64>) -> Option<()> {
        self.registers[register.is_gpr64().then(|| register.number())?] = value;
        Some(())
    }

    fn store(&mut self, address: Option<u64>, value: Option<u64>) {
        let Some(address) = address else { return };
        match self.stores.iter_mut().find(|it| it.0 == address) {
            Some(store) => store.1 = value,
            None => self.stores.push((address, value)),
        }
    }

    fn move_sp(&mut self, by: i32) -> Option<u64> {
        let sp = (self.get(Register::RSP)).map(|it| it.wrapping_add_signed(by.into()));
        self.set(Register::RSP, sp);
        sp
    }

    fn pop(&mut self, register: Register) -> Option<()> {
        let value = self.get(Register::RSP).and_then(|sp| self.load(sp));
        self.set(register, value)?;
        self.move_sp(8);
        Some(())
    }

    /// Runs the instructions that move whole words about. `None` for the others.
    fn follow(&mut self, instruction: &Instruction) -> Option<()> {
        let address = (self.get(instruction.memory_base()))
            .filter(|_| instruction.memory_index() == Register::None)
            .map(|base| base.wrapping_add(instruction.memory_displacement64()));
        let operand = |index| match instruction.op_kind(index) {
            OpKind::Register => self.get(instruction.op_register(index)),
            OpKind::Memory => self.load(address?),
            _ => instruction.try_immediate(index).ok(),
        };
        let target = instruction.op0_register();
        let both = |with: fn(u64, u64) -> u64| Some(with(operand(0)?, operand(1)?));
        let value = match instruction.mnemonic() {
            Mnemonic::Push => {
                let value = operand(0);
                let sp = self.move_sp(-8);
                self.store(sp, value);
                return Some(());
            }
            Mnemonic::Pop => return self.pop(target),
            Mnemonic::Leave => {
                self.set(Register::RSP, self.get(Register::RBP));
                return self.pop(Register::RBP);
            }
            Mnemonic::Mov if instruction.op0_kind() == OpKind::Memory => {
                let is_on_stack =
                    matches!(instruction.memory_base(), Register::RSP | Register::RBP);
                if is_on_stack && instruction.memory_size().size() == 8 {
                    self.store(address, operand(1));
                }
                return Some(());
            }
            Mnemonic::Mov => operand(1),
            Mnemonic::Lea => address,
            Mnemonic::Add => both(u64::wrapping_add),
            Mnemonic::Sub => both(u64::wrapping_sub),
            Mnemonic::And => both(|a, b| a & b),
            _ => return None,
        };
        self.set(target, value)
    }

    fn forget_written(&mut self, instruction: &Instruction, info: &mut InstructionInfoFactory) {
        let sp = self.get(Register::RSP);
        let info = info.info_options(instruction, InstructionInfoOptions::NO_MEMORY_USAGE);
        for used in info.used_registers() {
            if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
                self.set(used.register().full_register(), None);
            }
        }
        // Such as `pushf`.
        if instruction.stack_pointer_increment() != 0 {
            self.set(Register::RSP, sp);
            self.move_sp(instruction.stack_pointer_increment());
        }
    }
}

/// What a path has come to. The [`Cpu`] is as it was before the instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    Return,
    /// A direct jump to another blob.
    JumpOut,
    /// A jump through this register, or else through memory.
    Indirect(Option<Register>),
    /// With its return address. The path goes on.
    Call(u64),
    /// `mov %rsp, %rbp`. The path goes on.
    Enter,
    /// It has come to an instruction for the second time, or the budget is spent.
    Undecided,
}

pub(super) struct Emulation<'a> {
    code: &'a Code,
    paths: Vec<Cpu<'a>>,
    pub visited: FxHashSet<u64>,
}

impl<'a> Emulation<'a> {
    pub fn new(code: &'a Code, cpu: Cpu<'a>) -> Self {
        Self {
            code,
            paths: vec![cpu],
            visited: FxHashSet::default(),
        }
    }

    /// Shows each event to `visit`, until that breaks or `budget` instructions have been run.
    pub fn run<T>(
        &mut self,
        budget: usize,
        mut visit: impl FnMut(&Cpu<'a>, Event) -> ControlFlow<T>,
    ) -> Option<T> {
        let mut info = InstructionInfoFactory::new();
        while let Some(mut cpu) = self.paths.pop() {
            if let ControlFlow::Break(found) = self.follow(&mut cpu, budget, &mut info, &mut visit)
            {
                return Some(found);
            }
        }
        None
    }

    fn follow<T>(
        &mut self,
        cpu: &mut Cpu<'a>,
        budget: usize,
        info: &mut InstructionInfoFactory,
        visit: &mut impl FnMut(&Cpu<'a>, Event) -> ControlFlow<T>,
    ) -> ControlFlow<T> {
        while self.visited.len() < budget
            && cpu.stores.len() < MAX_STORES
            && self.visited.insert(cpu.pc)
        {
            let Some(instruction) = self.code.decode(cpu.pc) else {
                return ControlFlow::Continue(());
            };
            let (target, register) = (instruction.near_branch_target(), instruction.op0_register());
            let is_within = self.code.offset(target).is_some();
            cpu.pc = instruction.next_ip();
            match instruction.flow_control() {
                _ if instruction.mnemonic() == Mnemonic::Hlt => return ControlFlow::Continue(()),
                FlowControl::Next | FlowControl::XbeginXabortXend => {
                    if instruction.mnemonic() == Mnemonic::Mov
                        && (register, instruction.op1_register()) == (Register::RBP, Register::RSP)
                    {
                        visit(cpu, Event::Enter)?;
                    }
                    if cpu.follow(&instruction).is_none() {
                        cpu.forget_written(&instruction, info);
                    }
                }
                FlowControl::ConditionalBranch => {
                    if is_within && self.paths.len() < MAX_PENDING_PATHS {
                        let pc = target;
                        self.paths.push(Cpu { pc, ..cpu.clone() });
                    }
                }
                FlowControl::UnconditionalBranch if is_within => cpu.pc = target,
                FlowControl::UnconditionalBranch => return visit(cpu, Event::JumpOut),
                FlowControl::IndirectBranch => {
                    return visit(
                        cpu,
                        Event::Indirect(register.is_gpr64().then_some(register)),
                    );
                }
                FlowControl::Return => return visit(cpu, Event::Return),
                FlowControl::Call | FlowControl::IndirectCall => {
                    visit(cpu, Event::Call(cpu.pc))?;
                    CALLER_SAVED.iter().for_each(|&it| cpu.registers[it] = None);
                }
                _ => return ControlFlow::Continue(()),
            }
        }
        visit(cpu, Event::Undecided)
    }
}
