//! Gives each distinct value a small number.

use std::hash::Hash;
use std::ops::Index;

use indexmap::IndexSet;
use indexmap::set::Slice;
use rustc_hash::FxBuildHasher;

/// Distinct values, numbered from zero in the order that they were first seen. The numbers are
/// `u32`, which halves the tables that hold them.
#[derive(Debug)]
pub(crate) struct Interner<T>(IndexSet<T, FxBuildHasher>);

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self(IndexSet::default())
    }
}

impl<T: Eq + Hash> Interner<T> {
    pub(crate) fn intern(&mut self, value: T) -> u32 {
        self.0.insert_full(value).0 as u32
    }

    pub(crate) fn find(&self, value: &T) -> Option<u32> {
        self.0.get_index_of(value).map(|it| it as u32)
    }

    pub(crate) fn values(&self) -> &Slice<T> {
        self.0.as_slice()
    }

    pub(crate) fn to_vec(&self) -> Vec<T>
    where
        T: Clone,
    {
        self.0.iter().cloned().collect()
    }
}

impl<T> Index<u32> for Interner<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.0[number as usize]
    }
}

/// A path in [`Paths`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct PathId(u32);

impl PathId {
    pub(crate) const EMPTY: Self = Self(0);

    /// A path's index is greater than those of its prefixes.
    pub(crate) fn index(self) -> usize {
        self.0 as usize
    }
}

/// Sequences of numbers, such as stacks, that share their common prefixes.
#[derive(Debug, Default)]
pub(crate) struct Paths(Interner<(PathId, u32)>);

impl Paths {
    pub(crate) fn with_capacity(paths: usize) -> Self {
        Self(Interner(IndexSet::with_capacity_and_hasher(
            paths,
            FxBuildHasher,
        )))
    }

    pub(crate) fn push(&mut self, prefix: PathId, last: u32) -> PathId {
        PathId(self.0.intern((prefix, last)) + 1)
    }

    /// The prefix and the last number of a path that is not empty.
    pub(crate) fn split(&self, path: PathId) -> Option<(PathId, u32)> {
        Some(self.0[path.0.checked_sub(1)?])
    }

    /// The numbers of a path, the last one first.
    pub(crate) fn backwards(&self, path: PathId) -> impl Iterator<Item = u32> {
        std::iter::successors(self.split(path), |&(prefix, _)| self.split(prefix)).map(|(_, n)| n)
    }

    /// What [`split`](Self::split) gives for each path from that `index` on, which is above 0.
    pub(crate) fn since(&self, index: usize) -> impl Iterator<Item = (PathId, u32)> {
        self.0.values()[index - 1..].iter().copied()
    }

    /// Every path, the empty one first.
    pub(crate) fn all(
        &self,
    ) -> impl DoubleEndedIterator<Item = PathId> + ExactSizeIterator + use<> {
        (0..self.0.values().len() as u32 + 1).map(PathId)
    }
}
