//! Why opening fails.

use std::io;

use crate::host::Refusal;

/// Why a recording cannot start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum OpenError {
    /// The kernel refused this event.
    #[error("cannot record {0}: {1}")]
    Refused(String, Refusal),
    /// There is no such process or thread.
    #[error("there is no {0} {1}; `ps -eLf` lists the running ones")]
    NoTarget(&'static str, u32),
    /// The event exists on none of the chosen CPUs.
    #[error("cannot record {0}: it is not available on any of the chosen CPUs; widen -C")]
    NoCpu(String),
    /// A call on an open event failed.
    #[error("cannot set up the events: {0}")]
    Io(#[from] io::Error),
}
