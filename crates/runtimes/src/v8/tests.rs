//! A modelled heap of node 24, for the moments and the damage that a real one cannot be made to show.

use std::sync::{Arc, Mutex, OnceLock};

use prec_unwind::{Arch, FrameState, Registers, Stack, Window};
use proptest::prelude::*;

use super::layout::{Layout, Markers, NODE_24, STATE_TO_COUNT, Types};
use super::{V8, V8Build};
use crate::{Frames, Functions, Link, Memory, Runtime, Walked};

const PAGE: u64 = 0x100_0000;
const HEAP: u64 = PAGE + 0x100;
const INTERPRETER_CALL: u64 = PAGE + 0x81;
const STACK: u64 = 0x7000_0000;
const MS: u64 = 1_000_000;
const TYPES: Types = Types {
    bytecode: 186,
    code: 187,
    shared: 282,
    scope_info: 280,
    script: 167,
};
const OTHER_TYPE: u16 = 196;
const BASELINE: u64 = 10;

fn smi(value: i32) -> u64 {
    (value as u64) << 32
}

/// A table of these offsets and positions.
fn positions(entries: &[(u32, u64)]) -> Vec<u8> {
    let (mut bytes, mut last) = (Vec::new(), (-1, 0));
    for &(offset, position) in entries {
        let next = (i64::from(offset), position as i64);
        for step in [next.0 - last.0, next.1 - last.1] {
            let mut rest = (step << 1 ^ step >> 63) as u64;
            while rest >= 0x80 {
                bytes.push(rest as u8 | 0x80);
                rest >>= 7;
            }
            bytes.push(rest as u8);
        }
        last = next;
    }
    bytes
}

/// Each line of the modelled scripts has two characters.
fn on_line(line: u64) -> u64 {
    (2 * (line - 1) + 1) << 1
}

#[derive(Clone, Copy)]
struct Modelled {
    shared: u64,
    bytecode: u64,
    closure: u64,
}

#[derive(Clone)]
struct Heap {
    bytes: Vec<u8>,
    used: usize,
    is_alive: bool,
}

impl Memory for Heap {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let rest = self.bytes.get(address.wrapping_sub(PAGE) as usize..);
        let rest = rest.filter(|_| self.is_alive).unwrap_or_default();
        let len = rest.len().min(buffer.len());
        buffer[..len].copy_from_slice(&rest[..len]);
        len
    }

    fn is_generated(&self, address: u64) -> bool {
        (HEAP + 1..PAGE + self.bytes.len() as u64).contains(&address)
    }

    fn is_builtin(&self, address: u64) -> bool {
        (PAGE..HEAP).contains(&address)
    }
}

