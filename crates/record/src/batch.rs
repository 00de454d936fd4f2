//! The unit in which records leave the recorder.

/// Records from some rings, back to back, in time order only within each ring.
#[derive(Debug, Default)]
pub struct Batch {
    /// The records.
    pub bytes: Vec<u8>,
    /// The drain that sent it, and the time up to which it has now sent everything.
    pub(crate) progress: Option<(usize, u64)>,
}
