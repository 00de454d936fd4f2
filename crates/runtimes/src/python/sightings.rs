//! Whether the code object at an address now is the one that a sample found there.
//!
//! A sample shows four addresses, and a later reading must show the same. That is enough for code
//! from a source file, which lasts. A loop around `exec` gives one function after another the same
//! four, so such code must also have been there before the sample. `compile` takes any name for a
//! file, so that must exist.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::Capturer;
use super::code::{Code, CodeId, Fields, string};
use super::codes::Codes;
use super::layout::Layout;
use super::locals::Pointers;
use crate::{Memory, Process, Walked};

const MAX_SIGHTINGS: usize = 1 << 16;
/// For how long made code must be found unchanged. Two functions that take turns at one address
/// are unlikely to pass, since it is read at each of its samples meanwhile.
const PROBATION: Duration = Duration::from_millis(100);
/// The same, once another function has had its addresses.
const PROBATION_AFTER_REUSE: Duration = Duration::from_secs(1);
/// A freed object has a null or a link in place of its reference count.
const MAX_REFERENCES: u64 = 1 << 24;

#[derive(Clone)]
struct Sighting {
    id: CodeId,
    code: Arc<Code>,
    /// It is from a source file, or is the program itself.
    lasts: bool,
    /// The times of the samples that it can stand for.
    from: u64,
    until: u64,
    /// It was found to be freed, so `until` stays.
    is_gone: bool,
}

enum Reading {
    Found(CodeId),
    Gone,
    /// As when the process has exited.
    Unreadable,
}

pub(super) struct Sightings {
    layout: Layout,
    pid: i32,
    capturer: Option<Arc<dyn Capturer>>,
    known: Mutex<FxHashMap<Pointers, Sighting>>,
    /// The address of the name of the main program's file, which may be relative or `<string>`.
    main_file: AtomicU64,
}

impl Sightings {
    /// A forked child has its `parent`'s code, and may exit before it can be read.
    pub fn new(layout: Layout, process: &Process, parent: Option<&Self>) -> Self {
        let mut known = parent.map(|it| it.known().clone()).unwrap_or_default();
        known.retain(|_, it| it.lasts && !it.is_gone);
        Self {
            layout,
            pid: process.pid,
            capturer: process.capturer.clone(),
            known: known.into(),
            main_file: parent.map_or(0, |it| it.main_file.load(Relaxed)).into(),
        }
    }

    /// `is_outermost` says that no Python called this code.
    pub fn code(
        &self,
        pointers: Pointers,
        is_outermost: bool,
        codes: &Codes,
        walked: &Walked<'_>,
    ) -> Option<Arc<Code>> {
        let mut known = self.known().get(&pointers).cloned();
        let holds = |it: &Sighting| (it.from..=it.until).contains(&walked.time);
        if !known.as_ref().is_some_and(holds) {
            known = Some(self.look(pointers, known, is_outermost, codes, walked)?);
            let mut all = self.known();
            if all.len() >= MAX_SIGHTINGS {
                all.clear();
            }
            all.extend(known.clone().map(|it| (pointers, it)));
        }
        known.filter(holds).map(|it| it.code)
    }

    fn look(
        &self,
        pointers: Pointers,
        old: Option<Sighting>,
        is_outermost: bool,
        codes: &Codes,
        walked: &Walked<'_>,
    ) -> Option<Sighting> {
        let (memory, now) = (walked.memory, walked.now);
        let (id, old) = match (self.read(pointers, memory), old) {
            (Reading::Found(id), Some(old)) if old.id == id && (old.lasts || !old.is_gone) => {
                return Some(Sighting {
                    until: now,
                    is_gone: false,
                    ..old
                });
            }
            (Reading::Found(id), old) => (id, old),
            (reading, old) => {
                let old = old.filter(|it| !it.is_gone)?;
                let is_gone = matches!(reading, Reading::Gone);
                let is_doubtful = !old.lasts && (is_gone || old.until < old.from);
                let until = if is_doubtful { old.until } else { now };
                return Some(Sighting {
                    until,
                    is_gone,
                    ..old
                });
            }
        };
        let code = codes.get(id, memory)?;
        // An id also changes when the hash of a name is first worked out.
        if let Some(old) = old.as_ref().filter(|it| it.lasts)
            && (old.code.function, &old.code.lines) == (code.function, &code.lines)
        {
            return Some(Sighting {
                id,
                until: now,
                ..old.clone()
            });
        }
        let file = memory.u64(id.address.wrapping_add(self.layout.file))?;
        if is_outermost && self.is_module(id, memory) {
            self.main_file.store(file, Relaxed);
        }
        let lasts = old.is_none()
            && (string(&self.layout, memory, file).is_some_and(|it| self.is_source(&it))
                || file == self.main_file.load(Relaxed));
        // It may have been freed while its names were read.
        matches!(self.read(pointers, memory), Reading::Found(it) if it == id).then(|| Sighting {
            id,
            code,
            lasts,
            from: match old {
                _ if lasts => 0,
                None => now.plus(PROBATION),
                Some(_) => now.plus(PROBATION_AFTER_REUSE),
            },
            until: now,
            is_gone: false,
        })
    }

    fn is_source(&self, file: &str) -> bool {
        let exists = || (self.capturer.as_ref()).is_none_or(|it| !it.lacks_file(self.pid, file));
        (file.starts_with('/') && file.ends_with(".py") && exists()) || file.starts_with("<frozen ")
    }

    fn is_module(&self, id: CodeId, memory: &dyn Memory) -> bool {
        let name = memory.u64(id.address.wrapping_add(self.layout.name));
        name.and_then(|it| string(&self.layout, memory, it))
            .is_some_and(|it| it == "<module>")
    }

    fn read(&self, pointers: Pointers, memory: &dyn Memory) -> Reading {
        let Some(object) = Fields::read(memory, pointers.code, self.layout.code_size()) else {
            return Reading::Unreadable;
        };
        let mut fields = (self.layout.bytecode..).step_by(8).zip(pointers.fields);
        if !(1..MAX_REFERENCES).contains(&object.word(0))
            || fields.any(|(offset, it)| it != 0 && object.word(offset) != it)
        {
            return Reading::Gone;
        }
        CodeId::read(&self.layout, memory, pointers.code)
            .map_or(Reading::Unreadable, Reading::Found)
    }

    fn known(&self) -> MutexGuard<'_, FxHashMap<Pointers, Sighting>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
