//! Finds and names the frames of language runtimes. It is internal to prec, and has no stable API.
//!
//! [`recognise`] tells whether a binary is a runtime. Each process that maps it gets a [`Runtime`],
//! which may step out of generated code during a walk, and afterwards adds its [`Frames`] to the
//! native ones. All that it knows of the process comes through a [`Memory`], and is untrusted.

#![forbid(unsafe_code)]

mod exports;
mod frames;
mod functions;
mod hotspot;
mod memory;
pub mod python;
mod runtime;
mod v8;

use std::sync::Arc;

pub use exports::{Exports, Symbol};
pub use frames::{Frame, Frames, Link, Problem};
pub use functions::{FunctionId, Functions};
pub use memory::Memory;
pub use prec_util::language::{Function, Language};
pub use runtime::{Build, Process, Runtime, Walked, When};

type Recogniser = fn(&Exports<'_>) -> Option<Arc<dyn Build>>;

/// One for each runtime. Every mapped binary is shown to each, so they must refuse quickly.
const RECOGNISERS: &[Recogniser] = &[hotspot::recognise, python::recognise, v8::recognise];

/// The runtime that a binary holds, if any.
pub fn recognise(exports: &Exports<'_>) -> Option<Arc<dyn Build>> {
    RECOGNISERS.iter().find_map(|recognise| recognise(exports))
}
