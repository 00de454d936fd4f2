//! Why a recording could not start, or has failed.

use std::io;

use prec_record::OpenError;
use prec_record::host::Refusal;
use prec_record::launch::LaunchError;

/// Why a recording could not start, or has failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine, or the namespaces that we run in, would give wrong results.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The command cannot be run.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// The command would lose its events at exec, as a setuid program does. This is the message.
    #[error("{0}")]
    Unrecordable(String),
    /// The events cannot be opened.
    #[error(transparent)]
    Open(#[from] OpenError),
    /// This step of starting failed.
    #[error("cannot {0}")]
    Start(&'static str, #[source] io::Error),
    /// The sink failed.
    #[error(transparent)]
    Sink(io::Error),
    /// The recording has already ended.
    #[error("the recording has already ended")]
    Ended,
    /// The pipeline's thread has panicked.
    #[error("the writer thread failed")]
    Panicked,
}

impl Error {
    pub(crate) fn starting(error: io::Error) -> Self {
        Self::Start("start recording", error)
    }
}
