//! The events that record waits for the kernel's locks.

use prec_util::tracepoint::LOCK_STACK_EVENT;

use super::{Catalog, Group, Rate};
use crate::host::Refusal;

/// A dump takes longer than most waits for a spinlock, so only some waits get one.
const STACKS_PER_SECOND: u64 = 499;

impl Catalog {
    /// The two tracepoints as `perf lock record` has them, and one more that brings user stacks.
    pub(crate) fn lock_events(&self) -> Result<Vec<Group>, Refusal> {
        self.tracefs().map_err(|error| error.refusal())?;
        // The last to be opened fires first, so the time of its dump is not counted as waiting.
        let names = ["begin", "end", "begin"].map(|it| format!("lock:contention_{it}"));
        let mut groups = self.parse(&names).map_err(|_| {
            Refusal::new(
                "this kernel has no lock:contention_begin and lock:contention_end tracepoints",
                "use Linux 5.19 or later; --off-cpu shows the kernel locks that threads sleep on",
            )
        })?;
        // perf pairs a start with an end by their kernel stacks.
        let stacks = [true, true, false];
        for (spec, is_kernel_only) in groups.iter_mut().flat_map(|it| &mut it.events).zip(stacks) {
            (spec.has_no_user_stack, spec.rate) = (is_kernel_only, Some(Rate::Period(1)));
            if !is_kernel_only {
                spec.name = LOCK_STACK_EVENT.into();
                spec.rate = Some(Rate::Frequency(STACKS_PER_SECOND));
            }
        }
        Ok(groups)
    }
}
