//! Bytecode and machine code, with the frames that each of their offsets stands for.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::objects::{Fields, Objects, Tagged, words};
use super::source::{Shared, Sources};
use super::tables::{self, Call, Position, Safepoints, Translations};
use crate::{Frame, Function, FunctionId, Language};

/// V8 inlines far less deeply.
const MAX_INLINING_DEPTH: usize = 64;
const MAX_FRAMES: usize = 1 << 18;

/// What one piece of bytecode or machine code stands for.
pub(super) struct Code {
    /// The machine code, or the first byte of the `BytecodeArray`.
    pub addresses: Range<u64>,
    pub function: FunctionId,
    /// The id of that function's script. A regular expression has none.
    pub script: Option<i32>,
    /// Its `SharedFunctionInfo`, when this was read.
    pub shared: Tagged,
    /// It has inlined functions, but does not say where they are between calls.
    pub hides_inlined: bool,
    /// From each offset on, that run of `frames`.
    places: Vec<(u32, Run)>,
    /// The same for single calls, by the offset of their last byte. These take precedence.
    calls: Vec<(u32, Run)>,
    frames: Vec<Frame>,
}

type Run = (u32, u32);

impl Code {
    fn new(addresses: Range<u64>, shared: &Shared) -> Self {
        Self {
            addresses,
            function: shared.id,
            script: Some(shared.script.id),
            shared: shared.object,
            hides_inlined: false,
            places: Vec::new(),
            calls: Vec::new(),
            frames: Vec::new(),
        }
    }

    /// Innermost first. Without them, it is the function itself at an unknown line.
    pub fn frames_at(&self, offset: u32) -> &[Frame] {
        let (start, end) = match self.calls.binary_search_by_key(&offset, |it| it.0) {
            Ok(index) => self.calls[index].1,
            Err(_) => tables::at(&self.places, offset).unwrap_or_default(),
        };
        &self.frames[start as usize..end as usize]
    }

    /// Whether both are the same object, if they were read from the same heap.
    pub fn is_same(&self, other: &Self) -> bool {
        let identity = |it: &Self| {
            (
                it.addresses.clone(),
                it.function,
                it.script,
                it.frames.len(),
            )
        };
        identity(self) == identity(other)
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + size_of_val(&*self.places)
            + size_of_val(&*self.calls)
            + size_of_val(&*self.frames)
    }

    /// Offsets come in ascending order.
    fn add(&mut self, offset: u32, frames: &[Frame]) {
        if self.frames_at(offset) != frames {
            let run = self.keep(frames);
            self.places.push((offset, run));
        }
    }

    fn keep(&mut self, frames: &[Frame]) -> Run {
        let start = self.frames.len();
        if start + frames.len() <= MAX_FRAMES {
            self.frames.extend(frames);
        }
        (start as u32, self.frames.len() as u32)
    }
}

/// An object that holds code.
pub(super) enum Found {
    Bytecode(Tagged),
    Machine {
        /// Its `InstructionStream`.
        stream: Tagged,
        addresses: Range<u64>,
        /// Those of its `Code`.
        fields: Box<Fields>,
    },
}

impl Found {
    pub fn bytecode(objects: &Objects<'_>, object: Tagged) -> Option<Self> {
        (objects.of_type(object, objects.layout.types.bytecode)).map(|_| Self::Bytecode(object))
    }

