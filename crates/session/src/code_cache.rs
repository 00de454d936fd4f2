//! Copies of generated code, for the samples that are unwound after their thread has exited.
//!
//! Without the code, a sample in a prologue could lose its caller.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prec_util::time::Timestamp;

const PAGE: u64 = 4096;
const MAX_COPIES: usize = 512;
/// Code can be replaced, so a copy is renewed at this age, and is not used at twice this age.
const REFRESH_AFTER: Duration = Duration::from_secs(1);

/// By thread, first page and size: when it was read, and its bytes.
type Copies = HashMap<(i32, u64, usize), (u64, Vec<u8>)>;

/// A copy serves every read of `len` bytes that starts in its first page.
fn key_of(tid: i32, address: u64, len: usize) -> (i32, u64, usize) {
    (
        tid,
        address - address % PAGE,
        len.next_multiple_of(PAGE as usize) + PAGE as usize,
    )
}

#[derive(Default)]
pub struct CodeCache(Mutex<Copies>);

impl CodeCache {
    /// Makes sure that there is a recent copy of the `len` bytes at `address`.
    ///
    /// `read` runs outside the lock, since it can block and all walks share this.
    pub fn refresh(
        &self,
        tid: i32,
        (address, len): (u64, usize),
        now: u64,
        read: impl FnOnce(u64, &mut [u8]) -> usize,
    ) {
        let key @ (_, page, size) = key_of(tid, address, len);
        let read_at = self.copies().get(&key).map(|&(time, _)| time);
        if read_at.is_some_and(|time| now.since(time) < REFRESH_AFTER) {
            return;
        }
        let mut bytes = vec![0; size];
        let len = read(page, &mut bytes);
        bytes.truncate(len);
        let mut copies = self.copies();
        if copies.len() >= MAX_COPIES {
            copies.clear();
        }
        copies.insert(key, (now, bytes));
    }

    /// Fills `buffer` from a copy, as far as that goes. Returns the number of bytes.
    pub fn read(&self, tid: i32, address: u64, now: u64, buffer: &mut [u8]) -> usize {
        let copies = self.copies();
        let copy = copies.get(&key_of(tid, address, buffer.len()));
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
        code.refresh(7, (0x1fff, 4), 0, |start, bytes| {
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

    #[test]
    fn a_long_read_is_kept_whole() {
        let (code, mut buffer) = (CodeCache::default(), [0; 16 << 10]);
        code.refresh(7, (0x1000, 4), 0, |_, bytes| bytes.len());
        code.refresh(7, (0x1001, buffer.len()), 0, |_, bytes| bytes.len());
        assert_eq!(code.read(7, 0x1fff, 0, &mut buffer), buffer.len());
    }
}
