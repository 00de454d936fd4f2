//! The thread that empties the rings, and chooses which events sample switches. It never waits for
//! the pipeline.

mod context;
mod copy;
mod duplicates;
mod extensions;
mod lost;
mod placement;
mod quiet_wakeups;
mod ring_state;
mod sampler;
mod sender;
mod slow;
mod storm;
#[cfg(test)]
mod tests;
mod wakeups;

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::OwnedFd;
use std::sync::PoisonError;
use std::sync::atomic::Ordering;
use std::time::Duration;

use crossbeam_channel::Receiver;
use prec_util::time::{Timestamp, nanos};
use rustix::event::epoll;
use rustix::time::Timespec;

use crate::activity::Activity;
use crate::ring::{CpuRings, Ring, RingKind, SWITCH_RING_WAKEUPS, SchedulerRing};
use crate::sys::raise_thread_priority;
use crate::{Losses, now};
pub use context::DumpHint;
pub(crate) use context::{CpuUpdate, DrainContext};
use copy::Copier;
use lost::read_lost_counts;
use placement::Placement;
use ring_state::{RingState, SparseEvents};
pub(crate) use sampler::SharedSampler;
use sampler::SwitchSampler;
use sender::{BatchSender, Pressure};
use wakeups::{Detail, Tracepoints};

/// How far the watermark stays behind the clock. A record is stamped before it is in the ring, and
/// a virtual CPU can be stopped in between. The delay also lets a deep stack be read a few times
/// after its sample.
const WATERMARK_DELAY: Duration = Duration::from_millis(25);
/// A quiet ring never wakes its reader, so it is polled.
const IDLE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Used for `ACTIVE_DURATION` after a record that the pipeline should see soon, as more tend to follow.
const ACTIVE_POLL_INTERVAL: Duration = Duration::from_millis(20);
const ACTIVE_DURATION: Duration = Duration::from_millis(300);
/// Short enough to find a thread still in a wait of 10 ms.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(2);
/// Rotating events takes longer the more threads have them, and gets one part in this many of a
/// drain's time.
const ROTATION_COST_FACTOR: u32 = 30;
/// Before 6.0 the kernel reports a loss only ahead of the next record, which is awaited this long.
const LOST_RECORD_TIMEOUT: Duration = Duration::from_millis(200);
/// A ring with less room than such a record takes may have lost one.
const MAX_MMAP_SIZE: usize = 4352;
const MAX_SAMPLE_SIZE: usize = 65 << 10;
/// The epoll data of the stop descriptor.
const STOP_TOKEN: u64 = u64::MAX;

struct Source {
    ring: Ring,
    state: RingState,
    /// When the ring was found full, until the next record tells whether anything was lost.
    full_at: Option<u64>,
    /// For a ring of stacks at switches.
    sampler: Option<SharedSampler>,
}

pub(crate) struct Drain {
    number: usize,
    sources: Vec<Source>,
    copier: Copier,
    poller: OwnedFd,
    context: DrainContext,
    updates: Receiver<CpuUpdate>,
    /// When the events that sample a storm are next rotated.
    next_rotation: u64,
}

