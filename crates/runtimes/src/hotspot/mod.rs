//! The HotSpot JVM, 8 to 25.
//!
//! Its frames are all in the stack dump, and what describes them lasts until code or classes are
//! unloaded. So they are walked and named by reading the process afterwards, through the tables of
//! field offsets that `libjvm.so` exports for debuggers.

mod blob;
mod code_cache;
mod emulate;
mod interpreter;
mod layout;
mod methods;
mod name;
mod nmethod;
mod object;
mod step;
mod stream;
mod structs;
mod stubs;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;
mod text;
mod unloading;
mod vm;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use prec_unwind::{Arch, FrameDetail, JitFrame, JitStep};

use crate::{Build, Exports, Frames, Language, Memory, Process, Runtime, Walked, When};
use layout::Layout;
use structs::{Structs, Tables};
use vm::{View, Vm};

/// Reading the tables takes a millisecond, so a process cannot have it done for every frame.
const MAX_ATTEMPTS: u32 = 16;

const NOT_X86_64: &str = "prec reads HotSpot only on x86-64";
/// For a JVM that cannot be read.
const FLAGS: &str = "Run java with -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions \
    -XX:+DumpPerfMapAtExit";
const UNREADABLE: &str = "the JVM had exited before they could be read, or prec lacks ptrace \
    permission on it";
const UNKNOWN_LAYOUT: &str = "the JVM's description of its own structures is not as in HotSpot \
    8 to 25";

pub(crate) fn recognise(exports: &Exports<'_>) -> Option<Arc<dyn Build>> {
    Some(Arc::new(Library::of(exports)?))
}

/// One `libjvm.so`.
struct Library {
    arch: Arch,
    tables: Tables,
    stub_list: Option<u64>,
}

impl Library {
    fn of(exports: &Exports<'_>) -> Option<Self> {
        Some(Self {
            tables: Tables::find(exports)?,
            arch: exports.arch(),
            stub_list: stubs::find_list(exports.image()),
        })
    }
}

impl Build for Library {
    fn attach(self: Arc<Self>, process: Process) -> Arc<dyn Runtime> {
        Arc::new(HotSpot::new(self, process))
    }
}

struct HotSpot {
    library: Arc<Library>,
    process: Process,
    /// Set at the first frame in generated code, by when the JVM has filled in its tables.
    vm: OnceLock<Result<Vm, String>>,
    attempts: AtomicU32,
}

impl HotSpot {
    fn new(library: Arc<Library>, process: Process) -> Self {
        Self {
            library,
            process,
            vm: OnceLock::new(),
            attempts: AtomicU32::new(0),
        }
    }

    /// Several threads may read the tables at once, since none may wait for another's read.
    fn vm(&self, memory: &dyn Memory) -> Option<&Vm> {
        if self.vm.get().is_none() {
            let vm = self.read_vm(memory)?;
            (self.vm).get_or_init(|| vm.map_err(|cause| format!("{cause}. {FLAGS}")));
        }
        self.vm.get()?.as_ref().ok()
    }

    /// `None` if it is worth trying again.
    fn read_vm(&self, memory: &dyn Memory) -> Option<Result<Vm, String>> {
        let (library, bias) = (&self.library, self.process.bias);
        if library.arch != Arch::X86_64 {
            return Some(Err(NOT_X86_64.into()));
        }
        if !library.tables.are_filled(memory, bias) {
            return None;
        }
        let structs = Structs::read(&library.tables, memory, bias);
        let Some((version, structs)) = structs.and_then(|it| Some((it.version(memory)?, it)))
        else {
            let is_hopeless = self.attempts.fetch_add(1, Relaxed) >= MAX_ATTEMPTS;
            return is_hopeless.then(|| Err(UNKNOWN_LAYOUT.into()));
        };
        if !layout::VERSIONS.contains(&version) {
            let cause = format!("prec reads HotSpot 8 to 25, and this is version {version}");
            return Some(Err(cause));
        }
        let stub_list = library.stub_list.map(|it| it.wrapping_add(bias));
        let new = |layout| Vm::new(layout, stub_list, self.process.functions.clone());
        let vm = Layout::of(&structs, version).map(new);
        Some(vm.ok_or_else(|| UNKNOWN_LAYOUT.into()))
    }
}

impl Runtime for HotSpot {
    /// The interpreter keeps its place in a register, which it does not save before every call.
    fn detail(&self, _: &[&[u8]]) -> FrameDetail {
        FrameDetail::Registers
    }

    fn step(&self, frame: &JitFrame<'_>, memory: &dyn Memory, when: When) -> JitStep {
        let Some(vm) = self.vm(memory) else {
            return JitStep::Unknown;
        };
        let frame = step::Frame::new(frame.registers, frame.is_exact, frame.stack);
        frame.map_or(JitStep::Unknown, |it| View { vm, memory, when }.step(it))
    }

    fn name(&self, walked: &Walked<'_>, frames: &mut Frames) {
        let cause = match self.vm.get() {
            Some(Ok(vm)) => {
                let when = When {
                    sampled: walked.time,
                    now: walked.now,
                };
                let memory = walked.memory;
                return View { vm, memory, when }.name(walked, frames);
            }
            Some(Err(cause)) => cause,
            None => UNREADABLE,
        };
        if (walked.frames.iter()).any(|it| walked.memory.is_generated(it.address)) {
            frames.miss(Language::Java, cause.to_owned());
        }
    }
}
