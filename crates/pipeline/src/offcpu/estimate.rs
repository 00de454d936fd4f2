//! Sharing out a thread's waits that got no stack among those that were sampled by chance.
//!
//! Every wait's length is known, so a sampled wait (an example) is used only for its class: waits of
//! the same kind and nearly the same length. The error is then small if callers wait for different
//! lengths of time. A class with no example in a span takes the one that is nearest in time, before or
//! after. Looking at other classes first would favour the common caller, whose examples are always
//! available.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use prec_format::WaitNote;
use prec_util::time::Timestamp;

use super::class::{Bin, Class};
use super::emit::WaitStack;
use super::merge::{Attribution, Merged, Total, Wait};

/// How long waits are held back for an example, and examples kept for waits.
const MAX_HOLD: Duration = Duration::from_secs(2);

#[derive(Clone)]
struct Example {
    wait: Wait,
    stack: Arc<WaitStack>,
    /// How long taking the sample delayed the switch.
    cost: u64,
}

impl Example {
    fn distance(&self, span: &Range<u64>) -> Duration {
        (span.start.since(self.wait.end)).max(self.wait.start.since(span.end))
    }
}

/// The example that is nearest in time to `span`.
fn nearest_to<'a>(
    span: &Range<u64>,
    examples: impl Iterator<Item = &'a Example>,
) -> Option<Example> {
    examples.min_by_key(|it| it.distance(span)).cloned()
}

/// The waits of one span whose classes had no example in it, each with the nearest so far.
struct Held {
    span: Range<u64>,
    pools: Vec<(Class, Total, Option<Example>)>,
}

#[derive(Default)]
pub(super) struct Estimator {
    unsampled: BTreeMap<Bin, Total>,
    examples: Vec<Example>,
    held: VecDeque<Held>,
    latest: BTreeMap<Bin, Example>,
    /// For blocked and for preempted waits: the log-likelihood that sampling shortens them.
    shortened: [f64; 2],
}

impl Estimator {
    pub fn add_unsampled(&mut self, wait: Wait) {
        let bin = Bin::of(wait.undelayed_length(), wait.preempted);
        *self.unsampled.entry(bin).or_default() += wait.into();
    }

    pub fn add_example(&mut self, wait: Wait, stack: Arc<WaitStack>, cost: u64) {
        self.examples.push(Example { wait, stack, cost });
    }

    pub fn is_empty(&self) -> bool {
        self.examples.is_empty() && self.held.is_empty() && self.latest.is_empty()
    }

    pub fn stacks(&self) -> impl Iterator<Item = &WaitStack> {
        let nearest = self
            .held
            .iter()
            .flat_map(|it| &it.pools)
            .flat_map(|it| &it.2);
        let all = self
            .examples
            .iter()
            .chain(self.latest.values())
            .chain(nearest);
        all.map(|it| &*it.stack)
    }

    /// Adds to `merged` the waits that have examples in their own `span`, and holds back the rest.
    pub fn close_span(&mut self, span: Range<u64>, merged: &mut Merged) {
        let examples = self.bin_examples();
        for Held { span, pools } in self.held.iter_mut().filter(|_| !examples.is_empty()) {
            for (class, _, nearest) in pools {
                let next = examples.range(class.bins()).map(|(_, it)| &it[0].1);
                *nearest = nearest_to(span, nearest.iter().chain(next));
            }
        }
        let unsampled = std::mem::take(&mut self.unsampled);
        // The examples count too, or whether a wait was sampled would decide its class.
        let mut counts = BTreeMap::from_iter(
            unsampled
                .iter()
                .map(|(bin, it)| (*bin, u64::from(it.count))),
        );
        for (bin, all) in &examples {
            *counts.entry(*bin).or_default() += all.len() as u64;
        }
        let mut pools = Vec::new();
        for class in Class::partition(&counts) {
            let mut total = Total::default();
            unsampled
                .range(class.bins())
                .for_each(|(_, it)| total += *it);
            if total.count == 0 {
                continue;
            }
            let own: Vec<_> = examples.range(class.bins()).flat_map(|it| it.1).collect();
            if own.is_empty() {
                let earlier = self.latest.range(class.bins()).map(|it| it.1);
                pools.push((class, total, nearest_to(&span, earlier)));
            } else {
                share_out(total, &own, merged);
            }
        }
        if !pools.is_empty() {
            self.held.push_back(Held { span, pools });
        }
        let last = |(bin, mut all): (Bin, Vec<(u64, Example)>)| Some((bin, all.pop()?.1));
        self.latest.extend(examples.into_iter().filter_map(last));
    }

