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

/// Why a recording cannot be read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// The input itself failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The input is something else, which the text describes.
    #[error("not a perf.data file: {0}")]
    NotPerfData(&'static str),
    /// The input is perf.data, of a kind that cannot be read. The text gives the way around.
    #[error("{0}")]
    Unsupported(&'static str),
    /// The input is damaged.
    #[error("corrupt at offset {offset} ({offset:#x}): {cause}; copy or record the file again")]
    Corrupt {
        /// Where the damaged part starts, or the compressed record that holds it.
        offset: u64,
        /// What is wrong there.
        cause: Malformed,
    },
    /// The input claims a size beyond the [`limits`](crate::limits).
    #[error(
        "at offset {offset} ({offset:#x}) the file claims {size} bytes of {what}, over the limit \
         of {limit}; it is probably corrupt"
    )]
    OverLimit {
        /// Where the claim is made.
        offset: u64,
        /// What it is about.
        what: &'static str,
        /// The size claimed.
        size: u64,
        /// The size allowed.
        limit: u64,
    },
}

impl Malformed {
    pub(crate) fn at(self, offset: u64) -> ReadError {
        ReadError::Corrupt {
            offset,
            cause: self,
        }
    }
}

impl From<Malformed> for std::io::Error {
    fn from(cause: Malformed) -> Self {
        Self::new(std::io::ErrorKind::InvalidInput, cause)
    }
}

/// Something is missing from a recording, but the rest of it can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Warning {
    /// The input ends early.
    #[error("the file is truncated; every whole record before offset {offset} was read")]
    Truncated {
        /// Where the whole records end.
        offset: u64,
    },
    /// The recorder has not closed the file.
    #[error(
        "the recording is unfinished: its recorder was killed or is still running, so the last \
         records and the table of build ids are missing"
    )]
    Unfinished,
    /// The file grew while it was being read.
    #[error("the file is still growing; what was added after it was opened was not read")]
    Growing,
    /// The file is the head of a directory, whose other files hold the samples.
    #[error("`perf record --threads` keeps the samples in other files; give their directory")]
    PartOfDirectory,
    /// A header feature is cut off or points outside the file. Only the first is reported.
    #[error("the header features are cut off or damaged, starting with {0}")]
    MissingFeature(crate::Feature),
}
