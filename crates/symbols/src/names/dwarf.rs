//! Inlined functions and source lines, and the function bounds in the unwind tables.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use addr2line::{LookupContinuation, LookupResult};
use gimli::{RunTimeEndian, SectionId, UnwindSection};
use object::{Object, ObjectSection};
use rustc_hash::FxHashMap;

use super::Frame;
use super::declaration::Units;
use super::overloads::{Declaration, Identity};
use super::reader::StackLimited;
use super::split::{Absent, SplitFiles};
use super::table::Table;
use super::text::{MAX_NAME, demangle, escape_control_chars};

pub(super) fn is_present(file: &object::File<'_>) -> bool {
    let section = file.section_by_name(".debug_info");
    section.is_some_and(|section| section.file_range().is_some())
}

pub(super) fn endian(file: &object::File<'_>) -> RunTimeEndian {
    match file.is_little_endian() {
        true => RunTimeEndian::Little,
        false => RunTimeEndian::Big,
    }
}

/// The DWARF of one file, decompressed.
pub(super) struct Sections<'a> {
    sections: gimli::DwarfSections<Cow<'a, [u8]>>,
    endian: RunTimeEndian,
}

impl<'a> Sections<'a> {
    pub(super) fn load(file: &object::File<'a>) -> Option<Self> {
        let sections = gimli::DwarfSections::load(|id| section(file, id).ok_or(()));
        Some(Self {
            sections: sections.ok()?,
            endian: endian(file),
        })
    }

    pub(super) fn borrow<'b>(
        &'b self,
        supplement: Option<&'b Sections<'_>>,
    ) -> gimli::Dwarf<StackLimited<'b>> {
        let supplement = supplement.map(|file| &file.sections);
        (self.sections).borrow_with_sup(supplement, |s| StackLimited::new(s, self.endian))
    }
}

fn section<'a>(file: &object::File<'a>, id: SectionId) -> Option<Cow<'a, [u8]>> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    // These are large, and say nothing about functions.
    let unused = matches!(
        id,
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
    );
    let Some(section) = file.section_by_name(id.name()).filter(|_| !unused) else {
        return Some(Cow::Borrowed(&[]));
    };
    section_data(&section)
}

pub(super) fn section_data<'a>(section: &object::Section<'a, '_>) -> Option<Cow<'a, [u8]>> {
    const MAX_RATIO: u64 = 1000;
    let data = section.compressed_data().ok()?;
    (data.uncompressed_size / MAX_RATIO <= data.data.len() as u64)
        .then(|| data.decompress().ok())?
}

/// Demangled, and as it was if it was mangled.
type Name = (String, Option<Arc<[u8]>>);
/// A function's first line, and its whole place if it may need telling apart.
type Start = (Option<u32>, Option<Arc<Declaration>>);

/// Looks addresses up in DWARF, parsing only the units that hold them.
pub(super) struct Lookup<'a> {
    context: addr2line::Context<StackLimited<'a>>,
    /// All of the DWARF, for as long as `context` has only some of its units.
    whole: Option<gimli::Dwarf<StackLimited<'a>>>,
    /// By the address of the mangled name: a hot function is met at many places.
    demangled: FxHashMap<*const u8, Name>,
    /// By the address of the unit and the offset of the entry.
    declared: FxHashMap<(usize, usize), Start>,
    units: Units<'a>,
    split: SplitFiles<'a>,
    symbols: &'a Table<'a>,
    /// The split units that were needed but could not be used.
    pub(super) absent: BTreeMap<PathBuf, Absent>,
}

impl<'a> Lookup<'a> {
    /// Only the `addresses` given here may be looked up.
    pub(super) fn new(
        main: &'a Sections<'_>,
        supplement: Option<&'a Sections<'_>>,
        split: SplitFiles<'a>,
        symbols: &'a Table<'a>,
        addresses: Vec<u64>,
    ) -> Option<Self> {
        let mut pruned = main.borrow(supplement);
        // Without a usable index, every unit stays.
        let _ = hide_other_units(&mut pruned, addresses);
        Some(Self {
            context: addr2line::Context::from_dwarf(pruned).ok()?,
            whole: Some(main.borrow(supplement)),
            demangled: FxHashMap::default(),
            declared: FxHashMap::default(),
            units: Units::new(main.borrow(supplement)),
            split,
            symbols,
            absent: BTreeMap::new(),
        })
    }

    /// The functions at `address`, the outermost first. A name that DWARF lacks is empty.
    pub(super) fn frames(&mut self, address: u64, lines: bool) -> gimli::Result<Vec<Frame>> {
        self.find(address, lines).or_else(|error| {
            // After link-time optimisation, a function's name may be in any other unit.
            self.context = addr2line::Context::from_dwarf(self.whole.take().ok_or(error)?)?;
            self.declared.clear();
            self.find(address, lines)
        })
    }

