//! Assembles small ELF files with the call frame information that a test asks for.

use prec_unwind::Arch;

/// The file offset of the code.
pub const CODE: u64 = 0x100;
/// The ELF address of a byte, less its file offset.
const SHIFT: u64 = 0x7000;

/// A file in the making.
pub struct Elf {
    arch: Arch,
    code: Vec<u8>,
    entry: Option<u64>,
    /// Each function's offset in the code, its size, whether it is a signal frame, and its program.
    functions: Vec<(u64, u64, bool, Vec<u8>)>,
}

impl Elf {
    /// With no code.
    pub fn new(arch: Arch) -> Self {
        let (code, entry, functions) = Default::default();
        Self {
            arch,
            code,
            entry,
            functions,
        }
    }

    /// Appends machine code.
    pub fn code(mut self, bytes: &[u8]) -> Self {
        self.code.extend(bytes);
        self
    }

    /// Makes it a program that starts at this offset in the code.
    pub fn entry(mut self, offset: u64) -> Self {
        self.entry = Some(offset);
        self
    }

    /// Describes `size` bytes from `offset` in the code. Offsets in `program` count in words.
    pub fn function(mut self, offset: u64, size: u64, program: &[u8]) -> Self {
        self.functions.push((offset, size, false, program.to_vec()));
        self
    }

    /// As [`function`](Self::function), for a signal trampoline.
    pub fn signal_frame(mut self, offset: u64, size: u64, program: &[u8]) -> Self {
        self.functions.push((offset, size, true, program.to_vec()));
        self
    }

    /// One loaded segment: the headers, the code, `.eh_frame_hdr` and `.eh_frame`.
    pub fn bytes(mut self) -> Vec<u8> {
        self.functions.sort();
        let header = (CODE + self.code.len() as u64).next_multiple_of(4);
        let frames = header + 12 + 8 * self.functions.len() as u64;
        let mut index = [&[1, 0x1b, 0x03, 0x3b][..], &word(frames - header - 4)].concat();
        index.extend(word(self.functions.len() as u64));
        let mut entries = Vec::new();
        for (offset, size, signal, program) in &self.functions {
            let cie = entries.len() as u64;
            entries.extend(entry(&self.cie(*signal)));
            let fde = frames + entries.len() as u64;
            let start = word((CODE + offset).wrapping_sub(fde + 8));
            let back = word(fde + 4 - frames - cie);
            entries.extend(entry(
                &[&back[..], &start, &word(*size), &[0], program].concat(),
            ));
            index.extend(
                [
                    word((CODE + offset).wrapping_sub(header)),
                    word(fde - header),
                ]
                .concat(),
            );
        }
        let size = frames + entries.len() as u64 + 4;
        let mut file = self.headers(size, header, index.len() as u64);
        file.resize(CODE as usize, 0);
        file.extend(&self.code);
        file.resize(header as usize, 0);
        [file, index, entries, vec![0; 4]].concat()
    }

    fn cie(&self, signal: bool) -> Vec<u8> {
        // The data alignment, the return address column, and the rules on entry to a function.
        let (factors, rules): ([u8; 2], &[u8]) = match self.arch {
            Arch::X86 => ([0x7c, 8], &[0x0c, 4, 4, 0x88, 1]),
            Arch::Aarch64 => ([0x78, 30], &[0x0c, 31, 0]),
            _ => ([0x78, 16], &[0x0c, 7, 8, 0x90, 1]),
        };
        let augmentation: &[u8] = if signal { b"zRS\0" } else { b"zR\0" };
        [
            &[0, 0, 0, 0, 1],
            augmentation,
            &[1],
            &factors,
            &[1, 0x1b],
            rules,
        ]
        .concat()
    }

    fn headers(&self, size: u64, index: u64, index_size: u64) -> Vec<u8> {
        let (class, machine) = match self.arch {
            Arch::X86 => (1, 3),
            Arch::Aarch64 => (2, 183),
            _ => (2, 62),
        };
        let long = |value: u64| value.to_le_bytes()[..4 * usize::from(class)].to_vec();
        let (header_size, segment_size) = if class == 1 { (52, 32) } else { (64, 56) };
        let kind = if self.entry.is_some() { 2 } else { 3 };
        let mut file = b"\x7fELF".to_vec();
        file.extend([
            class, 1, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, kind, 0, machine, 0, 1, 0, 0, 0,
        ]);
        let entry = self.entry.map_or(0, |offset| SHIFT + CODE + offset);
        file.extend([entry, header_size.into(), 0].into_iter().flat_map(long));
        file.extend([
            0,
            0,
            0,
            0,
            header_size,
            0,
            segment_size,
            0,
            2,
            0,
            0,
            0,
            0,
            0,
            0,
            0,
        ]);
        for (kind, offset, size) in [(1, 0, size), (0x6474_e550, index, index_size)] {
            let places = [offset, SHIFT + offset, 0, size, size].map(long).concat();
            let flags = word(5).to_vec();
            let middle = if class == 1 {
                [places, flags]
            } else {
                [flags, places]
            };
            file.extend([&word(kind)[..], &middle.concat(), &long(1)].concat());
        }
        file
    }
}

fn word(value: u64) -> [u8; 4] {
    (value as u32).to_le_bytes()
}

fn entry(body: &[u8]) -> Vec<u8> {
    let size = body.len().next_multiple_of(4);
    [&word(size as u64)[..], body, &vec![0; size - body.len()]].concat()
}
