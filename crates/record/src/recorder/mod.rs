//! A running recording: its threads, and the stream of batches that they make.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{Builder, JoinHandle};

use crossbeam_channel::{Receiver, Sender, bounded};
use prec_format::EventRole;
use rustix::event::{EventfdFlags, eventfd};

use crate::blocked::{BlockedSampler, KernelFrames};
use crate::drain::{Drain, DrainContext, SharedSampler};
use crate::instance::Instance;
use crate::open::{is_alive, running_threads};
use crate::ring::RingKind;
use crate::synthesize::Synthesizer;
use crate::{Batch, DumpHint, Losses, Opened, Target, now};

/// A drain copies a few gigabytes a second, and this many CPUs give it a few hundred megabytes.
const CPUS_PER_DRAIN: usize = 16;
const BATCHES_PER_DRAIN: usize = 64;

/// The records of a recording, as the drains bring them.
pub struct Batches {
    receiver: Receiver<Batch>,
    free_buffers: Sender<Vec<u8>>,
    /// For each drain, the time up to which it has sent everything.
    progress: Vec<u64>,
}

impl Batches {
    /// Waits for the next batch; `None` once the recording has stopped and all have come.
    pub fn receive(&mut self) -> Option<Batch> {
        let batch = self.receiver.recv().ok()?;
        if let Some((drain, time)) = batch.progress {
            self.progress[drain] = time;
        }
        Some(batch)
    }

    /// Every record up to this time has been received.
    pub fn complete_until(&self) -> u64 {
        self.progress.iter().copied().min().unwrap_or(u64::MAX)
    }

    /// Gives an emptied buffer back, so that the drains need not allocate.
    pub fn recycle(&self, buffer: Vec<u8>) {
        let _ = self.free_buffers.try_send(buffer);
    }
}

/// A recording in progress. Dropping it stops the events.
pub struct Recorder {
    target: Target,
    instances: Arc<Vec<Instance>>,
    samplers: Vec<SharedSampler>,
    /// Locked while events are switched, so that a resume cannot overtake the stop.
    is_stopped: Mutex<bool>,
    losses: Arc<Mutex<Losses>>,
    stop: Arc<OwnedFd>,
    threads: Vec<JoinHandle<()>>,
    started_at: u64,
}

