//! The errors of applying a rule.

/// Why a value could not be worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// The memory at this address was not copied.
    Memory(u64),
    /// A register is unknown.
    Register,
    /// The rule makes no sense.
    Malformed,
}