    fn find(&mut self, address: u64, lines: bool) -> gimli::Result<Vec<Frame>> {
        const MAX_DEPTH: usize = 512;
        let mut frames = Vec::new();
        // addr2line adds one to the address.
        if address == u64::MAX {
            return Ok(frames);
        }
        let mut lookup = self.context.find_frames(address);
        let mut found = loop {
            let (id, continuation) = match lookup {
                LookupResult::Output(found) => break found?,
                LookupResult::Load { load, continuation } => (load.dwo_id, continuation),
            };
            let split = self.units.skeleton(id).and_then(|(dwarf, unit)| {
                match self.split.find(dwarf, &unit, self.symbols) {
                    Ok((split, _)) => return Some(Arc::new(split)),
                    Err(_) if has_inlined_calls(&unit) => None,
                    Err((why, path)) => self.absent.insert(path, why),
                };
                None
            });
            lookup = continuation.resume(split);
        };
        let unit = self.context.find_dwarf_and_unit(address).skip_all_loads();
        while let Some(frame) = found.next()? {
            if frames.len() == MAX_DEPTH {
                return Err(gimli::Error::TooManyIterations);
            }
            let name = frame.function.map(|function| {
                let bytes = function.name.bytes();
                let entry = self.demangled.entry(bytes.as_ptr()).or_insert_with(|| {
                    let name = demangle(bytes);
                    // A plain name in DWARF says nothing of which overload it is.
                    let is_mangled = bytes.starts_with(b"_Z") && bytes.len() <= 2 * MAX_NAME;
                    (name, is_mangled.then(|| bytes.into()))
                });
                entry.clone()
            });
            let declared = unit.zip(frame.dw_die_offset).map(|(unit, offset)| {
                let key = (std::ptr::from_ref(unit.unit).addr(), offset.0);
                let entry = self.declared.entry(key).or_insert_with(|| {
                    let declared = self.units.declared(unit, offset);
                    (declared.line, declared.declaration().map(Arc::new))
                });
                entry.clone()
            });
            let (name, symbol) = name.unwrap_or_default();
            let (start_line, declaration) = declared.unwrap_or_default();
            let location = frame.location.filter(|_| lines);
            frames.push(Frame {
                name,
                file: location
                    .as_ref()
                    .and_then(|at| Some(escape_control_chars(at.file?.as_bytes()))),
                line: location.and_then(|at| at.line),
                start_line: start_line.filter(|_| lines),
                identity: Identity {
                    symbol,
                    unit: None,
                    declaration,
                },
                ..Frame::default()
            });
        }
        frames.reverse();
        Ok(frames)
    }
}

/// With `-fsplit-dwarf-inlining`, a skeleton has its own copy of them.
fn has_inlined_calls(skeleton: &gimli::Unit<StackLimited<'_>>) -> bool {
    let mut entries = skeleton.entries();
    std::iter::from_fn(|| Some(entries.next_dfs().ok()??.tag()))
        .any(|tag| tag == gimli::DW_TAG_inlined_subroutine)
}

/// addr2line reads the tables of every unit at the start, which for libc's thousands takes longer
/// than all lookups. It passes over a unit that has no abbreviations, so those that
/// `.debug_aranges` puts away from `addresses` are given none.
fn hide_other_units(
    dwarf: &mut gimli::Dwarf<StackLimited<'_>>,
    mut addresses: Vec<u64>,
) -> gimli::Result<()> {
    addresses.sort_unstable();
    let mut is_hit = FxHashMap::<_, bool>::default();
    let mut headers = dwarf.debug_aranges.headers();
    while let Some(header) = headers.next()? {
        let mut entries = header.entries();
        while let Some(entry) = entries.next()? {
            let next =
                addresses.get(addresses.partition_point(|&address| address < entry.range().begin));
            *is_hit.entry(header.debug_info_offset()).or_default() |=
                next.is_some_and(|&at| at < entry.range().end);
        }
    }
    // Units may share their abbreviations.
    let mut is_needed = FxHashMap::<_, bool>::default();
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        let is_missed = unit
            .debug_info_offset()
            .and_then(|offset| is_hit.get(&offset))
            == Some(&false);
        *is_needed.entry(unit.debug_abbrev_offset().0).or_default() |= !is_missed;
    }
    let none = Arc::new(gimli::Abbreviations::default());
    for (offset, _) in is_needed.into_iter().filter(|&(_, is_needed)| !is_needed) {
        dwarf
            .abbreviations_cache
            .set::<StackLimited<'_>>(gimli::DebugAbbrevOffset(offset), none.clone());
    }
    Ok(())
}

/// The start of the function around `address`. Even stripped binaries keep this, for exceptions.
pub(super) fn function_start(file: &object::File<'_>, address: u64) -> Option<u64> {
    let header = file.section_by_name(".eh_frame_hdr")?;
    let frames = file.section_by_name(".eh_frame")?;
    let bases = gimli::BaseAddresses::default()
        .set_eh_frame_hdr(header.address())
        .set_eh_frame(frames.address());
    let address_size = if file.is_64() { 8 } else { 4 };
    let header = gimli::EhFrameHdr::new(header.data().ok()?, endian(file));
    let header = header.parse(&bases, address_size).ok()?;
    let mut frames = gimli::EhFrame::new(frames.data().ok()?, endian(file));
    frames.set_address_size(address_size);
    let entry = header
        .table()?
        .lookup(address, &bases)
        .ok()?
        .direct()
        .ok()?;
    let offset = entry.checked_sub(bases.eh_frame.section?)?;
    let offset = gimli::EhFrameOffset(offset.try_into().ok()?);
    let fde = frames
        .fde_from_offset(&bases, offset, gimli::EhFrame::cie_from_offset)
        .ok()?;
    fde.contains(address).then(|| fde.initial_address())
}
