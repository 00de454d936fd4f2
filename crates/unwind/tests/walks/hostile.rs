//! Random tables, code and stacks: a walk ends, stays within known code, and is repeatable.

use std::sync::Arc;

use prec_unwind::{AddressSpace, Arch, Module, Unwinder};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::fake_process::{FakeProcess, JIT, SP, TEXT};
use prec_testkit::elf::Elf;

const FUNCTION: u64 = 16;

/// Mostly operations that mean something, with small operands.
fn program() -> impl Strategy<Value = Vec<u8>> {
    let operation = prop_oneof![
        (0..40u8).prop_map(|words| vec![0x0e, words * 4 % 128]),
        (0..34u8, 0..64u8).prop_map(|(register, offset)| vec![0x0c, register, offset]),
        (0..34u8, 0..6u8).prop_map(|(register, slot)| vec![0x80 | register, slot]),
        (1..4u8).prop_map(|distance| vec![0x40 | distance]),
        vec(any::<u8>(), 1..4),
    ];
    vec(operation, 0..4).prop_map(|operations| operations.concat())
}

fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        4 => TEXT..TEXT + 8 * FUNCTION,
        2 => (0..64u64).prop_map(|index| SP + 8 * index),
        1 => JIT..JIT + 64,
        1 => prop_oneof![Just(0), Just(u64::MAX), any::<u64>()],
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn walks_end_and_repeat(
        arch in prop::sample::select(&[Arch::X86_64, Arch::X86, Arch::Aarch64][..]),
        programs in vec(program(), 6),
        code in vec(any::<u8>(), 8 * FUNCTION as usize),
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..3),
        registers in vec((0..33u8, word()), 0..8),
        samples in vec((word(), vec(word(), 0..64)), 4),
    ) {
        let mut elf = Elf::new(arch).code(&code);
        for (number, program) in (0..).zip(&programs) {
            elf = elf.function(number * FUNCTION, FUNCTION, program);
        }
        let mut image = elf.bytes();
        for (index, byte) in damage {
            *index.get_mut(&mut image) = byte;
        }
        let Ok(module) = Module::new(Arc::new(image)) else { return Ok(()) };
        let mut process = FakeProcess::of(Arc::new(module));
        process.jit_code = code;
        for (register, value) in registers {
            process = process.set(register, value);
        }
        let mut used = Unwinder::new();
        for (pc, stack) in samples {
            process = process.at(pc, &stack);
            let (frames, walk) = process.walk();
            prop_assert!(frames.len() < process.max_frames, "{walk:?}");
            prop_assert!(frames[1..].iter().all(|&address| process.region(address).is_some()));
            prop_assert_eq!(process.walk_with(&mut used, &[]), (frames, walk));
        }
    }
}
