//! Where each version of CPython keeps what is needed. The offsets hold on x86-64 and arm64.

use std::fmt;

use crate::Exports;

/// The same in every version: in a thread state, its neighbour and its interpreter.
pub(super) const THREAD_NEXT: u64 = 8;
pub(super) const THREAD_INTERPRETER: u64 = 16;
/// How much of a thread state is read.
pub(super) const THREAD_SIZE: u64 = 192;
/// No object's fields lie further in, and the BPF program has no room for more.
pub(super) const MAX_OBJECT_SIZE: u64 = 248;
/// In a frame: which copy of the bytecode it runs.
pub(super) const COPY_INDEX: u64 = 72;
/// What a free-threaded build adds to the header of each object.
const FREE_THREADED_HEADER: u64 = 16;

/// The 11 of Python 3.11.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Minor(pub u8);

impl fmt::Display for Minor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Python 3.{}", self.0)
    }
}

/// How to tell the outermost of the frames that one native frame evaluates.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    /// Each has a native frame of its own. A byte is set while that executes its bytecode.
    None,
    /// A byte is set, and the next is its owner. The native frame holds a *cframe*, and those are linked too.
    Flag,
    /// A *shim* frame follows, which lies in the native frame.
    Shim,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub minor: Minor,
    /// In `_PyRuntime`: the newest interpreter, then the main one.
    pub interpreters: u64,
    // In an interpreter.
    pub interpreter_next: u64,
    pub threads: u64,
    // In a thread state.
    pub thread_id: u64,
    pub native_id: Option<u64>,
    pub top_frame: u64,
    /// If `top_frame` leads to a cframe: where that has its frame, and then the cframe before it.
    pub cframe_frame: Option<u64>,
    // In a frame.
    pub caller: u64,
    pub code: u64,
    pub instruction: u64,
    pub entry: u64,
    pub entry_kind: Entry,
    // In a code object.
    pub first_line: u64,
    pub file: u64,
    pub name: u64,
    pub table: u64,
    /// A number that differs between most code objects.
    pub version: u64,
    /// Up to 3.10 a pointer to a bytes object, and later the bytecode itself.
    pub bytecode: u64,
    /// The array of the threads' own copies of the bytecode.
    pub bytecode_copies: Option<u64>,
    // In any object. Its type comes before its length.
    pub length: u64,
    // In a string.
    pub ascii_text: u64,
    pub wide_text: u64,
    /// The first of the bits of its state that tell its kind, and whether it is compact and ASCII.
    pub kind_shift: u32,
}

const PYTHON_3_8: Layout = Layout {
    minor: Minor(8),
    interpreters: 32,
    interpreter_next: 0,
    threads: 8,
    thread_id: 176,
    native_id: None,
    top_frame: 24,
    cframe_frame: None,
    caller: 24,
    code: 32,
    instruction: 104,
    // `f_executing`
    entry: 116,
    entry_kind: Entry::None,
    first_line: 40,
    file: 104,
    name: 112,
    table: 120,
    // The size of its stack.
    version: 32,
    bytecode: 48,
    bytecode_copies: None,
    length: 16,
    ascii_text: 48,
    wide_text: 72,
    kind_shift: 2,
};

const PYTHON_3_11: Layout = Layout {
    minor: Minor(11),
    interpreters: 40,
    threads: 16,
    thread_id: 152,
    native_id: Some(160),
    top_frame: 56,
    cframe_frame: Some(8),
    caller: 48,
    instruction: 56,
    entry: 68,
    entry_kind: Entry::Flag,
    first_line: 72,
    file: 112,
    name: 128,
    table: 136,
    // Its length.
    version: 16,
    bytecode: 184,
    ..PYTHON_3_8
};

const PYTHON_3_12: Layout = Layout {
    minor: Minor(12),
    threads: 72,
    thread_id: 136,
    native_id: Some(144),
    cframe_frame: Some(0),
    caller: 8,
    code: 0,
    entry: 70,
    entry_kind: Entry::Shim,
    first_line: 68,
    version: 92,
    bytecode: 192,
    ascii_text: 40,
    wide_text: 56,
    ..PYTHON_3_11
};

