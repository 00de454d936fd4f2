//! Where each version of V8 keeps what prec reads.
//!
//! The `v8dbg_` symbols give instance types and code kinds. They describe few of the fields, under
//! names that change, so those are listed here and checked against the symbols that do exist.

use object::LittleEndian as LE;
use object::elf::{self, FileHeader64};
use object::read::elf::{FileHeader, Sym};
use prec_unwind::Arch;

use crate::{Exports, Symbol};

/// What differs between versions. Offsets are in bytes from the start of an object.
#[derive(Clone, Copy)]
pub(super) struct Version {
    number: (u32, u32),
    pub closure_shared: u64,
    pub shared_scope_info: u64,
    pub shared_script: u64,
    /// Otherwise a scope's source range follows its names.
    pub has_range_before_locals: bool,
    /// Otherwise a module's count of variables is at the end of its scope.
    pub has_module_count_before_locals: bool,
    pub bytecode_positions: u64,
    pub bytecode_start: u64,
    /// The deoptimization data of optimized code, or the bytecode of baseline code. The table of
    /// positions or bytecode offsets comes next.
    pub code_data: u64,
    pub code_flags: u64,
    pub code_size: u64,
    pub regexp_kind: u32,
    /// Of an `InstructionStream`.
    pub instructions_start: u64,
    /// Indexes in the deoptimization data.
    pub deopt_literals: usize,
    pub deopt_shared: usize,
    /// Otherwise a position's code offset has its one flag in its sign.
    pub has_position_flags: bool,
    /// From a page, the pointers to follow to its `Heap`.
    pub page_to_heap: &'static [u64],
    /// `Heap::gc_state_`.
    pub heap_state: u64,
    /// In the header of a safepoint table.
    pub safepoint_count: usize,
    /// For each opcode of a translation, as a digit.
    pub operand_counts: Option<&'static [u8]>,
    /// The opcode of `JumpLoop`, where Maglev keeps positions.
    pub jump_loop: Option<u8>,
}

/// From `Heap::gc_state_` to `ms_count_`, which `gc_count_` follows.
pub(super) const STATE_TO_COUNT: u64 = 24;

const NODE_20: Version = Version {
    number: (11, 3),
    closure_shared: 24,
    shared_scope_info: 16,
    shared_script: 32,
    has_range_before_locals: false,
    has_module_count_before_locals: false,
    bytecode_positions: 32,
    bytecode_start: 54,
    code_data: 16,
    code_flags: 48,
    code_size: 56,
    regexp_kind: 3,
    instructions_start: 16,
    deopt_literals: 2,
    deopt_shared: 6,
    has_position_flags: false,
    page_to_heap: &[16],
    heap_state: 0x228,
    safepoint_count: 0,
    operand_counts: None,
    jump_loop: None,
};

const NODE_22: Version = Version {
    number: (12, 4),
    closure_shared: 32,
    has_module_count_before_locals: true,
    bytecode_positions: 24,
    bytecode_start: 64,
    code_data: 8,
    code_size: 52,
    instructions_start: 32,
    page_to_heap: &[8, 24],
    heap_state: 0x198,
    operand_counts: Some(b"5333213432103311111111111111111101111121"),
    ..NODE_20
};

pub(super) const NODE_24: Version = Version {
    number: (13, 6),
    shared_scope_info: 24,
    shared_script: 40,
    has_range_before_locals: true,
    code_flags: 52,
    code_size: 56,
    deopt_literals: 3,
    deopt_shared: 7,
    page_to_heap: &[8, 64],
    heap_state: 0x220,
    safepoint_count: 4,
    operand_counts: Some(b"643321343331003311101111111111111111101111121"),
    ..NODE_22
};

const NODE_26: Version = Version {
    number: (14, 6),
    regexp_kind: 4,
    has_position_flags: true,
    jump_loop: Some(0x95),
    heap_state: 0x228,
    ..NODE_24
};

/// Instance types.
#[derive(Clone, Copy)]
pub(super) struct Types {
    pub bytecode: u16,
    pub code: u16,
    pub shared: u16,
    pub scope_info: u16,
    pub script: u16,
}

/// What a frame that runs no function has in place of its context.
#[derive(Clone, Default)]
pub(super) struct Markers {
    pub regexp: Option<u64>,
    pub wasm: Vec<u64>,
    /// Those of calls into C++.
    pub exits: Vec<u64>,
}

/// All that is known of one binary.
#[derive(Clone)]
pub(super) struct Layout {
    pub version: Version,
    pub types: Types,
    pub markers: Markers,
    /// Maglev's and TurboFan's are the next two.
    pub baseline_kind: u32,
    /// By opcode, for each of the three widths of operands in turn. Stripping may remove them.
    pub bytecode_sizes: Vec<u8>,
}

