//! Tells each process's executable from its libraries.

use std::collections::BTreeMap;

use prec_format::{FileId, Mmap};
use prec_pipeline::mapped::{is_anonymous, is_jitdump};
use rustc_hash::FxHashMap;

use crate::intern::Interner;
use crate::profile::{Entry, Thread};

const MAX_COMM: usize = 15;

/// A path, and the file there.
pub(super) type Program = (Vec<u8>, FileId);

#[derive(Default)]
pub(super) struct Programs {
    programs: Interner<Program>,
    by_pid: FxHashMap<u32, u32>,
    /// By the name that the kernel gives its processes.
    by_name: FxHashMap<Vec<u8>, u32>,
}

impl Programs {
    /// The kernel maps the executable before any other code, and /proc lists it first as a rule.
    pub(super) fn map(&mut self, mmap: &Mmap<'_>) {
        let path = mmap.path;
        let is_file = path.starts_with(b"/") && !is_anonymous(path) && !is_jitdump(path);
        if mmap.is_executable() && is_file && !is_library(path) {
            self.by_pid.entry(mmap.pid as u32).or_insert_with(|| {
                let program = self.programs.intern((path.to_vec(), mmap.file));
                let name = file_name(path).iter().take(MAX_COMM).copied().collect();
                self.by_name.insert(name, program);
                program
            });
        }
    }

    /// The process `pid` has called exec, or is a new one.
    pub(super) fn forget(&mut self, pid: i32) {
        self.by_pid.remove(&(pid as u32));
    }

    /// The program whose processes have the most weight.
    pub(super) fn heaviest(
        &self,
        threads: &Interner<Thread>,
        entries: &[Entry],
    ) -> Option<&Program> {
        let mut weights = BTreeMap::<u32, u128>::new();
        for entry in entries {
            let thread = &threads[entry.thread];
            // A child that has not called exec has no mappings on record, only its parent's name.
            let program = self
                .by_pid
                .get(&thread.pid)
                .or_else(|| self.by_name.get(thread.process.as_bytes()));
            if let Some(&program) = program {
                *weights.entry(program).or_default() += u128::from(entry.weight);
            }
        }
        let (program, _) = weights.into_iter().max_by_key(|&(_, weight)| weight)?;
        Some(&self.programs[program])
    }
}

fn file_name(path: &[u8]) -> &[u8] {
    let path = path.strip_suffix(b" (deleted)").unwrap_or(path);
    path.rsplit(|&byte| byte == b'/').next().unwrap_or(path)
}

/// `libc.so.6` or `plugin.so`.
fn is_library(path: &[u8]) -> bool {
    let mut parts = file_name(path).split(|&byte| byte == b'.');
    parts.any(|part| part == b"so")
}
