//! Finding out whether a wait has some function on its stack.
//!
//! Reading a binary's DWARF can take seconds, so it has a thread of its own. Threads wait in few
//! places, which are soon all known.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::Builder;

use prec_format::{FileId, KERNEL_NAME, NamedFrame, Record, context};
use prec_pipeline::mapped::{is_anonymous, wanted};
use prec_pipeline::{MappedFile, ResolvedSample};
use prec_runtimes::Functions;
use prec_symbols::names::{Detail, KernelNames, Place, RecordedKernel, escape_control_chars};
use prec_symbols::{Finder, kernel_build_id};
use prec_util::symbol::function_matches;
use rustc_hash::FxHashMap;

use super::Firing;
use crate::outputs::part_file::Parts;

/// The runs of records whose long waits may be in line.
const MAX_QUEUED: usize = 256;
/// Beyond this, all that is known is forgotten.
const MAX_KNOWN: usize = 100_000;

/// A wait that fires a trigger if a function on its stack matches `pattern`.
pub(super) struct Candidate {
    firing: Firing,
    pattern: String,
    pid: u32,
    frames: Vec<Frame>,
}

enum Frame {
    Kernel(u64),
    Runtime(u32),
    File {
        file: Arc<MappedFile>,
        addresses: Range<u64>,
        start_offset: u64,
        offset: u64,
    },
}

/// A file or, with `None`, the kernel.
type Code = Option<(Arc<[u8]>, FileId)>;

impl Frame {
    fn site(&self) -> Option<(Code, u64)> {
        match self {
            Self::Kernel(address) => Some((None, *address)),
            Self::Runtime(_) => None,
            Self::File { file, offset, .. } => Some((Some((file.path.clone(), file.id)), *offset)),
        }
    }
}

impl Candidate {
    pub fn new(firing: Firing, pattern: &str, wait: &ResolvedSample<'_>) -> Self {
        let mut space = context::USER;
        let frame = |address| {
            if context::is_marker(address) {
                space = address;
                return None;
            }
            if let Some(frame) = NamedFrame::at(address) {
                return Some(Frame::Runtime(frame.function));
            }
            if space == context::KERNEL {
                return Some(Frame::Kernel(address));
            }
            let mapping = wait.task.space()?.find(address)?;
            (!is_anonymous(&mapping.backing.path)).then(|| Frame::File {
                file: mapping.backing.clone(),
                addresses: mapping.start..mapping.end,
                start_offset: mapping.offset,
                offset: (address - mapping.start).wrapping_add(mapping.offset),
            })
        };
        Self {
            firing,
            pattern: pattern.into(),
            pid: wait.task.pid as u32,
            frames: wait.sample.callchain.iter().filter_map(frame).collect(),
        }
    }
}

pub(super) struct FunctionMatcher {
    kernel: RecordedKernel,
    jobs: SyncSender<(Vec<Candidate>, RecordedKernel)>,
    firings: Receiver<Firing>,
    unchecked: u64,
}

impl FunctionMatcher {
    pub fn start(parts: &Parts) -> io::Result<Self> {
        let ((jobs, queue), (sender, firings)) = (mpsc::sync_channel(MAX_QUEUED), mpsc::channel());
        let mut names = Names {
            finder: Finder::new().with_same_kernel(true),
            functions: parts.functions.clone(),
            known: FxHashMap::default(),
        };
        Builder::new().name("prec-trigger".into()).spawn(move || {
            prec_record::restore_priority();
            for (candidates, kernel) in queue {
                let firings = names.matching(candidates, &kernel);
                firings.into_iter().for_each(|it| drop(sender.send(it)));
            }
        })?;
        let mut kernel = RecordedKernel::default();
        kernel.build_id = kernel_build_id();
        Ok(Self {
            kernel,
            jobs,
            firings,
            unchecked: 0,
        })
    }

    /// Learns where the kernel is.
    pub fn mapped(&mut self, record: &Record<'_>) {
        if let Record::Mmap(mmap) = record
            && mmap.pid == -1
            && let Some(anchor) = mmap.path.strip_prefix(KERNEL_NAME.as_bytes())
        {
            self.kernel.anchor = Some((escape_control_chars(anchor), mmap.offset));
        }
    }

