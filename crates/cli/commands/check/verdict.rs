//! The result of one check.

use prec_record::host::Refusal;

pub enum Verdict {
    /// It works; what was seen.
    Works(String),
    /// It works in part: what does, and why not all.
    Partly(String, Refusal),
    Fails(Refusal),
}