    /// Searches at most `reach` bytes back from `pc`, for a header that its `Code` points back to.
    pub fn machine_code(objects: &Objects<'_>, pc: u64, reach: u64) -> Option<Self> {
        const BLOCK: u64 = 4096;
        const CODE_STREAM: u64 = 32;
        let (types, version) = (&objects.layout.types, &objects.layout.version);
        let mut bytes = [0; BLOCK as usize];
        for block in (pc.saturating_sub(reach) / BLOCK..=pc / BLOCK).rev() {
            if objects.raw().read(block * BLOCK, &mut bytes) < bytes.len() {
                return None;
            }
            for (index, header) in bytes.chunks_exact(16).enumerate().rev() {
                let stream = Tagged::at(block * BLOCK + 16 * index as u64);
                let start = stream.address()?.checked_add(version.instructions_start)?;
                if start % 32 != 0 || start > pc || words(header).any(|it| it.address().is_none()) {
                    continue;
                }
                let fields = objects.of_type(words(header).next_back()?, types.code);
                if let Some(fields) = fields.filter(|it| it.tagged(CODE_STREAM) == Some(stream)) {
                    let addresses = start..start + u64::from(fields.u32(version.code_size)?);
                    return addresses.contains(&pc).then(|| Self::Machine {
                        stream,
                        addresses,
                        fields: Box::new(fields),
                    });
                }
            }
        }
        None
    }

    pub fn object(&self) -> Tagged {
        match *self {
            Self::Bytecode(object) | Self::Machine { stream: object, .. } => object,
        }
    }
}

/// What a regular expression's code shows as.
pub(super) fn regexp() -> Function {
    without_source("(regular expression)")
}

fn without_source(name: &str) -> Function {
    Function::new(Language::JavaScript, name.into(), String::new(), 0)
}

impl Sources<'_> {
    /// Bytecode does not say whose it is, so its function must be among the `candidates`.
    pub fn code(&self, found: &Found, candidates: impl Iterator<Item = Tagged>) -> Option<Code> {
        const KIND_MASK: u32 = 15;
        let layout = self.objects.layout;
        let (addresses, fields) = match found {
            &Found::Bytecode(bytecode) => return self.interpreted(bytecode, candidates),
            Found::Machine {
                addresses, fields, ..
            } => (addresses.clone(), fields),
        };
        let kind = fields.u32(layout.version.code_flags)? & KIND_MASK;
        let data = fields.tagged(layout.version.code_data)?;
        let table = || {
            self.objects
                .bytes(fields.tagged(layout.version.code_data + 8)?)
        };
        match kind.checked_sub(layout.baseline_kind) {
            Some(0) => self.baseline(addresses, self.bytecode_in(data)?, &table()?, candidates),
            Some(tier @ (1 | 2)) => {
                Optimized::read(self, data)?.code(addresses, &table()?, tier == 1)
            }
            Some(_) => None,
            None => {
                // WebAssembly's kinds follow, of which only wrappers are on the heap.
                let function = match kind.checked_sub(layout.version.regexp_kind)? {
                    0 => regexp(),
                    _ => without_source("(WebAssembly wrapper)"),
                };
                Some(Code {
                    addresses,
                    function: self.functions.id(function),
                    script: None,
                    shared: Tagged::default(),
                    hides_inlined: false,
                    places: Vec::new(),
                    calls: Vec::new(),
                    frames: Vec::new(),
                })
            }
        }
    }

    fn owner(
        &self,
        bytecode: Tagged,
        mut candidates: impl Iterator<Item = Tagged>,
    ) -> Option<Shared> {
        self.shared(candidates.find(|&it| self.bytecode_of(it) == Some(bytecode))?)
    }

    fn interpreted(
        &self,
        bytecode: Tagged,
        candidates: impl Iterator<Item = Tagged>,
    ) -> Option<Code> {
        let shared = self.owner(bytecode, candidates)?;
        let mut code = Code::new(bytecode.0..bytecode.0 + 1, &shared);
        for (offset, position) in self.positions(bytecode).unwrap_or_default() {
            code.add(offset, &[shared.frame(Some(position))]);
        }
        Some(code)
    }

    fn baseline(
        &self,
        addresses: Range<u64>,
        bytecode: Tagged,
        table: &[u8],
        candidates: impl Iterator<Item = Tagged>,
    ) -> Option<Code> {
        let layout = self.objects.layout;
        let shared = self.owner(bytecode, candidates)?;
        let bytecodes = self.bytecodes(bytecode)?;
        let offsets = tables::baseline_offsets(table, &bytecodes, &layout.bytecode_sizes);
        let positions = self.positions(bytecode).unwrap_or_default();
        let mut code = Code::new(addresses, &shared);
        for (offset, in_bytecode) in offsets.unwrap_or_default() {
            code.add(offset, &[shared.frame(tables::at(&positions, in_bytecode))]);
        }
        Some(code)
    }

    fn bytecodes(&self, bytecode: Tagged) -> Option<Vec<u8>> {
        const MAX_BYTECODE: u32 = 4 << 20;
        let objects = self.objects;
        let len = objects.field(bytecode, 8)?.unsigned()?.min(MAX_BYTECODE);
        let start = bytecode.address()? + objects.layout.version.bytecode_start;
        objects.raw().bytes(start, len as usize)
    }

    /// Where the loops of a function are in its script.
    fn loops(&self, bytecode: Tagged) -> Option<FxHashSet<u32>> {
        let jump_loop = self.objects.layout.version.jump_loop?;
        let bytecodes = self.bytecodes(bytecode)?;
        let positions = self.positions(bytecode)?.into_iter();
        let jumps = positions.filter(|it| tables::opcode(&bytecodes, it.0) == Some(jump_loop));
        Some(jumps.filter_map(|it| it.1.script_offset()).collect())
    }
}

