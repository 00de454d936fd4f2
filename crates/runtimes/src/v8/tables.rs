//! The compressed tables that lead from an offset in code to a place in the source.

use super::layout::Version;

/// The prefixes of a bytecode with larger operands.
const WIDE: u8 = 0;
const EXTRA_WIDE: u8 = 1;

/// Bytes that hold numbers of seven bits to a byte, lowest first.
struct Numbers<'a>(&'a [u8]);

impl Numbers<'_> {
    fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    fn unsigned(&mut self) -> Option<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.byte()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }

    fn zigzag(&mut self) -> Option<i64> {
        (self.unsigned()).map(|it| (it >> 1) as i64 ^ -((it & 1) as i64))
    }
}

/// V8's `SourcePosition`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Position(pub u64);

impl Position {
    /// In UTF-16 units from the start of the script.
    pub fn script_offset(self) -> Option<u32> {
        let is_external = self.0 & 1 == 1;
        ((self.0 >> 1) as u32 & 0x3fff_ffff)
            .checked_sub(1)
            .filter(|_| !is_external)
    }

    /// Which of the code's inlined calls it lies in.
    pub fn inlining(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// Each position with the offset in the code from which it holds, in ascending order.
pub(super) fn positions(table: &[u8], has_flags: bool) -> Option<Vec<(u32, Position)>> {
    // A function's entry comes before its first bytecode.
    let (mut offset, mut position) = (-1_i64, 0_i64);
    let (mut numbers, mut all) = (Numbers(table), Vec::new());
    while !numbers.0.is_empty() {
        let step = numbers.unsigned()? >> if has_flags { 2 } else { 1 };
        offset = offset.checked_add_unsigned(step)?;
        position = position.checked_add(numbers.zigzag()?)?;
        all.push((offset.max(0).try_into().ok()?, Position(position as u64)));
    }
    Some(all)
}

/// The value that holds at `offset`.
pub(super) fn at<T: Copy>(table: &[(u32, T)], offset: u32) -> Option<T> {
    let after = table.partition_point(|it| it.0 <= offset);
    Some(table[after.checked_sub(1)?].1)
}

/// That of the bytecode at `offset`.
pub(super) fn opcode(bytecodes: &[u8], offset: u32) -> Option<u8> {
    match *bytecodes.get(offset as usize..)? {
        [WIDE | EXTRA_WIDE, opcode, ..] | [opcode, ..] => Some(opcode),
        [] => None,
    }
}

/// For each bytecode, where its baseline code starts, and its own offset.
pub(super) fn baseline_offsets(
    table: &[u8],
    bytecodes: &[u8],
    sizes: &[u8],
) -> Option<Vec<(u32, u32)>> {
    let size = |width: usize, opcode: u8| {
        let row = sizes.chunks_exact((sizes.len() / 3).max(1)).nth(width)?;
        Some(usize::from(*row.get(usize::from(opcode))?))
    };
    let (mut numbers, mut all) = (Numbers(table), Vec::new());
    // The first length is the prologue's.
    let (mut start, mut offset) = (numbers.unsigned()?, 0);
    while !numbers.0.is_empty() {
        all.push((start.try_into().ok()?, offset as u32));
        start = start.checked_add(numbers.unsigned()?)?;
        offset += match *bytecodes.get(offset..)? {
            [prefix @ (WIDE | EXTRA_WIDE), opcode, ..] => {
                1 + size(usize::from(prefix) + 1, opcode)?
            }
            [opcode, ..] => size(0, opcode)?,
            [] => return None,
        };
    }
    (offset == bytecodes.len()).then_some(all)
}

/// The header of the table of safepoints that follows optimized code.
pub(super) struct Safepoints {
    header_size: usize,
    count: usize,
    pc_size: usize,
    index_size: usize,
    entry_size: usize,
}

/// A call at which optimized code can be deoptimized.
pub(super) struct Call {
    /// The offset to which it returns, and the one that replaces it once the code is deoptimized.
    pub returns: [u32; 2],
    /// Of its entry in the deoptimization data.
    pub index: usize,
}

impl Safepoints {
    pub fn parse(header: [u8; 12], version: &Version, is_maglev: bool) -> Option<Self> {
        const MAX_COUNT: usize = 1 << 16;
        let int = |at: usize| little_endian(&header[at..at + 4]) as usize;
        let at = version.safepoint_count;
        let (count, sizes) = (int(at), int(at + 4));
        let [registers_size, pc_size, index_size] = [1, 4, 7].map(|shift| sizes >> shift & 7);
        let has_deopt_data = sizes & 1 == 1;
        (has_deopt_data && count <= MAX_COUNT && pc_size > 0).then_some(Self {
            header_size: if is_maglev { 16 } else { at + 8 },
            count,
            pc_size,
            index_size,
            entry_size: 2 * pc_size + index_size + usize::from(is_maglev) + registers_size,
        })
    }

    /// The offset and the size of the entries, in bytes.
    pub fn entries(&self) -> (u64, usize) {
        (self.header_size as u64, self.count * self.entry_size)
    }

    pub fn calls(&self, entries: &[u8]) -> impl Iterator<Item = Call> {
        entries.chunks_exact(self.entry_size).filter_map(|entry| {
            let (pc, rest) = entry.split_at(self.pc_size);
            let (index, rest) = rest.split_at(self.index_size);
            let trampoline = little_endian(&rest[..self.pc_size]).checked_sub(1)?;
            Some(Call {
                returns: [little_endian(pc), trampoline],
                index: little_endian(index).checked_sub(1)? as usize,
            })
        })
    }
}

fn little_endian(bytes: &[u8]) -> u32 {
    (bytes.iter()).rfold(0, |value, &byte| value << 8 | u32::from(byte))
}

/// A frame that deoptimization would rebuild.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TranslatedFrame {
    /// Where its function is among the code's literals.
    pub literal: usize,
    /// `None` at the function's entry.
    pub bytecode_offset: Option<u32>,
}

/// An opcode and its first three operands.
type Instruction = (u8, [u64; 3]);

/// The translations of one code object, which say what frames it stands for at each call.
pub(super) struct Translations<'a> {
    bytes: &'a [u8],
    operand_counts: &'a [u8],
    /// All may refer to one long translation.
    steps_left: usize,
}

