//! The calls in the evaluator's x86-64 code that do not return. Unrelated code follows each of them.

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, SHT_DYNSYM};
use object::read::elf::{FileHeader, Rela, SectionHeader};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Exports;

const NAMES: [&str; 8] = [
    "abort",
    "__assert_fail",
    "__stack_chk_fail",
    "pthread_exit",
    "PyThread_exit_thread",
    "Py_FatalError",
    "_Py_FatalErrorFunc",
    "_Py_FatalError_TstateNULL",
];
/// Ten times those of any build.
const MAX_CALLEES: usize = 4096;
/// A larger function is taken to return.
const MAX_SIZE: usize = 4096;

/// The addresses of those calls in `parts`, which are addresses and code.
pub(super) fn calls(exports: &Exports<'_>, parts: &[(u64, Vec<u8>)]) -> FxHashSet<u64> {
    let slots = slots(exports.image()).unwrap_or_default();
    let is_through_slot = |it: &Instruction| {
        it.is_ip_rel_memory_operand() && slots.contains(&it.ip_rel_memory_address())
    };
    let never_returns = |callee: u64| {
        let code = exports.bytes_at(callee)?;
        let mut code = decode(callee, &code[..code.len().min(MAX_SIZE)]);
        let first = code.find(|it| it.mnemonic() != Mnemonic::Endbr64)?;
        if first.flow_control() == FlowControl::IndirectBranch {
            return Some(is_through_slot(&first));
        }
        let function = exports
            .function_at(callee)
            .filter(|it| it.end - callee <= MAX_SIZE as u64)?;
        let mut body = std::iter::once(first)
            .chain(code)
            .take_while(|it| it.ip() < function.end);
        Some(body.all(|it| match it.flow_control() {
            FlowControl::Return | FlowControl::IndirectBranch => false,
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch => {
                function.contains(&it.near_branch_target())
            }
            _ => true,
        }))
    };
    let known = NAMES.iter().filter_map(|it| exports.symbol(it));
    let mut known: FxHashMap<_, _> = known.map(|it| (it.address, true)).collect();
    let is_final = |it: &Instruction| match it.flow_control() {
        FlowControl::IndirectCall => is_through_slot(it),
        FlowControl::Call if known.len() < MAX_CALLEES => *known
            .entry(it.near_branch_target())
            .or_insert_with_key(|&it| never_returns(it) == Some(true)),
        _ => false,
    };
    let all = parts.iter().flat_map(|it| decode(it.0, &it.1));
    all.filter(is_final).map(|it| it.ip()).collect()
}

fn decode(address: u64, code: &[u8]) -> impl Iterator<Item = Instruction> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE).into_iter()
}

/// The entries of the global offset table that lead to one of the [`NAMES`].
fn slots(image: &[u8]) -> Option<FxHashSet<u64>> {
    let sections = FileHeader64::<LE>::parse(image)
        .ok()?
        .sections(LE, image)
        .ok()?;
    let symbols = sections.symbols(LE, image, SHT_DYNSYM).ok()?;
    let is_listed = |index| {
        let name = symbols
            .symbol(index)
            .and_then(|it| symbols.symbol_name(LE, it));
        name.is_ok_and(|name| NAMES.iter().any(|it| it.as_bytes() == name))
    };
    // `.rela.dyn` and `.rela.plt`.
    let tables = sections.iter().filter_map(|it| it.rela(LE, image).ok()?);
    let tables = tables.filter(|it| it.1 == symbols.section()).take(2);
    let listed = tables
        .flat_map(|it| it.0)
        .filter(|it| it.symbol(LE, false).is_some_and(is_listed));
    Some(listed.map(|it| it.r_offset(LE)).collect())
}
