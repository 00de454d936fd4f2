//! Plumbing that several of prec's crates need. It is for them alone, and has no stable API.

#[doc(hidden)]
pub mod human;
pub mod language;
#[doc(hidden)]
pub mod maps;
#[doc(hidden)]
pub mod pattern;
#[doc(hidden)]
pub mod prefetch;
#[doc(hidden)]
pub mod symbol;
#[doc(hidden)]
pub mod time;
#[doc(hidden)]
pub mod tracepoint;
