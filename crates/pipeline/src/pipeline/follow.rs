//! The first pass: apply task and mapping records, and note what each record will need.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use prec_format::{
    Codec, Mmap, RawRecords, Record, Sample, SortedRecords, StackExtension, Trailer, misc,
};
use prec_symbols::CacheWriter;
use prec_util::time::Timestamp;
use rustc_hash::{FxHashMap, FxHashSet};

use super::moved::{self, Schedule, may_be_copy};
use crate::binaries::{Backing, Binaries};
use crate::events::has_dump;
use crate::mapped::{is_anonymous, is_jitdump};
use crate::runtimes::Runtimes;
use crate::scheduler::Decoder;
use crate::tasks::range_of;
use crate::walk::{Job, Outcome};
use crate::{Live, Summary, Tasks};

/// Records were written long ago and by another CPU, so the fields before a dump are fetched early.
const RECORDS_AHEAD: usize = 4;
const SAMPLE_HEAD: usize = 384;
const SWEEP_INTERVAL: Duration = Duration::from_secs(2);
/// A process is read again from /proc no more often than this.
const RECOVERY_INTERVAL: Duration = Duration::from_millis(500);

/// What the last pass does about a record, other than to copy or unwind it.
pub(super) enum Step {
    /// Give out these of the plan's bytes first: what /proc said about the sample's process.
    Insert(Range<usize>),
    /// Give out these of the plan's bytes afterwards: the file whose code a mapping holds.
    Append(Range<usize>),
    /// Give out these of the plan's bytes instead.
    Replace(Range<usize>),
    /// Code of this process is about to go away.
    Unmap { pid: i32, range: Range<u64> },
    /// The switch is of a thread that has exited.
    Exited,
}

#[derive(Default)]
pub(super) struct Plan {
    pub jobs: Vec<Job>,
    /// By the index of the record, ascending.
    pub steps: Vec<(usize, Step)>,
    pub bytes: Vec<u8>,
    /// Processes that ran code in no known mapping.
    pub unmapped_pids: Vec<i32>,
}

/// When a process was last read from /proc.
#[derive(Clone, Copy)]
struct Recovery {
    /// The time of the sample that caused it.
    asked: u64,
    /// Samples before this time rest on mappings that were seen only later.
    inferred_until: u64,
}

pub(super) struct Follower {
    tasks: Tasks<Backing>,
    binaries: Binaries,
    /// `None` unless their frames are wanted.
    runtimes: Option<Runtimes>,
    cache_writer: Option<CacheWriter>,
    follows_switches: bool,
    pub scheduler: Decoder,
    plan: Plan,
    /// Processes with samples that were not unwound, any of whose binaries may be needed later.
    sampled: FxHashSet<i32>,
    /// Processes whose mappings may be incomplete.
    stale: FxHashSet<i32>,
    recoveries: FxHashMap<i32, Recovery>,
    /// For processes that may have moved code.
    schedules: FxHashMap<i32, Schedule>,
    lost_at: u64,
    /// Processes that lack no mapping for the last loss of records: since then they have called
    /// exec, been read from /proc, or been forked from such a process.
    complete: FxHashSet<i32>,
    /// The thread, time and place of the extensions whose sample is yet to come.
    extensions: Vec<(i32, u64, usize)>,
    now: u64,
    next_sweep: u64,
}

impl Follower {
    pub fn new(
        binaries: Binaries,
        runtimes: Option<Runtimes>,
        cache_writer: Option<CacheWriter>,
        follows_switches: bool,
    ) -> Self {
        Self {
            tasks: Tasks::default(),
            binaries,
            runtimes,
            cache_writer,
            follows_switches,
            scheduler: Decoder::default(),
            plan: Plan::default(),
            sampled: FxHashSet::default(),
            stale: FxHashSet::default(),
            recoveries: FxHashMap::default(),
            schedules: FxHashMap::default(),
            lost_at: 0,
            complete: FxHashSet::default(),
            extensions: Vec::new(),
            now: 0,
            next_sweep: 0,
        }
    }

    pub fn binaries(&mut self) -> &mut Binaries {
        &mut self.binaries
    }

    /// Forgets that binaries were sampled, unless a running process maps them. Those may be in the
    /// stack of an open wait, or in a walker's cache, and so be used without another look.
    pub fn forget_unmapped(&mut self) {
        let pids: FxHashSet<_> = self.tasks.threads().map(|(pid, _)| pid).collect();
        let mappings = pids.into_iter().flat_map(|pid| self.tasks.mappings(pid));
        (self.binaries).forget_samples_except(mappings.filter_map(|it| it.backing.as_ref()));
    }

