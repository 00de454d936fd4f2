//! CPython 3.8 to 3.14.
//!
//! A thread's frames are a chain in the heap, and are reused within microseconds. So they come as
//! captures: from the BPF program at a sample, or from a reading of a blocked thread. Here they get
//! their names and their places among the native frames.
//!
//! A sample without captures still shows its functions up to 3.10, in the evaluator's own variables,
//! and from 3.12 if the interpreter's perf support is on.

mod blocked;
mod capture;
mod code;
mod codes;
mod dump;
mod evaluator;
mod flow;
mod layout;
mod lines;
mod locals;
mod noreturn;
mod place;
mod sightings;
mod trampolines;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prec_unwind::{Arch, FrameDetail, JitFrame, JitStep};
use prec_util::language::{Function, Language::Python};
use prec_util::time::Timestamp;

use crate::{Build, Exports, Frame, Frames, Memory, Process, Runtime, Walked, When};
use capture::{Chain, Definition, RawFrame};
use codes::Codes;
pub use layout::Interpreter;
use layout::{Layout, Minor};
use place::Run;
use sightings::Sightings;
pub use trampolines::PerfMap;
use trampolines::Trampolines;

/// How often an interpreter whose samples lack their frames is requested again.
const REQUEST_INTERVAL: Duration = Duration::from_millis(100);

/// Has Python's frames read at each sample.
pub trait Capturer: Send + Sync {
    /// Asks for the frames of a process. It does not wait.
    fn request(&self, pid: i32, interpreter: Interpreter);

    /// If BPF is not in use: what the user can do about that.
    fn bpf_fix(&self) -> Option<&str>;

    /// The file in which a process names its trampolines, if it comes to have any.
    fn perf_map(&self, pid: i32) -> Box<dyn PerfMap>;

    /// Whether a process is known to have no file at this absolute path.
    fn lacks_file(&self, pid: i32, path: &str) -> bool {
        let _ = (pid, path);
        false
    }
}

/// A binary that holds the interpreter, by its own addresses.
struct CPython {
    /// Or else the version, for people.
    layout: Result<Layout, String>,
    runtime: u64,
    code_type: u64,
    evaluator: Vec<Range<u64>>,
    /// If a stack dump is enough to tell what it evaluates.
    dumped: Option<dump::Evaluator>,
    has_perf_support: bool,
}

pub(crate) fn recognise(exports: &Exports<'_>) -> Option<Arc<dyn Build>> {
    let (evaluator, oldest) = match exports.symbol("_PyEval_EvalFrameDefault") {
        Some(evaluator) => (evaluator, "Python 3.6"),
        None => (exports.symbol("PyEval_EvalFrameEx")?, "Python 3.5 or older"),
    };
    let runtime = exports.symbol("_PyRuntime").map(|it| it.address);
    let layout = runtime.map_or(Err(oldest.into()), |it| Layout::of(exports, it));
    let (known, evaluator) = (layout.as_ref().ok(), evaluator::parts(exports, evaluator));
    Some(Arc::new(CPython {
        runtime: runtime.unwrap_or(0),
        code_type: exports.symbol("PyCode_Type")?.address,
        dumped: known.and_then(|&it| dump::Evaluator::of(exports, it, &evaluator)),
        has_perf_support: known.is_some_and(|it| it.minor >= Minor(12))
            && exports.arch() == Arch::X86_64,
        layout,
        evaluator,
    }))
}

impl Build for CPython {
    fn attach(self: Arc<Self>, process: Process) -> Arc<dyn Runtime> {
        Attached::new(self, process, None)
    }
}

/// The interpreter in one process.
struct Attached {
    build: Arc<CPython>,
    process: Process,
    /// `None` for an unknown version.
    reader: Option<Reader>,
}

struct Reader {
    interpreter: Interpreter,
    codes: Codes,
    sightings: Sightings,
    trampolines: Option<Arc<Trampolines>>,
    requested_at: AtomicU64,
}

