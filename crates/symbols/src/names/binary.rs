//! Names the addresses of one binary.

use std::ops::Range;

use object::{Object, ObjectSection, ObjectSegment};

use super::dwarf::{self, Lookup, Sections};
use super::table::{Table, mini_debug_info};
use super::text::demangle;
use super::{Frame, Place, plt};
use crate::{Binary, Finder, Missing, Wanted};

/// How much to find out about each address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Detail {
    /// The functions inlined there.
    pub inlined: bool,
    /// The source file and line.
    pub lines: bool,
    /// The same, except where that needs a vmlinux to be read.
    pub user_lines: bool,
}

/// The best source of names that a binary had.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// It is stripped: only exported functions have names.
    Exports,
    /// A full symbol table.
    Symbols,
    /// DWARF.
    Dwarf,
}

/// The answer of [`Finder::name_offsets`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BinaryNames {
    /// What is at each offset, in the order asked.
    pub places: Vec<Place>,
    /// Where the names came from.
    pub source: Source,
    /// Some DWARF was malformed, so inlined frames or lines are missing.
    pub bad_dwarf: bool,
    /// The binary's [`doubt`](Binary::doubt).
    pub doubt: Option<&'static str>,
}

impl Finder {
    /// Finds a binary and its debug file, and names the code at each of the file offsets `offsets`.
    ///
    /// `mapped` is the range of offsets in its executable mapping. With it, a debug file alone will
    /// do when the binary is gone.
    pub fn name_offsets(
        &self,
        wanted: &Wanted<'_>,
        mapped: Range<u64>,
        offsets: &[u64],
        detail: Detail,
    ) -> Result<BinaryNames, Missing> {
        let binary = match self.find(wanted) {
            Ok(binary) => binary,
            Err(why) => {
                let names = self.name_without_binary(wanted, &mapped, offsets, detail);
                return names.ok_or(why);
            }
        };
        let file = parse(&binary)?;
        let debug = match dwarf::is_present(&file) && file.symbol_table().is_some() {
            true => None,
            false => self.debug_file(&binary, wanted.path),
        };
        let addresses = offsets.iter().map(|&offset| address_of(&file, offset));
        self.name_addresses(&binary, debug.as_ref(), addresses, detail)
    }

    /// A debug file has the binary's addresses but not its offsets. They follow from the mapping,
    /// if that is exactly as long as the one executable segment.
    fn name_without_binary(
        &self,
        wanted: &Wanted<'_>,
        mapped: &Range<u64>,
        offsets: &[u64],
        detail: Detail,
    ) -> Option<BinaryNames> {
        let id = wanted.build_id?;
        let debug = self
            .debug_file_of_build(id)
            .or_else(|| self.download(id, "debuginfo"))?;
        let file = parse(&debug).ok()?;
        let mut code = file.segments().filter(|s| s.permissions().executable());
        let segment = code.next().filter(|_| code.next().is_none())?;
        let start = [4 << 10, 16 << 10, 64 << 10]
            .into_iter()
            .find_map(|page: u64| {
                let start = segment.address() / page * page;
                let end = segment.address().checked_add(segment.size())?;
                let size = end.checked_next_multiple_of(page)? - start;
                (mapped.start.checked_add(size)? == mapped.end).then_some(start)
            })?;
        let address = |offset: &u64| start.checked_add(offset.checked_sub(mapped.start)?);
        self.name_addresses(&debug, None, offsets.iter().map(address), detail)
            .ok()
    }

