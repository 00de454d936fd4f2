//! Split DWARF: the `.dwo` file of each unit, or a `.dwp` package of them all.
//!
//! The binary keeps a skeleton of each unit, with its lines and addresses. A unit is taken only if
//! it has the skeleton's id.

use std::borrow::Cow;
use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, DwarfPackage, DwarfSections, DwoId, Reader, SectionId, Unit};
use object::{Object, ObjectSection};
use rustc_hash::FxHashMap;
use typed_arena::Arena;

use super::binary::parse;
use super::dwarf::{Sections, endian, is_present, section_data};
use super::reader::StackLimited;
use super::table::Table;
use crate::open::{under, without_deleted};
use crate::{Binary, Finder, Missing, Origin};

/// Where an archive keeps the files, by their ids, since the recorded paths may be anything.
const ARCHIVED: &str = "/.dwo";
const MAX_DECOMPRESSED: u64 = 4 << 30;

/// Keeps the files for as long as the DWARF that is read from them.
#[derive(Default)]
pub(super) struct Storage {
    files: Arena<Binary>,
    decompressed: Arena<Vec<u8>>,
    decompressed_bytes: Cell<u64>,
}

/// What a binary says of one split unit.
struct Skeleton<'a> {
    id: DwoId,
    /// The compiler's working directory.
    directory: &'a Path,
    name: &'a Path,
}

/// Why a unit was not found.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Absent {
    NotFound,
    NotInPackage,
    /// Or damaged.
    OtherBuild,
}

/// Finds the split units of one binary.
pub(super) struct SplitFiles<'a> {
    finder: &'a Finder,
    storage: &'a Storage,
    /// The paths by which the binary and its debug file are known, the one under symfs first.
    owners: Vec<PathBuf>,
    /// Where an archive keeps the binary's package.
    archived_package: PathBuf,
    packages: Option<Vec<(&'a Binary, DwarfPackage<StackLimited<'a>>)>>,
    /// A package that is there but cannot be read.
    damaged_package: Option<PathBuf>,
    /// By canonical path, since any number of skeletons may name one file.
    objects: FxHashMap<PathBuf, Result<SplitObject<'a>, Absent>>,
}

/// A `.dwo` file.
struct SplitObject<'a> {
    file: &'a Binary,
    sections: DwarfSections<StackLimited<'a>>,
    /// `.debug_info` from each unit on, since addr2line reads the first.
    units: FxHashMap<DwoId, StackLimited<'a>>,
}

impl<'a> SplitObject<'a> {
    fn unit(&self, id: DwoId, parent: &Dwarf<StackLimited<'a>>) -> Option<Dwarf<StackLimited<'a>>> {
        let mut split = self.sections.borrow(|section| *section);
        split.debug_info = (*self.units.get(&id)?).into();
        split.make_dwo(parent);
        Some(split)
    }
}

impl<'a> Skeleton<'a> {
    fn of(dwarf: &Dwarf<StackLimited<'a>>, unit: &Unit<StackLimited<'a>>) -> Option<Self> {
        let path = |text: StackLimited<'a>| Path::new(OsStr::from_bytes(text.bytes()));
        let name = unit.dwo_name().ok().flatten();
        let name = name.and_then(|name| dwarf.attr_string(unit, name).ok());
        Some(Self {
            id: unit.dwo_id?,
            directory: unit.comp_dir.map_or(Path::new(""), path),
            name: name.map_or(Path::new(""), path),
        })
    }

    fn path(&self) -> PathBuf {
        self.directory.join(self.name)
    }

