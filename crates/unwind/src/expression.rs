//! The DWARF stack machine, as far as call frame information uses it.
//!
//! gimli decodes the operations. Its evaluator is not used because it allocates and tracks types,
//! and every signal frame runs an expression for each register.

use gimli::{Encoding, EndianSlice, Format, LittleEndian, Operation};

use crate::fault::Fault;
use crate::registers::Registers;
use crate::stack::Memory;

/// Real expressions run a dozen operations. This ends the ones that loop.
const MAX_OPERATIONS: usize = 256;
const MAX_DEPTH: usize = 16;

#[derive(Default)]
struct Operands {
    values: [u64; MAX_DEPTH],
    depth: usize,
}

impl Operands {
    fn push(&mut self, value: u64) -> Result<(), Fault> {
        *self.values.get_mut(self.depth).ok_or(Fault::Malformed)? = value;
        self.depth += 1;
        Ok(())
    }

    fn pop(&mut self) -> Result<u64, Fault> {
        let value = self.top(1)?[0];
        self.depth -= 1;
        Ok(value)
    }

    fn top(&mut self, count: usize) -> Result<&mut [u64], Fault> {
        let first = self.depth.checked_sub(count).ok_or(Fault::Malformed)?;
        Ok(&mut self.values[first..self.depth])
    }
}

/// Runs `code`, with `first` already on the stack.
pub(crate) fn evaluate(
    code: &[u8],
    first: Option<u64>,
    frame: &Registers,
    memory: &Memory,
) -> Result<u64, Fault> {
    let arch = frame.arch();
    let encoding = Encoding {
        format: Format::Dwarf32,
        version: 4,
        address_size: arch.word(),
    };
    let unused_bits = 64 - 8 * u32::from(arch.word());
    let signed = |value: u64| (value << unused_bits).cast_signed() >> unused_bits;
    let register = |register: gimli::Register| match u8::try_from(register.0) {
        Ok(number) if number <= arch.pc() => frame.get(number).ok_or(Fault::Register),
        _ => Err(Fault::Register),
    };

    let mut stack = Operands::default();
    first.map_or(Ok(()), |value| stack.push(value))?;
    let mut rest = EndianSlice::new(code, LittleEndian);
    for _ in 0..MAX_OPERATIONS {
        if rest.is_empty() {
            return stack.pop();
        }
        let operation = Operation::parse(&mut rest, encoding).map_err(|_| Fault::Malformed)?;
        let result = match operation {
            Operation::UnsignedConstant { value } => value,
            Operation::SignedConstant { value } => value.cast_unsigned(),
            Operation::Register { register: number } => register(number)?,
            Operation::RegisterOffset {
                register: number,
                offset,
                ..
            } => register(number)?.wrapping_add_signed(offset),
            Operation::Deref { size, .. } if size <= arch.word() => {
                let address = stack.pop()?;
                memory.read(address, size).ok_or(Fault::Memory(address))?
            }
            Operation::Pick { index } => stack.top(usize::from(index) + 1)?[0],
            Operation::PlusConstant { value } => stack.pop()?.wrapping_add(value),
            Operation::Abs => signed(stack.pop()?).unsigned_abs(),
            Operation::Neg => stack.pop()?.wrapping_neg(),
            Operation::Not => !stack.pop()?,
            Operation::Nop => continue,
            Operation::Drop => {
                stack.pop()?;
                continue;
            }
            Operation::Swap | Operation::Rot => {
                let count = if operation == Operation::Swap { 2 } else { 3 };
                stack.top(count)?.rotate_right(1);
                continue;
            }
            Operation::Bra { .. } if stack.pop()? == 0 => continue,
            Operation::Bra { target } | Operation::Skip { target } => {
                let next = (code.len() - rest.len()).checked_add_signed(target.into());
                let next = next.and_then(|next| code.get(next..));
                rest = EndianSlice::new(next.ok_or(Fault::Malformed)?, LittleEndian);
                continue;
            }
            _ => {
                let (right, left) = (stack.pop()?, stack.pop()?);
                binary(&operation, left, right, signed).ok_or(Fault::Malformed)?
            }
        };
        stack.push(arch.wrap(result))?;
    }
    Err(Fault::Malformed)
}

fn binary(
    operation: &Operation<EndianSlice<LittleEndian>>,
    left: u64,
    right: u64,
    signed: impl Fn(u64) -> i64,
) -> Option<u64> {
    let shift = right.min(64) as u32;
    Some(match operation {
        Operation::And => left & right,
        Operation::Or => left | right,
        Operation::Xor => left ^ right,
        Operation::Plus => left.wrapping_add(right),
        Operation::Minus => left.wrapping_sub(right),
        Operation::Mul => left.wrapping_mul(right),
        Operation::Div => signed(left).checked_div(signed(right))?.cast_unsigned(),
        Operation::Mod => left.checked_rem(right)?,
        Operation::Shl => left.unbounded_shl(shift),
        Operation::Shr => left.unbounded_shr(shift),
        Operation::Shra => signed(left).unbounded_shr(shift).cast_unsigned(),
        Operation::Eq => (left == right).into(),
        Operation::Ne => (left != right).into(),
        Operation::Lt => (signed(left) < signed(right)).into(),
        Operation::Le => (signed(left) <= signed(right)).into(),
        Operation::Gt => (signed(left) > signed(right)).into(),
        Operation::Ge => (signed(left) >= signed(right)).into(),
        _ => return None,
    })
}
