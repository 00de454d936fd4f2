//! Visits the instructions that can be reached from an address, each once.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::{ControlFlow, Range};

use iced_x86::InstructionInfoFactory;
use rustc_hash::FxHashMap;

use super::machine::Machine;
use super::{Flow, Text, aarch64, x86};
use crate::arch::Arch;
use crate::value::Value;

/// Paths are copied at each branch, so their lists of calls must stay short.
const MAX_CALLS: usize = 128;

/// One way through the code.
#[derive(Clone)]
pub(super) struct Path {
    /// The state before the instruction at `machine.at`.
    pub(super) machine: Machine,
    /// The stack pointer at each call so far, and the callee if it is known.
    pub(super) calls: Vec<(Value, Option<u64>)>,
    /// Only padding has come since the last call, which may be one that never returns.
    after_call: bool,
}

impl Path {
    fn return_from_call(&mut self, callee: Option<u64>) {
        let call = (self.machine.sp(), callee);
        if !self.calls.contains(&call) {
            self.calls.push(call);
        }
        self.machine.forget_results();
        self.after_call = true;
    }
}

pub(super) struct Search<'a> {
    text: &'a Text<'a>,
    /// Paths that leave these addresses are dropped.
    bounds: Range<u64>,
    /// How many instructions may be visited.
    budget: usize,
    paths: VecDeque<Path>,
    /// The stack pointer with which each instruction was first reached, and `after_call` then.
    seen: FxHashMap<u64, (Value, bool)>,
    /// Two paths met with different stack pointers, as after an `alloca` or in a probing loop.
    pub(super) sp_varies: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(text: &'a Text<'a>, start: u64, budget: usize) -> Self {
        let path = Path {
            machine: Machine::new(text.arch, start),
            calls: Vec::new(),
            after_call: false,
        };
        Self {
            text,
            bounds: 0..u64::MAX,
            budget,
            paths: [path].into(),
            seen: FxHashMap::default(),
            sp_varies: false,
        }
    }

    /// Starts as if a call had just returned.
    pub(super) fn after_call(mut self, callee: Option<u64>) -> Self {
        self.paths
            .iter_mut()
            .for_each(|path| path.return_from_call(callee));
        let text = self.text;
        self.paths
            .retain(|path| !text.starts_function_after_call(path.machine.at));
        self
    }

    pub(super) fn within(self, bounds: Range<u64>) -> Self {
        Self { bounds, ..self }
    }

    /// Calls `visit` with the end and flow of each instruction, until it breaks. The path has the
    /// state after the instruction, or for a call, jump or return the state before it.
    ///
    /// Paths with fewer calls come first, since what follows a call may not be its continuation.
    pub(super) fn run<T>(
        &mut self,
        mut visit: impl FnMut(&Path, u64, Flow) -> ControlFlow<T>,
    ) -> Option<T> {
        let mut info = InstructionInfoFactory::new();
        while let Some(mut path) = self.paths.pop_front() {
            while self.is_new(&path) {
                let machine = &mut path.machine;
                let Some((length, flow)) = (match self.text.arch {
                    Arch::X86_64 | Arch::X86 => x86::execute(self.text, machine, &mut info),
                    Arch::Aarch64 => aarch64::execute(self.text, machine),
                }) else {
                    break;
                };
                let end = machine.at.wrapping_add(length);
                if let ControlFlow::Break(found) = visit(&path, end, flow) {
                    return Some(found);
                }
                path.machine.at = end;
                path.after_call &= flow == Flow::Padding;
                if path.after_call && self.text.looks_like_prologue(end) {
                    break;
                }
                match flow {
                    Flow::Next | Flow::Padding | Flow::Syscall => {}
                    Flow::Jump(target) => path.machine.at = target,
                    Flow::Branch(target) => {
                        let mut taken = path.clone();
                        taken.machine.at = target;
                        self.paths.push_front(taken);
                    }
                    Flow::Call(Some(callee)) if self.text.ends_at_call_of(callee) => break,
                    Flow::Call(_) if self.text.starts_function_after_call(end) => break,
                    Flow::Call(_) if path.calls.len() == MAX_CALLS => break,
                    Flow::Call(callee) => {
                        path.return_from_call(callee);
                        self.paths.push_back(path);
                        break;
                    }
                    Flow::Return | Flow::Tail { .. } | Flow::Indirect | Flow::Halt => break,
                }
            }
        }
        None
    }

    fn is_new(&mut self, path: &Path) -> bool {
        let (at, sp) = (path.machine.at, path.machine.sp());
        if !self.bounds.contains(&at) || self.seen.len() >= self.budget {
            return false;
        }
        match self.seen.entry(at) {
            Entry::Vacant(entry) => {
                entry.insert((sp, path.after_call));
                true
            }
            Entry::Occupied(entry) => {
                let (first_sp, after_call) = *entry.get();
                self.sp_varies |= first_sp != sp && !after_call && !path.after_call;
                false
            }
        }
    }
}
