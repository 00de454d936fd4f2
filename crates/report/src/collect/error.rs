//! Why there is no profile.

use prec_symbols::names::KernelMissing;

/// Why there is no profile.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The recording cannot be read.
    #[error(transparent)]
    Read(#[from] prec_format::ReadError),
    /// A record cannot be decoded.
    #[error(transparent)]
    Malformed(#[from] prec_format::Malformed),
    /// The event that was asked for is not in the recording.
    #[error("there are no samples of {name} to show in this view; the events are {known}")]
    NoSuchEvent {
        /// What was asked for.
        name: String,
        /// The names of the events that there are.
        known: String,
    },
    /// The view needs waits.
    #[error("it has no off-CPU data; record with --off-cpu")]
    NoWaits,
    /// The view needs wake-ups.
    #[error(
        "it has no wake-ups; record with --off-cpu, as root or with CAP_PERFMON and a readable tracefs"
    )]
    NoWakeups,
    /// The view needs the tracepoints of lock contention.
    #[error("it has no waits for kernel locks; record with --kernel-locks")]
    NoKernelLocks,
    /// A critical path needs a thread.
    #[error(
        "it has no one main thread to follow; name a thread with --tid, or a process with --pid"
    )]
    NoMainThread,
    /// The wall view needs an event that follows time.
    #[error(
        "the wall view needs a cycles, cpu-clock or task-clock event; try --view cpu or --view off-cpu"
    )]
    NoRunningTime,
    /// A range in percent needs the length of the recording beforehand.
    #[error(
        "its header does not say how long it is, so --time cannot take percentages; use --from and --to"
    )]
    UnknownLength,
    /// There are samples, but the filters keep none.
    #[error("none of its samples match the filters")]
    NothingKept,
    /// No stack has the function that was asked for.
    #[error("no stack has a function named {name}; {others}")]
    NoSuchFunction {
        /// What was asked for.
        name: String,
        /// Some names that there are.
        others: String,
    },
    /// A [`FramePattern`](crate::FramePattern) cannot be read.
    #[error("it is not a regular expression ({cause}); for that very text, write '{escaped}'")]
    BadPattern {
        /// What is wrong with it.
        cause: String,
        /// The pattern that matches the text as it is.
        escaped: String,
    },
    /// The copy of kallsyms that was given cannot be used.
    #[error("cannot use the kernel symbols in {0}")]
    Kallsyms(KernelMissing),
    /// Only sums can be taken over different recordings.
    #[error(
        "they are of different recordings, whose stacks can only be added up; for this view or format, name the files of one"
    )]
    SeveralRecordings,
    /// Two recordings show these different things.
    #[error(
        "one has {0} and another {1}; choose what they share with --view and --event, or report on each"
    )]
    DifferentEvents(String, String),
    /// Two profiles that were to be compared show these different things.
    #[error(
        "the first has {0} and the second {1}; choose what they share with --view and --event, or record both with one -e"
    )]
    Incomparable(String, String),
    /// The samples of two recordings do not weigh the same.
    #[error(
        "they were sampled at different rates; add --by-period to weigh each sample by its time"
    )]
    DifferentRates,
}
