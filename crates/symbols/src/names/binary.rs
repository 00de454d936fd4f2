//! Names the addresses of one binary.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use object::{Object, ObjectSection, ObjectSegment};
use prec_unwind::{GoFrames, GoSymbols};
use rustc_hash::FxHashMap;

use super::cache::Extent;
use super::closures::{RustFunctions, closure_parts};
use super::dwarf::{self, Lookup, Sections};
use super::split::{Absent, SplitFiles, Storage};
use super::table::{Table, mini_debug_info};
use super::text::{demangle, escape_control_chars, may_be_static};
use super::{Frame, Place, go, plt};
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

/// Why the inlined frames of some code are missing, other than malformed DWARF.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Gap {
    /// Some of Go's tables could not be read. In a stripped binary that may cost names too.
    #[error("its Go tables are damaged, or of an unknown version")]
    GoTables,
    /// These `.dwo` files were not found, and no `.dwp` file.
    #[error("its split DWARF was not found ({})", first_of(.0))]
    SplitDwarfNotFound(Vec<PathBuf>),
    /// There is a `.dwp` file, but it has no units for these `.dwo` files.
    #[error("its .dwp file is incomplete or of another build (it lacks {})", first_of(.0))]
    SplitDwarfNotInPackage(Vec<PathBuf>),
    /// What was found for these `.dwo` or `.dwp` files is unreadable or does not match the binary.
    #[error("its split DWARF is damaged or of another build ({})", first_of(.0))]
    SplitDwarfOfOtherBuild(Vec<PathBuf>),
}

fn first_of(paths: &[PathBuf]) -> String {
    let first = paths.first().map(|path| path.as_os_str().as_bytes());
    let first = escape_control_chars(first.unwrap_or_default());
    match paths.len() {
        0 | 1 => first,
        count => format!("{first} and {} more", count - 1),
    }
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
    /// Other reasons for which inlined frames are missing.
    pub gaps: Vec<Gap>,
    /// The binary's [`doubt`](Binary::doubt).
    pub doubt: Option<&'static str>,
    /// When the binary was written.
    #[doc(hidden)]
    pub modified: Option<SystemTime>,
    /// One for each place.
    pub(super) extents: Vec<Extent>,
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
        let look_up = |offsets: &[u64]| self.look_up(wanted, mapped.clone(), offsets, detail);
        match &self.name_cache {
            Some(cache) => cache.names(wanted, offsets, look_up),
            None => look_up(offsets),
        }
    }

    fn look_up(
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
        self.name_addresses(&binary, debug.as_ref(), wanted.path, addresses, detail)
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
        self.name_addresses(
            &debug,
            None,
            wanted.path,
            offsets.iter().map(address),
            detail,
        )
        .ok()
    }

    pub(super) fn name_addresses(
        &self,
        binary: &Binary,
        debug: Option<&Binary>,
        recorded_path: &Path,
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

        let go = GoSymbols::new(binary.bytes());
        let in_go: Vec<_> = (addresses.clone())
            .map(|at| go.as_ref()?.frames(at?))
            .collect();
        let others: Vec<_> = (addresses.clone().zip(&in_go))
            .filter_map(|(at, go)| at.filter(|_| go.is_none()))
            .collect();

        let with_dwarf = (debug.into_iter().chain([binary]))
            .filter_map(|binary| Some((binary, parse(binary).ok()?)))
            .find(|(_, file)| dwarf::is_present(file));
        let lines = detail.lines || detail.user_lines;
        let wants_dwarf = detail.inlined || lines || !table.is_full;
        let used = with_dwarf
            .as_ref()
            .filter(|_| wants_dwarf && !others.is_empty());
        let supplement = used.and_then(|(binary, _)| self.supplementary_file(binary));
        let supplement = supplement
            .as_ref()
            .and_then(|binary| Sections::load(&parse(binary).ok()?));
        let sections = used.and_then(|(_, file)| Sections::load(file));
        let storage = Storage::default();
        let lookup = sections.as_ref().and_then(|main| {
            let split = SplitFiles::new(self, &storage, (binary, debug), recorded_path);
            Lookup::new(main, supplement.as_ref(), split, &table, others.clone())
        });

        let mut namer = Namer {
            bad_dwarf: used.is_some() && lookup.is_none(),
            file: &file,
            table: &table,
            lookup,
            detail: Detail { lines, ..detail },
            demangled: FxHashMap::default(),
            rust_functions: None,
        };
        // DWARF and Go's tables can say something else at the next instruction.
        let is_by_symbol = namer.lookup.is_none() && go.is_none();
        let extent = |at: Option<u64>| table.extent(at.filter(|_| is_by_symbol)?);
        let extents = addresses
            .clone()
            .map(|at| extent(at).unwrap_or_default())
            .collect();
        let places = (addresses.zip(&in_go))
            .map(|found| match found {
                (_, Some(go)) => namer.go_place(go),
                (Some(at), None) => namer.place(at),
                (None, None) => Place::UNKNOWN,
            })
            .collect();
        let absent = namer.lookup.map(|it| it.absent).unwrap_or_default();
        let mut gaps = split_gaps(&absent);
        let is_go_lost = || match &go {
            Some(go) => others.iter().any(|&at| go.has_lost(at)),
            None => GoSymbols::are_expected_in(binary.bytes()),
        };
        let is_go_damaged =
            in_go.iter().flatten().any(|go| go.is_damaged) || with_dwarf.is_none() && is_go_lost();
        gaps.extend(is_go_damaged.then_some(Gap::GoTables));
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
            modified: binary.modified(),
            places,
            extents,
            source,
            bad_dwarf: namer.bad_dwarf,
            gaps,
        })
    }
}

