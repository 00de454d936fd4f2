//! `.gopclntab`, the table by which Go's runtime walks its own stacks. Stripping leaves it in.

use std::ops::Range;

use crate::elf::{ElfAddress, Layout, section_by_name};

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
/// The word of the runtime's `moduledata` that holds the start of the text.
const MODULE_TEXT: usize = 22;

pub(crate) struct Table {
    /// From the header to the end of its segment.
    range: Range<usize>,
    text: u64,
    functions: usize,
    /// Instruction addresses are stored in units of this many bytes.
    quantum: u8,
    names: usize,
    values: usize,
    index: usize,
    flags_offset: usize,
}

pub(crate) struct Function<'a> {
    pub(crate) range: Range<u64>,
    pub(crate) name: &'a [u8],
    flags: u8,
    quantum: u8,
    sp_deltas: &'a [u8],
}

fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    let bytes = bytes.get(offset..)?.get(..size)?.iter();
    Some(bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

fn offset(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    number(bytes, at, size)?.try_into().ok()
}

impl Table {
    pub(crate) fn find(image: &[u8], layout: &Layout) -> Option<Self> {
        let section = |name| Some(section_by_name(image, name)?.0);
        let parse = |address| Self::parse(image, layout, address);
        match section(".gopclntab").or_else(|| section(".data.rel.ro.gopclntab")) {
            Some(address) => parse(address),
            // An external linker merges it into other data when it makes a PIE or a library.
            None => {
                section(".go.buildinfo")?;
                let headers = layout
                    .aligned(image, layout.arch.word())
                    .filter(|(_, bytes)| {
                        matches!(bytes, [0xf0 | 0xf1, 0xff, 0xff, 0xff, 0, 0, ..])
                    });
                headers.take(16).find_map(|(address, _)| parse(address))
            }
        }
    }

    fn parse(image: &[u8], layout: &Layout, address: ElfAddress) -> Option<Self> {
        let range = layout.range_from(address)?;
        let header = image.get(range.clone())?;
        let &[a, b, c, d, 0, 0, quantum @ (1 | 4), word] = header.first_chunk()? else {
            return None;
        };
        let flags_offset = match u32::from_le_bytes([a, b, c, d]) {
            _ if word != layout.arch.word() => return None,
            GO_1_18 => 37,
            GO_1_20 => 41,
            _ => return None,
        };
        let word = usize::from(word);
        let field = |index| offset(header, 8 + index * word, word).filter(|&n| n < header.len());
        let is_code = |&text: &u64| layout.is_code(ElfAddress(text));
        // Recent versions leave the start of the text out. The module's data starts with a pointer
        // to this table, and has it too.
        let text = number(header, 8 + 2 * word, word)
            .filter(|text| *text != 0)
            .or_else(|| {
                let pointers = layout
                    .aligned(image, layout.arch.word())
                    .filter(|(_, at)| number(at, 0, word) == Some(address.0));
                let mut texts = pointers.filter_map(|(_, at)| number(at, MODULE_TEXT * word, word));
                texts.find(is_code)
            });
        Some(Self {
            text: text.filter(is_code)?,
            functions: field(0)?,
            quantum,
            names: field(3)?,
            values: field(6)?,
            index: field(7)?,
            flags_offset,
            range,
        })
    }

    /// The index: each function's start and the offset of its record, and then the end of the last.
    fn entries<'a>(&self, image: &'a [u8]) -> Option<&'a [[[u8; 4]; 2]]> {
        let (words, _) = image
            .get(self.range.clone())?
            .get(self.index..)?
            .as_chunks();
        words.as_chunks().0.get(..=self.functions)
    }

    fn function<'a>(&self, image: &'a [u8], position: usize) -> Option<Function<'a>> {
        let bytes = image.get(self.range.clone())?;
        let &[[start, record], [end, _]] = self.entries(image)?.get(position..)?.first_chunk()?;
        let address = |offset| self.text.wrapping_add(u32::from_le_bytes(offset).into());
        let record = bytes
            .get(self.index..)?
            .get(u32::from_le_bytes(record) as usize..)?;
        let name = bytes.get(self.names..)?.get(offset(record, 4, 4)?..)?;
        let sp_deltas = match offset(record, 16, 4)? {
            0 => &[],
            at => bytes.get(self.values..)?.get(at..)?,
        };
        Some(Function {
            range: address(start)..address(end),
            name: name[..name.len().min(64)].split(|&byte| byte == 0).next()?,
            flags: *record.get(self.flags_offset)?,
            quantum: self.quantum,
            sp_deltas,
        })
    }

    pub(super) fn around<'a>(&self, image: &'a [u8], address: u64) -> Option<Function<'a>> {
        let wanted = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let entries = self.entries(image)?;
        let after = entries.partition_point(|&[start, _]| u32::from_le_bytes(start) <= wanted);
        self.function(image, after.checked_sub(1)?)
    }

    pub(super) fn all<'a>(&self, image: &'a [u8]) -> impl Iterator<Item = Function<'a>> {
        (0..self.functions).map_while(move |position| self.function(image, position))
    }
}

impl Function<'_> {
    /// The runtime ends its tracebacks here.
    pub(crate) fn is_top_frame(&self) -> bool {
        self.flags & 1 != 0
    }

    /// It sets sp in ways that [`Self::sp_delta`] does not show.
    pub(crate) fn writes_sp(&self) -> bool {
        self.flags & 2 != 0
    }

    /// How far the stack has grown since the function's entry.
    pub(crate) fn sp_delta(&self, address: u64) -> Option<i32> {
        let mut bytes = self.sp_deltas.iter();
        let mut varint = || {
            let mut value = 0u32;
            for shift in (0..32).step_by(7) {
                let byte = bytes.next()?;
                value |= u32::from(byte & 0x7f) << shift;
                if byte & 0x80 == 0 {
                    return Some(value);
                }
            }
            None
        };
        // Pairs of a zigzag change of value and the distance for which it then holds.
        let (mut value, mut end) = (-1i32, self.range.start);
        while end <= address {
            let change = varint().filter(|&change| change != 0 || end == self.range.start)?;
            let change = (change >> 1).cast_signed() ^ -(change & 1).cast_signed();
            value = value.checked_add(change)?;
            let distance = varint().filter(|&distance| distance != 0)?;
            end = end.checked_add(u64::from(distance) * u64::from(self.quantum))?;
        }
        (value >= 0).then_some(value)
    }
}
