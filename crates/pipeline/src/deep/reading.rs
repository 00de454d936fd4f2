//! A thread's outer stack at one moment.

use std::ops::Range;
use std::sync::Arc;

use prec_unwind::Window;

use crate::Live;

/// Readings share the chunks that have not changed, which in a huge frame is nearly all of them.
const CHUNK: u64 = 32 << 10;

/// An address and the bytes there.
type Chunk = (u64, Arc<[u8]>);

#[derive(Clone, Default)]
pub(super) struct Reading {
    pub begun: u64,
    pub ended: u64,
    chunks: Arc<[Chunk]>,
}

impl Reading {
    /// Reads `ranges` of thread `tid`, each as far as it can be.
    pub fn take(
        live: &dyn Live,
        tid: i32,
        ranges: &[Range<u64>],
        last: &Self,
        buffer: &mut Vec<u8>,
    ) -> Self {
        let (begun, mut chunks) = (live.now(), Vec::new());
        for range in ranges {
            let len = (range.end - range.start) as usize;
            buffer.resize(len.max(buffer.len()), 0);
            let read = live.read_stack(tid, range.start, &mut buffer[..len]);
            let (mut start, mut rest) = (range.start, &buffer[..read]);
            while !rest.is_empty() {
                let (bytes, after) =
                    rest.split_at(rest.len().min((CHUNK - start % CHUNK) as usize));
                let known = last
                    .chunks
                    .iter()
                    .find(|it| it.0 == start && *it.1 == *bytes);
                chunks.push(known.cloned().unwrap_or_else(|| (start, bytes.into())));
                (start, rest) = (start.wrapping_add(bytes.len() as u64), after);
            }
        }
        let is_unchanged =
            chunks.len() == last.chunks.len() && chunks.iter().all(|it| last.shares(it));
        let chunks = if is_unchanged {
            last.chunks.clone()
        } else {
            chunks.into()
        };
        Self {
            begun,
            ended: live.now(),
            chunks,
        }
    }

    pub fn windows(&self) -> impl Iterator<Item = Window<'_>> {
        self.chunks.iter().map(|(start, bytes)| Window {
            start: *start,
            bytes,
        })
    }

    /// The address after its last byte.
    pub fn end(&self) -> Option<u64> {
        let (start, bytes) = self.chunks.last()?;
        start.checked_add(bytes.len() as u64)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.chunks, &other.chunks)
    }

    /// The bytes that it does not share with its `neighbour`.
    pub fn size_beside(&self, neighbour: Option<&Self>) -> usize {
        let own = self
            .chunks
            .iter()
            .filter(|chunk| neighbour.is_none_or(|it| !it.shares(chunk)));
        own.map(|(_, bytes)| bytes.len()).sum()
    }

    fn shares(&self, chunk: &Chunk) -> bool {
        self.chunks.iter().any(|it| Arc::ptr_eq(&it.1, &chunk.1))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    struct Memory(Mutex<Vec<u8>>);

    impl Live for Memory {
        fn now(&self) -> u64 {
            0
        }

        fn read(&self, _: i32, _: u64, _: &mut [u8]) -> usize {
            0
        }

        fn read_stack(&self, _: i32, address: u64, buffer: &mut [u8]) -> usize {
            std::io::Read::read(&mut &self.0.lock().unwrap()[address as usize..], buffer).unwrap()
        }

        fn describe(&self, _: i32, _: u64, _: &mut Vec<u8>) {}
    }

    #[test]
    fn a_change_in_a_huge_frame_costs_one_chunk() {
        let memory = Memory(Mutex::new((0..600_000).map(|it| it as u8).collect()));
        let range = 4096..1 << 20;
        let take = |last| {
            Reading::take(
                &memory,
                1,
                std::slice::from_ref(&range),
                last,
                &mut Vec::new(),
            )
        };
        let none = Reading::default();
        let first = take(&none);
        assert!(take(&first).is_same_as(&first));
        memory.0.lock().unwrap()[100_000] = 0xff;
        let second = take(&first);
        assert!(!second.is_same_as(&first));
        assert_eq!(
            (first.size_beside(None), second.size_beside(Some(&first))),
            (600_000 - 4096, CHUNK as usize)
        );
        let bytes: Vec<u8> = second.windows().flat_map(|it| it.bytes).copied().collect();
        assert!(bytes == memory.0.lock().unwrap()[4096..]);
        assert_eq!(second.end(), Some(600_000));
    }
}
