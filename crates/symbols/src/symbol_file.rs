//! Making an ELF file that has only symbols, for code that no binary holds.

use std::io;
use std::ops::Range;

use object::write::elf::{FileHeader, ProgramHeader, SectionHeader, Sym, Writer};
use object::{Endianness, elf};

use crate::BuildId;

/// Function names by address, in the form that perf reads from its build-id cache.
#[derive(Debug)]
pub struct SymbolFile {
    pub(crate) id: BuildId,
    size: u64,
    symbols: Vec<(String, Range<u64>)>,
}

impl SymbolFile {
    /// For a mapping of `size` bytes at offset 0.
    pub fn new(id: BuildId, size: u64) -> Self {
        Self {
            id,
            size,
            symbols: Vec::new(),
        }
    }

    /// Adds a function at these offsets. Its name has no NUL.
    pub fn add(&mut self, name: &str, offsets: Range<u64>) {
        self.symbols.push((name.to_owned(), offsets));
    }

    pub(crate) fn to_bytes(&self) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(&mut bytes).map_err(io::Error::other)?;
        Ok(bytes)
    }

    /// Like a debug file, it has a code section without contents.
    fn write(&self, bytes: &mut Vec<u8>) -> object::write::Result<()> {
        let id = self.id.as_bytes();
        let head = [4, id.len() as u32, elf::NT_GNU_BUILD_ID.0].map(u32::to_ne_bytes);
        let note = [head.as_flattened(), b"GNU\0", id].concat();

        let mut out = Writer::new(Endianness::default(), true, bytes);
        out.reserve_file_header();
        out.reserve_program_headers(1);
        let note_offset = out.reserve(note.len() as u64, 4);
        let names = [".note.gnu.build-id", ".text"].map(|it| out.add_section_name(it.as_bytes()));
        let [_, text] = names.map(|_| out.reserve_section_index());
        let symbol_names: Vec<_> = (self.symbols.iter())
            .map(|(name, _)| {
                out.reserve_symbol_index(Some(text));
                out.add_string(name.as_bytes())
            })
            .collect();
        out.reserve_symtab_section_index();
        out.reserve_symtab();
        out.reserve_strtab_section_index();
        out.reserve_strtab()?;
        out.reserve_shstrtab_section_index();
        out.reserve_shstrtab()?;
        out.reserve_section_headers();

        out.write_file_header(&FileHeader {
            e_type: elf::ET_DYN,
            e_machine: match cfg!(target_arch = "aarch64") {
                true => elf::EM_AARCH64,
                false => elf::EM_X86_64,
            },
            ..FileHeader::default()
        })?;
        out.write_align_program_headers();
        out.write_program_header(&ProgramHeader {
            p_type: elf::PT_LOAD,
            p_flags: elf::PF_R | elf::PF_X,
            p_offset: 0,
            p_vaddr: 0,
            p_paddr: 0,
            p_filesz: 0,
            p_memsz: self.size,
            p_align: 1,
        });
        out.write_align(4);
        out.write(&note);
        out.write_null_symbol();
        for ((_, offsets), name) in self.symbols.iter().zip(symbol_names) {
            out.write_symbol(&Sym {
                section: Some(text.0),
                st_name: out.string_offset(Some(name)),
                st_info: elf::SymbolInfo::new(elf::STB_GLOBAL, elf::STT_FUNC),
                st_value: offsets.start,
                st_size: offsets.end - offsets.start,
                st_other: Default::default(),
                st_shndx: Default::default(),
            });
        }
        out.write_strtab();
        out.write_shstrtab();
        out.write_null_section_header();
        let code = elf::SHF_ALLOC | elf::SHF_EXECINSTR;
        for (name, (sh_type, sh_flags, sh_offset, sh_size)) in names.into_iter().zip([
            (
                elf::SHT_NOTE,
                elf::SectionFlags(0),
                note_offset,
                note.len() as u64,
            ),
            (elf::SHT_NOBITS, code, 0, self.size),
        ]) {
            out.write_section_header(&SectionHeader {
                sh_name: out.section_name_offset(Some(name)),
                sh_type,
                sh_flags,
                sh_offset,
                sh_size,
                sh_addralign: 4,
                ..SectionHeader::default()
            });
        }
        out.write_symtab_section_header(1);
        out.write_strtab_section_header();
        out.write_shstrtab_section_header();
        Ok(())
    }
}
