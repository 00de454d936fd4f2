//! The runtime's `moduledata`, which has the addresses that the table's header lacks.

use object::{Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget};

use super::table::number;
use crate::elf::{ElfAddress, Layout};

/// The words of it that are read. Each is a pointer, a length or a capacity.
const WORDS: usize = 48;
const MAX_PC: usize = 21;
const TEXT: usize = 22;
/// Where Go 1.18 has `gofunc`. Later versions put more fields before it.
const FIRST_GOFUNC: usize = 38;
/// Other words may happen to hold the table's address.
const MAX_CANDIDATES: usize = 16;

pub(super) struct ModuleData([u64; WORDS]);

impl ModuleData {
    /// It starts with a pointer to `table`, whose functions cover `text_size` bytes.
    pub(super) fn find(
        image: &[u8],
        layout: &Layout,
        table: ElfAddress,
        text_size: u64,
    ) -> Option<Self> {
        let word = usize::from(layout.arch.word());
        let read = |start: u64| {
            let bytes = image.get(layout.range_from(ElfAddress(start))?)?;
            let mut words = [0; WORDS];
            for (index, value) in words.iter_mut().enumerate() {
                *value = number(bytes, index * word, word)?;
            }
            for (address, value) in relocations(image) {
                let index = usize::try_from(address.wrapping_sub(start) / word as u64);
                if let Some(slot) = index.ok().and_then(|index| words.get_mut(index)) {
                    *slot = value;
                }
            }
            // The size differs too if the linker has moved parts of a huge text apart.
            let fits = words[MAX_PC].checked_sub(words[TEXT]) == Some(text_size);
            (fits && layout.is_code(ElfAddress(words[TEXT]))).then_some(Self(words))
        };
        let stored = layout
            .aligned(image, layout.arch.word())
            .filter_map(|(address, bytes)| Some((address.0, number(bytes, 0, word)?)));
        (relocations(image).chain(stored))
            .filter(|&(_, value)| value == table.0)
            .take(MAX_CANDIDATES)
            .find_map(|(address, _)| read(address))
    }

    pub(super) fn text(&self) -> u64 {
        self.0[TEXT]
    }

    /// One of these is `gofunc`, from which the offsets of the functions' data count.
    pub(super) fn gofunc_candidates(&self) -> impl Iterator<Item = ElfAddress> {
        self.0[FIRST_GOFUNC..].iter().copied().map(ElfAddress)
    }
}

/// The addresses that the loader fills, with their values. lld leaves zeros there in the file.
fn relocations(image: &[u8]) -> impl Iterator<Item = (u64, u64)> {
    let file = object::File::parse(image).ok();
    let resolve = |file: &object::File<'_>, (address, relocation): (u64, object::Relocation)| {
        let base = match relocation.target() {
            _ if relocation.has_implicit_addend() => return None,
            RelocationTarget::Symbol(index) => {
                let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
                symbol.address()
            }
            _ => 0,
        };
        Some((address, base.wrapping_add_signed(relocation.addend())))
    };
    // Sections may overlap, so that a crafted file could list its bytes again and again.
    let limit = image.len() / size_of::<u64>();
    file.into_iter().flat_map(move |file| {
        let all = file.dynamic_relocations().into_iter().flatten().take(limit);
        all.filter_map(|it| resolve(&file, it)).collect::<Vec<_>>()
    })
}
