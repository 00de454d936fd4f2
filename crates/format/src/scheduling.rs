//! What prec records on why a thread waited: who woke it, and what kept it from a CPU.
//!
//! All of it is part of the released format: values may be added, never renumbered.

use crate::bytes::{Cursor, Sink, text_until_nul, until_nul};

/// The name of the event whose samples are the wake-ups that ended waits.
pub const WAKEUP_EVENT: &str = "wakeups";

/// A task's name, padded with zeros as in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TaskName([u8; 16]);

impl TaskName {
    /// The first 15 bytes of `name`.
    pub fn new(name: &[u8]) -> Self {
        let mut padded = [0; 16];
        (padded[..15].iter_mut().zip(name)).for_each(|(to, from)| *to = *from);
        Self(padded)
    }

    /// The name without its padding.
    pub fn as_bytes(&self) -> &[u8] {
        until_nul(&self.0)
    }
}

/// What was running when a thread was woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum WakerContext {
    /// The sample's thread.
    Thread = 0,
    /// A soft interrupt. The sample's thread may only have happened to be on that CPU.
    SoftInterrupt = 1,
    /// A hard interrupt. The sample has no thread.
    HardInterrupt = 2,
}

/// What a [`WAKEUP_EVENT`] sample stands for. Its thread and stack are the waker's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WakeupNote {
    /// The thread that was woken.
    pub woken: i32,
    /// What woke it.
    pub context: WakerContext,
    /// The waker's name, if it is not one of the recorded tasks.
    pub outsider: Option<TaskName>,
}

impl WakeupNote {
    const MAGIC: [u8; 4] = *b"wake";

    /// For a waker among the recorded tasks.
    pub const fn new(woken: i32, context: WakerContext) -> Self {
        Self {
            woken,
            context,
            outsider: None,
        }
    }

    /// Reads the note in a sample's raw field.
    pub fn from_raw(raw: &[u8]) -> Option<Self> {
        use WakerContext::{HardInterrupt, SoftInterrupt, Thread};
        let (woken, rest) = raw.strip_prefix(&Self::MAGIC)?.split_first_chunk()?;
        let (&[context, is_outsider, ..], rest) = rest.split_first_chunk::<4>()?;
        Some(Self {
            woken: i32::from_le_bytes(*woken),
            context: *[Thread, SoftInterrupt, HardInterrupt].get(usize::from(context))?,
            outsider: (is_outsider & 1 != 0).then(|| TaskName::new(rest)),
        })
    }

    /// The raw field that holds this note. It is little-endian in files of either byte order.
    pub fn to_raw(self) -> Vec<u8> {
        let flags = [self.context as u8, self.outsider.is_some().into(), 0, 0];
        let mut raw = [Self::MAGIC, self.woken.to_le_bytes(), flags].concat();
        raw.extend(self.outsider.iter().flat_map(|it| it.0));
        raw
    }
}

/// A task that had the CPU while another was queued for it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CpuHolder {
    /// Empty if the CPU was idle.
    pub name: TaskName,
    /// Its process, or 0 if that is not known.
    pub pid: i32,
    /// For how many nanoseconds.
    pub time: u64,
}

impl CpuHolder {
    pub(crate) const SIZE: usize = 32;

    pub(crate) fn from_bytes(bytes: &[u8; Self::SIZE]) -> Self {
        let word = |index: usize| u64::from_le_bytes(bytes.as_chunks().0[index]);
        Self {
            name: TaskName::new(bytes),
            pid: word(2) as i32,
            time: word(3),
        }
    }

    pub(crate) fn to_bytes(self) -> impl Iterator<Item = u8> {
        let words = [u64::from(self.pid as u32), self.time];
        (self.name.0.into_iter()).chain(words.into_iter().flat_map(u64::to_le_bytes))
    }
}

/// A thread's time on a run queue, by the kernel's own count. It is known without tracepoints.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct RunQueueTime {
    /// The process.
    pub pid: i32,
    /// The thread.
    pub tid: i32,
    /// The nanoseconds for which it was runnable or preempted.
    pub time: u64,
    /// The one of its cgroups that was throttled for longest meanwhile.
    pub throttling: Option<Throttling>,
}

/// A cgroup that has used up its CPU quota. Times are nanoseconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Throttling {
    /// Its name, as in `/proc/PID/cgroup`.
    pub cgroup: String,
    /// The CPU time that it gets in each period.
    pub quota: u64,
    /// That period.
    pub period: u64,
    /// How long it was throttled, summed over the CPUs.
    pub time: u64,
}

impl RunQueueTime {
    pub(crate) fn parse(mut body: Cursor<'_>) -> Option<Self> {
        let (pid, tid, time) = (body.u32()? as i32, body.u32()? as i32, body.u64()?);
        let mut throttling = || {
            Some(Throttling {
                quota: body.u64()?,
                period: body.u64()?,
                time: body.u64()?,
                cgroup: text_until_nul(body.rest),
            })
        };
        Some(Self {
            pid,
            tid,
            time,
            throttling: throttling(),
        })
    }

    pub(crate) fn write(&self, sink: &mut Sink<'_>) {
        sink.u32(self.pid as u32);
        sink.u32(self.tid as u32);
        sink.u64(self.time);
        if let Some(it) = &self.throttling {
            sink.words([it.quota, it.period, it.time][..].into());
            sink.c_string(it.cgroup.as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wakeup_notes_keep_their_bytes() {
        let mut note = WakeupNote::new(0x0102, WakerContext::SoftInterrupt);
        assert_eq!(note.to_raw(), b"wake\x02\x01\0\0\x01\0\0\0");
        assert_eq!(WakeupNote::from_raw(&note.to_raw()), Some(note));
        note.outsider = Some(TaskName::new(b"a-name-that-is-too-long"));
        assert_eq!(note.to_raw()[8..], *b"\x01\x01\0\0a-name-that-is-\0");
        assert_eq!(WakeupNote::from_raw(&note.to_raw()), Some(note));
        assert_eq!(WakeupNote::from_raw(b"wake\0\0\0\0\x09\0\0\0"), None);
    }
}
