//! The thread that empties the rings. It only copies, and never waits for anything but them.

mod copy;
mod duplicates;
mod extensions;
mod outbox;
mod sampler;
mod slow;
mod storm;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::ops::AddAssign;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use crossbeam_channel::{Receiver, Sender};
use prec_format::{Codec, Counters, ReadFormat};
use rustix::event::epoll;
use rustix::time::Timespec;

use crate::BpfProgram;
use crate::blocked::News;
use crate::open::{CpuRings, Instance, Role};
use crate::ring::Ring;
use crate::sys::{hurry_this_thread, now};
use copy::{Copier, Kind, Lane};
pub use outbox::Batch;
use outbox::{Outbox, Pressure};
pub(crate) use sampler::SharedSampler;
use sampler::SwitchSampler;

const MILLISECOND: u64 = 1_000_000;
/// A record is stamped before it is in the ring, and a virtual CPU can be stopped in between. The
/// delay also lets a deep stack be read a few times after its sample.
const SETTLE: u64 = 25 * MILLISECOND;
/// A quiet ring never wakes its reader.
const SLOW_TICK: u64 = 100 * MILLISECOND;
/// For a while after something that the pipeline should see soon, as more of it tends to follow.
const BRISK_TICK: u64 = 20 * MILLISECOND;
const BRISK_FOR: u64 = 300 * MILLISECOND;
/// Quick enough to find a thread still in a wait of 10 ms.
const FAST_TICK: u64 = 2 * MILLISECOND;
/// Switching events takes longer the more threads have them, and gets one part in this many of a
/// drain's time.
const TURNS_SHARE: u64 = 30;
/// Before 6.0 the kernel tells of a loss only ahead of the next record, which is awaited this long.
const LOSS_PATIENCE: u64 = 200 * MILLISECOND;
/// A ring with less room than such a record takes may have refused one.
const LARGEST_MAPPING: usize = 4352;
const LARGEST_SAMPLE: usize = 65 << 10;
const STOP: u64 = u64::MAX;

/// Called for each dump that was full, with its thread, its time and the address where it ended.
pub type DumpHint = Arc<dyn Fn(i32, u64, u64) + Send + Sync>;

/// What a recording lacks, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Losses {
    /// Samples for which a ring had no room.
    pub samples_lost: u64,
    /// Samples that the kernel counts as lost although their ring had room.
    pub samples_withheld: u64,
    /// Samples dropped because the pipeline was behind.
    pub samples_dropped: u64,
    /// Dumps cut to 8 KiB because the pipeline was behind.
    pub dumps_shortened: u64,
    /// Mapping, task and switch records for which a ring had no room.
    pub records_lost: u64,
    /// Times that the kernel paused an event for sampling too fast.
    pub throttles: u64,
    /// Records that made no sense.
    pub unreadable: u64,
    /// Blocked threads whose stacks we were not permitted to read.
    pub waits_not_permitted: u64,
}

impl AddAssign for Losses {
    fn add_assign(&mut self, other: Self) {
        self.samples_lost += other.samples_lost;
        self.samples_withheld += other.samples_withheld;
        self.samples_dropped += other.samples_dropped;
        self.dumps_shortened += other.dumps_shortened;
        self.records_lost += other.records_lost;
        self.throttles += other.throttles;
        self.unreadable += other.unreadable;
        self.waits_not_permitted += other.waits_not_permitted;
    }
}

/// What all drains of a recording share.
#[derive(Clone)]
pub(crate) struct Wiring {
    pub codec: Arc<Codec>,
    pub instances: Arc<Vec<Instance>>,
    pub batches: Sender<Batch>,
    pub spare: Receiver<Vec<u8>>,
    pub news: Option<Sender<News>>,
    pub hint: Option<DumpHint>,
    pub losses: Arc<Mutex<Losses>>,
    /// Becomes readable when the sampling has ended.
    pub stop: Arc<OwnedFd>,
    pub may_duplicate: bool,
    pub bpf: Option<Arc<BpfProgram>>,
}

struct Source {
    ring: Ring,
    lane: Lane,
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
    wiring: Wiring,
    /// When the events that sample a storm next take turns.
    next_turn: u64,
}