impl Runtime for Attached {
    fn fork(&self, child: Process) -> Option<Arc<dyn Runtime>> {
        Some(Self::new(self.build.clone(), child, self.reader.as_ref()))
    }

    fn detail(&self, captures: &[&[u8]]) -> FrameDetail {
        let needs_dump = |reader: &Reader| {
            Chain::of(captures, reader.interpreter.interpreters)
                .is_none_or(|it| it.has_paused_frames())
        };
        match self.build.dumped.is_some() && self.reader.as_ref().is_some_and(needs_dump) {
            true => FrameDetail::Registers,
            false => FrameDetail::Pointers,
        }
    }

    fn step(&self, frame: &JitFrame<'_>, memory: &dyn Memory, _: When) -> JitStep {
        let step = self.trampolines().and_then(|it| it.step(frame, memory));
        step.unwrap_or(JitStep::Unknown)
    }

    fn learn(&self, capture: &[u8]) {
        if let (Some(reader), Some(definition)) = (&self.reader, Definition::of(capture)) {
            reader.codes.define(&definition);
        }
    }

    fn name(&self, walked: &Walked<'_>, frames: &mut Frames) {
        let evaluators = self.evaluators(walked);
        let chain = (self.reader.as_ref())
            .and_then(|it| Some((it, Chain::of(walked.captures, it.interpreter.interpreters)?)));
        let trampolines = self
            .trampolines()
            .map_or_else(Vec::new, |it| it.among(walked));
        match (chain, &self.reader) {
            (Some((reader, chain)), _) => {
                trampolines.iter().for_each(|it| frames.remove(it.0));
                self.add_chain(reader, &chain, &evaluators, walked, frames);
            }
            _ if evaluators.is_empty() && trampolines.is_empty() => {}
            (None, None) => frames.miss(Python, self.why_uncaptured()),
            (None, Some(reader)) => {
                self.request_again(reader, walked);
                match self.build.dumped.as_ref().and_then(|it| it.locals()) {
                    Some(_) => self.add_from_dump(reader, &evaluators, walked, frames),
                    None if trampolines.is_empty() => frames.miss(Python, self.why_uncaptured()),
                    None => self.add_trampolines(&trampolines, &evaluators, walked, frames),
                }
            }
        }
    }
}

impl Attached {
    fn new(build: Arc<CPython>, process: Process, parent: Option<&Reader>) -> Arc<Self> {
        let at = |address: u64| address.wrapping_add(process.bias);
        let trampolines = |capturer: &Arc<dyn Capturer>| {
            let (map, functions) = (capturer.perf_map(process.pid), process.functions.clone());
            let parent = parent.and_then(|it| it.trampolines.clone());
            Arc::new(Trampolines::new(map, functions, parent))
        };
        let reader = build.layout.as_ref().ok().map(|&layout| Reader {
            interpreter: Interpreter::at(layout, at(build.runtime)),
            codes: Codes::new(layout, process.functions.clone(), at(build.code_type)),
            sightings: Sightings::new(layout, &process, parent.map(|it| &it.sightings)),
            trampolines: (process.capturer.as_ref().filter(|_| build.has_perf_support))
                .map(trampolines),
            requested_at: AtomicU64::new(0),
        });
        if let (Some(reader), Some(capturer)) = (&reader, &process.capturer) {
            capturer.request(process.pid, reader.interpreter);
        }
        Arc::new(Self {
            build,
            process,
            reader,
        })
    }

    fn trampolines(&self) -> Option<&Trampolines> {
        self.reader.as_ref()?.trampolines.as_deref()
    }

    fn placeholder(&self, what: &str) -> Frame {
        let function = Function::placeholder(Python, what);
        Frame::new(self.process.functions.id(function), None)
    }

