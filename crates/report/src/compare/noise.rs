//! How far two runs of one program differ by chance. The page's `noise.js` has the same rules.
//!
//! Samples are counts, and vary as counts do. Waits are measured exactly, so theirs is an estimate
//! of how they vary between runs.

use std::ops::{AddAssign, Sub};

use crate::profile::State;
use crate::query::Stack;
use crate::wait_kind::WaitKind;

/// The standard deviation of any waiting, as a part of the whole profile.
const WAIT_FLOOR: f64 = 0.0025;
/// That of estimated waits, as a part of their time.
const ESTIMATE_ERROR: f64 = 0.1;
/// Waits also differ by design, as a checkpoint's do from the others. So their spread counts for at
/// most so many times their [slack](slack_of).
const MAX_SLACKS: f64 = 5.0;
/// A row with fewer samples and no waits cannot stand out, and so is no chance of a false alarm.
const MIN_SAMPLES: f64 = 8.0;

/// The standard deviation of a kind of wait between runs, as a part of its time.
pub(crate) fn slack_of(kind: WaitKind) -> f64 {
    match kind {
        WaitKind::Sleep => 0.003,
        // These depend on what else the machine runs.
        WaitKind::Preempted | WaitKind::Runnable => 0.3,
        _ => 0.03,
    }
}

/// What one recording has of a function, a frame or the whole.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sum {
    pub running: f64,
    pub samples: f64,
    pub waiting: f64,
    pub waits: f64,
    /// Of the waits' lengths.
    pub squares: f64,
    /// The sum of the waits' own standard deviations.
    pub slack: f64,
}

impl Sum {
    pub fn of(stack: Stack<'_>) -> Self {
        let (weight, count) = (stack.weight(), stack.count() as f64);
        match stack.state() {
            State::Waiting(kind) => Self {
                waiting: weight.total as f64,
                waits: count,
                squares: stack.entry.totals.squares as f64 * 1e6,
                slack: weight.total as f64 * slack_of(kind)
                    + weight.estimated as f64 * ESTIMATE_ERROR,
                ..Self::default()
            },
            _ => Self {
                running: weight.total as f64,
                samples: count,
                ..Self::default()
            },
        }
    }

    pub fn weight(self) -> f64 {
        self.running + self.waiting
    }

    fn only_running(self) -> Self {
        Self {
            running: self.running,
            samples: self.samples,
            ..Self::default()
        }
    }

    fn scaled(self, factor: f64) -> Self {
        Self {
            running: self.running * factor,
            waiting: self.waiting * factor,
            squares: self.squares * factor * factor,
            slack: self.slack * factor,
            ..self
        }
    }

    /// The weight of one sample.
    fn step(self) -> Option<f64> {
        (self.samples > 0.0 && self.running > 0.0).then(|| self.running / self.samples)
    }
}

impl AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.running += other.running;
        self.samples += other.samples;
        self.waiting += other.waiting;
        self.waits += other.waits;
        self.squares += other.squares;
        self.slack += other.slack;
    }
}

impl Sub for Sum {
    type Output = Self;

    /// Only of the running part.
    fn sub(self, other: Self) -> Self {
        Self {
            running: self.running - other.running,
            samples: self.samples - other.samples,
            ..Self::default()
        }
    }
}

/// In the profile's unit. Between shares, in that of the first recording.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Change {
    pub amount: f64,
    /// No smaller change can be told from chance.
    pub noise: f64,
    /// It is larger, but the rest of the program has changed as much.
    pub is_even: bool,
}

impl Change {
    pub fn stands_out(self) -> bool {
        self.amount.abs() > self.noise && !self.is_even
    }
}

/// Judges the parts of two wholes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Judge {
    pub totals: [Sum; 2],
    pub by_share: bool,
    /// In standard deviations.
    limit: f64,
}

