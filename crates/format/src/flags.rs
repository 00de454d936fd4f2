//! The bit sets in an event's attributes.

use crate::ByteOrder;

bitflags::bitflags! {
    /// The fields that an event's samples hold. Unknown bits are kept.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct SampleType: u64 {
        /// The instruction address.
        const IP = 1 << 0;
        /// The process and thread.
        const TID = 1 << 1;
        /// The timestamp.
        const TIME = 1 << 2;
        /// The data address.
        const ADDR = 1 << 3;
        /// Counter values, laid out by [`ReadFormat`].
        const READ = 1 << 4;
        /// The call chain.
        const CALLCHAIN = 1 << 5;
        /// The event's id, at a place that depends on the other bits.
        const ID = 1 << 6;
        /// The CPU.
        const CPU = 1 << 7;
        /// How many events the sample stands for.
        const PERIOD = 1 << 8;
        /// The id of the inherited event itself.
        const STREAM_ID = 1 << 9;
        /// Opaque bytes, such as a tracepoint's fields.
        const RAW = 1 << 10;
        /// The latest branches.
        const BRANCH_STACK = 1 << 11;
        /// User registers.
        const REGS_USER = 1 << 12;
        /// A copy of the user stack.
        const STACK_USER = 1 << 13;
        /// A cost, such as latency.
        const WEIGHT = 1 << 14;
        /// Where in the memory hierarchy the data was.
        const DATA_SRC = 1 << 15;
        /// The event's id, at a fixed place.
        const IDENTIFIER = 1 << 16;
        /// Why a memory transaction aborted.
        const TRANSACTION = 1 << 17;
        /// Registers at the interrupt.
        const REGS_INTR = 1 << 18;
        /// The physical data address.
        const PHYS_ADDR = 1 << 19;
        /// A piece of AUX trace.
        const AUX = 1 << 20;
        /// The cgroup's id.
        const CGROUP = 1 << 21;
        /// The size of the data page.
        const DATA_PAGE_SIZE = 1 << 22;
        /// The size of the code page.
        const CODE_PAGE_SIZE = 1 << 23;
        /// Three costs packed in the place of `WEIGHT`.
        const WEIGHT_STRUCT = 1 << 24;
    }

    /// The layout of counter values. Unknown bits are kept.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct ReadFormat: u64 {
        /// How long the event was enabled.
        const TOTAL_TIME_ENABLED = 1 << 0;
        /// How long it was counting.
        const TOTAL_TIME_RUNNING = 1 << 1;
        /// Each counter's id.
        const ID = 1 << 2;
        /// Every member of the group, not just this event.
        const GROUP = 1 << 3;
        /// Each counter's lost records.
        const LOST = 1 << 4;
    }

    /// The one-bit settings of an event. Unknown bits are kept.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct AttrFlags: u64 {
        /// Starts switched off.
        const DISABLED = 1 << 0;
        /// Follows new threads and children.
        const INHERIT = 1 << 1;
        /// Always on the PMU.
        const PINNED = 1 << 2;
        /// Alone on the PMU.
        const EXCLUSIVE = 1 << 3;
        /// Ignores user mode.
        const EXCLUDE_USER = 1 << 4;
        /// Ignores kernel mode.
        const EXCLUDE_KERNEL = 1 << 5;
        /// Ignores the hypervisor.
        const EXCLUDE_HV = 1 << 6;
        /// Ignores the idle task.
        const EXCLUDE_IDLE = 1 << 7;
        /// Reports executable mappings.
        const MMAP = 1 << 8;
        /// Reports thread names.
        const COMM = 1 << 9;
        /// [`Attr::sample_period`](crate::Attr::sample_period) is a frequency.
        const FREQ = 1 << 10;
        /// Keeps counts per task.
        const INHERIT_STAT = 1 << 11;
        /// Switches on at the next exec.
        const ENABLE_ON_EXEC = 1 << 12;
        /// Reports forks and exits.
        const TASK = 1 << 13;
        /// [`Attr::wakeup`](crate::Attr::wakeup) counts bytes.
        const WATERMARK = 1 << 14;
        /// Reports other mappings too.
        const MMAP_DATA = 1 << 17;
        /// Every kernel record ends in a [`Trailer`](crate::Trailer).
        const SAMPLE_ID_ALL = 1 << 18;
        /// Ignores the host.
        const EXCLUDE_HOST = 1 << 19;
        /// Ignores guests.
        const EXCLUDE_GUEST = 1 << 20;
        /// Leaves kernel frames out of call chains.
        const EXCLUDE_CALLCHAIN_KERNEL = 1 << 21;
        /// Leaves user frames out of call chains.
        const EXCLUDE_CALLCHAIN_USER = 1 << 22;
        /// Reports mappings with their file's identity.
        const MMAP2 = 1 << 23;
        /// Marks the name changes that come from exec.
        const COMM_EXEC = 1 << 24;
        /// Takes time from [`Attr::clockid`](crate::Attr::clockid).
        const USE_CLOCKID = 1 << 25;
        /// Reports context switches.
        const CONTEXT_SWITCH = 1 << 26;
        /// Fills the ring from its end.
        const WRITE_BACKWARD = 1 << 27;
        /// Reports namespaces.
        const NAMESPACES = 1 << 28;
        /// Reports kernel symbols that come and go.
        const KSYMBOL = 1 << 29;
        /// Reports BPF programs.
        const BPF_EVENT = 1 << 30;
        /// Writes to the AUX area.
        const AUX_OUTPUT = 1 << 31;
        /// Reports cgroups.
        const CGROUP = 1 << 32;
        /// Reports changes to kernel code.
        const TEXT_POKE = 1 << 33;
        /// Identifies mapped files by build id.
        const BUILD_ID = 1 << 34;
        /// Follows threads but not children.
        const INHERIT_THREAD = 1 << 35;
        /// Ends at exec.
        const REMOVE_ON_EXEC = 1 << 36;
        /// Raises SIGTRAP on overflow.
        const SIGTRAP = 1 << 37;
        /// Walks the user stack on return to user mode.
        const DEFER_CALLCHAIN = 1 << 38;
        /// Reports those deferred walks.
        const DEFER_OUTPUT = 1 << 39;
    }
}

