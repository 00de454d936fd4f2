//! Builds a profile from a recording, and writes it as text, a page, a flame graph, pprof or a Firefox profile.
//!
//! Reading has two steps. The first takes the items of a pipeline and sums samples by stack, with each frame
//! as an offset in a binary, so that memory follows the number of distinct stacks. The second names
//! each distinct frame once.
//!
//! [`Profile::read`] does both. Then [`Profile::write`] writes a format, and [`query`] answers
//! questions about stacks and functions.

#![forbid(unsafe_code)]

mod abridge;
mod call_paths;
mod cause;
mod collect;
mod compare;
mod fit;
mod frame_filter;
mod hotspot;
mod intern;
mod label;
mod options;
mod output;
mod profile;
pub mod query;
mod sources;
mod summary;
mod tracks;
mod tree;
mod wait_kind;
mod wait_names;
mod wait_stack;

pub use collect::{Error, ProfileBuilder};
#[doc(hidden)]
pub use compare::Comparison;
#[doc(hidden)]
pub use fit::wrap;
pub use frame_filter::FramePattern;
pub use options::{Column, Filter, Format, GroupBy, Options, Style, TimeRange, View};
#[doc(hidden)]
pub use output::{ServerLimits, ServerProfile, TopTable};
pub use profile::Profile;
#[doc(hidden)]
pub use sources::Sources;
