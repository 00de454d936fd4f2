//! A handle to one of a profile's stacks.

use std::fmt;

use prec_format::StackEnd;

use super::function::{Frame, Function};
use super::weight::Weight;
use crate::profile::{self, Entry, Profile, State, Thread};

/// Samples or waits that share a thread, a state and a call stack.
///
/// Two stacks can have the same frames, as when their addresses differ within a function.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    pub(crate) profile: &'a Profile,
    pub(crate) entry: &'a Entry,
}

impl Profile {
    /// The stack that a sample on the timeline refers to.
    pub(crate) fn stack(&self, number: u32) -> Stack<'_> {
        Stack {
            profile: self,
            entry: &self.entries[number as usize],
        }
    }
}

impl<'a> Stack<'a> {
    /// The process id; `u32::MAX` if the recording does not give it.
    pub fn pid(self) -> u32 {
        self.thread().pid
    }

    /// The thread id; `u32::MAX` if the recording does not give it.
    pub fn tid(self) -> u32 {
        self.thread().tid
    }

    /// The name that the thread had at the time, which perf calls its comm.
    pub fn thread_name(self) -> &'a str {
        &self.thread().name
    }

    /// The name of the process.
    pub fn process_name(self) -> &'a str {
        &self.thread().process
    }

    /// Whether the thread ran or waited, and for what.
    pub fn state(self) -> State {
        self.entry.state
    }

    /// Whether the thread was off the CPU.
    pub fn is_waiting(self) -> bool {
        matches!(self.state(), State::Waiting(_))
    }

    /// Every frame, the innermost first, with inlined functions and the kernel's. There may be none.
    pub fn frames(self) -> impl Iterator<Item = Frame<'a>> {
        let code = &self.profile.code;
        self.raw_frames().map(move |frame| Frame {
            function: Function {
                code,
                id: frame.function,
            },
            is_inlined: frame.inlined,
        })
    }

    /// Whether the stack is known to reach its root. One that the kernel walked by frame pointers
    /// is neither whole nor [cut](Self::cut), since nothing says why it ends.
    pub fn is_whole(self) -> bool {
        self.entry.note.is_some() && self.cut().is_none()
    }

    /// Why the stack lacks its root, if it is known to.
    pub fn cut(self) -> Option<StackEnd> {
        self.entry.cut()
    }

    /// Whether some frame comes from a heuristic, or from bytes read at another moment.
    pub fn is_inferred(self) -> bool {
        self.entry.note.is_some_and(|note| note.inferred)
    }

    /// Its weight, which can be zero.
    pub fn weight(self) -> Weight {
        let (total, totals) = (self.entry.weight, self.entry.totals);
        let total_if = |applies: bool| if applies { total } else { 0 };
        Weight {
            total,
            waiting: total_if(self.is_waiting()),
            estimated: match totals.estimated.min(totals.period) {
                0 => 0,
                part => (u128::from(total) * u128::from(part) / u128::from(totals.period)) as u64,
            },
            inferred: total_if(self.is_inferred()),
            cut: total_if(self.cut().is_some()),
        }
    }

    /// The number of samples, or of waits. It is an estimate where the weight is.
    pub fn count(self) -> u64 {
        self.entry.totals.count
    }

    pub(crate) fn thread(self) -> &'a Thread {
        &self.profile.threads[self.entry.thread as usize]
    }

    /// Like [`frames`](Self::frames), as the profile stores them.
    pub(crate) fn raw_frames(self) -> impl Iterator<Item = profile::Frame> {
        self.profile.frames(self.entry.stack)
    }
}

impl fmt::Debug for Stack<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stack")
            .field("thread", self.thread())
            .field("state", &self.state())
            .field("weight", &self.weight())
            .field("frames", &self.frames().collect::<Vec<_>>())
            .finish()
    }
}
