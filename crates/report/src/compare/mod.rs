//! Two profiles side by side: what has changed, and whether by more than chance.

mod names;
pub(crate) mod noise;

use std::collections::{BTreeMap, BTreeSet};

use prec_util::human::percent;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Error;
use crate::hotspot::Hotspot;
use crate::profile::{Profile, Unit};
use crate::query::{Query, Stack};
use crate::summary::Summary;
use noise::{Change, Judge, Sum};

/// A profile from before a change, and one from after it.
#[derive(Debug)]
pub struct Comparison {
    /// Both, with the functions that match made one.
    pub(crate) profile: Profile,
    pub(crate) summaries: [Summary; 2],
    first_after: u32,
    /// The binaries that have names on one side only.
    one_sided: BTreeSet<String>,
    /// By thread. It only waits for work, and is left out.
    pub(crate) is_idle: Vec<bool>,
    pub(crate) by_share: bool,
}

/// The own time of one function, running or in one kind of wait.
pub(crate) struct Row {
    pub hotspot: Hotspot,
    pub sums: [Sum; 2],
    pub change: Change,
}

impl Comparison {
    /// Each profile comes with a name, and should have been read [`by_period`](crate::Options::by_period).
    pub fn new(
        [(first, mut profile), (second, after)]: [(String, Profile); 2],
        by_share: bool,
    ) -> Result<Self, Error> {
        let summaries = [profile.summary(first), after.summary(second)];
        let idle_in = |it: &Profile| {
            Vec::from_iter(
                it.threads
                    .iter()
                    .map(|thread| it.causes.idle.contains(&thread.tid)),
            )
        };
        let is_idle = [idle_in(&profile), idle_in(&after)].concat();
        // Only the newer build's lines can be shown beside the source.
        let frames = profile
            .code
            .locations
            .iter_mut()
            .flat_map(|it| &mut it.frames);
        frames.for_each(|it| it.source = None);
        profile.code.built.clear();
        let (first_after, recorded) = (profile.threads.len() as u32, after.metadata.wall_clock);
        profile.add(after).map_err(|error| match error {
            Error::DifferentEvents(before, after) => Error::Incomparable(before, after),
            other => other,
        })?;
        profile.metadata.wall_clock = recorded;
        let one_sided = names::unify(&mut profile, first_after);
        let mut comparison = Self {
            profile,
            summaries,
            first_after,
            one_sided,
            is_idle,
            by_share,
        };
        comparison.keep_comparable_threads();
        Ok(comparison)
    }

    /// A thread may be just idle enough on one side and not on the other, which would look like a
    /// great change. So it is left out only if hardly any busy thread waits where it does.
    fn keep_comparable_threads(&mut self) {
        // The profile has a thread once for each of its names.
        let id_of = |thread: u32| {
            let tid = self.profile.threads[thread as usize].tid;
            (self.side_of(thread), tid)
        };
        let mut places = FxHashMap::<_, ([u128; 2], FxHashMap<_, u128>)>::default();
        let mut by_thread = FxHashMap::<_, u128>::default();
        for stack in self.profile.query().stacks().filter(|it| it.is_waiting()) {
            let (thread, weight) = (stack.entry.thread, u128::from(stack.weight().total));
            let (sums, threads) = places.entry(Hotspot::of(stack)).or_default();
            sums[usize::from(self.is_idle[thread as usize])] += weight;
            *threads.entry(id_of(thread)).or_default() += weight;
            *by_thread.entry(id_of(thread)).or_default() += weight;
        }
        let kept: FxHashSet<_> = (places.into_values())
            .filter(|([busy, idle], _)| busy * 100 > *idle)
            .flat_map(|(_, threads)| threads)
            .filter_map(|(id, weight)| (weight * 100 >= by_thread[&id]).then_some(id))
            .collect();
        let threads = (0..).zip(&self.is_idle);
        self.is_idle =
            Vec::from_iter(threads.map(|(it, &idle)| idle && !kept.contains(&id_of(it))));
    }

    pub(crate) fn side_of(&self, thread: u32) -> usize {
        usize::from(thread >= self.first_after)
    }

