//! Inlined functions and source lines, and the function bounds in the unwind tables.

use std::borrow::Cow;
use std::sync::Arc;

use gimli::{RunTimeEndian, SectionId, UnwindSection};
use object::{Object, ObjectSection};
use rustc_hash::FxHashMap;

use super::Frame;
use super::reader::StackLimited;
use super::start_line::Units;
use super::text::{demangle, escape_control_chars};

pub(super) fn is_present(file: &object::File<'_>) -> bool {
    let section = file.section_by_name(".debug_info");
    section.is_some_and(|section| section.file_range().is_some())
}

fn endian(file: &object::File<'_>) -> RunTimeEndian {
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
}

fn section<'a>(file: &object::File<'a>, id: SectionId) -> Option<Cow<'a, [u8]>> {
    use SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugNames, DebugTypes};
    const MAX_RATIO: u64 = 1000;
    // These are large, and say nothing about functions.
    let unused = matches!(
        id,
        DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
    );
    let Some(section) = file.section_by_name(id.name()).filter(|_| !unused) else {
        return Some(Cow::Borrowed(&[]));
    };
    let data = section.compressed_data().ok()?;
    (data.uncompressed_size / MAX_RATIO <= data.data.len() as u64)
        .then(|| data.decompress().ok())?
}

/// Looks addresses up in DWARF, parsing only the units that hold them.
pub(super) struct Lookup<'a> {
    context: addr2line::Context<StackLimited<'a>>,
    /// All of the DWARF, for as long as `context` has only some of its units.
    whole: Option<gimli::Dwarf<StackLimited<'a>>>,
    /// By the address of the mangled name: a hot function is met at many places.
    demangled: FxHashMap<*const u8, String>,
    units: Units<'a>,
}

impl<'a> Lookup<'a> {
    /// Only the `addresses` given here may be looked up.
    pub(super) fn new(
        main: &'a Sections<'_>,
        supplement: Option<&'a Sections<'_>>,
        addresses: Vec<u64>,
    ) -> Option<Self> {
        let supplement = supplement.map(|file| &file.sections);
        let borrow = || {
            main.sections
                .borrow_with_sup(supplement, |s| StackLimited::new(s, main.endian))
        };
        let mut pruned = borrow();
        // Without a usable index, every unit stays.
        let _ = hide_other_units(&mut pruned, addresses);
        Some(Self {
            context: addr2line::Context::from_dwarf(pruned).ok()?,
            whole: Some(borrow()),
            demangled: FxHashMap::default(),
            units: Units::new(borrow()),
        })
    }

    /// The functions at `address`, the outermost first. A name that DWARF lacks is empty.
    pub(super) fn frames(&mut self, address: u64, lines: bool) -> gimli::Result<Vec<Frame>> {
        self.find(address, lines).or_else(|error| {
            // After link-time optimisation, a function's name may be in any other unit.
            self.context = addr2line::Context::from_dwarf(self.whole.take().ok_or(error)?)?;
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
        let unit = lines.then(|| self.context.find_dwarf_and_unit(address).skip_all_loads());
        let mut found = self.context.find_frames(address).skip_all_loads()?;
        while let Some(frame) = found.next()? {
            if frames.len() == MAX_DEPTH {
                return Err(gimli::Error::TooManyIterations);
            }
            let name = frame.function.map(|function| {
                let entry = self.demangled.entry(function.name.bytes().as_ptr());
                entry
                    .or_insert_with(|| demangle(function.name.bytes()))
                    .clone()
            });
            let location = frame.location.filter(|_| lines);
            frames.push(Frame {
                name: name.unwrap_or_default(),
                file: location
                    .as_ref()
                    .and_then(|at| Some(escape_control_chars(at.file?.as_bytes()))),
                line: location.and_then(|at| at.line),
                start_line: (unit.flatten().zip(frame.dw_die_offset))
                    .and_then(|(unit, offset)| self.units.start_line(unit.unit, offset)),
            });
        }
        frames.reverse();
        Ok(frames)
    }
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
