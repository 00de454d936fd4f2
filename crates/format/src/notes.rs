//! What prec knows about a sample beyond perf's own fields, kept where every perf ignores it.
//!
//! perf aborts on record types it does not know, so the notes are stored in ordinary samples: a
//! [`StackNote`] in reserved bits of `misc`, a [`WaitNote`] in the raw field. Both are part of the
//! released format: values may be added, never renumbered.

use crate::CpuHolder;

/// The name of the event whose period is nanoseconds spent off the CPU.
pub const OFF_CPU_EVENT: &str = "offcpu-time";

/// Why a user stack ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum StackEnd {
    /// It reached the first frame of its thread: the stack is whole.
    Root = 1,
    /// The next frame lies beyond the bytes that were copied.
    OutOfStack = 2,
    /// The file behind the last frame was not found, or was another build.
    NoBinary = 3,
    /// Nothing describes the last frame.
    NoUnwindInfo = 4,
    /// The rule for the last frame is malformed or leads nowhere.
    BadRule = 5,
    /// The next address lies in no known executable mapping.
    Unmapped = 6,
    /// The rule for the last frame needs a register that was not recorded.
    UnknownRegister = 7,
    /// The chain is longer than a record can hold.
    TooDeep = 8,
    /// The sample comes from an architecture that prec cannot unwind.
    UnknownArchitecture = 9,
    /// No stack was taken, as for a wait too short to catch.
    NotTaken = 10,
    /// The task has no user stack: a kernel thread, or a process in the middle of exec or exit.
    NoUserStack = 11,
}

impl StackEnd {
    /// Every reason, in the order of their numbers.
    pub const ALL: &[Self] = &[
        Self::Root,
        Self::OutOfStack,
        Self::NoBinary,
        Self::NoUnwindInfo,
        Self::BadRule,
        Self::Unmapped,
        Self::UnknownRegister,
        Self::TooDeep,
        Self::UnknownArchitecture,
        Self::NotTaken,
        Self::NoUserStack,
    ];

    /// The reason in a few words, for people.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Root => "reached the root",
            Self::OutOfStack => "out of stack bytes",
            Self::NoBinary => "binary not found",
            Self::NoUnwindInfo => "no unwind information",
            Self::BadRule => "bad unwind rule",
            Self::Unmapped => "address in no mapping",
            Self::UnknownRegister => "register not recorded",
            Self::TooDeep => "too deep for a record",
            Self::UnknownArchitecture => "unsupported architecture",
            Self::NotTaken => "stack unknown",
            Self::NoUserStack => "no user stack",
        }
    }
}

/// How far a sample's user stack can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct StackNote {
    /// Why the stack ends.
    pub end: StackEnd,
    /// Some frame comes from a heuristic, or from bytes read at another moment.
    pub inferred: bool,
}

impl StackNote {
    const END_SHIFT: u16 = 4;
    const END_MASK: u16 = 0xf << Self::END_SHIFT;
    const INFERRED: u16 = 1 << 8;

    /// A note that nothing was inferred about.
    pub const fn new(end: StackEnd) -> Self {
        Self {
            end,
            inferred: false,
        }
    }

    /// Reads the note in a sample's `misc`. Samples that prec did not unwind have none.
    pub fn from_misc(misc: u16) -> Option<Self> {
        let number = usize::from((misc & Self::END_MASK) >> Self::END_SHIFT);
        let end = *StackEnd::ALL.get(number.checked_sub(1)?)?;
        let inferred = misc & Self::INFERRED != 0;
        Some(Self { end, inferred })
    }

    /// Returns `misc` with this note in it.
    pub fn into_misc(self, misc: u16) -> u16 {
        let inferred = if self.inferred { Self::INFERRED } else { 0 };
        misc & !(Self::END_MASK | Self::INFERRED) | (self.end as u16) << Self::END_SHIFT | inferred
    }
}

/// What an [`OFF_CPU_EVENT`] sample stands for.
///
/// Its period is the total of `count` waits of one thread, the last of which ended by the
/// sample's time. A wait that was not merged covers `time - period` to `time`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitNote {
    /// The thread could have run, but had no CPU. Otherwise it was blocked.
    pub preempted: bool,
    /// The time is this stack's share of short waits of which only some were sampled.
    pub estimated: bool,
    /// How many waits were merged.
    pub count: u32,
    /// The longest of them, in nanoseconds.
    pub longest: u64,
    /// For merged waits, a start and an end. The samples of one thread and kind that have the same
    /// span divide among themselves all the waits in it that have no sample of their own.
    /// prec 0.1.0 wrote no spans.
    pub span: Option<(u64, u64)>,
    /// The stack of an estimated share was taken more than 50 ms outside its span.
    pub borrowed: bool,
    /// The nanoseconds of the period that lay between a wake-up and getting a CPU. It is 0 where
    /// the wake-up is not known.
    pub runnable: u64,
}

impl WaitNote {
    /// A stack that was taken further outside its span is [`borrowed`](Self::borrowed).
    pub const MAX_UNBORROWED_DISTANCE: std::time::Duration = std::time::Duration::from_millis(50);

    /// With the length word before it, this keeps the sample aligned to 8 bytes.
    const SIZE: usize = 20;
    const MAGIC: [u8; 4] = *b"wait";

    /// The note of a single wait of `length` nanoseconds.
    pub const fn new(length: u64, preempted: bool) -> Self {
        Self {
            preempted,
            estimated: false,
            count: 1,
            longest: length,
            span: None,
            borrowed: false,
            runnable: 0,
        }
    }

