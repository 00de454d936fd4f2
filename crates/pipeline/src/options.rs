//! How a pipeline works.

#![allow(
    deprecated,
    reason = "the old ways to set it up are defined and honoured here"
)]

use std::num::NonZeroUsize;
use std::sync::Arc;

use prec_format::EventRole;
use prec_runtimes::python::Capturer;
use prec_symbols::{Cache, CacheWriter, Finder};

use crate::{Live, StackWatcher};

/// How a pipeline works.
#[non_exhaustive]
pub struct Options {
    /// Finds the binaries.
    pub finder: Finder,
    /// The most threads to unwind on. The output is the same for any number.
    pub threads: NonZeroUsize,
    /// Whether to turn dumps into chains, or else to pass them on.
    pub unwind: bool,
    /// Set while recording.
    pub recording: Option<Recording>,
}

impl Options {
    /// Unwinds, on as many threads as there are CPUs.
    pub fn new(finder: Finder) -> Self {
        let threads = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
        Self {
            finder,
            threads,
            unwind: true,
            recording: None,
        }
    }
}

/// What a pipeline needs and does only while recording.
#[non_exhaustive]
pub struct Recording {
    /// The running system.
    pub live: Arc<dyn Live>,
    /// Continues stacks beyond their dumps.
    pub watcher: Option<StackWatcher>,
    /// Is told of the binaries and JIT files that a later report would not find at their paths.
    pub cache_writer: Option<CacheWriter>,
    /// The role of each event of the input. With [`EventRole::BlockedThreads`] among them, the
    /// pipeline makes waits, as samples of an `offcpu-time` event.
    ///
    /// The kernel reports a loss when it is over. So that no wait is stretched across it, the input
    /// marks its start too, with a LOST record whose count is 0.
    pub roles: Vec<EventRole>,
    /// The text of tracefs that describes the events of [`EventRole::Scheduler`]. With those the
    /// pipeline also makes wake-ups. THROTTLE and UNTHROTTLE records of theirs mark when a CPU
    /// gives none.
    pub scheduler_formats: String,
    /// Whether the records' thread ids are those of another pid namespace than the initial one.
    pub is_in_pid_namespace: bool,
    /// When recording began for threads that already ran, to which their waits are clipped.
    pub attached_at: Option<u64>,
    /// Whether to add the frames of language runtimes.
    pub runtimes: bool,
    /// Is told of the Python interpreters whose frames must be read at each sample.
    #[doc(hidden)]
    pub capturer: Option<Arc<dyn Capturer>>,
    /// Stands for a [`CacheWriter`] that the pipeline waits for when it finishes.
    #[deprecated(note = "set `cache_writer`")]
    pub cache: Option<Cache>,
    /// Stands for the roles of the events that bring the stacks of waits.
    #[deprecated(note = "set `roles`")]
    pub waits: Option<WaitEvents>,
}

impl Recording {
    /// With none of the optional parts.
    pub fn new(live: Arc<dyn Live>) -> Self {
        Self {
            live,
            watcher: None,
            cache_writer: None,
            roles: Vec::new(),
            scheduler_formats: String::new(),
            is_in_pid_namespace: false,
            attached_at: None,
            runtimes: false,
            capturer: None,
            cache: None,
            waits: None,
        }
    }

    /// Turns the deprecated fields into the others, for an input of that many `events`. Returns the
    /// cache writer if it was made here, since nobody else can wait for it.
    pub(crate) fn upgrade(&mut self, events: usize) -> Option<CacheWriter> {
        if let Some(waits) = self.waits.take() {
            self.roles = (0..events).map(|event| waits.role(event)).collect();
        }
        let writer = CacheWriter::new(self.cache.take()?);
        Some(self.cache_writer.insert(writer).clone())
    }
}

/// The events that bring the stacks of waiting threads, by their index. They come after all others.
#[deprecated(note = "set `Recording::roles`")]
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct WaitEvents {
    /// That of [`EventRole::EverySwitch`].
    pub every_switch: usize,
    /// The first of [`EventRole::SomeSwitches`].
    pub some_switches: usize,
    /// That of [`EventRole::BlockedThreads`].
    pub blocked: usize,
}

impl WaitEvents {
    /// From the three indexes.
    pub const fn new(every_switch: usize, some_switches: usize, blocked: usize) -> Self {
        Self {
            every_switch,
            some_switches,
            blocked,
        }
    }

    fn role(self, event: usize) -> EventRole {
        match event {
            _ if event == self.blocked => EventRole::BlockedThreads,
            _ if event == self.every_switch => EventRole::EverySwitch,
            _ if event >= self.every_switch.min(self.some_switches).min(self.blocked) => {
                EventRole::SomeSwitches
            }
            _ => EventRole::Sampling,
        }
    }
}