impl Judge {
    /// `parts` are all that will be judged.
    pub fn new(totals: [Sum; 2], by_share: bool, parts: impl Iterator<Item = [Sum; 2]>) -> Self {
        let counts =
            |[a, b]: &[Sum; 2]| a.samples + b.samples >= MIN_SAMPLES || a.waiting + b.waiting > 0.0;
        let chances = parts.filter(counts).count();
        Self {
            totals,
            by_share,
            limit: limit(chances),
        }
    }

    /// That of the totals. Each of the `parts` waits in its own way.
    pub fn total_change(&self, parts: impl Iterator<Item = [Sum; 2]>) -> Change {
        let running = self.totals.map(Sum::only_running);
        let variance = between(running, running).1.powi(2) + parts.map(wait_variance).sum::<f64>();
        let [before, after] = self.totals.map(Sum::weight);
        let has_waits = self.totals.iter().any(|it| it.waiting > 0.0);
        let floor = if has_waits {
            WAIT_FLOOR * before.min(after)
        } else {
            0.0
        };
        Change {
            amount: after - before,
            noise: (variance + floor.powi(2)).sqrt() * limit(1),
            is_even: false,
        }
    }

    /// Of two different rates, the lower gives counts with a longer tail. This is the Cornish-Fisher
    /// term for it.
    fn skew(&self) -> f64 {
        let [before, after] = self.totals;
        let factor = match self.by_share {
            true => before.weight().max(1.0) / after.weight().max(1.0),
            false => 1.0,
        };
        let steps = before.step().zip(after.step());
        steps.map_or(0.0, |(a, b)| (a - b * factor).abs()) * (self.limit.powi(2) - 1.0) / 6.0
    }

    pub fn change(&self, part: [Sum; 2]) -> Change {
        let (amount, deviation) = match self.by_share {
            true => between_shares(part, self.totals),
            false => between(part, self.totals),
        };
        let noise = deviation * self.limit + self.skew();
        // A machine that is slower, or more input, makes everything grow.
        let is_even = || {
            let (own, all) = (
                part.map(Sum::only_running),
                self.totals.map(Sum::only_running),
            );
            let (rest, share) = (
                between([all[0] - own[0], all[1] - own[1]], all),
                between_shares(own, all),
            );
            rest.0 * amount.signum() > 2.0 * rest.1
                && share.0 * amount.signum() <= self.limit * share.1
        };
        let only_runs = part.iter().all(|it| it.waiting == 0.0);
        Change {
            amount,
            noise,
            is_even: !self.by_share && only_runs && amount.abs() > noise && is_even(),
        }
    }
}

/// In standard deviations. The more `chances` there are, the further some will stray; about one
/// comparison of equal programs in a hundred has any beyond this.
fn limit(chances: usize) -> f64 {
    (2.0 * (chances.max(1) as f64 / 0.05).ln()).sqrt()
}

/// The difference, and its standard deviation if nothing has changed.
fn between([before, after]: [Sum; 2], totals: [Sum; 2]) -> (f64, f64) {
    let step = |sum: Sum, total: Sum| sum.step().or(total.step());
    let steps = [step(before, totals[0]), step(after, totals[1])];
    let mut variance = match [steps[0].or(steps[1]), steps[1].or(steps[0])] {
        [Some(a), Some(b)] => before.running * b + after.running * a,
        _ => 0.0,
    };
    if before.waiting + after.waiting > 0.0 {
        let floor = WAIT_FLOOR * totals[0].weight().min(totals[1].weight());
        variance += wait_variance([before, after]) + floor.powi(2);
    }
    (after.weight() - before.weight(), variance.sqrt())
}

/// From how the waits' lengths and numbers vary. The calmer side stands for both, or else a new
/// stall would be its own excuse.
fn wait_variance([before, after]: [Sum; 2]) -> f64 {
    let least = |of: fn(Sum) -> f64| of(before).min(of(after));
    let (mean, slack) = (
        least(|it| it.waiting / it.waits.max(1.0)),
        (before.slack + after.slack) / 2.0,
    );
    let spread = least(|it| (it.squares - it.waiting.powi(2) / it.waits.max(1.0)).max(0.0));
    let count = (after.waits - before.waits)
        .powi(2)
        .min(before.waits + after.waits);
    (2.0 * spread + count * mean.powi(2)).min((MAX_SLACKS * slack).powi(2)) + slack.powi(2)
}