/// The deoptimization data of Maglev's or TurboFan's code.
struct Optimized<'a> {
    sources: &'a Sources<'a>,
    data: Vec<Tagged>,
    outermost: Rc<Shared>,
    literals: Vec<Tagged>,
    /// By their index among the literals.
    inlined: FxHashMap<usize, Option<Rc<Shared>>>,
    /// Those of their bytecode, by the same index.
    positions: FxHashMap<usize, Option<Vec<(u32, Position)>>>,
    /// By the address of their function.
    loops: FxHashMap<u64, Option<FxHashSet<u32>>>,
}

impl<'a> Optimized<'a> {
    fn read(sources: &'a Sources<'a>, data: Tagged) -> Option<Self> {
        let (objects, version) = (sources.objects, &sources.objects.layout.version);
        let data = objects.elements(data)?;
        Some(Self {
            sources,
            outermost: Rc::new(sources.shared(*data.get(version.deopt_shared)?)?),
            literals: objects.elements(*data.get(version.deopt_literals)?)?,
            inlined: FxHashMap::default(),
            positions: FxHashMap::default(),
            loops: FxHashMap::default(),
            data,
        })
    }

    fn code(mut self, addresses: Range<u64>, table: &[u8], is_maglev: bool) -> Option<Code> {
        const INLINED_COUNT: usize = 1;
        let mut code = Code::new(addresses, &self.outermost);
        // Before node 26, Maglev keeps no positions.
        match table {
            [] => code.hides_inlined = self.data.get(INLINED_COUNT)?.unsigned()? > 0,
            _ => self.add_positions(&mut code, table, is_maglev)?,
        }
        self.add_calls(&mut code, is_maglev)?;
        Some(code)
    }

    fn literal(&mut self, index: usize) -> Option<Rc<Shared>> {
        let object = self.literals.get(index)?.strong();
        let read = || self.sources.shared(object).map(Rc::new);
        self.inlined.entry(index).or_insert_with(read).clone()
    }

    /// Once Maglev has peeled off a loop's first round, it gives all of the loop's body the position
    /// of the loop itself. So that position tells no line.
    fn frame(&mut self, function: &Shared, position: Position, is_maglev: bool) -> Frame {
        let is_exact = !is_maglev || {
            let loops = (self.loops.entry(function.object.0))
                .or_insert_with(|| self.sources.loops(function.bytecode?));
            let both = loops.as_ref().zip(position.script_offset());
            both.is_some_and(|(loops, offset)| !loops.contains(&offset))
        };
        function.frame(is_exact.then_some(position))
    }

