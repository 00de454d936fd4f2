//! Names PLT stubs, which have no symbols.
//!
//! Linkers lay stubs out in many ways, but each jumps through a GOT slot, and the relocation of
//! that slot names the target.

use object::read::elf::{Crel, ElfFile, FileHeader, SectionHeader, Sym};
use object::{Architecture, Endianness, Object, ObjectSection};

use super::table::{Table, string_at};
use super::text::demangle;

/// The name of the stub at `address`, if that is in a PLT.
pub(super) fn name(file: &object::File<'_>, table: &Table<'_>, address: u64) -> Option<String> {
    let (section, code, offset) = [".plt", ".plt.sec", ".plt.got", ".iplt"]
        .into_iter()
        .find_map(|name| {
            let section = file.section_by_name(name)?;
            let offset = usize::try_from(address.checked_sub(section.address())?).ok()?;
            let code = section.data().ok()?;
            (offset < code.len()).then_some((section, code, offset))
        })?;
    let base = section.address();
    let slot = match file.architecture() {
        Architecture::X86_64 | Architecture::I386 => x86_slot(file, code, base, offset),
        Architecture::Aarch64 => arm64_slot(code, base, offset),
        _ => None,
    };
    let target = slot.and_then(|slot| match file {
        object::File::Elf32(file) => target(file, table, slot),
        object::File::Elf64(file) => target(file, table, slot),
        _ => None,
    });
    // What is left is the code that calls the loader.
    Some(target.map_or_else(|| "[plt]".to_owned(), |name| demangle(name) + "@plt"))
}

fn x86_slot(file: &object::File<'_>, code: &[u8], base: u64, offset: usize) -> Option<u64> {
    // Without lazy binding, a stub is a jump and two bytes of padding.
    let is_short =
        code.starts_with(&[0xff]) && matches!(code.get(6..8), Some([0x66, 0x90] | [0xcc, 0xcc]));
    let size = if is_short { 8 } else { 16 };
    let start = offset - offset % size;
    let stub = code.get(start..start + size)?;
    // The jump comes first, or after `endbr`, `bnd`, or mold's `mov $index, %r11d`.
    [0, 1, 4, 5, 6, 10].into_iter().find_map(|at| {
        let [0xff, mode, operand @ ..] = *stub.get(at..)?.first_chunk::<6>()? else {
            return None;
        };
        let from = match (mode, file.is_64()) {
            (0x25, true) => base.wrapping_add((start + at + 6) as u64),
            (0x25, false) => return Some(u32::from_le_bytes(operand).into()),
            (0xa3, false) => {
                let got = file.section_by_name(".got.plt");
                got.or_else(|| file.section_by_name(".got"))?.address()
            }
            _ => return None,
        };
        from.checked_add_signed(i32::from_le_bytes(operand).into())
    })
}

/// A stub is `adrp x16; ldr x17, [x16, #n]; add; br x17`, perhaps with `bti` before it.
fn arm64_slot(code: &[u8], base: u64, offset: usize) -> Option<u64> {
    const BTI_C: u32 = 0xd503_245f;
    let word = |at: usize| Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?));
    let last = (offset & !3) + if word(offset & !3)? == BTI_C { 4 } else { 0 };
    (0..6).find_map(|back| {
        let at = last.checked_sub(4 * back)?;
        let (adrp, ldr) = (word(at)?, word(at + 4)?);
        if adrp & 0x9f00_001f != 0x9000_0010 || ldr & 0xffc0_03ff != 0xf940_0211 {
            return None;
        }
        let pages = (adrp >> 5 & 0x7ffff) << 2 | adrp >> 29 & 3;
        let distance = (i64::from(pages) << 43 >> 31) + i64::from(ldr >> 10 & 0xfff) * 8;
        (base.wrapping_add(at as u64) & !0xfff).checked_add_signed(distance)
    })
}

fn target<'a, Elf: FileHeader<Endian = Endianness>>(
    file: &ElfFile<'a, Elf>,
    table: &Table<'a>,
    slot: u64,
) -> Option<&'a [u8]> {
    let (endian, data, sections) = (file.endian(), file.data(), file.elf_section_table());
    let relocation = [".rela.plt", ".rel.plt", ".rela.dyn", ".rel.dyn"]
        .into_iter()
        .find_map(|name| {
            let (_, section) = sections.section_by_name(endian, name.as_bytes())?;
            let rela = section
                .rela(endian, data)
                .ok()?
                .map_or(&[][..], |(all, _)| all);
            let rel = section
                .rel(endian, data)
                .ok()?
                .map_or(&[][..], |(all, _)| all);
            (rela.iter().map(|r| Crel::from_rela(r, endian, false)))
                .chain(rel.iter().map(|r| Crel::from_rel(r, endian)))
                .find(|relocation| relocation.r_offset == slot)
        })?;
    let Some(index) = relocation.symbol() else {
        // An indirect function of the binary itself: the addend is its resolver.
        return Some(table.find(relocation.r_addend as u64)?.0);
    };
    let symbols = file.elf_dynamic_symbol_table();
    let strings = sections
        .section(symbols.string_section())
        .ok()?
        .data(endian, data)
        .ok()?;
    string_at(strings, symbols.symbol(index).ok()?.st_name(endian))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_instruction_of_an_arm64_stub_leads_to_its_slot() {
        // At 0x5f0: adrp x16, 0x20000; ldr x17, [x16]; add; br. Then the same with #8.
        let words: [u32; 8] = [
            0x9000_0110,
            0xf940_0211,
            0x9100_0210,
            0xd61f_0220,
            0x9000_0110,
            0xf940_0611,
            0x9100_2210,
            0xd61f_0220,
        ];
        let code = words.map(u32::to_le_bytes).concat();
        for offset in (0..32).step_by(4) {
            let slot = if offset < 16 { 0x20000 } else { 0x20008 };
            assert_eq!(arm64_slot(&code, 0x5f0, offset), Some(slot));
        }
    }
}
