//! Records as bytes: their header, and walking a buffer of them.

use crate::{ByteOrder, Malformed, RecordKind};

/// The bits of a record's `misc`. The high ones mean different things in different records.
pub mod misc {
    /// The bits that hold the CPU's mode.
    pub const MODE_MASK: u16 = 7;
    /// Mode: the kernel.
    pub const KERNEL: u16 = 1;
    /// Mode: user code.
    pub const USER: u16 = 2;
    /// Mode: the hypervisor.
    pub const HYPERVISOR: u16 = 3;
    /// Mode: a guest's kernel.
    pub const GUEST_KERNEL: u16 = 4;
    /// Mode: a guest's user code.
    pub const GUEST_USER: u16 = 5;
    /// MMAP, MMAP2: the mapping is not executable.
    pub const MMAP_DATA: u16 = 1 << 13;
    /// COMM: the name changed through exec.
    pub const COMM_EXEC: u16 = 1 << 13;
    /// FORK: describes a running task, which must not inherit its parent's mappings.
    pub const FORK_EXEC: u16 = 1 << 13;
    /// SWITCH: the task leaves the CPU.
    pub const SWITCH_OUT: u16 = 1 << 13;
    /// SWITCH: the task that leaves could still run.
    pub const SWITCH_OUT_PREEMPT: u16 = 1 << 14;
    /// SAMPLE: the address has no skid.
    pub const EXACT_IP: u16 = 1 << 14;
    pub(crate) const MMAP_BUILD_ID: u16 = 1 << 14;
    pub(crate) const BUILD_ID_SIZE: u16 = 1 << 15;
}

/// The largest record that keeps the next one aligned.
pub const MAX_RECORD_SIZE: usize = 65528;

/// The eight bytes that start every record.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Header {
    pub(crate) kind: RecordKind,
    pub(crate) misc: u16,
    pub(crate) size: usize,
}

impl Header {
    pub(crate) const SIZE: usize = 8;

    #[inline]
    pub(crate) fn parse(order: ByteOrder, bytes: &[u8]) -> Option<Self> {
        let mut cursor = order.at(bytes, 0);
        Some(Self {
            kind: RecordKind(cursor.u32()?),
            misc: cursor.u16()?,
            size: cursor.u16()?.into(),
        })
    }

    /// Refuses a header that is plainly not one. Types are handed out in order from 1 and from 64,
    /// except for simpleperf's, which start at 32768.
    #[inline]
    pub(crate) fn checked(self) -> Result<Self, Malformed> {
        let Self { kind, size, .. } = self;
        if size < Self::SIZE {
            Err(Malformed::TooShort { kind, size })
        } else if kind.0 == 0 || kind.0 > u16::MAX.into() {
            Err(Malformed::Invalid("no record starts here"))
        } else {
            Ok(self)
        }
    }

    /// How many bytes follow `record` without being counted in its size.
    #[inline]
    pub(crate) fn payload_size(self, order: ByteOrder, record: &[u8]) -> Option<u64> {
        match self.kind {
            RecordKind::AUXTRACE => order.at(record, Self::SIZE).u64(),
            RecordKind::TRACING_DATA => order.at(record, Self::SIZE).u32().map(u64::from),
            _ => Some(0),
        }
    }

    /// Sets the size in the header that starts `record`.
    #[inline]
    pub(crate) fn set_size(order: ByteOrder, record: &mut [u8], size: u16) {
        record[6..Self::SIZE].copy_from_slice(&order.bytes16(size));
    }
}

/// Appends a record whose body `fill` writes, padded to 8 bytes. On failure `out` is as it was.
#[inline]
pub(crate) fn append_record(
    order: ByteOrder,
    (kind, misc): (RecordKind, u16),
    out: &mut Vec<u8>,
    fill: impl FnOnce(&mut crate::bytes::Sink<'_>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    let start = out.len();
    let mut sink = order.sink(out);
    sink.u32(kind.0);
    sink.u16(misc);
    sink.u16(0);
    let size = fill(&mut sink).and_then(|()| {
        let size = (sink.out.len() - start).next_multiple_of(8);
        u16::try_from(size).map_err(|_| Malformed::TooLarge { kind, size })
    });
    let size = size.inspect_err(|_| out.truncate(start))?;
    out.resize(start + usize::from(size), 0);
    Header::set_size(order, &mut out[start..], size);
    Ok(())
}

/// One record, not yet decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawRecord<'a> {
    /// Its type.
    pub kind: RecordKind,
    /// Its [`misc`] bits.
    pub misc: u16,
    /// All of it: the header, the body, and the payload that trails AUXTRACE and TRACING_DATA.
    pub bytes: &'a [u8],
}

impl<'a> RawRecord<'a> {
    /// The record that `bytes` start with.
    #[inline]
    pub fn parse(order: ByteOrder, bytes: &'a [u8]) -> Result<Self, Malformed> {
        let header = Header::parse(order, bytes).ok_or(Malformed::Incomplete)?;
        let Header { kind, misc, size } = header;
        let record = bytes.get(..size).ok_or(Malformed::Incomplete)?;
        let payload = header
            .payload_size(order, record)
            .filter(|_| size >= Header::SIZE)
            .ok_or(Malformed::TooShort { kind, size })?;
        let bytes = order
            .at(bytes, 0)
            .take(payload.saturating_add(size as u64))
            .ok_or(Malformed::Incomplete)?;
        Ok(Self { kind, misc, bytes })
    }

    /// What follows the header.
    #[inline]
    pub fn body(self) -> &'a [u8] {
        self.bytes.get(Header::SIZE..).unwrap_or_default()
    }

    pub(crate) fn too_short(self) -> Malformed {
        Malformed::TooShort {
            kind: self.kind,
            size: self.bytes.len(),
        }
    }
}

/// The records that lie back to back in a buffer. It stops before one that is not whole.
#[derive(Clone, Debug)]
pub struct RawRecords<'a> {
    order: ByteOrder,
    rest: &'a [u8],
}

impl<'a> RawRecords<'a> {
    /// Starts at the first byte.
    pub fn new(order: ByteOrder, bytes: &'a [u8]) -> Self {
        Self { order, rest: bytes }
    }

    /// The bytes not yet walked. Any that remain at the end are not a record.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for RawRecords<'a> {
    type Item = RawRecord<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let record = RawRecord::parse(self.order, self.rest).ok()?;
        self.rest = &self.rest[record.bytes.len()..];
        Some(record)
    }
}