    fn add_positions(&mut self, code: &mut Code, table: &[u8], is_maglev: bool) -> Option<()> {
        let (objects, version) = (self.sources.objects, &self.sources.objects.layout.version);
        // For each inlined call: its position, and its function's index among the literals.
        let calls = objects.bytes(*self.data.get(version.deopt_shared + 1)?)?;
        let calls: Vec<_> = words(&calls).collect();
        let mut frames = Vec::new();
        for (offset, mut position) in tables::positions(table, version.has_position_flags)? {
            frames.clear();
            while let Some(inlining) = position.inlining() {
                let &[call, literal] = calls.get(2 * inlining..)?.first_chunk()?;
                let function = match usize::try_from(literal.0 as i32) {
                    Ok(index) => self.literal(index)?,
                    Err(_) => self.outermost.clone(),
                };
                frames.push(inlined(self.frame(&function, position, is_maglev)));
                position = Position(call.0);
                if frames.len() > MAX_INLINING_DEPTH {
                    return None;
                }
            }
            frames.push(self.frame(&self.outermost.clone(), position, is_maglev));
            code.add(offset, &frames);
        }
        Some(())
    }

    fn calls(&self, table: u64, is_maglev: bool) -> Option<Vec<Call>> {
        let (memory, version) = (
            self.sources.objects.raw(),
            &self.sources.objects.layout.version,
        );
        let Some(safepoints) = Safepoints::parse(memory.array(table)?, version, is_maglev) else {
            return Some(Vec::new());
        };
        let (offset, size) = safepoints.entries();
        Some(
            safepoints
                .calls(&memory.bytes(table + offset, size)?)
                .collect(),
        )
    }

    /// Gives frames to the last byte of each call, which is the address of a frame that makes it.
    /// Deoptimization moves a frame's return address to a trampoline, whose position is unrelated.
    fn add_calls(&mut self, code: &mut Code, is_maglev: bool) -> Option<()> {
        let (objects, version) = (self.sources.objects, &self.sources.objects.layout.version);
        let bytes;
        let mut translations = None;
        if is_maglev {
            bytes = objects.bytes(*self.data.first()?)?;
            translations = Some(Translations::new(&bytes, version.operand_counts?));
        }
        let mut calls = Vec::new();
        for call in self.calls(code.addresses.end, is_maglev)? {
            let last_bytes = call.returns.map(|it| it.wrapping_sub(1));
            let run = match &mut translations {
                Some(translations) => code.keep(&self.translated(translations, call.index)?),
                None => tables::at(&code.places, last_bytes[0]).unwrap_or_default(),
            };
            calls.extend(last_bytes.map(|it| (it, run)));
        }
        calls.sort_unstable();
        code.calls = calls;
        Some(())
    }

    /// The frames that deoptimization would rebuild at the call with this `index`.
    fn translated(&mut self, all: &mut Translations<'_>, index: usize) -> Option<Vec<Frame>> {
        let version = &self.sources.objects.layout.version;
        // Entries of three elements follow the fixed ones, and the second is the translation.
        let start = self.data.get(version.deopt_shared + 5 + 3 * index + 1)?;
        let mut frames = Vec::new();
        for it in all.frames(start.unsigned()? as usize)?.iter().rev() {
            let function = self.literal(it.literal)?;
            let table = (self.positions.entry(it.literal))
                .or_insert_with(|| self.sources.positions(function.bytecode?));
            let position = || tables::at(table.as_ref()?, it.bytecode_offset?);
            frames.push(inlined(function.frame(position())));
        }
        let outermost = frames
            .last_mut()
            .filter(|it| it.function == self.outermost.id)?;
        outermost.is_inlined = false;
        Some(frames)
    }
}

fn inlined(frame: Frame) -> Frame {
    Frame {
        is_inlined: true,
        ..frame
    }
}
