//! The kernel's records other than samples.

use crate::bytes::{Cursor, Sink, until_nul};
use crate::{BuildId, RecordKind as Kind, Trailer, Words, misc};

/// A new mapping, which replaces whatever it overlaps: MMAP or MMAP2.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mmap<'a> {
    /// The mode, and [`misc::MMAP_DATA`].
    pub misc: u16,
    /// The process; -1 for the kernel.
    pub pid: i32,
    /// The thread that made it.
    pub tid: i32,
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u64,
    /// The file offset in bytes. For the kernel, the address of the symbol named in the path.
    pub offset: u64,
    /// The file's identity, which decides between MMAP and MMAP2.
    pub file: FileId,
    /// The `PROT_` bits; 0 in MMAP.
    pub prot: u32,
    /// The `MAP_` bits; 0 in MMAP.
    pub flags: u32,
    /// The file, or a name such as `[vdso]` or `//anon`.
    pub path: &'a [u8],
    /// Where and when.
    pub trailer: Trailer,
}

/// How a mapping identifies its file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FileId {
    /// Only by its path: an MMAP record.
    #[default]
    Unknown,
    /// By its inode: an MMAP2 record.
    Inode {
        /// The device's major number.
        major: u32,
        /// The device's minor number.
        minor: u32,
        /// The inode's number.
        inode: u64,
        /// The inode's generation, or 0.
        generation: u64,
    },
    /// By its build id: an MMAP2 record.
    BuildId(BuildId),
}

impl<'a> Mmap<'a> {
    /// Whether code can run there.
    pub fn is_executable(&self) -> bool {
        const PROT_EXEC: u32 = 4;
        // Some tools write MMAP2 with no protection bits at all.
        self.prot & PROT_EXEC != 0 || self.prot == 0 && self.misc & misc::MMAP_DATA == 0
    }

    pub(super) fn parse(
        kind: Kind,
        misc: u16,
        body: &mut Cursor<'a>,
        trailer: Trailer,
    ) -> Option<Self> {
        let mut mmap = Self {
            misc,
            pid: body.i32()?,
            tid: body.i32()?,
            start: body.u64()?,
            len: body.u64()?,
            offset: body.u64()?,
            trailer,
            ..Self::default()
        };
        if kind == Kind::MMAP2 {
            mmap.misc &= !misc::MMAP_BUILD_ID;
            mmap.file = if misc & misc::MMAP_BUILD_ID != 0 {
                let len = body.take(4)?[0];
                FileId::BuildId(BuildId::from_padded(body.take(BuildId::MAX_LEN)?, len))
            } else {
                FileId::Inode {
                    major: body.u32()?,
                    minor: body.u32()?,
                    inode: body.u64()?,
                    generation: body.u64()?,
                }
            };
            (mmap.prot, mmap.flags) = (body.u32()?, body.u32()?);
        }
        mmap.path = until_nul(body.rest);
        Some(mmap)
    }

    pub(super) fn header(&self) -> (Kind, u16) {
        match self.file {
            FileId::Unknown => (Kind::MMAP, self.misc),
            FileId::Inode { .. } => (Kind::MMAP2, self.misc & !misc::MMAP_BUILD_ID),
            FileId::BuildId(_) => (Kind::MMAP2, self.misc | misc::MMAP_BUILD_ID),
        }
    }

    pub(super) fn write(&self, sink: &mut Sink<'_>) {
        sink.task_if(true, self.pid, self.tid);
        sink.words([self.start, self.len, self.offset][..].into());
        match self.file {
            FileId::Unknown => return sink.c_string(self.path),
            FileId::Inode {
                major,
                minor,
                inode,
                generation,
            } => {
                sink.u32(major);
                sink.u32(minor);
                sink.u64(inode);
                sink.u64(generation);
            }
            FileId::BuildId(id) => {
                sink.fixed(&[id.as_bytes().len() as u8], 4);
                sink.fixed(id.as_bytes(), BuildId::MAX_LEN);
            }
        }
        sink.u32(self.prot);
        sink.u32(self.flags);
        sink.c_string(self.path);
    }
}

