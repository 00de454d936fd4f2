//! CPython 3.8 to 3.14.
//!
//! A thread's frames are a chain in the heap, and are reused within microseconds. So they come as
//! captures: from the BPF program at a sample, or from a reading of a blocked thread. Here they get
//! their names and their places among the native frames.

mod blocked;
mod capture;
mod code;
mod codes;
mod evaluator;
mod layout;
mod lines;
mod place;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prec_util::language::{Function, Language::Python};
use prec_util::time::Timestamp;

use crate::{Build, Exports, Frame, Frames, Process, Runtime, Walked};
use capture::{Chain, Definition, RawFrame};
use codes::Codes;
pub use layout::Interpreter;
use layout::Layout;
use place::Run;

/// How often an interpreter whose samples lack their frames is requested again.
const REQUEST_INTERVAL: Duration = Duration::from_millis(100);

/// Has Python's frames read at each sample.
pub trait Capturer: Send + Sync {
    /// Asks for the frames of a process. It does not wait.
    fn request(&self, pid: i32, interpreter: Interpreter);

    /// If BPF is not in use: what the user can do about that.
    fn bpf_fix(&self) -> Option<&str>;
}

/// A binary that holds the interpreter, by its own addresses.
struct CPython {
    /// Or else the version, for people.
    layout: Result<Layout, String>,
    runtime: u64,
    code_type: u64,
    evaluator: Vec<Range<u64>>,
}

pub(crate) fn recognise(exports: &Exports<'_>) -> Option<Arc<dyn Build>> {
    let evaluator = exports.symbol("_PyEval_EvalFrameDefault")?;
    let runtime = exports.symbol("_PyRuntime").map(|it| it.address);
    Some(Arc::new(CPython {
        layout: runtime.map_or(Err("Python 3.6".into()), |it| Layout::of(exports, it)),
        runtime: runtime.unwrap_or(0),
        code_type: exports.symbol("PyCode_Type")?.address,
        evaluator: evaluator::parts(exports, evaluator),
    }))
}

impl Build for CPython {
    fn attach(self: Arc<Self>, process: Process) -> Arc<dyn Runtime> {
        let at = |address: u64| address.wrapping_add(process.bias);
        let reader = self.layout.as_ref().ok().map(|&layout| Reader {
            interpreter: Interpreter::at(layout, at(self.runtime)),
            codes: Codes::new(layout, process.functions.clone(), at(self.code_type)),
            requested_at: AtomicU64::new(0),
        });
        if let (Some(reader), Some(capturer)) = (&reader, &process.capturer) {
            capturer.request(process.pid, reader.interpreter);
        }
        Arc::new(Attached {
            build: self,
            process,
            reader,
        })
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
    requested_at: AtomicU64,
}

impl Runtime for Attached {
    fn learn(&self, capture: &[u8]) {
        if let (Some(reader), Some(definition)) = (&self.reader, Definition::of(capture)) {
            reader.codes.define(&definition);
        }
    }

    fn name(&self, walked: &Walked<'_>, frames: &mut Frames) {
        let evaluators = self.evaluators(walked);
        let chain = (self.reader.as_ref())
            .and_then(|it| Some((it, Chain::of(walked.captures, it.interpreter.interpreters)?)));
        match chain {
            Some((reader, chain)) => self.add_chain(reader, &chain, &evaluators, walked, frames),
            None if evaluators.is_empty() => {}
            None => frames.miss(Python, self.why_uncaptured(walked)),
        }
    }
}

impl Attached {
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
        let Some(runs) = place::place(chain, layout.entry_kind, evaluators, walked) else {
            // A thread that runs no Python gets the chain of its neighbour.
            if !evaluators.is_empty() {
                frames.miss(
                    Python,
                    "the interpreter's frames did not match the thread's stack",
                );
            }
            return;
        };
        let placeholder = |what| {
            Frame::new(
                self.process
                    .functions
                    .id(Function::placeholder(Python, what)),
                None,
            )
        };
        for (native, run) in runs {
            let range = match run {
                Run::Frames(range) => range,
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

    /// Also asks again, since the BPF program knows only so many interpreters.
    fn why_uncaptured(&self, walked: &Walked<'_>) -> String {
        let (reader, capturer) = match (&self.build.layout, &self.reader, &self.process.capturer) {
            (Err(version), ..) => {
                return format!("prec reads Python 3.8 to 3.14, and this is {version}");
            }
            (_, Some(reader), Some(capturer)) => (reader, capturer),
            _ => return "nothing read them at the sample".into(),
        };
        if let Some(fix) = capturer.bpf_fix() {
            return format!(
                "those of {} can be read only with BPF; {fix}",
                reader.interpreter.layout.minor
            );
        }
        if walked.time >= reader.requested_at.load(Relaxed).plus(REQUEST_INTERVAL) {
            reader.requested_at.store(walked.now, Relaxed);
            capturer.request(self.process.pid, reader.interpreter);
        }
        "BPF did not read them, as in a program's first milliseconds or for a tracepoint".into()
    }
}
