//! Builds a profile from the items of a pipeline.

mod builder;
mod caveats;
mod collector;
mod error;
mod events;
mod fold;
mod jit;
mod kernel;
mod locator;
mod merge;
mod named;
mod naming;
mod programs;
mod sites;
mod tracks;
mod weigh;
mod window;

pub use builder::ProfileBuilder;
pub(crate) use collector::{Key, MAX_STACK_DISTANCE};
pub use error::Error;
pub(crate) use fold::is_cpython_file;
pub(crate) use weigh::RunningTime;
