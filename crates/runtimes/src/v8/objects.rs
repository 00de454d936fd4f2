//! Reading V8's objects: tagged values, arrays and strings.

use std::cell::Cell;

use super::layout::Layout;
use crate::Memory;

/// What one sample may read. A script's source and a few thousand functions fit.
const MAX_READS: usize = 1 << 16;
const MAX_BYTES: usize = 160 << 20;
const MAX_ARRAY_BYTES: usize = 4 << 20;
const ARRAY_HEADER: u64 = 16;
const MAP_INSTANCE_TYPE: u64 = 12;
const PAGE_SIZE: u64 = 256 << 10;

/// A pointer to an object of the heap, a small integer, or garbage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Tagged(pub u64);

impl Tagged {
    pub fn at(address: u64) -> Self {
        Self(address | 1)
    }

    /// Of the object, if it can be one. Offsets can be added to it without overflow.
    pub fn address(self) -> Option<u64> {
        (self.0 & 7 == 1 && (PAGE_SIZE..1 << 56).contains(&self.0)).then(|| self.0 - 1)
    }

    /// The small integer, if it is one.
    pub fn signed(self) -> Option<i32> {
        (self.0 as u32 == 0).then_some((self.0 >> 32) as i32)
    }

    /// The same, if it is not negative.
    pub fn unsigned(self) -> Option<u32> {
        self.signed()?.try_into().ok()
    }

    /// What a weak reference refers to.
    pub fn strong(self) -> Self {
        Self(self.0 & !2)
    }
}

/// The first bytes of an object, from one read.
pub(super) struct Fields {
    bytes: [u8; 128],
    len: usize,
    pub instance_type: u16,
}

impl Fields {
    pub fn tagged(&self, offset: u64) -> Option<Tagged> {
        self.get(offset).map(u64::from_le_bytes).map(Tagged)
    }

    pub fn u32(&self, offset: u64) -> Option<u32> {
        self.get(offset).map(u32::from_le_bytes)
    }

    fn get<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        (self.bytes[..self.len].get(offset as usize..)?.first_chunk()).copied()
    }

    fn is_string(&self) -> bool {
        self.instance_type < 0x80
    }
}

/// The heap, for the frames of one sample.
pub(super) struct Objects<'a> {
    memory: &'a dyn Memory,
    pub layout: &'a Layout,
    reads_left: Cell<usize>,
    bytes_left: Cell<usize>,
}

impl Memory for Objects<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let reads = self.reads_left.get().checked_sub(1);
        let Some((reads, bytes)) = reads.zip(self.bytes_left.get().checked_sub(buffer.len()))
        else {
            return 0;
        };
        self.reads_left.set(reads);
        self.bytes_left.set(bytes);
        self.memory.read(address, buffer)
    }
}

impl<'a> Objects<'a> {
    pub fn new(memory: &'a dyn Memory, layout: &'a Layout) -> Self {
        Self {
            memory,
            layout,
            reads_left: Cell::new(MAX_READS),
            bytes_left: Cell::new(MAX_BYTES),
        }
    }

    /// Whether reads may have failed only because there were too many.
    pub fn is_exhausted(&self) -> bool {
        self.reads_left.get() == 0 || self.bytes_left.get() < MAX_ARRAY_BYTES
    }

    pub fn raw(&self) -> &dyn Memory {
        self
    }

    /// One field, of an object whose type is not checked.
    pub fn field(&self, object: Tagged, offset: u64) -> Option<Tagged> {
        self.raw().u64(object.address()? + offset).map(Tagged)
    }

    /// It fails for an object that has been moved, since the first word then says where to.
    pub fn any(&self, object: Tagged) -> Option<Fields> {
        let mut fields = Fields {
            bytes: [0; 128],
            len: 0,
            instance_type: 0,
        };
        fields.len = self.read(object.address()?, &mut fields.bytes);
        let map = fields.tagged(0)?.address()?;
        fields.instance_type = u16::from_le_bytes(self.raw().array(map + MAP_INSTANCE_TYPE)?);
        Some(fields)
    }

    pub fn of_type(&self, object: Tagged, instance_type: u16) -> Option<Fields> {
        (self.any(object)).filter(|it| it.instance_type == instance_type)
    }