    /// Reads the note in a sample's raw field.
    pub fn from_raw(raw: &[u8]) -> Option<Self> {
        let (flags, rest) = raw.strip_prefix(&Self::MAGIC)?.split_first_chunk::<4>()?;
        let (count, rest) = rest.split_first_chunk()?;
        let (rest, _) = split_holders(rest, flags[1])?;
        let mut words = rest.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let runnable = match flags[0] & 8 {
            0 => 0,
            _ => words.next_back()?,
        };
        Some(Self {
            preempted: flags[0] & 1 != 0,
            estimated: flags[0] & 2 != 0,
            count: u32::from_le_bytes(*count),
            longest: words.next()?,
            span: words.next().zip(words.next()),
            borrowed: flags[0] & 4 != 0,
            runnable,
        })
    }

    /// What had the CPU while the wait in a sample's raw field was runnable or preempted.
    pub fn holders(raw: &[u8]) -> impl Iterator<Item = CpuHolder> {
        let holders = raw.get(5).and_then(|&count| split_holders(raw, count));
        let bytes = holders.map_or(&[][..], |it| it.1);
        bytes.as_chunks().0.iter().map(CpuHolder::from_bytes)
    }

    /// The raw field that holds all of this note, and up to 255 `holders`.
    pub fn to_whole_raw(self, holders: &[CpuHolder]) -> Vec<u8> {
        let (mut raw, holders) = (self.to_raw().to_vec(), holders.iter().take(255));
        raw[4] |= u8::from(self.runnable > 0) << 3;
        raw[5] = holders.len() as u8;
        let span = self.span.into_iter().flat_map(|(start, end)| [start, end]);
        let words = span.chain(Some(self.runnable).filter(|&it| it > 0));
        raw.extend(words.flat_map(u64::to_le_bytes));
        raw.extend(holders.flat_map(|it| it.to_bytes()));
        raw
    }

    /// The raw field that holds this note, less its span and its runnable time. It is little-endian in files of either
    /// byte order.
    pub fn to_raw(self) -> [u8; Self::SIZE] {
        let mut raw = [0; Self::SIZE];
        raw[..4].copy_from_slice(&Self::MAGIC);
        raw[4] =
            u8::from(self.preempted) | u8::from(self.estimated) << 1 | u8::from(self.borrowed) << 2;
        raw[8..12].copy_from_slice(&self.count.to_le_bytes());
        raw[12..].copy_from_slice(&self.longest.to_le_bytes());
        raw
    }
}

/// They are at the end.
fn split_holders(raw: &[u8], count: u8) -> Option<(&[u8], &[u8])> {
    raw.split_at_checked(
        raw.len()
            .checked_sub(usize::from(count) * CpuHolder::SIZE)?,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stack_notes_keep_their_released_bits_and_leave_the_others() {
        let note = StackNote {
            end: StackEnd::NoBinary,
            inferred: true,
        };
        assert_eq!(note.into_misc(0x4002), 0x4132);
        assert_eq!(StackNote::from_misc(0x4002), None);
        for &end in StackEnd::ALL {
            let other = StackNote {
                end,
                inferred: false,
            };
            assert_eq!(StackNote::from_misc(other.into_misc(0x4132)), Some(other));
        }
    }

    #[test]
    fn wait_notes_keep_their_released_bytes() {
        let note = WaitNote {
            estimated: true,
            count: 3,
            ..WaitNote::new(0x0102, false)
        };
        assert_eq!(
            &note.to_raw(),
            b"wait\x02\0\0\0\x03\0\0\0\x02\x01\0\0\0\0\0\0"
        );
        assert_eq!(WaitNote::from_raw(&note.to_raw()), Some(note));
        assert_eq!(WaitNote::from_raw(&note.to_raw()[..19]), None);
    }

    #[test]
    fn runnable_time_and_holders_come_last_with_or_without_a_span() {
        let holder = CpuHolder {
            name: crate::TaskName::new(b"hog"),
            pid: 9,
            time: 5,
        };
        for span in [None, Some((1, 2))] {
            let mut note = WaitNote::new(7, false);
            (note.span, note.runnable) = (span, 6);
            let raw = note.to_whole_raw(&[holder; 2]);
            assert_eq!(raw[4..6], [8, 2]);
            assert_eq!(raw[raw.len() - 72..][..12], *b"\x06\0\0\0\0\0\0\0hog\0");
            assert_eq!(WaitNote::from_raw(&raw), Some(note));
            assert!(WaitNote::holders(&raw).eq([holder; 2]));
            assert_eq!(WaitNote::from_raw(&raw[..40]), None);
        }
    }

    #[test]
    fn a_span_follows_the_released_bytes() {
        let mut note = WaitNote::new(7, true);
        assert_eq!(note.to_whole_raw(&[]), note.to_raw());
        (note.span, note.borrowed) = (Some((0x0102, 0x0304)), true);
        let raw = note.to_whole_raw(&[]);
        assert_eq!(raw[..20], *b"wait\x05\0\0\0\x01\0\0\0\x07\0\0\0\0\0\0\0");
        assert_eq!(raw[20..], *b"\x02\x01\0\0\0\0\0\0\x04\x03\0\0\0\0\0\0");
        assert_eq!(WaitNote::from_raw(&raw), Some(note));
    }
}
