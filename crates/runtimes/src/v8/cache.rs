//! What has been read of a process's heaps, and when it is known to have been true.

use std::collections::BTreeMap;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::code::Code;
use super::epochs::{Epoch, Epochs};
use super::objects::Tagged;
use super::source::Script;

/// A program can make code for ever. At this size all of it is forgotten, and read again.
const MAX_BYTES: usize = 64 << 20;

/// A heap as one thread uses it. A worker's addresses are reused once its thread has exited.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct HeapId {
    pub tid: i32,
    pub address: u64,
}

/// Code that a sample has run.
#[derive(Clone)]
pub(super) struct Known {
    pub code: Arc<Code>,
    pub heap: HeapId,
    /// The last epoch in which it is known to have run, and so to have been alive.
    pub alive_in: Option<Epoch>,
    /// It had its address between these two times.
    pub since: u64,
    pub until: u64,
    /// That of the frame for which it was last read.
    pub closure: Option<Tagged>,
    /// That closure was seen to be one of its function.
    pub owns_closure: bool,
    pub is_inferred: bool,
}

#[derive(Default)]
pub(super) struct Cache {
    /// By thread and first address.
    code: BTreeMap<(i32, u64), Known>,
    /// By id, each with the time at which it was read.
    scripts: FxHashMap<(HeapId, i32), (Arc<Script>, u64)>,
    epochs: FxHashMap<HeapId, Epochs>,
    /// Whether the call at an address is the interpreter's.
    calls: FxHashMap<u64, bool>,
    bytes: usize,
}

impl Cache {
    pub fn code(&self, tid: i32, address: u64) -> Option<&Known> {
        let (_, known) = self.code.range((tid, 0)..=(tid, address)).next_back()?;
        known.code.addresses.contains(&address).then_some(known)
    }

    /// It takes the place of all that it overlaps.
    pub fn add_code(&mut self, known: Known) {
        let size = |it: &Known| size_of::<Known>() + it.code.size();
        let (tid, addresses) = (known.heap.tid, &known.code.addresses);
        while let Some((&key, old)) = self.code.range((tid, 0)..(tid, addresses.end)).next_back()
            && old.code.addresses.end > addresses.start
        {
            self.bytes -= size(old);
            self.code.remove(&key);
        }
        self.reserve(size(&known));
        self.code.insert((tid, addresses.start), known);
    }

    pub fn script(&self, heap: HeapId, id: i32) -> Option<&(Arc<Script>, u64)> {
        self.scripts.get(&(heap, id))
    }

    pub fn add_script(&mut self, heap: HeapId, script: Arc<Script>, time: u64) {
        self.reserve(script.size());
        self.scripts
            .entry((heap, script.id))
            .or_insert((script, time));
    }

    pub fn epochs(&mut self, heap: HeapId) -> &mut Epochs {
        const SIZE: usize = 2048;
        if !self.epochs.contains_key(&heap) {
            self.reserve(SIZE);
        }
        self.epochs.entry(heap).or_default()
    }

    pub fn is_interpreter(&self, address: u64) -> Option<bool> {
        self.calls.get(&address).copied()
    }

    pub fn add_call(&mut self, address: u64, is_interpreter: bool) {
        self.reserve(size_of::<(u64, bool)>());
        self.calls.insert(address, is_interpreter);
    }

    fn reserve(&mut self, bytes: usize) {
        if self.bytes + bytes > MAX_BYTES {
            *self = Self::default();
        }
        self.bytes += bytes;
    }
}
