//! Sums of stacks that keep their uncertain parts visible.

use std::ops::AddAssign;

/// The weight of some stacks, in the profile's [`Unit`](crate::query::Unit).
///
/// The other fields are parts of `total`, and may overlap. Sums saturate, since a file can claim
/// any period.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Weight {
    /// All of it.
    pub total: u64,
    /// The part that was spent off the CPU.
    pub waiting: u64,
    /// The part that is a share of short waits of which only some were sampled.
    pub estimated: u64,
    /// The part in stacks that have inferred frames.
    pub inferred: u64,
    /// The part in stacks that are known to lack their root, or all their frames.
    pub cut: u64,
}

impl AddAssign for Weight {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        self.total = self.total.saturating_add(other.total);
        self.waiting = self.waiting.saturating_add(other.waiting);
        self.estimated = self.estimated.saturating_add(other.estimated);
        self.inferred = self.inferred.saturating_add(other.inferred);
        self.cut = self.cut.saturating_add(other.cut);
    }
}
