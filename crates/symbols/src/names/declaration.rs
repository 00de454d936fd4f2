//! Where a function is declared, which addr2line does not give.

use std::rc::Rc;

use gimli::{AttributeValue, DebugInfoOffset, Dwarf, DwoId, Unit, UnitHeader, UnitOffset, UnitRef};
use rustc_hash::FxHashMap;

use super::overloads::Declaration;
use super::reader::StackLimited;
use super::scopes::Scopes;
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
    linkage_name: Option<&'a [u8]>,
    language: Language,
    /// As [`Scopes::around`] gives them, if the function's names and place may not be enough.
    scopes: Vec<(Option<&'a [u8]>, u64)>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Language {
    Cpp,
    Rust,
    #[default]
    Other,
}

impl Declared<'_> {
    /// For the kinds of function that can share a name with another.
    pub(super) fn declaration(&self) -> Option<Declaration> {
        let names = self.scopes.iter().filter_map(|it| it.0);
        let (scope, position) = match self.language {
            // rustc gives no columns.
            Language::Rust => {
                let own = closure_number(self.name?)?;
                let outer = names.filter_map(closure_number);
                (String::new(), outer.chain([own]).collect())
            }
            _ => {
                let twins = self.scopes.iter().map(|it| it.1).filter(|&it| it != 0);
                let names: Vec<_> = names.map(escape_control_chars).collect();
                let column = self.column.unwrap_or(0);
                (
                    names.join("::"),
                    [column].into_iter().chain(twins).collect(),
                )
            }
        };
        Some(Declaration {
            file: escape_control_chars(self.file?.rsplit(|&b| b == b'/').next()?),
            line: self.line?,
            position,
            scope,
        })
    }

    /// Finding them takes a pass over the unit, which most functions can do without.
    fn needs_scopes(&self) -> bool {
        match (self.language, self.linkage_name) {
            (Language::Cpp, name) => name.is_none(),
            (Language::Rust, Some(name)) => {
                str::from_utf8(name).is_ok_and(|name| name.matches("$closure$").count() > 1)
            }
            _ => false,
        }
    }
}

/// rustc names a closure `{closure#0}`.
fn closure_number(name: &[u8]) -> Option<u64> {
    let name = str::from_utf8(name).ok()?.strip_prefix('{')?;
    name.split_once('#')?.1.split_once('}')?.0.parse().ok()
}

/// The units that other units refer to: in Go, after link-time optimisation, and after `dwz`.
pub(super) struct Units<'a> {
    dwarf: Dwarf<StackLimited<'a>>,
    main: Parsed<'a>,
    supplement: Parsed<'a>,
    skeletons: Option<FxHashMap<DwoId, DebugInfoOffset>>,
    /// By the address of the unit's entries.
    scopes: FxHashMap<*const u8, Scopes>,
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
            scopes: FxHashMap::default(),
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
            language: language(&unit),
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
            let string = |value| Some(dwarf.attr_string(unit, value).ok()?.bytes());
            let is_function = matches!(
                entry.tag(),
                gimli::DW_TAG_subprogram | gimli::DW_TAG_inlined_subroutine
            );
            if is_function || entry.tag() == gimli::DW_TAG_structure_type {
                let text = |name| string(entry.attr_value(name)?);
                let line = || number(gimli::DW_AT_decl_line)?.try_into().ok();
                declared.name = declared.name.or_else(|| text(gimli::DW_AT_name));
                declared.linkage_name =
                    (declared.linkage_name).or_else(|| text(gimli::DW_AT_linkage_name));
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
            let origin = (entry.attr_value(gimli::DW_AT_abstract_origin))
                .or(entry.attr_value(gimli::DW_AT_specification));
            if is_function && origin.is_none() && declared.needs_scopes() {
                let entries = unit.header.range_from(unit.header.root_offset()..).ok()?;
                let scopes = self.scopes.entry(entries.bytes().as_ptr());
                let scopes = scopes.or_insert_with(|| Scopes::read(unit).unwrap_or_default());
                declared.scopes = (scopes.around(unit, offset).into_iter())
                    .map(|(name, twins)| (name.and_then(string), twins))
                    .collect();
            }
            // g++ gives the place of a lambda only to its type, which `this` points to.
            let to_type = match is_function {
                true => gimli::DW_AT_object_pointer,
                false => gimli::DW_AT_type,
            };
            let its_type = entry.attr_value(to_type);
            let link = origin.or(its_type.filter(|_| declared.line.is_none()))?;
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

fn language(unit: &Unit<StackLimited<'_>>) -> Language {
    let root = unit.entry(unit.header.root_offset());
    let language = root
        .ok()
        .and_then(|it| it.attr_value(gimli::DW_AT_language));
    match language {
        Some(AttributeValue::Language(
            gimli::DW_LANG_C_plus_plus
            | gimli::DW_LANG_C_plus_plus_03
            | gimli::DW_LANG_C_plus_plus_11
            | gimli::DW_LANG_C_plus_plus_14
            | gimli::DW_LANG_C_plus_plus_17
            | gimli::DW_LANG_C_plus_plus_20,
        )) => Language::Cpp,
        Some(AttributeValue::Language(gimli::DW_LANG_Rust)) => Language::Rust,
        _ => Language::Other,
    }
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