impl Drain {
    pub fn new(
        number: usize,
        cpus: Vec<CpuRings>,
        context: DrainContext,
        updates: Receiver<CpuUpdate>,
    ) -> io::Result<Self> {
        // Large rings mean a high rate, at which a short stall is many megabytes.
        let rings: usize = cpus.iter().flat_map(|it| &it.samples).map(Ring::size).sum();
        let backlog_per_level = (rings / 2)
            .clamp(8 << 20, 32 << 20)
            .max(cpus.len() * (2 << 20));
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let stop = epoll::EventData::new_u64(STOP_TOKEN);
        epoll::add(&poller, &*context.stop, stop, epoll::EventFlags::IN)?;
        let on_each_write = epoll::EventFlags::IN | epoll::EventFlags::ET;
        epoll::add(
            &poller,
            &*context.resumed,
            epoll::EventData::new_u64(0),
            on_each_write,
        )?;
        let sender = BatchSender::new(
            context.batches.clone(),
            context.free_buffers.clone(),
            backlog_per_level,
        );
        let mut copier = Copier::new(context.codec.clone(), sender);
        copier.duplicates = context.may_duplicate.then(Default::default);
        copier.hint = context.hint.clone();
        copier.hooks = context.hooks.clone();
        copier.activity = context.activity.as_ref().map(|_| Activity::default());
        copier.aliases = context.aliases.clone();
        let mut drain = Self {
            number,
            sources: Vec::new(),
            copier,
            poller,
            context,
            updates,
            next_rotation: 0,
        };
        cpus.into_iter().try_for_each(|it| drain.add_cpu(it))?;
        Ok(drain)
    }

    fn add_cpu(&mut self, rings: CpuRings) -> io::Result<()> {
        let cpu = rings.cpu;
        // A switch's sample precedes its record, so in this order no record lacks its sample.
        for (kind, ring) in [
            (RingKind::Sideband, Some(rings.sideband)),
            (RingKind::Switches, rings.switches),
            (RingKind::Samples, rings.samples),
        ] {
            let Some(ring) = ring else {
                continue;
            };
            let sampler =
                (kind == RingKind::Switches).then(|| SwitchSampler::new(cpu, &self.context));
            let sampler = sampler.flatten().map(SharedSampler::new);
            (self
                .context
                .samplers
                .lock()
                .unwrap_or_else(PoisonError::into_inner))
            .extend(sampler.clone());
            let mut state = RingState::new(kind, cpu);
            state.expect_bpf(self.context.bpf.as_deref());
            state.sparse = sampler.as_ref().map(|it| SparseEvents {
                indexes: it.lock().sparse_events(),
                wake_at: (ring.size() / SWITCH_RING_WAKEUPS) as u64,
            });
            self.add_source(ring, state, sampler)?;
        }
        rings
            .scheduler
            .map_or(Ok(()), |it| self.add_scheduler(cpu, it))
    }

    fn add_scheduler(&mut self, cpu: u32, opened: SchedulerRing) -> io::Result<()> {
        let (tracepoints, ring) = Tracepoints::new(opened, now());
        let mut state = RingState::new(RingKind::Scheduler, cpu);
        state.tracepoints = Some(tracepoints);
        self.add_source(ring, state, None)
    }

    fn add_source(
        &mut self,
        ring: Ring,
        state: RingState,
        sampler: Option<SharedSampler>,
    ) -> io::Result<()> {
        epoll::add(
            &self.poller,
            &ring,
            epoll::EventData::new_u64(0),
            epoll::EventFlags::IN,
        )?;
        self.sources.push(Source {
            ring,
            state,
            full_at: None,
            sampler,
        });
        Ok(())
    }

    /// Takes on a CPU that has come online. Call it just after a pass, when its old rings are empty.
    fn update(&mut self, update: CpuUpdate) {
        let cpu = update.cpu;
        // A ring that cannot wake us is still read at every pass.
        if let Some(rings) = update.rings {
            let _ = self.add_cpu(rings);
            self.copier.duplicates.get_or_insert_default();
        }
        if let Some(scheduler) = update.scheduler {
            let is_old =
                |it: &mut Source| (it.state.cpu, it.state.kind) == (cpu, RingKind::Scheduler);
            let old: Vec<_> = self.sources.extract_if(.., is_old).collect();
            // The new ones begin whole, even if the old ones were turned off.
            old.iter()
                .for_each(|it| self.copier.mark_gap(&it.state, false, now()));
            let _ = self.add_scheduler(cpu, scheduler);
        }
        if let Some(bpf) = &self.context.bpf {
            let own = self.sources.iter_mut().filter(|it| it.state.cpu == cpu);
            for Source { ring, state, .. } in own {
                bpf.renew_output(state.kind, cpu, ring);
                state.expect_bpf(Some(bpf));
            }
        }
        let _ = update.done.try_send(());
    }

