//! The walk from a sample's registers to the root of its stack.
//!
//! Most frames take the fast path, which follows only pc, sp and fp. The few rules that need
//! another register of a caller, as in the dynamic loader and in OpenSSL, make the walk start
//! again with every frame on the general path, which follows them all.

mod entry_stub;
mod fast;
mod general;
mod goroutine;
mod infer;
mod jit;
mod regions;
mod states;
mod steps;
mod unwinder;

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::plan::{Fallback, Plan};
use crate::registers::Registers;
use crate::stack::Memory;
use regions::Regions;
use states::States;
pub use states::{FrameDetail, FrameState};
use steps::Steps;
pub use unwinder::Unwinder;

/// Why a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stop {
    /// The last frame is the first of its thread or coroutine: the stack is whole.
    Root,
    /// The next frame lies outside the memory that was given.
    OutOfStack {
        /// The address that could not be read.
        wanted: u64,
        /// The stack pointer of the last frame. Memory from here on lets the walk continue,
        /// unless `wanted` is on another stack.
        sp: u64,
    },
    /// The last frame is in [`Code::Missing`](crate::Code::Missing), or in a module of another
    /// architecture.
    NoBinary,
    /// No table describes the last frame, and nothing could be inferred about it.
    NoUnwindInfo,
    /// The rule for the last frame is malformed, or leads in a circle.
    BadRule,
    /// The next address, or the sampled one, is in no executable region.
    Unmapped {
        /// That address.
        address: u64,
    },
    /// The rule for the last frame needs a register whose value is not known.
    UnknownRegister,
    /// There are more frames than the limit.
    TooDeep,
}

/// The outcome of a walk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Walk {
    /// Why it ended.
    pub stop: Stop,
    /// Some frame was not computed from tables and the dump alone.
    pub inferred: bool,
    /// The stack pointer of the last frame, or 0 if that is not known.
    pub sp: u64,
}

/// The frames that are so large that a copy of the stack should skip their middle.
#[derive(Default)]
struct LargeFrames(Vec<Range<u64>>);

impl LargeFrames {
    const MIN_SIZE: u64 = 32 << 10;

    #[inline(always)]
    fn note(&mut self, frame: Range<u64>) {
        if frame.end.saturating_sub(frame.start) >= Self::MIN_SIZE {
            self.0.push(frame);
        }
    }
}

/// What was worked out for the addresses that need more than a compact step.
struct Memo<T>(FxHashMap<u64, Arc<T>>);

impl<T> Memo<T> {
    /// A few megabytes.
    const CAPACITY: usize = 1 << 14;

    fn get(&mut self, key: u64, make: impl FnOnce() -> T) -> Arc<T> {
        if self.0.len() >= Self::CAPACITY {
            self.0.clear();
        }
        Arc::clone(self.0.entry(key).or_insert_with(|| Arc::new(make())))
    }
}

struct Caches {
    steps: Steps,
    plans: Memo<Plan>,
    fallbacks: Memo<Fallback>,
}

/// One walk in progress.
struct Walker<'a> {
    caches: &'a mut Caches,
    regions: Regions<'a>,
    memory: Memory<'a>,
    frames: &'a mut Vec<u64>,
    large_frames: &'a mut LargeFrames,
    states: &'a mut States,
    /// Where this walk's frames start.
    first: usize,
    /// The length that `frames` may reach.
    limit: usize,
    /// Those of the last frame.
    registers: Registers,
    /// The last frame's address, by which its rules are found.
    address: u64,
    /// The last frame was interrupted at `address`, rather than making a call there.
    exact: bool,
    inferred: bool,
    /// The fast path has forgotten registers that the general path would know.
    dropped_registers: bool,
    first_fp: Option<u64>,
    /// The pc and sp after each step that did not go up the stack.
    non_ascending_steps: Vec<(u64, u64)>,
    jit_traces_left: u8,
}
