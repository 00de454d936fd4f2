//! Copies of generated code, for the samples that are unwound after their thread has exited.
//!
//! Without the code, a sample in a prologue could lose its caller.

use std::collections::HashMap;

const PAGE: u64 = 4096;
/// What starts in one page may go on in the next.
const COPY: usize = 2 * PAGE as usize;
const MOST_COPIES: usize = 512;
/// Code can be replaced, so a copy is renewed after this many nanoseconds, and believed twice as long.
const FRESH: u64 = 1_000_000_000;

/// By thread and page: when it was read, and its bytes.
#[derive(Default)]
pub struct RecentCode(HashMap<(i32, u64), (u64, Vec<u8>)>);

impl RecentCode {
    /// Makes sure that there is a fresh copy of the page of `address`.
    pub fn keep(
        &mut self,
        tid: i32,
        address: u64,
        now: u64,
        read: impl FnOnce(u64, &mut [u8]) -> usize,
    ) {
        let page = address - address % PAGE;
        if self
            .0
            .get(&(tid, page))
            .is_some_and(|(time, _)| now < time + FRESH)
        {
            return;
        }
        if self.0.len() >= MOST_COPIES {
            self.0.clear();
        }
        let mut bytes = vec![0; COPY];
        let len = read(page, &mut bytes);
        bytes.truncate(len);
        self.0.insert((tid, page), (now, bytes));
    }

    /// Fills `buffer` from a copy, as far as that goes. Returns the number of bytes.
    pub fn recall(&self, tid: i32, address: u64, now: u64, buffer: &mut [u8]) -> usize {
        let copy = self.0.get(&(tid, address - address % PAGE));
        let fresh = copy.filter(|(time, _)| now < time + 2 * FRESH);
        let bytes = fresh
            .and_then(|(_, bytes)| bytes.get((address % PAGE) as usize..))
            .unwrap_or_default();
        let len = bytes.len().min(buffer.len());
        buffer[..len].copy_from_slice(&bytes[..len]);
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_recalled_for_its_own_thread_and_not_for_long() {
        let (mut code, mut buffer) = (RecentCode::default(), [0; 4]);
        code.keep(7, 0x1fff, 0, |start, bytes| {
            assert_eq!(start, 0x1000);
            bytes[..6].copy_from_slice(b"abcdef");
            6
        });
        assert_eq!(
            (code.recall(7, 0x1003, FRESH, &mut buffer), &buffer),
            (3, b"def\0")
        );
        assert_eq!(code.recall(8, 0x1003, FRESH, &mut buffer), 0);
        assert_eq!(code.recall(7, 0x1003, 2 * FRESH, &mut buffer), 0);
    }
}
