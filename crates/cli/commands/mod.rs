//! One module for each subcommand.

pub mod archive;
pub mod check;
pub mod dump;
pub mod list;
pub mod manual;
pub mod record;
pub mod report;
pub mod unwind;
