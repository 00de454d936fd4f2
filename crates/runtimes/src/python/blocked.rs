//! Reading the frames of a blocked thread, which need no BPF because they stand still.

use rustc_hash::FxHashMap;

use super::capture::{Chain, Definition, RawFrame};
use super::code::{CodeId, Fields};
use super::layout::{COPY_INDEX, Entry, Interpreter, THREAD_INTERPRETER, THREAD_NEXT, THREAD_SIZE};
use crate::Memory;

const MAX_THREADS: usize = 4096;
const MAX_INTERPRETERS: usize = 256;
const MAX_FRAMES: usize = 4096;
/// The outer code objects last, and can be read later.
const MAX_DEFINITIONS: usize = 32;
/// A frame with this owner or a higher one is a shim.
const FIRST_SHIM_OWNER: u8 = 3;
/// An idle thread's cframe is part of its state, which is no larger than this.
const THREAD_MAX_SIZE: u64 = 512;
/// A thread whose native id matches counts as if its stack began this far up.
const BY_NATIVE_ID: u64 = 16 << 20;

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
    /// of the main thread does not, but it is the oldest.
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
        let rank = |(index, (address, fields)): &(usize, (u64, Fields))| {
            let is_named = layout
                .native_id
                .is_some_and(|it| fields.word(it) == tid as u64);
            let above = fields.word(layout.thread_id).checked_sub(sp);
            match above
                .into_iter()
                .chain(is_named.then_some(BY_NATIVE_ID))
                .min()
            {
                // A thread has a state in each interpreter that it has entered.
                Some(distance) => (distance, usize::from(self.top(*address, fields) == 0)),
                None => (u64::MAX, MAX_THREADS - index),
            }
        };
        Some(states.take(MAX_THREADS).enumerate().min_by_key(rank)?.1)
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
            let (mut address, entry) =
                (frame.word(layout.code) & !3, frame.half(layout.entry) as u8);
            let anchor = match layout.entry_kind {
                Entry::None => next,
                Entry::Shim if entry >= FIRST_SHIM_OWNER => {
                    address = 0;
                    next
                }
                Entry::Flag if entry != 0 => {
                    let previous = word(cframe, layout.cframe_frame.unwrap_or(0) + 8);
                    std::mem::replace(&mut cframe, previous)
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
