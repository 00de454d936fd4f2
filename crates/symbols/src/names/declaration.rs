//! Where a function is declared, which addr2line does not give.

use std::rc::Rc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, DwoId, Unit, UnitHeader, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::overloads::Declaration;
use super::reader::StackLimited;
use super::text::escape_control_chars;

/// An inlined call refers to its function, and that to its declaration in a class. From a lambda
/// to its type is five more.
const MAX_LINKS: usize = 12;

/// What DWARF says of a function. An entry has only what differs from the one that it refers to.
#[derive(Default)]
pub(super) struct Declared<'a> {
    pub(super) line: Option<u32>,
    file: Option<&'a [u8]>,
    column: Option<u64>,
    name: Option<&'a [u8]>,
    is_cpp: bool,
}

impl Declared<'_> {
    /// For the kinds of function that can share a name with another.
    pub(super) fn declaration(&self) -> Option<Declaration> {
        // rustc gives no columns, but names a closure `{closure#0}`.
        let closure = || {
            let name = str::from_utf8(self.name?).ok()?.strip_prefix('{')?;
            name.split_once('#')?.1.split_once('}')?.0.parse().ok()
        };
        let position = match self.is_cpp {
            true => self.column.unwrap_or(0),
            false => closure()?,
        };
        Some(Declaration {
            file: escape_control_chars(self.file?.rsplit(|&b| b == b'/').next()?),
            line: self.line?,
            position,
        })
    }
}

/// The units that other units refer to: in Go, after link-time optimisation, and after `dwz`.
pub(super) struct Units<'a> {
    dwarf: Dwarf<StackLimited<'a>>,
    main: Parsed<'a>,
    supplement: Parsed<'a>,
    skeletons: Option<FxHashMap<DwoId, DebugInfoOffset>>,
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
            skeletons: None,
        }
    }

    /// The skeleton of the split unit `id`, and the DWARF that it is in.
    pub(super) fn skeleton(
        &mut self,
        id: DwoId,
    ) -> Option<(&Dwarf<StackLimited<'a>>, Rc<Unit<StackLimited<'a>>>)> {
        let skeletons = self.skeletons.get_or_insert_with(|| {
            let mut headers = self.dwarf.units();
            let id_of = |header: UnitHeader<_>| match header.type_() {
                gimli::UnitType::Skeleton(id) => Some(id),
                _ => self.dwarf.unit(header).ok()?.dwo_id,
            };
            std::iter::from_fn(|| headers.next().ok()?)
                .filter_map(|header| Some((id_of(header)?, header.debug_info_offset()?)))
                .collect()
        });
        let unit = self.main.around(&self.dwarf, *skeletons.get(&id)?)?;
        Some((&self.dwarf, unit))
    }

    /// For the function, or the inlined call, at `offset` in `unit`.
    pub(super) fn declared(
        &mut self,
        unit: UnitRef<'_, StackLimited<'a>>,
        offset: UnitOffset,
    ) -> Declared<'a> {
        let mut declared = Declared {
            is_cpp: is_cpp(&unit),
            ..Declared::default()
        };
        self.follow(unit, offset, &mut declared);
        declared
    }

    fn follow(
        &mut self,
        first: UnitRef<'_, StackLimited<'a>>,
        mut offset: UnitOffset,
        declared: &mut Declared<'a>,
    ) -> Option<()> {
        let is_split = first.dwarf.file_type == gimli::DwarfFileType::Dwo;
        let (mut other, mut in_supplement) = (None::<Rc<Unit<_>>>, false);
        for _ in 0..MAX_LINKS {
            let unit = other.as_deref().unwrap_or(first.unit);
            let dwarf = match in_supplement {
                true => first.dwarf.sup()?,
                false => first.dwarf,
            };
            let entry = unit.entry(offset).ok()?;
            let number = |name| entry.attr(name)?.udata_value();
            let is_function = matches!(
                entry.tag(),
                gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine
            );
            if is_function || entry.tag() == gimli::DW_TAG_structure_type {
                let name = || {
                    dwarf
                        .attr_string(unit, entry.attr_value(gimli::DW_AT_name)?)
                        .ok()
                };
                let line = || number(gimli::DW_AT_decl_line)?.try_into().ok();
                declared.name = declared.name.or_else(|| Some(name()?.bytes()));
                declared.line = declared.line.or_else(line);
                declared.column = declared.column.or_else(|| number(gimli::DW_AT_decl_column));
                if let (None, Some(index)) = (declared.file, number(gimli::DW_AT_decl_file)) {
                    declared.file = match unit.dwo_id.filter(|_| is_split) {
                        Some(id) => (self.skeleton(id))
                            .and_then(|(dwarf, unit)| file_name(dwarf, &unit, index)),
                        None => file_name(dwarf, unit, index),
                    };
                }
            }
            // g++ gives the place of a lambda only to its type, which `this` points to.
            let to_type = match is_function {
                true => gimli::DW_AT_object_pointer,
                false => gimli::DW_AT_type,
            };
            let link = (entry.attr_value(gimli::DW_AT_abstract_origin))
                .or(entry.attr_value(gimli::DW_AT_specification))
                .or(entry
                    .attr_value(to_type)
                    .filter(|_| declared.line.is_none()))?;
            in_supplement |= matches!(link, AttributeValue::DebugInfoRefSup(_));
            (other, offset) = match link {
                AttributeValue::UnitRef(offset) => (other, offset),
                _ if is_split => return None,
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

fn is_cpp(unit: &Unit<StackLimited<'_>>) -> bool {
    let root = unit.entry(unit.header.root_offset());
    let language = root
        .ok()
        .and_then(|it| it.attr_value(gimli::DW_AT_language));
    matches!(
        language,
        Some(AttributeValue::Language(
            gimli::DW_LANG_C_plus_plus
                | gimli::DW_LANG_C_plus_plus_03
                | gimli::DW_LANG_C_plus_plus_11
                | gimli::DW_LANG_C_plus_plus_14
                | gimli::DW_LANG_C_plus_plus_17
                | gimli::DW_LANG_C_plus_plus_20
        ))
    )
}

fn file_name<'a>(
    dwarf: &Dwarf<StackLimited<'a>>,
    unit: &Unit<StackLimited<'a>>,
    index: u64,
) -> Option<&'a [u8]> {
    let file = unit.line_program.as_ref()?.header().file(index)?;
    Some(dwarf.attr_string(unit, file.path_name()).ok()?.bytes())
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