    fn archived(&self) -> PathBuf {
        format!("{ARCHIVED}/{:016x}.dwo", self.id.0).into()
    }
}

impl<'a> SplitFiles<'a> {
    /// `debug` is the debug file of `binary`, which was mapped as `recorded`.
    pub(super) fn new(
        finder: &'a Finder,
        storage: &'a Storage,
        (binary, debug): (&Binary, Option<&Binary>),
        recorded: &Path,
    ) -> Self {
        let recorded = without_deleted(recorded);
        let mut owners = Vec::from_iter(finder.symfs().map(|root| under(root, recorded)));
        owners.extend([binary.path(), recorded].map(Path::to_owned));
        owners.extend(debug.map(|debug| debug.path().to_owned()));
        owners.extend(finder.debug_dirs().iter().map(|dir| under(dir, recorded)));
        owners.dedup();
        Self {
            finder,
            storage,
            owners,
            archived_package: match binary.build_id() {
                Some(id) => format!("{ARCHIVED}/{id}.dwp").into(),
                None => package_of(recorded),
            },
            packages: None,
            damaged_package: None,
            objects: FxHashMap::default(),
        }
    }

    /// The DWARF of the unit that `unit` of `parent` is the skeleton of, and the file that has it.
    /// An error comes with the file that is at fault.
    pub(super) fn find(
        &mut self,
        parent: &Dwarf<StackLimited<'a>>,
        unit: &Unit<StackLimited<'a>>,
        symbols: &Table<'_>,
    ) -> Result<(Dwarf<StackLimited<'a>>, &'a Binary), (Absent, PathBuf)> {
        let skeleton = Skeleton::of(parent, unit).ok_or((Absent::NotFound, PathBuf::new()))?;
        let storage = self.storage;
        let mut why = Absent::NotFound;
        let fits = |split: &Dwarf<StackLimited<'a>>| fits(split, unit, symbols) == Ok(true);
        for (file, package) in self.packages() {
            match package.find_cu(skeleton.id, parent) {
                Ok(Some(split)) if fits(&split) => return Ok((split, file)),
                Ok(None) => why = why.max(Absent::NotInPackage),
                _ => why = Absent::OtherBuild,
            }
        }
        let paths = self.paths(&skeleton).into_iter();
        for path in paths.filter_map(|path| path.canonicalize().ok()) {
            let entry = self.objects.entry(path);
            let load = |path: &PathBuf| storage.object(open(path)?).ok_or(Absent::OtherBuild);
            let object = match entry.or_insert_with_key(load) {
                Ok(object) => object,
                Err(absent) => {
                    why = why.max(*absent);
                    continue;
                }
            };
            match object.unit(skeleton.id, parent) {
                Some(split) if fits(&split) => return Ok((split, object.file)),
                _ => why = Absent::OtherBuild,
            }
        }
        Err(match (why, &self.damaged_package) {
            (Absent::NotFound, Some(package)) => (Absent::OtherBuild, package.clone()),
            _ => (why, skeleton.path()),
        })
    }

    fn packages(&mut self) -> &[(&'a Binary, DwarfPackage<StackLimited<'a>>)] {
        self.packages.get_or_insert_with(|| {
            let symfs = self.finder.symfs();
            let archived = symfs.map(|root| under(root, &self.archived_package));
            let beside = self.owners.iter().map(|owner| package_of(owner));
            let load = |path: &Path| {
                let file = &*self.storage.files.alloc(open(path)?);
                Ok((file, self.storage.package(file).ok_or(Absent::OtherBuild)?))
            };
            let mut packages = Vec::new();
            for path in archived.into_iter().chain(beside) {
                match load(&path) {
                    Ok(package) => packages.push(package),
                    Err(Absent::OtherBuild) => drop(self.damaged_package.get_or_insert(path)),
                    Err(_) => {}
                }
            }
            packages
        })
    }

