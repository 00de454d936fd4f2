//! From an address to the blob that held it when the sample was taken.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use super::blob::{Blob, Kind};
use super::layout::Heaps;
use super::object::{Object, pointer_at};
use super::vm::{View, get_or_read, lock};
use crate::When;

/// A JVM has three.
const MAX_HEAPS: i32 = 8;
const MAX_CACHED_BYTES: usize = 128 << 20;
/// To replace a method's code takes a deoptimisation, sweeps or collections, and a compilation.
const TRUST_AFTER_EXIT: u64 = 1_000_000_000;
const FREE_SEGMENT: u8 = 0xff;
/// How much of the segment map one read takes, and how many there may be.
const MAP_WINDOW: u64 = 2048;
const MAX_MAP_WINDOWS: usize = 256;

struct Heap {
    range: Range<u64>,
    /// A byte for each segment: how many to go back towards the start of its block.
    segment_map: u64,
    log2_segment_size: u32,
}

#[derive(Clone)]
struct Entry {
    blob: Arc<Blob>,
    checked_at: u64,
    /// Samples up to this time may have had another blob at the address.
    doubtful_until: u64,
}

#[derive(Default)]
struct Blobs {
    by_start: BTreeMap<u64, Entry>,
    bytes: usize,
}

impl Blobs {
    /// The last one that overlaps `range`.
    fn overlapping(&self, range: Range<u64>) -> Option<&Entry> {
        let (_, entry) = self.by_start.range(..range.end).next_back()?;
        (range.start < entry.blob.range.end).then_some(entry)
    }
}

#[derive(Default)]
pub(super) struct CodeCache {
    heaps: OnceLock<Vec<Heap>>,
    blobs: Mutex<Blobs>,
}

/// What is at an address.
pub(super) enum Found {
    /// It is not in the code cache.
    Outside,
    /// The process is gone, the blob was freed, or the cache is corrupt.
    Nothing,
    Blob {
        blob: Arc<Blob>,
        /// It may have taken another's place since the sample.
        is_doubtful: bool,
    },
}

impl View<'_> {
    pub fn find(self, address: u64) -> Found {
        let heaps = get_or_read(&self.vm.code.heaps, || self.read_heaps());
        let mut heaps = heaps.into_iter().flatten();
        let Some(heap) = heaps.find(|it| it.range.contains(&address)) else {
            return Found::Outside;
        };
        let blobs = &self.vm.code.blobs;
        let known = lock(blobs).overlapping(address..address + 1).cloned();
        let entry = match known {
            Some(entry) if self.is_current(&entry) => Some(entry),
            known => (self.read_entry(heap, address)).or_else(|| self.as_last_seen(known?)),
        };
        entry.map_or(Found::Nothing, |entry| Found::Blob {
            is_doubtful: self.when.sampled <= entry.doubtful_until,
            blob: entry.blob,
        })
    }

    /// Code that has been freed since, or whose process is gone, was most likely still there. But a
    /// class that takes an unloaded one's place may have the very same code.
    fn as_last_seen(self, mut entry: Entry) -> Option<Entry> {
        entry.doubtful_until = u64::MAX;
        (self.unloaded_now().changed_by <= entry.checked_at).then_some(entry)
    }

    /// Whether it was there both before and after the sample, or shortly before its process
    /// exited.
    fn is_current(self, entry: &Entry) -> bool {
        if self.when.sampled <= entry.checked_at || matches!(entry.blob.kind, Kind::Interpreter(_))
        {
            return true;
        }
        match self.has_changed(&entry.blob) {
            Some(false) => {}
            Some(true) => return false,
            None => {
                let is_recent = self.when.sampled - entry.checked_at < TRUST_AFTER_EXIT
                    && self.unloaded().changed_by <= entry.checked_at;
                return is_recent || !matches!(entry.blob.kind, Kind::Method(_));
            }
        }
        let mut blobs = lock(&self.vm.code.blobs);
        let cached = blobs.by_start.get_mut(&entry.blob.range.start);
        if let Some(cached) = cached.filter(|it| Arc::ptr_eq(&it.blob, &entry.blob)) {
            cached.checked_at = cached.checked_at.max(self.when.now);
        }
        true
    }

    fn read_entry(self, heap: &Heap, address: u64) -> Option<Entry> {
        let blob = self.read_blob(self.find_block(heap, address)?)?;
        if !blob.range.contains(&address) {
            return None;
        }
        let When { sampled, now } = self.when;
        // Unloading a class frees its code.
        let mut doubtful_until = match blob.kind {
            Kind::Method(_) => self.unloaded_now().changed_by,
            _ => 0,
        };
        let mut blobs = lock(&self.vm.code.blobs);
        while let Some(old) = blobs.overlapping(blob.range.clone()).cloned() {
            if old.blob.is_same(&blob) {
                return Some(old);
            }
            if sampled.saturating_sub(old.checked_at) < now.saturating_sub(sampled) {
                doubtful_until = doubtful_until.max(now);
            }
            blobs.by_start.remove(&old.blob.range.start);
            blobs.bytes -= old.blob.bytes();
        }
        if blobs.bytes > MAX_CACHED_BYTES {
            *blobs = Blobs::default();
        }
        blobs.bytes += blob.bytes();
        let entry = Entry {
            blob: Arc::new(blob),
            checked_at: now,
            doubtful_until,
        };
        blobs.by_start.insert(entry.blob.range.start, entry.clone());
        Some(entry)
    }

    fn find_block(self, heap: &Heap, address: u64) -> Option<u64> {
        let mut segment = (address - heap.range.start) >> heap.log2_segment_size;
        for _ in 0..MAX_MAP_WINDOWS {
            let first = segment.saturating_sub(MAP_WINDOW);
            let len = (segment - first + 1) as usize;
            let window = self.memory.bytes(heap.segment_map + first, len)?;
            while segment >= first {
                match window[(segment - first) as usize] {
                    0 => return Some(heap.range.start + (segment << heap.log2_segment_size)),
                    FREE_SEGMENT => return None,
                    back => segment = segment.checked_sub(back.into())?,
                }
            }
        }
        None
    }

    fn read_heaps(self) -> Option<Vec<Heap>> {
        let (layout, memory) = (&self.vm.layout.heap, self.memory);
        let (pointers, count) = match layout.heaps {
            Heaps::One(pointer) => (pointer, 1),
            Heaps::Several { array, len, data } => {
                let array = Object::read(memory, pointer_at(memory, array)?, data.end())?;
                (array.pointer(data)?, array.int(len)?)
            }
        };
        let read = |index: u64| {
            let heap = Object::read(
                memory,
                pointer_at(memory, pointers + 8 * index)?,
                layout.size,
            )?;
            let log2 = heap.unsigned(layout.log2_segment_size)?;
            Some(Heap {
                range: heap.pointer(layout.start)?..heap.pointer(layout.end)?,
                segment_map: heap.pointer(layout.segment_map)?,
                log2_segment_size: (4..16).contains(&log2).then_some(log2 as u32)?,
            })
        };
        let count = (1..=MAX_HEAPS).contains(&count).then_some(count as u64)?;
        (0..count).map(read).collect()
    }
}
