//! Tells when classes were unloaded, after which their memory may hold others.

use std::sync::{Mutex, OnceLock};

use super::object::{Object, c_string, pointer_at};
use super::structs::Pages;
use super::vm::{View, get_or_read, lock};

const COUNTER: &str = "java.cls.unloadedClasses";
/// A JVM has a few hundred.
const MAX_COUNTERS: i32 = 4096;

#[derive(Default)]
pub(super) struct Unloading {
    /// `None` under `-XX:-UsePerfData`.
    counter: OnceLock<Option<u64>>,
    last: Mutex<Unloaded>,
}

/// A reading of the JVM's count of unloaded classes.
#[derive(Clone, Copy, Default)]
pub(super) struct Unloaded {
    pub count: Option<u64>,
    read_at: u64,
    /// When the count was last seen to have changed. Later samples come after that unloading.
    pub changed_by: u64,
}

impl View<'_> {
    /// A reading from no earlier than the sample.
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
        let count = counter.and_then(|&it| self.memory.u64(it?));
        let mut last = lock(&unloading.last);
        if count > last.count {
            if last.count.is_some() {
                last.changed_by = last.changed_by.max(self.when.now);
            }
            last.count = count;
        }
        last.read_at = last.read_at.max(self.when.now);
        *last
    }

    fn find_counter(self) -> Option<u64> {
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
