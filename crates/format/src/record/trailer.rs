//! The sample fields that end the kernel's other records.

use crate::bytes::{Cursor, Sink};
use crate::{Attr, AttrFlags, SampleType as Has};

/// Where and when a record other than a sample was made.
///
/// After decoding, fields that are not stored are 0, or -1 for the task and the CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trailer {
    /// The index of the event whose layout it has.
    pub event: usize,
    /// The process that was running.
    pub pid: i32,
    /// The thread that was running.
    pub tid: i32,
    /// Nanoseconds on the event's clock; 0 in records that describe the state at the start.
    pub time: u64,
    /// The event's id. When encoding, 0 stands for any id of [`event`](Self::event).
    pub id: u64,
    /// The id of the inherited event itself.
    pub stream_id: u64,
    /// The CPU.
    pub cpu: u32,
}

impl Trailer {
    /// The fields in this event's trailers, a word each.
    #[inline]
    pub(crate) fn fields(attr: &Attr) -> Has {
        if !attr.flags.contains(AttrFlags::SAMPLE_ID_ALL) {
            return Has::empty();
        }
        attr.sample_type
            & (Has::TID | Has::TIME | Has::ID | Has::STREAM_ID | Has::CPU | Has::IDENTIFIER)
    }

    #[inline]
    pub(crate) fn parse(event: usize, fields: Has, mut cursor: Cursor<'_>) -> Option<Self> {
        let has = |field| fields.contains(field);
        let (pid, tid) = cursor.task_if(has(Has::TID))?;
        let mut trailer = Self {
            event,
            pid,
            tid,
            time: cursor.u64_if(has(Has::TIME))?,
            id: cursor.u64_if(has(Has::ID))?,
            stream_id: cursor.u64_if(has(Has::STREAM_ID))?,
            cpu: cursor.cpu_if(has(Has::CPU))?,
        };
        if has(Has::IDENTIFIER) {
            trailer.id = cursor.u64()?;
        }
        Some(trailer)
    }

    #[inline]
    pub(crate) fn write(&self, fields: Has, id: u64, sink: &mut Sink<'_>) {
        let has = |field| fields.contains(field);
        sink.task_if(has(Has::TID), self.pid, self.tid);
        sink.u64_if(has(Has::TIME), self.time);
        sink.u64_if(has(Has::ID), id);
        sink.u64_if(has(Has::STREAM_ID), self.stream_id);
        sink.cpu_if(has(Has::CPU), self.cpu);
        sink.u64_if(has(Has::IDENTIFIER), id);
    }
}

impl Cursor<'_> {
    #[inline]
    pub(super) fn task_if(&mut self, present: bool) -> Option<(i32, i32)> {
        Some(if present {
            (self.i32()?, self.i32()?)
        } else {
            (-1, -1)
        })
    }

    #[inline]
    pub(super) fn cpu_if(&mut self, present: bool) -> Option<u32> {
        if !present {
            return Some(u32::MAX);
        }
        let (cpu, _reserved) = (self.u32()?, self.u32()?);
        Some(cpu)
    }
}

impl Sink<'_> {
    #[inline]
    pub(super) fn task_if(&mut self, present: bool, pid: i32, tid: i32) {
        if present {
            self.i32(pid);
            self.i32(tid);
        }
    }

    #[inline]
    pub(super) fn cpu_if(&mut self, present: bool, cpu: u32) {
        if present {
            self.u32(cpu);
            self.u32(0);
        }
    }
}
