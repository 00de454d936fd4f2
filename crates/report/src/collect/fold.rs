//! Leaving out the frames of an interpreter, whose time then counts for the function that it runs.

use prec_format::Language;
use rustc_hash::FxHashMap;

use crate::Options;
use crate::intern::{PathId, Paths};
use crate::profile::{Binary, BinaryKind, Code, Entry};

/// Rewrites the stacks that have frames of a runtime. Those that have none stay native and whole.
pub(super) fn fold(
    code: &Code,
    stacks: &mut Paths,
    entries: &mut [&mut [Entry]],
    options: &Options,
) {
    let is_runtime = |it: &Binary| matches!(it.kind, BinaryKind::Runtime(_));
    if !code.binaries.iter().any(is_runtime) {
        return;
    }
    let (mut folded, mut locations) = (FxHashMap::default(), Vec::new());
    let old = std::mem::take(stacks);
    for entry in entries.iter_mut().flat_map(|it| it.iter_mut()) {
        entry.stack = *folded.entry(entry.stack).or_insert_with(|| {
            locations.clear();
            locations.extend(old.backwards(entry.stack));
            if !options.interpreter_frames {
                fold_cpython(code, &mut locations);
                fold_v8(code, &mut locations);
            }
            // A runtime's inlined frame is a location of its own.
            locations.retain(|&at| {
                options.detail.inlined || !code.locations[at as usize].frames[0].inlined
            });
            (locations.iter().rev()).fold(PathId::EMPTY, |stack, &at| stacks.push(stack, at))
        });
    }
}

/// `locations` are innermost first. Python frames follow the native frame that evaluates them, which
/// tells the interpreter's binary.
fn fold_cpython(code: &Code, locations: &mut Vec<u32>) {
    let function = |at: u32| &code.functions[code.locations[at as usize].frames[0].function];
    let binary = |at| &code.binaries[function(at).binary as usize];
    let is_python = |&at: &u32| binary(at).kind == BinaryKind::Runtime(Language::Python);
    let first = locations.iter().position(is_python);
    let Some(evaluator) = first
        .and_then(|it| locations.get(it.checked_sub(1)?))
        .copied()
    else {
        return;
    };
    let interpreter = function(evaluator).binary;
    // A program that links the interpreter statically has functions of its own beside it.
    let is_alone = is_cpython_file(binary(evaluator).name());
    let root = locations.len() - 1;
    let mut index = 0..;
    locations.retain(|&at| {
        let function = function(at);
        let is_own = is_alone || function.name.trim_start_matches('_').starts_with("Py");
        index.next() == Some(root) || function.binary != interpreter || !is_own
    });
}

/// Such as `python3`, `python3.13t` or `libpython3.12.so.1.0`.
pub(crate) fn is_cpython_file(name: &str) -> bool {
    let name = name
        .trim_start_matches("lib")
        .trim_start_matches("platform-");
    let version = name.strip_prefix("python");
    version.is_some_and(|it| it.bytes().next().is_none_or(|first| first.is_ascii_digit()))
}

/// `locations` are innermost first. V8's library, such as `Builtins_ArrayMap`, stays.
fn fold_v8(code: &Code, locations: &mut Vec<u32>) {
    let function = |at: u32| &code.functions[code.locations[at as usize].frames[0].function];
    let kind = |at| code.binaries[function(at).binary as usize].kind;
    if !(locations.iter()).any(|&at| kind(at) == BinaryKind::Runtime(Language::JavaScript)) {
        return;
    }
    let leaf = locations
        .iter()
        .position(|&at| kind(at) != BinaryKind::Kernel);
    let mut index = 0..;
    locations.retain(|&at| {
        let is_leaf = index.next() == leaf;
        match function(at).name.strip_prefix("Builtins_") {
            // As a caller, it is an interpreted function that could not be named.
            Some("InterpreterEntryTrampoline") => !is_leaf,
            Some(builtin) => !is_v8_machinery(builtin),
            None => true,
        }
    });
}

/// Whether a builtin does part of a function's own work: a bytecode, an operator, an inline cache,
/// a call or a write barrier.
fn is_v8_machinery(builtin: &str) -> bool {
    const STARTS: [&str; 9] = [
        "Adaptor",
        "CEntry",
        "Call",
        "Construct",
        "Interpreter",
        "JSBuiltinsConstruct",
        "JSConstruct",
        "JSEntry",
        "RecordWrite",
    ];
    const PARTS: [&str; 5] = ["Baseline", "Handler", "IC", "Trampoline", "WithFeedback"];
    const LOOKALIKES: [&str; 5] = ["Atomics", "CallSite", "Global", "RegExp", "Wasm"];
    let starts_with = |all: &[&str]| all.iter().any(|it| builtin.starts_with(it));
    !starts_with(&LOOKALIKES)
        && (starts_with(&STARTS) || PARTS.iter().any(|it| builtin.contains(it)))
}
