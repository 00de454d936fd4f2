//! Telling the threads that only wait for work from those whose waits someone feels.

use prec_format::StackEnd;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Causes;
use super::waker::WakerKind;
use crate::profile::{Profile, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind;
use crate::wait_stack::caller_and_call;

/// An idle thread spends at most one part in this many on anything else.
const MAX_BUSY_PART: u64 = 100;
/// A thread that ends one part in this many of a busy thread's time is working for it.
const MIN_NEEDED_PART: u64 = 10;
/// A wait for a lock counts this many times, since its holder is not waiting for work even while it sleeps.
const LOCK_FACTOR: u64 = 10;

/// The tids of the idle threads. `ran` has each tid's time on a CPU.
pub(super) fn find(
    profile: &Profile,
    causes: &Causes,
    ran: &FxHashMap<u32, u64>,
) -> FxHashSet<u32> {
    let (mut elapsed, mut idle) = (FxHashMap::default(), FxHashSet::default());
    for (tid, stacks) in profile.query().group_by(Stack::tid) {
        let all = stacks
            .weight()
            .waiting
            .saturating_add(ran.get(&tid).copied().unwrap_or(0));
        let busy = all.saturating_sub(stacks.filter(waits_for_work).weight().total);
        elapsed.insert(tid, all);
        idle.extend((busy <= all / MAX_BUSY_PART && Some(tid) != causes.main_tid).then_some(tid));
    }
    let tid = |thread: u32| profile.threads[thread as usize].tid;
    let mut waited_for = FxHashMap::<u32, FxHashMap<u32, u64>>::default();
    for (wait, waker) in &causes.woken {
        let waker = causes.waker(*waker);
        if waker.kind == WakerKind::Thread {
            let wakers = waited_for.entry(tid(wait.thread)).or_default();
            let time = wakers.entry(tid(waker.at.thread)).or_default();
            let factor = match wait.state {
                State::Waiting(WaitKind::Lock) => LOCK_FACTOR,
                _ => 1,
            };
            *time = time.saturating_add(wait.weight.saturating_mul(factor));
        }
    }
    let mut busy: Vec<_> = elapsed
        .keys()
        .copied()
        .filter(|it| !idle.contains(it))
        .collect();
    if busy.is_empty() {
        idle.clear();
    }
    while let Some(waiter) = busy.pop() {
        for (&waker, &time) in waited_for.get(&waiter).into_iter().flatten() {
            busy.extend(
                (time >= elapsed[&waiter] / MIN_NEEDED_PART && idle.remove(&waker))
                    .then_some(waker),
            );
        }
    }
    idle
}

fn waits_for_work(stack: Stack<'_>) -> bool {
    match stack.state() {
        State::Waiting(WaitKind::Condition | WaitKind::Poll | WaitKind::Sleep) => true,
        State::Waiting(WaitKind::Io) => caller_and_call(stack).1.starts_with("accept"),
        // A kernel thread.
        State::Waiting(WaitKind::Other) => stack
            .entry
            .note
            .is_some_and(|it| it.end == StackEnd::NoUserStack),
        _ => false,
    }
}
