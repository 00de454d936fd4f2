//! Where in a binary the kernel must put a probe. Errors are phrases for the user.

use std::collections::BTreeSet;
use std::path::Path;

use object::read::elf::{ElfFile, FileHeader, SectionHeader};
use object::{Endianness, Object, ObjectSection, ObjectSegment, ObjectSymbol, SymbolFlags, elf};

use crate::names::{demangle, escape_control_chars};
use crate::{Binary, Finder, Origin};

const USDT_NOTE: u32 = 3;
const MAX_SUGGESTIONS: usize = 8;

/// Offsets in the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    /// Of the instruction.
    pub offset: u64,
    /// Of the counter that tells the program that the probe is on, or 0.
    pub semaphore: u64,
}

fn open(path: &Path) -> Result<Binary, String> {
    Binary::open(path, Origin::Path).map_err(|why| format!("{}: {why}", path.display()))
}

fn parse(binary: &Binary) -> Result<object::File<'_>, String> {
    object::File::parse(binary.bytes()).map_err(|error| format!("malformed ELF file: {error}"))
}

fn offset_of(file: &object::File<'_>, address: u64) -> Option<u64> {
    file.segments().find_map(|segment| {
        let (start, size) = segment.file_range();
        let distance = address.checked_sub(segment.address());
        start.checked_add(distance.filter(|&it| it < size)?)
    })
}

/// The entries of the functions that have this symbol, or this name in a report. There are
/// several for overloads, static functions and the compiler's clones.
pub fn function(path: &Path, name: &str) -> Result<Vec<Site>, String> {
    let binary = open(path)?;
    let (file, debug) = (parse(&binary)?, Finder::new().debug_file(&binary, path));
    let debug = debug.as_ref().map(parse).transpose()?;
    let symbols = (debug.iter().flat_map(|it| it.symbols()))
        .chain(file.symbols())
        .chain(file.dynamic_symbols());
    // Most symbols are ruled out without being demangled.
    let mut words = name.split(|it: char| !it.is_ascii_alphanumeric() && it != '_');
    let word = words
        .rfind(|it| !it.starts_with("operator"))
        .unwrap_or_default();
    let (mut sites, mut near) = (BTreeSet::new(), BTreeSet::new());
    for symbol in symbols.filter(|it| !it.is_undefined()) {
        let (SymbolFlags::Elf { st_info, .. }, Ok(raw)) = (symbol.flags(), symbol.name()) else {
            continue;
        };
        let kind = st_info.st_type();
        if !matches!(kind, elf::STT_FUNC | elf::STT_GNU_IFUNC) || !raw.contains(word) {
            continue;
        }
        // A cold part is jumped to, and a `.part` is called by the function's own entry.
        if raw != name && (raw.contains(".cold") || raw.contains(".part.")) {
            continue;
        }
        let unversioned = raw.split('@').next().unwrap_or(raw);
        let original = prec_util::symbol::without_clone_suffix(unversioned);
        let shown = demangle(original.as_bytes());
        if ![raw, unversioned, original, &shown].contains(&name) {
            let mut words = shown.split(|it: char| !it.is_ascii_alphanumeric());
            if words.any(|it| it.starts_with(word)) || word.contains('_') {
                near.insert(shown);
            }
        } else if kind == elf::STT_GNU_IFUNC {
            return Err(format!(
                "{name} only chooses among versions for different CPUs, once; probe the version that a report shows"
            ));
        } else if let Some(offset) = offset_of(&file, symbol.address()) {
            let semaphore = 0;
            sites.insert(Site { offset, semaphore });
        }
    }
    if !sites.is_empty() {
        return Ok(sites.into_iter().collect());
    }
    let advice = match (
        near.is_empty(),
        file.symbol_table().is_some() || debug.is_some(),
    ) {
        (false, _) => format!("did you mean {}?", listed(near)),
        (true, true) => "it may be in a library, or inlined everywhere".into(),
        (true, false) => "it is stripped, so install its debug package".into(),
    };
    Err(format!(
        "{} has no function {name}; {advice}",
        path.display()
    ))
}

