//! Selecting, grouping and summing stacks.

use std::collections::BTreeMap;
use std::fmt;

use super::stack::Stack;
use super::weight::Weight;
use crate::profile::{Entry, Profile, Totals, Unit};

/// A selection of a profile's stacks. See the [module](crate::query) for an example.
#[derive(Clone)]
pub struct Query<'a> {
    pub(crate) profile: &'a Profile,
    entries: Vec<&'a Entry>,
}

impl Profile {
    /// Selects every stack.
    pub fn query(&self) -> Query<'_> {
        Query {
            profile: self,
            entries: self.entries.iter().collect(),
        }
    }

    /// The stacks of the other threads, and of those that only wait for work.
    #[doc(hidden)]
    pub fn busy_and_idle(&self) -> [Query<'_>; 2] {
        [false, true].map(|is_idle| {
            self.query()
                .filter(|it| self.causes.idle.contains(&it.tid()) == is_idle)
        })
    }

    /// What the weights count.
    pub fn unit(&self) -> Unit {
        self.unit
    }
}

impl<'a> Query<'a> {
    /// The selected stacks, in the profile's order.
    pub fn stacks(&self) -> impl Iterator<Item = Stack<'a>> {
        let profile = self.profile;
        self.entries
            .iter()
            .map(move |&entry| Stack { profile, entry })
    }

    /// Selects those of the stacks that `keep` accepts.
    #[must_use]
    pub fn filter(&self, mut keep: impl FnMut(Stack<'a>) -> bool) -> Self {
        let kept = self.stacks().filter(|&stack| keep(stack));
        Self {
            profile: self.profile,
            entries: kept.map(|stack| stack.entry).collect(),
        }
    }

    /// Divides the stacks by their `key`.
    pub fn group_by<K: Ord>(&self, mut key: impl FnMut(Stack<'a>) -> K) -> BTreeMap<K, Self> {
        let mut groups = BTreeMap::new();
        for stack in self.stacks() {
            let group = groups.entry(key(stack)).or_insert_with(|| Self {
                profile: self.profile,
                entries: Vec::new(),
            });
            group.entries.push(stack.entry);
        }
        groups
    }

    /// The sum of the stacks' weights.
    pub fn weight(&self) -> Weight {
        let mut sum = Weight::default();
        self.stacks().for_each(|stack| sum += stack.weight());
        sum
    }

    /// The sums of the stacks' counts and periods, whatever the profile's unit.
    pub(crate) fn totals(&self) -> Totals {
        let mut sum = Totals::default();
        self.entries.iter().for_each(|entry| sum += entry.totals);
        sum
    }

    /// The stacks that call trees and folded output show: one without weight would be an empty box.
    pub(crate) fn visible(&self) -> Self {
        self.filter(|stack| stack.entry.weight > 0)
    }
}

impl fmt::Debug for Query<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.stacks()).finish()
    }
}