    /// One for each CPU whose switches are sampled.
    fn samplers(&self) -> impl Iterator<Item = &SharedSampler> {
        self.sources.iter().flat_map(|source| &source.sampler)
    }

    fn stormy_cpus(&self) -> Vec<u32> {
        let is_stormy = |it: &&Source| it.sampler.as_ref().is_some_and(|it| it.lock().is_storm());
        let sources = self.sources.iter().filter(is_stormy);
        sources.map(|it| it.state.cpu).collect()
    }

    pub fn run(mut self) {
        raise_thread_priority();
        let started = now();
        let mut ready = Vec::with_capacity(self.sources.len() + 1);
        let (mut active_until, mut placement) = (0, Placement::new(rustix::process::getpid()));
        while !ready
            .iter()
            .any(|event: &epoll::Event| event.data.u64() == STOP_TOKEN)
        {
            let time = now();
            self.pass(time, self.copier.sender.pressure() < Pressure::Stop);
            self.report(time);
            while let Ok(update) = self.updates.try_recv() {
                self.update(update);
            }
            self.rotate_events();
            self.budget_tracepoints();
            placement.avoid(self.stormy_cpus());
            if std::mem::take(&mut self.copier.saw_urgent) {
                active_until = time.plus(ACTIVE_DURATION);
            }
            let max_interval = if time < active_until {
                ACTIVE_POLL_INTERVAL
            } else {
                IDLE_POLL_INTERVAL
            };
            // At first the interval is short, so that a short program's deep stack is noticed in time.
            let interval = if self.needs_fast_polling() {
                // At random, so that the rotation does not alias with a program's timer.
                let jitter = RandomState::new().hash_one(()) % nanos(FAST_POLL_INTERVAL);
                FAST_POLL_INTERVAL / 2 + Duration::from_nanos(jitter)
            } else {
                (time.since(started) / 2).clamp(FAST_POLL_INTERVAL, max_interval)
            };
            let timeout = Timespec {
                tv_sec: interval.as_secs() as _,
                tv_nsec: interval.subsec_nanos() as _,
            };
            ready.clear();
            let _ = epoll::wait(
                &self.poller,
                rustix::buffer::spare_capacity(&mut ready),
                Some(&timeout),
            );
        }
        let time = now();
        self.pass(time, true);
        // A loss at the very end gets no LOST record, as no record follows it.
        for Source { state, .. } in &mut self.sources {
            read_lost_counts(&self.context, &mut self.copier, state);
            self.copier.report_drops(state);
        }
        self.report(time);
        self.copier.sender.close((self.number, u64::MAX));
    }

    /// Whether a backlog is waiting, or some wait may get no stack unless it is read while it lasts.
    fn needs_fast_polling(&self) -> bool {
        let misses_switches =
            self.samplers().next().is_none() || self.samplers().any(|it| it.lock().is_storm());
        let misses_captures = self
            .context
            .hooks
            .as_ref()
            .is_some_and(|it| it.needs_readings());
        let mut tracepoints = self.sources.iter().flat_map(|it| &it.state.tracepoints);
        self.copier.sender.has_backlog()
            || tracepoints.any(|it| it.budget.is_probing(now()))
            || self.context.activity.is_some() && (misses_switches || misses_captures)
    }

    fn rotate_events(&mut self) {
        let started = now();
        if started >= self.next_rotation {
            self.samplers().for_each(|it| it.lock().rotate());
            self.next_rotation = started.plus(now().since(started) * ROTATION_COST_FACTOR);
        }
    }

