//! `perf_event_attr`: what an event counts, and what its samples hold.

use crate::{AttrFlags, ByteOrder, ReadFormat, SampleType};

/// Values of [`Attr::config`] for [`Attr::SOFTWARE`] events.
pub mod software {
    /// Time on a CPU, by the CPU's clock.
    pub const CPU_CLOCK: u64 = 0;
    /// Time on a CPU, by the task's clock.
    pub const TASK_CLOCK: u64 = 1;
    /// A task leaves a CPU.
    pub const CONTEXT_SWITCHES: u64 = 3;
    /// A task moves to another CPU.
    pub const CPU_MIGRATIONS: u64 = 4;
    /// Counts nothing, and only brings other records.
    pub const DUMMY: u64 = 9;
    /// What a BPF program writes.
    pub const BPF_OUTPUT: u64 = 10;
    /// A CPU goes over to a task of another cgroup.
    pub const CGROUP_SWITCHES: u64 = 11;
}

/// An event's attributes, as given to `perf_event_open`.
///
/// Fields that an older, shorter attr lacks are zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Attr {
    /// The PMU: one of the constants here, or a number from sysfs. The kernel calls it `type`.
    pub kind: u32,
    /// Which of the PMU's events.
    pub config: u64,
    /// Events per sample, or with [`AttrFlags::FREQ`] samples per second.
    pub sample_period: u64,
    /// The fields of a sample.
    pub sample_type: SampleType,
    /// The layout of counter values.
    pub read_format: ReadFormat,
    /// The one-bit settings.
    pub flags: AttrFlags,
    /// Samples between wake-ups, or with [`AttrFlags::WATERMARK`] bytes.
    pub wakeup: u32,
    /// The kind of access that a breakpoint catches.
    pub bp_type: u32,
    /// More configuration, or a breakpoint's address.
    pub config1: u64,
    /// More configuration, or a breakpoint's length.
    pub config2: u64,
    /// Which branches a branch stack holds, and its layout.
    pub branch_sample_type: u64,
    /// The user registers in a sample, one bit each.
    pub sample_regs_user: u64,
    /// How many bytes of user stack to copy.
    pub sample_stack_user: u32,
    /// The clock, with [`AttrFlags::USE_CLOCKID`].
    pub clockid: i32,
    /// The interrupt-time registers in a sample, one bit each.
    pub sample_regs_intr: u64,
    /// AUX bytes between wake-ups.
    pub aux_watermark: u32,
    /// The most frames that the kernel walks.
    pub sample_max_stack: u16,
    /// AUX bytes in a sample.
    pub aux_sample_size: u32,
    /// Bits that pause and resume AUX tracing.
    pub aux_action: u32,
    /// The value passed with SIGTRAP.
    pub sig_data: u64,
    /// More configuration.
    pub config3: u64,
    /// The bytes after `config3`, in the file's byte order and without trailing zeros.
    pub tail: Vec<u8>,
}

impl Attr {
    /// [`kind`](Self::kind): generic hardware events.
    pub const HARDWARE: u32 = 0;
    /// [`kind`](Self::kind): the kernel's software events.
    pub const SOFTWARE: u32 = 1;
    /// [`kind`](Self::kind): tracepoints.
    pub const TRACEPOINT: u32 = 2;
    /// [`kind`](Self::kind): generic cache events.
    pub const HW_CACHE: u32 = 3;
    /// [`kind`](Self::kind): the CPU's own event numbers.
    pub const RAW: u32 = 4;
    /// [`kind`](Self::kind): breakpoints.
    pub const BREAKPOINT: u32 = 5;

    /// The size of the first attr, which stored 0 as its size.
    pub(crate) const FIRST_SIZE: usize = 64;
    /// The size that every kernel and perf since 4.1 accepts.
    const PORTABLE_SIZE: usize = 112;
    const KNOWN_SIZE: usize = 136;

    /// The size that the attr at the start of `bytes` states for itself.
    pub(crate) fn stated_size(order: ByteOrder, bytes: &[u8]) -> Option<usize> {
        match order.at(bytes, 4).u32()? as usize {
            0 => Some(Self::FIRST_SIZE),
            size => (size >= Self::FIRST_SIZE).then_some(size),
        }
    }