impl Recorder {
    /// Starts the threads and enables the events; those of a command wait for its exec.
    pub fn start(opened: Opened, hint: Option<DumpHint>) -> io::Result<(Self, Batches)> {
        let codec = Arc::new(opened.codec().clone());
        let roles: Arc<[EventRole]> = opened.roles().into();
        let Opened {
            target,
            mut rings,
            instances,
            may_duplicate,
            bpf,
            hooks,
            per_thread_event,
            ..
        } = opened;
        let blocked = roles.iter().position(|&it| it == EventRole::BlockedThreads);
        let waits = blocked.map(|event| (event, KernelFrames::load()));
        let drains = rings.len().div_ceil(CPUS_PER_DRAIN);
        let (batches, receiver) = bounded(drains * BATCHES_PER_DRAIN);
        let (recycle, free_buffers) = bounded(drains * BATCHES_PER_DRAIN / 2);
        let (activity, activity_receiver) = bounded(drains * BATCHES_PER_DRAIN);
        let mut recorder = Self {
            target,
            instances: Arc::new(instances),
            samplers: Vec::new(),
            is_stopped: Mutex::new(false),
            losses: Arc::default(),
            stop: Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?),
            threads: Vec::new(),
            started_at: 0,
        };
        let context = DrainContext {
            codec,
            roles,
            per_thread_event,
            instances: recorder.instances.clone(),
            batches,
            free_buffers,
            activity: waits.as_ref().map(|_| activity),
            hint,
            losses: recorder.losses.clone(),
            stop: recorder.stop.clone(),
            may_duplicate,
            bpf,
            hooks,
        };
        for number in 0..drains {
            let share = rings.drain(..rings.len() / (drains - number)).collect();
            let drain = Drain::new(number, share, context.clone())?;
            recorder.samplers.extend(drain.samplers().cloned());
            recorder.threads.push(
                Builder::new()
                    .name("prec-drain".into())
                    .spawn(move || drain.run())?,
            );
        }
        if !matches!(recorder.target, Target::Command(_)) {
            // Mappings first, so that no sample lacks them.
            let (sideband, others): (Vec<_>, Vec<_>) = recorder
                .instances
                .iter()
                .partition(|it| it.ring == RingKind::Sideband);
            sideband
                .into_iter()
                .chain(others)
                .try_for_each(|it| it.fds[0].set_enabled(true))?;
        }
        recorder.started_at = now();
        if let Some((event, kernel)) = waits {
            let sampler = BlockedSampler::new(
                context.codec,
                event,
                kernel,
                context.hooks,
                context.batches,
                context.losses,
            );
            let present = running_threads(&recorder.target);
            let run = move || sampler.run(present, &activity_receiver);
            recorder
                .threads
                .push(Builder::new().name("prec-blocked".into()).spawn(run)?);
        }
        Ok((
            recorder,
            Batches {
                receiver,
                free_buffers: recycle,
                progress: vec![0; drains],
            },
        ))
    }

    /// When the events were enabled.
    pub fn started_at(&self) -> u64 {
        self.started_at
    }

    /// Synthesizes the records of the target's processes. Called after the start, it misses no change.
    pub fn describe(&self, synthesizer: &mut Synthesizer<'_>) -> io::Result<()> {
        if matches!(self.target, Target::System) {
            return synthesizer.all().map(drop);
        }
        let mut pids: Vec<u32> = running_threads(&self.target)
            .into_iter()
            .map(|(pid, _)| pid)
            .collect();
        pids.dedup();
        for pid in pids {
            // One that has just exited needs no records.
            let _ = synthesizer.process(pid);
        }
        Ok(())
    }

    /// False once all the processes and threads that were attached to have exited.
    pub fn has_targets(&self) -> bool {
        is_alive(&self.target)
    }

    /// The losses so far.
    pub fn losses(&self) -> Losses {
        self.losses.lock().map(|losses| *losses).unwrap_or_default()
    }

    /// The threads that the events follow now, sorted. `None` if they follow every thread that is
    /// on record until it exits.
    pub fn recorded_threads(&self) -> Option<Vec<u32>> {
        let is_limited = match &self.target {
            Target::Running { pids, .. } => pids.is_empty(),
            target => matches!(target, Target::Cgroups(_)),
        };
        let threads = is_limited.then(|| running_threads(&self.target))?;
        let mut tids: Vec<u32> = threads.into_iter().map(|(_, tid)| tid).collect();
        tids.sort_unstable();
        Some(tids)
    }

    /// Pauses or resumes the events that take samples, including stacks at switches. Mapping, task
    /// and switch records go on, and so does the reading of blocked threads. After
    /// [`stop`](Self::stop) it does nothing.
    ///
    /// The kernel enables a command's events at its exec, so call this only after that.
    pub fn set_paused(&self, paused: bool) {
        let is_stopped = self
            .is_stopped
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match (*is_stopped, paused) {
            (true, _) => {}
            (false, true) => self.disable_sampling(),
            (false, false) => self.enable_sampling(),
        }
    }

    fn disable_sampling(&self) {
        // First, so that no drain enables an event again.
        self.samplers.iter().for_each(|it| it.set_paused(true));
        for instance in self
            .instances
            .iter()
            .filter(|it| it.ring != RingKind::Sideband)
        {
            // An event whose CPU went offline is as good as disabled.
            let _ = instance.fds[0].set_enabled(false);
        }
    }

    fn enable_sampling(&self) {
        self.samplers.iter().for_each(|it| it.set_paused(false));
        for instance in self
            .instances
            .iter()
            .filter(|it| it.ring == RingKind::Samples)
        {
            let _ = instance.fds[0].set_enabled(true);
        }
    }

    /// Ends the sampling and tells `stopped` the time, before the batches can end. The drains go
    /// on until the rings are empty.
    pub fn stop(&self, stopped: impl FnOnce(u64)) {
        let mut is_stopped = self
            .is_stopped
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        *is_stopped = true;
        // This can take long, so switches stay on record: a thread would seem to wait meanwhile.
        self.disable_sampling();
        drop(is_stopped);
        stopped(now());
        let _ = rustix::io::write(&self.stop, &1_u64.to_ne_bytes());
    }

    /// After [`stop`](Self::stop), waits until every batch was received or its receiver dropped.
    pub fn finish(mut self) -> Losses {
        for thread in self.threads.drain(..) {
            if let Err(panic) = thread.join() {
                std::panic::resume_unwind(panic);
            }
        }
        self.losses()
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if !self.threads.is_empty() {
            self.stop(drop);
        }
    }
}

#[cfg(test)]
mod tests;
