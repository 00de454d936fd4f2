//! Pairing the tracepoints at the start and the end of each wait for a kernel lock.

use std::time::Duration;

use prec_format::{Attr, ByteOrder, Codec, Feature, Features};
use prec_pipeline::ResolvedSample;
use prec_util::time::Timestamp;
use prec_util::tracepoint::{
    Field, Format, IN_HARD_INTERRUPT, IN_SOFT_INTERRUPT, LOCK_STACK_EVENT,
};
use rustc_hash::FxHashMap;

use super::Collector;
use crate::cause::history::Spot;
use crate::cause::locks::Contention;
use crate::cause::sums::Sums;
use crate::profile::Totals;

/// The sample with the user stack comes from the same hit as the start, just before it or just after.
const MAX_STACK_LEAD: Duration = Duration::from_millis(1);

/// A thread and the address of a lock. Each CPU's idle task counts as a thread of its own.
type Waiter = (i64, u64);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Begin,
    End,
    Stack,
}

struct Open {
    since: u64,
    /// `None` if the filters drop it.
    contention: Option<Contention>,
}

pub(in crate::collect) struct Locks {
    /// By event.
    roles: Vec<Option<Role>>,
    /// Of the end's address, and of the start's address, lock flags and common flags.
    fields: [Field; 4],
    open: FxHashMap<Waiter, Open>,
    /// Each thread's latest stack that found no open wait: its lock, its time and its period.
    early_stacks: FxHashMap<i64, (u64, u64, Spot, u64)>,
    pub sums: Sums<Contention>,
    /// How many hits each user stack stands for.
    pub periods: FxHashMap<Contention, u64>,
    /// Waits of which only the end is on record.
    pub unpaired: u64,
}

impl Locks {
    /// `None` unless the recording has both tracepoints.
    pub fn new(codec: &Codec, features: &Features, has_timeline: bool) -> Option<Self> {
        let text = String::from_utf8_lossy(features.get(Feature::TRACING_DATA)?);
        let format = |name| Format::find(&text, name, codec.byte_order() == ByteOrder::Big);
        let (begin, end) = (format("contention_begin")?, format("contention_end")?);
        let mut roles = Vec::new();
        for event in codec.events() {
            let role = match (event.attr.kind, event.attr.config) {
                (Attr::TRACEPOINT, id) if id == begin.id && event.name == LOCK_STACK_EVENT => {
                    Some(Role::Stack)
                }
                (Attr::TRACEPOINT, id) if id == begin.id => Some(Role::Begin),
                (Attr::TRACEPOINT, id) if id == end.id => Some(Role::End),
                _ => None,
            };
            // The user may have asked for the same tracepoints again.
            roles.push(role.filter(|_| !roles.contains(&role)));
        }
        let fields = [
            end.field("lock_addr")?,
            begin.field("lock_addr")?,
            begin.field("flags")?,
            begin.field("common_flags")?,
        ];
        let has_both = [Role::Begin, Role::End]
            .iter()
            .all(|&it| roles.contains(&Some(it)));
        has_both.then(|| Self {
            roles,
            fields,
            open: FxHashMap::default(),
            early_stacks: FxHashMap::default(),
            sums: Sums::new(has_timeline),
            periods: FxHashMap::default(),
            unpaired: 0,
        })
    }

    /// An end and the next start may be among what was lost, which would make one wait of two.
    pub fn forget_open_waits(&mut self) {
        self.open.clear();
    }
}

impl Collector {
    pub(super) fn lock_sample(&mut self, resolved: &ResolvedSample<'_>) -> Option<()> {
        let (sample, locks) = (resolved.sample, self.locks.as_mut()?);
        let role = locks.roles[sample.event]?;
        let [end_address, address, flags, common_flags] =
            locks.fields.map(|it| it.number(sample.raw));
        let task = match sample.tid {
            ..=0 => -1 - i64::from(sample.cpu),
            tid => tid.into(),
        };
        if role == Role::End {
            let Some(open) = locks.open.remove(&(task, end_address?)) else {
                locks.unpaired += 1;
                return None;
            };
            let part = self
                .window
                .part_of(&(open.since.min(sample.time)..sample.time))?;
            let length = part.end - part.start;
            (locks.sums).add(
                open.contention?,
                Totals::one_wait(length),
                Some((part.end, length)),
            );
            return Some(());
        }

        let (waiter, flags) = ((task, address?), flags? as u32);
        let is_interrupt = common_flags? & (IN_HARD_INTERRUPT | IN_SOFT_INTERRUPT) != 0;
        // A mutex begins again when it stops spinning.
        let is_repeat = role == Role::Begin && locks.open.contains_key(&waiter);
        let is_wanted = !is_repeat && self.keeps_cpu(sample.cpu);
        let key = is_wanted.then(|| self.key(resolved)).flatten();
        let spot = key.and_then(|key| Some(Spot(self.history.as_mut()?.spots.intern(key))));
        let locks = self.locks.as_mut()?;
        let stack = match role {
            Role::Begin if is_repeat => return None,
            Role::Begin => {
                let contention = spot.map(|spot| Contention {
                    spot,
                    flags,
                    is_interrupt,
                    user_stack: None,
                });
                let since = sample.time;
                locks.open.insert(waiter, Open { since, contention });
                let (address, time, stack, period) = locks.early_stacks.remove(&task)?;
                (address == waiter.1 && since.since(time) < MAX_STACK_LEAD)
                    .then_some((stack, period))?
            }
            _ => (spot?, sample.period),
        };
        match locks.open.get_mut(&waiter) {
            Some(open) => {
                let contention = open
                    .contention
                    .as_mut()
                    .filter(|it| it.user_stack.is_none())?;
                contention.user_stack = Some(stack.0);
                let period = locks.periods.entry(*contention).or_default();
                *period = period.saturating_add(stack.1.max(1));
            }
            None => drop(
                locks
                    .early_stacks
                    .insert(task, (waiter.1, sample.time, stack.0, stack.1)),
            ),
        }
        Some(())
    }
}
