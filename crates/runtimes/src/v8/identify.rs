//! Which code a frame ran, given that the heap is read later than the sample.
//!
//! A frame has the address of its machine code or its bytecode. What is there now is what was there
//! at the sample, unless a major collection came between. Near a collection, the answer needs
//! other evidence, or there is none.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::cache::{Cache, HeapId, Known};
use super::code::{Code, Found};
use super::epochs::Epoch;
use super::frameless;
use super::layout::Layout;
use super::objects::{Objects, Tagged};
use super::source::{Script, Scripts, Sources};
use super::stack::Slots;
use crate::{Functions, Walked};

/// What has lasted this long is unlikely to be replaced between a sample and its walk.
const LONG_LIVED: u64 = 200_000_000;

/// The address of a frame's code.
#[derive(Clone, Copy)]
pub(super) enum Anchor {
    Bytecode(Tagged),
    Pc(u64),
}

/// Why a frame has no name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unnamed {
    Unreadable,
    Collected,
    /// Its code is known, but not who called it.
    Overwritten,
}

/// Identifies the frames of one sample.
pub(super) struct Identifier<'a> {
    walked: &'a Walked<'a>,
    objects: Objects<'a>,
    cache: &'a Mutex<Cache>,
    functions: &'a Functions,
    started: Instant,
}

impl<'a> Identifier<'a> {
    pub fn new(
        walked: &'a Walked<'a>,
        layout: &'a Layout,
        cache: &'a Mutex<Cache>,
        functions: &'a Functions,
    ) -> Self {
        Self {
            walked,
            objects: Objects::new(walked.memory, layout),
            cache,
            functions,
            started: Instant::now(),
        }
    }

    /// Whether the frame that makes a call at `address` is the interpreter's. `None` if the process
    /// cannot be read.
    pub fn is_interpreter(&self, address: u64) -> Option<bool> {
        let known = self.cache().is_interpreter(address);
        known.or_else(|| {
            let is_it = matches!(
                self.objects.raw().array(address.checked_sub(1)?)?,
                // `call rcx` runs a bytecode handler, and `mov r12, [rbp - 32]` follows.
                [0xff, 0xd1, 0x4c, 0x8b, 0x65, 0xe0]
                // After deoptimization it returns past padding, to a builtin that loads its slots.
                | [_, 0xcc, 0x4c, 0x8b, 0x65, 0xe0] | [_, 0xcc, 0x48, 0x8b, 0x5d | 0x7d, 0xf0]
            );
            self.cache().add_call(address, is_it);
            Some(is_it)
        })
    }

    /// Whether the frame's closure is one of the function of `known`.
    pub fn has_closure_of(&self, slots: &Slots<'_>, known: &Known) -> bool {
        (known.owns_closure && slots.closure() == known.closure)
            || self.shared_of_closure(slots) == Some(known.code.shared)
    }

    /// Whether the walk may have taken the caller's frame for that of `known`, and so skipped the
    /// caller. Only the instructions show that code has no frame just now, and they may be gone.
    pub fn may_skip_caller(&self, slots: &Slots<'_>, known: &Known) -> bool {
        let (pc, addresses) = (slots.state.address, &known.code.addresses);
        let is_in_place = || {
            let reach = pc - addresses.start + self.objects.layout.version.instructions_start;
            let found = Found::machine_code(&self.objects, pc, reach);
            matches!(found, Some(Found::Machine { addresses: it, .. }) if it == *addresses)
        };
        // A function that calls itself has the closure of its caller.
        (slots.state.is_exact && slots.is_complete())
            && (slots.has_return_on_top() || !self.has_closure_of(slots, known))
            && (frameless::is_overwritten(self.walked.memory, pc) || !is_in_place())
    }

    pub fn identify(&self, anchor: Anchor, slots: &Slots<'_>) -> Result<Known, Unnamed> {
        let (Anchor::Bytecode(Tagged(address)) | Anchor::Pc(address)) = anchor;
        let time = self.walked.time;
        let cached = self.cache().code(self.walked.tid, address).cloned();
        if let Some(known) = &cached {
            let is_same_epoch =
                known.alive_in.is_some() && known.alive_in == self.epoch(known.heap);
            if is_same_epoch || (known.since..=known.until).contains(&time) {
                return Ok(known.clone());
            }
        }
        let found = self.find(anchor, slots);
        let Some((heap, code)) = found.as_ref().and_then(|it| self.read(it, slots)) else {
            let known = cached.and_then(|it| self.remembered(it, found.is_some(), slots));
            return known.ok_or_else(|| self.cause());
        };
        let known = self.check(heap, code, slots, cached)?;
        self.cache().add_code(known.clone());
        Ok(known)
    }

    fn find(&self, anchor: Anchor, slots: &Slots<'_>) -> Option<Found> {
        const MAX_CODE_SIZE: u64 = 4 << 20;
        // Without a closure it is in its prologue, or is not V8's at all.
        const MAX_PROLOGUE_SIZE: u64 = 4 << 10;
        match (anchor, slots.closure()) {
            (Anchor::Bytecode(object), _) => Found::bytecode(&self.objects, object),
            (Anchor::Pc(pc), Some(_)) => Found::machine_code(&self.objects, pc, MAX_CODE_SIZE),
            (Anchor::Pc(pc), None) => Found::machine_code(&self.objects, pc, MAX_PROLOGUE_SIZE),
        }
    }

    fn read(&self, found: &Found, slots: &Slots<'_>) -> Option<(HeapId, Code)> {
        let heap = HeapId {
            tid: self.walked.tid,
            address: self.objects.heap_of(found.object())?,
        };
        let sources = Sources {
            objects: &self.objects,
            scripts: &(self, heap),
            functions: self.functions,
        };
        let code = sources.code(found, self.witnesses(slots))?;
        (!self.objects.is_exhausted()).then_some((heap, code))
    }