fn split_gaps(absent: &BTreeMap<PathBuf, Absent>) -> Vec<Gap> {
    let paths = |wanted| {
        let matching = absent.iter().filter(|(_, why)| **why == wanted);
        let paths: Vec<_> = matching.map(|(path, _)| path.clone()).collect();
        (!paths.is_empty()).then_some(paths)
    };
    let not_found = paths(Absent::NotFound).map(Gap::SplitDwarfNotFound);
    let not_packed = paths(Absent::NotInPackage).map(Gap::SplitDwarfNotInPackage);
    let other_build = paths(Absent::OtherBuild).map(Gap::SplitDwarfOfOtherBuild);
    let gaps = [not_found, not_packed, other_build];
    gaps.into_iter().flatten().collect()
}

struct Namer<'a> {
    file: &'a object::File<'a>,
    /// By the address of the symbol's name.
    demangled: FxHashMap<*const u8, (String, Arc<[u8]>)>,
    table: &'a Table<'a>,
    rust_functions: Option<RustFunctions<'a>>,
    lookup: Option<Lookup<'a>>,
    detail: Detail,
    bad_dwarf: bool,
}

impl Namer<'_> {
    fn go_place(&self, go: &GoFrames<'_>) -> Place {
        let depth = if self.detail.inlined { usize::MAX } else { 1 };
        let frames = go.frames.iter().take(depth);
        Place::Named(frames.map(|it| go::frame(it, self.detail.lines)).collect())
    }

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
            let entry = self.demangled.entry(symbol.as_ptr());
            let (name, shared) = entry.or_insert_with(|| (demangle(symbol), symbol.into()));
            let frame = &mut frames[0];
            // Where the linker has merged equal functions, DWARF may describe another of them.
            if !symbol.starts_with(b"_Z") && !name.starts_with(&frame.name) {
                frame.identity.declaration = None;
            }
            frame.name.clone_from(name);
            frame.identity.symbol = Some(shared.clone());
            let unit = self.table.unit(address).filter(|_| may_be_static(symbol));
            frame.identity.unit = unit.map(|it| escape_control_chars(it).into());
        }
        for identity in frames.iter_mut().map(|frame| &mut frame.identity) {
            let closure = identity.symbol.as_deref().and_then(closure_parts);
            if let (Some((function, _)), None) = (closure, &identity.declaration) {
                let read = || RustFunctions::new(self.table.names());
                let functions = self.rust_functions.get_or_insert_with(read);
                if !functions.has_one_instance(function) {
                    identity.symbol = None;
                }
            }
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
