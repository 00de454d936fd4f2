//! The eight-byte form that nearly all rows fit, and the table that caches it.

use crate::arch::Arch;
use crate::plan::Plan;
use crate::row::{Cfa, Row, Rule};

/// 2^64 divided by the golden ratio: multiplying by it spreads nearby keys over the top bits.
pub(super) const HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

/// What a [`Step`]'s offsets count from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Base {
    Sp,
    Fp,
    /// Like `Sp`, with the return address still in the link register.
    Link,
    /// There is no caller.
    Root,
    /// The frame needs its full [`Plan`].
    #[default]
    Other,
}

/// How to find the caller's pc, sp and fp. It says nothing about other registers.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Step {
    pub(super) base: Base,
    pub(super) restores_fp: bool,
    pub(super) cfa: u16,
    pub(super) return_address: u16,
    /// Valid to read even if fp is not restored, which saves a branch that is hard to predict.
    pub(super) fp: u16,
}

impl Step {
    pub(super) fn of(plan: &Plan, arch: Arch) -> Self {
        match plan {
            Plan::Root => Self {
                base: Base::Root,
                ..Self::default()
            },
            Plan::Row(row) => Self::of_row(row, arch).unwrap_or_default(),
            _ => Self::default(),
        }
    }

    fn of_row(row: &Row, arch: Arch) -> Option<Self> {
        let Cfa::Register(register, cfa) = row.cfa else {
            return None;
        };
        if row.trampoline || row.interrupts || row.rule(arch.sp()).is_some() {
            return None;
        }
        let slot = |rule: &Rule| match *rule {
            Rule::At(offset) if offset < 0 => u16::try_from(cfa.checked_add(offset)?).ok(),
            _ => None,
        };
        let fp = row.rule(arch.fp());
        let in_link = arch.link().map(Rule::In).as_ref() == Some(&row.return_address);
        let (base, return_address) = match register {
            _ if register == arch.sp() && in_link && fp.is_none() => (Base::Link, 0),
            _ if register == arch.sp() => (Base::Sp, slot(&row.return_address)?),
            _ if register == arch.fp() => (Base::Fp, slot(&row.return_address)?),
            _ => return None,
        };
        Some(Self {
            base,
            restores_fp: fp.is_some(),
            cfa: cfa.try_into().ok()?,
            return_address,
            fp: fp.map_or(Some(return_address), slot)?,
        })
    }
}

#[derive(Clone, Copy, Default)]
#[repr(align(16))]
struct Entry {
    /// 0 in a free entry.
    key: u64,
    step: Step,
}

const _: () = assert!(size_of::<Entry>() == 16);

/// An open-addressed table that grows with the code that is seen, and starts afresh when full.
pub(super) struct Steps {
    entries: Box<[Entry]>,
    shift: u32,
    used: usize,
}

impl Steps {
    /// 32 KiB.
    const INITIAL_SIZE: usize = 1 << 11;
    /// 4 MiB, which holds all the addresses that a long compilation is sampled at.
    const MAX_SIZE: usize = 1 << 18;

    pub(super) fn new() -> Self {
        Self::with_size(Self::INITIAL_SIZE)
    }

    fn with_size(size: usize) -> Self {
        Self {
            entries: vec![Entry::default(); size].into(),
            shift: 64 - size.ilog2(),
            used: 0,
        }
    }

    /// The index of `key`, or of the free entry where it belongs.
    #[inline(always)]
    fn index(&self, key: u64) -> usize {
        let mut index = (key.wrapping_mul(HASH_MULTIPLIER) >> self.shift) as usize;
        while self.entries[index].key != key && self.entries[index].key != 0 {
            index = (index + 1) & (self.entries.len() - 1);
        }
        index
    }

    #[inline(always)]
    pub(super) fn get(&self, key: u64) -> Option<Step> {
        let entry = &self.entries[self.index(key)];
        (entry.key == key).then_some(entry.step)
    }

    pub(super) fn insert(&mut self, key: u64, step: Step) {
        // Each extra probe is a mispredicted branch, so the table is kept sparse.
        let size = self.entries.len();
        if size < Self::MAX_SIZE && self.used >= size / 4 {
            let old = std::mem::replace(self, Self::with_size(size * 2));
            for entry in old.entries.iter().filter(|entry| entry.key != 0) {
                self.insert(entry.key, entry.step);
            }
        } else if self.used >= size / 2 {
            self.entries.fill(Entry::default());
            self.used = 0;
        }
        self.entries[self.index(key)] = Entry { key, step };
        self.used += 1;
    }
}
