//! The distinct places that were sampled, each as an offset in some code.

use std::ops::Range;

use prec_format::{FileId, Language};
use prec_symbols::BuildId;
use rustc_hash::FxHashMap;

use super::named::NamedFunctions;
use crate::intern::Interner;

/// Where some code comes from, which also says what a [`Site`]'s offset means.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Source {
    /// The offset is in the file.
    File {
        path: Vec<u8>,
        id: FileId,
        /// The offsets that were mapped.
        mapped: Range<u64>,
        /// It lay in the first 4 GiB, which tells the vdso of 32-bit processes from the other.
        is_low: bool,
    },
    /// The offset is an address, here and in a module.
    Kernel,
    Module {
        path: Vec<u8>,
        build_id: Option<BuildId>,
        range: Range<u64>,
    },
    /// A BPF program or a trampoline, with its name.
    KernelMade(String),
    /// The offset is the number of a name.
    Jit,
    UnnamedJit {
        has_file: bool,
        malformed_lines: u64,
    },
    /// Generated code of a running process, by its number. The offset is an address.
    PendingJit(usize),
    /// The offset is the address of a [`NamedFrame`](prec_format::NamedFrame).
    Runtime(Language),
    /// No mapping is known. It holds what to show instead.
    Nowhere(&'static str),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Site {
    pub(super) source: u32,
    pub(super) offset: u64,
}

/// Every distinct place that was sampled.
#[derive(Default)]
pub(super) struct Sites {
    pub(super) functions: NamedFunctions,
    sources: Interner<Source>,
    sites: Interner<Site>,
    jit_names: Interner<String>,
    /// What the sites of [`Source::PendingJit`] turned out to be.
    replaced: FxHashMap<u32, Site>,
    /// When each file that is known only by its inode was first mapped.
    first_mapped: FxHashMap<FileId, u64>,
}

impl Sites {
    pub(super) fn len(&self) -> usize {
        self.sites.values().len()
    }

    pub(super) fn get(&self, number: u32) -> Site {
        *self.replaced.get(&number).unwrap_or(&self.sites[number])
    }

    pub(super) fn source(&self, number: u32) -> &Source {
        &self.sources[number]
    }

    pub(super) fn jit_name(&self, offset: u64) -> &str {
        &self.jit_names[offset as u32]
    }

    pub(super) fn first_mapped(&self, file: &FileId) -> Option<u64> {
        self.first_mapped.get(file).copied()
    }

    pub(super) fn saw_mapping(&mut self, file: FileId, time: u64) {
        if let FileId::Inode { .. } = file {
            self.first_mapped.entry(file).or_insert(time);
        }
    }

    pub(super) fn add(&mut self, source: Source, offset: u64) -> u32 {
        let source = self.sources.intern(source);
        self.sites.intern(Site { source, offset })
    }

    pub(super) fn add_jit(&mut self, name: &str) -> u32 {
        let number = self.jit_names.intern(name.to_owned());
        self.add(Source::Jit, number.into())
    }

    /// From now on, site `number` stands for site `by`.
    pub(super) fn replace(&mut self, number: u32, by: u32) {
        self.replaced.insert(number, self.sites[by]);
    }
}
