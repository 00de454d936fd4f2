//! A made-up process: regions, registers and a stack of words.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use prec_unwind::{
    AddressSpace, Arch, Code, FileOffset, Module, Region, Registers, Stack, Unwinder, Walk, Window,
};

use prec_testkit::elf::CODE;

/// Where the code of the module is mapped, so that its offsets are the low digits of addresses.
pub const TEXT: u64 = 0x40_0000;
pub const JIT: u64 = 0x50_0000;
pub const MISSING: u64 = 0x60_0000;
pub const SP: u64 = 0x7000_0000;

pub struct FakeProcess {
    pub registers: Registers,
    pub regions: Vec<Region>,
    /// The start of the JIT region, if it can be read.
    pub jit_code: Vec<u8>,
    pub holds_hotspot: bool,
    pub dump: Vec<u8>,
    pub max_frames: usize,
    generation: u64,
}

impl FakeProcess {
    pub fn new(image: Vec<u8>) -> Self {
        Self::of(Arc::new(Module::new(Arc::new(image)).unwrap()))
    }

    pub fn of(module: Arc<Module>) -> Self {
        static GENERATIONS: AtomicU64 = AtomicU64::new(0);
        let mut registers = Registers::new(module.arch());
        registers.set_sp(SP);
        let offset = FileOffset(CODE);
        let codes = [
            (TEXT, Code::Elf { module, offset }),
            (JIT, Code::Jit),
            (MISSING, Code::Missing),
        ];
        let region = |(start, code)| Region {
            start,
            end: start + 0x10_0000,
            code,
        };
        Self {
            registers,
            regions: codes.map(region).into(),
            jit_code: Vec::new(),
            holds_hotspot: false,
            dump: Vec::new(),
            max_frames: 1000,
            generation: GENERATIONS.fetch_add(1, Ordering::Relaxed),
        }
    }

    pub fn set(mut self, register: u8, value: u64) -> Self {
        self.registers.set(register, value);
        self
    }

    pub fn at(mut self, pc: u64, stack: &[u64]) -> Self {
        self.registers.set_pc(pc);
        self.dump = words(self.registers.arch(), stack);
        self
    }

    pub fn walk(&mut self) -> (Vec<u64>, Walk) {
        self.walk_with(&mut Unwinder::new(), &[])
    }

    pub fn walk_with(&mut self, unwinder: &mut Unwinder, live: &[Window]) -> (Vec<u64>, Walk) {
        let (registers, bytes) = (self.registers.clone(), &self.dump.clone());
        let stack = Stack::new(Window { start: SP, bytes }).with_live(live);
        let (mut frames, max_frames) = (vec![0], self.max_frames);
        let walk = unwinder.walk(&registers, &stack, self, max_frames, &mut frames);
        assert_eq!(frames.remove(0), 0, "a walk only appends");
        (frames, walk)
    }
}

pub fn words(arch: Arch, words: &[u64]) -> Vec<u8> {
    let size = if arch == Arch::X86 { 4 } else { 8 };
    let bytes = words
        .iter()
        .flat_map(|word| word.to_le_bytes().into_iter().take(size));
    bytes.collect()
}

impl AddressSpace for FakeProcess {
    fn generation(&self) -> u64 {
        self.generation
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        let mut regions = self.regions.iter();
        regions
            .find(|region| (region.start..region.end).contains(&address))
            .cloned()
    }

    fn holds_hotspot(&mut self) -> bool {
        self.holds_hotspot
    }

    fn read_jit_code(&mut self, address: u64, buffer: &mut [u8]) -> usize {
        let code = self.jit_code.get(address.wrapping_sub(JIT) as usize..);
        let code = code.unwrap_or_default();
        let size = code.len().min(buffer.len());
        buffer[..size].copy_from_slice(&code[..size]);
        size
    }
}
