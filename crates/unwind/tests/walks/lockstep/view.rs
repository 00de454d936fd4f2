//! A live process as the unwinder sees it, with more or less of its files left out.

use std::collections::HashMap;
use std::sync::Arc;

use prec_unwind::{AddressSpace, Arch, Code, FileOffset, Module, Region, Registers, Unwinder};

use super::tracee::{Mapping, Tracee};
use prec_testkit::elf::{CODE, Elf};

/// What a walk has to do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lacking {
    Nothing,
    SectionHeaders,
    ProgramHeaders,
    /// All registers but sp and pc, as for a thread that is asleep.
    Registers,
    /// Call frame information.
    Tables,
    /// Call frame information and symbols.
    TablesAndSymbols,
}

pub struct View {
    pub lacking: Lacking,
    pub unwinder: Unwinder,
    modules: HashMap<String, Option<Arc<Module>>>,
}

pub struct Space<'a> {
    tracee: &'a Tracee,
    lacking: Lacking,
    modules: &'a mut HashMap<String, Option<Arc<Module>>>,
}

impl View {
    pub fn new(lacking: Lacking) -> Self {
        Self {
            lacking,
            unwinder: Unwinder::new(),
            modules: HashMap::new(),
        }
    }

    pub fn parts<'a>(&'a mut self, tracee: &'a Tracee) -> (&'a mut Unwinder, Space<'a>) {
        let space = Space {
            tracee,
            lacking: self.lacking,
            modules: &mut self.modules,
        };
        (&mut self.unwinder, space)
    }

    pub fn registers(&self, all: &Registers) -> Registers {
        if self.lacking != Lacking::Registers {
            return all.clone();
        }
        let mut few = Registers::new(all.arch());
        few.set_pc(all.pc().unwrap());
        few.set_sp(all.sp().unwrap());
        few
    }
}

impl AddressSpace for Space<'_> {
    /// The programs unmap no code.
    fn generation(&self) -> u64 {
        0
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        let tracee = self.tracee;
        let mapping = tracee.code_mapping(address);
        let Mapping(mut start, end, mut offset, name) =
            mapping.or_else(|| tracee.code_mapping(address.wrapping_add(1)))?;
        // The emulator has no vdso, only a bare page that starts with the signal trampoline.
        if name.is_empty() {
            (start, offset) = (start - 4, CODE - 4);
        }
        let module = self.modules.entry(name).or_insert_with_key(|name| {
            let mut buffer = vec![0; (end - start) as usize];
            let mut image = match name.as_str() {
                "" => Elf::new(Arch::Aarch64)
                    .code(tracee.read(start + 4, &mut buffer[..64]))
                    .bytes(),
                "[vdso]" => tracee.read(start, &mut buffer).to_vec(),
                path => std::fs::read(path).ok()?,
            };
            if !name.is_empty() {
                damage(&mut image, self.lacking);
            }
            Module::new(Arc::new(image)).ok().map(Arc::new)
        });
        let offset = FileOffset(offset);
        let elf = |module| Code::Elf { module, offset };
        let code = module.clone().map_or(Code::Missing, elf);
        Some(Region { start, end, code })
    }
}

fn damage(image: &mut [u8], lacking: Lacking) {
    // The fields e_phoff and e_shoff, for each class of file.
    let (program_headers, section_headers) = match image.get(4) {
        Some(1) => (28..32, 32..36),
        _ => (32..40, 40..48),
    };
    let mut replace = |old: &[u8], new: &[u8]| {
        for at in 0..image.len() - old.len() {
            if image[at] == old[0] && image[at..].starts_with(old) {
                image[at..][..new.len()].copy_from_slice(new);
            }
        }
    };
    if matches!(lacking, Lacking::Tables | Lacking::TablesAndSymbols) {
        const PT_GNU_EH_FRAME: u32 = 0x6474_e550;
        replace(&PT_GNU_EH_FRAME.to_le_bytes(), &[0; 4]);
        replace(b".eh_frame\0", b".no");
        replace(b"\x01zR\0", b"\0");
        replace(b".debug_frame\0", b".no");
    }
    match lacking {
        Lacking::SectionHeaders | Lacking::TablesAndSymbols => image[section_headers].fill(0),
        Lacking::ProgramHeaders => image[program_headers].fill(0),
        _ => {}
    }
}
