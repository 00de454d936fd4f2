//! The most memory that a file can make the reader spend, whatever it claims.

const MIB: u64 = 1 << 20;

/// The attrs and ids of all events together, in bytes.
pub const EVENTS: u64 = 16 * MIB;
/// All header features together, in bytes.
pub const FEATURES: u64 = 256 * MIB;
/// The payload after one AUXTRACE or TRACING_DATA record, in bytes.
pub const PAYLOAD: u64 = 1024 * MIB;
/// A recording in file mode that arrives through a pipe and so must be held in memory, in bytes.
pub const UNSEEKABLE_FILE: u64 = 256 * MIB;
/// The history that a zstd stream may ask for, in bytes. It is what level 22 needs.
pub const ZSTD_WINDOW: u64 = 128 * MIB;

pub(crate) fn check(
    what: &'static str,
    size: u64,
    limit: u64,
    offset: u64,
) -> Result<(), crate::ReadError> {
    if size <= limit {
        return Ok(());
    }
    Err(crate::ReadError::OverLimit {
        offset,
        what,
        size,
        limit,
    })
}
