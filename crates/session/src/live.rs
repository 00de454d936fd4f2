//! The running system, as the pipeline asks for it.
//!
//! Reading a process can block for as long as that process likes, so no lock is held meanwhile.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use prec_format::{Codec, Throttling};
use prec_pipeline::Live;
use prec_record::synthesize::Synthesizer;
use prec_record::{BpfProgram, Recorder, RunQueueReader, StackReader, read_memory};

use crate::code_cache::CodeCache;

pub struct LiveSystem {
    codec: Codec,
    bpf: Option<Arc<BpfProgram>>,
    stacks: StackReader,
    code: CodeCache,
    run_queues: RunQueueReader,
    /// Sorted; unset while every thread on record is taken to be followed.
    recorded_threads: OnceLock<Vec<u32>>,
}

impl LiveSystem {
    pub fn new(codec: Codec, bpf: Option<Arc<BpfProgram>>) -> Self {
        Self {
            codec,
            bpf,
            stacks: StackReader::default(),
            code: CodeCache::default(),
            run_queues: RunQueueReader::default(),
            recorded_threads: OnceLock::new(),
        }
    }

    /// Takes note of the threads that are recorded now, for the rest of the recording.
    pub fn freeze_threads(&self, recorder: &Recorder) {
        if let Some(tids) = recorder.recorded_threads() {
            self.recorded_threads.get_or_init(|| tids);
        }
    }
}

impl Live for LiveSystem {
    fn now(&self) -> u64 {
        prec_record::now()
    }

    fn read(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        let (len, time) = (read_memory(tid, address, buffer), self.now());
        if len == 0 {
            return self.code.read(tid, address, time, buffer);
        }
        self.code
            .refresh(tid, (address, buffer.len()), time, |start, bytes| {
                read_memory(tid, start, bytes)
            });
        len
    }

    fn read_data(&self, pid: i32, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        match read_memory(tid, address, buffer) {
            0 if pid != tid => read_memory(pid, address, buffer),
            len => len,
        }
    }

    fn writes_jit_files(&self, pid: i32) -> bool {
        // A runtime opens them as it starts, and descriptors are listed in ascending order.
        const MAX_DESCRIPTORS: usize = 256;
        let descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter();
        let mut paths = (descriptors.flatten().take(MAX_DESCRIPTORS))
            .filter_map(|it| std::fs::read_link(it.ok()?.path()).ok());
        paths.any(|path| {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            [("perf-", ".map"), ("jit-", ".dump")]
                .iter()
                .filter_map(|(start, end)| name.strip_prefix(start)?.strip_suffix(end))
                .any(|pid| pid.parse::<u32>().is_ok())
        })
    }

    fn read_stack(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        // Few threads are watched, so each can stand for its process.
        self.stacks.read(tid, tid, address, buffer)
    }

    fn prioritise_this_thread(&self) {
        StackReader::prioritise_this_thread();
    }

    fn plan_extensions(&self, kernel_tid: u32, ranges: &[Range<u64>], max_guess: Option<u64>) {
        if let Some(program) = &self.bpf {
            program.plan(kernel_tid, ranges, max_guess);
        }
    }

    fn is_recorded(&self, tid: i32) -> bool {
        let tids = self.recorded_threads.get();
        tids.is_none_or(|it| it.binary_search(&(tid as u32)).is_ok())
    }

    fn thread_name(&self, tid: i32) -> Option<Vec<u8>> {
        let mut name = std::fs::read(format!("/proc/{tid}/comm")).ok()?;
        name.pop().map(|_| name)
    }

    fn run_delay(&self, pid: i32, tid: i32) -> Option<u64> {
        self.run_queues.run_delay(pid, tid)
    }

    fn throttling(&self, pid: i32, tid: i32) -> Vec<Throttling> {
        self.run_queues.throttling(pid, tid)
    }

    fn describe(&self, pid: i32, time: u64, records: &mut Vec<u8>) {
        // A process that is gone has nothing to tell, and its stacks are counted as cut.
        let _ = Synthesizer::new(&self.codec, time, records).process(pid as u32);
    }
}
