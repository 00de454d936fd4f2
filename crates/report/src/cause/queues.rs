//! How long each thread waited for a CPU, and why.

use std::cmp::Reverse;
use std::time::Duration;

use prec_format::{RunQueueTime, TaskName, Throttling};
use prec_symbols::names::escape_control_chars;
use prec_util::human::{counted, duration};
use prec_util::time::nanos;
use rustc_hash::FxHashMap;

use crate::profile::{Profile, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind;

/// A thread is listed if it waited for a CPU for this long, and for a twentieth of its time.
const MIN_QUEUED: Duration = Duration::from_millis(1);
const MIN_PART: u64 = 20;

/// A thread that waited for a CPU for a good part of its time.
#[derive(Debug)]
pub(crate) struct Queued {
    /// With its id.
    pub name: String,
    /// What the profile shows as runnable or preempted.
    pub time: u64,
    /// The same by the kernel's schedstat, which also counts what has no wake-up on record.
    pub by_kernel: Option<u64>,
    /// What had the CPU meanwhile, and for how long, the longest first.
    pub holders: Vec<(String, u64)>,
    /// Only if it explains a good part of the time.
    pub throttling: Option<Throttling>,
}

impl Queued {
    /// The runnable time that the profile shows as blocked, if that is much.
    pub fn hidden(&self) -> Option<u64> {
        let by_kernel = self.by_kernel.filter(|&it| it / 5 * 4 > self.time);
        by_kernel.map(|it| it - self.time)
    }
}

/// The longest first. `ran` and `by_kernel` are by tid.
pub(super) fn find(
    profile: &Profile,
    ran: &FxHashMap<u32, u64>,
    by_kernel: &FxHashMap<u32, RunQueueTime>,
    held: Option<&FxHashMap<(u32, TaskName, i32), u64>>,
) -> Vec<Queued> {
    // By tid, and by the holder's name: the time, and the pid. That is 0 if none is known, and -1 for several.
    let mut holders = FxHashMap::<u32, FxHashMap<TaskName, (u64, i32)>>::default();
    for (&(tid, name, pid), &time) in held.into_iter().flatten() {
        let sum = holders
            .entry(tid)
            .or_default()
            .entry(name)
            .or_insert((0, pid));
        *sum = (
            sum.0.saturating_add(time),
            match (sum.1, pid) {
                (known, 0) | (0, known) => known,
                (known, pid) if known == pid => pid,
                _ => -1,
            },
        );
    }
    let is_queued = |it: Stack<'_>| {
        matches!(
            it.state(),
            State::Waiting(WaitKind::Runnable | WaitKind::Preempted)
        )
    };
    let mut all = Vec::new();
    for (tid, stacks) in profile.query().group_by(Stack::tid) {
        let (time, kernel) = (stacks.filter(is_queued).weight().total, by_kernel.get(&tid));
        // The kernel adds a wait when it ends, with any part from before the recording.
        let by_kernel = kernel.map(|it| it.time.min(stacks.weight().waiting));
        let longer = time.max(by_kernel.unwrap_or(0));
        let elapsed = stacks
            .weight()
            .waiting
            .saturating_add(ran.get(&tid).copied().unwrap_or(0));
        let heaviest = stacks.stacks().max_by_key(|it| it.weight().total);
        let Some(stack) = heaviest.filter(|_| longer >= nanos(MIN_QUEUED).max(elapsed / MIN_PART))
        else {
            continue;
        };
        let holders = holders
            .remove(&tid)
            .into_iter()
            .flatten()
            .map(|(name, (time, pid))| {
                let text = escape_control_chars(name.as_bytes());
                match (text.is_empty(), pid) {
                    (true, _) => ("[idle]".into(), time),
                    (false, ..=0) => (text, time),
                    (false, _) => (format!("{text} (pid {pid})"), time),
                }
            });
        let mut holders: Vec<_> = holders.collect();
        holders.sort_by(|a, b| (b.1, &a.0).cmp(&(a.1, &b.0)));
        let throttling = kernel.and_then(|it| it.throttling.clone());
        all.push(Queued {
            name: format!("{}-{tid}", stack.thread_name()),
            time,
            by_kernel,
            holders,
            throttling: throttling.filter(|it| it.time >= longer / 10),
        });
    }
    // The stacks already say how long.
    all.retain(|it| it.by_kernel.is_some() || !it.holders.is_empty());
    all.sort_by_key(|it| Reverse(it.time.max(it.by_kernel.unwrap_or(0))));
    all
}

/// What the stacks cannot show: runnable time that counts as blocked, and quotas.
pub(super) fn notes(all: &[Queued]) -> Vec<String> {
    let hidden = Queued::hidden;
    let mut notes = Vec::new();
    if let Some(worst) = all
        .iter()
        .filter(|it| hidden(it).is_some())
        .max_by_key(|it| hidden(it))
    {
        let others = match all.iter().filter_map(hidden).count() as u64 - 1 {
            0 => String::new(),
            more => format!(
                " The same goes for {} (see --view waits).",
                counted(more, "more thread")
            ),
        };
        notes.push(format!(
            "{} was runnable for {} by the kernel's count, of which {} is shown as blocked since its wake-ups are not on record.{others}",
            worst.name,
            duration(worst.by_kernel.unwrap_or(0)),
            duration(hidden(worst).unwrap_or(0))
        ));
    }
    let mut by_cgroup = indexmap::IndexMap::<_, &Throttling>::new();
    for throttling in all.iter().flat_map(|it| &it.throttling) {
        let longest = by_cgroup.entry(&throttling.cgroup).or_insert(throttling);
        *longest = std::cmp::max_by_key(*longest, throttling, |it| it.time);
    }
    notes.extend(by_cgroup.values().take(5).map(|it| {
        format!(
            "The cgroup {} was throttled for at least {}, having used up its CPU quota of {} in each {}. Its threads wait for a CPU meanwhile.",
            escape_control_chars(it.cgroup.as_bytes()),
            duration(it.time),
            duration(it.quota),
            duration(it.period)
        )
    }));
    notes
}
