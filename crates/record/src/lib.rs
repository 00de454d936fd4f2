//! Opens perf events, drains their rings and describes what already runs.

pub mod describe;
pub mod events;
pub mod host;
pub mod launch;
