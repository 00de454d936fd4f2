//! The kinds of wait.

/// What a thread waited for, as far as the names in its stack tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum WaitKind {
    /// A mutex, a semaphore or a file lock.
    Lock,
    /// A futex used to wait for work or for another thread, which is no sign of contention.
    Condition,
    /// A timer or a signal.
    Sleep,
    /// `poll`, `select`, `epoll_wait` and the like.
    Poll,
    /// A disk, a pipe or a socket.
    Io,
    /// A child process.
    Child,
    /// A CPU, which was taken from the thread.
    Preempted,
    /// The stack shows none of the above.
    Other,
    /// There is no stack to tell.
    Unknown,
    /// A CPU, after the thread was woken.
    Runnable,
}

impl WaitKind {
    /// The name that reports give it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Condition => "lock (condition)",
            Self::Sleep => "sleep",
            Self::Poll => "poll",
            Self::Io => "I/O",
            Self::Child => "child",
            Self::Preempted => "preempted",
            Self::Runnable => "runnable",
            Self::Other => "other",
            Self::Unknown => "unknown",
        }
    }
}
