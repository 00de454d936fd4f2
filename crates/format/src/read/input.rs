//! Buffered input that can skip the unused part of a stack dump.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use crate::layout::Section;

const MAX_READ: usize = 256 << 10;

pub(super) enum Source {
    File(File),
    Memory(Vec<u8>),
    /// Must be read in order.
    Stream(Box<dyn Read + Send>),
}

impl Source {
    pub(super) fn size(&self) -> io::Result<Option<u64>> {
        Ok(match self {
            Self::File(file) => Some(file.metadata()?.len()),
            Self::Memory(bytes) => Some(bytes.len() as u64),
            Self::Stream(_) => None,
        })
    }

    /// Reads at least `wanted` bytes unless the input ends, and returns how many.
    fn read(&mut self, offset: u64, buffer: &mut [u8], wanted: usize) -> io::Result<usize> {
        let mut filled = 0;
        while filled < wanted {
            let (at, room) = (offset + filled as u64, &mut buffer[filled..]);
            let result = match self {
                Self::File(file) => file.read_at(room, at),
                Self::Memory(bytes) => bytes.get(at as usize..).unwrap_or_default().read(room),
                Self::Stream(stream) => stream.read(room),
            };
            match result {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    /// Appends `len` bytes, or returns false if the input ends first.
    pub(super) fn append(
        &mut self,
        offset: u64,
        len: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<bool> {
        let start = out.len();
        out.try_reserve(len)?;
        out.resize(start + len, 0);
        let count = self.read(offset, &mut out[start..], len)?;
        out.truncate(start + count);
        Ok(count == len)
    }

    /// A part of a file, or `None` if the file does not hold all of it.
    pub(super) fn section(&mut self, section: Section) -> io::Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        let whole = self.size()?.is_some_and(|size| section.end() <= size)
            && self.append(section.offset, section.size as usize, &mut bytes)?;
        Ok(whole.then_some(bytes))
    }
}

pub(super) struct Input {
    pub(super) source: Source,
    buffer: Vec<u8>,
    /// The part of `buffer` that is read but not consumed.
    start: usize,
    filled: usize,
    /// The offset of the first unconsumed byte, and of the end of the records.
    offset: u64,
    end: u64,
    read_size: usize,
}

impl Input {
    pub(super) fn new(source: Source, offset: u64, end: u64) -> Self {
        Self {
            source,
            buffer: vec![0; MAX_READ],
            start: 0,
            filled: 0,
            offset,
            end,
            read_size: MAX_READ,
        }
    }

    pub(super) fn offset(&self) -> u64 {
        self.offset
    }

    pub(super) fn remaining(&self) -> u64 {
        self.end.saturating_sub(self.offset)
    }

    pub(super) fn can_skip(&self) -> bool {
        !matches!(self.source, Source::Stream(_))
    }

    #[inline]
    pub(super) fn buffered(&self) -> &[u8] {
        &self.buffer[self.start..self.filled]
    }

    /// Everything buffered: at least `wanted` bytes, up to a record's size, unless the input ends.
    #[inline]
    pub(super) fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.filled - self.start < wanted {
            self.refill(wanted)?;
        }
        Ok(self.buffered())
    }

    fn refill(&mut self, wanted: usize) -> io::Result<()> {
        self.buffer.copy_within(self.start..self.filled, 0);
        (self.start, self.filled) = (0, self.filled - self.start);
        let goal = self.remaining().min(wanted.max(self.read_size) as u64) as usize;
        let room = &mut self.buffer[self.filled..goal];
        let wanted = room.len().min(wanted - self.filled);
        let offset = self.offset + self.filled as u64;
        self.filled += self.source.read(offset, room, wanted)?;
        self.read_size = MAX_READ.min(self.read_size * 2);
        Ok(())
    }

    /// Drops bytes that are buffered.
    #[inline]
    pub(super) fn consume(&mut self, count: usize) {
        self.start += count;
        self.offset += count as u64;
    }

    /// Moves on by more than is buffered, to where about `expected` bytes precede the next skip.
    pub(super) fn skip(&mut self, count: usize, expected: usize) {
        (self.start, self.filled) = (0, 0);
        self.offset += count as u64;
        self.expect(expected);
    }

    /// Has the next read take about so many bytes.
    pub(super) fn expect(&mut self, expected: usize) {
        self.read_size = expected.min(MAX_READ);
    }

    /// Moves `len` bytes to `out`, which grows only as they arrive. False if the input ends first.
    pub(super) fn take(&mut self, mut len: u64, out: &mut Vec<u8>) -> io::Result<bool> {
        while len > 0 {
            let bytes = self.peek(1)?;
            let count = len.min(bytes.len() as u64) as usize;
            if count == 0 {
                return Ok(false);
            }
            out.try_reserve(count)?;
            out.extend_from_slice(&bytes[..count]);
            self.consume(count);
            len -= count as u64;
        }
        Ok(true)
    }
}
