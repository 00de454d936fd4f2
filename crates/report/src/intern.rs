//! Gives each distinct value a small number.

use std::hash::Hash;
use std::ops::Index;

use rustc_hash::FxHashMap;

/// Distinct values, numbered from zero in the order that they were first seen.
#[derive(Debug)]
pub(crate) struct Interner<T> {
    values: Vec<T>,
    numbers: FxHashMap<T, u32>,
}

impl<T> Default for Interner<T> {
    fn default() -> Self {
        Self {
            values: Vec::new(),
            numbers: FxHashMap::default(),
        }
    }
}

impl<T: Clone + Eq + Hash> Interner<T> {
    pub(crate) fn intern(&mut self, value: T) -> u32 {
        *self.numbers.entry(value).or_insert_with_key(|value| {
            self.values.push(value.clone());
            self.values.len() as u32 - 1
        })
    }

    pub(crate) fn values(&self) -> &[T] {
        &self.values
    }
}

impl<T> Index<u32> for Interner<T> {
    type Output = T;

    fn index(&self, number: u32) -> &T {
        &self.values[number as usize]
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

    /// Every path, the empty one first.
    pub(crate) fn all(
        &self,
    ) -> impl DoubleEndedIterator<Item = PathId> + ExactSizeIterator + use<> {
        (0..self.0.values().len() as u32 + 1).map(PathId)
    }
}