fn between_shares([before, after]: [Sum; 2], totals: [Sum; 2]) -> (f64, f64) {
    let whole = totals[0].weight().max(1.0);
    let factor = whole / totals[1].weight().max(1.0);
    let after = after.scaled(factor);
    let (amount, deviation) = between([before, after], [totals[0], totals[1].scaled(factor)]);
    let share = (before.weight() + after.weight()) / 2.0 / whole;
    // One sample is the least that can be told, and rounding is less.
    (
        amount,
        (deviation * (1.0 - share).max(0.0).sqrt()).max(totals[0].step().unwrap_or(1.0) / 2.0),
    )
}

#[cfg(test)]
mod tests {
    use proptest::prelude::Rng;
    use proptest::test_runner::{RngAlgorithm, TestRng};

    use super::*;

    /// Samples 200 functions, of which the nth has a share of 1/n, and gives the first `extra` more.
    fn run(random: &mut TestRng, (samples, step): (u32, f64), extra: u32) -> Vec<Sum> {
        let mut counts = [0.0; 200];
        for _ in 0..samples {
            let unit = f64::from(random.next_u32()) / 2f64.powi(32);
            counts[201f64.powf(unit) as usize - 1] += 1.0;
        }
        counts[0] += f64::from(extra);
        let sum = |samples| Sum {
            running: samples * step,
            samples,
            ..Sum::default()
        };
        counts.map(sum).into()
    }

    /// The functions that stand out.
    fn changed(runs: [Vec<Sum>; 2], by_share: bool) -> Vec<usize> {
        let mut totals = [Sum::default(); 2];
        (0..2).for_each(|side| runs[side].iter().for_each(|&it| totals[side] += it));
        let parts = || runs[0].iter().zip(&runs[1]).map(|(&a, &b)| [a, b]);
        let judge = Judge::new(totals, by_share, parts());
        let standing = parts()
            .enumerate()
            .filter(|it| judge.change(it.1).stands_out());
        standing.map(|it| it.0).collect()
    }

    #[test]
    fn equal_runs_seldom_differ_whatever_their_rates_and_speeds() {
        let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[7; 16]);
        for (second, by_share) in [
            ((10_000, 1e6), false),
            ((10_000, 1e6), true),
            ((1000, 1e7), false),
            ((12_000, 1e6), false),
            ((30_000, 1e6), true),
        ] {
            let mut differs = |_: &u32| {
                let runs = [
                    run(&mut random, (10_000, 1e6), 0),
                    run(&mut random, second, 0),
                ];
                !changed(runs, by_share).is_empty()
            };
            let alarms = (0..100).filter(&mut differs).count();
            assert!(alarms <= 4, "{alarms} of 100 with {second:?}");
        }
    }

    #[test]
    fn a_twentieth_more_stands_out() {
        let mut random = TestRng::from_seed(RngAlgorithm::XorShift, &[9; 16]);
        for round in 0..40 {
            let runs = [0, 500].map(|extra| run(&mut random, (10_000, 1e6), extra));
            assert_eq!(changed(runs, round % 2 == 0).first(), Some(&0));
        }
    }

    #[test]
    fn one_new_stall_stands_out_among_short_waits() {
        let waits = |lengths: &[f64]| Sum {
            waiting: lengths.iter().sum(),
            waits: lengths.len() as f64,
            squares: lengths.iter().map(|it| it * it).sum(),
            slack: lengths.iter().sum::<f64>() * slack_of(WaitKind::Lock),
            ..Sum::default()
        };
        let short = [1e6; 100];
        let stands_out =
            |after: &[f64]| !changed([vec![waits(&short)], vec![waits(after)]], false).is_empty();
        assert!(stands_out(&[&short[..], &[2e8]].concat()) && stands_out(&[1.3e6; 100]));
        assert!(!stands_out(&[1e6; 110]) && !stands_out(&[1.03e6; 100]));
    }
}
