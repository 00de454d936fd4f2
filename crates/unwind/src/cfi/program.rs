//! Runs an entry's instructions up to an address.
//!
//! gimli decodes all but the commonest. Its own table is not used because it is slow to set up, and cannot say
//! whether a slot below the stack pointer was popped or lies in the red zone.

use gimli::{
    BaseAddresses, CallFrameInstruction as Instruction, FrameDescriptionEntry, UnwindExpression,
    UnwindSection,
};

use super::Slice;
use super::fast_decoder::Decoder;
use crate::arch::{Arch, Reg};
use crate::elf::ElfAddress;
use crate::row::{Cfa, Row, Rule};

/// Compilers nest `DW_CFA_remember_state` one deep.
const MAX_REMEMBERED: usize = 16;
/// Columns for every general register and the return address, on the largest architecture.
pub(super) const ALL: usize = 33;
/// Columns for just sp, fp and the return address. Long functions copy their state at each
/// epilogue, and this much fits in a cache line.
pub(super) const BRIEF: usize = 3;

/// A [`Rule`] that is cheap to copy. An expression is its offset and length in the section.
#[derive(Clone, Copy)]
enum Column {
    Same,
    Undefined,
    In(Reg),
    At(i32),
    Is(i32),
    AtExpression(u32, u16),
    IsExpression(u32, u16),
}

#[derive(Clone, Copy)]
struct State<const COLUMNS: usize> {
    cfa_register: Option<Reg>,
    cfa_offset: i32,
    cfa_expression: Option<(u32, u16)>,
    /// How far below the CFA the stack pointer has been so far.
    deepest: i32,
    columns: [Column; COLUMNS],
}

struct Program<const COLUMNS: usize> {
    arch: Arch,
    data_alignment: i64,
    state: State<COLUMNS>,
    initial: [Column; COLUMNS],
    remembered: Vec<State<COLUMNS>>,
}

/// The row for `address`, or `None` if the instructions are malformed.
pub(super) fn run<'a, const COLUMNS: usize, S: UnwindSection<Slice<'a>>>(
    arch: Arch,
    section: &S,
    bases: &BaseAddresses,
    fde: &FrameDescriptionEntry<Slice<'a>>,
    address: ElfAddress,
) -> Option<Row> {
    let cie = fde.cie();
    let start = || {
        let mut program = Program::<COLUMNS>::new(arch, cie.data_alignment_factor());
        let mut instructions = cie.instructions(section, bases);
        while let Some(instruction) = instructions.next().ok()? {
            program.execute(instruction)?;
        }
        program.initial = program.state.columns;
        Some(program)
    };
    let mut program = start()?;
    let fast_result = Decoder::new(section, fde)
        .and_then(|mut it| program.advance(fde, address, || it.next().ok()));
    if fast_result.is_none() {
        program = start()?;
        let mut instructions = fde.instructions(section, bases);
        program.advance(fde, address, || instructions.next().ok())?;
    }

    let expression = |offset: u32, length: u16| {
        let (offset, length) = (offset as usize, length.into());
        let code = UnwindExpression { offset, length }.get(section).ok()?;
        Some(code.0.slice().into())
    };
    let return_column = program.register(cie.return_address_register())?;
    let row = program.row(return_column, expression)?;
    Some(if fde.is_signal_trampoline() {
        row.of_signal()
    } else {
        row
    })
}

fn span(expression: UnwindExpression<usize>) -> Option<(u32, u16)> {
    let offset = expression.offset.try_into().ok()?;
    Some((offset, expression.length.try_into().ok()?))
}

impl<const COLUMNS: usize> Program<COLUMNS> {
    fn new(arch: Arch, data_alignment: i64) -> Self {
        let columns = [Column::Same; COLUMNS];
        Self {
            arch,
            data_alignment,
            state: State {
                cfa_register: None,
                cfa_offset: 0,
                cfa_expression: None,
                deepest: 0,
                columns,
            },
            initial: columns,
            remembered: Vec::new(),
        }
    }

    /// Runs the entry up to `address`. `next` gives `None` if it cannot decode an instruction.
    #[inline(always)]
    fn advance(
        &mut self,
        fde: &FrameDescriptionEntry<Slice<'_>>,
        address: ElfAddress,
        mut next: impl FnMut() -> Option<Option<Instruction<usize>>>,
    ) -> Option<()> {
        let (mut location, factor) = (fde.initial_address(), fde.cie().code_alignment_factor());
        while location <= address.0
            && let Some(instruction) = next()?
        {
            match instruction {
                Instruction::SetLoc { address } => location = address,
                Instruction::AdvanceLoc { delta } => {
                    location = location.checked_add(factor.checked_mul(delta.into())?)?;
                }
                _ => self.execute(instruction)?,
            }
        }
        Some(())
    }

    /// `None` for vector and system registers, which no walk needs.
    fn register(&self, register: gimli::Register) -> Option<Reg> {
        let number = Reg::try_from(register.0).ok()?;
        (number <= self.arch.pc()).then_some(number)
    }

    /// The index of the column that follows a register, if one does.
    fn column(&self, number: Reg) -> Option<usize> {
        let arch = self.arch;
        match COLUMNS {
            BRIEF => Self::brief(arch).iter().position(|&other| other == number),
            _ => (number <= arch.pc()).then_some(number.into()),
        }
    }

    fn brief(arch: Arch) -> [Reg; BRIEF] {
        [arch.sp(), arch.fp(), arch.link().unwrap_or(arch.pc())]
    }

    fn factored(&self, offset: impl TryInto<i64>) -> Option<i32> {
        let offset = self.data_alignment.checked_mul(offset.try_into().ok()?)?;
        offset.try_into().ok()
    }

