//! What can go wrong.

use crate::RecordKind;

/// Why one record cannot be decoded or encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Malformed {
    /// The bytes end before the record does.
    #[error("the data ends in the middle of a record")]
    Incomplete,
    /// The record is smaller than the fields it must hold.
    #[error("a {kind} record of {size} bytes is too short for its fields")]
    TooShort {
        /// The record's type.
        kind: RecordKind,
        /// Its size.
        size: usize,
    },
    /// The record would not fit its 16-bit size.
    #[error("a {kind} record of {size} bytes exceeds the format's limit of 65528")]
    TooLarge {
        /// The record's type.
        kind: RecordKind,
        /// The size it would have.
        size: usize,
    },
    /// A sample carries an id that no event lists.
    #[error("a sample has the id {0}, which belongs to no event")]
    UnknownId(u64),
    /// A record refers to an event index beyond the list.
    #[error("a record belongs to event {0}, which is not declared")]
    UnknownEvent(usize),
    /// A field holds a value that the format does not allow.
    #[error("{0}")]
    Invalid(&'static str),
}
