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
    Build, Exports, Frame, Frames, Function, Functions, Language, Memory, Process, Runtime, Walked,
    When,
};

const UNKNOWN: &str = "unknown JavaScript function";

const COLLECTED: &str = "V8's garbage collector moved or freed them before they were read";
const UNREADABLE: &str =
    "the thread had exited before they were read, or prec lacks ptrace permission on it";
const OVERWRITTEN: &str =
    "their code was deoptimized or gone before it was read, so their callers are in doubt";
const WASM: &str = "prec does not name WebAssembly's functions. Run node with --perf-basic-prof";
const MAGLEV: &str = "V8's Maglev compiler does not record which inlined function, if any, was \
    running, so that time counts for its caller. To see them, run node with --no-maglev-inlining";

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
        if !all().any(is_javascript) {
            return;
        }
        let has_jit_files = self.writes_jit_files(walked);
        let layout = match &self.build.0 {
            Ok(layout) => layout,
            Err(_) if has_jit_files => return,
            Err(cause) => {
                let generated = all().enumerate().filter(|it| is_generated(&it.1));
                for (index, _) in generated.filter(|it| is_v8s(walked, it.0)) {
                    frames.replace(index, placeholder(&self.functions, UNKNOWN));
                }
                return frames.miss(Language::JavaScript, cause.clone());
            }
        };
        let mut namer = Namer {
            identifier: Identifier::new(walked, layout, &self.cache, &self.functions),
            layout,
            functions: &self.functions,
            frames,
            is_in_call: false,
            may_lack_inlined: false,
        };
        for (index, slots) in all().enumerate() {
            let is_v8s = || is_v8s(walked, index);
            match is_generated(&slots) {
                // node's files name all generated code, but no function that is interpreted.
                true if has_jit_files => namer.is_in_call = true,
                true if index >= 2 && !is_v8s() => namer.is_in_call = true,
                true => namer.name_generated(index, &slots, is_v8s()),
                false => namer.name_builtin(index, &slots, has_jit_files),
            }
        }
        if namer.may_lack_inlined {
            frames.miss(Language::JavaScript, MAGLEV);
        }
    }
}

/// Whether a frame in generated code is V8's, and not an addon's. Its slots show that, or else its
/// neighbour's: the innermost frames may be half made, and the last of a cut stack has none.
fn is_v8s(walked: &Walked<'_>, index: usize) -> bool {
    let len = walked.frames.len();
    let is_complete = |index| index < len && Slots::of(walked, index).is_complete();
    is_complete(index)
        || (index < 2 && is_complete(index + 1))
        || (index + 1 == len && index > 0 && is_complete(index - 1))
}

fn placeholder(functions: &Functions, what: &str) -> Frame {
    let function = Function::placeholder(Language::JavaScript, what);
    Frame::new(functions.id(function), None)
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
    may_lack_inlined: bool,
}

impl Namer<'_> {
    /// A frame in a binary, which may be node's.
    fn name_builtin(&mut self, index: usize, slots: &Slots<'_>, has_jit_files: bool) {
        if self.name_interpreted(index, slots) {
            return;
        }
        let exits = &self.layout.markers.exits;
        self.is_in_call |= slots.marker().is_some_and(|it| exits.contains(&it));
        // The frame may be that of baseline code, which those files name in their own way.
        if slots.state.is_exact && !has_jit_files {
            self.name_builtins_frame(index, slots);
        }
    }

    fn name_generated(&mut self, index: usize, slots: &Slots<'_>, is_v8s: bool) {
        let (address, markers) = (slots.state.address, &self.layout.markers);
        let is_marked = |marker: Option<u64>| marker.is_some() && marker == slots.marker();
        // Where builtins cannot be mapped again they are copied, and the interpreter with them.
        if self.name_interpreted(index, slots) {
            return;
        }
        if is_marked(markers.regexp) {
            let function = self.functions.id(code::regexp());
            self.frames.replace(index, Frame::new(function, None));
        } else if slots.marker().is_some_and(|it| markers.wasm.contains(&it)) {
            self.miss(index, "WebAssembly", WASM);
        } else {
            let known = self.identifier.identify(Anchor::Pc(address), slots);
            let known = known.and_then(|it| match self.identifier.may_skip_caller(slots, &it) {
                true => Err(Unnamed::Overwritten),
                false => Ok(it),
            });
            if known.is_err() && is_v8s && slots.is_cut() {
                (self.frames).replace(index, placeholder(self.functions, UNKNOWN));
            } else if known.is_ok() || is_v8s {
                let offset = |it: &Known| Some((address - it.code.addresses.start) as u32);
                self.replace(index, known, offset);
            }
        }
        self.is_in_call = true;
    }

    /// Returns whether it is the interpreter's frame. Any builtin that cannot be read is taken to be.
    fn name_interpreted(&mut self, index: usize, slots: &Slots<'_>) -> bool {
        let (Some(bytecode), Some(offset)) = (slots.bytecode(), slots.bytecode_offset()) else {
            return false;
        };
        let is_interpreter = || self.identifier.is_interpreter(slots.state.address);
        if slots.state.is_exact || !is_interpreter().unwrap_or_else(|| slots.is_in_builtin()) {
            return false;
        }
        let start = self.layout.version.bytecode_start as u32 - 1;
        let offset = offset.checked_sub(start).filter(|_| self.is_in_call);
        let known = self.identifier.identify(Anchor::Bytecode(bytecode), slots);
        self.replace(index, known, |_| offset);
        true
    }

    /// Builtins set up and take down the frames of unoptimized functions. A builtin's own frame may
    /// have the bytecode of an earlier call in an unused slot, but not its closure.
    fn name_builtins_frame(&mut self, index: usize, slots: &Slots<'_>) {
        let known = match (slots.bytecode(), slots.call_of_prologue()) {
            (None, None) => None,
            _ if !slots.is_in_builtin() => None,
            (Some(bytecode), _) => (self
                .identifier
                .identify(Anchor::Bytecode(bytecode), slots)
                .ok())
            .filter(|it| self.identifier.has_closure_of(slots, it)),
            (_, Some(call)) => self.identifier.identify(Anchor::Pc(call), slots).ok(),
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
        let known = match known {
            Ok(known) => known,
            Err(Unnamed::Collected) => return self.miss(index, UNKNOWN, COLLECTED),
            Err(Unnamed::Unreadable) => return self.miss(index, UNKNOWN, UNREADABLE),
            Err(Unnamed::Overwritten) => return self.miss(index, UNKNOWN, OVERWRITTEN),
        };
        match offset(&known).map_or(&[][..], |it| known.code.frames_at(it)) {
            [] => {
                self.may_lack_inlined |= known.code.hides_inlined;
                (self.frames).replace(index, Frame::new(known.code.function, None));
            }
            all => all.iter().for_each(|&it| self.frames.replace(index, it)),
        }
        self.frames.is_inferred |= known.is_inferred;
    }

    fn miss(&mut self, index: usize, what: &str, cause: &'static str) {
        self.frames
            .replace(index, placeholder(self.functions, what));
        self.frames.miss(Language::JavaScript, cause);
    }
}
