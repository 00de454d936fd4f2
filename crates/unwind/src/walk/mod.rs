//! The walk from a sample's registers to the root of its stack.
//!
//! Most frames take the fast path, which follows only pc, sp and fp. The few rules that need
//! another register of a caller, as in the dynamic loader and in OpenSSL, make the walk start
//! again with every frame on the general path, which follows them all.

mod fast;
mod general;
mod goroutine;
mod infer;
mod jit;
mod regions;
mod steps;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::plan::{Plan, Repair};
use crate::registers::Registers;
use crate::space::AddressSpace;
use crate::stack::{Memory, Stack};
use regions::{RegionCache, Regions};
use steps::Steps;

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

/// The frames that are so large that a copy of the stack had better leave out their middle.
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
    repairs: Memo<Repair>,
}

/// Walks stacks, and caches what it learns about their code. Use one for each thread.
///
/// The caches are bounded, serve all processes, and never change a result.
pub struct Unwinder {
    caches: Caches,
    regions: RegionCache,
    large_frames: LargeFrames,
}

impl Unwinder {
    /// An unwinder with empty caches.
    pub fn new() -> Self {
        Self {
            caches: Caches {
                steps: Steps::new(),
                plans: Memo(FxHashMap::default()),
                repairs: Memo(FxHashMap::default()),
            },
            regions: RegionCache::default(),
            large_frames: LargeFrames::default(),
        }
    }

    /// Appends at most `max_frames` addresses to `frames`, innermost first.
    ///
    /// The first is the pc. Callers follow as their return address minus one, which lies within
    /// the call. A signal trampoline and the frame that it interrupted have their exact addresses.
    /// All but the first lie in regions of `space`.
    pub fn walk(
        &mut self,
        registers: &Registers,
        stack: &Stack<'_>,
        space: &mut dyn AddressSpace,
        max_frames: usize,
        frames: &mut Vec<u64>,
    ) -> Walk {
        stack.dump.prefetch();
        let first = frames.len();
        let mut attempt = |fast| {
            frames.truncate(first);
            self.large_frames.0.clear();
            let mut walker = Walker {
                caches: &mut self.caches,
                regions: self.regions.of(space, registers.arch()),
                memory: Memory::new(stack),
                frames,
                large_frames: &mut self.large_frames,
                first,
                limit: first.saturating_add(max_frames),
                registers: registers.clone(),
                address: 0,
                exact: true,
                inferred: false,
                dropped_registers: false,
                first_fp: registers.fp(),
                setbacks: Vec::new(),
                jit_traces_left: jit::MAX_TRACES,
            };
            let Err(stop) = walker.run(fast);
            let (inferred, sp) = (walker.inferred, walker.registers.sp().unwrap_or(0));
            let retry = stop == Stop::UnknownRegister && walker.dropped_registers;
            (Walk { stop, inferred, sp }, retry)
        };
        match attempt(true) {
            (walk, false) => walk,
            (_, true) => attempt(false).0,
        }
    }

    /// Where the last walk crossed frames of 32 KiB or more, innermost first. A step up to another
    /// stack counts as such a frame.
    pub fn large_frames(&self) -> &[Range<u64>] {
        &self.large_frames.0
    }
}

impl Default for Unwinder {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Unwinder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unwinder").finish_non_exhaustive()
    }
}

/// One walk in progress.
struct Walker<'a> {
    caches: &'a mut Caches,
    regions: Regions<'a>,
    memory: Memory<'a>,
    frames: &'a mut Vec<u64>,
    large_frames: &'a mut LargeFrames,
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
    setbacks: Vec<(u64, u64)>,
    jit_traces_left: u8,
}

impl Walker<'_> {
    fn run(&mut self, fast: bool) -> Result<std::convert::Infallible, Stop> {
        self.address = self.registers.pc().ok_or(Stop::UnknownRegister)?;
        if self.frames.len() >= self.limit {
            return Err(Stop::TooDeep);
        }
        self.frames.push(self.address);
        loop {
            if fast {
                self.run_fast()?;
            }
            self.step()?;
        }
    }
}
