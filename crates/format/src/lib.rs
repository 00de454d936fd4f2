//! Reads and writes perf.data.

mod notes;

pub use notes::{OFF_CPU_EVENT, StackEnd, StackNote, WaitNote};
