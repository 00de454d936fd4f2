//! Reading a live stack without straying into the mappings beside it.
//!
//! Reading faults pages in. In private anonymous memory that only maps the shared zero page, but
//! elsewhere it would allocate shared memory, read a file, or wait for a FUSE server.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prec_util::maps;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use crate::clock::now;
use crate::sys::read_memory;

/// How long a process's mappings stay cached.
const CACHE_TTL: Duration = Duration::from_secs(1);
/// After a miss, the mappings are read again only once this many times the last read's duration has passed.
const BACKOFF_FACTOR: u32 = 4;

/// The private anonymous memory of one process.
struct Mappings {
    ranges: Vec<Range<u64>>,
    read_at: u64,
    read_duration: Duration,
}

impl Mappings {
    /// Uses the thread's own file, since that of a main thread which has exited is empty.
    fn read(tid: i32) -> Self {
        let read_at = now();
        let text = std::fs::read(format!("/proc/{tid}/maps")).unwrap_or_default();
        Self {
            ranges: private_memory(&text),
            read_at,
            read_duration: now().since(read_at),
        }
    }

    fn next_read_at(&self) -> u64 {
        self.read_at.plus(self.read_duration * (1 + BACKOFF_FACTOR))
    }

    fn end_of(&self, address: u64) -> Option<u64> {
        let range = self
            .ranges
            .get(self.ranges.partition_point(|it| it.end <= address))?;
        range.contains(&address).then_some(range.end)
    }
}

#[derive(Default)]
struct Cache {
    processes: FxHashMap<i32, Mappings>,
    swept_at: u64,
}

impl Cache {
    fn evict_expired(&mut self, time: u64) {
        if time.since(self.swept_at) > CACHE_TTL {
            self.swept_at = time;
            self.processes
                .retain(|_, it| time.since(it.read_at) < CACHE_TTL);
        }
    }
}

/// Reads the stacks of running threads, and caches where they may lie.
///
/// Threads can share one. A process can block a read of its mappings or its memory for as long as
/// it likes, so no lock is held during either.
#[derive(Default)]
pub struct StackReader {
    cache: Mutex<Cache>,
}

impl StackReader {
    /// Lets the calling thread interrupt the one whose stack it reads, should they share a CPU.
    pub fn prioritise_this_thread() {
        crate::sys::raise_thread_priority();
    }

    /// Sleeps until [`read`](Self::read) may refresh mappings that lack `address`. This is for a
    /// caller that will not retry, since the stack may be newer than the cached mappings.
    pub(crate) fn wait_until_ready(&self, pid: i32, address: u64) {
        let next_read_at = (self.cache().processes.get(&pid))
            .filter(|it| it.end_of(address).is_none())
            .map(Mappings::next_read_at);
        if let Some(time) = next_read_at {
            std::thread::sleep(time.since(now()));
        }
    }

    /// Copies memory of thread `tid` of process `pid`, as far as it is private and anonymous.
    /// Returns the number of bytes.
    pub fn read(&self, pid: i32, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        let end = self.end_of_mapping(pid, tid, address);
        let room = end.map_or(0, |end| end - address);
        let len = buffer.len().min(room.try_into().unwrap_or(usize::MAX));
        read_memory(tid, address, &mut buffer[..len])
    }

    fn end_of_mapping(&self, pid: i32, tid: i32, address: u64) -> Option<u64> {
        let (time, mut cache) = (now(), self.cache());
        cache.evict_expired(time);
        if let Some(cached) = cache.processes.get(&pid) {
            let end = cached.end_of(address);
            if end.is_some() || time < cached.next_read_at() {
                return end;
            }
        }
        drop(cache);

        let mappings = Mappings::read(tid);
        let end = mappings.end_of(address);
        // Another thread may have read newer ones meanwhile.
        let processes = &mut self.cache().processes;
        if (processes.get(&pid)).is_none_or(|it| it.read_at <= mappings.read_at) {
            processes.insert(pid, mappings);
        }
        end
    }

    fn cache(&self) -> MutexGuard<'_, Cache> {
        self.cache.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn private_memory(text: &[u8]) -> Vec<Range<u64>> {
    maps::parse(text)
        .filter(|it| it.is_readable && it.is_writable && !it.is_shared && it.inode == 0)
        .map(|it| it.range)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_private_anonymous_memory_may_be_a_stack() {
        let maps = b"1000-2000 rw-p 00000000 00:00 0 \n\
                     2000-3000 rw-s 00000000 00:01 77     /dev/zero (deleted)\n\
                     3000-4000 rw-p 00000000 fe:00 12     /mnt/fuse/\xff\n\
                     4000-5000 ---p 00000000 00:00 0\n\
                     5000-6000 rwxp 00000000 00:00 0      [stack]\n";
        assert_eq!(private_memory(maps), [0x1000..0x2000, 0x5000..0x6000]);
    }

    #[test]
    fn our_own_stack_is_read_and_our_code_is_not() {
        static IN_A_FILE: [u8; 4] = *b"code";
        let (local, mut copy) = (std::hint::black_box(*b"here"), [0; 4]);
        let (pid, reader) = (std::process::id() as i32, StackReader::default());
        let read = || reader.read(pid, pid, local.as_ptr().addr() as u64, &mut copy);
        assert_eq!(std::thread::scope(|it| it.spawn(read).join().unwrap()), 4);
        assert_eq!(copy, local);
        assert_eq!(
            reader.read(pid, pid, IN_A_FILE.as_ptr().addr() as u64, &mut copy),
            0
        );
    }
}
