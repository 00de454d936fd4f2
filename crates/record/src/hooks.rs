//! What cannot wait for the pipeline, for a language runtime whose frames do not last.

use std::panic::RefUnwindSafe;

/// Called by the recorder's threads.
pub trait RuntimeHooks: Send + Sync + RefUnwindSafe {
    /// A process has just mapped code from `path`. A drain calls this, so it must not block.
    fn mapped(&self, pid: i32, path: &[u8]);

    /// A process has just made another. It must not block either.
    fn forked(&self, parent: i32, child: i32);

    /// Whether the process seems to hold such a runtime, so that a wait needs a capture.
    fn has_runtime(&self, pid: i32) -> bool;

    /// Whether some process does and BPF makes no captures, so that waits must be read while they last.
    fn needs_readings(&self) -> bool;

    /// Reads the frames of a blocked thread, whose stack pointer is `sp`. Each result is whole words,
    /// and goes to the pipeline as a [capture](prec_format::StackExtension::is_capture).
    fn capture(&self, pid: i32, tid: i32, sp: u64) -> Vec<Vec<u8>>;
}
