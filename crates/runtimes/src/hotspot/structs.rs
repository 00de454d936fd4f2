//! `gHotSpotVMStructs` and `gHotSpotVMTypes`, in which a JVM describes its own structures.

use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::object::{Field, Object, as_pointer, c_string, pointer_at};
use crate::{Exports, Memory};

/// The tables have about a thousand entries.
const MAX_ENTRIES: u64 = 1 << 13;
const MAX_ENTRY_SIZE: u64 = 256;
const MAX_OBJECT_SIZE: u64 = 1 << 14;
const PAGE: u64 = 4096;

/// The addresses of the variables that lead to one table, in the library.
struct Table<const COLUMNS: usize> {
    entries: u64,
    stride: u64,
    columns: [u64; COLUMNS],
}

impl<const COLUMNS: usize> Table<COLUMNS> {
    fn find(exports: &Exports<'_>, prefix: &str, columns: [&str; COLUMNS]) -> Option<Self> {
        let address = |suffix: &str| Some(exports.symbol(&format!("{prefix}{suffix}"))?.address);
        let columns = columns
            .iter()
            .map(|it| address(&format!("Entry{it}Offset")));
        Some(Self {
            entries: address("s")?,
            stride: address("EntryArrayStride")?,
            columns: columns.collect::<Option<Vec<_>>>()?.try_into().ok()?,
        })
    }

    /// The entries up to the one whose first column is null.
    fn read(&self, memory: &dyn Memory, bias: u64) -> Option<Vec<[u64; COLUMNS]>> {
        let small = |at: u64| (memory.u64(at.wrapping_add(bias))).filter(|&it| it < MAX_ENTRY_SIZE);
        let first = pointer_at(memory, self.entries.wrapping_add(bias))?;
        let stride = small(self.stride)?;
        let offsets: Option<Vec<_>> = self.columns.iter().map(|&it| small(it)).collect();
        let (offsets, mut rows) = (offsets?, Vec::new());
        for index in 0..MAX_ENTRIES {
            let entry = Object::read(memory, first + index * stride, stride as usize)?;
            let mut row = [0; COLUMNS];
            for (cell, &offset) in row.iter_mut().zip(&offsets) {
                *cell = entry.unsigned(Field::word(offset as usize))?;
            }
            if row[0] == 0 {
                return Some(rows);
            }
            rows.push(row);
        }
        None
    }
}

pub(super) struct Tables {
    fields: Table<5>,
    types: Table<2>,
}

impl Tables {
    pub fn find(exports: &Exports<'_>) -> Option<Self> {
        exports.symbol("gHotSpotVMStructs")?;
        let columns = ["TypeName", "FieldName", "TypeString", "Offset", "Address"];
        Some(Self {
            fields: Table::find(exports, "gHotSpotVMStruct", columns)?,
            types: Table::find(exports, "gHotSpotVMType", ["TypeName", "Size"])?,
        })
    }

    /// The library's constructors fill them in.
    pub fn are_filled(&self, memory: &dyn Memory, bias: u64) -> bool {
        pointer_at(memory, self.types.stride.wrapping_add(bias)).is_some()
    }
}

/// Members are known by names such as `Method::_constMethod`.
#[derive(Default)]
pub(super) struct Structs {
    fields: FxHashMap<String, Field>,
    statics: FxHashMap<String, u64>,
    sizes: FxHashMap<String, usize>,
}

impl Structs {
    pub fn read(tables: &Tables, memory: &dyn Memory, bias: u64) -> Option<Self> {
        let memory = &Pages::new(memory);
        let mut structs = Self::default();
        for [name, size] in tables.types.read(memory, bias)? {
            let name = c_string(memory, name).filter(|_| size < MAX_OBJECT_SIZE);
            structs.sizes.extend(name.map(|it| (it, size as usize)));
        }
        for [class, member, kind, offset, address] in tables.fields.read(memory, bias)? {
            let Some((class, member)) = c_string(memory, class).zip(c_string(memory, member))
            else {
                continue;
            };
            let name = format!("{class}::{member}");
            if let Some(address) = as_pointer(address) {
                structs.statics.insert(name, address);
            } else if offset < MAX_OBJECT_SIZE {
                let size = c_string(memory, kind).map_or(8, |it| size_of_scalar(&it));
                let offset = offset as usize;
                structs.fields.insert(name, Field { offset, size });
            }
        }
        Some(structs)
    }

    /// The JDK's version. Up to 8 HotSpot had numbers of its own.
    pub fn version(&self, memory: &dyn Memory) -> Option<u32> {
        let major = memory.u32(self.address("Abstract_VM_Version::_vm_major_version")?)?;
        Some(match self.address("CodeCache::_heap") {
            Some(_) => major.saturating_sub(17),
            None => major,
        })
    }

    pub fn field(&self, name: &str) -> Option<Field> {
        self.fields.get(name).copied()
    }

    /// For a member that has moved between classes.
    pub fn any_field(&self, names: &[&str]) -> Option<Field> {
        names.iter().find_map(|it| self.field(it))
    }

    /// Of a static member.
    pub fn address(&self, name: &str) -> Option<u64> {
        self.statics.get(name).copied()
    }

    pub fn size(&self, class: &str) -> Option<usize> {
        self.sizes.get(class).copied()
    }
}

fn size_of_scalar(kind: &str) -> usize {
    match kind {
        "bool" | "u1" => 1,
        "u2" | "unsigned short" | "uint16_t" | "int16_t" => 2,
        "int" | "jint" | "u4" | "uint32_t" | "unsigned int" => 4,
        _ => 8,
    }
}

/// Reads whole pages and keeps them, for thousands of small reads in a row.
pub(super) struct Pages<'a> {
    memory: &'a dyn Memory,
    pages: RefCell<FxHashMap<u64, Option<Vec<u8>>>>,
}

impl<'a> Pages<'a> {
    const CAPACITY: usize = 1024;

    pub fn new(memory: &'a dyn Memory) -> Self {
        let pages = RefCell::default();
        Self { memory, pages }
    }
}

impl Memory for Pages<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let (mut pages, mut done) = (self.pages.borrow_mut(), 0);
        if pages.len() > Self::CAPACITY {
            pages.clear();
        }
        while done < buffer.len() {
            let at = address.wrapping_add(done as u64);
            let read = |&start: &u64| self.memory.bytes(start, PAGE as usize);
            let Some(page) = pages.entry(at - at % PAGE).or_insert_with_key(read) else {
                break;
            };
            let rest = &page[(at % PAGE) as usize..];
            let len = rest.len().min(buffer.len() - done);
            buffer[done..done + len].copy_from_slice(&rest[..len]);
            done += len;
        }
        done
    }
}