    pub fn plan(
        &mut self,
        codec: &Codec,
        records: SortedRecords<'_>,
        unwinds: bool,
        live: Option<&dyn Live>,
        summary: &mut Summary,
    ) -> &mut Plan {
        for (index, (time, raw)) in records.iter().enumerate() {
            self.now = self.now.max(time);
            if raw.kind.is_switch() && !self.follows_switches {
                continue;
            }
            records.prefetch(index + RECORDS_AHEAD, SAMPLE_HEAD);
            match codec.decode(raw) {
                // These come from any task on the machine, and bring none into the recording.
                Ok(Record::Sample(sample)) if self.scheduler.covers(&sample) => {
                    let is_known = |tid| self.tasks.has_exited(tid).is_some();
                    if has_dump(&codec.events()[sample.event])
                        && self.scheduler.wants_stack(&sample, is_known)
                    {
                        match unwinds {
                            true => self.add_job(&sample, index),
                            false => self.mark_sampled(sample.pid),
                        }
                    }
                }
                Ok(Record::Sample(sample)) => {
                    if let Some(live) = live {
                        summary.recovered += u64::from(self.recover(codec, live, &sample, index));
                        let (pid, tid, cpu) = (sample.pid, sample.tid, sample.cpu);
                        let at = Trailer {
                            pid,
                            tid,
                            time,
                            cpu,
                            ..Trailer::default()
                        };
                        self.restore_moved_code(codec, live, at, true, index);
                    }
                    if unwinds && has_dump(&codec.events()[sample.event]) {
                        self.add_job(&sample, index);
                    } else if live.is_some() {
                        self.mark_sampled(sample.pid);
                    }
                }
                Ok(Record::Switch(switch)) => {
                    if self.tasks.has_exited(switch.trailer.tid) == Some(true) {
                        self.plan.steps.push((index, Step::Exited));
                    }
                }
                Ok(Record::Mmap(mmap)) => {
                    let first = self.plan.bytes.len();
                    if self.mmap(codec, mmap, live.is_some(), index) {
                        self.plan
                            .steps
                            .push((index, Step::Replace(first..self.plan.bytes.len())));
                    }
                    if let Some(live) = live {
                        let at = Trailer {
                            pid: mmap.pid,
                            tid: mmap.tid,
                            ..mmap.trailer
                        };
                        self.restore_moved_code(codec, live, at, false, index);
                    }
                }
                Ok(Record::Lost(_)) => {
                    self.lost_at = time;
                    self.complete.clear();
                }
                Ok(Record::Other(other))
                    if other.kind == StackExtension::KIND && live.is_some() =>
                {
                    self.extensions
                        .extend(other.trailer.map(|it| (it.tid, time, index)));
                    if let (Some(runtimes), Some(trailer)) = (&self.runtimes, other.trailer) {
                        runtimes.learn(trailer.pid, &Record::Other(other));
                    }
                    self.plan.steps.push((index, Step::Replace(0..0)));
                }
                Ok(Record::BuildId(entry)) => self.binaries.declare(&entry),
                Ok(record) => self.task(&record, index),
                Err(_) => {}
            }
        }
        &mut self.plan
    }

    fn add_job(&mut self, sample: &Sample<'_>, index: usize) {
        let recovery = self.recoveries.get(&sample.pid);
        let mut space = self.tasks.space(sample.pid).cloned().unwrap_or_default();
        self.binaries.renew_if_overwritten(&mut space);
        self.extensions.retain(|&(_, time, _)| time >= sample.time);
        let own = self
            .extensions
            .extract_if(.., |it| (it.0, it.1) == (sample.tid, sample.time));
        self.plan.jobs.push(Job {
            index,
            extensions: own.map(|(.., index)| index).collect(),
            space,
            runtimes: self.runtimes.as_ref().and_then(|it| it.of(sample.pid)),
            has_exited: sample.stack_user.is_empty()
                && self.tasks.has_exited(sample.tid) == Some(true),
            space_is_inferred: recovery.is_some_and(|it| sample.time < it.inferred_until)
                || (self.schedules.get(&sample.pid))
                    .is_some_and(|it| sample.time < it.inferred_until),
            outcome: Outcome::default(),
        });
    }

    fn mark_sampled(&mut self, pid: i32) {
        if let Some(space) = self.tasks.space(pid)
            && self.sampled.insert(pid)
        {
            space
                .mappings()
                .flat_map(|it| &it.backing)
                .for_each(|it| it.mark_sampled());
        }
    }

