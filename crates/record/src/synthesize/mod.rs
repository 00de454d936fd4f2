//! Synthesizes records for what already runs: those that the kernel would have written, had the
//! recording begun earlier.

mod kernel;
mod machine;
mod maps;

use std::path::PathBuf;
use std::{fs, io};

use prec_format::{AttrFlags, Codec, Comm, Mmap, Record, Task, Trailer, misc};
use prec_util::pattern::MAX_COMM;

use crate::procfs::{Stat, numbers_in};
pub use crate::procfs::{SyscallState, threads};
pub use kernel::{Kernel, KernelModule};
pub use machine::{ClockReading, Machine};

/// Appends synthetic records to a buffer, in the layout of the codec's first event.
#[derive(Debug)]
pub struct Synthesizer<'a> {
    codec: &'a Codec,
    time: u64,
    out: &'a mut Vec<u8>,
    proc: PathBuf,
    not_permitted: usize,
    with_data: bool,
}

impl<'a> Synthesizer<'a> {
    /// Every record is stamped `time`. With 0, readers apply it before anything else.
    pub fn new(codec: &'a Codec, time: u64, out: &'a mut Vec<u8>) -> Self {
        Self {
            codec,
            time,
            out,
            proc: "/proc".into(),
            not_permitted: 0,
            with_data: codec
                .events()
                .iter()
                .any(|event| event.attr.flags.contains(AttrFlags::MMAP_DATA)),
        }
    }

    /// How many processes so far had mappings that we may not read, so that their code stays unknown.
    pub fn not_permitted(&self) -> usize {
        self.not_permitted
    }

    /// Synthesizes the records of every process, and returns how many there are. Those that vanish meanwhile are left out.
    pub(crate) fn all(&mut self) -> io::Result<usize> {
        let pids = numbers_in(&self.proc)?;
        Ok(pids
            .into_iter()
            .filter(|&pid| self.process(pid).is_ok())
            .count())
    }

    /// FORK and COMM for each thread, then the mappings. Fails only if the process cannot be found in /proc.
    pub fn process(&mut self, pid: u32) -> io::Result<()> {
        let directory = self.proc.join(pid.to_string());
        let stat = fs::read(directory.join("stat"))?;
        let stat = Stat::parse(&stat).ok_or(io::ErrorKind::InvalidData)?;
        // The main thread comes first even when ids have wrapped, as it is the others' parent.
        self.thread(pid, pid, stat.parent, stat.comm);
        if stat.is_kernel_thread {
            return Ok(());
        }
        let tids = numbers_in(&directory.join("task")).unwrap_or_default();
        for tid in tids.into_iter().filter(|&tid| tid != pid) {
            if let Ok(name) = fs::read(directory.join(format!("task/{tid}/comm"))) {
                self.thread(pid, tid, pid, name.strip_suffix(b"\n").unwrap_or(&name));
            }
        }
        if self
            .mappings(pid)
            .is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
        {
            self.not_permitted += 1;
        }
        Ok(())
    }

    /// MMAP2 records alone, as needed after some were lost: for code, and for all mapped files if
    /// an event asks for data mappings, through which older perf reads unwind tables.
    pub fn mappings(&mut self, pid: u32) -> io::Result<()> {
        let text = maps::read(&self.proc.join(pid.to_string()))?;
        let all = prec_util::maps::parse(&text).map(maps::to_mmap);
        let with_data = self.with_data;
        let is_file = |path: &[u8]| path.starts_with(b"/") && !path.starts_with(b"//");
        for (mmap, path) in
            all.filter(|(mmap, path)| mmap.is_executable() || with_data && is_file(path))
        {
            let (id, trailer) = (pid as i32, self.trailer(pid, pid));
            self.push(Record::Mmap(Mmap {
                pid: id,
                tid: id,
                path: &path,
                trailer,
                ..mmap
            }));
        }
        Ok(())
    }

    /// MMAP for the kernel and each of its modules.
    pub fn kernel(&mut self, kernel: &Kernel) {
        let trailer = self.trailer(u32::MAX, 0);
        for (range, offset, path) in kernel.maps() {
            let (start, len, path) = (range.start, range.end - range.start, path.as_bytes());
            self.push(Record::Mmap(Mmap {
                misc: misc::KERNEL,
                pid: -1,
                start,
                len,
                offset,
                path,
                trailer,
                ..Mmap::default()
            }));
        }
    }

    fn thread(&mut self, pid: u32, tid: u32, parent: u32, name: &[u8]) {
        let (time, trailer) = (self.time, self.trailer(pid, tid));
        let (pid, tid, parent) = (pid as i32, tid as i32, parent as i32);
        self.push(Record::Fork(Task {
            misc: misc::FORK_EXEC,
            pid,
            ppid: parent,
            tid,
            ptid: parent,
            time,
            trailer,
        }));
        // /proc gives more for the kernel's workers, but its records do not.
        let name = &name[..name.len().min(MAX_COMM)];
        self.push(Record::Comm(Comm {
            misc: 0,
            pid,
            tid,
            name,
            trailer,
        }));
    }

    fn trailer(&self, pid: u32, tid: u32) -> Trailer {
        Trailer {
            pid: pid as i32,
            tid: tid as i32,
            time: self.time,
            ..Trailer::default()
        }
    }

    fn push(&mut self, record: Record<'_>) {
        let encoded = self.codec.encode(&record, self.out);
        debug_assert!(encoded.is_ok(), "names and paths are cut to fit a record");
    }
}

#[cfg(test)]
mod tests;
