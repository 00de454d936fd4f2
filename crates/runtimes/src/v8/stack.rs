//! What the stack says about one native frame, without a look at the heap.

use prec_unwind::FrameState;

use super::objects::Tagged;
use crate::Walked;

/// In bytes below the frame pointer.
const CONTEXT_OR_MARKER: u64 = 8;
const CLOSURE: u64 = 16;
const ARGUMENT_COUNT: u64 = 24;
const BYTECODE: u64 = 32;
/// Baseline code keeps its feedback here.
const BYTECODE_OFFSET: u64 = 40;
/// From node 22.
const FEEDBACK_VECTOR: u64 = 48;

/// The slots that V8 keeps below a frame pointer. In other frames they are anything.
#[derive(Clone, Copy)]
pub(super) struct Slots<'a> {
    walked: &'a Walked<'a>,
    pub state: FrameState,
    caller_sp: Option<u64>,
    /// If the frame has set up its own.
    fp: Option<u64>,
}

impl<'a> Slots<'a> {
    pub fn of(walked: &'a Walked<'a>, index: usize) -> Self {
        let state = walked.frames[index];
        let is_own = |fp: &u64| match walked.frames.get(index + 1) {
            Some(caller) => caller.sp == fp.checked_add(16),
            None => !state.is_exact,
        };
        let fp = state.fp.filter(is_own);
        let caller_sp = walked.frames.get(index + 1).and_then(|it| it.sp);
        Self {
            walked,
            state,
            caller_sp,
            fp,
        }
    }

    fn get(&self, below: u64) -> Option<Tagged> {
        let address = self.fp?.checked_sub(below)?;
        (address >= self.state.sp?).then(|| self.walked.stack.word(address).map(Tagged))?
    }

    fn object(&self, below: u64) -> Option<Tagged> {
        self.get(below).filter(|it| it.address().is_some())
    }

    /// Whether it runs one of V8's builtins. A C function leaves old values in the slots that it has
    /// not written, so they can look just like a JavaScript function's.
    pub fn is_in_builtin(&self) -> bool {
        self.walked.memory.is_builtin(self.state.address)
    }

    pub fn marker(&self) -> Option<u64> {
        self.get(CONTEXT_OR_MARKER).map(|it| it.0)
    }

    /// Whether it has a function or the marker of a frame type, as all of V8's have once set up.
    pub fn is_complete(&self) -> bool {
        const MAX_MARKER: u64 = 128;
        let is_marker = |it: u64| it.is_multiple_of(2) && (2..MAX_MARKER).contains(&it);
        self.closure().is_some() || self.marker().is_some_and(is_marker)
    }

    /// Whether the stack was cut within this frame, which the sample already says.
    pub fn is_cut(&self) -> bool {
        self.caller_sp.is_none() && self.marker().is_none()
    }

    /// The `JSFunction`, if the frame looks like that of one.
    pub fn closure(&self) -> Option<Tagged> {
        self.object(CONTEXT_OR_MARKER)?;
        self.object(CLOSURE)
    }

    /// The `BytecodeArray`, if the frame looks like that of an unoptimized function.
    pub fn bytecode(&self) -> Option<Tagged> {
        const MAX_ARGUMENTS: u64 = 1 << 20;
        self.closure()?;
        self.get(ARGUMENT_COUNT).filter(|it| it.0 < MAX_ARGUMENTS)?;
        self.object(BYTECODE)
    }

    /// Where baseline code called this builtin to set up its frame, if that has not yet begun. The
    /// two return addresses are then all that the frame holds.
    pub fn call_of_prologue(&self) -> Option<u64> {
        let sp = (self.state.sp).filter(|it| it.checked_add(16) == self.caller_sp)?;
        let call = self.walked.stack.word(sp)?.checked_sub(1)?;
        self.walked.memory.is_generated(call).then_some(call)
    }

    /// Whether its top word could be a return address into generated code.
    pub fn has_return_on_top(&self) -> bool {
        let top = self.state.sp.and_then(|it| self.walked.stack.word(it));
        top.is_some_and(|it| self.walked.memory.is_generated(it))
    }

    /// From the tagged pointer to the `BytecodeArray`. The interpreter saves it only for calls.
    pub fn bytecode_offset(&self) -> Option<u32> {
        self.get(BYTECODE_OFFSET)?.unsigned()
    }

    /// What may be the function's `FeedbackVector`, which unlike a closure is never young.
    pub fn feedback_vectors(&self) -> impl Iterator<Item = Tagged> {
        let slots = [FEEDBACK_VECTOR, BYTECODE_OFFSET].into_iter();
        slots.filter_map(|below| self.object(below))
    }
}
