//! The three passes over each run of records: follow the tasks, unwind, write.
//!
//! Only the middle one spreads over threads. It can, because the first leaves every sample with
//! the address space of its own moment.

mod chain;
mod follow;
#[cfg(test)]
mod tests;
mod write;

use std::num::NonZeroUsize;
use std::sync::Arc;

use prec_format::{
    Attr, AttrFlags, Codec, CounterTotals, Event, Feature, Features, SampleType, SortedRecords,
};
use prec_symbols::{Cache, Finder, JitKeeper};

use crate::binaries::Binaries;
use crate::deep::DeepStacks;
use crate::offcpu::OffCpu;
use crate::registers::Machine;
use crate::workers::{Context, Workers};
use crate::{Live, StackWatcher, Summary, WaitEvents};
use follow::Follower;
use write::Output;

const DUMP: SampleType = SampleType::REGS_USER.union(SampleType::STACK_USER);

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
    /// Gets copies of binaries whose paths will not serve later.
    pub cache: Option<Cache>,
    /// The input's events for `offcpu-time`.
    pub waits: Option<WaitEvents>,
    /// When recording began for threads that already ran, to which their waits are clipped.
    pub attached_at: Option<u64>,
}

impl Recording {
    /// With none of the optional parts.
    pub fn new(live: Arc<dyn Live>) -> Self {
        Self {
            live,
            watcher: None,
            cache: None,
            waits: None,
            attached_at: None,
        }
    }
}

/// Takes records in time order, and gives them back with chains in place of dumps.
pub struct Pipeline {
    input: Codec,
    /// `None` if dumps are to be passed on.
    machine: Option<Machine>,
    live: Option<Arc<dyn Live>>,
    follower: Follower,
    workers: Workers,
    output: Output,
}

impl Pipeline {
    /// A pipeline for records of `input`, whose `features` tell the architecture and build ids.
    pub fn new(input: &Codec, features: &Features, options: Options) -> Self {
        let arch = features
            .text(Feature::ARCH)
            .unwrap_or_else(|| std::env::consts::ARCH.into());
        let machine = Machine::named(&arch, input.byte_order()).filter(|_| options.unwind);
        let recording = options.recording;
        let waits = recording.as_ref().and_then(|it| it.waits);
        let cache = recording.as_ref().and_then(|it| it.cache.clone());

        let mut events = input.events().to_vec();
        if let Some(waits) = waits {
            events.truncate(waits.first());
            events.push(waits.output_event(input.events()));
        }
        if machine.is_some() {
            events
                .iter_mut()
                .filter(|event| has_dump(event))
                .for_each(|event| drop_dump(&mut event.attr));
        }
        let reads_counters = events
            .iter()
            .any(|event| event.attr.sample_type.contains(SampleType::READ));
        let totals =
            (recording.is_some() || reads_counters).then(|| CounterTotals::new(&mut events));

        let live = recording.as_ref().map(|it| it.live.clone());
        let mut binaries = Binaries::new(options.finder, features, live, cache.clone());
        features
            .build_ids()
            .for_each(|entry| binaries.declare(&entry));
        let off_cpu = recording
            .as_ref()
            .and_then(|it| Some(OffCpu::new(it.waits?, it.live.clone(), it.attached_at)));
        let has_switches = |it: &Event| it.attr.flags.contains(AttrFlags::CONTEXT_SWITCH);
        let deep = recording
            .as_ref()
            .and_then(|it| it.watcher.clone())
            .map(|it| DeepStacks::new(it, input.events().iter().any(has_switches)));
        Self {
            input: input.clone(),
            machine,
            live: recording.map(|it| it.live),
            follower: Follower::new(binaries, cache.map(JitKeeper::new), off_cpu.is_some()),
            workers: Workers::new(options.threads.get()),
            output: Output::new(
                Codec::new(input.byte_order(), &events),
                totals,
                off_cpu,
                deep,
            ),
        }
    }

    /// The events and layout of the records that come out.
    pub fn codec(&self) -> &Codec {
        &self.output.codec
    }

    /// Processes records, and returns those that come out, back to back.
    pub fn process(&mut self, due: SortedRecords<'_>) -> &[u8] {
        let live = self.live.as_deref();
        let context = self.machine.map(|machine| Context { machine, live });
        let plan = self.follower.plan(
            &self.input,
            due,
            context.is_some(),
            live,
            &mut self.output.summary,
        );
        if let Some(context) = context {
            self.workers.run(context, &self.input, due, &mut plan.jobs);
        }
        self.output
            .write(&self.input, due, plan, &self.workers, context);
        self.follower.review();
        &self.output.bytes
    }

    /// The counts so far, without those about binaries.
    pub fn progress(&self) -> &Summary {
        &self.output.summary
    }

    /// Ends the recording at `time`. Returns the last records, and the counts.
    pub fn finish(self, time: u64) -> (Vec<u8>, Summary) {
        let (bytes, mut summary) = self.output.finish(time);
        self.follower.finish(&mut summary);
        (bytes, summary)
    }
}

fn has_dump(event: &Event) -> bool {
    event.attr.sample_type.contains(DUMP)
}

/// perf appends its own unwinding to the chain of any sample that still has a dump.
fn drop_dump(attr: &mut Attr) {
    attr.sample_type = (attr.sample_type - DUMP) | SampleType::CALLCHAIN;
    attr.flags -= AttrFlags::EXCLUDE_CALLCHAIN_USER;
    (attr.sample_regs_user, attr.sample_stack_user) = (0, 0);
}
