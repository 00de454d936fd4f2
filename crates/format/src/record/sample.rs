//! SAMPLE records.

use crate::bytes::{Cursor, Sink};
use crate::{Attr, Counters, Malformed, RawRecord, SampleType as Has, Words};

/// The entries of a call chain that say whose frames follow.
pub mod context {
    /// The hypervisor's.
    pub const HYPERVISOR: u64 = -32_i64 as u64;
    /// The kernel's.
    pub const KERNEL: u64 = -128_i64 as u64;
    /// User code's.
    pub const USER: u64 = -512_i64 as u64;
    /// A cookie follows. The user frames come in a later CALLCHAIN_DEFERRED record.
    pub const USER_DEFERRED: u64 = -640_i64 as u64;
    /// A guest's.
    pub const GUEST: u64 = -2048_i64 as u64;
    /// A guest kernel's.
    pub const GUEST_KERNEL: u64 = -2176_i64 as u64;
    /// A guest's user code's.
    pub const GUEST_USER: u64 = -2560_i64 as u64;

    /// Whether `entry` lies in the range kept for markers. perf drops a chain with an unknown one.
    #[inline]
    pub fn is_marker(entry: u64) -> bool {
        entry >= -4095_i64 as u64
    }
}

/// A sample. Its event's [`SampleType`](crate::SampleType) says which fields are stored.
///
/// After decoding, the others are zero or empty, except as noted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sample<'a> {
    /// The index of its event.
    pub event: usize,
    /// The header's [`misc`](crate::misc) bits.
    pub misc: u16,
    /// The event's id. When encoding, 0 stands for any id of [`event`](Self::event).
    pub id: u64,
    /// The instruction address.
    pub ip: u64,
    /// The process; -1 if already reaped or not stored.
    pub pid: i32,
    /// The thread; -1 if already reaped or not stored.
    pub tid: i32,
    /// Nanoseconds on the event's clock.
    pub time: u64,
    /// The data address.
    pub addr: u64,
    /// The id of the inherited event itself.
    pub stream_id: u64,
    /// The CPU; `u32::MAX` if not stored.
    pub cpu: u32,
    /// How many events it stands for; the attr's period if not stored.
    pub period: u64,
    /// Counter values.
    pub read: Counters<'a>,
    /// Addresses, innermost first, among [`context`] markers.
    pub callchain: Words<'a>,
    /// Opaque bytes. Encoding pads them with zeros to 4 more than a multiple of 8.
    pub raw: &'a [u8],
    /// The latest branches.
    pub branch_stack: BranchStack<'a>,
    /// User registers.
    pub regs_user: Regs<'a>,
    /// The user stack from its pointer up: only the bytes that were really copied.
    pub stack_user: &'a [u8],
    /// A cost, or three packed ones.
    pub weight: u64,
    /// Where in the memory hierarchy the data was.
    pub data_src: u64,
    /// Why a memory transaction aborted.
    pub transaction: u64,
    /// Registers at the interrupt.
    pub regs_intr: Regs<'a>,
    /// The physical data address.
    pub phys_addr: u64,
    /// The cgroup's id.
    pub cgroup: u64,
    /// The size of the data page.
    pub data_page_size: u64,
    /// The size of the code page.
    pub code_page_size: u64,
    /// A piece of AUX trace. Encoding pads it with zeros to a multiple of 8.
    pub aux: &'a [u8],
    /// Whatever follows the known fields.
    pub tail: &'a [u8],
}

/// The registers in a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Regs<'a> {
    /// One of the constants here.
    pub abi: u64,
    /// Which registers there are, by the kernel's numbers for the architecture.
    pub mask: u64,
    /// One value per bit of the mask, lowest first.
    pub values: Words<'a>,
}

impl<'a> Regs<'a> {
    /// [`abi`](Self::abi): no registers, as in a kernel thread.
    pub const ABI_NONE: u64 = 0;
    /// [`abi`](Self::abi): a 32-bit task.
    pub const ABI_32: u64 = 1;
    /// [`abi`](Self::abi): a 64-bit task.
    pub const ABI_64: u64 = 2;

    /// The register with the kernel's number `register`.
    #[inline]
    pub fn get(self, register: u32) -> Option<u64> {
        let bit = 1_u64
            .checked_shl(register)
            .filter(|bit| self.mask & bit != 0)?;
        self.values
            .get((self.mask & (bit - 1)).count_ones() as usize)
    }

