//! The template interpreter, and where in it a frame is not yet built or already gone.

use std::ops::{ControlFlow, Range};

use rustc_hash::{FxHashMap, FxHashSet};

use super::emulate::{Code, Cpu, Emulation};
use super::object::{Field, Object, c_string, pointer_at};
use super::structs::Pages;
use super::vm::View;
use crate::FunctionId;

/// In words below the frame pointer.
pub(super) const SENDER_SP_SLOT: u64 = 1;
pub(super) const METHOD_SLOT: u64 = 3;
pub(super) const MONITOR_WORDS: u64 = 2;

/// There are about 280, and a few dozen exits.
const MAX_CODELETS: usize = 1024;
const MAX_EXITS: usize = 256;
/// From the end of a frame to the jump out takes a dozen instructions.
const EXIT_BUDGET: usize = 48;
/// `push %rbp; mov %rsp, %rbp`
const ENTER: [u8; 4] = [0x55, 0x48, 0x8b, 0xec];

pub(super) struct Interpreter {
    pub name: FunctionId,
    /// The parts of method entries that come before a frame, and whether one follows.
    entries: Vec<(Range<u64>, bool)>,
    /// The instructions that follow the removal of a frame.
    exits: FxHashSet<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// rbp is still the caller's. rbx has the method, and r13 the caller's stack pointer.
    Entering,
    /// The same in an intrinsic that builds no frame, and is free to overwrite rbx.
    Intrinsic,
    /// rbp is the frame's.
    Running,
    /// rbp is the caller's again.
    Leaving,
}

impl Interpreter {
    pub fn phase(&self, pc: u64, is_exact: bool) -> Phase {
        match self.entries.iter().find(|it| it.0.contains(&pc)) {
            Some((_, true)) if is_exact => Phase::Entering,
            Some(_) => Phase::Intrinsic,
            None if self.exits.contains(&pc) => Phase::Leaving,
            None => Phase::Running,
        }
    }
}

impl View<'_> {
    pub fn read_interpreter(self, blob: &Object, code: &Code) -> Option<Interpreter> {
        let (layout, memory) = (&self.vm.layout.interpreter, &Pages::new(self.memory));
        let queue = Object::read(memory, pointer_at(memory, layout.queue)?, layout.queue_size)?;
        let mut start = queue.pointer(layout.buffer)?;
        let end = start + u64::try_from(queue.int(layout.queue_end)?).ok()?;
        let (mut entries, mut descriptions) = (Vec::new(), FxHashMap::default());
        for _ in 0..MAX_CODELETS {
            if start >= end {
                let (name, exits) = (self.vm.stub("Interpreter"), find_exits(code));
                return Some(Interpreter {
                    name,
                    entries,
                    exits,
                });
            }
            let within = start.checked_sub(blob.address)? as usize;
            let member = |field: Field| Field {
                offset: within + field.offset,
                ..field
            };
            let size = usize::try_from(blob.int(member(layout.codelet_size))?).ok()?;
            let description = blob.pointer(member(layout.codelet_description));
            let is_entry = *descriptions.entry(description).or_insert_with(|| {
                let text = description.and_then(|it| c_string(memory, it));
                text.is_some_and(|it| it.starts_with("method entry point"))
            });
            if is_entry {
                let bytes = blob.bytes.get(within..within + size)?;
                let enter = bytes.windows(ENTER.len()).position(|it| it == ENTER);
                let len = enter.map_or(size, |at| at + ENTER.len());
                entries.push((start..start + len as u64, enter.is_some()));
            }
            start += size as u64;
        }
        None
    }
}

/// Every exit is `leave`, a `pop` of the return address, and a `mov` to rsp.
fn find_exits(code: &Code) -> FxHashSet<u64> {
    let is_exit = |&at: &usize| {
        let ([0xc9, 0x41, rest @ ..] | [0xc9, rest @ ..]) = &code.bytes[at..] else {
            return false;
        };
        matches!(rest, [0x58..=0x5f, 0x48 | 0x49, 0x8b, 0xe0..=0xe7, ..])
    };
    let mut exits = FxHashSet::default();
    for at in (0..code.bytes.len()).filter(is_exit).take(MAX_EXITS) {
        let mut emulation = Emulation::new(code, Cpu::unknown(code.start + at as u64 + 1));
        emulation.run(EXIT_BUDGET, |_, _| ControlFlow::<()>::Continue(()));
        exits.extend(emulation.visited);
    }
    exits
}
