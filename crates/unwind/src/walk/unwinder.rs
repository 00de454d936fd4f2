//! The entry point of a walk, and its main loop.

use std::fmt;
use std::ops::Range;

use rustc_hash::FxHashMap;

use super::regions::RegionCache;
use super::states::{FrameDetail, FrameState, States};
use super::steps::Steps;
use super::{Caches, LargeFrames, Memo, Stop, Walk, Walker, jit};
use crate::registers::Registers;
use crate::space::AddressSpace;
use crate::stack::{Memory, Stack};

/// Walks stacks, and caches what it learns about their code. Use one for each thread.
///
/// The caches are bounded, serve all processes, and never change a result.
pub struct Unwinder {
    caches: Caches,
    regions: RegionCache,
    large_frames: LargeFrames,
    states: States,
}

impl Unwinder {
    /// An unwinder with empty caches.
    pub fn new() -> Self {
        Self {
            caches: Caches {
                steps: Steps::new(),
                plans: Memo(FxHashMap::default()),
                fallbacks: Memo(FxHashMap::default()),
            },
            regions: RegionCache::default(),
            large_frames: LargeFrames::default(),
            states: States::default(),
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
        let may_drop_registers = self.states.detail != FrameDetail::Registers;
        let mut attempt = |fast| {
            self.states.clear();
            frames.truncate(first);
            self.large_frames.0.clear();
            let mut walker = Walker {
                caches: &mut self.caches,
                regions: self.regions.of(space, registers.arch()),
                memory: Memory::new(stack),
                frames,
                large_frames: &mut self.large_frames,
                states: &mut self.states,
                first,
                limit: first.saturating_add(max_frames),
                registers: registers.clone(),
                address: 0,
                exact: true,
                inferred: false,
                dropped_registers: false,
                first_fp: registers.fp(),
                non_ascending_steps: Vec::new(),
                jit_traces_left: jit::MAX_TRACES,
            };
            let Err(stop) = walker.run(fast);
            let (inferred, sp) = (walker.inferred, walker.registers.sp().unwrap_or(0));
            let retry = stop == Stop::UnknownRegister && walker.dropped_registers;
            (Walk { stop, inferred, sp }, retry)
        };
        match attempt(may_drop_registers) {
            (walk, false) => walk,
            (_, true) => attempt(false).0,
        }
    }

    /// Says what the next walks keep of each frame.
    pub fn keep(&mut self, detail: FrameDetail) {
        self.states.detail = detail;
    }

    /// The frames of the last walk and their registers, as far as they were [kept](Self::keep).
    pub fn kept(&self) -> (&[FrameState], &[Registers]) {
        (&self.states.frames, &self.states.registers)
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

impl Walker<'_> {
    fn run(&mut self, fast: bool) -> Result<std::convert::Infallible, Stop> {
        self.address = self.registers.pc().ok_or(Stop::UnknownRegister)?;
        if self.frames.len() >= self.limit {
            return Err(Stop::TooDeep);
        }
        self.frames.push(self.address);
        self.states.push(self.address, true, &self.registers);
        loop {
            if fast {
                self.run_fast()?;
            }
            self.step()?;
        }
    }
}