    #[inline]
    fn parse(mask: u64, cursor: &mut Cursor<'a>) -> Option<Self> {
        let abi = cursor.u64()?;
        let mask = if abi == Self::ABI_NONE { 0 } else { mask };
        let values = cursor.words(mask.count_ones().into())?;
        Some(Self { abi, mask, values })
    }

    fn write(self, mask: u64, sink: &mut Sink<'_>) -> Result<(), Malformed> {
        sink.u64(self.abi);
        if self.abi == Self::ABI_NONE {
            return Ok(());
        }
        if mask == self.mask && self.values.len() == mask.count_ones() as usize {
            sink.words(self.values);
            return Ok(());
        }
        for register in (0..64).filter(|register| mask >> register & 1 != 0) {
            let missing = Malformed::Invalid("a sample lacks a register that its event asks for");
            sink.u64(self.get(register).ok_or(missing)?);
        }
        Ok(())
    }
}

/// The branches taken just before a sample, latest first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BranchStack<'a> {
    /// The hardware's index of the latest branch, if the event asks for it.
    pub hw_index: u64,
    /// Three words per branch: from, to, and flags.
    pub entries: Words<'a>,
    /// One word of event counts per branch, if the event asks for them.
    pub counters: Words<'a>,
}

impl<'a> BranchStack<'a> {
    const HW_INDEX: u64 = 1 << 17;
    const COUNTERS: u64 = 1 << 19;

    fn parse(layout: u64, cursor: &mut Cursor<'a>) -> Option<Self> {
        let count = cursor.u64()?;
        let counters = if layout & Self::COUNTERS != 0 {
            count
        } else {
            0
        };
        Some(Self {
            hw_index: cursor.u64_if(layout & Self::HW_INDEX != 0)?,
            entries: cursor.words(count.checked_mul(3)?)?,
            counters: cursor.words(counters)?,
        })
    }

    fn write(self, layout: u64, sink: &mut Sink<'_>) {
        let count = self.entries.len() / 3;
        sink.u64(count as u64);
        sink.u64_if(layout & Self::HW_INDEX != 0, self.hw_index);
        for word in self.entries.iter().take(count * 3) {
            sink.u64(word);
        }
        if layout & Self::COUNTERS != 0 {
            (0..count).for_each(|index| sink.u64(self.counters.get(index).unwrap_or(0)));
        }
    }
}

pub(crate) const DUMP_OVERFLOWS: Malformed =
    Malformed::Invalid("a stack dump claims more bytes than it has room for");

impl<'a> Sample<'a> {
    #[inline]
    pub(crate) fn parse(
        raw: RawRecord<'a>,
        (event, attr): (usize, &Attr),
        mut cursor: Cursor<'a>,
    ) -> Result<Self, Malformed> {
        let mut sample = Self {
            event,
            misc: raw.misc,
            ..Self::default()
        };
        let short = raw.too_short();
        sample.parse_head(attr, &mut cursor).ok_or(short)?;
        if attr.sample_type.contains(Has::STACK_USER) {
            let room = cursor.u64().ok_or(short)?;
            let dump = cursor.take(room).ok_or(short)?;
            let used = cursor.u64_if(room != 0).ok_or(short)?;
            sample.stack_user = cursor.order.at(dump, 0).take(used).ok_or(DUMP_OVERFLOWS)?;
        }
        sample.parse_tail(attr, &mut cursor).ok_or(short)?;
        Ok(sample)
    }

    /// Reads the fields before the stack dump.
    #[inline]
    pub(crate) fn parse_head(&mut self, attr: &Attr, cursor: &mut Cursor<'a>) -> Option<()> {
        let has = |field| attr.sample_type.contains(field);
        self.id = cursor.u64_if(has(Has::IDENTIFIER))?;
        self.ip = cursor.u64_if(has(Has::IP))?;
        (self.pid, self.tid) = cursor.task_if(has(Has::TID))?;
        self.time = cursor.u64_if(has(Has::TIME))?;
        self.addr = cursor.u64_if(has(Has::ADDR))?;
        let id = cursor.u64_if(has(Has::ID))?;
        // Should the two differ, the first is the one that chose the event.
        if !has(Has::IDENTIFIER) {
            self.id = id;
        }
        self.stream_id = cursor.u64_if(has(Has::STREAM_ID))?;
        self.cpu = cursor.cpu_if(has(Has::CPU))?;
        self.period = attr.sample_period;
        if has(Has::PERIOD) {
            self.period = cursor.u64()?;
        }
        if has(Has::READ) {
            self.read = Counters::parse(attr.read_format, cursor)?;
        }
        if has(Has::CALLCHAIN) {
            let count = cursor.u64()?;
            self.callchain = cursor.words(count)?;
        }
        if has(Has::RAW) {
            let size = cursor.u32()?;
            self.raw = cursor.take(size)?;
        }
        if has(Has::BRANCH_STACK) {
            self.branch_stack = BranchStack::parse(attr.branch_sample_type, cursor)?;
        }
        if has(Has::REGS_USER) {
            self.regs_user = Regs::parse(attr.sample_regs_user, cursor)?;
        }
        Some(())
    }

