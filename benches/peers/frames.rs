//! The unwinder alone against framehop, on the same dumps in memory.
//!
//! A cold pass starts from the files' bytes, with nothing parsed or cached. A warm one repeats it.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::time::Instant;

use framehop::Unwinder as _;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use object::{Object, ObjectSection, ObjectSegment};
use prec_format::{RawRecord, Reader, Record};
use prec_unwind::{
    AddressSpace, Arch, Code, FileOffset, Module, Region, Registers, Stack, Stop, Unwinder, Window,
};

use crate::measure::{Bench, compare, percent};

/// perf's number of each register, in DWARF order.
const NUMBERS: [u32; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 17, 18, 19, 20, 21, 22, 23, 8];
const BP: usize = 6;
const SP: usize = 7;
const PC: usize = 16;

struct Mapped {
    range: Range<u64>,
    offset: u64,
    file: Arc<Vec<u8>>,
}

#[derive(Default)]
struct Dumps {
    files: Vec<Mapped>,
    samples: Vec<([u64; 17], Vec<u8>)>,
}

pub fn against_framehop(bench: &Bench) {
    if !cfg!(target_arch = "x86_64") {
        return println!("only on x86-64");
    }
    for (name, work) in [
        ("cc1plus", "g++ -O2 -c heavy.cpp"),
        ("python3", "/usr/bin/python3 pywork.py 30"),
    ] {
        bench.run(&format!("prec record --no-unwind -o dumps.data -- {work}"));
        let dumps = load(Reader::open(bench.dir.join("dumps.data")).unwrap(), name);
        for is_warm in [false, true] {
            println!(
                "{name}, {} samples, {}",
                dumps.samples.len(),
                if is_warm { "warm" } else { "cold" }
            );
            compare("ns a frame", 15, &["prec", "framehop"], |contestant| {
                let mut begun = Instant::now();
                let mut pass = if contestant == "prec" {
                    ours(&dumps)
                } else {
                    theirs(&dumps)
                };
                if is_warm {
                    pass();
                    begun = Instant::now();
                }
                let (frames, whole) = pass();
                let each = begun.elapsed().as_nanos() as f64 / frames as f64;
                (
                    each,
                    format!(
                        "({frames} frames, {} whole)",
                        percent(whole, dumps.samples.len())
                    ),
                )
            });
        }
    }
}

fn load(mut reader: Reader, program: &str) -> Dumps {
    let mut sorter = prec_format::Sorter::new(reader.byte_order(), usize::MAX);
    let (codec, mut dumps, mut pid) = (reader.codec().clone(), Dumps::default(), None);
    let mut visit = |raw: RawRecord<'_>| match codec.decode(raw).unwrap() {
        Record::Comm(comm) if comm.name == program.as_bytes() => pid = Some(comm.pid),
        Record::Mmap(mmap) if Some(mmap.pid) == pid && mmap.is_executable() => {
            if let Ok(file) = std::fs::read(&*String::from_utf8_lossy(mmap.path)) {
                dumps.files.push(Mapped {
                    range: mmap.start..mmap.start + mmap.len,
                    offset: mmap.offset,
                    file: file.into(),
                });
            }
        }
        Record::Sample(sample) if Some(sample.pid) == pid && !sample.stack_user.is_empty() => {
            dumps.samples.push((
                NUMBERS.map(|it| sample.regs_user.get(it).unwrap()),
                sample.stack_user.to_vec(),
            ));
        }
        _ => {}
    };
    while let Some(sorted) = sorter.next_from(&mut reader).unwrap() {
        sorted.iter().for_each(|(_, raw)| visit(raw));
    }
    dumps
}

/// Walks every sample, and returns the numbers of frames and of whole stacks.
type Pass<'a> = Box<dyn FnMut() -> (usize, usize) + 'a>;

struct Regions(Vec<Region>);

impl AddressSpace for Regions {
    fn generation(&self) -> u64 {
        1
    }

    fn region(&mut self, address: u64) -> Option<Region> {
        self.0
            .iter()
            .find(|it| (it.start..it.end).contains(&address))
            .cloned()
    }
}

fn ours(dumps: &Dumps) -> Pass<'_> {
    let regions = dumps.files.iter().map(|mapped| {
        let module = Arc::new(Module::new(mapped.file.clone()).unwrap());
        Region {
            start: mapped.range.start,
            end: mapped.range.end,
            code: Code::Elf {
                module,
                offset: FileOffset(mapped.offset),
            },
        }
    });
    let (mut space, mut unwinder, mut frames) =
        (Regions(regions.collect()), Unwinder::new(), Vec::new());
    Box::new(move || {
        dumps
            .samples
            .iter()
            .fold((0, 0), |(count, whole), (values, bytes)| {
                let mut registers = Registers::new(Arch::X86_64);
                (0..)
                    .zip(values)
                    .for_each(|(number, &value)| registers.set(number, value));
                frames.clear();
                let stack = Stack::new(Window {
                    start: values[SP],
                    bytes,
                });
                let walk = unwinder.walk(&registers, &stack, &mut space, 8000, &mut frames);
                (
                    count + frames.len(),
                    whole + usize::from(walk.stop == Stop::Root),
                )
            })
    })
}

#[derive(Clone, Default)]
struct Section<'a>(&'a [u8]);

impl Deref for Section<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0
    }
}

fn theirs(dumps: &Dumps) -> Pass<'_> {
    let mut unwinder: UnwinderX86_64<Section<'_>> = UnwinderX86_64::new();
    for mapped in &dumps.files {
        let elf = object::File::parse(&mapped.file[..]).unwrap();
        let range = |name| {
            elf.section_by_name(name)
                .map(|it| it.address()..it.address() + it.size())
        };
        let data = |name| {
            elf.section_by_name(name)
                .map(|it| Section(it.data().unwrap()))
        };
        let code = elf
            .segments()
            .find(|it| it.file_range().0 + it.file_range().1 > mapped.offset)
            .unwrap();
        let base_svma = code.address() - code.file_range().0;
        let sections = framehop::ExplicitModuleSectionInfo {
            base_svma,
            text_svma: range(".text"),
            eh_frame_svma: range(".eh_frame"),
            eh_frame: data(".eh_frame"),
            eh_frame_hdr_svma: range(".eh_frame_hdr"),
            eh_frame_hdr: data(".eh_frame_hdr"),
            ..Default::default()
        };
        unwinder.add_module(framehop::Module::new(
            String::new(),
            mapped.range.clone(),
            mapped.range.start - mapped.offset,
            sections,
        ));
    }
    let (mut cache, mut frames) = (CacheX86_64::new(), Vec::new());
    Box::new(move || {
        dumps
            .samples
            .iter()
            .fold((0, 0), |(count, whole), (values, bytes)| {
                let mut read = |address: u64| {
                    let word = bytes
                        .get(address.wrapping_sub(values[SP]) as usize..)
                        .and_then(<[u8]>::first_chunk);
                    word.map(|&it| u64::from_le_bytes(it)).ok_or(())
                };
                let registers = UnwindRegsX86_64::new(values[PC], values[SP], values[BP]);
                let mut walk = unwinder.iter_frames(values[PC], registers, &mut cache, &mut read);
                frames.clear();
                let is_whole = loop {
                    match walk.next() {
                        Ok(Some(frame)) => frames.push(frame.address_for_lookup()),
                        end => break end.is_ok(),
                    }
                };
                (count + frames.len(), whole + usize::from(is_whole))
            })
    })
}
