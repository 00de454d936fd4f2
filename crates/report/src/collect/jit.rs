//! Naming generated code, from the files that runtimes write.
//!
//! A recorded process's files are read at its first sample. A running process is still writing its
//! own, so its addresses are only noted, and are named when the profile is finished.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use prec_symbols::Finder;
use prec_symbols::names::JitNames;
use rustc_hash::FxHashMap;

use super::sites::{Sites, Source};

/// A frame in memory that may hold generated code.
#[derive(Clone, Copy)]
pub(super) struct JitFrame {
    pub pid: i32,
    pub address: u64,
    pub time: u64,
    /// `time` is on the clock that jitdump uses.
    pub is_monotonic: bool,
    /// The memory is a memfd, which may hold an ELF file instead.
    pub is_memfd: bool,
}

#[derive(Default)]
struct Process {
    dump: Option<PathBuf>,
    names: Option<JitNames>,
    /// Its place in [`Jit::pending`].
    pending: Option<usize>,
}

/// The addresses of one running process.
#[derive(Default)]
struct Pending {
    dump: Option<PathBuf>,
    /// By site.
    frames: FxHashMap<u32, PendingFrame>,
}

struct PendingFrame {
    first_seen: u64,
    last: JitFrame,
    /// Its site as a part of a file.
    in_file: Option<u32>,
}

pub(super) struct Jit {
    finder: Finder,
    processes: FxHashMap<i32, Process>,
    /// `None` for a recorded file.
    pending: Option<Vec<Pending>>,
    /// Some address held several functions in turn, and nothing tells when.
    pub is_ambiguous: bool,
    /// Some address of a running process was sampled under more than one name.
    pub moved_while_live: bool,
}

impl Jit {
    pub fn new(finder: Finder, is_live: bool) -> Self {
        Self {
            finder,
            processes: FxHashMap::default(),
            pending: is_live.then(Vec::new),
            is_ambiguous: false,
            moved_while_live: false,
        }
    }

    pub fn is_live(&self) -> bool {
        self.pending.is_some()
    }

    /// The process has mapped its jitdump.
    pub fn saw_dump(&mut self, pid: i32, path: &[u8]) {
        let (process, dump) = (
            self.processes.entry(pid).or_default(),
            OsStr::from_bytes(path),
        );
        if process.dump.as_deref() != Some(dump.as_ref()) {
            *process = Process {
                dump: Some(dump.into()),
                ..Process::default()
            };
        }
    }

    /// Frees what can be read again, since other threads may outlive the first.
    pub fn exited(&mut self, pid: i32) {
        match self.processes.get_mut(&pid) {
            Some(process) if process.dump.is_some() => process.names = None,
            _ => self.forget(pid),
        }
    }

    /// The process has a new address space.
    pub fn forget(&mut self, pid: i32) {
        self.processes.remove(&pid);
    }

    /// The frame's site. `in_file` gives it if the runtime does not know the memfd.
    pub fn site(
        &mut self,
        sites: &mut Sites,
        frame: JitFrame,
        in_file: impl FnOnce(&mut Sites) -> u32,
    ) -> u32 {
        let process = self.processes.entry(frame.pid).or_default();
        let Some(pending) = &mut self.pending else {
            let load = || load(&self.finder, frame, &process.dump);
            let names = process.names.get_or_insert_with(load);
            let site = look_up(names, sites, frame, &mut self.is_ambiguous);
            return site.unwrap_or_else(|| in_file(sites));
        };
        let number = *process.pending.get_or_insert_with(|| {
            pending.push(Pending {
                dump: process.dump.clone(),
                ..Pending::default()
            });
            pending.len() - 1
        });
        let site = sites.add(Source::PendingJit(number), frame.address);
        let known = pending[number].frames.entry(site);
        let new = || PendingFrame {
            first_seen: frame.time,
            last: frame,
            in_file: frame.is_memfd.then(|| in_file(sites)),
        };
        known.or_insert_with(new).last = frame;
        site
    }

    /// Names the addresses of processes that were running.
    pub fn finish(&mut self, sites: &mut Sites) {
        for Pending { dump, frames } in self.pending.take().into_iter().flatten() {
            let ends = |(&site, it): (&u32, &PendingFrame)| {
                [it.first_seen, it.last.time].map(|time| (time, site))
            };
            // Names must be asked for in time order.
            let mut sightings: Vec<_> = frames.iter().flat_map(ends).collect();
            sightings.sort_unstable();
            let (mut names, mut found) = (None, FxHashMap::default());
            for (time, site) in sightings {
                let PendingFrame { last, in_file, .. } = frames[&site];
                let names = names.get_or_insert_with(|| load(&self.finder, last, &dump));
                let frame = JitFrame { time, ..last };
                if let Some(named) =
                    look_up(names, sites, frame, &mut self.is_ambiguous).or(in_file)
                {
                    self.moved_while_live |=
                        found.insert(site, named).is_some_and(|it| it != named);
                    sites.replace(site, named);
                }
            }
        }
    }
}

fn load(finder: &Finder, frame: JitFrame, dump: &Option<PathBuf>) -> JitNames {
    let (pid, dump) = (frame.pid as u32, dump.as_deref());
    JitNames::load(finder, pid, frame.address, dump, frame.is_monotonic)
}

/// `None` for an address in a memfd that the runtime does not describe.
fn look_up(
    names: &mut JitNames,
    sites: &mut Sites,
    frame: JitFrame,
    is_ambiguous: &mut bool,
) -> Option<u32> {
    if let Some(name) = names.name(frame.address, frame.time) {
        let site = sites.add_jit(name);
        *is_ambiguous |= names.is_ambiguous();
        return Some(site);
    }
    let unnamed = Source::UnnamedJit {
        has_file: !names.files().is_empty(),
        malformed_lines: names.malformed_lines(),
    };
    (!frame.is_memfd).then(|| sites.add(unnamed, 0))
}
