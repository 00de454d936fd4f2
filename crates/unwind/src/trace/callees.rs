//! Whether a function returns, as far as a short look at it tells.

use rustc_hash::FxHashSet;

use super::{Flow, Text};
use crate::arch::Arch;

impl Text<'_> {
    /// Whether a trace must not go on after a call of `callee`.
    ///
    /// 32-bit code leaves the arguments of a call that never returns on the stack, so the block that
    /// happens to follow has another depth. Elsewhere it has the same, or is seen to be a function.
    pub(super) fn ends_at_call_of(&self, callee: u64) -> bool {
        self.arch == Arch::X86 && self.returns(callee, 0, &mut 64) == Some(false)
    }

    /// Whether a path leads from `callee` to a return, through calls of which the same holds.
    pub(super) fn surely_returns(&self, callee: u64) -> bool {
        self.returns(callee, 4, &mut 4096) == Some(true)
    }

    /// Looks into calls nested `depth` deep, and at `budget` instructions in all.
    fn returns(&self, callee: u64, depth: u8, budget: &mut usize) -> Option<bool> {
        // With each address goes whether every call on the way there is known to return.
        let (mut pending, mut seen) = (vec![(callee, true)], FxHashSet::default());
        let mut verdict = Some(false);
        while let Some((at, sure)) = pending.pop() {
            if !seen.insert(at) {
                continue;
            }
            *budget = budget.checked_sub(1)?;
            let (length, flow) = self.flow(at)?;
            let next = at.wrapping_add(length);
            match flow {
                Flow::Return if sure => return Some(true),
                Flow::Return | Flow::Tail { .. } | Flow::Indirect => verdict = None,
                Flow::Halt => {}
                Flow::Jump(target) => pending.push((target, sure)),
                Flow::Branch(target) => pending.extend([(target, sure), (next, sure)]),
                Flow::Call(inner) => {
                    let inner = inner.zip(depth.checked_sub(1)).filter(|_| sure);
                    let returns =
                        inner.and_then(|(inner, depth)| self.returns(inner, depth, budget));
                    pending.push((next, returns == Some(true)));
                }
                Flow::Next | Flow::Padding | Flow::Syscall => pending.push((next, sure)),
            }
        }
        verdict
    }
}
