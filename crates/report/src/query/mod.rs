//! Questions about a [`Profile`](crate::Profile): filter and group its stacks, and rank functions
//! and their callers and callees. prec's own views are built on these answers.
//!
//! [`Profile::query`](crate::Profile::query) selects every [`Stack`]. Each sum is a [`Weight`],
//! which also says how much of it is estimated, inferred or cut.
//!
//! ```no_run
//! use prec_format::Reader;
//! use prec_report::{Options, Profile};
//! use prec_symbols::Finder;
//!
//! let profile = Profile::read(Reader::open("perf.data")?, Finder::new(), &Options::default())?;
//! let running = profile.query().filter(|stack| !stack.is_waiting());
//!
//! // The function with the most self time in each process.
//! for (pid, process) in running.group_by(|stack| stack.pid()) {
//!     if let Some(top) = process.functions().first() {
//!         let (own, all) = (top.self_weight.total, process.weight().total);
//!         println!("{pid}: {} has {own} of {all} {:?}", top.function.name(), profile.unit());
//!     }
//! }
//!
//! // Who calls malloc?
//! for malloc in profile.functions_named("malloc") {
//!     for (caller, weight) in running.callers(malloc) {
//!         println!("{}: {} ({} inferred)", caller.name(), weight.total, weight.inferred);
//!     }
//! }
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The same profile always gives the same answers in the same order. A question takes one pass
//! over the selected stacks, or over their frames if it is about functions, and then sorts its
//! answer.

pub(crate) mod around;
mod calls;
mod function;
mod selection;
mod stack;
mod weight;

pub use calls::FunctionWeights;
pub use function::{Frame, Function};
pub use selection::Query;
pub use stack::Stack;
pub use weight::Weight;

pub use crate::profile::{State, Unit};
pub use crate::wait_kind::WaitKind;
