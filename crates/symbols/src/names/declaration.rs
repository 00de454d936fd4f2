//! The line at which a function is declared, which addr2line does not give.

use std::rc::Rc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, Unit, UnitHeader, UnitOffset};
use rustc_hash::FxHashMap;

use super::reader::StackLimited;

/// An inlined call refers to its function, and that to its declaration in a class.
const MAX_LINKS: usize = 8;

/// The units that other units refer to: in Go, after link-time optimisation, and after `dwz`.
pub(super) struct Units<'a> {
    dwarf: Dwarf<StackLimited<'a>>,
    main: Parsed<'a>,
    supplement: Parsed<'a>,
}

/// What has been read of one file's units.
#[derive(Default)]
struct Parsed<'a> {
    /// In the order of their offsets.
    headers: Option<Vec<UnitHeader<StackLimited<'a>>>>,
    /// By the index of the header.
    units: FxHashMap<usize, Option<Rc<Unit<StackLimited<'a>>>>>,
}

impl<'a> Units<'a> {
    pub(super) fn new(dwarf: Dwarf<StackLimited<'a>>) -> Self {
        Self {
            dwarf,
            main: Parsed::default(),
            supplement: Parsed::default(),
        }
    }

    /// For the function, or the inlined call, at `offset` in `unit`.
    pub(super) fn start_line(
        &mut self,
        unit: &Unit<StackLimited<'a>>,
        mut offset: UnitOffset,
    ) -> Option<u32> {
        let (mut other, mut in_supplement) = (None, false);
        for _ in 0..MAX_LINKS {
            let entry = other.as_deref().unwrap_or(unit).entry(offset).ok()?;
            if let Some(line) = entry.attr_value(gimli::DW_AT_decl_line) {
                return line.udata_value()?.try_into().ok();
            }
            let origin = entry.attr_value(gimli::DW_AT_abstract_origin);
            let link = origin.or(entry.attr_value(gimli::DW_AT_specification))?;
            in_supplement |= matches!(link, AttributeValue::DebugInfoRefSup(_));
            (other, offset) = match link {
                AttributeValue::UnitRef(offset) => (other, offset),
                AttributeValue::DebugInfoRef(offset) | AttributeValue::DebugInfoRefSup(offset) => {
                    let unit = match in_supplement {
                        true => self.supplement.around(self.dwarf.sup()?, offset)?,
                        false => self.main.around(&self.dwarf, offset)?,
                    };
                    let offset = offset.to_unit_offset(&unit.header)?;
                    (Some(unit), offset)
                }
                _ => return None,
            };
        }
        None
    }
}

impl<'a> Parsed<'a> {
    fn around(
        &mut self,
        dwarf: &Dwarf<StackLimited<'a>>,
        offset: DebugInfoOffset,
    ) -> Option<Rc<Unit<StackLimited<'a>>>> {
        let headers = self.headers.get_or_insert_with(|| {
            let mut headers = dwarf.units();
            std::iter::from_fn(|| headers.next().ok()?).collect()
        });
        let after = headers.partition_point(|it| it.debug_info_offset() <= Some(offset));
        let index = after.checked_sub(1)?;
        let parse = || dwarf.unit(headers[index]).ok().map(Rc::new);
        self.units.entry(index).or_insert_with(parse).clone()
    }
}