/// The places of the USDT probe `PROVIDER:NAME` or `NAME`, and its whole name.
pub fn usdt(path: &Path, name: &str) -> Result<(String, Vec<Site>), String> {
    let binary = open(path)?;
    let file = parse(&binary)?;
    let notes = match &file {
        object::File::Elf32(elf) => usdt_notes(elf),
        object::File::Elf64(elf) => usdt_notes(elf),
        _ => Vec::new(),
    };
    let is_meant =
        |it: &&Note| it.name == name || it.name.split_once(':').is_some_and(|it| it.1 == name);
    let names = |notes: &mut dyn Iterator<Item = &Note>| -> BTreeSet<_> {
        notes.map(|it| it.name.clone()).collect()
    };
    let (meant, path) = (names(&mut notes.iter().filter(is_meant)), path.display());
    let whole_name = match (meant.first(), meant.len()) {
        (Some(only), 1) => only.clone(),
        (Some(_), _) => return Err(format!("say which: {}", listed(meant))),
        (None, _) if notes.is_empty() => return Err(format!("{path} has no USDT probes")),
        (None, _) => {
            let all = listed(names(&mut notes.iter()));
            return Err(format!("{path} has no probe {name}; it has {all}"));
        }
    };
    // Prelinking moves the code and leaves the notes alone.
    let base = file.section_by_name(".stapsdt.base").map(|it| it.address());
    let site = |note: &Note| {
        let shift = base.map_or(0, |it| it.wrapping_sub(note.base));
        let offset = |address: u64| offset_of(&file, address.wrapping_add(shift));
        let semaphore = match note.semaphore {
            0 => 0,
            address => offset(address).filter(|&it| it <= u32::MAX.into())?,
        };
        let offset = offset(note.address)?;
        Some(Site { offset, semaphore })
    };
    // The linker leaves the notes of code that it has discarded.
    let sites: BTreeSet<_> = (notes.iter().filter(is_meant))
        .filter(|it| it.address != 0)
        .filter_map(site)
        .collect();
    match sites.is_empty() {
        true => Err(format!("the code of {whole_name} is not in {path}")),
        false => Ok((whole_name, sites.into_iter().collect())),
    }
}

struct Note {
    /// With its provider.
    name: String,
    address: u64,
    base: u64,
    semaphore: u64,
}

fn usdt_notes<Elf: FileHeader<Endian = Endianness>>(file: &ElfFile<'_, Elf>) -> Vec<Note> {
    let (endian, word) = (file.endian(), if file.is_64() { 8 } else { 4 });
    let parse = |body: &[u8]| {
        let (addresses, texts) = body.split_at_checked(3 * word)?;
        let number = |bytes: &[u8]| {
            bytes
                .iter()
                .rev()
                .fold(0, |sum, &it| sum << 8 | u64::from(it))
        };
        let mut addresses = addresses.chunks(word).map(number);
        let mut texts = texts.split(|&it| it == 0).map(escape_control_chars);
        Some(Note {
            name: format!("{}:{}", texts.next()?, texts.next()?),
            address: addresses.next()?,
            base: addresses.next()?,
            semaphore: addresses.next()?,
        })
    };
    let sections = file.elf_section_table().iter();
    let notes = sections.filter_map(|it| it.notes(endian, file.data()).ok()?);
    (notes.flat_map(|it| it.map_while(Result::ok)))
        .filter(|it| it.name() == b"stapsdt" && it.n_type(endian).0 == USDT_NOTE)
        .filter_map(|it| parse(it.desc()))
        .collect()
}

fn listed(names: BTreeSet<String>) -> String {
    let more = names.len().saturating_sub(MAX_SUGGESTIONS);
    let mut names: Vec<_> = names.into_iter().collect();
    names.sort_by_key(String::len);
    names.truncate(MAX_SUGGESTIONS);
    match more {
        0 => names.join(", "),
        _ => format!("{} and {more} more", names.join(", ")),
    }
}