    fn paths(&self, skeleton: &Skeleton<'_>) -> Vec<PathBuf> {
        let (built, mut paths) = (skeleton.path(), Vec::new());
        if let Some(root) = self.finder.symfs() {
            paths.extend([under(root, &skeleton.archived()), under(root, &built)]);
        }
        paths.extend(built.is_absolute().then(|| built.clone()));
        // The build directory was moved, or its name was mapped away.
        for directory in self.owners.iter().filter_map(|owner| owner.parent()) {
            paths.push(directory.join(skeleton.name));
            paths.extend(built.file_name().map(|name| directory.join(name)));
        }
        paths
    }
}

fn open(path: &Path) -> Result<Binary, Absent> {
    Binary::open(path, Origin::DebugDirectory).map_err(|why| match why {
        Missing::NotElf => Absent::OtherBuild,
        _ => Absent::NotFound,
    })
}

fn package_of(binary: &Path) -> PathBuf {
    let mut path = binary.as_os_str().to_owned();
    path.push(".dwp");
    path.into()
}

/// gcc's id covers the declarations but not the code, so it survives a change to a function's body.
/// The functions of such a unit have other sizes than their symbols. clang's id covers no lines,
/// so it survives a new comment. A function below that is then declared after its opening brace.
fn fits<'a>(
    split: &Dwarf<StackLimited<'a>>,
    skeleton: &Unit<StackLimited<'a>>,
    symbols: &Table<'_>,
) -> gimli::Result<bool> {
    let Some(header) = split.units().next()? else {
        return Ok(false);
    };
    let mut unit = split.unit(header)?;
    unit.copy_relocated_attributes(skeleton);
    let producer = (unit.entry(unit.header.root_offset())?).attr_value(gimli::DW_AT_producer);
    let producer = producer.and_then(|it| split.attr_string(&unit, it).ok());
    let is_clang =
        producer.is_some_and(|it| String::from_utf8_lossy(it.bytes()).contains("clang version"));
    let braces = is_clang.then(|| opening_braces(skeleton, symbols));
    let mut entries = unit.entries();
    while let Some(entry) = entries.next_dfs()? {
        if entry.tag() != gimli::DW_TAG_subprogram {
            continue;
        }
        // The linker's mark for a function that it dropped can make a range overflow.
        let Ok(mut ranges) = split.die_ranges(&unit, entry) else {
            continue;
        };
        while let Ok(Some(range)) = ranges.next() {
            if symbols
                .end_of(range.begin)
                .is_some_and(|end| end != range.end)
            {
                return Ok(false);
            }
        }
        let number = |name| entry.attr(name)?.udata_value();
        let is_declared_late = || {
            let start = split.attr_address(&unit, entry.attr_value(gimli::DW_AT_low_pc)?);
            let place = (start.ok()??, number(gimli::DW_AT_decl_file)?);
            Some(number(gimli::DW_AT_decl_line)? > *braces.as_ref()?.get(&place)?)
        };
        if is_declared_late() == Some(true) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The line of each function's opening brace, by its address and file. clang gives it to the prologue.
fn opening_braces(
    skeleton: &Unit<StackLimited<'_>>,
    symbols: &Table<'_>,
) -> FxHashMap<(u64, u64), u64> {
    let mut lines = FxHashMap::<_, u64>::default();
    let Some(mut rows) = skeleton.line_program.clone().map(|it| it.rows()) else {
        return lines;
    };
    while let Ok(Some((_, row))) = rows.next_row() {
        let is_prologue = !row.prologue_end() && !row.end_sequence();
        if let Some(line) = row.line().filter(|_| is_prologue)
            && symbols.end_of(row.address()).is_some()
        {
            // Functions that the linker has merged have one address.
            let last = lines.entry((row.address(), row.file_index())).or_default();
            *last = line.get().max(*last);
        }
    }
    lines
}

impl Storage {
    /// Every section of that kind. Type units may each have their own.
    fn sections<'a>(
        &'a self,
        file: &object::File<'a>,
        id: SectionId,
    ) -> impl Iterator<Item = StackLimited<'a>> {
        let name = id.dwo_name();
        let named = (file.sections()).filter(move |it| name.is_some() && it.name().ok() == name);
        named.filter_map(|section| {
            // Sections may overlap, so a small file could have any number of large ones.
            if self.decompressed_bytes.get() > MAX_DECOMPRESSED {
                return None;
            }
            let bytes = match section_data(&section)? {
                Cow::Borrowed(bytes) => bytes,
                Cow::Owned(bytes) => {
                    let total = self.decompressed_bytes.get() + bytes.len() as u64;
                    self.decompressed_bytes.set(total);
                    self.decompressed.alloc(bytes)
                }
            };
            Some(StackLimited::new(bytes, endian(file)))
        })
    }

    fn section<'a>(&'a self, file: &object::File<'a>, id: SectionId) -> StackLimited<'a> {
        let empty = StackLimited::new(&[], endian(file));
        self.sections(file, id).next().unwrap_or(empty)
    }

    fn package<'a>(&'a self, file: &'a Binary) -> Option<DwarfPackage<StackLimited<'a>>> {
        let file = parse(file).ok()?;
        let load = |id| Ok::<_, gimli::Error>(self.section(&file, id));
        DwarfPackage::load(load, StackLimited::new(&[], endian(&file))).ok()
    }

    fn object(&self, file: Binary) -> Option<SplitObject<'_>> {
        let file = &*self.files.alloc(file);
        let elf = parse(file).ok()?;
        let load = |id| match id {
            SectionId::DebugInfo => Ok::<_, ()>(StackLimited::new(&[], endian(&elf))),
            _ => Ok(self.section(&elf, id)),
        };
        let sections = DwarfSections::load(load).ok()?;
        let (mut dwarf, mut units) = (sections.borrow(|section| *section), FxHashMap::default());
        dwarf.file_type = gimli::DwarfFileType::Dwo;
        for info in self.sections(&elf, SectionId::DebugInfo) {
            dwarf.debug_info = info.into();
            let mut headers = dwarf.units();
            while let Ok(Some(header)) = headers.next() {
                let mut rest = info;
                rest.skip(header.debug_info_offset()?.0).ok()?;
                let id = dwarf.unit(header).ok().and_then(|unit| unit.dwo_id);
                units.extend(id.map(|id| (id, rest)));
            }
        }
        Some(SplitObject {
            file,
            sections,
            units,
        })
    }
}

