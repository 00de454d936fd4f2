//! Decodes and encodes the bodies of the kernel's records other than samples.

use super::kernel::{CallchainDeferred, Comm, Ksymbol, Lost, Mmap, Other, Switch, Task, Throttle};
use crate::bytes::{Cursor, Sink, until_nul};
use crate::{Record, RecordKind as Kind, Trailer};

/// Decodes a kernel record from its `body`, which lacks header and trailer.
#[inline]
pub(crate) fn parse(
    kind: Kind,
    misc: u16,
    mut body: Cursor<'_>,
    trailer: Trailer,
) -> Option<Record<'_>> {
    Some(match kind {
        Kind::MMAP | Kind::MMAP2 => Record::Mmap(Mmap::parse(kind, misc, &mut body, trailer)?),
        Kind::COMM => Record::Comm(Comm {
            misc,
            pid: body.i32()?,
            tid: body.i32()?,
            name: until_nul(body.rest),
            trailer,
        }),
        Kind::FORK | Kind::EXIT => {
            let task = Task {
                misc,
                pid: body.i32()?,
                ppid: body.i32()?,
                tid: body.i32()?,
                ptid: body.i32()?,
                time: body.u64()?,
                trailer,
            };
            match kind {
                Kind::FORK => Record::Fork(task),
                _ => Record::Exit(task),
            }
        }
        Kind::LOST | Kind::LOST_SAMPLES => {
            let lost = Lost {
                misc,
                id: body.u64_if(kind == Kind::LOST)?,
                count: body.u64()?,
                trailer,
            };
            match kind {
                Kind::LOST => Record::Lost(lost),
                _ => Record::LostSamples(lost),
            }
        }
        Kind::THROTTLE | Kind::UNTHROTTLE => {
            let throttle = Throttle {
                misc,
                time: body.u64()?,
                id: body.u64()?,
                stream_id: body.u64()?,
                trailer,
            };
            match kind {
                Kind::THROTTLE => Record::Throttle(throttle),
                _ => Record::Unthrottle(throttle),
            }
        }
        Kind::SWITCH | Kind::SWITCH_CPU_WIDE => Record::Switch(Switch {
            misc,
            other: match kind {
                Kind::SWITCH => None,
                _ => Some(body.task_if(true)?),
            },
            trailer,
        }),
        Kind::KSYMBOL => Record::Ksymbol(Ksymbol {
            misc,
            start: body.u64()?,
            len: body.u32()?,
            kind: body.u16()?,
            flags: body.u16()?,
            name: until_nul(body.rest),
            trailer,
        }),
        Kind::CALLCHAIN_DEFERRED => Record::CallchainDeferred(CallchainDeferred {
            misc,
            cookie: body.u64()?,
            callchain: body.u64().and_then(|count| body.words(count))?,
            trailer,
        }),
        _ => Record::Other(Other {
            kind,
            misc,
            body: body.rest,
            trailer: Some(trailer),
            payload: &[],
        }),
    })
}

/// Writes what lies between the header and the trailer of a kernel record.
pub(crate) fn write(record: &Record<'_>, sink: &mut Sink<'_>) {
    match record {
        Record::Mmap(mmap) => mmap.write(sink),
        Record::Comm(comm) => {
            sink.task_if(true, comm.pid, comm.tid);
            sink.c_string(comm.name);
        }
        Record::Fork(task) | Record::Exit(task) => {
            for id in [task.pid, task.ppid, task.tid, task.ptid] {
                sink.i32(id);
            }
            sink.u64(task.time);
        }
        Record::Lost(lost) => sink.words([lost.id, lost.count][..].into()),
        Record::LostSamples(lost) => sink.u64(lost.count),
        Record::Throttle(it) | Record::Unthrottle(it) => {
            sink.words([it.time, it.id, it.stream_id][..].into());
        }
        Record::Switch(Switch {
            other: Some((pid, tid)),
            ..
        }) => sink.task_if(true, *pid, *tid),
        Record::Ksymbol(symbol) => {
            sink.u64(symbol.start);
            sink.u32(symbol.len);
            sink.u16(symbol.kind);
            sink.u16(symbol.flags);
            sink.c_string(symbol.name);
        }
        Record::CallchainDeferred(deferred) => {
            sink.u64(deferred.cookie);
            sink.u64(deferred.callchain.len() as u64);
            sink.words(deferred.callchain);
        }
        Record::Other(other) => sink.fixed(other.body, other.body.len().next_multiple_of(8)),
        _ => {}
    }
}