    /// Decides whether `code`, which has just been read, is what the sample ran.
    fn check(
        &self,
        heap: HeapId,
        code: Code,
        slots: &Slots<'_>,
        cached: Option<Known>,
    ) -> Result<Known, Unnamed> {
        let time = self.walked.time;
        let present = self.read_epoch(heap).ok_or(Unnamed::Unreadable)?;
        let alive_in = self.cache().epochs(heap).at(time);
        let earlier =
            cached.filter(|it| it.heap == heap && it.code.is_same(&code) && it.since <= time);
        let mut known = Known {
            owns_closure: self.shared_of_closure(slots) == Some(code.shared),
            code: Arc::new(code),
            heap,
            alive_in,
            since: earlier.as_ref().map_or(time, |it| it.since),
            until: self.walked.now,
            closure: slots.closure(),
            is_inferred: false,
        };
        if alive_in == Some(present) {
            return Ok(known);
        }
        if let Some(earlier) = earlier {
            known.alive_in = alive_in.or(earlier.alive_in);
            known.is_inferred = earlier.is_inferred;
            return Ok(known);
        }
        // A program that makes one script after another can put both the code and the closure of
        // the next at the addresses of the last. So those two agreeing is not enough for a new one.
        let is_old = {
            let mut cache = self.cache();
            let last = cache.epochs(heap).last_before(time);
            let script = known.code.script.and_then(|id| cache.script(heap, id));
            // Before the first reading, any number of collections may have come between. A file is
            // then taken to be old, or a thread that waits since before the attach would have no names.
            let is_eval = script.is_some_and(|(it, _)| it.is_eval());
            last.map_or(!is_eval, |(epoch, _)| present <= epoch.next())
                || script.is_some_and(|&(_, read)| is_long_before(read, time))
        };
        known.is_inferred = true;
        let is_likely = is_old && self.witnesses(slots).any(|it| it == known.code.shared);
        is_likely.then_some(known).ok_or(Unnamed::Collected)
    }

    /// Decides whether the sample ran `known`, which can no longer be read. If its address
    /// `is_occupied`, that is by code whose function cannot be found.
    fn remembered(&self, known: Known, is_occupied: bool, slots: &Slots<'_>) -> Option<Known> {
        let time = self.walked.time;
        let present = self.read_epoch(known.heap);
        let (last, since) = self.cache().epochs(known.heap).last_before(time)?;
        if known.alive_in != Some(last) || self.objects.is_exhausted() {
            return None;
        }
        // Nothing runs during a collection, and code that has run at this address since would
        // stay there until the next.
        let collection = last.next();
        let limit = if is_occupied {
            collection
        } else {
            collection.next()
        };
        if present.is_some_and(|it| it <= limit) {
            return Some(known);
        }
        let signs = [
            slots.closure().is_some() && slots.closure() == known.closure,
            is_long_before(known.since, time),
            is_long_before(since, time) && present.is_none(),
        ];
        (!is_occupied && signs.iter().filter(|&&it| it).count() >= 2).then_some(Known {
            is_inferred: true,
            ..known
        })
    }

    /// The `SharedFunctionInfo`s that the frame's slots lead to now. A young closure is soon moved,
    /// but keeps its fields until its place is reused.
    fn witnesses(&self, slots: &Slots<'_>) -> impl Iterator<Item = Tagged> {
        const FEEDBACK_SHARED: u64 = 24;
        // A call passes the closure in rdi.
        const RDI: u8 = 5;
        let passed = self.walked.sampled.get(RDI);
        let closures = slots.closure().or(passed.map(Tagged)).into_iter();
        let closures = closures.map(|it| (it, self.objects.layout.version.closure_shared));
        let vectors = slots.feedback_vectors().map(|it| (it, FEEDBACK_SHARED));
        (closures.chain(vectors)).filter_map(|(object, offset)| self.objects.field(object, offset))
    }

    fn shared_of_closure(&self, slots: &Slots<'_>) -> Option<Tagged> {
        (self.objects).field(slots.closure()?, self.objects.layout.version.closure_shared)
    }

    /// That of the sample. One reading serves all the samples before it.
    fn epoch(&self, heap: HeapId) -> Option<Epoch> {
        if self.cache().epochs(heap).end_before(self.walked.time) {
            self.read_epoch(heap);
        }
        self.cache().epochs(heap).at(self.walked.time)
    }

    fn read_epoch(&self, heap: HeapId) -> Option<Epoch> {
        let before = self.now();
        let epoch = Epoch::read(
            self.walked.memory,
            &self.objects.layout.version,
            heap.address,
        )?;
        let during = before..=self.now();
        Some(self.cache().epochs(heap).add(epoch, during))
    }

    fn now(&self) -> u64 {
        (self.walked.now).saturating_add(self.started.elapsed().as_nanos() as u64)
    }

    fn cause(&self) -> Unnamed {
        let stack = self.walked.sampled.sp().unwrap_or(0);
        match self.walked.memory.read_as_thread(stack, &mut [0]) {
            0 => Unnamed::Unreadable,
            _ => Unnamed::Collected,
        }
    }

    fn cache(&self) -> MutexGuard<'a, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn is_long_before(earlier: u64, time: u64) -> bool {
    time.saturating_sub(earlier) >= LONG_LIVED
}

impl Scripts for (&Identifier<'_>, HeapId) {
    fn get(&self, id: i32) -> Option<Arc<Script>> {
        self.0.cache().script(self.1, id).map(|it| it.0.clone())
    }

    fn insert(&self, script: Arc<Script>) {
        self.0.cache().add_script(self.1, script, self.0.walked.now);
    }
}
