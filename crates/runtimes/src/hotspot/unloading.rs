//! Tells when classes were unloaded, after which their memory may hold others.

use std::sync::{Arc, Mutex, OnceLock};

use rustc_hash::FxHashMap;

use super::object::{Field, Object, c_string, pointer_at};
use super::structs::Pages;
use super::vm::{View, get_or_read, lock};

const COUNTER: &str = "java.cls.unloadedClasses";
/// A JVM has a few hundred.
const MAX_COUNTERS: i32 = 4096;
/// Each lambda may have a loader of its own.
const MAX_LOADERS: usize = 1 << 14;
/// How many classes a loader may have added since its witness.
const MAX_NEW_CLASSES: usize = 4096;

#[derive(Default)]
pub(super) struct Unloading {
    /// `None` under `-XX:-UsePerfData`.
    counter: OnceLock<Option<u64>>,
    last: Mutex<Unloaded>,
    by_loader: Mutex<FxHashMap<u64, Witness>>,
}

/// A class that tells its loader from a later one at the same address.
#[derive(Clone)]
struct Witness {
    class: u64,
    name: Arc<str>,
    /// When the loader was first and last known to be there.
    since: u64,
    until: u64,
}

/// A reading of the JVM's count of unloaded classes.
#[derive(Clone, Copy, Default)]
pub(super) struct Unloaded {
    pub count: Option<u64>,
    read_at: u64,
    /// When the count was last seen to have changed. Later samples come after that unloading.
    pub changed_by: u64,
    /// An agent may redefine a class. That frees its methods, and no counter tells.
    can_redefine: bool,
    /// The JVM has exited, and may have unloaded classes since this reading.
    pub is_stale: bool,
}

impl Unloaded {
    /// Whether no method is freed while the count stands still.
    pub fn counts_all(self) -> bool {
        self.count.is_some() && !self.can_redefine && !self.is_stale
    }
}

impl View<'_> {
    /// A reading from no earlier than the sample, or else a stale one.
    pub fn unloaded(self) -> Unloaded {
        let last = *lock(&self.vm.unloading.last);
        match self.when.sampled <= last.read_at {
            true => last,
            false => self.unloaded_now(),
        }
    }

    pub fn unloaded_now(self) -> Unloaded {
        let unloading = &self.vm.unloading;
        let counter = get_or_read(&unloading.counter, || Some(self.find_counter()));
        let counter = counter.copied().flatten();
        let any_word = self.vm.layout.call_stub_return;
        let Some(word) = self.memory.u64(counter.unwrap_or(any_word)) else {
            return Unloaded {
                is_stale: true,
                ..*lock(&unloading.last)
            };
        };
        let count = counter.map(|_| word);
        let flag = self.vm.layout.can_redefine;
        let can_redefine = flag.is_none_or(|it| self.memory.array(it) == Some([1]));
        let mut last = lock(&unloading.last);
        last.can_redefine |= can_redefine;
        if count > last.count {
            if last.count.is_some() {
                last.changed_by = last.changed_by.max(self.when.now);
            }
            last.count = count;
        }
        last.read_at = last.read_at.max(self.when.now);
        *last
    }

    /// Classes are unloaded only with their loader, so those of one that lives on stay in place.
    pub fn loader_alive_since(self, loader: u64, changed_by: u64) -> u64 {
        let by_loader = &self.vm.unloading.by_loader;
        let known = lock(by_loader).get(&loader).cloned();
        if let Some(known) = known.as_ref().filter(|it| it.until >= changed_by) {
            return known.since;
        }
        let Some(witness) = self.read_witness(loader, known) else {
            return self.when.now;
        };
        let (mut by_loader, since) = (lock(by_loader), witness.since);
        if by_loader.len() >= MAX_LOADERS {
            by_loader.clear();
        }
        by_loader.insert(loader, witness);
        since
    }

    /// Freed memory keeps its contents, so the `old` witness must still be in the loader's list.
    fn read_witness(self, loader: u64, old: Option<Witness>) -> Option<Witness> {
        let [first, next] = self.vm.layout.method.class_list?;
        let follow = |from: u64, link: Field| pointer_at(self.memory, from + link.offset as u64);
        let name_of = |class| Some(Arc::from(self.read_class(class)?.0.name));
        let newest = follow(loader, first)?;
        let is_listed = |old: &Witness| {
            let classes = std::iter::successors(Some(newest), |&it| follow(it, next));
            name_of(old.class).as_ref() == Some(&old.name)
                && classes.take(MAX_NEW_CLASSES).any(|it| it == old.class)
        };
        Some(Witness {
            class: newest,
            name: name_of(newest).filter(|it: &Arc<str>| it.len() <= 1024)?,
            since: old.filter(is_listed).map_or(self.when.now, |it| it.since),
            until: self.when.now,
        })
    }

    pub fn find_counter(self) -> Option<u64> {
        let (layout, memory) = (self.vm.layout.counters.as_ref()?, &Pages::new(self.memory));
        let size = layout.first_entry.end().max(layout.entries.end());
        let prologue = Object::read(memory, pointer_at(memory, layout.prologue)?, size)?;
        let past =
            |object: &Object, field| Some(object.address + u64::try_from(object.int(field)?).ok()?);
        let mut next = past(&prologue, layout.first_entry)?;
        for _ in 0..prologue.int(layout.entries)?.min(MAX_COUNTERS) {
            let entry = Object::read(memory, next, layout.entry_data.end())?;
            if c_string(memory, past(&entry, layout.entry_name)?).as_deref() == Some(COUNTER) {
                return past(&entry, layout.entry_data);
            }
            next = past(&entry, layout.entry_length)?;
        }
        None
    }
}
