//! What cannot wait for the pipeline, for a language runtime whose frames do not last.

/// Called by the recorder's threads.
pub trait RuntimeHooks: Send + Sync {
    /// A process has just mapped code from `path`. A drain calls this, so it must not block.
    fn mapped(&self, pid: i32, path: &[u8]);

    /// Reads the frames of a blocked thread, whose stack pointer is `sp`. Each result is whole words,
    /// and goes to the pipeline as a [capture](prec_format::StackExtension::is_capture).
    fn capture(&self, pid: i32, tid: i32, sp: u64) -> Vec<Vec<u8>>;
}