    /// The indexes of the native frames that evaluate bytecode.
    fn evaluators(&self, walked: &Walked<'_>) -> Vec<usize> {
        let is_evaluator = |&index: &usize| {
            let address = walked.frames[index].address.wrapping_sub(self.process.bias);
            self.build.evaluator.iter().any(|it| it.contains(&address))
        };
        (0..walked.frames.len()).filter(is_evaluator).collect()
    }

    fn add_chain(
        &self,
        reader: &Reader,
        chain: &Chain,
        evaluators: &[usize],
        walked: &Walked<'_>,
        frames: &mut Frames,
    ) {
        let layout = &reader.interpreter.layout;
        let evaluating = |index| self.evaluating(index, walked);
        let Some(runs) = place::place(chain, layout.entry_kind, evaluators, evaluating, walked)
        else {
            // A thread that runs no Python gets the chain of its neighbour.
            if !evaluators.is_empty() {
                frames.miss(
                    Python,
                    "the interpreter's frames did not match the thread's stack",
                );
            }
            return;
        };
        let from_dump = runs.iter().filter(|it| it.1 == Run::FromDump);
        let from_dump: Vec<_> = from_dump.map(|it| it.0).collect();
        self.add_from_dump(reader, &from_dump, walked, frames);
        let placeholder = |what| self.placeholder(what);
        for (native, run) in runs {
            let range = match run {
                Run::Frames(range) => range,
                Run::FromDump => continue,
                Run::UnknownNative => {
                    frames.add_above(native, placeholder("missing native frames"));
                    continue;
                }
                Run::UnknownPython => {
                    frames.add_above(native, placeholder("missing Python frames"));
                    frames.miss(Python, "the stack is over 1,000 frames deep, was changing, or spans several interpreters");
                    continue;
                }
            };
            for &RawFrame {
                code, instruction, ..
            } in chain.frames[range].iter().filter(|it| it.code.address != 0)
            {
                let Some(code) = reader.codes.get(code, walked.memory) else {
                    frames.add_above(native, placeholder("unknown Python function"));
                    frames.miss(
                        Python,
                        "a function's code was gone or unreadable when prec came to read its name",
                    );
                    continue;
                };
                if let Some(function) = code.function {
                    frames.add_above(native, Frame::new(function, code.line(layout, instruction)));
                }
            }
        }
    }

    /// The BPF program knows only so many interpreters.
    fn request_again(&self, reader: &Reader, walked: &Walked<'_>) {
        if let Some(capturer) = self
            .process
            .capturer
            .as_ref()
            .filter(|it| it.bpf_fix().is_none())
            && walked.time >= reader.requested_at.load(Relaxed).plus(REQUEST_INTERVAL)
        {
            reader.requested_at.store(walked.now, Relaxed);
            capturer.request(self.process.pid, reader.interpreter);
        }
    }

    fn why_uncaptured(&self) -> String {
        let (minor, capturer) = match (&self.build.layout, &self.process.capturer) {
            (Err(version), _) => {
                return format!("prec reads Python 3.8 to 3.14, and this is {version}");
            }
            (Ok(layout), Some(capturer)) => (layout.minor, capturer),
            _ => return "nothing read them at the sample".into(),
        };
        let Some(fix) = capturer.bpf_fix() else {
            return "BPF did not read them, as in a program's first milliseconds or for a tracepoint".into();
        };
        match self.trampolines().map(|it| it.map.was_requested()) {
            None if self.build.dumped.is_some() => format!(
                "this build of {minor} hides them in the stack dump, so they need BPF; {fix}"
            ),
            None => format!("those of {minor} can be read only with BPF; {fix}"),
            Some(false) => format!(
                "its perf support was off, as it always is during start-up; start it with PYTHONPERFSUPPORT=1 or -X perf, or for BPF, {fix}"
            ),
            Some(true) => format!(
                "its perf support was off, as it is during start-up and with -E or -I, which need -X perf; for BPF, {fix}"
            ),
        }
    }
}
