//! The executable mappings of one process.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use imbl::OrdMap;

/// A range of code, and what it was mapped from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Mapping<T> {
    /// The first address.
    pub start: u64,
    /// The address after the last.
    pub end: u64,
    /// Where in its file the range starts.
    pub offset: u64,
    /// What the owner of the [`Tasks`](crate::Tasks) made of the mapping's record.
    pub backing: T,
}

/// A process's mappings at one moment.
///
/// A clone shares the tree, so a fork costs nothing and each sample can keep the state of its own
/// moment while later records are applied.
#[derive(Clone, Debug)]
pub struct Space<T: Clone> {
    by_start: OrdMap<u64, Mapping<T>>,
    generation: u64,
}

impl<T: Clone> Default for Space<T> {
    fn default() -> Self {
        Self {
            by_start: OrdMap::new(),
            generation: 0,
        }
    }
}

impl<T: Clone> Space<T> {
    /// The mapping that holds `address`.
    pub fn find(&self, address: u64) -> Option<&Mapping<T>> {
        let (_, mapping) = self.by_start.get_prev(&address)?;
        (address < mapping.end).then_some(mapping)
    }

    /// Two spaces with the same generation have the same mappings.
    pub(crate) fn generation(&self) -> u64 {
        self.generation
    }

    pub(crate) fn mappings(&self) -> impl Iterator<Item = &Mapping<T>> {
        self.by_start.values()
    }

    /// The highest mapping that overlaps `range`.
    pub(crate) fn overlapping(&self, range: &Range<u64>) -> Option<&Mapping<T>> {
        let (_, mapping) = self.by_start.get_prev(&range.end.checked_sub(1)?)?;
        (range.start < mapping.end && !range.is_empty()).then_some(mapping)
    }

    /// There is no record for munmap: a new mapping replaces whatever it covers.
    pub(crate) fn insert(&mut self, range: Range<u64>, offset: u64, backing: T) {
        if range.is_empty() {
            return;
        }
        self.remove(&range);
        let Range { start, end } = range;
        self.by_start.insert(
            start,
            Mapping {
                start,
                end,
                offset,
                backing,
            },
        );
        self.changed();
    }

    pub(crate) fn remove(&mut self, range: &Range<u64>) {
        while let Some(old) = self.overlapping(range).cloned() {
            self.by_start.remove(&old.start);
            if range.end < old.end {
                let offset = old.offset.wrapping_add(range.end - old.start);
                let above = Mapping {
                    start: range.end,
                    offset,
                    ..old.clone()
                };
                self.by_start.insert(above.start, above);
            }
            if old.start < range.start {
                self.by_start.insert(
                    old.start,
                    Mapping {
                        end: range.start,
                        ..old
                    },
                );
            }
            self.changed();
        }
    }

    fn changed(&mut self) {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        self.generation = NEXT.fetch_add(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), ..Default::default() })]

        #[test]
        fn every_address_belongs_to_the_latest_mapping_that_covered_it(
            steps in prop::collection::vec((0..60_u64, 0..20_u64, 0..1000_u64, any::<bool>()), 0..30),
        ) {
            let mut space = Space::default();
            let mut model = [None; 80];
            for (index, (start, len, offset, is_code)) in steps.into_iter().enumerate() {
                let before = (space.clone(), model);
                if is_code {
                    space.insert(start..start + len, offset, index);
                } else {
                    space.remove(&(start..start + len));
                }
                for at in 0..len {
                    model[(start + at) as usize] = is_code.then_some((index, offset + at));
                }
                prop_assert!(model == before.1 || space.generation() != before.0.generation());
                for (space, model) in [(&space, &model), (&before.0, &before.1)] {
                    for (at, &expected) in (0..).zip(model) {
                        let found = space.find(at).map(|it| (it.backing, it.offset + at - it.start));
                        prop_assert_eq!(found, expected);
                    }
                }
            }
        }
    }
}
