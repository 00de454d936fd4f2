//! The text of /proc/kallsyms.

use std::ops::Range;

use rustc_hash::FxHashSet;

use crate::lines::{hex, lines, word};

pub(crate) const PAGE_SIZE: u64 = 4096;

/// A parsed copy of /proc/kallsyms.
pub(crate) struct Kallsyms {
    text: Vec<u8>,
    /// By address, and in the file's order among aliases.
    symbols: Vec<Symbol>,
}

struct Symbol {
    address: u64,
    /// Its letter, in lower case.
    kind: u8,
    name: Range<usize>,
    /// Empty for the kernel itself.
    module: Range<usize>,
}

impl Symbol {
    /// `ADDRESS KIND NAME`, then perhaps `[MODULE]`. The line lies at `start` in the text.
    fn parse((start, mut line): (usize, &[u8])) -> Option<Self> {
        let end = start + line.len();
        let address = hex(word(&mut line))?;
        let &[kind] = word(&mut line) else {
            return None;
        };
        let name_start = end - line.len();
        let name = word(&mut line);
        let module = match line {
            [b'[', .., b']'] => end - line.len() + 1..end - 1,
            _ => 0..0,
        };
        // `$x` and `$d` are Arm's mapping symbols.
        (*name.first()? != b'$').then_some(Self {
            address,
            kind: kind.to_ascii_lowercase(),
            name: name_start..name_start + name.len(),
            module,
        })
    }

    fn is_code(&self) -> bool {
        matches!(self.kind, b't' | b'w')
    }
}

impl Kallsyms {
    pub(crate) fn parse(text: Vec<u8>) -> Self {
        let symbols = lines(&text).filter_map(Symbol::parse);
        let mut symbols: Vec<_> = symbols.filter(|symbol| symbol.address != 0).collect();
        symbols.sort_by_key(|symbol| symbol.address);
        Self { text, symbols }
    }

    /// Whether `text` is of use, unlike the zeros that an ordinary user sees.
    pub(crate) fn has_addresses(text: &[u8]) -> bool {
        let mut symbols = lines(text).filter_map(Symbol::parse);
        symbols.any(|symbol| symbol.address != 0)
    }

    /// Why there are no symbols, if there are none.
    pub(crate) fn why_empty(&self) -> Option<&'static str> {
        self.symbols.is_empty().then(|| {
            match lines(&self.text).any(|line| Symbol::parse(line).is_some()) {
                true => "its addresses are all zero; copy it as root",
                false => {
                    "no line of it reads ADDRESS TYPE NAME; pass a plain copy of /proc/kallsyms, in ASCII or UTF-8"
                }
            }
        })
    }

    pub(crate) fn address_of(&self, name: &str) -> Option<u64> {
        let matches = |s: &&Symbol| s.module.is_empty() && self.text_equals(&s.name, name);
        Some(self.symbols.iter().find(matches)?.address)
    }

    fn text_equals(&self, range: &Range<usize>, text: &str) -> bool {
        self.text[range.clone()].eq_ignore_ascii_case(text.as_bytes())
    }

    /// Tells builds apart, wherever KASLR put them: the sum of the distinct CRC-32s of the kernel's
    /// own functions, each of its distance from `_stext` and its name. Recordings hold this number.
    pub(crate) fn checksum(&self) -> Option<u64> {
        let start = self.address_of("_stext")?;
        let is_counted = |s: &&Symbol| s.kind == b't' && s.module.is_empty() && s.address >= start;
        let mut line = Vec::new();
        let crc = |symbol: &Symbol| {
            line.clear();
            line.extend((symbol.address - start).to_le_bytes());
            line.extend(
                self.text[symbol.name.clone()]
                    .iter()
                    .map(u8::to_ascii_lowercase),
            );
            u64::from(crc32fast::hash(&line))
        };
        let distinct: FxHashSet<_> = self.symbols.iter().filter(is_counted).map(crc).collect();
        Some(distinct.into_iter().sum())
    }

    /// The page where a module's code starts.
    pub(crate) fn base_of(&self, module: &str) -> Option<u64> {
        let is_in_it = |s: &&Symbol| s.is_code() && self.text_equals(&s.module, module);
        Some(self.symbols.iter().find(is_in_it)?.address / PAGE_SIZE * PAGE_SIZE)
    }

    /// The symbol of the function at `address` in `module`, or in the kernel itself if that is empty.
    pub(crate) fn function_at(&self, address: u64, module: &str) -> Option<&[u8]> {
        let (before, after) = self
            .symbols
            .split_at(self.symbols.partition_point(|s| s.address <= address));
        // Symbols have no sizes. Past the kernel's last one lies code that it made at run time.
        let bounded = !module.is_empty() || after.first().is_some_and(|s| s.module.is_empty());
        match before.last() {
            Some(s) if s.is_code() && bounded && self.text_equals(&s.module, module) => {
                Some(&self.text[s.name.clone()])
            }
            _ => None,
        }
    }
}
