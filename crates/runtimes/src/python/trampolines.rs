//! The interpreter's own perf support, from 3.12.
//!
//! With it, each call goes through a *trampoline*: a copy of a few instructions, one for each code
//! object. Before a copy first runs, its function is written to `/tmp/perf-PID.map`. Copies are not
//! reused, so a return address in one names its function exactly.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use prec_unwind::{Arch, JitFrame, JitStep};
use prec_util::language::{Function, Language::Python};
use rustc_hash::FxHashMap;

use super::Attached;
use crate::{Frame, Frames, FunctionId, Functions, Memory, Walked};

/// A program can make functions for ever. Later ones get no names.
const MAX_MAP_SIZE: usize = 64 << 20;
const MAX_ADDRESSES: usize = 1 << 18;
/// A child runs on in the trampolines of its parent, which only that one's map names.
const MAX_ANCESTORS: usize = 16;

const ENDBR: &[u8] = b"\xf3\x0f\x1e\xfa";
/// `sub $8,%rsp; call *%rcx; add $8,%rsp; ret`
const PLAIN: &[u8] = b"\x48\x83\xec\x08\xff\xd1\x48\x83\xc4\x08\xc3";
/// `push %rbp; mov %rsp,%rbp; call *%rcx; pop %rbp; ret`
const WITH_FRAME_POINTER: &[u8] = b"\x55\x48\x89\xe5\xff\xd1\x5d\xc3";

/// The `/tmp/perf-PID.map` of one process.
pub trait PerfMap: Send + Sync {
    /// At most `limit` bytes from `offset` on. `address` lies in the process's code. `None` if there
    /// may be a file that cannot be read.
    fn read(&self, address: u64, offset: usize, limit: usize) -> Option<Vec<u8>>;

    /// Whether prec has turned the perf support on for the command that started this process.
    fn was_requested(&self) -> bool;
}

/// How far a trampoline has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// The return address is on top of the stack.
    Frameless,
    Padded,
    SavedFramePointer,
}

impl Stage {
    /// Before the instruction at `offset` in a trampoline of `size` bytes.
    fn at(offset: u64, size: u64) -> Option<Self> {
        let has = |code: &[u8]| {
            [0, ENDBR.len()]
                .map(|it| (it + code.len()) as u64)
                .contains(&size)
        };
        let (code, stage) = match () {
            _ if has(PLAIN) => (PLAIN, Self::Padded),
            _ if has(WITH_FRAME_POINTER) => (WITH_FRAME_POINTER, Self::SavedFramePointer),
            _ => return None,
        };
        let left = size.checked_sub(offset).filter(|&it| it > 0)?;
        let is_within = (2..code.len() as u64).contains(&left);
        Some(if is_within { stage } else { Self::Frameless })
    }

    /// By the code itself. The outer `None` says that this cannot be read.
    fn read(address: u64, memory: &dyn Memory) -> Option<Option<Self>> {
        const PAGE: u64 = 4096;
        let mut code = [0; 32];
        // What lies before the first one may not be mapped.
        let starts = [
            address.saturating_sub(16),
            address - (address % PAGE).min(16),
        ];
        let read =
            |start| Some((address - start, memory.read(start, &mut code))).filter(|it| it.1 > 0);
        let (at, len) = starts.into_iter().find_map(read)?;
        let stage = |start: u64| {
            let code = code.get(start as usize..len)?;
            let rest = code.strip_prefix(ENDBR).unwrap_or(code);
            let body = [PLAIN, WITH_FRAME_POINTER]
                .into_iter()
                .find(|it| rest.starts_with(it))?;
            Self::at(at - start, (code.len() - rest.len() + body.len()) as u64)
        };
        Some((0..=at).find_map(stage))
    }
}

/// An address in a trampoline.
#[derive(Clone, Copy)]
struct Trampoline {
    stage: Option<Stage>,
    /// `None` if no map names it.
    function: Option<FunctionId>,
}

#[derive(Default)]
struct Known {
    /// How much of the map has been parsed.
    offset: usize,
    /// By start: the size, and `NAME:FILE`.
    entries: BTreeMap<u64, (u64, Box<str>)>,
    /// An earlier program with this pid wrote the start of the file, and had the same addresses.
    has_stale_entries: bool,
    addresses: FxHashMap<u64, Option<Trampoline>>,
}

impl Known {
    /// Takes the whole lines of `text`, which was read from `offset`.
    fn parse(&mut self, offset: usize, text: &[u8]) {
        // Another thread may have got further meanwhile.
        let text = text.get(self.offset - offset..).unwrap_or_default();
        for line in text.split_inclusive(|&it| it == b'\n') {
            let Some(line) = line.strip_suffix(b"\n") else {
                break;
            };
            self.offset += line.len() + 1;
            if let Some((start, entry)) = entry(&String::from_utf8_lossy(line)) {
                self.has_stale_entries |= self.entries.insert(start, entry).is_some();
            }
        }
    }

    fn find(&self, address: u64) -> Option<(Option<Stage>, Function)> {
        let (start, (size, text)) = self.entries.range(..=address).next_back()?;
        let (name, file) = text.split_once(':').filter(|_| address - start < *size)?;
        let function = Function::new(Python, name.into(), file.into(), 0);
        Some((Stage::at(address - start, *size), function))
    }
}

