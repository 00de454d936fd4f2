//! Choosing which of a CPU's events take the stacks at its switches.
//!
//! A new period does not reach the copies that children have inherited, whereas disabling does.
//! So there is an event for each period, and one at a time is enabled. In a storm two of them take
//! turns. Each misses a number of switches that no program controls, so neither can stay in step
//! with a program's cycle.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;

use super::Wiring;
use super::slow::SlowThreads;
use super::storm::StormGuard;
use crate::open::{Instance, Role};
use crate::ring::Ring;

/// One of the events that sample switches.
struct SwitchEvent {
    period: u64,
    /// Its copies on this CPU.
    instances: Vec<usize>,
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
    instances: Arc<Vec<Instance>>,
    /// By rising period, from 1. A storm of level `n` uses `n` and `n + 1`. If descriptors were
    /// short there are only two, and the second is enabled at every other turn.
    events: Vec<SwitchEvent>,
    enabled: usize,
    is_second_turn: bool,
    is_paused: bool,
    guard: StormGuard,
    /// When the CPU first switched, and when all its events are next set.
    checks: Option<(u64, u64)>,
    pub slow: SlowThreads,
}

impl SwitchSampler {
    /// `None` if no event samples this CPU's switches.
    pub fn new(cpu: u32, wiring: &Wiring) -> Option<Self> {
        let all = || wiring.instances.iter();
        let first = all().find(|it| it.role == Role::EverySwitch)?.event;
        let sparse = all().filter(|it| it.role == Role::SomeSwitches);
        let last = sparse.map(|it| it.event).max()?;
        let events = (first..=last).map(|event| SwitchEvent {
            period: wiring.codec.events()[event].attr.sample_period,
            instances: (all().enumerate())
                .filter(|(_, it)| it.event == event && it.cpu == cpu)
                .map(|(index, _)| index)
                .collect(),
        });
        Some(Self {
            instances: wiring.instances.clone(),
            events: events.collect(),
            enabled: 0,
            is_second_turn: false,
            is_paused: false,
            guard: StormGuard::default(),
            checks: None,
            slow: SlowThreads::new(cpu, wiring.codec.clone(), last + 1, wiring.bpf.clone()),
        })
    }

    pub fn is_storm(&self) -> bool {
        self.guard.level > 0
    }

    /// Takes note of the `switches` since the last call, which `counts` has added up by thread.
    pub fn observe(
        &mut self,
        switches: u64,
        counts: &mut FxHashMap<i32, u64>,
        ring: &Ring,
        time: u64,
    ) {
        self.guard.observe(switches, time);
        self.enable_wanted();
        if switches > 0 {
            // The start of a recording enables every event, which may take long. So all are set
            // again at times, ever more rarely.
            let (first, next) = self.checks.get_or_insert((time, time));
            if time >= *next {
                *next = time + (time - *first).max(10_000_000);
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
        self.slow.review(counts, period, ring, time);
    }

    pub fn next_turn(&mut self) {
        self.is_second_turn ^= true;
        self.enable_wanted();
        self.slow.set_turn(self.is_second_turn);
    }

    fn first_of_pair(&self) -> usize {
        self.guard.level.min(self.events.len() - 1)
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
        for &index in self.events.get(event).iter().flat_map(|it| &it.instances) {
            // If this fails, stacks cost more or come by the other ways; the times hold.
            let _ = self.instances[index].fds[0].set_enabled(enabled);
        }
    }
}
