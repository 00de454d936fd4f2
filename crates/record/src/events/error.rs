//! Errors in `-e` arguments.

use super::tracefs::TracefsError;

/// Why an `-e` argument was refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EventError {
    /// It cannot be understood: the text, and what is wrong with it.
    #[error("invalid event `{0}`: {1}")]
    Invalid(String, String),
    /// Nothing has this name; the others are close to it.
    #[error("no such event `{}`; {}", .0, advice(.1, "`prec list` shows what can be recorded here"))]
    Unknown(String, Vec<String>),
    /// It names a tracepoint, and those cannot be looked up.
    #[error("cannot look up tracepoint `{0}`: {1}")]
    Tracefs(String, TracefsError),
}

pub(super) fn advice(near: &[String], otherwise: &str) -> String {
    match near {
        [] => otherwise.to_owned(),
        _ => format!("did you mean `{}`?", near.join("` or `")),
    }
}