/// `START SIZE py::NAME:FILE`, in hex.
fn entry(line: &str) -> Option<(u64, (u64, Box<str>))> {
    let hex = |it: &str| u64::from_str_radix(it.trim_start_matches("0x"), 16).ok();
    let (start, rest) = line.split_once(' ')?;
    let (size, name) = rest.split_once(" py::")?;
    Some((hex(start)?, (hex(size)?, name.into())))
}

/// Those of one process.
pub(super) struct Trampolines {
    pub map: Box<dyn PerfMap>,
    functions: Arc<Functions>,
    known: Mutex<Known>,
    parent: Option<Arc<Self>>,
}

impl Trampolines {
    pub fn new(
        map: Box<dyn PerfMap>,
        functions: Arc<Functions>,
        parent: Option<Arc<Self>>,
    ) -> Self {
        Self {
            map,
            functions,
            known: Mutex::default(),
            parent: parent.filter(|it| it.lineage().count() <= MAX_ANCESTORS),
        }
    }

    /// The frames that are trampolines, by index, with their functions.
    pub fn among(&self, walked: &Walked<'_>) -> Vec<(usize, Option<FunctionId>)> {
        let all = walked.frames.iter().map(|it| it.address).enumerate();
        all.filter(|it| walked.memory.is_generated(it.1))
            .filter_map(|(index, address)| Some((index, self.at(address, walked.memory)?.function)))
            .collect()
    }

    /// `None` if the generated code at `address` is something else.
    fn at(&self, address: u64, memory: &dyn Memory) -> Option<Trampoline> {
        if let Some(&known) = self.known().addresses.get(&address) {
            return known;
        }
        let by_code = Stage::read(address, memory);
        if by_code == Some(None) {
            return None;
        }
        let by_code = by_code.flatten();
        // After a fork both go on to make trampolines, so the child's own map comes first.
        let named = self.lineage().map_while(|it| it.look_up(address));
        let trampoline = match named.flatten().next() {
            Some((stage, function)) => Some(Trampoline {
                stage: by_code.or(stage),
                function: Some(self.functions.id(function)),
            }),
            None => by_code.map(|it| Trampoline {
                stage: Some(it),
                function: None,
            }),
        };
        let mut known = self.known();
        if known.addresses.len() >= MAX_ADDRESSES {
            known.addresses.clear();
        }
        known.addresses.insert(address, trampoline);
        trampoline
    }

    /// They have no unwind tables, and up to 3.13 no frame pointer either.
    pub fn step(&self, frame: &JitFrame<'_>, memory: &dyn Memory) -> Option<JitStep> {
        let registers = Some(frame.registers).filter(|it| it.arch() == Arch::X86_64)?;
        let (pc, sp) = (registers.pc()?, registers.sp()?);
        let stage = self
            .at(pc.wrapping_sub((!frame.is_exact).into()), memory)?
            .stage?;
        let slot = sp.checked_add(if stage == Stage::Frameless { 0 } else { 8 })?;
        let Some(pc) = frame.stack.word(slot) else {
            return Some(JitStep::OutOfStack(slot));
        };
        const FRAME_POINTER: u8 = 6;
        Some(JitStep::Caller {
            pc,
            sp: slot.checked_add(8)?,
            fp: match stage {
                Stage::SavedFramePointer => frame.stack.word(sp),
                _ => registers.get(FRAME_POINTER),
            },
            is_inferred: false,
        })
    }

    /// The outer `None` says that the map may lack entries.
    fn look_up(&self, address: u64) -> Option<Option<(Option<Stage>, Function)>> {
        let (found, offset) = {
            let known = self.known();
            (
                known.find(address).filter(|_| !known.has_stale_entries),
                known.offset,
            )
        };
        if found.is_some() {
            return Some(found);
        }
        let room = MAX_MAP_SIZE - offset;
        let text = self.map.read(address, offset, room)?;
        let mut known = self.known();
        known.parse(offset, &text);
        Some(known.find(address)).filter(|it| it.is_some() || text.len() < room)
    }

    fn lineage(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |it| it.parent.as_deref())
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Attached {
    /// Shows each trampoline as its function. `evaluators` are the indexes of the native frames that
    /// evaluate bytecode, each of which should have been called by one.
    pub(super) fn add_trampolines(
        &self,
        trampolines: &[(usize, Option<FunctionId>)],
        evaluators: &[usize],
        walked: &Walked<'_>,
        frames: &mut Frames,
    ) {
        // The frames stay, so that a report can look for them in a jitdump.
        if trampolines.iter().all(|it| it.1.is_none()) {
            return frames.miss(Python, "/tmp/perf-PID.map could not be read or lacks them; with -X perf_jit, a report takes their names from the jitdump");
        }
        for &(index, function) in trampolines {
            let frame = function.map(|it| Frame::new(it, None)).unwrap_or_else(|| {
                frames.miss(
                    Python,
                    "/tmp/perf-PID.map lacks them, as it lacks the calls from before a fork",
                );
                self.placeholder("unknown Python function")
            });
            frames.replace(index, frame);
        }
        // The caller of the last frame of a cut stack is not known.
        for &index in evaluators
            .iter()
            .filter(|&&it| it + 1 < walked.frames.len())
        {
            if trampolines
                .binary_search_by_key(&(index + 1), |it| it.0)
                .is_err()
            {
                frames.add_above(index, self.placeholder("missing Python frames"));
                frames.miss(
                    Python,
                    "they were called while the interpreter's perf support was off",
                );
            }
        }
    }
}