    pub(super) fn name_addresses(
        &self,
        binary: &Binary,
        debug: Option<&Binary>,
        addresses: impl Iterator<Item = Option<u64>> + Clone,
        detail: Detail,
    ) -> Result<BinaryNames, Missing> {
        let file = parse(binary)?;
        let mini = debug.is_none().then(|| mini_debug_info(&file)).flatten();
        let tables = [
            debug.map(Binary::bytes),
            Some(binary.bytes()),
            mini.as_deref(),
        ];
        let table = Table::new(tables.into_iter().flatten());

        let with_dwarf = (debug.into_iter().chain([binary]))
            .filter_map(|binary| Some((binary, parse(binary).ok()?)))
            .find(|(_, file)| dwarf::is_present(file));
        let lines = detail.lines || detail.user_lines;
        let wants_dwarf = detail.inlined || lines || !table.is_full;
        let used = with_dwarf.as_ref().filter(|_| wants_dwarf);
        let supplement = used.and_then(|(binary, _)| self.supplementary_file(binary));
        let supplement = supplement
            .as_ref()
            .and_then(|binary| Sections::load(&parse(binary).ok()?));
        let sections = used.and_then(|(_, file)| Sections::load(file));
        let lookup = sections.as_ref().and_then(|main| {
            Lookup::new(
                main,
                supplement.as_ref(),
                addresses.clone().flatten().collect(),
            )
        });

        let mut namer = Namer {
            bad_dwarf: used.is_some() && lookup.is_none(),
            file: &file,
            table: &table,
            lookup,
            detail: Detail { lines, ..detail },
        };
        let places = addresses
            .map(|at| at.map_or(Place::UNKNOWN, |at| namer.place(at)))
            .collect();
        if binary.is_damaged() || debug.is_some_and(Binary::is_damaged) {
            return Err(Missing::Unreadable(
                "truncated while it was being read".into(),
            ));
        }
        let source = match (with_dwarf.is_some(), table.is_full) {
            (true, _) => Source::Dwarf,
            (false, true) => Source::Symbols,
            (false, false) => Source::Exports,
        };
        Ok(BinaryNames {
            doubt: binary.doubt(),
            places,
            source,
            bad_dwarf: namer.bad_dwarf,
        })
    }
}

struct Namer<'a> {
    file: &'a object::File<'a>,
    table: &'a Table<'a>,
    lookup: Option<Lookup<'a>>,
    detail: Detail,
    bad_dwarf: bool,
}

impl Namer<'_> {
    fn place(&mut self, address: u64) -> Place {
        let function_start = || dwarf::function_start(self.file, address);
        let symbol = match self.table.find(address) {
            Some((name, true)) => Some(name),
            found => {
                if let Some(name) = plt::name(self.file, self.table, address) {
                    return Place::function(name);
                }
                // A symbol with no size must not name the stripped functions after it.
                let in_later_function = function_start() > self.table.start_before(address);
                found.filter(|_| !in_later_function).map(|(name, _)| name)
            }
        };
        let found = self
            .lookup
            .as_mut()
            .map(|dwarf| dwarf.frames(address, self.detail.lines));
        self.bad_dwarf |= matches!(found, Some(Err(_)));
        let mut frames = found.and_then(Result::ok).unwrap_or_default();
        if frames.is_empty() {
            frames.push(Frame::default());
        }
        if let Some(symbol) = symbol {
            frames[0].name = demangle(symbol);
        }
        if frames[0].name.is_empty() {
            let into_function = function_start().map_or(0, |start| address.saturating_sub(start));
            return Place::Unnamed { into_function };
        }
        frames.truncate(if self.detail.inlined { usize::MAX } else { 1 });
        let count = frames.len();
        frames.retain(|frame| !frame.name.is_empty());
        self.bad_dwarf |= frames.len() != count;
        Place::Named(frames)
    }
}

pub(super) fn parse(binary: &Binary) -> Result<object::File<'_>, Missing> {
    object::File::parse(binary.bytes())
        .map_err(|error| Missing::Unreadable(format!("malformed ELF file: {error}")))
}

/// The address that the binary's own tables use for a file offset.
fn address_of(file: &object::File<'_>, offset: u64) -> Option<u64> {
    let within = |address: u64, (start, size): (u64, u64)| {
        address.checked_add(
            offset
                .checked_sub(start)
                .filter(|&distance| distance < size)?,
        )
    };
    let by_segment = file
        .segments()
        .find_map(|s| within(s.address(), s.file_range()));
    // What `perf inject --jit` writes may have no segments, or one that does not cover its code.
    by_segment.or_else(|| {
        let text = file.section_by_name(".text")?;
        within(text.address(), text.file_range()?)
    })
}