    /// Turns the scheduler's tracepoints up or down, and marks where they are missing.
    fn budget_tracepoints(&mut self) {
        let is_paused = self.context.is_paused.load(Ordering::Relaxed);
        for Source { ring, state, .. } in &mut self.sources {
            let Some(tracepoints) = &mut state.tracepoints else {
                continue;
            };
            let (was_off, time) = (tracepoints.budget.detail == Detail::Nothing, now());
            // The LOST record of a full ring comes only with its next record.
            let was_full = std::mem::take(&mut state.was_full).then_some(state.last_time);
            let missing_since = tracepoints.missing_since.take().or(was_full);
            tracepoints.update(is_paused, time);
            let detail = tracepoints.budget.detail;
            let attr = &self.context.codec.events()[tracepoints.first_event].attr;
            let is_wanted = detail != Detail::Stacks && !is_paused;
            (tracepoints.quiet).update(is_wanted, (attr, state.cpu, ring), time);

            let is_off = detail == Detail::Nothing;
            let since = missing_since.or(is_off.then_some(time));
            if let Some(since) = since.filter(|_| !was_off) {
                self.copier.mark_gap(state, true, since);
            }
            if !is_off && (was_off || since.is_some()) {
                self.copier.mark_gap(state, false, now());
            }
        }
    }

    fn pass(&mut self, time: u64, has_room: bool) {
        let mut watermark = time.minus(WATERMARK_DELAY);
        let mut switches = 0;
        for Source {
            ring,
            state,
            full_at,
            sampler,
        } in &mut self.sources
        {
            let size = ring.size();
            if has_room || state.kind != RingKind::Sideband {
                state.position = ring.tail();
                ring.consume(|first, second| {
                    let is_sideband = state.kind == RingKind::Sideband;
                    let max_size = if is_sideband {
                        MAX_MMAP_SIZE
                    } else {
                        MAX_SAMPLE_SIZE
                    };
                    state.was_full = first.len() + second.len() + max_size > size;
                    *full_at = (is_sideband && state.was_full).then_some(time);
                    let mut copy =
                        |first: &[u8], second: &[u8]| self.copier.copy(state, first, second);
                    match sampler {
                        Some(sampler) => sampler.lock().slow.relabel(first, second, copy),
                        None => copy(first, second),
                    }
                });
                // The next record may never come, and until then the gap would look like waiting.
                if *full_at == Some(time) {
                    read_lost_counts(&self.context, &mut self.copier, state);
                }
            } else {
                *full_at = Some(time);
            }
            if full_at.is_some_and(|since| time < since.plus(LOST_RECORD_TIMEOUT)) {
                watermark = watermark.min(state.last_time.saturating_sub(1));
            }
            // A CPU's ring of switch records comes just before that of their stacks.
            if state.kind == RingKind::Sideband {
                switches = std::mem::take(&mut state.switches);
            }
            if let (Some(sampler), Some(activity)) = (sampler, &mut self.copier.activity) {
                let counts = activity.switch_counts.entry(state.cpu).or_default();
                let mut sampler = sampler.lock();
                let was_storm = sampler.is_storm();
                sampler.observe(switches, counts, ring, time);
                // Waking the drain would lengthen a wait. In a storm polling is enough.
                if sampler.is_storm() != was_storm {
                    let mut flags = epoll::EventFlags::empty();
                    flags.set(epoll::EventFlags::IN, was_storm);
                    let _ =
                        epoll::modify(&self.poller, &*ring, epoll::EventData::new_u64(0), flags);
                }
            }
        }
        self.copier.watermark = self.copier.watermark.max(watermark);
        self.copier
            .sender
            .end_pass((self.number, self.copier.watermark));
    }

    fn report(&mut self, time: u64) {
        if let (Some(activity), Some(sender)) = (&mut self.copier.activity, &self.context.activity)
            && activity.needs_report()
            && !sender.is_full()
        {
            let _ = sender.try_send(activity.take(time));
        }
        if self.copier.losses != Losses::default()
            && let Ok(mut total) = self.context.losses.lock()
        {
            *total += std::mem::take(&mut self.copier.losses);
        }
    }
}
