//! Why a binary was not found.

use std::io;

use crate::BuildId;

/// Why a binary cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Missing {
    /// There is no such file.
    #[error("not found")]
    NotFound,
    /// The file is another build.
    #[error("the file there is another build than {wanted}")]
    WrongBuild {
        /// The recorded id.
        wanted: BuildId,
        /// The id of the file that was found.
        found: Option<BuildId>,
    },
    /// No build id was recorded, and the file is not the inode that was mapped.
    #[error("the file there is not the one that was mapped, and no build id was recorded")]
    Replaced,
    /// There is no build id, and the file's contents are not those that were recorded.
    #[error("it has no build id, and the file there differs from the one that was recorded")]
    OtherContents,
    /// No build id was recorded, and the inode has changed since it was mapped.
    #[error("the file has changed since it was mapped, and no build id was recorded")]
    Changed,
    /// The file is not an ELF file.
    #[error("not an ELF file")]
    NotElf,
    /// The file cannot be read, for the given reason.
    #[error("{0}")]
    Unreadable(String),
}

impl From<io::Error> for Missing {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::NotFound,
            _ => Self::Unreadable(error.to_string()),
        }
    }
}
