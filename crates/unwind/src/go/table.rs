//! `.gopclntab`, the table by which Go's runtime walks its own stacks. Stripping leaves it in.

use std::ops::Range;

use super::module_data::ModuleData;
use super::values::value_at;
use crate::elf::{ElfAddress, Layout, section_by_name};

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
/// The unwinder looks only for the runtime's names, which are short.
const MAX_SHORT_NAME: usize = 64;
const MAX_STRING: usize = 16 << 10;

/// Offsets in a function's record.
const START: usize = 0;
const NAME: usize = 4;
const SP_DELTAS: usize = 16;
const FILES: usize = 20;
const LINES: usize = 24;
const PCDATA_COUNT: usize = 28;
const UNIT: usize = 32;
const START_LINE: usize = 36;
/// Offsets in the record's tail, which follows the start line, or takes its place before Go 1.20.
const ID: usize = 0;
const FLAGS: usize = 1;
const FUNCDATA_COUNT: usize = 3;
const PCDATA: usize = 4;

const PCDATA_INLINED_CALL: usize = 2;
const FUNCDATA_INLINE_TREE: usize = 3;
const ABSENT: usize = u32::MAX as usize;

/// The first release that has a layout.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Version {
    Go118,
    Go120,
}

#[derive(Clone)]
pub(crate) struct Table {
    pub(super) address: ElfAddress,
    pub(super) version: Version,
    /// From the header to the end of its segment.
    range: Range<usize>,
    text: u64,
    functions: usize,
    /// Instruction addresses are stored in units of this many bytes.
    quantum: u8,
    names: usize,
    /// Each compilation unit's files, as offsets from `files`.
    units: usize,
    files: usize,
    values: usize,
    index: usize,
}

pub(crate) struct Function<'a> {
    pub(crate) range: Range<u64>,
    /// At most [`MAX_SHORT_NAME`] bytes of it.
    pub(crate) name: &'a [u8],
    flags: u8,
    record: &'a [u8],
    tail: &'a [u8],
    table: Table,
    image: &'a [u8],
}

pub(super) fn number(bytes: &[u8], offset: usize, size: usize) -> Option<u64> {
    let bytes = bytes.get(offset..)?.get(..size)?.iter();
    Some(bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte)))
}

/// The string at `at`, unless that is in the middle of one.
fn string(strings: &[u8], at: usize) -> Option<&[u8]> {
    let rest = strings.get(at..)?;
    let is_start = at == 0 || strings[at - 1] == 0;
    let mut parts = rest[..rest.len().min(MAX_STRING)].split(|&byte| byte == 0);
    parts.next().filter(|_| is_start)
}

fn offset(bytes: &[u8], at: usize, size: usize) -> Option<usize> {
    number(bytes, at, size)?.try_into().ok()
}

impl Table {
    /// Whether Go's linker made some of the image.
    pub(super) fn is_expected(image: &[u8]) -> bool {
        let names = [".gopclntab", ".data.rel.ro.gopclntab", ".go.buildinfo"];
        (names.iter()).any(|name| section_by_name(image, name).is_some())
    }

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
        let version = match u32::from_le_bytes([a, b, c, d]) {
            _ if word != layout.arch.word() => return None,
            GO_1_18 => Version::Go118,
            GO_1_20 => Version::Go120,
            _ => return None,
        };
        let word = usize::from(word);
        let field = |index| offset(header, 8 + index * word, word).filter(|&n| n < header.len());
        let mut table = Self {
            address,
            version,
            text: number(header, 8 + 2 * word, word)?,
            functions: field(0)?,
            quantum,
            names: field(3)?,
            units: field(4)?,
            files: field(5)?,
            values: field(6)?,
            index: field(7)?,
            range,
        };
        // The records follow the index, so the first one tells the number of functions again.
        let entries = table.entries(image)?;
        let first_record = u32::from_le_bytes(entries.first()?[1]) as usize;
        if first_record.abs_diff(size_of_val(entries)) >= size_of::<u64>() {
            return None;
        }
        let module = ModuleData::find(image, layout, address, table.text_size(image)?);
        table.text = match (table.text, module.map(|it| it.text())) {
            // From Go 1.26 the header leaves the start of the text out. lld leaves it to the loader.
            (0, text) => text?,
            (text, Some(other)) if other != text => return None,
            (text, _) => text,
        };
        layout.is_code(ElfAddress(table.text)).then_some(table)
    }

    /// The table from `offset` on.
    fn part<'a>(&self, image: &'a [u8], offset: usize) -> Option<&'a [u8]> {
        image.get(self.range.clone())?.get(offset..)
    }

    pub(super) fn text_size(&self, image: &[u8]) -> Option<u64> {
        Some(u32::from_le_bytes(self.entries(image)?.last()?[0]).into())
    }

    pub(super) fn name<'a>(&self, image: &'a [u8], offset: usize) -> Option<&'a [u8]> {
        string(self.part(image, self.names)?, offset)
    }

    /// The index: each function's start and the offset of its record, and then the end of the last.
    fn entries<'a>(&self, image: &'a [u8]) -> Option<&'a [[[u8; 4]; 2]]> {
        let (words, _) = self.part(image, self.index)?.as_chunks();
        words.as_chunks().0.get(..=self.functions)
    }

    fn function<'a>(&self, image: &'a [u8], position: usize) -> Option<Function<'a>> {
        let &[[start, record], [end, _]] = self.entries(image)?.get(position..)?.first_chunk()?;
        let address = |offset| self.text.wrapping_add(u32::from_le_bytes(offset).into());
        let records = self.part(image, self.index)?;
        let record = records.get(u32::from_le_bytes(record) as usize..)?;
        if record.get(START..)?.first_chunk() != Some(&start) {
            return None;
        }
        let names = self.part(image, self.names)?;
        let name = names.get(offset(record, NAME, 4)?..)?;
        let name = &name[..name.len().min(MAX_SHORT_NAME)];
        let tail = match self.version {
            Version::Go118 => record.get(START_LINE..)?,
            Version::Go120 => record.get(START_LINE + 4..)?,
        };
        Some(Function {
            range: address(start)..address(end),
            name: name.split(|&byte| byte == 0).next()?,
            flags: *tail.get(FLAGS)?,
            record,
            tail,
            table: self.clone(),
            image,
        })
    }

    pub(super) fn around<'a>(&self, image: &'a [u8], address: u64) -> Option<Function<'a>> {
        let wanted = u32::try_from(address.checked_sub(self.text)?).ok()?;
        let entries = self.entries(image)?;
        let after = entries.partition_point(|&[start, _]| u32::from_le_bytes(start) <= wanted);
        self.function(image, after.checked_sub(1)?)
    }

    /// Whether `address` is between the first function's start and the last one's end.
    pub(super) fn spans(&self, image: &[u8], address: u64) -> bool {
        let first = self.entries(image).and_then(|it| it.first());
        let start = first.map_or(0, |it| u32::from_le_bytes(it[0]).into());
        (start..self.text_size(image).unwrap_or(0)).contains(&address.wrapping_sub(self.text))
    }

    pub(super) fn all<'a>(&self, image: &'a [u8]) -> impl Iterator<Item = Function<'a>> {
        (0..self.functions).filter_map(move |position| self.function(image, position))
    }
}

