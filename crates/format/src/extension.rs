//! Stack memory that does not fit its sample, on its way from the recorder to the pipeline.

use crate::{ByteOrder, Other, Record, RecordKind, Trailer};

/// Stack memory beyond a sample's dump, from the same moment.
///
/// Such records come just before their sample, with its thread and time in their trailer. They
/// never go into a file, since perf aborts on record types that it does not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StackExtension<'a> {
    /// The thread's id in the initial pid namespace, by which the BPF program knows it.
    pub kernel_tid: u32,
    /// The address of the first byte.
    pub address: u64,
    /// The memory.
    pub bytes: &'a [u8],
}

impl<'a> StackExtension<'a> {
    /// The last of the kernel's numbers, which it is far from using.
    pub const KIND: RecordKind = RecordKind(63);

    /// Whether the bytes are no stack, but what was read for a language runtime: a *capture*.
    pub fn is_capture(&self) -> bool {
        self.address == 0
    }

    /// The body of a record that holds `capture`.
    pub fn capture_body(capture: &[u8]) -> Vec<u8> {
        [&[0; 24], capture].concat()
    }

    /// The record of `body`: 4 bytes to ignore, the thread's id, 8 more to ignore, the address, and
    /// whole words of memory, in native byte order.
    pub fn record(body: &'a [u8], trailer: Trailer) -> Record<'a> {
        Record::Other(Other {
            kind: Self::KIND,
            misc: 0,
            body,
            trailer: Some(trailer),
            payload: &[],
        })
    }

    /// `None` for any other record.
    pub fn from_record(record: &Record<'a>) -> Option<Self> {
        let Record::Other(Other {
            kind: Self::KIND,
            body,
            ..
        }) = *record
        else {
            return None;
        };
        let mut body = ByteOrder::NATIVE.at(body, 4);
        let kernel_tid = body.u32()?;
        body.u64()?;
        Some(Self {
            kernel_tid,
            address: body.u64()?,
            bytes: body.rest,
        })
    }
}