impl Heap {
    fn new() -> Self {
        let mut heap = Self {
            bytes: vec![0; 0x3000],
            used: 0x400,
            is_alive: true,
        };
        heap.put(PAGE + 8, &PAGE.to_le_bytes());
        heap.put(PAGE + 64, &HEAP.to_le_bytes());
        heap.put(INTERPRETER_CALL - 1, b"\xff\xd1\x4c\x8b\x65\xe0");
        heap
    }

    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[(address - PAGE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    fn set_collections(&mut self, count: u32) {
        let at = HEAP + NODE_24.heap_state + STATE_TO_COUNT;
        self.put(at, &[count, count].map(u32::to_le_bytes).concat());
    }

    /// Its map lies just before it.
    fn object(&mut self, instance_type: u16, fields: &[u64], rest: &[u8]) -> u64 {
        let map = PAGE + self.used as u64;
        self.put(map + 12, &instance_type.to_le_bytes());
        let words = [map + 1].into_iter().chain(fields.iter().copied());
        let bytes: Vec<_> = words
            .flat_map(u64::to_le_bytes)
            .chain(rest.iter().copied())
            .collect();
        self.put(map + 32, &bytes);
        self.used += (32 + bytes.len()).next_multiple_of(32);
        map + 33
    }

    fn string(&mut self, text: &str) -> u64 {
        self.object(8, &[smi(text.len() as i32)], text.as_bytes())
    }

    fn byte_array(&mut self, bytes: &[u8]) -> u64 {
        self.object(OTHER_TYPE, &[smi(bytes.len() as i32)], bytes)
    }

    fn array(&mut self, elements: &[u64]) -> u64 {
        self.object(
            OTHER_TYPE,
            &[&[smi(elements.len() as i32)], elements].concat(),
            &[],
        )
    }

    /// In a script of its own, from line 2, with four bytecodes on lines 3, 3, 3 and 4.
    fn function(&mut self, name: &str, script_id: i32) -> Modelled {
        self.function_in("file:///a%20b.mjs", name, script_id)
    }

    fn function_in(&mut self, file: &str, name: &str, script_id: i32) -> Modelled {
        let half = self.string("x\nx\nx\n");
        let source = self.object(41, &[smi(12), half, half], &[]);
        let file = self.string(file);
        let mut script = [0; 14];
        (script[0], script[1], script[7]) = (source, file, smi(script_id));
        let script = self.object(TYPES.script, &script, &[]);
        let name = self.string(name);
        let scope = self.object(
            TYPES.scope_info,
            &[3 << 12, 0, 0, smi(2), smi(12), name, 0],
            &[],
        );
        let table = self.byte_array(&positions(&[(0, on_line(3)), (3, on_line(4))]));
        let bytecode = self.object(TYPES.bytecode, &[smi(4), 0, table, 0, 0, 0, 0], &[2; 4]);
        let shared = self.object(TYPES.shared, &[bytecode, 0, scope, 0, script], &[]);
        let closure = self.object(2065, &[0, 0, 0, shared], &[]);
        Modelled {
            shared,
            bytecode,
            closure,
        }
    }

    /// Returns the address of its 32 bytes of instructions, which `metadata` follows.
    fn code(&mut self, kind: u64, data: u64, table: &[u8], metadata: &[u8]) -> u64 {
        let table = self.byte_array(table);
        let code = self.object(TYPES.code, &[data, table, 0, 0, 0, kind << 32, 32], &[]);
        let stream = self.object(OTHER_TYPE, &[code, 0, 0], &[&[0x90; 32], metadata].concat());
        self.put(code + 31, &stream.to_le_bytes());
        stream + 31
    }

    /// For `outer`, which has `inner` inlined on line 4.
    fn deopt_data(&mut self, outer: Modelled, inner: Modelled) -> u64 {
        // The second repeats the first's frame of `outer`, and has `inner` at its last bytecode.
        let translations = [
            14, 0, 2, 2, 1, 6, 2, 0, 1, 37, 14, 10, 4, 4, 46, 37, 1, 6, 0, 2, 0,
        ];
        let mut data = [0; 15];
        data[0] = self.byte_array(&translations);
        data[3] = self.array(&[inner.shared | 2, outer.shared]);
        data[7] = self.object(OTHER_TYPE, &[outer.shared], &[]);
        data[8] = self.byte_array(&[on_line(4), 0].map(u64::to_le_bytes).concat());
        data[13] = smi(10);
        self.array(&data)
    }
}

/// A frame's address, and its function.
type Call = (u64, Modelled);

/// A heap, and a stack with a frame of each tier, innermost first.
fn every_tier() -> (Heap, Vec<Call>) {
    let mut heap = Heap::new();
    let mut ids = 1..;
    let [inlined, turbofan, maglev, baseline, interpreted] =
        ["inlined", "turbofan", "maglev", "baseline", ""]
            .map(|name| heap.function(name, ids.next().unwrap()));
    let header = [0_u32, 1, 1 | 1 << 4 | 1 << 7, 0]
        .map(u32::to_le_bytes)
        .concat();
    let data = heap.deopt_data(turbofan, inlined);
    let table = positions(&[(0, on_line(3)), (8, on_line(3) | 1 << 31)]);
    // Its one call returns to offset 10, or to 4 after deoptimization.
    let first = heap.code(
        BASELINE + 2,
        data,
        &table,
        &[&header[..12], &[10, 1, 5]].concat(),
    );
    let data = heap.deopt_data(maglev, inlined);
    let second = heap.code(
        BASELINE + 1,
        data,
        &[],
        &[&header[..], &[20, 1, 29, 0]].concat(),
    );
    let third = heap.code(BASELINE, baseline.bytecode, &[8, 4, 4, 4, 4], &[]);
    let calls = [
        (first + 9, turbofan),
        (second + 19, maglev),
        (third + 19, baseline),
        (INTERPRETER_CALL, interpreted),
    ];
    (heap, calls.into())
}

fn runtime() -> V8 {
    let layout = Layout {
        version: NODE_24,
        types: TYPES,
        markers: Markers::default(),
        baseline_kind: BASELINE as u32,
        bytecode_sizes: vec![1; 9],
    };
    V8 {
        build: Arc::new(V8Build(Ok(layout))),
        functions: Arc::new(Functions::default()),
        cache: Mutex::default(),
        writes_jit_files: OnceLock::new(),
    }
}

/// The frames of a sample at `time` that is walked 50 ms later. One without a name is `?`.
fn sample(v8: &V8, heap: &Heap, calls: &[Call], time: u64) -> String {
    let (mut bytes, mut states) = (Vec::new(), Vec::new());
    for &(address, function) in calls {
        let sp = STACK + bytes.len() as u64;
        let slots = [
            smi(63 + 3),
            function.bytecode,
            1,
            function.closure,
            PAGE + 1,
            0,
            0,
        ];
        bytes.extend(slots.into_iter().flat_map(u64::to_le_bytes));
        let (is_exact, fp) = (
            states.is_empty() && address != INTERPRETER_CALL,
            Some(sp + 40),
        );
        states.push(FrameState {
            address,
            is_exact,
            sp: Some(sp),
            fp,
        });
    }
    let walked = Walked {
        frames: &states,
        registers: &[],
        sampled: &Registers::new(Arch::X86_64),
        is_whole: true,
        stack: &Stack::new(Window {
            start: STACK,
            bytes: &bytes,
        }),
        captures: &[],
        memory: heap,
        tid: 1,
        time: time * MS,
        now: (time + 50) * MS,
    };
    let (mut frames, mut names) = (Frames::default(), Vec::new());
    v8.name(&walked, &mut frames);
    let (functions, is_missed) = (v8.functions.since(0), frames.problem.is_some());
    frames.merge(calls.len(), |link| {
        names.push(match link {
            Link::Native(_) => "native".into(),
            Link::Named(frame) => {
                let name = &functions[frame.function.number as usize].name;
                match is_missed && name.starts_with('[') {
                    true => "?".into(),
                    false => format!("{name}:{}", frame.line.unwrap_or(0)),
                }
            }
        });
    });
    names.join(" ")
}

#[test]
fn every_tier_has_its_names_and_lines_and_keeps_them_after_the_exit() {
    let ((mut heap, calls), v8) = (every_tier(), runtime());
    let expected = "inlined:3 turbofan:4 inlined:4 maglev:4 baseline:3 (anonymous):4";
    assert_eq!(sample(&v8, &heap, &calls, 1000), expected);
    let function = &v8.functions.since(0)[0];
    assert_eq!((&*function.file, function.start_line), ("/a b.mjs", 2));
    heap.is_alive = false;
    assert_eq!(sample(&v8, &heap, &calls, 1100), expected);
}

#[test]
fn a_call_keeps_its_frames_when_it_returns_to_the_deoptimizer() {
    let ((heap, mut calls), v8) = (every_tier(), runtime());
    calls[0].0 -= 10 - 4;
    calls[1].0 += 28 - 20;
    let expected = "inlined:3 turbofan:4 inlined:4 maglev:4";
    assert_eq!(sample(&v8, &heap, &calls[..2], 1000), expected);
}

#[test]
fn a_wrapper_of_webassembly_is_no_missing_function() {
    let mut heap = Heap::new();
    let call = (heap.code(BASELINE - 3, 0, &[], &[]), heap.function("", 1));
    let names = sample(&runtime(), &heap, &[call], 1000);
    assert_eq!(names, "(WebAssembly wrapper):0");
}

#[test]
fn an_unknown_version_leaves_no_generated_frame_for_a_second_note() {
    let ((heap, calls), mut v8) = (every_tier(), runtime());
    v8.build = Arc::new(V8Build(Err("prec cannot read V8 99.0".into())));
    assert_eq!(sample(&v8, &heap, &calls, 1000), "? ? ? native");
}

#[test]
fn code_of_an_unknown_function_does_not_get_the_name_of_its_predecessor() {
    let (mut heap, v8) = (Heap::new(), runtime());
    let calls = [(INTERPRETER_CALL, heap.function("old", 1))];
    sample(&v8, &heap, &calls, 1000);
    heap.put(calls[0].1.shared - 1, &[0; 8]);
    heap.set_collections(1);
    assert_eq!(sample(&v8, &heap, &calls, 2000), "?");
}

#[test]
fn a_function_that_takes_all_the_addresses_of_another_is_not_given_its_samples() {
    let generation = |name, number| {
        let mut heap = Heap::new();
        heap.set_collections(number);
        let calls = [(INTERPRETER_CALL, heap.function(name, number as i32))];
        (heap, calls)
    };
    let ((old, calls), (new, _), v8) = (generation("old", 0), generation("new", 1), runtime());
    assert_eq!(sample(&v8, &old, &calls, 1000), "old:0");
    // The heap was seen unchanged at 1050, and is first seen changed at 1120.
    let later = [1040, 1070, 2000].map(|time| sample(&v8, &new, &calls, time));
    assert_eq!(later, ["old:0", "?", "new:0"]);
}

#[test]
fn before_the_first_reading_of_a_collected_heap_only_code_from_a_file_is_named() {
    for (file, collections, expected) in [("", 0, "f:0"), ("", 3, "?"), ("/a.js", 3, "f:0")] {
        let (mut heap, v8) = (Heap::new(), runtime());
        heap.set_collections(collections);
        let calls = [(INTERPRETER_CALL, heap.function_in(file, "f", 1))];
        // The first reading is at 1050.
        let names = [1000, 1020, 2000].map(|time| sample(&v8, &heap, &calls, time));
        assert_eq!(names, [expected, expected, "f:0"], "{file:?}");
    }
}

#[test]
fn code_that_is_gone_is_named_only_if_nothing_can_have_had_its_place() {
    for (collections, expected) in [(1, "old:0"), (2, "?")] {
        let (mut heap, v8) = (Heap::new(), runtime());
        let calls = [(INTERPRETER_CALL, heap.function("old", 1))];
        sample(&v8, &heap, &calls, 1000);
        heap.put(calls[0].1.bytecode - 1, &[0; 8]);
        heap.set_collections(collections);
        assert_eq!(sample(&v8, &heap, &calls, 1100), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: std::env::var("PREC_SEEDS").map_or(2000, |it| it.parse().unwrap()),
        rng_seed: proptest::test_runner::RngSeed::Fixed(8),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_heap_costs_only_names(
        damage in prop::collection::vec((any::<usize>(), any::<u64>(), 0..5), 1..24),
    ) {
        let ((mut heap, calls), v8) = (every_tier(), runtime());
        let words: Vec<_> = (0..heap.used).step_by(8).filter(|&at| heap.bytes[at..at + 8] != [0; 8]).collect();
        for (place, value, kind) in damage {
            let at = words[place % words.len()];
            let other = words[value as usize % words.len()];
            match kind {
                0 => heap.bytes[at + place % 8] = value as u8,
                1 => heap.bytes.copy_within(other..other + 8, at),
                2 => heap.put(PAGE + at as u64, &smi(value as i32 >> (place % 32)).to_le_bytes()),
                3 => heap.put(PAGE + at as u64, &(u64::MAX << (value % 64) >> (place % 64)).to_le_bytes()),
                _ => heap.put(PAGE + at as u64, &value.to_le_bytes()),
            }
        }
        for time in [1000, 2000] {
            let names = sample(&v8, &heap, &calls, time);
            prop_assert!(names.split(' ').count() >= calls.len(), "a frame was dropped: {}", names);
        }
    }
}