    fn task(&mut self, record: &Record<'_>, index: usize) {
        self.tasks.apply(record, |_| None);
        if let Some(runtimes) = &mut self.runtimes {
            runtimes.task(record);
        }
        let renewed = match record {
            Record::Comm(comm) if comm.is_exec() => {
                self.plan.steps.push((
                    index,
                    Step::Unmap {
                        pid: comm.pid,
                        range: 0..u64::MAX,
                    },
                ));
                comm.pid
            }
            Record::Fork(task) if task.pid == task.tid => task.pid,
            Record::Exit(task) if !self.tasks.is_alive(task.pid) => {
                if let Some(writer) = &self.cache_writer {
                    writer.exited(task.pid as u32);
                }
                task.pid
            }
            _ => return,
        };
        let is_complete = match record {
            Record::Comm(_) => true,
            Record::Fork(task) => self.complete.contains(&task.ppid),
            _ => false,
        };
        match is_complete && self.lost_at > 0 {
            true => self.complete.insert(renewed),
            false => self.complete.remove(&renewed),
        };
        self.sampled.remove(&renewed);
        self.stale.remove(&renewed);
        self.recoveries.remove(&renewed);
        self.schedules.remove(&renewed);
        if let Record::Fork(task) = record
            && task.misc & misc::FORK_EXEC == 0
            && let Some(parent) = self.schedules.get(&task.ppid)
        {
            self.schedules.insert(renewed, parent.inherited());
        }
    }

    /// Applies a mapping. Returns true if a better form of its record was added to the plan's bytes.
    fn mmap(&mut self, codec: &Codec, mmap: Mmap<'_>, is_live: bool, index: usize) -> bool {
        let space = self.tasks.space(mmap.pid);
        if self.follows_switches
            && space
                .and_then(|it| it.overlapping(&range_of(&mmap)))
                .is_some_and(|it| it.backing.is_some())
        {
            self.plan.steps.push((
                index,
                Step::Unmap {
                    pid: mmap.pid,
                    range: range_of(&mmap),
                },
            ));
        }
        let covers_file = is_live
            && space.is_some_and(|it| {
                moved::overlapping(it, &range_of(&mmap)).any(|it| it.backing.is_some())
            });
        let mut backing = None;
        self.tasks.apply(&Record::Mmap(mmap), |mmap| {
            backing = self.binaries.backing(mmap);
            backing.clone()
        });
        if !is_live || mmap.misc & misc::MODE_MASK != misc::USER {
            return false;
        }
        // Memory that is mapped to be written becomes code later.
        if covers_file && may_be_copy(&backing) {
            self.schedules.entry(mmap.pid).or_default().hasten();
        }
        if mmap.is_executable() && may_be_copy(&backing) {
            self.schedules.entry(mmap.pid).or_default().add_suspect();
        }
        if let (Some(runtimes), Some(object)) = (&mut self.runtimes, &backing) {
            runtimes.mapped(&mmap, object);
        }
        let (mut better, pid, dump_copy) = (mmap, mmap.pid as u32, self.jit_dump_copy(&mmap));
        match backing {
            _ if !mmap.is_executable() => better.file = self.binaries.id_of_data(&mmap),
            _ if dump_copy.is_some() => better.path = dump_copy.as_deref().unwrap_or_default(),
            Some(object) if !object.is_generated() => {
                if self.sampled.contains(&mmap.pid) {
                    object.mark_sampled();
                }
                // A path may stand for several builds, and a killed recording has no table of them.
                better.file = object.file_id(mmap.file);
            }
            _ => {
                if let Some(writer) = &self.cache_writer {
                    writer.saw_code(pid);
                }
                // perf looks in perf-PID.map only for some of the names of anonymous memory.
                if !is_anonymous(mmap.path) || mmap.path.starts_with(b"[anon") {
                    (better.path, better.offset) = (b"//anon", mmap.start);
                }
            }
        }
        better != mmap
            && codec
                .encode(&Record::Mmap(better), &mut self.plan.bytes)
                .is_ok()
    }

    /// Puts files back on record where the process has replaced their code with a copy, if it is
    /// time to look. That comes before a sample, and after any other record.
    fn restore_moved_code(
        &mut self,
        codec: &Codec,
        live: &dyn Live,
        at: Trailer,
        is_sample: bool,
        index: usize,
    ) {
        let schedule = self.schedules.get(&at.pid);
        let Some(mut schedule) = schedule.copied().filter(|it| it.is_due(is_sample, live)) else {
            return;
        };
        let space = self.tasks.space(at.pid).cloned().unwrap_or_default();
        let (begun, first) = (live.now(), self.plan.bytes.len());
        let found = moved::find((at.pid, at.tid), &space, &mut self.binaries, live);
        // The file may be known under another id, and would bring its runtime a second time.
        let attached = self.runtimes.take_if(|it| it.of(at.pid).is_some());
        for code in &found.code {
            let copies = moved::overlapping(&space, &code.range).flat_map(|it| &it.backing);
            copies.for_each(|it| it.mark_as_copy());
            let mmap = code.to_mmap(at);
            if !self.mmap(codec, mmap, true, index) {
                // It fails only for a path that no record can hold.
                let _ = codec.encode(&Record::Mmap(mmap), &mut self.plan.bytes);
            }
        }
        self.runtimes = self.runtimes.take().or(attached);
        schedule.checked(begun..live.now(), &found);
        self.schedules.insert(at.pid, schedule);
        let step = if is_sample {
            Step::Insert
        } else {
            Step::Append
        };
        (self.plan.steps).push((index, step(first..self.plan.bytes.len())));
    }

