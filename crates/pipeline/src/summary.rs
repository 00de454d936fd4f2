//! What a pipeline counted.

use std::path::PathBuf;

use prec_format::{BuildIdEntry, StackEnd, StackNote, Words, context};

/// An amount, of samples or nanoseconds, split by how its stacks end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    by_end: [u64; 16],
    inferred: u64,
}

impl Tally {
    pub(crate) fn add(&mut self, note: StackNote, amount: u64) {
        let slot = &mut self.by_end[note.end as usize];
        *slot = slot.saturating_add(amount);
        if note.inferred && note.end == StackEnd::Root {
            self.inferred = self.inferred.saturating_add(amount);
        }
    }

    /// The amount whose stacks end for this reason.
    pub fn ending(&self, end: StackEnd) -> u64 {
        self.by_end[end as usize]
    }

    /// The part of the whole stacks in which some frame was inferred.
    pub fn inferred(&self) -> u64 {
        self.inferred
    }

    /// The amount that has, or should have had, a user stack.
    pub fn user_stacks(&self) -> u64 {
        let ends = StackEnd::ALL
            .iter()
            .filter(|&&end| end != StackEnd::NoUserStack);
        ends.fold(0, |sum, &end| sum.saturating_add(self.ending(end)))
    }
}

/// Time off the CPU, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WaitTotals {
    /// The number of waits.
    pub count: u64,
    /// Time that threads were blocked, or runnable after that.
    pub blocked: u64,
    /// The part of it between a wake-up and getting a CPU.
    pub runnable: u64,
    /// The part of it in waits whose wake-up is on record.
    pub woken: u64,
    /// The part of it in waits that nothing woke before the recording ended.
    pub unfinished: u64,
    /// Time that threads could have run.
    pub preempted: u64,
    /// The part of both that was shared out among stacks by sampling.
    pub estimated: u64,
    /// Both, by how their stacks end.
    pub stacks: Tally,
    /// Waits that were left out, because the record of their start or end was lost.
    pub dropped: u64,
}

/// A binary that stacks ended in because it could not be used.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MissingBinary {
    /// Its recorded path.
    pub path: PathBuf,
    /// Why it could not be used.
    pub reason: String,
    /// The samples whose stacks it cut.
    pub samples: u64,
}

/// What went through a pipeline.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// Samples, apart from those that the pipeline made for waits and wake-ups.
    pub samples: u64,
    /// Those of them that came with a stack dump and were unwound.
    pub stacks: Tally,
    /// Those of them whose stack was continued with memory from another moment.
    pub joined: u64,
    /// Those of them that keep their dump.
    pub dumps_kept: u64,
    /// The most frames in one chain, kernel and user together.
    pub longest_chain: usize,
    /// The times of the first and the last sample.
    pub sample_times: Option<(u64, u64)>,
    /// Time off the CPU.
    pub waits: WaitTotals,
    /// Sentences on the frames of language runtimes that are missing, and why.
    pub notes: Vec<String>,
    /// Processes whose mappings were read again because records of them were missing.
    pub recovered: u64,
    /// Records that could not be decoded or encoded, and were dropped.
    pub malformed: u64,
    /// The binaries that cut stacks, those that cut the most first.
    pub missing: Vec<MissingBinary>,
    /// The build ids of the binaries that samples touched. Only when recording.
    pub build_ids: Vec<BuildIdEntry>,
    /// Binaries that were copied to the build-id cache, because their paths no longer lead to them.
    /// The owner of the cache writer fills this in.
    pub copied: u64,
    /// What could not be copied there, and why.
    pub copy_failures: Vec<String>,
}

impl Summary {
    pub(crate) fn saw_chain(&mut self, chain: Words<'_>) {
        if chain.len() > self.longest_chain {
            let frames = chain.iter().filter(|&it| !context::is_marker(it)).count();
            self.longest_chain = self.longest_chain.max(frames);
        }
    }

    pub(crate) fn saw_sample_at(&mut self, time: u64) {
        let (first, last) = self.sample_times.get_or_insert((time, time));
        (*first, *last) = (time.min(*first), time.max(*last));
    }
}
