//! Leaving generated code at the places where it has no frame, and its instructions do not show
//! that. The walk would take the caller's frame for this one's, and skip the caller.

use prec_unwind::{JitFrame, JitStep};

use super::layout::Version;
use super::objects::words;
use crate::Memory;

/// Code starts at a multiple of this, after a header of at most this size.
const ALIGNMENT: usize = 32;
const RBP: u8 = 6;
/// From node 26, deoptimization fills code with this.
const INT3: u8 = 0xcc;

pub(super) fn step(
    frame: &JitFrame<'_>,
    memory: &dyn Memory,
    version: &Version,
) -> Option<JitStep> {
    let (pc, sp) = (frame.registers.pc()?, frame.registers.sp()?);
    if !frame.is_exact {
        return None;
    }
    let offset = pc as usize % ALIGNMENT;
    let (start, mut bytes) = (
        pc.checked_sub((ALIGNMENT + offset) as u64)?,
        [0; 2 * ALIGNMENT + 8],
    );
    let is_read = memory.read_code(start, &mut bytes) == bytes.len();
    if (!is_read || bytes[ALIGNMENT + offset] == INT3) && is_overwritten(memory, pc) {
        return without_code(frame, pc, sp);
    }
    if !is_read {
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

/// Whether the instruction that ran at `pc` is certainly not there any more.
pub(super) fn is_overwritten(memory: &dyn Memory, pc: u64) -> bool {
    let mut byte = [0];
    memory.read_code(pc, &mut byte) == 0 || byte == [INT3]
}

/// A call has its target in rcx, which shows the first two instructions. Nothing shows the last
/// few, so the frame that the frame pointer gives is checked when it is named.
fn without_code(frame: &JitFrame<'_>, pc: u64, sp: u64) -> Option<JitStep> {
    const RCX: u8 = 2;
    let fp = frame.registers.get(RBP)?;
    let target = (frame.registers.get(RCX)).filter(|it| it.is_multiple_of(ALIGNMENT as u64));
    let (slot, fp, is_inferred) = match target.map(|it| pc.wrapping_sub(it)) {
        Some(0) => (sp, fp, false),
        // After `push rbp`.
        Some(1) if frame.stack.word(sp) == Some(fp) => (sp.checked_add(8)?, fp, false),
        _ => (fp.checked_add(8)?, frame.stack.word(fp)?, true),
    };
    Some(JitStep::Caller {
        pc: frame.stack.word(slot)?,
        sp: slot.checked_add(8)?,
        fp: Some(fp),
        is_inferred,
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
