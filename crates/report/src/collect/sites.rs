//! Turns the addresses of a sample into places in binaries, while the mappings of its time are known.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;

use prec_format::{FileId, Mmap, misc};
use prec_pipeline::mapped::{is_anonymous, is_jitdump, is_memfd};
use prec_symbols::names::JitNames;
use prec_symbols::{BuildId, Finder};
use rustc_hash::FxHashMap;

use super::kernel::KernelSpace;
use super::programs::Programs;
use crate::intern::Interner;

pub(super) type Tasks = prec_pipeline::Tasks<Rc<Mapped>>;

/// What a mapping's record says about its file.
pub(super) struct Mapped {
    pub(super) path: Vec<u8>,
    pub(super) file: FileId,
}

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
    sources: Interner<Source>,
    sites: Interner<Site>,
    jit_names: Interner<String>,
    /// When each file that is known only by its inode was first mapped.
    first_mapped: FxHashMap<FileId, u64>,
}

impl Sites {
    pub(super) fn all(&self) -> &indexmap::set::Slice<Site> {
        self.sites.values()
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

    fn add(&mut self, source: Source, offset: u64) -> u32 {
        let source = self.sources.intern(source);
        self.sites.intern(Site { source, offset })
    }
}

#[derive(Default)]
struct Process {
    /// The sites of addresses in files, until the next change of mappings.
    known: FxHashMap<u64, u32>,
    dump: Option<PathBuf>,
    jit: Option<JitNames>,
}

pub(super) struct Locator<'a> {
    finder: &'a Finder,
    pub(super) sites: Sites,
    pub(super) kernel: KernelSpace,
    pub(super) programs: Programs,
    known_in_kernel: FxHashMap<u64, u32>,
    processes: FxHashMap<i32, Process>,
    /// Some JIT address held several functions in turn, and nothing tells when.
    pub(super) ambiguous_jit: bool,
}

impl<'a> Locator<'a> {
    pub(super) fn new(finder: &'a Finder) -> Self {
        Self {
            finder,
            sites: Sites::default(),
            kernel: KernelSpace::default(),
            programs: Programs::default(),
            known_in_kernel: FxHashMap::default(),
            processes: FxHashMap::default(),
            ambiguous_jit: false,
        }
    }

    pub(super) fn kernel_mut(&mut self) -> &mut KernelSpace {
        self.known_in_kernel.clear();
        &mut self.kernel
    }

    pub(super) fn map(&mut self, mmap: &Mmap<'_>) {
        match mmap.misc & misc::MODE_MASK {
            misc::KERNEL => return self.kernel_mut().map(mmap),
            misc::GUEST_KERNEL | misc::GUEST_USER => return,
            _ => {}
        }
        self.programs.map(mmap);
        if let FileId::Inode { .. } = mmap.file {
            let first = self.sites.first_mapped.entry(mmap.file);
            first.or_insert(mmap.trailer.time);
        }
        let process = self.processes.entry(mmap.pid).or_default();
        process.known.clear();
        if is_jitdump(mmap.path) {
            let dump = Some(PathBuf::from(OsStr::from_bytes(mmap.path)));
            if process.dump != dump {
                (process.dump, process.jit) = (dump, None);
            }
        }
    }

    /// Frees what can be worked out again, since other threads may outlive the first.
    pub(super) fn exited(&mut self, pid: i32) {
        let dump = self.processes.remove(&pid).and_then(|process| process.dump);
        if dump.is_some() {
            self.processes.insert(
                pid,
                Process {
                    dump,
                    ..Process::default()
                },
            );
        }
    }

    /// The process has a new address space.
    pub(super) fn forget(&mut self, pid: i32) {
        self.processes.remove(&pid);
        self.programs.forget(pid);
    }

    pub(super) fn nowhere(&mut self, name: &'static str) -> u32 {
        self.sites.add(Source::Nowhere(name), 0)
    }

    pub(super) fn in_kernel(&mut self, address: u64) -> u32 {
        let site = self.known_in_kernel.entry(address);
        *site.or_insert_with(|| self.sites.add(self.kernel.source(address).clone(), address))
    }

    /// `monotonic` says that `time` is on the clock that jitdump uses.
    pub(super) fn in_process(
        &mut self,
        tasks: &Tasks,
        pid: i32,
        address: u64,
        time: u64,
        monotonic: bool,
    ) -> u32 {
        let process = self.processes.entry(pid).or_default();
        if let Some(&site) = process.known.get(&address) {
            return site;
        }
        let Some(mapping) = tasks.space(pid).and_then(|space| space.find(address)) else {
            return self.nowhere("[unknown]");
        };
        if is_anonymous(&mapping.backing.path) || is_memfd(&mapping.backing.path) {
            let load = || {
                JitNames::load(
                    self.finder,
                    pid as u32,
                    address,
                    process.dump.as_deref(),
                    monotonic,
                )
            };
            let jit = process.jit.get_or_insert_with(load);
            if let Some(name) = jit.name(address, time) {
                let number = self.sites.jit_names.intern(name.to_owned());
                self.ambiguous_jit |= jit.is_ambiguous();
                return self.sites.add(Source::Jit, number.into());
            }
            // A memfd that the runtime does not describe may hold an ELF file.
            let (has_file, malformed_lines) = (!jit.files().is_empty(), jit.malformed_lines());
            if is_anonymous(&mapping.backing.path) {
                return self.sites.add(
                    Source::UnnamedJit {
                        has_file,
                        malformed_lines,
                    },
                    0,
                );
            }
        }
        let source = Source::File {
            path: mapping.backing.path.to_vec(),
            id: mapping.backing.file,
            mapped: mapping.offset..mapping.offset.saturating_add(mapping.end - mapping.start),
            is_low: mapping.start <= u32::MAX.into(),
        };
        let site = self.sites.add(
            source,
            (address - mapping.start).wrapping_add(mapping.offset),
        );
        process.known.insert(address, site);
        site
    }
}
