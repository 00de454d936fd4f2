//! Takes the input as an ELF file, and walks from many places in it over stacks that point into it.
//!
//! Seed the corpus with small programs of each architecture:
//! `cargo fuzz run -s none --fuzz-dir fuzz/unwind walk CORPUS -- -timeout=5`
#![no_main]

use std::sync::Arc;

use prec_unwind::{
    AddressSpace, Code, FileOffset, Module, Region, Registers, Stack, Unwinder, Window,
};

const BASE: u64 = 0x1000_0000;
const JIT: u64 = 0x2000_0000;
const SP: u64 = 0x3000_0000;
const WALKS: usize = 8;
const WORDS: u64 = 48;

/// The file is mapped once as itself and once as JIT code.
struct Space<'a>(Arc<Module>, &'a [u8]);

impl AddressSpace for Space<'_> {
    fn generation(&self) -> u64 {
        0
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        let (module, offset) = (Arc::clone(&self.0), FileOffset(0));
        let (start, code) = match address {
            BASE..JIT => (BASE, Code::Elf { module, offset }),
            JIT..SP => (JIT, Code::Jit),
            _ => return None,
        };
        let end = start + BASE;
        Some(Region { start, end, code })
    }

    fn read_jit_code(&mut self, address: u64, buffer: &mut [u8]) -> usize {
        let code = self.1.get(address.wrapping_sub(JIT) as usize..);
        let pairs = buffer.iter_mut().zip(code.unwrap_or_default());
        pairs.map(|(to, from)| *to = *from).count()
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Ok(module) = Module::new(Arc::new(data.to_vec())) else {
        return;
    };
    let arch = module.arch();
    let mut space = Space(Arc::new(module), data);

    // The padding of the ELF identification picks the samples, so that mutating it moves them.
    let mut state = u64::from_le_bytes(data[8..16].try_into().unwrap());
    let mut value = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        let offset = (state >> 24) % data.len() as u64;
        match state >> 60 {
            0..8 => BASE + offset,
            8..11 => BASE + (offset & !3),
            11 => JIT + offset,
            12..15 => SP + offset % WORDS * 8,
            _ => (offset % 4).wrapping_sub(2),
        }
    };
    let mut used = Unwinder::new();
    for round in 0..WALKS {
        let mut registers = Registers::new(arch);
        (0..32 * (round % 2) as u8).for_each(|number| registers.set(number, value()));
        registers.set_pc(value());
        registers.set_sp(SP);
        let bytes: &[u8] = &(0..WORDS)
            .flat_map(|_| value().to_le_bytes())
            .collect::<Vec<_>>();
        let chain = [value(), value(), value()];
        // Half of the stacks go on beyond their dump, in windows that overlap and come out of order.
        let window = |from: usize, to: usize| Window {
            start: SP + from as u64,
            bytes: &bytes[from..to],
        };
        let dump = window(0, if round < WALKS / 2 { bytes.len() } else { 64 });
        let beyond = [window(196, bytes.len()), window(56, 200)];
        let stack = Stack::new(dump)
            .with_extension(&beyond)
            .with_frame_pointer_chain(&chain);

        let (mut first, mut second) = (Vec::new(), Vec::new());
        let walk = used.walk(&registers, &stack, &mut space, 64, &mut first);
        assert_eq!(
            used.walk(&registers, &stack, &mut space, 64, &mut second),
            walk
        );
        assert_eq!(first, second);
        assert!(
            first[1..]
                .iter()
                .all(|address| (BASE..SP).contains(address))
        );
    }
});