    /// Sorts the examples by the length that each would have had unsampled, which comes with it.
    ///
    /// A sample delays its switch. If the thread waits for this CPU's next task, the wait is just as
    /// long. If it waits for a timer or another CPU, the delay comes off the wait. No record says
    /// which, so the lengths are taken that better match the unsampled waits.
    fn bin_examples(&mut self) -> BTreeMap<Bin, Vec<(u64, Example)>> {
        /// An example's weight halves over some 70 later ones.
        const DECAY: f64 = 0.99;
        for Example { wait, cost, .. } in &self.examples {
            let density = |length| {
                let bin = Bin::of(length, wait.preempted);
                let near = self.unsampled.range(bin.vicinity());
                let count: f64 = near.map(|(_, it)| f64::from(it.count)).sum();
                (count > 0.0).then(|| count / bin.width() as f64)
            };
            let ratio = match (
                density(wait.undelayed_length() + cost),
                density(wait.undelayed_length()),
            ) {
                (None, None) => continue,
                (delayed, plain) => delayed.unwrap_or(0.0) / plain.unwrap_or(0.0),
            };
            let score = &mut self.shortened[usize::from(wait.preempted)];
            *score = *score * DECAY + ratio.ln().clamp(-3.0, 3.0);
        }
        let mut bins = BTreeMap::<_, Vec<_>>::new();
        for example in self.examples.drain(..) {
            let Example { wait, cost, .. } = example;
            let is_shortened = self.shortened[usize::from(wait.preempted)] > 0.0;
            let length = wait.undelayed_length() + if is_shortened { cost } else { 0 };
            let bin = Bin::of(length, wait.preempted);
            bins.entry(bin).or_default().push((length, example));
        }
        bins
    }

    /// The oldest span that was held back, once no nearer example can come or it has waited enough.
    pub fn release(&mut self, time: u64, everything: bool) -> Option<(Range<u64>, Merged)> {
        let Held { span, pools } = self.held.front()?;
        let age = time.since(span.end);
        let is_final =
            |it: &Option<Example>| it.as_ref().is_some_and(|it| it.distance(span) <= age);
        if !everything && age < MAX_HOLD && !pools.iter().all(|(.., it)| is_final(it)) {
            return None;
        }
        let Held { span, pools } = self.held.pop_front()?;
        let mut merged = Merged::default();
        for (class, total, nearest) in pools {
            let of_another_class = || {
                let others = self.latest.range(class.neighbours());
                let closest = others.min_by_key(|(bin, _)| class.distance(**bin));
                closest.map(|(_, example)| example.clone())
            };
            let attribution = match nearest.or_else(of_another_class) {
                Some(it) if it.distance(&span) <= WaitNote::MAX_UNBORROWED_DISTANCE => {
                    Attribution::Estimated(it.stack)
                }
                Some(it) => Attribution::Borrowed(it.stack),
                None => Attribution::Unknown,
            };
            merged.add(attribution, class.first.preempted, total);
        }
        Some((span, merged))
    }

    /// Forgets old examples or, with `everything`, all of them.
    pub fn expire(&mut self, time: u64, everything: bool) {
        self.latest
            .retain(|_, it| !everything && time.since(it.wait.end) < MAX_HOLD);
    }
}

/// Divides `total` among the examples in proportion to their lengths.
fn share_out(total: Total, examples: &[&(u64, Example)], merged: &mut Merged) {
    let weight = |length: u64| u128::from(length.max(1));
    let whole: u128 = examples.iter().map(|(length, _)| weight(*length)).sum();
    let (mut so_far, mut given) = (0, Total::default());
    for (index, (length, example)) in examples.iter().enumerate() {
        // Rounding the running sums loses nothing.
        so_far += weight(*length);
        let length = (u128::from(total.length) * so_far / whole) as u64 - given.length;
        let count = (u64::from(total.count) * (index as u64 + 1)).div_ceil(examples.len() as u64);
        let share = Total {
            length,
            count: count as u32 - given.count,
            longest: total.longest.min(length),
            runnable: (u128::from(total.runnable) * so_far / whole) as u64 - given.runnable,
        };
        given += share;
        let attribution = Attribution::Estimated(example.stack.clone());
        merged.add(attribution, example.wait.preempted, share);
    }
}