    fn define_cfa(&mut self, register: Option<Reg>, offset: i32) {
        let state = &mut self.state;
        (state.cfa_register, state.cfa_offset) = (register, offset);
        state.cfa_expression = None;
        let on_sp = register == Some(self.arch.sp());
        state.deepest = state.deepest.max(if on_sp { offset } else { i32::MAX });
    }

    #[inline(always)]
    fn execute(&mut self, instruction: Instruction<usize>) -> Option<()> {
        let State {
            cfa_register,
            cfa_offset,
            ..
        } = self.state;
        // Assemblers write a negative offset as a huge unsigned one.
        let unfactored = |offset: u64| i32::try_from(offset.cast_signed()).ok();
        match instruction {
            Instruction::DefCfa { register, offset } => {
                self.define_cfa(self.register(register), unfactored(offset)?);
            }
            Instruction::DefCfaSf {
                register,
                factored_offset,
            } => self.define_cfa(self.register(register), self.factored(factored_offset)?),
            Instruction::DefCfaRegister { register } => {
                self.define_cfa(self.register(register), cfa_offset);
            }
            Instruction::DefCfaOffset { offset } => {
                self.define_cfa(cfa_register, unfactored(offset)?);
            }
            Instruction::DefCfaOffsetSf { factored_offset } => {
                self.define_cfa(cfa_register, self.factored(factored_offset)?);
            }
            Instruction::DefCfaExpression { expression } => {
                self.state.cfa_expression = Some(span(expression)?);
                self.state.deepest = i32::MAX;
            }
            Instruction::RememberState if self.remembered.len() == MAX_REMEMBERED => return None,
            Instruction::RememberState => self.remembered.push(self.state),
            Instruction::RestoreState => self.state = self.remembered.pop()?,
            _ => self.set_column(instruction)?,
        }
        Some(())
    }

    #[inline(always)]
    fn set_column(&mut self, instruction: Instruction<usize>) -> Option<()> {
        let (register, column) = match instruction {
            Instruction::Undefined { register } => (register, Column::Undefined),
            Instruction::SameValue { register } => (register, Column::Same),
            Instruction::Offset {
                register,
                factored_offset,
            } => (register, Column::At(self.factored(factored_offset)?)),
            Instruction::OffsetExtendedSf {
                register,
                factored_offset,
            } => (register, Column::At(self.factored(factored_offset)?)),
            Instruction::ValOffset {
                register,
                factored_offset,
            } => (register, Column::Is(self.factored(factored_offset)?)),
            Instruction::ValOffsetSf {
                register,
                factored_offset,
            } => (register, Column::Is(self.factored(factored_offset)?)),
            Instruction::Register {
                dest_register,
                src_register,
            } => {
                let source = self.register(src_register).unwrap_or(Reg::MAX);
                (dest_register, Column::In(source))
            }
            Instruction::Expression {
                register,
                expression,
            } => {
                let (offset, length) = span(expression)?;
                (register, Column::AtExpression(offset, length))
            }
            Instruction::ValExpression {
                register,
                expression,
            } => {
                let (offset, length) = span(expression)?;
                (register, Column::IsExpression(offset, length))
            }
            Instruction::Restore { register } => {
                let index = self
                    .register(register)
                    .and_then(|number| self.column(number));
                (
                    register,
                    index.map_or(Column::Same, |index| self.initial[index]),
                )
            }
            // Signed return addresses need no state: the signature is stripped from all.
            _ => return Some(()),
        };
        if let Some(index) = self
            .register(register)
            .and_then(|number| self.column(number))
        {
            self.state.columns[index] = column;
        }
        Some(())
    }

    fn row(
        &self,
        return_column: Reg,
        expression: impl Fn(u32, u16) -> Option<Box<[u8]>>,
    ) -> Option<Row> {
        let state = &self.state;
        let cfa = match state.cfa_expression {
            Some((offset, length)) => Cfa::Expression(expression(offset, length)?),
            None => Cfa::Register(state.cfa_register?, state.cfa_offset),
        };
        // Compilers do not mark a register as restored when they pop it. Its slot is then below sp
        // and in no dump. A slot that sp never reached is in the red zone, and is still in use.
        let popped = |offset: i32| {
            let depth = offset.saturating_neg();
            matches!(cfa, Cfa::Register(base, size) if base == self.arch.sp() && depth > size)
                && depth <= state.deepest
        };
        let rule = |number: Reg| {
            Some(match state.columns[self.column(number)?] {
                Column::Same => Rule::In(number),
                Column::At(offset) if popped(offset) && number != self.arch.pc() => {
                    Rule::In(number)
                }
                Column::Undefined => Rule::Undefined,
                Column::In(source) => Rule::In(source),
                Column::At(offset) => Rule::At(offset),
                Column::Is(offset) => Rule::Is(offset),
                Column::AtExpression(at, length) => Rule::AtExpression(expression(at, length)?),
                Column::IsExpression(at, length) => Rule::IsExpression(expression(at, length)?),
            })
        };
        let mut saved = Vec::new();
        for (index, column) in state.columns.iter().enumerate() {
            let number = match COLUMNS {
                BRIEF => Self::brief(self.arch)[index],
                _ => index as Reg,
            };
            if number != return_column
                && number != self.arch.pc()
                && !matches!(column, Column::Same)
            {
                saved.extend(Some((number, rule(number)?)).filter(|(_, r)| *r != Rule::In(number)));
            }
        }
        let return_address = rule(return_column)?;

        (return_address != Rule::In(self.arch.pc())).then_some(Row::new(cfa, return_address, saved))
    }
}
