//! Symbolic values, which a [trace](crate::trace) finds and a [row](crate::row) evaluates.

use crate::arch::Reg;

/// The bases from here on are stack pointers that the code computed, named by where it did so.
const FIRST_COMPUTED: u32 = 64;

/// A register's first value, followed through up to two loads, with an offset at each stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Value {
    base: u32,
    loads: u8,
    offsets: [i32; 3],
}

impl Value {
    #[inline]
    pub(crate) fn of(register: Reg) -> Self {
        Self {
            base: register.into(),
            loads: 0,
            offsets: [0; 3],
        }
    }

    /// The stack pointer that the instruction at `address` computed.
    #[inline]
    pub(crate) fn computed_sp(address: u64) -> Self {
        Self {
            base: FIRST_COMPUTED + (address as u32 & 0xff_ffff),
            loads: 0,
            offsets: [0; 3],
        }
    }

    #[inline]
    pub(crate) fn plus(mut self, offset: i64) -> Option<Self> {
        let last = &mut self.offsets[usize::from(self.loads)];
        *last = last.checked_add(offset.try_into().ok()?)?;
        Some(self)
    }

    /// The word in memory at this address.
    #[inline]
    pub(crate) fn loaded(mut self) -> Option<Self> {
        self.loads += 1;
        (usize::from(self.loads) < self.offsets.len()).then_some(self)
    }

    /// The address that this was loaded from, if it is a word of memory.
    #[inline]
    pub(crate) fn slot(mut self) -> Option<Self> {
        let unchanged = self.offsets[usize::from(self.loads)] == 0;
        self.loads = self.loads.checked_sub(1)?;
        unchanged.then_some(self)
    }

    /// `self - other`, if that is a constant.
    #[inline]
    pub(crate) fn above(self, other: Self) -> Option<i32> {
        let last = usize::from(self.loads);
        let distance = self.offsets[last].checked_sub(other.offsets[last])?;
        (other.plus(distance.into()) == Some(self)).then_some(distance)
    }

    /// The register that it derives from, unless that is a computed stack pointer.
    #[inline]
    pub(crate) fn register(self) -> Option<Reg> {
        (self.base < FIRST_COMPUTED).then_some(self.base as Reg)
    }

    /// Works it out from the first value of its register.
    pub(crate) fn evaluate<E>(
        self,
        first: u64,
        load: impl Fn(u64) -> Result<u64, E>,
    ) -> Result<u64, E> {
        let mut value = first.wrapping_add_signed(self.offsets[0].into());
        for &offset in &self.offsets[1..=usize::from(self.loads)] {
            value = load(value)?.wrapping_add_signed(offset.into());
        }
        Ok(value)
    }
}
