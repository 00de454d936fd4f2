//! Reads and writes perf.data.

mod attr;
mod bytes;
mod codec;
mod error;
mod flags;
mod notes;
mod raw;
mod record;
mod trim;

pub use attr::{Attr, Event};
pub use bytes::{ByteOrder, Words};
pub use codec::Codec;
pub use error::Malformed;
pub use flags::{AttrFlags, ReadFormat, SampleType};
pub use notes::{OFF_CPU_EVENT, StackEnd, StackNote, WaitNote};
pub use raw::{MAX_RECORD_SIZE, RawRecord, RawRecords, RecordKind, misc};
pub use record::{
    BranchStack, BuildId, BuildIdEntry, CallchainDeferred, Comm, Counter, Counters, CpuMap,
    EventUpdate, FileId, IdEntry, Ksymbol, Lost, Mmap, Other, Record, Regs, Sample, Switch, Task,
    ThreadEntry, Throttle, Trailer, context,
};
pub use trim::DumpLayout;
