//! Decoded records, and the layout of each.

mod build_id;
mod counters;
mod cpu_map;
mod kernel;
pub(crate) mod kernel_body;
pub(crate) mod sample;
mod tool;
pub(crate) mod tool_body;
mod trailer;

pub use build_id::{BuildId, BuildIdEntry, KERNEL_NAME};
pub use counters::{Counter, Counters};
pub use cpu_map::CpuMap;
pub use kernel::{
    CallchainDeferred, Comm, FileId, Ksymbol, Lost, Mmap, Other, Switch, Task, Throttle,
};
pub use sample::{BranchStack, Regs, Sample, context};
pub use tool::{EventUpdate, IdEntry, ThreadEntry};
pub use trailer::Trailer;

use crate::RecordKind as Kind;

/// A decoded record, which borrows from the bytes it came from.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[expect(
    clippy::large_enum_variant,
    reason = "boxing would allocate for every sample"
)]
pub enum Record<'a> {
    /// A sample.
    Sample(Sample<'a>),
    /// A new mapping.
    Mmap(Mmap<'a>),
    /// A thread's new name.
    Comm(Comm<'a>),
    /// A new thread or process.
    Fork(Task),
    /// The end of a thread.
    Exit(Task),
    /// Records that did not fit the ring.
    Lost(Lost),
    /// Samples that were dropped.
    LostSamples(Lost),
    /// An event was paused.
    Throttle(Throttle),
    /// An event was resumed.
    Unthrottle(Throttle),
    /// A context switch.
    Switch(Switch),
    /// A kernel symbol came or went.
    Ksymbol(Ksymbol<'a>),
    /// The user frames of earlier samples.
    CallchainDeferred(CallchainDeferred<'a>),
    /// Nothing after this marker is older than anything before the previous one.
    FinishedRound,
    /// The state at the start has been described.
    FinishedInit,
    /// A file's build id, in a pipe.
    BuildId(BuildIdEntry),
    /// The CPUs that were recorded.
    CpuMap(CpuMap),
    /// The threads that were recorded; at most 2,729.
    ThreadMap(Vec<ThreadEntry>),
    /// Where each event id was opened; at most 2,047 in one record.
    IdIndex(Vec<IdEntry>),
    /// A fact about an event.
    EventUpdate {
        /// One of the event's ids.
        id: u64,
        /// The fact.
        update: EventUpdate,
    },
    /// Any other record.
    Other(Other<'a>),
}

impl Record<'_> {
    /// The type that it is stored as.
    pub fn kind(&self) -> Kind {
        self.header().0
    }

    /// Where and when it was made. Samples and tool records have no trailer.
    pub fn trailer(&self) -> Option<&Trailer> {
        match self {
            Self::Mmap(it) => Some(&it.trailer),
            Self::Comm(it) => Some(&it.trailer),
            Self::Fork(it) | Self::Exit(it) => Some(&it.trailer),
            Self::Lost(it) | Self::LostSamples(it) => Some(&it.trailer),
            Self::Throttle(it) | Self::Unthrottle(it) => Some(&it.trailer),
            Self::Switch(it) => Some(&it.trailer),
            Self::Ksymbol(it) => Some(&it.trailer),
            Self::CallchainDeferred(it) => Some(&it.trailer),
            Self::Other(it) => it.trailer.as_ref(),
            _ => None,
        }
    }

    pub(crate) fn header(&self) -> (Kind, u16) {
        match self {
            Self::Sample(it) => (Kind::SAMPLE, it.misc),
            Self::Mmap(it) => it.header(),
            Self::Comm(it) => (Kind::COMM, it.misc),
            Self::Fork(it) => (Kind::FORK, it.misc),
            Self::Exit(it) => (Kind::EXIT, it.misc),
            Self::Lost(it) => (Kind::LOST, it.misc),
            Self::LostSamples(it) => (Kind::LOST_SAMPLES, it.misc),
            Self::Throttle(it) => (Kind::THROTTLE, it.misc),
            Self::Unthrottle(it) => (Kind::UNTHROTTLE, it.misc),
            Self::Switch(it) if it.other.is_some() => (Kind::SWITCH_CPU_WIDE, it.misc),
            Self::Switch(it) => (Kind::SWITCH, it.misc),
            Self::Ksymbol(it) => (Kind::KSYMBOL, it.misc),
            Self::CallchainDeferred(it) => (Kind::CALLCHAIN_DEFERRED, it.misc),
            Self::FinishedRound => (Kind::FINISHED_ROUND, 0),
            Self::FinishedInit => (Kind::FINISHED_INIT, 0),
            Self::BuildId(it) => (Kind::BUILD_ID, it.stored_misc()),
            Self::CpuMap(_) => (Kind::CPU_MAP, 0),
            Self::ThreadMap(_) => (Kind::THREAD_MAP, 0),
            Self::IdIndex(_) => (Kind::ID_INDEX, 0),
            Self::EventUpdate { .. } => (Kind::EVENT_UPDATE, 0),
            Self::Other(it) => (it.kind, it.misc),
        }
    }
}