impl Layout {
    /// For a binary whose `_PyRuntime` is at `runtime`. The error names a version that is not known.
    pub fn of(exports: &Exports<'_>, runtime: u64) -> Result<Self, String> {
        let has = |name| exports.symbol(name).is_some();
        let version = exports
            .symbol("Py_Version")
            .and_then(|it| exports.bytes_at(it.address));
        let Some(&[level, _, minor, major]) = version.and_then(|it| it.first_chunk()) else {
            // Older ones are told by what each added to the API.
            return match () {
                _ if has("Py_NewRef") => Ok(Self {
                    minor: Minor(10),
                    instruction: 96,
                    // The sign of `f_stackdepth`.
                    entry: 83,
                    ..PYTHON_3_8
                }),
                _ if has("PyFrame_GetCode") => Ok(Self {
                    minor: Minor(9),
                    ..PYTHON_3_8
                }),
                _ if has("PyConfig_Clear") => Ok(PYTHON_3_8),
                _ => Err("Python 3.7".into()),
            };
        };
        const RELEASE_CANDIDATE: u8 = 0xc0;
        let layout = match (major, minor) {
            _ if level < RELEASE_CANDIDATE => {
                return Err(format!("a preview of Python {major}.{minor}"));
            }
            (3, 11) => Some(PYTHON_3_11),
            (3, 12) => Some(PYTHON_3_12),
            (3, 13 | 14) => exports
                .bytes_at(runtime)
                .and_then(|it| Self::described(Minor(minor), it)),
            _ => None,
        };
        layout.ok_or_else(|| format!("Python {major}.{minor}"))
    }

    /// From the `_Py_DebugOffsets` at the start of `_PyRuntime`.
    fn described(minor: Minor, offsets: &[u8]) -> Option<Self> {
        let words = offsets
            .strip_prefix(b"xdebugpy")
            .map(|_| offsets.as_chunks().0)?;
        let word = |at: usize| words.get(at / 8).copied().map(u64::from_le_bytes);
        // Where the offsets for threads, frames and code objects begin.
        let (thread, frame, code) = if minor == Minor(13) {
            (168, 232, 280)
        } else {
            (192, 256, 320)
        };
        let is_free_threaded = word(16)? != 0;
        let header = if is_free_threaded {
            FREE_THREADED_HEADER
        } else {
            0
        };
        let has_copies = is_free_threaded && minor >= Minor(14);
        let field = |at| word(at).filter(|&it| it < MAX_OBJECT_SIZE - 8);
        let thread_field = |at| word(at).filter(|&it| it <= THREAD_SIZE - 8);
        let (first_line, bytecode) = (field(code + 32)?, field(code + 64)?);
        (word(thread)? == THREAD_NEXT).then_some(Self {
            minor,
            interpreters: word(40)?,
            interpreter_next: word(64)?,
            threads: word(72)?,
            thread_id: thread_field(thread + 24)?,
            native_id: Some(thread_field(thread + 32)?),
            top_frame: thread_field(thread + 16)?,
            cframe_frame: None,
            caller: field(frame)?,
            code: field(frame + 8)?,
            instruction: field(frame + 16)?,
            entry: field(frame + 32)?,
            entry_kind: Entry::Shim,
            first_line,
            file: field(code)?,
            name: field(code + 16)?,
            table: field(code + 24)?,
            version: first_line + PYTHON_3_12.version - PYTHON_3_12.first_line,
            bytecode,
            bytecode_copies: bytecode.checked_sub(8).filter(|_| has_copies),
            length: PYTHON_3_12.length + header,
            ascii_text: PYTHON_3_12.ascii_text + header,
            wide_text: PYTHON_3_12.wide_text + header,
            kind_shift: if has_copies { 8 } else { 2 },
        })
    }

    /// How much of a frame is read. More could reach into a page that is not there.
    pub fn frame_size(&self) -> u64 {
        (self.caller.max(self.code).max(self.instruction) + 8).max(self.entry + 2)
    }

    /// The same for a code object.
    pub fn code_size(&self) -> u64 {
        self.file.max(self.name).max(self.table) + 8
    }
}

/// An interpreter at its address in some processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interpreter {
    pub(super) layout: Layout,
    /// The address of its list of interpreters.
    pub(super) interpreters: u64,
}

impl Interpreter {
    /// `None` unless the binary is a CPython of a known version.
    pub fn of(exports: &Exports<'_>, bias: u64) -> Option<Self> {
        let runtime = exports.symbol("_PyRuntime")?.address;
        Some(Self::at(
            Layout::of(exports, runtime).ok()?,
            runtime.wrapping_add(bias),
        ))
    }

    pub(super) fn at(layout: Layout, runtime: u64) -> Self {
        let interpreters = runtime.wrapping_add(layout.interpreters);
        Self {
            layout,
            interpreters,
        }
    }

    /// The BPF program's `struct layout`, less its number.
    pub fn words(&self) -> [u64; 24] {
        let it = &self.layout;
        [
            self.interpreters,
            it.interpreter_next,
            it.threads,
            it.thread_id,
            it.native_id.unwrap_or(0),
            it.top_frame,
            it.cframe_frame.is_some().into(),
            it.cframe_frame.unwrap_or(0),
            it.frame_size(),
            it.caller,
            it.code,
            it.instruction,
            it.entry,
            it.entry_kind as u64,
            it.code_size(),
            it.first_line,
            it.file,
            it.name,
            it.table,
            it.version,
            it.length,
            it.ascii_text,
            it.bytecode_copies.unwrap_or(0),
            COPY_INDEX,
        ]
    }
}