    /// Queues the `candidates`, and returns those of the earlier ones that have matched.
    pub fn exchange(&mut self, candidates: Vec<Candidate>) -> Vec<Firing> {
        let count = candidates.len() as u64;
        if count > 0 && (self.jobs.try_send((candidates, self.kernel.clone()))).is_err() {
            self.unchecked += count;
        }
        self.firings.try_iter().collect()
    }

    /// Waits for all. Also returns how many were never checked.
    pub fn finish(mut self, candidates: Vec<Candidate>) -> (Vec<Firing>, u64) {
        let mut firings = self.exchange(candidates);
        drop(self.jobs);
        firings.extend(self.firings);
        (firings, self.unchecked)
    }
}

struct Names {
    finder: Finder,
    functions: Arc<Functions>,
    /// The functions at each site, inlined ones included.
    known: FxHashMap<(Code, u64), Vec<String>>,
}

impl Names {
    fn matching(&mut self, candidates: Vec<Candidate>, kernel: &RecordedKernel) -> Vec<Firing> {
        self.learn(&candidates, kernel);
        let fire = |mut candidate: Candidate| {
            let mut names = candidate.frames.iter().flat_map(|it| self.names_at(it));
            let name = names.find(|name| function_matches(&candidate.pattern, name))?;
            candidate.firing.what += &format!(" in {}", escape_control_chars(name.as_bytes()));
            Some(candidate.firing)
        };
        candidates.into_iter().filter_map(fire).collect()
    }

    fn names_at(&self, frame: &Frame) -> Vec<String> {
        let names = match frame {
            Frame::Runtime(number) => self.functions.get(*number).map(|it| vec![it.name.clone()]),
            _ => frame.site().and_then(|it| self.known.get(&it).cloned()),
        };
        names.unwrap_or_default()
    }

    fn learn(&mut self, candidates: &[Candidate], kernel: &RecordedKernel) {
        if self.known.len() > MAX_KNOWN {
            self.known.clear();
        }
        let mut batches = FxHashMap::<Code, (u32, &Frame, Vec<u64>)>::default();
        for candidate in candidates {
            for frame in &candidate.frames {
                if let Some((code, offset)) = frame.site().filter(|it| !self.known.contains_key(it))
                {
                    let batch = batches
                        .entry(code)
                        .or_insert((candidate.pid, frame, Vec::new()));
                    batch.2.push(offset);
                }
            }
        }
        for (code, (pid, frame, mut offsets)) in batches {
            offsets.sort_unstable();
            offsets.dedup();
            // A file that is not found may be next time, through a process that still runs.
            let places = self.look_up(pid, frame, &offsets, kernel);
            for (offset, place) in offsets.into_iter().zip(places.unwrap_or_default()) {
                let names = match place {
                    Place::Named(frames) => frames.into_iter().map(|it| it.name).collect(),
                    Place::Unnamed { .. } => Vec::new(),
                };
                self.known.insert((code.clone(), offset), names);
            }
        }
    }

    /// Names `offsets` in the code that `frame` is in.
    fn look_up(
        &self,
        pid: u32,
        frame: &Frame,
        offsets: &[u64],
        kernel: &RecordedKernel,
    ) -> Option<Vec<Place>> {
        let mut detail = Detail::default();
        detail.inlined = true;
        let Frame::File {
            file,
            addresses,
            start_offset,
            ..
        } = frame
        else {
            let names = KernelNames::new(&self.finder, kernel);
            let places = names.and_then(|mut it| it.name_kernel(offsets, detail));
            let unnamed = || vec![Place::Unnamed { into_function: 0 }; offsets.len()];
            return Some(places.unwrap_or_else(|_| unnamed()));
        };
        let mut wanted = wanted(&file.path, file.id);
        (wanted.range, wanted.live_pid) = (Some(addresses.clone()), Some(pid));
        let mapped = *start_offset..start_offset.saturating_add(addresses.end - addresses.start);
        let names = self.finder.name_offsets(&wanted, mapped, offsets, detail);
        Some(names.ok()?.places)
    }
}