impl<'a> Function<'a> {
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
        let at = address.checked_sub(self.range.start)?;
        (self.value(offset(self.record, SP_DELTAS, 4)?, at)).filter(|&delta| delta >= 0)
    }

    /// The value that the table at offset `values` has for `at` bytes into the function.
    fn value(&self, values: usize, at: u64) -> Option<i32> {
        let all = self.table.part(self.image, self.table.values)?;
        let values = all.get(values..).filter(|_| values != 0)?;
        value_at(values, self.table.quantum, at)
    }

    pub(super) fn full_name(&self) -> Option<&'a [u8]> {
        self.table.name(self.image, offset(self.record, NAME, 4)?)
    }

    /// Zero, or which of the runtime's special functions it is.
    pub(super) fn id(&self) -> Option<u8> {
        self.tail.get(ID).copied()
    }

    pub(super) fn start_line(&self) -> Option<u32> {
        let line = number(self.record, START_LINE, 4)? as u32;
        (self.table.version != Version::Go118 && line != 0).then_some(line)
    }

    /// Whether the tables mean to give no line at `at`: for padding, and for the C code that Go's
    /// own linker puts into them.
    pub(super) fn is_foreign(&self, at: u64) -> bool {
        let has_frame = self.sp_delta(self.range.start.wrapping_add(at)).is_some();
        let is_padding = self.line(0).is_some() && self.line(at).is_none();
        !has_frame && (is_padding || offset(self.record, LINES, 4) == Some(0))
    }

    pub(super) fn line(&self, at: u64) -> Option<u32> {
        let line = self.value(offset(self.record, LINES, 4)?, at)?;
        line.try_into().ok()
    }

    pub(super) fn file(&self, at: u64) -> Option<&'a [u8]> {
        let in_unit = self.value(offset(self.record, FILES, 4)?, at)?;
        let index = offset(self.record, UNIT, 4)?.checked_add(in_unit.try_into().ok()?)?;
        let units = self.table.part(self.image, self.table.units)?;
        let files = self.table.part(self.image, self.table.files)?;
        string(files, offset(units, index.checked_mul(4)?, 4)?).filter(|it| !it.is_empty())
    }

    /// The index in the inline tree of the innermost call at `at`. It is negative for none.
    pub(super) fn inlined_call(&self, at: u64) -> Option<i32> {
        if offset(self.record, PCDATA_COUNT, 4)? <= PCDATA_INLINED_CALL {
            return Some(-1);
        }
        match offset(self.tail, PCDATA + 4 * PCDATA_INLINED_CALL, 4)? {
            0 => Some(-1),
            values => self.value(values, at),
        }
    }

    /// The offset of its tree of inlined calls from `gofunc`.
    pub(super) fn inline_tree(&self) -> Option<usize> {
        let pcdata_size = offset(self.record, PCDATA_COUNT, 4)?.checked_mul(4)?;
        let funcdata = self.tail.get(PCDATA..)?.get(pcdata_size..)?;
        let has_tree = offset(self.tail, FUNCDATA_COUNT, 1)? > FUNCDATA_INLINE_TREE;
        offset(funcdata, 4 * FUNCDATA_INLINE_TREE, 4).filter(|&at| has_tree && at != ABSENT)
    }
}
