//! Follows tasks through a record stream, unwinds its samples and accounts for waits.
//!
//! A [`Pipeline`] takes perf records in time order and gives perf records back. It does not know
//! where they come from, so recording and [`Replay`] of a file are one code path. What only a
//! running system can tell comes through [`Live`].

#![forbid(unsafe_code)]

mod binaries;
mod deep;
mod live;
pub mod mapped;
mod offcpu;
mod pipeline;
mod registers;
mod replay;
mod space;
mod summary;
mod tasks;
mod workers;

#[cfg(test)]
mod tests;

pub use deep::StackWatcher;
pub use live::Live;
pub use offcpu::WaitEvents;
pub use pipeline::{Options, Pipeline, Recording};
pub use replay::Replay;
pub use space::{Mapping, Space};
pub use summary::{MissingBinary, Summary, Tally, WaitTotals};
pub use tasks::Tasks;
