//! JavaScript frames of V8, as node builds it.
//!
//! V8 keeps frame pointers, so the walk needs little help. `stack` reads a frame's slots, `identify`
//! decides which code it ran, and `code` turns an offset in that into functions and lines.

mod cache;
mod code;
mod epochs;
mod frameless;
mod identify;
mod layout;
mod objects;
mod source;
mod stack;
mod tables;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex, OnceLock};

use prec_unwind::{JitFrame, JitStep};

use self::cache::{Cache, Known};
use self::identify::{Anchor, Identifier, Unnamed};
use self::layout::Layout;
use self::stack::Slots;
use crate::{
    Build, Exports, Frame, Frames, Functions, Language, Memory, Process, Runtime, Walked, When,
};

pub(crate) fn recognise(exports: &Exports<'_>) -> Option<Arc<dyn Build>> {
    Some(Arc::new(V8Build(Layout::of(exports)?)))
}

/// The error says why it cannot be read.
struct V8Build(Result<Layout, String>);

impl Build for V8Build {
    fn attach(self: Arc<Self>, process: Process) -> Arc<dyn Runtime> {
        Arc::new(V8 {
            build: self,
            functions: process.functions,
            cache: Mutex::default(),
            writes_jit_files: OnceLock::new(),
        })
    }

    /// It maps its builtins near the generated code, for shorter calls.
    fn remaps_code(&self) -> bool {
        true
    }
}

struct V8 {
    build: Arc<V8Build>,
    functions: Arc<Functions>,
    cache: Mutex<Cache>,
    /// Then the user has asked for node's own names.
    writes_jit_files: OnceLock<bool>,
}

impl Runtime for V8 {
    fn step(&self, frame: &JitFrame<'_>, memory: &dyn Memory, _: When) -> JitStep {
        let layout = self.build.0.as_ref().ok();
        let step = layout.and_then(|it| frameless::step(frame, memory, &it.version));
        step.unwrap_or(JitStep::Unknown)
    }

    fn name(&self, walked: &Walked<'_>, frames: &mut Frames) {
        let all = || (0..walked.frames.len()).map(|index| Slots::of(walked, index));
        let is_generated = |it: &Slots<'_>| walked.memory.is_generated(it.state.address);
        // node opens its perf files before it runs any JavaScript.
        let is_javascript = |it: Slots<'_>| {
            is_generated(&it) || (it.bytecode().is_some() && it.bytecode_offset().is_some())
        };
        if !all().any(is_javascript) || self.writes_jit_files(walked) {
            return;
        }
        match &self.build.0 {
            Err(cause) => frames.miss(Language::JavaScript, cause.clone()),
            Ok(layout) => {
                let mut namer = Namer {
                    identifier: Identifier::new(walked, layout, &self.cache, &self.functions),
                    layout,
                    functions: &self.functions,
                    frames,
                    is_in_call: false,
                };
                for (index, slots) in all().enumerate() {
                    namer.name(index, &slots, is_generated(&slots));
                }
            }
        }
    }
}

impl V8 {
    fn writes_jit_files(&self, walked: &Walked<'_>) -> bool {
        // Not `get_or_init`, which would hold a lock meanwhile.
        self.writes_jit_files.get().copied().unwrap_or_else(|| {
            let writes = walked.memory.writes_jit_files();
            *self.writes_jit_files.get_or_init(|| writes)
        })
    }
}

/// Names the frames of one sample, innermost first.
struct Namer<'a> {
    identifier: Identifier<'a>,
    layout: &'a Layout,
    functions: &'a Functions,
    frames: &'a mut Frames,
    /// The next function has called another, or into C++.
    is_in_call: bool,
}

impl Namer<'_> {
    fn name(&mut self, index: usize, slots: &Slots<'_>, is_generated: bool) {
        let (state, markers) = (slots.state, &self.layout.markers);
        let is_marked = |marker: Option<u64>| marker.is_some() && marker == slots.marker();
        // Where builtins cannot be mapped again they are copied, and the interpreter with them.
        let is_interpreted = |bytecode| {
            let is_possible = !state.is_exact && slots.bytecode_offset().is_some();
            let is_it = is_possible
                && self
                    .identifier
                    .is_interpreter(state.address)
                    .unwrap_or(!is_generated);
            is_it.then_some(bytecode)
        };
        if let Some(bytecode) = slots.bytecode().and_then(is_interpreted) {
            let start = self.layout.version.bytecode_start as u32 - 1;
            let offset = slots.bytecode_offset().and_then(|it| it.checked_sub(start));
            let offset = offset.filter(|_| self.is_in_call);
            let known = self.identifier.identify(Anchor::Bytecode(bytecode), slots);
            self.replace(index, known, |_| offset);
        } else if !is_generated {
            self.is_in_call |= markers.exits.iter().any(|&it| is_marked(Some(it)));
            if state.is_exact {
                self.name_builtins_frame(index, slots);
            }
        } else if is_marked(markers.regexp) {
            let function = self.functions.id(code::regexp());
            self.frames.replace(index, Frame::new(function, None));
        } else if is_marked(markers.wasm) {
            self.replace(index, Err(Unnamed::NotJavaScript), |_| None);
        } else {
            // Only at its start or its end has a function no closure in its frame.
            let known = match slots.closure() {
                None if index > 1 && !state.is_exact => Err(Unnamed::NotJavaScript),
                _ => self.identifier.identify(Anchor::Pc(state.address), slots),
            };
            let offset = |it: &Known| Some((state.address - it.code.addresses.start) as u32);
            self.replace(index, known, offset);
        }
    }

    /// Builtins set up and take down the frames of unoptimized functions.
    fn name_builtins_frame(&mut self, index: usize, slots: &Slots<'_>) {
        let known = match (slots.bytecode(), slots.call_of_prologue()) {
            (Some(bytecode), _) => (self
                .identifier
                .identify(Anchor::Bytecode(bytecode), slots)
                .ok())
            .filter(|it| self.identifier.has_closure_of(slots, it)),
            (_, Some(call)) => self.identifier.identify(Anchor::Pc(call), slots).ok(),
            _ => None,
        };
        if let Some(known) = known {
            self.frames
                .add_above(index, Frame::new(known.code.function, None));
            self.frames.is_inferred |= known.is_inferred;
            self.is_in_call = true;
        }
    }

    fn replace(
        &mut self,
        index: usize,
        known: Result<Known, Unnamed>,
        offset: impl FnOnce(&Known) -> Option<u32>,
    ) {
        self.is_in_call = true;
        let cause = match known {
            Ok(known) => {
                match offset(&known).map_or(&[][..], |it| known.code.frames_at(it)) {
                    [] => self
                        .frames
                        .replace(index, Frame::new(known.code.function, None)),
                    all => all.iter().for_each(|&it| self.frames.replace(index, it)),
                }
                self.frames.is_inferred |= known.is_inferred;
                return;
            }
            Err(Unnamed::Collected) => {
                "V8's garbage collector moved or freed them before they were read. Run node with --perf-prof to name all"
            }
            Err(Unnamed::NotJavaScript) => {
                "prec does not name WebAssembly or other generated code. Run node with --perf-basic-prof"
            }
            Err(Unnamed::Unreadable) => {
                "the thread had exited before they were read, or prec lacks ptrace permission on it"
            }
        };
        self.frames.miss(Language::JavaScript, cause);
    }
}
