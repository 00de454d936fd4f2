//! Enabling and disabling the events.
//!
//! The kernel reads an event's state for a new thread before it adds that thread's copy to the
//! event's list. A change in between misses the copy, and all that the thread goes on to start.
//! So a change is repeated a few times. Each pass misses only a thread that is cloning just then.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::Builder;
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};

use crate::drain::SharedSampler;
use crate::instance::Instance;
use crate::ring::RingKind;

/// The waits between passes, in milliseconds. They grow, since a clone can be preempted for long.
const REPEAT_AFTER: [u64; 6] = [0, 1, 4, 16, 64, 256];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Sampling,
    Paused,
    Stopped,
}

struct Events {
    instances: Arc<Vec<Instance>>,
    samplers: Vec<SharedSampler>,
    /// Locked during a pass, so that a resume cannot overtake the stop.
    state: Mutex<State>,
}

pub(super) struct Control {
    events: Arc<Events>,
    /// To the thread that repeats changes. `None` if no event is inherited.
    changed: Option<Sender<()>>,
}

impl Control {
    pub fn new(
        instances: Arc<Vec<Instance>>,
        samplers: Vec<SharedSampler>,
        is_inherited: bool,
    ) -> io::Result<Self> {
        let events = Arc::new(Events {
            instances,
            samplers,
            state: Mutex::new(State::Sampling),
        });
        let (changed, changes) = bounded(1);
        if is_inherited {
            let events = events.clone();
            let repeat = move || events.repeat(&changes);
            Builder::new().name("prec-enable".into()).spawn(repeat)?;
        }
        Ok(Self {
            events,
            changed: is_inherited.then_some(changed),
        })
    }

    /// Enables the events of a target that already runs.
    pub fn attach(&self) -> io::Result<()> {
        // Mappings first, so that no sample lacks them.
        let (sideband, others): (Vec<_>, Vec<_>) =
            (self.events.instances.iter()).partition(|it| it.ring == RingKind::Sideband);
        (sideband.into_iter().chain(others)).try_for_each(|it| it.fds[0].set_enabled(true))?;
        self.repeat();
        Ok(())
    }

    /// Does nothing once the events are stopped.
    pub fn set(&self, new: State) {
        let mut state = self.events.state();
        if *state != State::Stopped {
            *state = new;
            self.events.apply(new);
            self.repeat();
        }
    }

    fn repeat(&self) {
        if let Some(changed) = &self.changed {
            // If the channel is full, the passes are yet to begin.
            let _ = changed.try_send(());
        }
    }
}

impl Events {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs until the events are stopped or the [`Control`] is dropped.
    fn repeat(&self, changes: &Receiver<()>) {
        crate::raise_priority();
        let mut passes = REPEAT_AFTER.len();
        loop {
            let change = match REPEAT_AFTER.get(passes) {
                Some(&wait) => changes.recv_timeout(Duration::from_millis(wait)),
                None => changes.recv().map_err(Into::into),
            };
            let state = self.state();
            match change {
                _ if *state == State::Stopped => return,
                Ok(()) => passes = 0,
                Err(RecvTimeoutError::Timeout) => {
                    self.set_rings(|ring| ring == RingKind::Sideband, true);
                    self.apply(*state);
                    passes += 1;
                }
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    /// Mapping, task and switch records go on in any state. A stop can take long, and a thread
    /// would seem to wait meanwhile.
    fn apply(&self, state: State) {
        let is_paused = state != State::Sampling;
        // First, so that no drain enables an event again.
        self.samplers.iter().for_each(|it| it.set_paused(is_paused));
        match is_paused {
            true => self.set_rings(|ring| ring != RingKind::Sideband, false),
            false => self.set_rings(|ring| ring == RingKind::Samples, true),
        }
    }

    fn set_rings(&self, is_chosen: impl Fn(RingKind) -> bool, enabled: bool) {
        for instance in self.instances.iter().filter(|it| is_chosen(it.ring)) {
            // An event whose CPU went offline is as good as disabled.
            let _ = instance.fds[0].set_enabled(enabled);
        }
    }
}
