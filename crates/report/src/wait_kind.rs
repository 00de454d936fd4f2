//! The kinds of wait.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum WaitKind {
    Lock,
    /// A futex used to wait for work or for another thread, which is no sign of contention.
    Condition,
    Sleep,
    Poll,
    Io,
    Child,
    Preempted,
    Other,
    /// There is no stack to tell.
    Unknown,
}

impl WaitKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Condition => "lock (condition)",
            Self::Sleep => "sleep",
            Self::Poll => "poll",
            Self::Io => "I/O",
            Self::Child => "child",
            Self::Preempted => "preempted",
            Self::Other => "other",
            Self::Unknown => "unknown",
        }
    }
}
