//! Leaving generated code at the two places where it has no frame, and its instructions do not show
//! that. The walk would take the caller's frame for this one's, and skip the caller.

use prec_unwind::{JitFrame, JitStep};

use super::layout::Version;
use super::objects::words;
use crate::Memory;

/// Code starts at a multiple of this, after a header of at most this size.
const ALIGNMENT: usize = 32;

pub(super) fn step(
    frame: &JitFrame<'_>,
    memory: &dyn Memory,
    version: &Version,
) -> Option<JitStep> {
    const RBP: u8 = 6;
    let (pc, sp) = (frame.registers.pc()?, frame.registers.sp()?);
    if !frame.is_exact {
        return None;
    }
    let offset = pc as usize % ALIGNMENT;
    let (start, mut bytes) = (
        pc.checked_sub((ALIGNMENT + offset) as u64)?,
        [0; 2 * ALIGNMENT + 8],
    );
    if memory.read_code(start, &mut bytes) < bytes.len() {
        return None;
    }
    let (before, code) = bytes.split_at(ALIGNMENT);
    let header = &before[ALIGNMENT - version.instructions_start as usize..];
    let is_start = words(header).take(2).all(|it| it.address().is_some());
    let (pc, sp) = match baseline_prologue_size(code) {
        Some(size) if is_start && offset <= size => (frame.stack.word(sp)?, sp.checked_add(8)?),
        _ => (frame.registers.get(return_register(&code[offset..])?)?, sp),
    };
    Some(JitStep::Caller {
        pc,
        sp,
        fp: frame.registers.get(RBP),
        is_inferred: false,
    })
}

/// Baseline code passes its frame's size and its bytecode to a builtin, which sets up the frame.
fn baseline_prologue_size(code: &[u8]) -> Option<usize> {
    match code {
        // `mov ebx, SIZE` or `xor ebx, ebx`, and `mov r12, BYTECODE`
        [0xbb, _, _, _, _, 0x49, 0xbc, ..] => Some(15),
        [0x33, 0xdb, 0x49, 0xbc, ..] => Some(12),
        _ => None,
    }
}

/// Optimized code drops surplus arguments while one of r8 to r15 holds its return address.
fn return_register(code: &[u8]) -> Option<u8> {
    match *code {
        // `lea rsp, [rsp + 8 * COUNT]`, perhaps plus 8, then `push` and `ret`
        [
            0x48 | 0x4a,
            0x8d,
            0x24,
            _,
            0x41,
            push @ 0x50..=0x57,
            0xc3,
            ..,
        ]
        | [
            0x48 | 0x4a,
            0x8d,
            0x64,
            _,
            _,
            0x41,
            push @ 0x50..=0x57,
            0xc3,
            ..,
        ] => Some(8 + push - 0x50),
        _ => None,
    }
}
