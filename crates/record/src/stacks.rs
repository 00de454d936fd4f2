//! Reading a live stack without straying into the mappings beside it.
//!
//! Reading faults pages in. In private anonymous memory that only maps the shared zero page, but
//! elsewhere it would allocate shared memory, read a file, or wait for a FUSE server.

use std::ops::Range;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::sys::{now, read_memory};

/// How long a process's list of mappings is believed.
const FRESH: u64 = 1_000_000_000;
/// After an address was not in the list, it is read again only once this many times its cost has passed.
const REST: u64 = 4;

#[derive(Default)]
struct Known {
    ranges: Vec<Range<u64>>,
    read_at: u64,
    cost: u64,
}

impl Known {
    fn rests_until(&self) -> u64 {
        self.read_at + self.cost * (1 + REST)
    }

    fn end_of(&self, address: u64) -> Option<u64> {
        let range = self
            .ranges
            .get(self.ranges.partition_point(|it| it.end <= address))?;
        range.contains(&address).then_some(range.end)
    }
}

/// Reads the stacks of running threads, and remembers where they may lie.
#[derive(Default)]
pub struct StackReader {
    processes: FxHashMap<i32, Known>,
    swept_at: u64,
}

impl StackReader {
    /// Lets the calling thread interrupt the one whose stack it reads, should they share a CPU.
    pub fn prioritise_this_thread() {
        crate::sys::hurry_this_thread();
    }

    /// For a caller that will not ask again: the stack may be newer than the list of mappings.
    pub(crate) fn wait_until_ready(&self, pid: i32, address: u64) {
        if let Some(known) = self
            .processes
            .get(&pid)
            .filter(|it| it.end_of(address).is_none())
        {
            std::thread::sleep(Duration::from_nanos(
                known.rests_until().saturating_sub(now()),
            ));
        }
    }

    /// Copies memory of thread `tid` of process `pid`, as far as it is private and anonymous.
    /// Returns the number of bytes.
    pub fn read(&mut self, pid: i32, tid: i32, address: u64, buffer: &mut [u8]) -> usize {
        let time = now();
        if time - self.swept_at > FRESH {
            self.swept_at = time;
            self.processes
                .retain(|_, known| time - known.read_at < FRESH);
        }
        let known = self.processes.entry(pid).or_default();
        if known.end_of(address).is_none() && time >= known.rests_until() {
            // The thread's own list, since that of a main thread which has exited is empty.
            let ranges =
                private_memory(&std::fs::read(format!("/proc/{tid}/maps")).unwrap_or_default());
            *known = Known {
                ranges,
                read_at: time,
                cost: now() - time,
            };
        }
        let room = known.end_of(address).map_or(0, |end| end - address);
        let len = buffer.len().min(room.try_into().unwrap_or(usize::MAX));
        read_memory(tid, address, &mut buffer[..len])
    }
}

fn private_memory(maps: &[u8]) -> Vec<Range<u64>> {
    let parse = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').map(str::from_utf8);
        let (start, end) = fields.next()?.ok()?.split_once('-')?;
        let (access, inode) = (fields.next()?.ok()?, fields.nth(2)?.ok()?);
        let range = u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?;
        (access.starts_with("rw") && access.ends_with('p') && inode == "0").then_some(range)
    };
    maps.split(|&byte| byte == b'\n')
        .filter_map(parse)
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
        let (pid, mut reader) = (std::process::id() as i32, StackReader::default());
        assert_eq!(
            reader.read(pid, pid, local.as_ptr().addr() as u64, &mut copy),
            4
        );
        assert_eq!(copy, local);
        assert_eq!(
            reader.read(pid, pid, IN_A_FILE.as_ptr().addr() as u64, &mut copy),
            0
        );
    }
}
