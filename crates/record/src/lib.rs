//! Opens perf events, drains their rings and describes what already runs.
//!
//! [`Settings`] say what to record, [`Opened`] holds the events, and a [`Recorder`] runs the
//! threads that turn their rings into [`Batch`]es of perf records.

mod blocked;
mod bpf;
mod drain;
pub mod events;
pub mod host;
pub mod launch;
mod open;
mod recorder;
mod ring;
mod settings;
mod stacks;
pub mod synthesize;
mod sys;

pub use bpf::BpfProgram;
pub use drain::{Batch, DumpHint, Losses};
pub use open::{OpenError, Opened, WaitSources};
pub use recorder::{Batches, Recorder};
pub use settings::{CallGraph, Settings, Target};
pub use stacks::StackReader;
pub use sys::{now, read_memory};

/// The old names of [`synthesize`] and its items.
#[deprecated(note = "renamed to `synthesize`")]
pub mod describe {
    pub use crate::synthesize::{
        ClockReading, Kernel, KernelModule, Machine, Synthesizer as Describer,
        SyscallState as Whereabouts, threads,
    };
}
