//! Decides how to leave the frame at an address, from the module alone.

mod fallback;
mod go;
mod make;

use crate::go::Switch;
use crate::row::Row;
pub(crate) use fallback::{Fallback, fallback};
pub(crate) use make::make;

/// How to leave a frame. It depends on no sample, so it can be cached.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// It is the first frame of its thread.
    Root,
    /// It is the made-up caller of a coroutine's first function.
    CoroutineRoot,
    /// It is a root in the thread that `clone` has just made. The plan is for the old thread.
    AfterClone(Box<Plan>),
    /// A table describes it.
    Row(Row),
    /// The code suggests these rows. The first that leads to a call is taken.
    Guesses(Vec<Guess>),
    GoSwitch(Switch),
    /// C has called Go here. The row leads to where the goroutine last left Go.
    GoCallback(Row),
    /// The table's entry is malformed.
    Malformed,
    /// Nothing describes it.
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Guess {
    pub(crate) row: Row,
    pub(crate) risk: Risk,
}

/// How a guess may be wrong and still lead to a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Risk {
    None,
    /// The frame pointer may be a caller's, so that a frame is skipped.
    SkipsFrame,
    /// The function may have a frame after all, with an old return address on top.
    StaleReturnAddress,
}

impl From<Row> for Guess {
    fn from(row: Row) -> Self {
        let risk = Risk::None;
        Self { row, risk }
    }
}
