//! Copies of generated code, for the samples that are unwound after their thread has exited.
//!
//! Without the code, a sample in a prologue could lose its caller.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prec_util::time::Timestamp;

const PAGE: u64 = 4096;
/// What starts in one page may go on in the next.
const COPY_SIZE: usize = 2 * PAGE as usize;
const MAX_COPIES: usize = 512;
/// Code can be replaced, so a copy is renewed at this age, and is not used at twice this age.
const REFRESH_AFTER: Duration = Duration::from_secs(1);

/// By thread and page: when it was read, and its bytes.
type Copies = HashMap<(i32, u64), (u64, Vec<u8>)>;

#[derive(Default)]
pub struct CodeCache(Mutex<Copies>);

impl CodeCache {
    /// Makes sure that there is a recent copy of the page of `address`.
    ///
    /// `read` runs outside the lock, since it can block and all walks share this.
    pub fn refresh(
        &self,
        tid: i32,
        address: u64,
        now: u64,
        read: impl FnOnce(u64, &mut [u8]) -> usize,
    ) {
        let page = address - address % PAGE;
        let read_at = self.copies().get(&(tid, page)).map(|&(time, _)| time);
        if read_at.is_some_and(|time| now.since(time) < REFRESH_AFTER) {
            return;
        }
        let mut bytes = vec![0; COPY_SIZE];
        let len = read(page, &mut bytes);
        bytes.truncate(len);
        let mut copies = self.copies();
        if copies.len() >= MAX_COPIES {
            copies.clear();
        }
        copies.insert((tid, page), (now, bytes));
    }

    /// Fills `buffer` from a copy, as far as that goes. Returns the number of bytes.
    pub fn read(&self, tid: i32, address: u64, now: u64, buffer: &mut [u8]) -> usize {
        let copies = self.copies();
        let copy = copies.get(&(tid, address - address % PAGE));
        let bytes = (copy.filter(|&&(time, _)| now.since(time) < 2 * REFRESH_AFTER))
            .and_then(|(_, bytes)| bytes.get((address % PAGE) as usize..))
            .unwrap_or_default();
        let len = bytes.len().min(buffer.len());
        buffer[..len].copy_from_slice(&bytes[..len]);
        len
    }

    fn copies(&self) -> MutexGuard<'_, Copies> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_is_kept_for_its_own_thread_and_not_for_long() {
        let (code, mut buffer) = (CodeCache::default(), [0; 4]);
        code.refresh(7, 0x1fff, 0, |start, bytes| {
            assert_eq!(start, 0x1000);
            assert!(
                code.0.try_lock().is_ok(),
                "other walks must not wait for this read"
            );
            bytes[..6].copy_from_slice(b"abcdef");
            6
        });
        let (soon, late) = (0.plus(REFRESH_AFTER), 0.plus(2 * REFRESH_AFTER));
        assert_eq!(
            (code.read(7, 0x1003, soon, &mut buffer), &buffer),
            (3, b"def\0")
        );
        assert_eq!(code.read(8, 0x1003, soon, &mut buffer), 0);
        assert_eq!(code.read(7, 0x1003, late, &mut buffer), 0);
    }
}