    /// Where the jitdump file of a process in a container will be found later.
    fn jit_dump_copy(&self, mmap: &Mmap<'_>) -> Option<Vec<u8>> {
        let path = (mmap.is_executable() && is_jitdump(mmap.path))
            .then(|| Path::new(OsStr::from_bytes(mmap.path)))?;
        let copy = self
            .cache_writer
            .as_ref()?
            .saw_dump(mmap.pid as u32, path)?;
        Some(copy.into_os_string().into_encoded_bytes())
    }

    /// Reads the sample's process from /proc if records of it may be missing: they were lost, or
    /// it joined the cgroup late, or it moved code with mremap, which leaves no record.
    /// Returns whether that found anything new.
    fn recover(
        &mut self,
        codec: &Codec,
        live: &dyn Live,
        sample: &Sample<'_>,
        index: usize,
    ) -> bool {
        let (pid, time) = (sample.pid, sample.time);
        let last = self.recoveries.get(&pid).copied();
        let is_doubtful = self.lost_at > 0 && !self.complete.contains(&pid)
            || self.stale.contains(&pid)
            || self.tasks.has_exited(sample.tid).is_none();
        if !is_doubtful
            || pid <= 0
            || last.is_some_and(|it| time < it.asked.plus(RECOVERY_INTERVAL))
            || self.tasks.has_exited(sample.tid) == Some(true)
        {
            return false;
        }
        self.stale.remove(&pid);
        if self.lost_at > 0 && self.tasks.is_alive(pid) {
            self.complete.insert(pid);
        }
        let mut synthesized = Vec::new();
        live.describe(pid, time, &mut synthesized);
        let first = self.plan.bytes.len();
        let mut has_new_code = false;
        for raw in RawRecords::new(codec.byte_order(), &synthesized) {
            let Ok(record) = codec.decode(raw) else {
                continue;
            };
            match record {
                Record::Fork(task) if self.tasks.has_exited(task.tid).is_some() => continue,
                Record::Comm(comm) if self.tasks.name(comm.tid) == Some(comm.name) => continue,
                Record::Mmap(mmap) if self.knows(&mmap) => continue,
                Record::Mmap(mmap) => {
                    has_new_code = true;
                    if self.mmap(codec, mmap, true, index) {
                        continue;
                    }
                }
                _ => self.tasks.apply(&record, |_| None),
            }
            self.plan.bytes.extend_from_slice(raw.bytes);
        }
        let inferred_until = if has_new_code {
            live.now()
        } else {
            last.map_or(0, |it| it.inferred_until)
        };
        self.recoveries.insert(
            pid,
            Recovery {
                asked: time,
                inferred_until,
            },
        );
        self.plan
            .steps
            .push((index, Step::Insert(first..self.plan.bytes.len())));
        has_new_code
    }

    fn knows(&self, mmap: &Mmap<'_>) -> bool {
        let (range, space) = (range_of(mmap), self.tasks.space(mmap.pid));
        [range.start, range.end.saturating_sub(1)]
            .into_iter()
            .all(|address| {
                space
                    .and_then(|it| it.find(address))
                    .is_some_and(|known| match &known.backing {
                        None => is_anonymous(mmap.path),
                        Some(object) => {
                            object.is_named(mmap.path)
                                && known.offset.wrapping_sub(known.start)
                                    == mmap.offset.wrapping_sub(mmap.start)
                        }
                    })
            })
    }

    /// Learns from the finished plan, and clears it.
    pub fn finish_run(&mut self) {
        self.plan.jobs.clear();
        self.extensions.clear();
        let pids = self.plan.unmapped_pids.drain(..);
        self.stale
            .extend(pids.filter(|&pid| self.tasks.is_alive(pid)));
        self.plan.steps.clear();
        self.plan.bytes.clear();
        if self.now >= self.next_sweep {
            self.next_sweep = self.now.plus(SWEEP_INTERVAL);
            self.binaries.sweep();
            if let Some(runtimes) = &mut self.runtimes {
                runtimes.sweep(|pid| self.tasks.is_alive(pid));
            }
            let now = self.now;
            self.recoveries.retain(|&pid, it| {
                self.tasks.is_alive(pid) || now < it.asked.plus(RECOVERY_INTERVAL)
            });
            self.schedules
                .retain(|&pid, _| self.tasks.space(pid).is_some());
            self.sampled.retain(|&pid| self.tasks.space(pid).is_some());
        }
    }

    pub fn finish(self, summary: &mut Summary) {
        self.binaries.finish(summary);
    }
}