    #[inline]
    fn parse_tail(&mut self, attr: &Attr, cursor: &mut Cursor<'a>) -> Option<()> {
        let has = |fields| attr.sample_type.intersects(fields);
        self.weight = cursor.u64_if(has(Has::WEIGHT | Has::WEIGHT_STRUCT))?;
        self.data_src = cursor.u64_if(has(Has::DATA_SRC))?;
        self.transaction = cursor.u64_if(has(Has::TRANSACTION))?;
        if has(Has::REGS_INTR) {
            self.regs_intr = Regs::parse(attr.sample_regs_intr, cursor)?;
        }
        self.phys_addr = cursor.u64_if(has(Has::PHYS_ADDR))?;
        self.cgroup = cursor.u64_if(has(Has::CGROUP))?;
        self.data_page_size = cursor.u64_if(has(Has::DATA_PAGE_SIZE))?;
        self.code_page_size = cursor.u64_if(has(Has::CODE_PAGE_SIZE))?;
        let aux_size = cursor.u64_if(has(Has::AUX))?;
        self.aux = cursor.take(aux_size)?;
        self.tail = cursor.rest;
        Some(())
    }

    #[inline]
    pub(crate) fn write(&self, attr: &Attr, id: u64, sink: &mut Sink<'_>) -> Result<(), Malformed> {
        let has = |fields| attr.sample_type.intersects(fields);
        sink.u64_if(has(Has::IDENTIFIER), id);
        sink.u64_if(has(Has::IP), self.ip);
        sink.task_if(has(Has::TID), self.pid, self.tid);
        sink.u64_if(has(Has::TIME), self.time);
        sink.u64_if(has(Has::ADDR), self.addr);
        sink.u64_if(has(Has::ID), id);
        sink.u64_if(has(Has::STREAM_ID), self.stream_id);
        sink.cpu_if(has(Has::CPU), self.cpu);
        sink.u64_if(has(Has::PERIOD), self.period);
        if has(Has::READ) {
            self.read.write(attr.read_format, sink);
        }
        if has(Has::CALLCHAIN) {
            sink.u64(self.callchain.len() as u64);
            sink.words(self.callchain);
        }
        if has(Has::RAW) {
            let size = (self.raw.len() + 4).next_multiple_of(8) - 4;
            sink.u32(size as u32);
            sink.fixed(self.raw, size);
        }
        if has(Has::BRANCH_STACK) {
            self.branch_stack.write(attr.branch_sample_type, sink);
        }
        if has(Has::REGS_USER) {
            self.regs_user.write(attr.sample_regs_user, sink)?;
        }
        if has(Has::STACK_USER) {
            write_padded(self.stack_user, sink);
            sink.u64_if(!self.stack_user.is_empty(), self.stack_user.len() as u64);
        }
        sink.u64_if(has(Has::WEIGHT | Has::WEIGHT_STRUCT), self.weight);
        sink.u64_if(has(Has::DATA_SRC), self.data_src);
        sink.u64_if(has(Has::TRANSACTION), self.transaction);
        if has(Has::REGS_INTR) {
            self.regs_intr.write(attr.sample_regs_intr, sink)?;
        }
        sink.u64_if(has(Has::PHYS_ADDR), self.phys_addr);
        sink.u64_if(has(Has::CGROUP), self.cgroup);
        sink.u64_if(has(Has::DATA_PAGE_SIZE), self.data_page_size);
        sink.u64_if(has(Has::CODE_PAGE_SIZE), self.code_page_size);
        if has(Has::AUX) {
            write_padded(self.aux, sink);
        }
        sink.bytes(self.tail);
        Ok(())
    }
}

fn write_padded(bytes: &[u8], sink: &mut Sink<'_>) {
    let size = bytes.len().next_multiple_of(8);
    sink.u64(size as u64);
    sink.fixed(bytes, size);
}