impl AttrFlags {
    /// What a user sets who may not sample the kernel.
    pub const USER_ONLY: Self = Self::EXCLUDE_KERNEL
        .union(Self::EXCLUDE_HV)
        .union(Self::EXCLUDE_CALLCHAIN_KERNEL);
    const PRECISE_SHIFT: u32 = 15;

    /// How little skid is asked for, from 0 (any) to 3 (none).
    pub fn precise_ip(self) -> u8 {
        (self.bits() >> Self::PRECISE_SHIFT & 3) as u8
    }

    /// Sets [`precise_ip`](Self::precise_ip). Levels above 3 count as 3.
    pub fn set_precise_ip(&mut self, level: u8) {
        let others = self.bits() & !(3 << Self::PRECISE_SHIFT);
        *self = Self::from_bits_retain(others | u64::from(level.min(3)) << Self::PRECISE_SHIFT);
    }

    /// Big-endian compilers fill C bit fields from the top bit down. That mirrors the word, but
    /// not the two bits within `precise_ip`.
    pub(crate) fn from_stored(word: u64, order: ByteOrder) -> Self {
        match order {
            ByteOrder::Little => Self::from_bits_retain(word),
            ByteOrder::Big => Self::from_bits_retain(word.reverse_bits()).mirror_precise_ip(),
        }
    }

    pub(crate) fn to_stored(self, order: ByteOrder) -> u64 {
        match order {
            ByteOrder::Little => self.bits(),
            ByteOrder::Big => self.mirror_precise_ip().bits().reverse_bits(),
        }
    }

    fn mirror_precise_ip(mut self) -> Self {
        self.set_precise_ip(self.precise_ip().reverse_bits() >> 6);
        self
    }
}