    /// The stacks that are compared.
    pub(crate) fn stacks(&self) -> Query<'_> {
        (self.profile.query().visible()).filter(|it| !self.is_idle[it.entry.thread as usize])
    }

    pub(crate) fn add_to(&self, sums: &mut [Sum; 2], stack: Stack<'_>) {
        sums[self.side_of(stack.entry.thread)] += Sum::of(stack);
    }

    /// Those that stand out come first, and then the greater changes.
    pub(crate) fn rows(&self) -> (Vec<Row>, Judge) {
        let (mut totals, mut sums) = (<[Sum; 2]>::default(), BTreeMap::<_, [Sum; 2]>::new());
        for stack in self.stacks().stacks() {
            self.add_to(&mut totals, stack);
            self.add_to(sums.entry(Hotspot::of(stack)).or_default(), stack);
        }
        let judge = Judge::new(totals, self.by_share, sums.values().copied());
        let row = |(hotspot, sums)| Row {
            hotspot,
            sums,
            change: judge.change(sums),
        };
        let mut rows: Vec<_> = sums.into_iter().map(row).collect();
        rows.sort_by(|a, b| {
            let by_size = b.change.amount.abs().total_cmp(&a.change.amount.abs());
            b.change
                .stands_out()
                .cmp(&a.change.stands_out())
                .then(by_size)
        });
        (rows, judge)
    }

    /// What has grown, beyond noise, by more than `limit` percent of the first total: the function
    /// that has grown the most, or else the total itself. Between shares, it is percentage points.
    pub fn regression(&self, limit: f64) -> Option<String> {
        let (rows, judge) = self.rows();
        let whole = judge.totals[0].weight();
        let is_over = |it: Change| it.stands_out() && it.amount > whole * limit / 100.0;
        let name = |it: &Row| match it.hotspot.wait {
            Some(kind) if it.hotspot.function.is_ok() => {
                format!("{} ({})", it.hotspot.name(&self.profile), kind.name())
            }
            _ => it.hotspot.name(&self.profile).to_owned(),
        };
        let total = (!self.by_share).then(|| {
            (
                "the total".to_owned(),
                judge.total_change(rows.iter().map(|it| it.sums)),
            )
        });
        let mut all = rows.iter().map(|it| (name(it), it.change)).chain(total);
        let (name, change) = all.find(|it| is_over(it.1))?;
        let amount = self.profile.unit.phrase(change.amount as u64);
        Some(match (self.by_share, whole > 0.0) {
            (true, _) => format!(
                "the share of {name} has grown by {:.1} points",
                100.0 * change.amount / whole.max(1.0)
            ),
            (false, true) => format!(
                "{name} has grown by {amount}, or {} of the total before",
                part(change.amount, whole)
            ),
            (false, false) => format!("{name} has grown by {amount}, from nothing"),
        })
    }

    /// The name of a recording that lacks so much that a check against it would mean nothing.
    pub fn incomplete(&self) -> Option<&str> {
        let found = self.summaries.iter().find(|it| it.is_incomplete);
        found.map(|it| &*it.name)
    }

    /// What has changed in all, and how many functions stand out.
    pub fn verdict(&self) -> String {
        let (rows, judge) = self.rows();
        let (unit, total) = (
            self.profile.unit,
            judge.total_change(rows.iter().map(|it| it.sums)),
        );
        let [before, after] = judge.totals.map(Sum::weight);
        let mut text = format!(
            "{} to {}: {}{}, {} the noise of {}.",
            unit.amount(before as u64),
            unit.phrase(after as u64),
            signed(unit, total.amount),
            relative(total.amount, before).map_or(String::new(), |it| format!(" ({it})")),
            if total.stands_out() {
                "beyond"
            } else {
                "within"
            },
            unit.amount(total.noise as u64),
        );
        let what = if self.by_share { "share" } else { "own time" };
        let what = if unit == Unit::Nanoseconds || self.by_share {
            what
        } else {
            "own count"
        };
        text += &match rows.iter().filter(|it| it.change.stands_out()).count() {
            0 if total.stands_out() && !self.by_share => {
                " No one function stands out, as with a machine of another speed, other input or another length of recording; --share compares shares.".into()
            }
            0 => format!(" No function's {what} has changed beyond noise."),
            1 => format!(" The {what} of 1 function has changed beyond noise."),
            count => format!(" The {what} of {count} functions has changed beyond noise."),
        };
        text
    }

    /// What is missing or doubtful in each, and what is left out of both.
    pub fn notes(&self) -> Vec<String> {
        let [before, after] = self.summaries.each_ref().map(|it| &it.notes);
        // Each loss counts, even if both have had the same.
        let is_shared =
            |it: &String| before.contains(it) && after.contains(it) && !it.contains(" lost ");
        let mut notes: Vec<_> = before.iter().filter(|it| is_shared(it)).cloned().collect();
        for (side, own) in [("Before", before), ("After", after)] {
            notes.extend(
                own.iter()
                    .filter(|it| !is_shared(it))
                    .map(|it| format!("{side}: {it}")),
            );
        }
        if !self.one_sided.is_empty() {
            let names = Vec::from_iter(self.one_sided.iter().cloned()).join(", ");
            notes.push(format!(
                "Only one side has names in {names}, so all of that is compared as [unnamed code]."
            ));
        }
        if self.summaries[0].machine != self.summaries[1].machine {
            notes.push("The two are from different machines or kernels.".into());
        }
        let idle = self
            .profile
            .query()
            .filter(|it| self.is_idle[it.entry.thread as usize]);
        let mut sums = <[Sum; 2]>::default();
        idle.stacks().for_each(|it| self.add_to(&mut sums, it));
        if idle.weight().total > 0 {
            let [before, after] = sums.map(|it| self.profile.unit.amount(it.weight() as u64));
            notes.push(format!("Threads that only wait for work are left out: {before} before and {after} after. --comm can choose them."));
        }
        notes
    }
}

fn sign(amount: f64) -> &'static str {
    if amount < 0.0 { "-" } else { "+" }
}

/// `+1.5 ms`.
pub(crate) fn signed(unit: Unit, amount: f64) -> String {
    sign(amount).to_owned() + &unit.amount(amount.abs().round() as u64)
}

fn part(amount: f64, whole: f64) -> String {
    percent(amount.abs().round() as u64, whole as u64)
}

/// `+12.5%`, unless `whole` is nothing.
pub(crate) fn relative(amount: f64, whole: f64) -> Option<String> {
    (whole > 0.0).then(|| format!("{:+.1}%", 100.0 * amount / whole))
}
