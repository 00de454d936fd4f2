//! The namespaces, types and functions around an entry of DWARF, which has no links to parents.

use gimli::{AttributeValue, Unit, UnitOffset};
use rustc_hash::FxHashMap;

use super::reader::StackLimited;

const MAX_NESTING: usize = 32;

struct Scope {
    offset: UnitOffset,
    parent: Option<UnitOffset>,
    /// For a type without a name, how many before it have the same parent, line and column.
    twins_before: u64,
}

/// Those of one unit, in the order of their offsets.
#[derive(Default)]
pub(super) struct Scopes(Vec<Scope>);

impl Scopes {
    pub(super) fn read(unit: &Unit<StackLimited<'_>>) -> gimli::Result<Self> {
        let (mut scopes, mut open) = (Vec::new(), Vec::<(isize, UnitOffset)>::new());
        let mut unnamed = FxHashMap::<_, u64>::default();
        let mut entries = unit.entries_raw(None)?;
        while !entries.is_empty() {
            let (offset, depth) = (entries.next_offset(), entries.next_depth());
            let Some(abbreviation) = entries.read_abbreviation()? else {
                continue;
            };
            let attributes = abbreviation.attributes();
            entries.skip_attributes(attributes)?;
            while open.pop_if(|it| it.0 >= depth).is_some() {}
            let is_type = match abbreviation.tag() {
                gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => true,
                gimli::DW_TAG_union_type => true,
                gimli::DW_TAG_namespace | gimli::DW_TAG_subprogram => false,
                _ => continue,
            };
            let parent = open.last().map(|it| it.1);
            let mut twins_before = 0;
            // All that one macro expands to has the macro's place.
            if is_type && !attributes.iter().any(|it| it.name() == gimli::DW_AT_name) {
                let entry = unit.entry(offset)?;
                let place = [gimli::DW_AT_decl_line, gimli::DW_AT_decl_column];
                let place = place.map(|name| entry.attr(name)?.udata_value());
                let count = unnamed.entry((parent, place)).or_default();
                twins_before = std::mem::replace(count, *count + 1);
            }
            open.push((depth, offset));
            scopes.push(Scope {
                offset,
                parent,
                twins_before,
            });
        }
        Ok(Self(scopes))
    }

    fn at(&self, offset: UnitOffset) -> Option<&Scope> {
        let index = self.0.binary_search_by_key(&offset, |it| it.offset);
        self.0.get(index.ok()?)
    }

    /// The name of each scope around `offset` and the count of its earlier twins, the outermost first.
    pub(super) fn around<'a>(
        &self,
        unit: &Unit<StackLimited<'a>>,
        offset: UnitOffset,
    ) -> Vec<(Option<AttributeValue<StackLimited<'a>>>, u64)> {
        let mut found = Vec::new();
        let mut next = self.at(offset).and_then(|it| it.parent);
        for _ in 0..MAX_NESTING {
            let scope = next.and_then(|offset| self.at(offset));
            let Some((scope, Ok(entry))) = scope.map(|it| (it, unit.entry(it.offset))) else {
                break;
            };
            let declaration = (entry.attr_value(gimli::DW_AT_abstract_origin))
                .or(entry.attr_value(gimli::DW_AT_specification));
            next = match declaration {
                Some(AttributeValue::UnitRef(offset)) => Some(offset),
                _ => {
                    found.push((entry.attr_value(gimli::DW_AT_name), scope.twins_before));
                    scope.parent
                }
            };
        }
        found.reverse();
        found
    }
}
