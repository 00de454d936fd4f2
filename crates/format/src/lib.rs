//! Reads and writes perf.data.

mod attr;
mod bytes;
mod codec;
mod error;
mod features;
mod flags;
mod layout;
pub mod limits;
mod notes;
mod portable;
mod raw;
mod read;
mod record;
mod sort;
mod trim;
mod write;

pub use attr::{Attr, Event};
pub use bytes::{ByteOrder, Words};
pub use codec::Codec;
pub use error::{Malformed, ReadError, Warning};
pub use features::{ClockData, CpuCount, Feature, Features, Group};
pub use flags::{AttrFlags, ReadFormat, SampleType};
pub use notes::{OFF_CPU_EVENT, StackEnd, StackNote, WaitNote};
pub use portable::CounterTotals;
pub use raw::{MAX_RECORD_SIZE, RawRecord, RawRecords, RecordKind, misc};
pub use read::Reader;
pub use record::{
    BranchStack, BuildId, BuildIdEntry, CallchainDeferred, Comm, Counter, Counters, CpuMap,
    EventUpdate, FileId, IdEntry, Ksymbol, Lost, Mmap, Other, Record, Regs, Sample, Switch, Task,
    ThreadEntry, Throttle, Trailer, context,
};
pub use sort::{Due, Sorter};
pub use trim::DumpLayout;
pub use write::{WriteOptions, Writer, Written};