    /// Reads an attr that fills `bytes`, whatever their length.
    pub fn from_bytes(order: ByteOrder, bytes: &[u8]) -> Self {
        let (head, tail) = bytes.split_at(bytes.len().min(Self::KNOWN_SIZE));
        let mut known = [0; Self::KNOWN_SIZE];
        known[..head.len()].copy_from_slice(head);
        let mut fields = order.at(&known, 0);
        let mut parse = || {
            Some(Self {
                kind: fields.u32()?,
                config: fields.u32().and_then(|_size| fields.u64())?,
                sample_period: fields.u64()?,
                sample_type: SampleType::from_bits_retain(fields.u64()?),
                read_format: ReadFormat::from_bits_retain(fields.u64()?),
                flags: AttrFlags::from_stored(fields.u64()?, order),
                wakeup: fields.u32()?,
                bp_type: fields.u32()?,
                config1: fields.u64()?,
                config2: fields.u64()?,
                branch_sample_type: fields.u64()?,
                sample_regs_user: fields.u64()?,
                sample_stack_user: fields.u32()?,
                clockid: fields.i32()?,
                sample_regs_intr: fields.u64()?,
                aux_watermark: fields.u32()?,
                sample_max_stack: fields.u16()?,
                aux_sample_size: fields.u16().and_then(|_reserved| fields.u32())?,
                aux_action: fields.u32()?,
                sig_data: fields.u64()?,
                config3: fields.u64()?,
                tail: tail[..used_len(tail)].to_vec(),
            })
        };
        parse().unwrap_or_default()
    }

    /// The attr as exactly `size` bytes. Fields past `size` are dropped; see [`Self::size`].
    pub fn to_bytes(&self, order: ByteOrder, size: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::KNOWN_SIZE);
        let mut sink = order.sink(&mut bytes);
        sink.u32(self.kind);
        sink.u32(size as u32);
        sink.u64(self.config);
        sink.u64(self.sample_period);
        sink.u64(self.sample_type.bits());
        sink.u64(self.read_format.bits());
        sink.u64(self.flags.to_stored(order));
        sink.u32(self.wakeup);
        sink.u32(self.bp_type);
        sink.u64(self.config1);
        sink.u64(self.config2);
        sink.u64(self.branch_sample_type);
        sink.u64(self.sample_regs_user);
        sink.u32(self.sample_stack_user);
        sink.i32(self.clockid);
        sink.u64(self.sample_regs_intr);
        sink.u32(self.aux_watermark);
        sink.u16(self.sample_max_stack);
        sink.u16(0);
        sink.u32(self.aux_sample_size);
        sink.u32(self.aux_action);
        sink.u64(self.sig_data);
        sink.u64(self.config3);
        sink.bytes(&self.tail);
        bytes.resize(size, 0);
        bytes
    }

    /// The smallest size, from 112 up, that holds every field in use.
    ///
    /// perf refuses an attr larger than its own, even when the extra bytes are zero.
    pub fn size(&self) -> usize {
        let whole = self.to_bytes(ByteOrder::NATIVE, Self::KNOWN_SIZE + self.tail.len());
        used_len(&whole)
            .next_multiple_of(8)
            .max(Self::PORTABLE_SIZE)
    }

    /// All attrs in a file must have one size.
    pub(crate) fn common_size(events: &[Event]) -> usize {
        let sizes = events.iter().map(|event| event.attr.size());
        sizes.max().unwrap_or(Self::PORTABLE_SIZE)
    }

    /// A name for an event that a recording leaves unnamed.
    pub(crate) fn generic_name(&self) -> String {
        let names = match self.kind {
            Self::HARDWARE => {
                "cycles instructions cache-references cache-misses branches branch-misses \
                 bus-cycles stalled-cycles-frontend stalled-cycles-backend ref-cycles"
            }
            Self::SOFTWARE => {
                "cpu-clock task-clock page-faults context-switches cpu-migrations minor-faults \
                 major-faults alignment-faults emulation-faults dummy bpf-output cgroup-switches"
            }
            _ => "",
        };
        let index = usize::try_from(self.config).unwrap_or(usize::MAX);
        match names.split_whitespace().nth(index) {
            Some(name) => name.to_owned(),
            None => format!("type{}/config={:#x}/", self.kind, self.config),
        }
    }

    /// The attr without the flags that older perf warns about and no reader needs.
    pub fn portable(&self) -> Self {
        let recording_only = AttrFlags::BUILD_ID
            | AttrFlags::INHERIT_THREAD
            | AttrFlags::REMOVE_ON_EXEC
            | AttrFlags::SIGTRAP;
        Self {
            flags: self.flags - recording_only,
            ..self.clone()
        }
    }
}

fn used_len(bytes: &[u8]) -> usize {
    let last = bytes.iter().rposition(|&byte| byte != 0);
    last.map_or(0, |last| last + 1)
}

/// One of a recording's events.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Event {
    /// What it counts.
    pub attr: Attr,
    /// The ids that its records carry: one per descriptor that was opened.
    pub ids: Vec<u64>,
    /// Its name, such as `cycles:u`.
    pub name: String,
}

impl Event {
    pub(crate) fn from_bytes(order: ByteOrder, attr: &[u8], ids: &[u8]) -> Self {
        let mut ids = order.at(ids, 0);
        Self {
            attr: Attr::from_bytes(order, attr),
            ids: std::iter::from_fn(|| ids.u64()).collect(),
            name: String::new(),
        }
    }
}
