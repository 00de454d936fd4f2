//! What an unwinder has seen before never changes a result.

use std::sync::Arc;

use prec_unwind::{Arch, Module, Stop, Unwinder};

use crate::fake_process::{FakeProcess, TEXT};
use prec_testkit::elf::Elf;

/// A function of `size` bytes that has pushed `words`, and then a root.
fn image(size: u64, words: u8) -> Vec<u8> {
    let elf = Elf::new(Arch::X86_64).code(&vec![0xf4; size as usize + 8]);
    elf.function(0, size, &[0x0e, 8 + 8 * words])
        .function(size, 8, &[0x07, 16])
        .bytes()
}

#[test]
fn a_library_at_the_address_of_an_unloaded_one_has_its_own_rules() {
    let mut unwinder = Unwinder::new();
    for round in 0..200 {
        let words = round % 3;
        let mut process =
            FakeProcess::new(image(8, words)).at(TEXT, &[TEXT + 10, TEXT + 11, TEXT + 12]);
        let (frames, _) = process.walk_with(&mut unwinder, &[]);
        assert_eq!(frames, [TEXT, TEXT + 9 + u64::from(words)]);
    }
}

#[test]
fn the_cache_grows_and_starts_afresh() {
    let size = 300_000;
    let module = Arc::new(Module::new(Arc::new(image(size, 1))).unwrap());
    let (mut process, mut unwinder) = (FakeProcess::of(module), Unwinder::new());
    for pc in TEXT..TEXT + size {
        process = process.at(pc, &[0, TEXT + size + 1]);
        let (frames, walk) = process.walk_with(&mut unwinder, &[]);
        assert_eq!(
            (&frames[..], walk.stop),
            (&[pc, TEXT + size][..], Stop::Root)
        );
    }
}

#[test]
fn a_stack_may_pass_through_more_regions_than_are_kept() {
    let mut process = FakeProcess::new(image(8, 0));
    let starts: Vec<_> = (1..=40).map(|number| number << 32).collect();
    for &start in &starts {
        let mut region = process.regions[0].clone();
        (region.start, region.end) = (start, start + 16);
        process.regions.push(region);
    }
    let callers: Vec<_> = starts
        .iter()
        .chain(&starts)
        .copied()
        .chain([TEXT + 8])
        .collect();
    let stack: Vec<_> = callers.iter().map(|address| address + 1).collect();
    let (frames, walk) = process.at(TEXT, &stack).walk();
    assert_eq!((&frames[1..], walk.stop), (&callers[..], Stop::Root));
}
