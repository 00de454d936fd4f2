//! Deep stacks on replayed samples and readings, whose truth is known to the microsecond.

mod machine;
mod plans;

use std::hash::{DefaultHasher, Hash, Hasher};

use prec_format::software;

use machine::Activity::{self, Runs, Sleeps};
use machine::{MS, Machine, Score, US};

fn random(seed: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

fn two_phases(time: u64) -> Activity {
    Runs(u64::from(time >= 500 * MS))
}

/// Sleeps under one caller and works under another.
fn event_loop(sleep: u64, work: u64) -> impl Fn(u64) -> Activity {
    move |time| match time % (sleep + work) < sleep {
        true => Sleeps(0),
        false => Runs(1),
    }
}

#[track_caller]
fn assert_mostly_joined(score: Score) {
    assert_eq!((score.wrong, score.exact), (0, 0), "{score:?}");
    assert!(
        score.inferred * 100 >= score.total() * 97 && score.inferred > 100,
        "{score:?}"
    );
}

#[test]
fn a_steady_stack_is_joined_on_both_sides_of_a_change() {
    for has_switches in [true, false] {
        let machine = Machine {
            has_switches,
            ..Machine::default()
        };
        assert_mostly_joined(machine.record(two_phases));
    }
}

#[test]
fn many_threads_are_joined_alike_on_any_number_of_walkers() {
    // Steady at first. Readings show the caller that comes and goes 50 ms before its samples do.
    let program = |time| {
        Runs(u64::from(
            time > 200 * MS && random(time / (300 * US)).is_multiple_of(4),
        ))
    };
    let [one, several] = [1, 4].map(|walkers| {
        let machine = Machine {
            duration: 300 * MS,
            threads: 12,
            walkers,
            ..Machine::default()
        };
        machine.record(program)
    });
    assert_eq!(one, several);
    assert!(one.inferred >= 12 * 140 && one.cut >= 12 * 90, "{one:?}");
}

#[test]
fn callers_that_take_slow_turns_are_joined() {
    assert_mostly_joined(Machine::default().record(|time| Runs(time / (190 * MS) % 3)));
}

#[test]
fn a_thread_that_sleeps_and_works_under_one_caller_is_joined() {
    let machine = Machine {
        duration: 4000 * MS,
        ..Machine::default()
    };
    assert_mostly_joined(machine.record(|time| match time % MS < 700 * US {
        true => Sleeps(0),
        false => Runs(0),
    }));
}

#[test]
fn work_is_never_given_to_the_caller_that_sleeps() {
    for (sleep, work) in [(5 * MS, 300 * US), (MS, 20 * US), (9 * MS, 3 * MS)] {
        for (reads_only_in_sleep, has_switches) in [(true, true), (true, false), (false, true)] {
            let machine = Machine {
                duration: 3000 * MS,
                reads_only_in_sleep,
                has_switches,
                ..Machine::default()
            };
            let score = machine.record(event_loop(sleep, work));
            assert!(
                score.wrong == 0 && score.total() > 50,
                "{sleep} {work}: {score:?}"
            );
        }
    }
}

#[test]
fn a_rare_caller_costs_at_most_two_samples_in_a_thousand() {
    for seed in 0..24 {
        let length = [20 * US, 100 * US, 400 * US][seed % 3];
        let one_in = [20, 50, 150, 400][seed % 4];
        let machine = Machine {
            duration: 2000 * MS,
            ..Machine::default()
        };
        let score =
            machine.record(|time| Runs((random((seed, time / length)) % one_in == 0).into()));
        assert!(
            score.wrong * 500 <= score.total() && score.total() == 2000,
            "seed {seed}: {score:?}"
        );
    }
}

#[test]
fn a_rare_caller_costs_no_more_when_the_common_one_keeps_changing() {
    let machine = Machine {
        duration: 6000 * MS,
        ..Machine::default()
    };
    for seed in 0..4 {
        let score = machine.record(|time| match random((seed, time / (150 * US))) % 70 {
            0 => Runs(0),
            _ => Runs(1 + time / (100 * MS)),
        });
        assert!(score.wrong * 500 <= score.total(), "seed {seed}: {score:?}");
    }
}

#[test]
fn time_that_the_reader_missed_is_cut() {
    let machine = Machine {
        reader_stalls: 400 * MS..440 * MS,
        ..Machine::default()
    };
    let score = machine.record(|time| Runs((405 * MS..435 * MS).contains(&time).into()));
    assert!(
        score.wrong == 0 && (40..80).contains(&score.cut),
        "{score:?}"
    );
}

#[test]
fn an_overloaded_pipeline_joins_nothing() {
    let machine = Machine {
        duration: 2000 * MS,
        delay: 600 * MS,
        ..Machine::default()
    };
    let score = machine.record(|_| Runs(0));
    // At the end it catches up.
    assert!(
        (1490..1540).contains(&score.cut) && score.wrong == 0,
        "{score:?}"
    );
}

#[test]
fn an_event_that_is_not_spread_over_time_needs_far_more_readings() {
    let machine = Machine {
        event: software::CPU_MIGRATIONS,
        ..Machine::default()
    };
    let score = machine.record(|_| Runs(0));
    assert!(
        (240..300).contains(&score.cut) && score.wrong == 0,
        "{score:?}"
    );
}

#[test]
fn extensions_are_exact_and_serve_only_their_own_sample() {
    let flicker = |time| Runs(random(time / (50 * US)) % 2);
    let all = Machine {
        extends: |_| true,
        ..Machine::default()
    };
    assert_eq!(
        all.record(flicker),
        Score {
            exact: 1000,
            ..Score::default()
        }
    );
    let half = Machine {
        extends: |time| (time / MS).is_multiple_of(2),
        ..Machine::default()
    };
    assert_eq!(
        half.record(flicker),
        Score {
            exact: 500,
            cut: 500,
            ..Score::default()
        }
    );
}

#[test]
fn a_wait_is_exact_if_it_outlasts_a_reading_and_never_borrows_a_later_one() {
    let machine = Machine {
        off_cpu: true,
        ..Machine::default()
    };
    let in_turn = |period: u64| {
        move |time| match time % period < 20 * US {
            true => Runs(time / period % 3),
            false => Sleeps(time / period % 3),
        }
    };
    for period in [5 * MS, 330 * MS] {
        let score = machine.record(in_turn(period));
        assert!(
            score.wrong == 0 && score.exact > 950 * MS,
            "{period}: {score:?}"
        );
    }
    let score = machine.record(in_turn(100 * US));
    assert!(
        score.wrong == 0 && score.exact > 0 && score.cut > 0,
        "{score:?}"
    );
}
