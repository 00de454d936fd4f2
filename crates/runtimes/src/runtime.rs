//! What the pipeline asks of a runtime.

use std::sync::Arc;

use prec_unwind::{FrameDetail, FrameState, JitFrame, JitStep, Registers, Stack};

use crate::python::Capturer;
use crate::{Frames, Functions, Memory};

/// A binary that holds a runtime. All processes that map it share this.
pub trait Build: Send + Sync {
    /// For a process that has just mapped the binary, or was forked from one that had. The runtime
    /// may not be set up yet.
    fn attach(self: Arc<Self>, process: Process) -> Arc<dyn Runtime>;

    /// Whether a process maps some of the code a second time. It then gets only one [`Runtime`],
    /// whose bias may be that of either mapping.
    fn remaps_code(&self) -> bool {
        false
    }
}

/// A process that maps a [`Build`].
#[derive(Clone)]
pub struct Process {
    /// In the recorder's namespace.
    pub pid: i32,
    /// What it adds to the binary's addresses.
    pub bias: u64,
    /// Where its functions get their ids.
    pub functions: Arc<Functions>,
    /// What reads Python's frames at each sample.
    pub capturer: Option<Arc<dyn Capturer>>,
}

/// A runtime in one process. Samples come from several threads at once, roughly in time order.
pub trait Runtime: Send + Sync {
    /// For a forked child, if that needs something of its parent. Otherwise it is attached anew.
    fn fork(&self, child: Process) -> Option<Arc<dyn Runtime>> {
        let _ = child;
        None
    }

    /// What [`name`](Self::name) needs to know of each frame of a sample with these `captures`.
    fn detail(&self, captures: &[&[u8]]) -> FrameDetail {
        let _ = captures;
        FrameDetail::Pointers
    }

    /// Sees each capture once, in time order, before its sample is walked. It must not read the
    /// process.
    fn learn(&self, capture: &[u8]) {
        let _ = capture;
    }

    /// Finds the caller of a frame in generated code. A walk may be repeated.
    fn step(&self, frame: &JitFrame<'_>, memory: &dyn Memory, when: When) -> JitStep {
        let _ = (frame, memory, when);
        JitStep::Unknown
    }

    /// Adds its frames to a finished walk.
    fn name(&self, walked: &Walked<'_>, frames: &mut Frames);
}

/// The two moments of a walk, in nanoseconds on the monotonic clock.
#[derive(Clone, Copy, Debug)]
pub struct When {
    /// When the sample was taken.
    pub sampled: u64,
    /// When memory is read.
    pub now: u64,
}

/// A sample whose native frames are known.
pub struct Walked<'a> {
    /// Innermost first.
    pub frames: &'a [FrameState],
    /// Those of each frame with [`FrameDetail::Registers`], and otherwise empty.
    pub registers: &'a [Registers],
    /// Those of the sample itself.
    pub sampled: &'a Registers,
    /// The last frame is the first of its thread.
    pub is_whole: bool,
    /// The stack memory that the walk had.
    pub stack: &'a Stack<'a>,
    /// What was read for the runtime at the sample's own moment.
    pub captures: &'a [&'a [u8]],
    /// The process as it is now.
    pub memory: &'a dyn Memory,
    /// The thread, in the recorder's namespace.
    pub tid: i32,
    /// When the sample was taken, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// The present, on the same clock.
    pub now: u64,
}
