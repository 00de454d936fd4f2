//! A program that is run one instruction at a time, natively or in an emulator.

use std::fs::File;
use std::os::unix::fs::FileExt;

use prec_unwind::Registers;

/// Why a thread stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Stepped,
    Signal(i32),
    /// It is in the middle of the system call that made this thread, which has not run yet.
    Cloned(i32),
    Exited,
}

pub trait Debugger {
    /// Runs one instruction, or enters the handler of `signal`.
    fn step(&mut self, tid: i32, signal: i32) -> Event;
    fn registers(&mut self, tid: i32) -> Registers;
}

/// The memory of the process that holds the program.
pub struct Tracee {
    pub pid: i32,
    pub emulated: bool,
    memory: File,
}

/// Start, end, file offset and name, which is empty for anonymous memory.
pub struct Mapping(pub u64, pub u64, pub u64, pub String);

impl Tracee {
    pub fn new(pid: i32, emulated: bool) -> Self {
        let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
        Self {
            pid,
            emulated,
            memory,
        }
    }

    /// Fills as much of `buffer` as is mapped.
    pub fn read<'a>(&self, address: u64, buffer: &'a mut [u8]) -> &'a [u8] {
        let size = self.memory.read_at(buffer, address).unwrap_or(0);
        &buffer[..size]
    }

    /// The mapping of code that holds `address`. An emulator maps its guest's code read-only.
    pub fn code_mapping(&self, address: u64) -> Option<Mapping> {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.pid)).unwrap();
        maps.lines().find_map(|line| {
            let fields: Vec<_> = line.split_whitespace().collect();
            let number = |text| u64::from_str_radix(text, 16).unwrap();
            let (start, end) = fields[0].split_once('-').unwrap();
            let (start, end) = (number(start), number(end));
            let code = fields[1].starts_with(if self.emulated { "r--" } else { "r-x" });
            let name = fields.get(5).unwrap_or(&"").to_string();
            (code && (start..end).contains(&address))
                .then(|| Mapping(start, end, number(fields[2]), name))
        })
    }

    /// `AT_ENTRY` of a native 64-bit program: only musl's loader makes it matter.
    pub fn entry(&self) -> Option<u64> {
        let auxv = std::fs::read(format!("/proc/{}/auxv", self.pid)).unwrap();
        let mut pairs = auxv.as_chunks::<8>().0.as_chunks::<2>().0.iter();
        let [_, value] = pairs.find(|[key, _]| u64::from_le_bytes(*key) == libc::AT_ENTRY)?;
        Some(u64::from_le_bytes(*value))
    }
}