impl Drain {
    pub fn new(number: usize, cpus: Vec<CpuRings>, wiring: Wiring) -> std::io::Result<Self> {
        // Large rings mean a high rate, at which a short stall is many megabytes.
        let rings: usize = cpus.iter().flat_map(|it| &it.samples).map(Ring::size).sum();
        let backlog_per_level = (rings / 2)
            .clamp(8 << 20, 32 << 20)
            .max(cpus.len() * (2 << 20));
        let mut sources = Vec::new();
        for CpuRings {
            cpu,
            sideband,
            samples,
            switches,
        } in cpus
        {
            // A switch's sample precedes its record, so in this order no record lacks its sample.
            for (kind, ring) in [
                (Kind::Sideband, Some(sideband)),
                (Kind::Switches, switches),
                (Kind::Samples, samples),
            ] {
                sources.extend(ring.map(|ring| {
                    Source {
                        ring,
                        lane: Lane::new(kind, cpu).with_bpf(wiring.bpf.as_deref()),
                        full_at: None,
                        sampler: (kind == Kind::Switches)
                            .then(|| SwitchSampler::new(cpu, &wiring))
                            .flatten()
                            .map(SharedSampler::new),
                    }
                }));
            }
        }
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)?;
        let rings = sources.iter().map(|source| (source.ring.as_fd(), 0));
        for (fd, tag) in rings.chain([(wiring.stop.as_fd(), STOP)]) {
            epoll::add(
                &poller,
                fd,
                epoll::EventData::new_u64(tag),
                epoll::EventFlags::IN,
            )?;
        }
        let outbox = Outbox::new(
            wiring.batches.clone(),
            wiring.spare.clone(),
            backlog_per_level,
        );
        let mut copier = Copier::new(wiring.codec.clone(), outbox);
        copier.duplicates = wiring.may_duplicate.then(Default::default);
        copier.hint = wiring.hint.clone();
        copier.news = wiring.news.as_ref().map(|_| News::default());
        Ok(Self {
            number,
            sources,
            copier,
            poller,
            wiring,
            next_turn: 0,
        })
    }

    /// One for each CPU whose switches are sampled.
    pub fn samplers(&self) -> impl Iterator<Item = &SharedSampler> {
        self.sources.iter().flat_map(|source| &source.sampler)
    }

    pub fn run(mut self) {
        hurry_this_thread();
        let started = now();
        let mut ready = Vec::with_capacity(self.sources.len() + 1);
        let (mut had_news, mut brisk_until) = (false, 0);
        while !ready
            .iter()
            .any(|event: &epoll::Event| event.data.u64() == STOP)
        {
            let time = now();
            self.pass(time, self.copier.outbox.pressure() < Pressure::Stop);
            self.report(time, &mut had_news);
            self.take_turns();
            if std::mem::take(&mut self.copier.saw_urgent) {
                brisk_until = time + BRISK_FOR;
            }
            let slowest = if time < brisk_until {
                BRISK_TICK
            } else {
                SLOW_TICK
            };
            // Early on the pace is quick, so that a short program's deep stack is noticed in time.
            let tick = if self.is_in_a_hurry() {
                // At random, so that the turns do not fall into step with a program's timer.
                FAST_TICK / 2 + RandomState::new().hash_one(()) % FAST_TICK
            } else {
                ((time - started) / 2).clamp(FAST_TICK, slowest)
            };
            let timeout = Timespec {
                tv_sec: 0,
                tv_nsec: tick as _,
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
        // A loss at the very end has no record after it to bring the news.
        for Source { lane, .. } in &mut self.sources {
            self.wiring.ask_for_losses(&mut self.copier, lane);
            self.copier.tell_of_drops(lane);
        }
        self.report(time, &mut had_news);
        self.copier.outbox.close((self.number, u64::MAX));
    }

    /// Whether a backlog is waiting, or some wait may have no stack unless it is caught in the act.
    fn is_in_a_hurry(&self) -> bool {
        let misses_switches =
            self.samplers().next().is_none() || self.samplers().any(|it| it.lock().is_storm());
        self.copier.outbox.has_backlog() || self.wiring.news.is_some() && misses_switches
    }

    fn take_turns(&mut self) {
        let begun = now();
        if begun >= self.next_turn {
            self.samplers().for_each(|it| it.lock().next_turn());
            self.next_turn = begun + (now() - begun) * TURNS_SHARE;
        }
    }

    fn pass(&mut self, time: u64, has_room: bool) {
        let mut settled = time.saturating_sub(SETTLE);
        let mut switches = 0;
        for Source {
            ring,
            lane,
            full_at,
            sampler,
        } in &mut self.sources
        {
            let size = ring.size();
            if has_room || lane.kind != Kind::Sideband {
                ring.consume(|first, second| {
                    let is_sideband = lane.kind == Kind::Sideband;
                    let largest = if is_sideband {
                        LARGEST_MAPPING
                    } else {
                        LARGEST_SAMPLE
                    };
                    lane.was_full = first.len() + second.len() + largest > size;
                    *full_at = (is_sideband && lane.was_full).then_some(time);
                    let mut copy =
                        |first: &[u8], second: &[u8]| self.copier.copy(lane, first, second);
                    match sampler {
                        Some(sampler) => sampler.lock().slow.relabel(first, second, copy),
                        None => copy(first, second),
                    }
                });
                // The next record may never come, and until then the gap would pass for waiting.
                if *full_at == Some(time) {
                    self.wiring.ask_for_losses(&mut self.copier, lane);
                }
            } else {
                *full_at = Some(time);
            }
            if full_at.is_some_and(|since| time < since + LOSS_PATIENCE) {
                settled = settled.min(lane.last_time.saturating_sub(1));
            }
            // A CPU's ring of switch records comes just before that of their stacks.
            if lane.kind == Kind::Sideband {
                switches = std::mem::take(&mut lane.switches);
            }
            if let (Some(sampler), Some(news)) = (sampler, &mut self.copier.news) {
                let counts = news.switch_counts.entry(lane.cpu).or_default();
                let mut sampler = sampler.lock();
                let was_storm = sampler.is_storm();
                sampler.observe(switches, counts, ring, time);
                // A sample that woke the drain would lengthen the very wait that it stands for,
                // and then pass for an example of long waits. In a storm the ticks are enough.
                if sampler.is_storm() != was_storm {
                    let mut flags = epoll::EventFlags::empty();
                    flags.set(epoll::EventFlags::IN, was_storm);
                    let _ =
                        epoll::modify(&self.poller, &*ring, epoll::EventData::new_u64(0), flags);
                }
            }
        }
        self.copier.promised = self.copier.promised.max(settled);
        self.copier
            .outbox
            .end_pass((self.number, self.copier.promised));
    }

    fn report(&mut self, time: u64, had_news: &mut bool) {
        if let (Some(news), Some(sender)) = (&mut self.copier.news, &self.wiring.news) {
            // Silence after news is news too: it says that those threads are still waiting.
            let has_news = !news.is_empty();
            if (has_news || *had_news) && !sender.is_full() {
                let _ = sender.try_send(news.take(time));
                *had_news = has_news;
            }
        }
        if self.copier.losses != Losses::default()
            && let Ok(mut total) = self.wiring.losses.lock()
        {
            *total += std::mem::take(&mut self.copier.losses);
        }
    }
}

impl Wiring {
    /// Counts what a ring's events have lost by their own account, which they keep since Linux 6.0.
    fn ask_for_losses(&self, copier: &mut Copier, lane: &mut Lane) {
        let role = match lane.kind {
            Kind::Sideband => Role::Sideband,
            Kind::Samples => Role::Samples,
            Kind::Switches => return,
        };
        let cpu = lane.cpu;
        let own = || {
            self.instances
                .iter()
                .filter(|it| it.role == role && it.cpu == cpu)
        };
        if let Some(first) = own().next() {
            let total = own().map(|it| self.lost_by(it)).sum();
            copier.count_losses(lane, first.event, total, now());
        }
    }

    fn lost_by(&self, instance: &Instance) -> u64 {
        let format = match instance.role {
            Role::Sideband => self.codec.events()[0].attr.read_format - ReadFormat::GROUP,
            _ => self.codec.events()[instance.event].attr.read_format,
        };
        let readers = if format.contains(ReadFormat::GROUP) {
            &instance.fds[..1]
        } else {
            &instance.fds
        };
        let lost = readers.iter().map(|fd| {
            let mut bytes = vec![0; 8 * (1 + 3 * instance.fds.len())];
            let len = rustix::io::read(fd, &mut bytes[..]).unwrap_or(0);
            let words: Vec<u64> = bytes[..len]
                .as_chunks()
                .0
                .iter()
                .map(|&it| u64::from_ne_bytes(it))
                .collect();
            Counters::new(format, words[..].into())
                .iter()
                .map(|counter| counter.lost)
                .sum::<u64>()
        });
        lost.sum()
    }
}
