//! One module for each subcommand.

pub mod annotate;
pub mod archive;
pub mod check;
pub mod diff;
pub mod dump;
pub mod list;
pub mod manual;
pub mod record;
pub mod report;
pub mod top;
pub mod unwind;