impl Layout {
    /// `None` if the binary does not describe a V8, and the cause if prec cannot read that V8.
    pub fn of(exports: &Exports<'_>) -> Option<Result<Self, String>> {
        let tagged_size = constant(exports, "TaggedSize")?;
        let part = |name| int(exports, &format!("_ZN2v88internal7Version6{name}_E"));
        let (major, minor) = (part("major")?, part("minor")?);
        let mut versions = [NODE_20, NODE_22, NODE_24, NODE_26].into_iter();
        let version = versions.find(|it| it.number == (major, minor));
        let what = match version {
            _ if exports.arch() != Arch::X86_64 => "V8 on this architecture".into(),
            None => format!("V8 {major}.{minor}"),
            Some(_) if tagged_size != 8 => "a V8 with compressed pointers".into(),
            Some(version) => match Self::checked(exports, version) {
                Some(layout) => return Some(Ok(layout)),
                None => format!("this build of V8 {major}.{minor}"),
            },
        };
        Some(Err(format!(
            "prec cannot read {what}. Run node with --perf-basic-prof"
        )))
    }

    fn checked(exports: &Exports<'_>, version: Version) -> Option<Self> {
        let constant = |name: &str| constant(exports, name);
        let described = [
            (
                "JSFunction__shared__SharedFunctionInfo",
                version.closure_shared,
            ),
            (
                "SharedFunctionInfo__length__uint16_t",
                version.shared_script + 8,
            ),
            ("BytecodeArray__data__uintptr_t", version.bytecode_start),
            ("Code__flags__uint32_t", version.code_flags),
            ("Code__instruction_size__int", version.code_size),
            (
                "InstructionStream__instruction_start__uintptr_t",
                version.instructions_start,
            ),
        ];
        let agrees = |&(name, offset): &(&str, u64)| {
            constant(&format!("class_{name}")).is_none_or(|it| u64::from(it) == offset)
        };
        // No symbol describes the heap, but the function that counts collections shows the offset.
        let count = ((version.heap_state + STATE_TO_COUNT) as u32).to_le_bytes();
        let has_count = contents(exports, "_ZN2v88internal4Heap11MarkCompactEv")
            .is_none_or(|code| code.windows(count.len()).any(|it| it == count));
        if !has_count || !described.iter().all(agrees) {
            return None;
        }
        let type_of = |name| u16::try_from(constant(&format!("type_{name}_TYPE"))?).ok();
        let marker = |name| Some(u64::from(constant(&format!("frametype_{name}Frame"))?) << 1);
        let exits = ["Exit", "BuiltinExit", "ApiCallbackExit"];
        let wasm = [
            "Wasm",
            "WasmToJs",
            "JsToWasm",
            "WasmExit",
            "WasmLiftoffSetup",
        ];
        let sizes = "_ZN2v88internal11interpreter9Bytecodes14kBytecodeSizesE";
        Some(Self {
            version,
            types: Types {
                bytecode: type_of("BytecodeArray__BYTECODE_ARRAY")?,
                code: type_of("Code__CODE")?,
                shared: type_of("SharedFunctionInfo__SHARED_FUNCTION_INFO")?,
                scope_info: type_of("ScopeInfo__SCOPE_INFO")?,
                script: type_of("Script__SCRIPT")?,
            },
            markers: Markers {
                regexp: marker("Irregexp"),
                wasm: wasm.into_iter().filter_map(marker).collect(),
                exits: exits.into_iter().filter_map(marker).collect(),
            },
            baseline_kind: constant("CodeKindBaseline")?,
            bytecode_sizes: contents(exports, sizes).unwrap_or_default().to_vec(),
        })
    }
}

fn constant(exports: &Exports<'_>, name: &str) -> Option<u32> {
    int(exports, &format!("v8dbg_{name}"))
}

fn int(exports: &Exports<'_>, name: &str) -> Option<u32> {
    let bytes = exports.bytes_at(exports.symbol(name)?.address);
    let bytes = bytes.and_then(<[u8]>::first_chunk);
    Some(bytes.map_or(0, |&it| u32::from_le_bytes(it)))
}

/// The bytes of a small function or table, which newer builds no longer export.
fn contents<'a>(exports: &Exports<'a>, name: &str) -> Option<&'a [u8]> {
    const MAX_SIZE: u64 = 64 << 10;
    let symbol = (exports.symbol(name)).or_else(|| local_symbol(exports.image(), name))?;
    (exports.bytes_at(symbol.address)?).get(..symbol.size.min(MAX_SIZE) as usize)
}

fn local_symbol(image: &[u8], name: &str) -> Option<Symbol> {
    let sections = FileHeader64::<LE>::parse(image)
        .ok()?
        .sections(LE, image)
        .ok()?;
    let table = sections.symbols(LE, image, elf::SHT_SYMTAB).ok()?;
    let is_it = |it: &&_| table.symbol_name(LE, it) == Ok(name.as_bytes());
    table.iter().find(is_it).map(|it| Symbol {
        address: it.st_value(LE),
        size: it.st_size(LE),
    })
}
