//! Copies of the JVM's C++ objects.

use crate::Memory;

/// No process has an address this high, so an offset can be added to a pointer without overflow.
pub(super) const MAX_ADDRESS: u64 = 1 << 57;

/// Where a member lies in its object.
#[derive(Clone, Copy, Debug)]
pub(super) struct Field {
    pub offset: usize,
    /// 1, 2, 4 or 8 bytes.
    pub size: usize,
}

impl Field {
    pub const fn word(offset: usize) -> Self {
        Self { offset, size: 8 }
    }

    pub fn end(self) -> usize {
        self.offset + self.size
    }
}

pub(super) struct Object {
    pub address: u64,
    pub bytes: Vec<u8>,
}

impl Object {
    /// The caller bounds `size`.
    pub fn read(memory: &dyn Memory, address: u64, size: usize) -> Option<Self> {
        let bytes = memory.bytes(as_pointer(address)?, size)?;
        Some(Self { address, bytes })
    }

    pub fn unsigned(&self, field: Field) -> Option<u64> {
        let bytes = self.bytes.get(field.offset..field.end())?.iter();
        Some(bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    /// For a member of type `int`.
    pub fn int(&self, field: Field) -> Option<i32> {
        self.unsigned(field).map(|it| it as i32)
    }

    /// `None` for null.
    pub fn pointer(&self, field: Field) -> Option<u64> {
        as_pointer(self.unsigned(field)?)
    }
}

pub(super) fn as_pointer(value: u64) -> Option<u64> {
    (1..MAX_ADDRESS).contains(&value).then_some(value)
}

pub(super) fn pointer_at(memory: &dyn Memory, address: u64) -> Option<u64> {
    as_pointer(memory.u64(address)?)
}

/// A name that is compiled into the JVM.
pub(super) fn c_string(memory: &dyn Memory, address: u64) -> Option<String> {
    let mut bytes = [0; 160];
    let len = memory.read(address, &mut bytes);
    let text = std::ffi::CStr::from_bytes_until_nul(&bytes[..len]).ok()?;
    let is_printable = |it: &&str| it.bytes().all(|it| (b' '..=b'~').contains(&it));
    Some(text.to_str().ok().filter(is_printable)?.to_owned())
}
