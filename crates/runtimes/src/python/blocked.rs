//! Reading the frames of a blocked thread, which need no BPF because they stand still.

use rustc_hash::FxHashMap;

use super::capture::{Chain, Definition, PAUSED, RawFrame};
use super::code::{CodeId, Fields};
use super::layout::{COPY_INDEX, Entry, Interpreter, THREAD_INTERPRETER, THREAD_NEXT, THREAD_SIZE};
use crate::Memory;

const MAX_THREADS: usize = 4096;
const MAX_INTERPRETERS: usize = 256;
const MAX_FRAMES: usize = 4096;
/// The outer code objects last, and can be read later.
const MAX_DEFINITIONS: usize = 32;
const GENERATOR_OWNER: u8 = 1;
/// A frame with this owner or a higher one is a shim.
const FIRST_SHIM_OWNER: u8 = 3;
/// An idle thread's cframe is part of its state, which is no larger than this.
const THREAD_MAX_SIZE: u64 = 512;
/// A thread whose native id matches counts as if its stack began this far up.
const BY_NATIVE_ID: u64 = 16 << 20;
/// Mappings that grow downwards lie no further than this below the main thread's stack.
const NEAR: u64 = 1 << 45;
/// What a thread's distance counts more if its id lies below the stack pointer.
const BELOW: u64 = 1 << 60;

impl Interpreter {
    /// What the BPF program would give for thread `tid`, whose stack pointer is `sp`. `None` if the
    /// process does not hold this interpreter, or has not set it up.
    pub fn capture(&self, memory: &dyn Memory, tid: i32, sp: u64) -> Option<Vec<Vec<u8>>> {
        let (state, fields) = self.thread(memory, tid, sp)?;
        let chain = self.chain(memory, state, &fields);
        let mut captures = chain.to_captures(self.interpreters);
        let mut codes: Vec<_> = chain
            .frames
            .iter()
            .map(|it| it.code)
            .filter(|it| it.address != 0)
            .collect();
        codes.dedup();
        let codes = codes.into_iter().take(MAX_DEFINITIONS);
        captures.extend(codes.map(|id| Definition::capture(&self.layout, memory, id)));
        Some(captures)
    }

    /// A thread's id is the address of its pthread structure, which lies at the top of its stack. That
    /// of the main thread does not, but it is the first to be mapped, and so the nearest below. Where
    /// mappings lie far from the stack they may grow upwards, and the oldest is taken.
    fn thread(&self, memory: &dyn Memory, tid: i32, sp: u64) -> Option<(u64, Fields)> {
        let layout = &self.layout;
        let pointer = |object: u64, offset| {
            memory
                .u64(object.wrapping_add(offset))
                .filter(|&it| it != 0)
        };
        let state = |address| Some((address, Fields::read(memory, address, THREAD_SIZE)?));
        let interpreters = std::iter::successors(pointer(self.interpreters, 0), |&it| {
            pointer(it, layout.interpreter_next)
        });
        let states = interpreters.take(MAX_INTERPRETERS).flat_map(|interpreter| {
            let first = pointer(interpreter, layout.threads).and_then(state);
            let all =
                std::iter::successors(first, move |(_, fields)| state(fields.word(THREAD_NEXT)));
            all.take_while(move |(_, fields)| fields.word(THREAD_INTERPRETER) == interpreter)
        });
        let rank = |(address, fields): &(u64, Fields)| {
            let is_named = layout
                .native_id
                .is_some_and(|it| fields.word(it) == tid as u64);
            let id = fields.word(layout.thread_id);
            let below = || Some(sp - id).filter(|&it| it < NEAR).map(|it| BELOW + it);
            let distance = id.checked_sub(sp).or_else(below).into_iter();
            let distance = distance.chain(is_named.then_some(BY_NATIVE_ID)).min()?;
            // A thread has a state in each interpreter that it has entered.
            Some((distance, self.top(*address, fields) == 0))
        };
        let ranked = states.take(MAX_THREADS).map(|it| (rank(&it), it));
        let best = ranked.reduce(|best, older| match (best.0, older.0) {
            (Some(rank), Some(other)) if rank <= other => best,
            (Some((..BELOW, _)), None) => best,
            _ => older,
        });
        Some(best?.1)
    }

    /// The innermost frame or cframe, or 0.
    fn top(&self, state: u64, fields: &Fields) -> u64 {
        match fields.word(self.layout.top_frame) {
            top if self.layout.cframe_frame.is_some()
                && top.wrapping_sub(state) < THREAD_MAX_SIZE =>
            {
                0
            }
            top => top,
        }
    }

    fn chain(&self, memory: &dyn Memory, state: u64, fields: &Fields) -> Chain {
        let layout = &self.layout;
        let word = |object: u64, offset| memory.u64(object.wrapping_add(offset)).unwrap_or(0);
        let mut cframe = self.top(state, fields);
        let mut next = layout.cframe_frame.map_or(cframe, |it| word(cframe, it));
        let (mut frames, mut ids) = (Vec::new(), FxHashMap::default());
        while frames.len() < MAX_FRAMES
            && let Some(frame) = Fields::read(memory, next, layout.frame_size())
        {
            // From 3.14 the low bits are a tag.
            let mut address = frame.word(layout.code) & !3;
            let [entry, owner, ..] = frame.half(layout.entry).to_le_bytes();
            let anchor = match layout.entry_kind {
                Entry::None if entry == 0 => next | PAUSED,
                Entry::None => next,
                Entry::Shim if entry >= FIRST_SHIM_OWNER => {
                    address = 0;
                    next
                }
                Entry::Flag if entry != 0 => {
                    let at = layout.cframe_frame.unwrap_or(0);
                    let previous = word(cframe, at + 8);
                    let is_entry = word(previous, at) == frame.word(layout.caller);
                    // A generator that passes on a `throw()` is linked with the flag of its last run.
                    match is_entry || owner != GENERATOR_OWNER {
                        true => std::mem::replace(&mut cframe, previous),
                        false => 0,
                    }
                }
                _ => 0,
            };
            let id = *ids
                .entry(address)
                .or_insert_with(|| CodeId::read(layout, memory, address));
            // From the thread's own copy of the bytecode to the original, which follows their array.
            let to_original = layout.bytecode_copies.map_or(0, |copies| {
                let copy = word(
                    word(address, copies),
                    8 + 8 * u64::from(frame.half(COPY_INDEX)),
                );
                address.wrapping_add(layout.bytecode).wrapping_sub(copy)
            });
            frames.push(RawFrame {
                code: id.unwrap_or(CodeId {
                    address,
                    fingerprint: 0,
                }),
                instruction: frame.word(layout.instruction).wrapping_add(to_original),
                anchor,
            });
            next = frame.word(layout.caller);
        }
        Chain {
            frames,
            native_id: layout.native_id.map_or(0, |it| fields.word(it)),
            is_whole: next == 0,
        }
    }
}
