//! What only the running system can tell.

use std::ops::Range;

use prec_format::Throttling;

/// Access to the processes that are being recorded.
pub trait Live: Send + Sync {
    /// The time on the records' clock, in nanoseconds.
    fn now(&self) -> u64;

    /// Copies memory of the process that thread `tid` belongs to, up to the first byte that cannot
    /// be read. Returns the number of bytes.
    fn read(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize;

    /// Like [`read`](Self::read), but it also stops where the memory cannot be a stack. Without
    /// it, no stack is continued beyond its dump.
    fn read_stack(&self, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        let _ = (tid, address, buffer);
        0
    }

    /// Like [`read`](Self::read), for a runtime's data, of which no copy should be kept. The thread
    /// may have exited.
    fn read_data(&self, pid: i32, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        let _ = pid;
        self.read(tid, address, buffer)
    }

    /// Whether the process has a perf map or a jitdump open, in which it names its generated code.
    fn writes_jit_files(&self, pid: i32) -> bool {
        let _ = pid;
        false
    }

    /// Called once on the thread that reads stacks, which should get a CPU as soon as it wakes.
    fn prioritise_this_thread(&self) {}

    /// Says which memory the [`StackExtension`](prec_format::StackExtension)s of a thread should
    /// hold: the ascending `ranges` while its stack pointer is within their bounds, and on any
    /// other stack as much as there is, up to `max_guess` bytes.
    fn plan_extensions(&self, kernel_tid: u32, ranges: &[Range<u64>], max_guess: Option<u64>) {
        let _ = (kernel_tid, ranges, max_guess);
    }

    /// Whether the events follow thread `tid`. A thread's children appear in FORK records even when they
    /// are not followed, and a thread can leave a cgroup without any record of that.
    fn is_recorded(&self, tid: i32) -> bool {
        let _ = tid;
        true
    }

    /// The name of any thread on the machine.
    fn thread_name(&self, tid: i32) -> Option<Vec<u8>> {
        let _ = tid;
        None
    }

    /// The nanoseconds for which a thread has been runnable or preempted in all its life.
    fn run_delay(&self, pid: i32, tid: i32) -> Option<u64> {
        let _ = (pid, tid);
        None
    }

    /// The thread's cgroups that have a CPU quota, each with the time that it has ever been throttled.
    fn throttling(&self, pid: i32, tid: i32) -> Vec<Throttling> {
        let _ = (pid, tid);
        Vec::new()
    }

    /// Appends FORK, COMM and MMAP2 records, stamped `time`, for process `pid` as it is now.
    fn describe(&self, pid: i32, time: u64, records: &mut Vec<u8>);
}
