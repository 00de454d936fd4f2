//! Where the native function that evaluates bytecode lies.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl};
use prec_unwind::Arch;

use crate::{Exports, Symbol};

/// Ten times that of any build.
const MAX_SIZE: usize = 1 << 20;
const MAX_PARTS: usize = 16;
/// No function that the evaluator ends by jumping to is this large.
const LARGE_PART: u64 = 16 << 10;

/// The parts of `_PyEval_EvalFrameDefault`. A compiler moves its cold code elsewhere, and a stripped
/// binary has no name for that. So a function that it jumps into at several places is one of them.
pub(super) fn parts(exports: &Exports<'_>, symbol: Symbol) -> Vec<Range<u64>> {
    let main = symbol.address..symbol.address.saturating_add(symbol.size);
    let code = exports
        .bytes_at(main.start)
        .filter(|_| exports.arch() == Arch::X86_64)
        .unwrap_or_default();
    let code = &code[..code.len().min(symbol.size as usize).min(MAX_SIZE)];
    let jumps = Decoder::with_ip(64, code, main.start, DecoderOptions::NONE)
        .into_iter()
        .filter(|it| {
            matches!(
                it.flow_control(),
                FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
            )
        });
    let mut targets: BTreeSet<_> = jumps
        .map(|it| it.near_branch_target())
        .filter(|it| !main.contains(it))
        .collect();
    let mut parts = vec![main];
    while parts.len() < MAX_PARTS
        && let Some(target) = targets.pop_first()
    {
        let Some(function) = exports.function_at(target) else {
            continue;
        };
        let rest = targets.split_off(&function.end);
        let has_others = !std::mem::replace(&mut targets, rest).is_empty();
        // The stubs for calls to other binaries share one entry in the tables, and are aligned.
        let is_stub = target % 16 == 0
            && exports
                .bytes_at(target)
                .is_some_and(|it| it.starts_with(b"\xff\x25"));
        if !is_stub && (has_others || function.end.saturating_sub(function.start) >= LARGE_PART) {
            parts.push(function);
        }
    }
    parts
}
