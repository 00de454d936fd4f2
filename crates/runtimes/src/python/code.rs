//! Code objects: their names and lines, and telling one from the others that have had its address.

use prec_util::language::{Function, Language};

use super::layout::{Layout, MAX_OBJECT_SIZE, Minor};
use super::lines::Lines;
use crate::{FunctionId, Functions, Memory};

/// In characters. Anything longer is no name or path.
const MAX_STRING: u64 = 1 << 16;
const MAX_TABLE: u64 = 4 << 20;

/// The start of an object.
pub(super) struct Fields([u8; MAX_OBJECT_SIZE as usize + 8]);

impl Fields {
    pub fn read(memory: &dyn Memory, address: u64, size: u64) -> Option<Self> {
        let mut fields = Self([0; MAX_OBJECT_SIZE as usize + 8]);
        let bytes = fields.0.get_mut(..size as usize)?;
        (memory.read(address, bytes) == bytes.len()).then_some(fields)
    }

    pub fn word(&self, offset: u64) -> u64 {
        let bytes = self
            .0
            .get(offset as usize..)
            .and_then(|it| it.first_chunk());
        bytes.copied().map_or(0, u64::from_le_bytes)
    }

    pub fn half(&self, offset: u64) -> u32 {
        self.word(offset) as u32
    }
}

/// A code object at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct CodeId {
    pub address: u64,
    pub fingerprint: u64,
}

impl CodeId {
    /// Of what is at `address` now. The BPF program works it out in the same way.
    pub fn read(layout: &Layout, memory: &dyn Memory, address: u64) -> Option<Self> {
        let fields = Fields::read(memory, address, layout.code_size())?;
        let numbers = u64::from(fields.half(layout.first_line))
            | u64::from(fields.half(layout.version)) << 32;
        let mut fingerprint = mix(0, numbers);
        for (field, text) in [
            (layout.name, layout.ascii_text),
            (layout.file, layout.ascii_text),
            (layout.table, layout.length + 16),
        ] {
            let string = fields.word(field);
            let word = |offset: u64| memory.u64(string.wrapping_add(offset)).unwrap_or(0);
            let length = word(layout.length);
            let last = word((text - 8).wrapping_add(length));
            let words = [string, length, word(layout.length + 8), word(text), last];
            fingerprint = words.into_iter().fold(fingerprint, mix);
        }
        Some(Self {
            address,
            fingerprint,
        })
    }
}

fn mix(hash: u64, word: u64) -> u64 {
    let hash = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    hash ^ hash >> 32
}

/// What a code object says, before it has been checked against its id.
pub(super) struct Contents {
    /// The address of its type.
    pub kind: u64,
    function: Function,
    /// `None` if the table could not be read.
    pub lines: Option<Lines>,
    bytecode_size: u64,
}

impl Contents {
    pub fn read(layout: &Layout, memory: &dyn Memory, address: u64) -> Option<Self> {
        let fields = Fields::read(memory, address, layout.code_size())?;
        let first_line = fields.half(layout.first_line);
        let text = |offset| string(layout, memory, fields.word(offset));
        let table = bytes(layout, memory, fields.word(layout.table));
        Some(Self {
            kind: fields.word(layout.length - 8),
            function: Function::new(
                Language::Python,
                text(layout.name)?,
                text(layout.file)?,
                first_line,
            ),
            lines: table.map(|it| Lines::parse(layout.minor, first_line, &it)),
            bytecode_size: fields.word(layout.length).saturating_mul(2),
        })
    }

    pub fn into_code(self, address: u64, functions: &Functions) -> Code {
        // From 3.13 such a frame lies between `__init__` and its caller, to check what it returns.
        let is_hidden = [&self.function.name, &self.function.file] == ["__init__"; 2];
        Code {
            function: (!is_hidden).then(|| functions.id(self.function)),
            address,
            lines: self.lines.unwrap_or_default(),
            bytecode_size: self.bytecode_size,
        }
    }
}

/// A code object.
pub(super) struct Code {
    /// `None` for one of the interpreter's own.
    pub function: Option<FunctionId>,
    address: u64,
    pub lines: Lines,
    /// From 3.11.
    bytecode_size: u64,
}

impl Code {
    /// The line of a frame with this word in its field for the instruction.
    pub fn line(&self, layout: &Layout, instruction: u64) -> Option<u32> {
        let offset = match layout.minor {
            Minor(..10) => i64::from(instruction as i32),
            Minor(10) => 2 * i64::from(instruction as i32),
            _ => {
                let start = self.address.wrapping_add(layout.bytecode);
                Some(instruction.wrapping_sub(start) as i64)
                    .filter(|it| (-2..self.bytecode_size as i64).contains(it))?
            }
        };
        match u32::try_from(offset) {
            Ok(offset) => self.lines.at(offset),
            // It has not begun.
            Err(_) => Some(self.function?.start_line),
        }
    }
}

fn bytes(layout: &Layout, memory: &dyn Memory, address: u64) -> Option<Vec<u8>> {
    let length = memory
        .u64(address.wrapping_add(layout.length))
        .filter(|&it| it <= MAX_TABLE)?;
    memory.bytes(address.wrapping_add(layout.length + 16), length as usize)
}

pub(super) fn string(layout: &Layout, memory: &dyn Memory, address: u64) -> Option<String> {
    let fields = Fields::read(memory, address, layout.length + 20)?;
    let (length, state) = (
        fields.word(layout.length),
        fields.half(layout.length + 16) >> layout.kind_shift,
    );
    let (width, is_compact, is_ascii) = ((state & 7) as usize, state & 8 != 0, state & 16 != 0);
    if length > MAX_STRING || !matches!(width, 1 | 2 | 4) {
        return None;
    }
    let start = match (is_compact, is_ascii) {
        (true, true) => address.wrapping_add(layout.ascii_text),
        (true, false) => address.wrapping_add(layout.wide_text),
        // An instance of a subclass of `str`.
        (false, _) => memory.u64(address.wrapping_add(layout.wide_text))?,
    };
    let bytes = memory.bytes(start, length as usize * width)?;
    let number = |unit: &[u8]| unit.iter().rfold(0, |all, &it| all << 8 | u32::from(it));
    let character = |unit| char::from_u32(number(unit)).unwrap_or(char::REPLACEMENT_CHARACTER);
    Some(bytes.chunks(width).map(character).collect())
}