/// A thread's new name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Comm<'a> {
    /// May hold [`misc::COMM_EXEC`].
    pub misc: u16,
    /// The process.
    pub pid: i32,
    /// The thread.
    pub tid: i32,
    /// The name.
    pub name: &'a [u8],
    /// Where and when.
    pub trailer: Trailer,
}

impl Comm<'_> {
    /// Whether the process has just replaced its program.
    pub fn is_exec(&self) -> bool {
        self.misc & misc::COMM_EXEC != 0
    }
}

/// The start or end of a thread: FORK or EXIT.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Task {
    /// May hold [`misc::FORK_EXEC`].
    pub misc: u16,
    /// The process.
    pub pid: i32,
    /// The parent process.
    pub ppid: i32,
    /// The thread.
    pub tid: i32,
    /// The parent thread.
    pub ptid: i32,
    /// When it happened.
    pub time: u64,
    /// Where and when.
    pub trailer: Trailer,
}

/// Something was dropped: records of any type in LOST, samples in LOST_SAMPLES.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lost {
    /// The header's bits.
    pub misc: u16,
    /// The id of the event; stored only in LOST.
    pub id: u64,
    /// How many.
    pub count: u64,
    /// Where and when.
    pub trailer: Trailer,
}

/// The kernel paused or resumed an event that fired too often: THROTTLE or UNTHROTTLE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttle {
    /// The header's bits.
    pub misc: u16,
    /// When it happened.
    pub time: u64,
    /// The id of the event.
    pub id: u64,
    /// The id of the inherited event itself.
    pub stream_id: u64,
    /// Where and when.
    pub trailer: Trailer,
}

/// The trailer's thread enters or leaves a CPU: SWITCH or SWITCH_CPU_WIDE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Switch {
    /// May hold [`misc::SWITCH_OUT`] and [`misc::SWITCH_OUT_PREEMPT`].
    pub misc: u16,
    /// The pid and tid on the other side of the switch, which make it SWITCH_CPU_WIDE.
    pub other: Option<(i32, i32)>,
    /// Who, where and when.
    pub trailer: Trailer,
}

impl Switch {
    /// Whether the thread leaves the CPU.
    pub fn is_out(&self) -> bool {
        self.misc & misc::SWITCH_OUT != 0
    }

    /// Whether it leaves although it could still run.
    pub fn is_preempted(&self) -> bool {
        self.is_out() && self.misc & misc::SWITCH_OUT_PREEMPT != 0
    }
}

/// Kernel code outside any module, such as a BPF program, came or went.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ksymbol<'a> {
    /// The header's bits.
    pub misc: u16,
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u32,
    /// 1 for a BPF program, 2 for a trampoline.
    pub kind: u16,
    /// Bit 0 says that it went.
    pub flags: u16,
    /// The symbol.
    pub name: &'a [u8],
    /// Where and when.
    pub trailer: Trailer,
}

impl Ksymbol<'_> {
    /// Whether the symbol went, rather than came.
    pub fn is_unregister(&self) -> bool {
        self.flags & 1 != 0
    }
}

/// The user frames of earlier samples whose chains end in this cookie.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CallchainDeferred<'a> {
    /// The header's bits.
    pub misc: u16,
    /// The value after [`context::USER_DEFERRED`](crate::context::USER_DEFERRED) in those chains.
    pub cookie: u64,
    /// The frames, innermost first.
    pub callchain: Words<'a>,
    /// Where and when.
    pub trailer: Trailer,
}

/// A record that this crate passes on without interpreting it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Other<'a> {
    /// Its type.
    pub kind: Kind,
    /// The header's bits.
    pub misc: u16,
    /// The bytes between the header and the trailer.
    pub body: &'a [u8],
    /// Where and when, if it is one of the kernel's.
    pub trailer: Option<Trailer>,
    /// The bytes that follow AUXTRACE and TRACING_DATA records.
    pub payload: &'a [u8],
}