impl Finder {
    /// Passes each `.dwo` and `.dwp` file of `binary` to `visit`, with a path at which it would be
    /// found under a symfs directory. Returns the recorded paths of those that were not found.
    ///
    /// `debug` is the [debug file](Self::debug_file) of `binary`, which was mapped as `recorded_path`.
    pub fn split_dwarf_files<E>(
        &self,
        binary: &Binary,
        debug: Option<&Binary>,
        recorded_path: &Path,
        mut visit: impl FnMut(&Path, &Binary) -> Result<(), E>,
    ) -> Result<Vec<PathBuf>, E> {
        let files = || debug.into_iter().chain([binary]);
        let file = files().filter_map(|it| parse(it).ok()).find(is_present);
        // Split units keep their addresses there. This spares most binaries the decompression.
        let file = file.filter(|file| file.section_by_name(".debug_addr").is_some());
        let Some(sections) = file.as_ref().and_then(Sections::load) else {
            return Ok(Vec::new());
        };
        let symbols = Table::new(files().map(Binary::bytes));
        let (storage, dwarf) = (Storage::default(), sections.borrow(None));
        let mut split = SplitFiles::new(self, &storage, (binary, debug), recorded_path);
        let (mut headers, mut missing, mut has_package) = (dwarf.units(), Vec::new(), false);
        while let Ok(Some(header)) = headers.next() {
            let Ok(unit) = dwarf.unit(header) else {
                continue;
            };
            let Some(skeleton) = Skeleton::of(&dwarf, &unit) else {
                continue;
            };
            let Ok((_, file)) = split.find(&dwarf, &unit, &symbols) else {
                missing.push(skeleton.path());
                continue;
            };
            if !split.packages().iter().any(|it| std::ptr::eq(it.0, file)) {
                visit(&skeleton.archived(), file)?;
            } else if !std::mem::replace(&mut has_package, true) {
                visit(&split.archived_package, file)?;
            }
        }
        Ok(missing)
    }
}
