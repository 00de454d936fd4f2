//! Choosing which of a CPU's events take the stacks at its switches.
//!
//! A new period does not reach the copies that children have inherited, whereas disabling does.
//! So there is an event for each period, and one at a time is enabled. In a storm two of them are
//! rotated. Each misses a number of switches that no program controls, so neither can alias
//! with a program's cycle.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use prec_format::EventRole;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::context::DrainContext;
use super::slow::SlowThreads;
use super::storm::StormDetector;
use crate::instance::Instances;
use crate::ring::{Ring, RingKind};

const MIN_RESYNC_INTERVAL: Duration = Duration::from_millis(10);

/// One of the events that sample switches.
struct SwitchEvent {
    period: u64,
    index: usize,
}

/// A drain drives the sampler, and the recorder pauses it.
#[derive(Clone)]
pub(crate) struct SharedSampler(Arc<Mutex<SwitchSampler>>);

impl SharedSampler {
    pub(super) fn new(sampler: SwitchSampler) -> Self {
        Self(Arc::new(Mutex::new(sampler)))
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, SwitchSampler> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A paused sampler still follows the rate of switches, but enables no event. On resuming it
    /// enables those that the rate then calls for.
    pub fn set_paused(&self, is_paused: bool) {
        let sampler = &mut *self.lock();
        sampler.is_paused = is_paused;
        sampler.set(sampler.enabled, !is_paused);
        sampler.slow.set_paused(is_paused, sampler.is_second_turn);
    }
}

pub(super) struct SwitchSampler {
    cpu: u32,
    instances: Arc<Instances>,
    /// By ascending period, from 1. A storm of level `n` uses `n` and `n + 1`. If descriptors were
    /// short there are only two, and the second is enabled at every other turn.
    events: Vec<SwitchEvent>,
    enabled: usize,
    is_second_turn: bool,
    is_paused: bool,
    storm: StormDetector,
    /// When the CPU first switched, and when all its events are next set.
    resync: Option<(u64, u64)>,
    pub slow: SlowThreads,
}

impl SwitchSampler {
    /// `None` if no event samples this CPU's switches.
    pub fn new(cpu: u32, context: &DrainContext) -> Option<Self> {
        let per_thread = context.per_thread_event?;
        let is_rotated = |&(event, role): &(usize, &EventRole)| {
            matches!(role, EventRole::EverySwitch | EventRole::SomeSwitches) && event != per_thread
        };
        let rotated = context.roles.iter().enumerate().filter(is_rotated);
        let mut events: Vec<_> = rotated
            .map(|(event, _)| SwitchEvent {
                period: context.codec.events()[event].attr.sample_period,
                index: event,
            })
            .collect();
        events.sort_by_key(|it| it.period);
        let mut slow =
            SlowThreads::new(cpu, context.codec.clone(), per_thread, context.bpf.clone());
        slow.aliases = context.aliases.clone();
        Some(Self {
            cpu,
            instances: context.instances.clone(),
            events,
            enabled: 0,
            is_second_turn: false,
            is_paused: false,
            storm: StormDetector::default(),
            resync: None,
            slow,
        })
    }

    /// The indexes of the events that are rotated in a storm.
    pub fn sparse_events(&self) -> Vec<usize> {
        let sparse = self.events.iter().filter(|it| it.period > 1);
        sparse.map(|it| it.index).collect()
    }

    pub fn is_storm(&self) -> bool {
        self.storm.level > 0
    }

    /// Accounts for the `switches` since the last call, which `counts` has added up by thread.
    pub fn observe(
        &mut self,
        switches: u64,
        counts: &mut FxHashMap<i32, u64>,
        ring: &Ring,
        time: u64,
    ) {
        self.storm.observe(switches, time);
        self.enable_wanted();
        if switches > 0 {
            // The start of a recording enables every event, which may take long. So all are set
            // again, at intervals that double.
            let (first, next) = self.resync.get_or_insert((time, time));
            if time >= *next {
                *next = time.plus(time.since(*first).max(MIN_RESYNC_INTERVAL));
                (0..self.events.len()).for_each(|it| self.set(it, it == self.enabled));
            }
        }
        let period = match self.events.get(self.first_of_pair()..) {
            Some([one, other, ..]) if self.is_storm() => {
                2 * one.period * other.period / (one.period + other.period)
            }
            Some([only]) => 2 * only.period,
            _ => 1,
        };
        self.slow.reselect(counts, period, ring, time);
    }

    pub fn rotate(&mut self) {
        self.is_second_turn ^= true;
        self.enable_wanted();
        self.slow.set_turn(self.is_second_turn);
    }

    fn first_of_pair(&self) -> usize {
        self.storm.level.min(self.events.len() - 1)
    }

    fn enable_wanted(&mut self) {
        let wanted = self.first_of_pair() + usize::from(self.is_storm() && self.is_second_turn);
        if wanted != self.enabled {
            self.set(wanted, true);
            self.set(self.enabled, false);
            self.enabled = wanted;
        }
    }

    fn set(&self, event: usize, enabled: bool) {
        if enabled && self.is_paused {
            return;
        }
        if let Some(&SwitchEvent { index, .. }) = self.events.get(event) {
            let ring = (self.cpu, RingKind::Switches);
            // If this fails, stacks cost more or come from other sources. Wait times stay exact.
            (self.instances).for_each_in(ring, index..index + 1, |it| {
                drop(it.fds[0].set_enabled(enabled))
            });
        }
    }
}
