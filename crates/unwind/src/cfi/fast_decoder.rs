//! Decodes the few instructions that compilers write, about twice as fast as gimli does.
//!
//! A long function has hundreds of them, and running them is most of the cost of a new address.

use gimli::{
    CallFrameInstruction as Instruction, FrameDescriptionEntry, Register, UnwindExpression,
    UnwindSection,
};

use super::Slice;

/// Anything else is left to gimli.
pub(super) struct Unsupported;

pub(super) struct Decoder<'a>(&'a [u8]);

impl<'a> Decoder<'a> {
    /// `None` unless the entry has the usual layout: four words, and then its augmentation.
    pub(super) fn new<S: UnwindSection<Slice<'a>>>(
        section: &S,
        fde: &FrameDescriptionEntry<Slice<'a>>,
    ) -> Option<Self> {
        let encoding = fde.cie().fde_address_encoding()?;
        let (offset, length) = (fde.offset(), fde.entry_len().checked_add(4)?);
        let entry = UnwindExpression { offset, length }.get(section).ok()?;
        let (words, rest) = entry.0.slice().split_first_chunk::<16>()?;
        if encoding.format() != gimli::DW_EH_PE_sdata4 || words[..4] == [0xff; 4] {
            return None;
        }
        let mut decoder = Self(rest);
        let augmentation = decoder.number().ok()?;
        decoder.0.get(augmentation.into()..).map(Self)
    }

    #[inline(always)]
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Unsupported> {
        let (&bytes, rest) = self.0.split_first_chunk().ok_or(Unsupported)?;
        self.0 = rest;
        Ok(bytes)
    }

    /// An unsigned LEB128 number of one or two bytes.
    #[inline(always)]
    fn number(&mut self) -> Result<u16, Unsupported> {
        let [low] = self.bytes()?;
        let [high] = if low < 0x80 { [0] } else { self.bytes()? };
        let number = u16::from(high) << 7 | u16::from(low & 0x7f);
        if high < 0x80 {
            Ok(number)
        } else {
            Err(Unsupported)
        }
    }

    #[inline(always)]
    pub(super) fn next(&mut self) -> Result<Option<Instruction<usize>>, Unsupported> {
        let Ok([code]) = self.bytes() else {
            return Ok(None);
        };
        let (operand, advance) = (code & 0x3f, |delta| Instruction::AdvanceLoc { delta });
        let register = Register(operand.into());
        Ok(Some(match gimli::DwCfa(code) {
            gimli::DwCfa(0x40..0x80) => advance(operand.into()),
            gimli::DwCfa(0x80..0xc0) => Instruction::Offset {
                register,
                factored_offset: self.number()?.into(),
            },
            gimli::DwCfa(0xc0..) => Instruction::Restore { register },
            gimli::DW_CFA_nop => Instruction::Nop,
            gimli::DW_CFA_advance_loc1 => advance(u8::from_le_bytes(self.bytes()?).into()),
            gimli::DW_CFA_advance_loc2 => advance(u16::from_le_bytes(self.bytes()?).into()),
            gimli::DW_CFA_remember_state => Instruction::RememberState,
            gimli::DW_CFA_restore_state => Instruction::RestoreState,
            gimli::DW_CFA_def_cfa => Instruction::DefCfa {
                register: Register(self.number()?),
                offset: self.number()?.into(),
            },
            gimli::DW_CFA_def_cfa_register => Instruction::DefCfaRegister {
                register: Register(self.number()?),
            },
            gimli::DW_CFA_def_cfa_offset => Instruction::DefCfaOffset {
                offset: self.number()?.into(),
            },
            _ => return Err(Unsupported),
        }))
    }
}

#[cfg(test)]
mod tests {
    use gimli::{BaseAddresses, CieOrFde, EhFrame, LittleEndian};
    use object::{Object, ObjectSection};

    use super::*;

    #[test]
    fn it_agrees_with_gimli_on_every_entry_of_this_program() {
        let image = std::fs::read(std::env::current_exe().unwrap()).unwrap();
        let elf = object::File::parse(&image[..]).unwrap();
        let table = elf.section_by_name(".eh_frame").unwrap();
        let section = EhFrame::new(table.data().unwrap(), LittleEndian);
        let bases = BaseAddresses::default().set_eh_frame(table.address());
        let (mut entries, mut compared) = (section.entries(&bases), 0);
        while let Some(entry) = entries.next().unwrap() {
            let CieOrFde::Fde(partial) = entry else {
                continue;
            };
            let fde = partial.parse(EhFrame::cie_from_offset).unwrap();
            let mut ours = Decoder::new(&section, &fde).unwrap();
            let mut theirs = fde.instructions(&section, &bases);
            while let Ok(instruction) = ours.next() {
                assert_eq!(instruction, theirs.next().unwrap());
                compared += 1;
                if instruction.is_none() {
                    break;
                }
            }
        }
        assert!(compared > 10_000, "only {compared}");
    }
}
