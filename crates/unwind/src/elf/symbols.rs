//! Where functions start and end, by a file's symbol tables.

use std::ops::Range;

use object::{Object, ObjectSymbol, SymbolKind};

use super::ElfAddress;

/// The sized functions of a file, sorted.
pub(crate) struct Functions(Vec<(u64, u64)>);

impl Functions {
    pub(crate) fn read(image: &[u8]) -> Self {
        let Ok(file) = object::File::parse(image) else {
            return Self(Vec::new());
        };
        let mut list: Vec<_> = (file.symbols().chain(file.dynamic_symbols()))
            .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())
            .map(|symbol| (symbol.address(), symbol.size()))
            .filter(|&(_, size)| size > 0)
            .collect();
        list.sort_unstable();
        list.dedup();
        Self(list)
    }

    pub(crate) fn around(&self, address: ElfAddress) -> Option<Range<u64>> {
        let after = self.0.partition_point(|&(start, _)| start <= address.0);
        let (start, size) = self.0[after.checked_sub(1)?];
        (address.0 - start < size).then(|| start..start.saturating_add(size))
    }
}
