//! Puts methods and lines in the place of a walk's frames in generated code.

use iced_x86::Register::{R13, RBX};

use super::blob::{Blob, Kind};
use super::code_cache::Found;
use super::interpreter::{METHOD_SLOT, Phase};
use super::methods::Method;
use super::nmethod::Nmethod;
use super::step::Frame;
use super::vm::{Miss, View};
use crate::{Frames, Function, Language, Walked};

const EXITED: &str = "the JVM had exited before they could be read";
const CORRUPT: &str = "the JVM's data on them had been freed, or was not valid";
const REPLACED: &str = "their code or class may have been replaced before it could be read";
const ON_THE_HEAP: &str = "a virtual thread keeps its outer frames on the heap after it has waited";

/// The names of one native frame.
struct Named {
    /// Innermost first.
    frames: Vec<crate::Frame>,
    is_approximate: bool,
}

impl From<crate::Frame> for Named {
    fn from(frame: crate::Frame) -> Self {
        Self {
            frames: vec![frame],
            is_approximate: false,
        }
    }
}

impl View<'_> {
    pub fn name(self, walked: &Walked<'_>, frames: &mut Frames) {
        let mut has_replaced = false;
        for (index, (state, registers)) in walked.frames.iter().zip(walked.registers).enumerate() {
            let (blob, is_doubtful) = match self.find(state.address) {
                Found::Outside => continue,
                // The address stays, since a perf map may name it.
                Found::Nothing => {
                    frames.miss(Language::Java, self.cause(Miss::Unreadable));
                    continue;
                }
                Found::Blob { blob, is_doubtful } => (blob, is_doubtful),
            };
            let Some(mut frame) = Frame::new(registers, state.is_exact, walked.stack) else {
                continue;
            };
            frames.is_inferred |= self.recover_fp(&mut frame, &blob);
            let stub = |function| Ok(crate::Frame::new(function, None).into());
            let named = match &blob.kind {
                Kind::Interpreter(it) => match it.phase(frame.pc, frame.is_exact) {
                    // Without its slots, the walk is cut here.
                    Phase::Running => match self.interpreted(&frame) {
                        Some(named) => named.map(Named::from),
                        None => stub(it.name),
                    },
                    Phase::Entering => self.entered(frame.cpu.get(RBX)).map(Named::from),
                    Phase::Intrinsic | Phase::Leaving => stub(it.name),
                },
                Kind::Method(it) if is_trampoline(&frame, it) => {
                    stub(self.vm.stub("static call stub"))
                }
                Kind::Method(it) => self.compiled(&frame, &blob, it, is_doubtful),
                Kind::Stub(it) if self.is_return_barrier(&frame, &blob, it.kind) => {
                    frames.miss(Language::Java, ON_THE_HEAP);
                    Ok(self.placeholder("frames on the heap").into())
                }
                Kind::Stub(_) if is_doubtful => Err(Miss::Replaced),
                Kind::Stub(it) => stub(it.name_at(state.address)),
            };
            let named = named.unwrap_or_else(|miss| {
                frames.miss(Language::Java, self.cause(miss));
                self.placeholder("unknown Java method").into()
            });
            frames.is_inferred |= named.is_approximate;
            (named.frames.into_iter()).for_each(|it| frames.replace(index, it));
            has_replaced = true;
        }
        frames.is_inferred |= has_replaced && self.unloaded().is_stale;
    }

    fn placeholder(self, what: &str) -> crate::Frame {
        let function = Function::placeholder(Language::Java, what);
        crate::Frame::new(self.vm.functions.id(function), None)
    }

    fn cause(self, miss: Miss) -> &'static str {
        let now = || self.memory.u64(self.vm.layout.call_stub_return);
        match miss {
            Miss::Replaced => REPLACED,
            Miss::Unreadable if now().is_none() => EXITED,
            Miss::Unreadable => CORRUPT,
        }
    }

    fn entered(self, method: Option<u64>) -> Result<crate::Frame, Miss> {
        let method = self.method(method.ok_or(Miss::Unreadable)?, |_| true)?;
        Ok(method.frame(None))
    }

    fn interpreted(self, frame: &Frame<'_>) -> Option<Result<crate::Frame, Miss>> {
        let layout = &self.vm.layout.interpreter;
        let (method, saved) = (frame.slot(METHOD_SLOT), frame.slot(layout.bcp_slot));
        if let Some((method, saved)) = method.zip(saved) {
            return Some(self.at_bytecode(frame, method, saved));
        }
        let is_being_built = frame.is_exact && frame.fp()? - frame.sp < 8 * layout.bcp_slot;
        is_being_built.then(|| self.entered(method.or(frame.cpu.get(RBX))))
    }

    /// The `saved` bytecode pointer is from the sample's moment, and must lie in the method.
    fn at_bytecode(self, frame: &Frame<'_>, method: u64, saved: u64) -> Result<crate::Frame, Miss> {
        let layout = &self.vm.layout.interpreter;
        let bci_at = |method: &Method, bcp: u64| {
            (method.code.contains(&bcp)).then(|| bcp - method.code.start)
        };
        let saved_bci = |method: &Method| match method.code.end - method.code.start {
            0 => (saved == 0 || saved == method.code.start).then_some(0),
            len if layout.has_bci_in_gc && saved < len => Some(saved),
            _ => bci_at(method, saved),
        };
        let method = self.method(method, |it| saved_bci(it).is_some())?;
        let current = frame.cpu.get(R13).and_then(|bcp| bci_at(&method, bcp));
        Ok(method.frame(current.or(saved_bci(&method))))
    }

    fn compiled(
        self,
        frame: &Frame<'_>,
        blob: &Blob,
        nmethod: &Nmethod,
        is_doubtful: bool,
    ) -> Result<Named, Miss> {
        let mut pc = frame.pc;
        if nmethod.is_deopt_handler(pc) {
            let slot = (frame.sp).wrapping_add_signed(nmethod.original_pc_offset.into());
            pc = frame.cpu.load(slot).ok_or(Miss::Unreadable)?;
        }
        // An instruction that was interrupted after a call belongs to what follows.
        let is_described = !frame.is_exact && nmethod.has_scope_at(pc);
        let is_call = !frame.is_exact && blob.code.follows_call(pc);
        if is_doubtful && !(is_described || is_call) {
            return Err(Miss::Replaced);
        }
        let encoding = self.vm.layout.encoding;
        let scopes = match is_described {
            true => nmethod.scopes_at(pc, encoding),
            false => nmethod.scopes_near(pc, &blob.code, encoding),
        };
        let mut frames = Vec::new();
        for scope in scopes.ok_or(Miss::Unreadable)? {
            let fits = |it: &Method| scope.bci.unwrap_or(0) <= it.code.end - it.code.start;
            let mut frame = self.method(scope.method, fits)?.frame(scope.bci);
            frame.is_inlined = true;
            frames.push(frame);
        }
        match frames.last_mut() {
            Some(outermost) => outermost.is_inlined = false,
            None => frames.push(crate::Frame {
                line: None,
                ..self.entered(Some(nmethod.method))?
            }),
        }
        Ok(Named {
            frames,
            is_approximate: !is_described && !nmethod.is_native,
        })
    }
}

/// A method calls interpreted ones through stubs at its own end.
fn is_trampoline(frame: &Frame<'_>, nmethod: &Nmethod) -> bool {
    let top = frame.cpu.load(frame.sp);
    frame.is_exact && frame.pc >= nmethod.stubs && top.is_some_and(|it| nmethod.has_scope_at(it))
}