impl<'a> Translations<'a> {
    pub fn new(bytes: &'a [u8], operand_counts: &'a [u8]) -> Self {
        Self {
            bytes,
            operand_counts,
            steps_left: 1 << 20,
        }
    }

    /// The frames of the translation at `start`, outermost first.
    pub fn frames(&mut self, start: usize) -> Option<Vec<TranslatedFrame>> {
        const LAST_INTERPRETED: u8 = 1;
        // The others are those of inlined builtins, such as `forEach`.
        const LAST_JAVASCRIPT: u8 = 3;
        let signed = |it: u64| u32::try_from(it >> 1).ok().filter(|_| it & 1 == 0);
        let match_previous = self.operand_counts.len() as u8 - 1;
        let mut own = Numbers(self.bytes.get(start..)?);
        let (_, [lookback, _, count]) = self.next(&mut own)?;
        // A translation may repeat runs of an earlier one, each instruction at its own index.
        let mut basis = Numbers(&self.bytes[start.checked_sub(lookback as usize)?..]);
        self.next(&mut basis)?;
        let (mut frames, mut left) = (Vec::new(), signed(count)?);
        let (mut to_repeat, mut to_skip) = (0, 0);
        while left > 0 {
            let (opcode, operands) = if to_repeat > 0 {
                to_repeat -= 1;
                for _ in 0..std::mem::take(&mut to_skip) {
                    self.next(&mut basis)?;
                }
                self.next(&mut basis)?
            } else {
                let (opcode, operands) = self.next(&mut own)?;
                if opcode == match_previous {
                    to_repeat = operands[0];
                    continue;
                }
                to_skip += 1;
                (opcode, operands)
            };
            left -= u32::from(opcode <= LAST_JAVASCRIPT);
            if opcode <= LAST_INTERPRETED {
                frames.push(TranslatedFrame {
                    literal: signed(operands[1])? as usize,
                    bytecode_offset: signed(operands[0]),
                });
            }
        }
        Some(frames)
    }

    fn next(&mut self, numbers: &mut Numbers<'_>) -> Option<Instruction> {
        self.steps_left = self.steps_left.checked_sub(1)?;
        let (opcode, opcodes) = (numbers.byte()?, self.operand_counts.len() as u8);
        let Some(count) = self.operand_counts.get(usize::from(opcode)) else {
            // The short form of the last opcode.
            return Some((opcodes - 1, [(opcode - opcodes).into(), 0, 0]));
        };
        let mut operands = [0; 3];
        for index in 0..usize::from(count - b'0') {
            let operand = numbers.unsigned()?;
            if let Some(kept) = operands.get_mut(index) {
                *kept = operand;
            }
        }
        Some((opcode, operands))
    }
}
