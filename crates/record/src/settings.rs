//! What to record.

use crate::events::{Group, Rate};
use crate::host::{Cgroup, CpuSet};

/// Which processes to record.
#[derive(Debug)]
#[non_exhaustive]
pub enum Target {
    /// Everything on the machine.
    System,
    /// This process from its next exec on, with all that it starts.
    Command(u32),
    /// Processes with all that they start, and single threads.
    Running {
        /// The processes.
        pids: Vec<u32>,
        /// The threads.
        tids: Vec<u32>,
    },
    /// Whatever runs in these cgroups or below them.
    Cgroups(Vec<Cgroup>),
}

/// How samples get their stacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CallGraph {
    /// Registers and this many bytes of the user stack, with the kernel's chain.
    Dwarf(u32),
    /// The kernel follows frame pointers.
    FramePointers,
    /// The sampled address alone.
    None,
}

impl CallGraph {
    /// The most stack that the kernel copies.
    pub const LARGEST_DUMP: u32 = 65528;
}

/// What to record, and how.
#[derive(Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Which processes.
    pub target: Target,
    /// The CPUs to sample on.
    pub cpus: CpuSet,
    /// The events. With none, `cycles` or else `cpu-clock`.
    pub groups: Vec<Group>,
    /// How often, unless an event says so itself. By default 999 Hz, and every hit of a tracepoint.
    pub rate: Option<Rate>,
    /// How samples get their stacks.
    pub call_graph: CallGraph,
    /// Whether dumps will be unwound as they come, which the kernel's frame-pointer walk helps with.
    pub unwinds: bool,
    /// Whether to record context switches.
    pub switch_records: bool,
    /// Whether to take the stacks of waiting threads. It needs switch records from all CPUs.
    pub off_cpu: bool,
    /// With `off_cpu`, whether to record what ends each wait too, where that is permitted.
    pub wakeups: bool,
    /// Whether to record waits for the kernel's locks, beside the other events.
    pub kernel_locks: bool,
    /// The bytes in each CPU's ring of samples, and the minimum in its ring of mapping, task and switch
    /// records. By default it follows the rate.
    pub ring_size: Option<usize>,
}

impl Settings {
    /// The defaults: whole stacks and switch records on all CPUs.
    pub fn new(target: Target) -> Self {
        Self {
            target,
            cpus: CpuSet::online(),
            groups: Vec::new(),
            rate: None,
            call_graph: CallGraph::Dwarf(CallGraph::LARGEST_DUMP),
            unwinds: true,
            switch_records: true,
            off_cpu: false,
            wakeups: false,
            kernel_locks: false,
            ring_size: None,
        }
    }
}
