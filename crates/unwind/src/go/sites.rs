//! The calls that switch to the system stack.
//!
//! Before Go 1.21, `systemstack` and `asmcgocall` keep no frame, so a chain of frame pointers
//! lacks the function that called them. Only the runtime does, in about a hundred places, and the
//! frames on either side tell which.

use super::binary::Binary;
use super::table::Function;
use crate::elf::ElfAddress;
use crate::trace::{Flow, Text};

/// More than any function of the runtime, and than all of them.
const MAX_FUNCTION_SIZE: u64 = 1 << 16;
const MAX_RUNTIME_SIZE: u64 = 1 << 21;

struct Call {
    /// The start of the function that makes it.
    caller: u64,
    switch: u64,
    /// The start of the closure that it has run on the system stack.
    closure: Option<u64>,
    return_address: u64,
}

pub(crate) struct Sites(Vec<Call>);

/// What is known about one call of a switching function.
pub(crate) struct Site {
    pub(crate) switch: ElfAddress,
    /// An address in the function that runs on the system stack.
    pub(crate) callee: Option<ElfAddress>,
    /// The function that the next frame of the chain called, if it did so directly.
    pub(crate) caller: Option<ElfAddress>,
}

impl Sites {
    pub(crate) fn find(binary: &Binary) -> Self {
        let mut calls = Vec::new();
        let mut budget = MAX_RUNTIME_SIZE;
        for function in binary.table.all(binary.image) {
            let size = function.range.end.wrapping_sub(function.range.start);
            if function.name.starts_with(b"runtime.") && size <= MAX_FUNCTION_SIZE.min(budget) {
                budget -= size;
                list_calls(binary, &function, &mut calls);
            }
        }
        Self(calls)
    }

    /// The return address of the call, if the evidence fits only calls from one function.
    pub(crate) fn resolve(&self, binary: &Binary, site: &Site) -> Option<ElfAddress> {
        let callee = site.callee.and_then(|callee| start_of(binary, callee.0));
        let calls = self.0.iter().filter(|call| call.switch == site.switch.0);
        let by_caller = |call: &&Call| site.caller == Some(ElfAddress(call.caller));
        let by_closure = |call: &&Call| callee.is_some() && call.closure == callee;
        let both = calls.clone().filter(by_closure).find(by_caller);
        let mut closures = calls.clone().filter(by_closure);
        let only = closures.next().filter(|_| closures.next().is_none());
        let call = both.or(only).or_else(|| calls.clone().find(by_caller))?;
        Some(ElfAddress(call.return_address))
    }
}

fn start_of(binary: &Binary, address: u64) -> Option<u64> {
    let function = binary.function_at(address)?;
    Some(function.range.start)
}

fn list_calls(binary: &Binary, function: &Function, calls: &mut Vec<Call>) -> Option<()> {
    let range = &function.range;
    let text = binary.layout.text(binary.image, ElfAddress(range.start))?;
    let mut closure = None;
    for (start, end, flow) in text.sweep(range.start) {
        match flow {
            _ if !range.contains(&start) => break,
            Flow::Call(Some(target)) => {
                let callee = binary.function_at(target);
                if callee.is_some_and(|callee| callee.writes_sp()) {
                    calls.push(Call {
                        caller: range.start,
                        switch: target,
                        closure: closure.take(),
                        return_address: end,
                    });
                }
            }
            _ => closure = function_taken(binary, &text, start, end).or(closure),
        }
    }
    Some(())
}

/// The function whose address a `lea` takes, directly or as a constant closure.
fn function_taken(binary: &Binary, text: &Text, start: u64, end: u64) -> Option<u64> {
    let &[0x48 | 0x4c, 0x8d, modrm, a, b, c, d] = text.from(start).first_chunk()? else {
        return None;
    };
    let mut target = end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into());
    if !binary.layout.is_code(ElfAddress(target)) {
        let bytes = binary
            .image
            .get(binary.layout.range_from(ElfAddress(target))?)?;
        target = u64::from_le_bytes(*bytes.first_chunk()?);
    }
    start_of(binary, target).filter(|&function| modrm & 0xc7 == 5 && function == target)
}