    /// The address of the `Heap` that holds an object.
    pub fn heap_of(&self, object: Tagged) -> Option<u64> {
        let mut path = self.layout.version.page_to_heap.iter();
        let page = object.address()? & !(PAGE_SIZE - 1);
        path.try_fold(page, |at, &offset| self.raw().u64(at.checked_add(offset)?))
    }

    /// The contents of a `ByteArray`.
    pub fn bytes(&self, array: Tagged) -> Option<Vec<u8>> {
        self.contents(array, 1)
    }

    /// The elements of a `FixedArray`.
    pub fn elements(&self, array: Tagged) -> Option<Vec<Tagged>> {
        Some(words(&self.contents(array, 8)?).collect())
    }

    fn contents(&self, array: Tagged, element_size: usize) -> Option<Vec<u8>> {
        let len = self.field(array, 8)?.unsigned()? as usize * element_size;
        let start = array.address()? + ARRAY_HEADER;
        (len <= MAX_ARRAY_BYTES).then(|| self.raw().bytes(start, len))?
    }

    /// The start of a string. It is empty for any other value, such as `undefined`.
    pub fn text(&self, value: Tagged) -> Option<String> {
        const MAX_UNITS: u32 = 2048;
        let mut units = Vec::new();
        self.for_each_unit(value, MAX_UNITS, |unit| units.push(unit))?;
        Some(String::from_utf16_lossy(&units))
    }

    /// Gives `visit` up to `limit` UTF-16 units of a string, and none of any other value.
    pub fn for_each_unit(
        &self,
        value: Tagged,
        limit: u32,
        mut visit: impl FnMut(u16),
    ) -> Option<()> {
        const SEQUENTIAL: u16 = 0;
        const CONS: u16 = 1;
        const EXTERNAL: u16 = 2;
        const SLICED: u16 = 3;
        const THIN: u16 = 5;
        const ONE_BYTE: u16 = 8;
        const UNCACHED: u16 = 16;
        const LENGTH: u64 = 12;
        const CHUNK: u32 = 1 << 20;
        if value.signed().is_some() {
            return Some(());
        }
        let Some(whole) = Some(self.any(value)?).filter(Fields::is_string) else {
            return Some(());
        };
        let mut parts = vec![(value, 0..whole.u32(LENGTH)?.min(limit))];
        while let Some((string, range)) = parts.pop() {
            if range.is_empty() {
                continue;
            }
            let fields = self.any(string).filter(Fields::is_string)?;
            if range.end > fields.u32(LENGTH)? {
                return None;
            }
            let (kind, first) = (fields.instance_type, fields.tagged(16)?);
            let data = match kind & 7 {
                SEQUENTIAL => string.address()? + 16,
                EXTERNAL if kind & UNCACHED == 0 => fields.tagged(24)?.0,
                EXTERNAL => self.raw().u64(first.0.checked_add(8)?)?,
                CONS => {
                    let split = self.any(first)?.u32(LENGTH)?;
                    let rest = range.start.saturating_sub(split)..range.end.saturating_sub(split);
                    parts.push((fields.tagged(24)?, rest));
                    parts.push((first, range.start..range.end.min(split)));
                    continue;
                }
                SLICED | THIN => {
                    let skip = match kind & 7 {
                        SLICED => fields.tagged(24)?.unsigned()?,
                        _ => 0,
                    };
                    parts.push((
                        first,
                        range.start.checked_add(skip)?..range.end.checked_add(skip)?,
                    ));
                    continue;
                }
                _ => return None,
            };
            let width = if kind & ONE_BYTE == 0 { 2 } else { 1 };
            for start in range.clone().step_by(CHUNK as usize) {
                let at = data.checked_add(u64::from(start) * width as u64)?;
                let bytes =
                    (self.raw()).bytes(at, (range.end - start).min(CHUNK) as usize * width)?;
                match width {
                    1 => bytes.iter().for_each(|&it| visit(it.into())),
                    _ => (bytes.chunks_exact(2))
                        .for_each(|it| visit(u16::from_le_bytes([it[0], it[1]]))),
                }
            }
        }
        Some(())
    }
}

pub(super) fn words(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Tagged> {
    let word = |it: &[u8]| Some(Tagged(u64::from_le_bytes(*it.first_chunk()?)));
    bytes.chunks_exact(8).filter_map(word)
}
