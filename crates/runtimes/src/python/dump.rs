//! Python's frames from the stack dump alone, up to 3.10, where each has a native frame of its own.

use std::ops::Range;
use std::sync::OnceLock;

use prec_unwind::Arch;
use prec_util::language::Language::Python;
use rustc_hash::FxHashSet;

use super::flow::{FIRST_OPCODE_END, Flow};
use super::layout::{Entry, Layout};
use super::locals::{Evaluating, Locals};
use super::{Attached, Reader, noreturn};
use crate::{Exports, Frame, Frames, Walked};

/// Ten times that of any build.
const MAX_CODE: usize = 1 << 20;

/// The evaluator of one build. Its code is followed only when a sample has come without captures.
pub(super) struct Evaluator {
    layout: Layout,
    parts: Vec<(u64, Vec<u8>)>,
    noreturn: FxHashSet<u64>,
    locals: OnceLock<Option<Locals>>,
}

impl Evaluator {
    /// `None` unless a dump is enough for this version and architecture.
    pub fn of(exports: &Exports<'_>, layout: Layout, parts: &[Range<u64>]) -> Option<Self> {
        let mut room = MAX_CODE;
        let copy = |part: &Range<u64>| {
            let len = usize::try_from(part.end.checked_sub(part.start)?).ok()?;
            room = room.checked_sub(len)?;
            Some((part.start, exports.bytes_at(part.start)?.get(..len)?.into()))
        };
        (layout.entry_kind == Entry::None && exports.arch() == Arch::X86_64).then(|| {
            let parts: Vec<_> = parts.iter().filter_map(copy).collect();
            Self {
                layout,
                noreturn: noreturn::calls(exports, &parts),
                parts,
                locals: OnceLock::new(),
            }
        })
    }

    pub fn locals(&self) -> Option<&Locals> {
        let find = || Locals::of(&Flow::of(&self.parts, &self.noreturn, &self.layout)?);
        self.locals.get_or_init(find).as_ref()
    }
}

impl Attached {
    /// What the stack dump shows of the evaluator with this index.
    pub(super) fn evaluating(&self, index: usize, walked: &Walked<'_>) -> Evaluating {
        let read = |registers| {
            let (locals, frame) = (self.build.dumped.as_ref()?.locals()?, &walked.frames[index]);
            Some(locals.read(self.process.bias, frame, registers, walked.stack))
        };
        (walked.registers.get(index).and_then(read)).unwrap_or(Evaluating::Unknown)
    }

    /// `evaluators` are the indexes of the native frames that evaluate bytecode.
    pub(super) fn add_from_dump(
        &self,
        reader: &Reader,
        evaluators: &[usize],
        walked: &Walked<'_>,
        frames: &mut Frames,
    ) {
        for &index in evaluators.iter().rev() {
            let (pointers, opcode) = match self.evaluating(index, walked) {
                Evaluating::Code(pointers, opcode) => (pointers, opcode),
                // The time of a call counts for its caller.
                Evaluating::Nothing if index == evaluators[0] => continue,
                _ => {
                    frames.add_above(index, self.placeholder("unknown Python function"));
                    frames.miss(Python, "the stack dump did not show which function ran");
                    continue;
                }
            };
            let is_outermost = walked.is_whole && Some(&index) == evaluators.last();
            let code = (reader.sightings).code(pointers, is_outermost, &reader.codes, walked);
            let Some((function, code)) = code.and_then(|it| Some((it.function?, it))) else {
                frames.add_above(index, self.placeholder("unknown Python function"));
                let mut cause =
                    String::from("a function's code was short-lived, or could not be read");
                if let Some(fix) = self.process.capturer.as_ref().and_then(|it| it.bpf_fix()) {
                    cause += &format!("; to read it at the sample with BPF, {fix}");
                }
                frames.miss(Python, cause);
                continue;
            };
            let line = || {
                let bytecode = Some(pointers.fields[0]).filter(|&it| it != 0)?;
                let first_end = bytecode.checked_add(FIRST_OPCODE_END as u64)?;
                (code.lines).at(opcode?.checked_sub(first_end)?.try_into().ok()?)
            };
            frames.add_above(index, Frame::new(function, line()));
        }
    }
}
