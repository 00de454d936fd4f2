//! The stacks of waits for the kernel's locks.
//!
//! Every wait has its length and its kernel frames. Where they are too many, only some have user
//! frames, and stand for the others of their thread and kernel stack.

use prec_format::{StackEnd, StackNote};
use rustc_hash::FxHashMap;

use super::compose::{Composed, Composer};
use super::history::Spot;
use super::path::Leaf;
use super::sums::Sums;
use crate::intern::PathId;
use crate::profile::{Entry, Profile, State, TimelineEventKind, Totals};
use crate::wait_kind::WaitKind;

/// What waits for a lock must share to be summed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Contention {
    /// Where it began.
    pub spot: Spot,
    /// The tracepoint's, which tell the type of the lock.
    pub flags: u32,
    pub is_interrupt: bool,
    pub user_stack: Option<Spot>,
}

/// The names are perf's.
fn type_name(flags: u32) -> &'static str {
    match flags {
        0 => "semaphore",
        1 => "spinlock",
        2 => "rwsem:R",
        3 => "rwlock:R",
        4 => "rwsem:W",
        5 => "rwlock:W",
        8 => "rt-mutex",
        10 => "rwlock-rt:R",
        12 => "rwlock-rt:W",
        18 => "pcpu-sem:R",
        20 => "pcpu-sem:W",
        32 | 33 => "mutex",
        _ => "unknown",
    }
}

/// Stacks end in this, the type of the lock, and `]`.
pub(crate) const MARKER_START: &str = "[kernel lock: ";

/// `periods` has the number of hits that each user stack stands for.
pub(super) fn leaves(
    sums: &Sums<Contention>,
    periods: &FxHashMap<Contention, u64>,
    spots: &[Entry],
    composer: &mut Composer<'_>,
) -> Sums<Leaf> {
    let mut examples = FxHashMap::<_, Vec<_>>::default();
    for (&sampled, &period) in periods.iter().filter(|it| !it.0.is_interrupt) {
        let unsampled = Contention {
            user_stack: None,
            ..sampled
        };
        examples
            .entry(unsampled)
            .or_default()
            .push((sampled, u128::from(period)));
    }
    let mut leaves = Sums::new(false);
    let mut add = |it: Contention, totals| leaves.add(leaf(it, spots, composer), totals, None);
    let mut numbers = Vec::new();
    for (contention, totals) in sums.iter() {
        let Some(examples) = examples.get_mut(&contention) else {
            numbers.push(vec![add(contention, totals)]);
            continue;
        };
        examples.sort_by_key(|it| it.0.user_stack);
        let whole: u128 = examples.iter().map(|it| it.1).sum();
        let shares = examples.iter().scan(0, |so_far, &(example, period)| {
            let before = std::mem::replace(so_far, *so_far + period);
            // Rounding the running sums loses nothing.
            let until =
                |amount: u64, part: u128| (u128::from(amount).saturating_mul(part) / whole) as u64;
            let share = |amount| until(amount, *so_far) - until(amount, before);
            let period = share(totals.period);
            Some(add(
                example,
                Totals {
                    count: share(totals.count),
                    period,
                    estimated: period,
                    ..totals
                },
            ))
        });
        numbers.push(shares.collect());
    }
    leaves.timeline = sums.timeline.clone();
    // Which of the examples a single wait is like is not known, so they take turns.
    for (turn, event) in leaves.timeline.iter_mut().flatten().enumerate() {
        if let TimelineEventKind::Sample { entry } = &mut event.what {
            let choices = &numbers[*entry as usize];
            *entry = choices[turn % choices.len()];
        }
    }
    leaves
}

fn leaf(contention: Contention, spots: &[Entry], composer: &mut Composer<'_>) -> Leaf {
    let begin = &spots[contention.spot.0 as usize];
    let sampled = contention
        .user_stack
        .map_or(begin, |it| &spots[it.0 as usize]);
    let mut whole = sampled.clone();
    let [kernel, _] = split(composer.profile, begin.stack);
    let [_, user] = split(composer.profile, sampled.stack);
    let user = if contention.is_interrupt {
        Vec::new()
    } else {
        user
    };
    if user.is_empty() && (contention.is_interrupt || whole.note.is_none()) {
        let end = if contention.is_interrupt {
            StackEnd::NoUserStack
        } else {
            StackEnd::NotTaken
        };
        whole.note = Some(StackNote::new(end));
    }
    let locations = kernel.into_iter().chain(user).rev();
    whole.stack = locations.fold(PathId::EMPTY, |stack, at| {
        composer.profile.stacks.push(stack, at)
    });
    let composed = composer.append(Composed::EMPTY, &whole);
    let composed = composer.push_text(
        composed,
        &format!("{MARKER_START}{}]", type_name(contention.flags)),
    );
    (begin.thread, composed, State::Waiting(WaitKind::Lock))
}

/// The kernel's locations and the others, the innermost first.
fn split(profile: &Profile, stack: PathId) -> [Vec<u32>; 2] {
    let code = &profile.code;
    let is_kernel = |&at: &u32| code.is_in_kernel(code.locations[at as usize].frames[0].function);
    <(Vec<_>, Vec<_>)>::into(profile.stacks.backwards(stack).partition(is_kernel))
}
