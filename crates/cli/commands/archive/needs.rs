//! Works out which files a recording's samples lead into.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use prec_format::{
    BuildIdEntry, FileId, KERNEL_NAME, Mmap, RawRecords, Reader, Record, Sample, misc,
};
use prec_pipeline::mapped::{WallClock, is_anonymous, is_jitdump, is_memfd, listed_name, wanted};
use prec_pipeline::{Options, Replay, Tasks};
use prec_symbols::{BuildId, Finder, Wanted, kernel_build_id};

use crate::input::is_from_this_kernel;

/// A file as the mapping records identify it.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Mapped {
    path: Vec<u8>,
    id: FileId,
    /// 32-bit processes have another vdso, under the same name.
    is_compat_vdso: bool,
}

/// Code that a process made while it ran.
pub struct Generated {
    /// Somewhere in it.
    pub address: u64,
    /// The jitdump that the process mapped.
    pub dump: Option<PathBuf>,
}

#[derive(Default)]
pub struct Needs {
    /// Each file, with the addresses and the time of its first mapping.
    files: Vec<(Mapped, Range<u64>, u64)>,
    wall_clock: Option<WallClock>,
    sampled: BTreeSet<usize>,
    build_ids: HashMap<Vec<u8>, BuildId>,
    /// By process.
    pub generated: BTreeMap<u32, Generated>,
    pub has_kernel_frames: bool,
    pub kernel_id: Option<BuildId>,
    /// What the reader found amiss.
    pub warnings: Vec<String>,
}

impl Needs {
    /// Dumps are unwound on the way, since the files that their callers are in are needed too.
    pub fn of(reader: Reader, finder: Finder) -> Result<Self> {
        let wall_clock = WallClock::of(reader.features(), &finder);
        let mut replay = Replay::new(reader, Options::new(finder));
        let codec = replay.codec().clone();
        let (mut needs, mut tasks) = (Self::default(), Tasks::default());
        let (mut numbers, mut dumps) = (HashMap::new(), HashMap::new());
        while let Some(bytes) = replay.next_records()? {
            for raw in RawRecords::new(codec.byte_order(), bytes) {
                let record = codec.decode(raw)?;
                tasks.apply(&record, |mmap| needs.number(mmap, &mut numbers));
                match record {
                    Record::Sample(sample) => needs.follow_sample(&sample, &tasks),
                    Record::CallchainDeferred(chain) => {
                        needs.follow(chain.trailer.pid, chain.callchain.iter(), &tasks)
                    }
                    Record::Mmap(mmap) if is_jitdump(mmap.path) => {
                        drop(dumps.insert(mmap.pid as u32, as_path(mmap.path).to_owned()))
                    }
                    Record::BuildId(entry) => needs.declare(entry),
                    _ => {}
                }
            }
        }
        let reader = replay.reader();
        reader
            .features()
            .build_ids()
            .for_each(|entry| needs.declare(entry));
        // A recording that was cut short has no table of build ids.
        let running = || kernel_build_id().filter(|_| is_from_this_kernel(reader.features()));
        needs.kernel_id = needs
            .build_ids
            .get(KERNEL_NAME.as_bytes())
            .copied()
            .or_else(running);
        needs
            .generated
            .iter_mut()
            .for_each(|(pid, code)| code.dump = dumps.remove(pid));
        needs.wall_clock = wall_clock;
        needs.warnings = reader.warnings().iter().map(ToString::to_string).collect();
        Ok(needs)
    }

    /// The binaries that some frame is in.
    pub fn binaries(&self) -> impl Iterator<Item = Wanted<'_>> {
        self.sampled.iter().map(|&number| {
            let (file, range, time) = &self.files[number];
            let mut wanted = wanted(&file.path, file.id);
            let listed = self.build_ids.get(listed_name(&file.path, range.start));
            wanted.build_id = wanted.build_id.or(listed.copied());
            wanted.range = Some(range.clone());
            wanted.mapped_at = self.wall_clock.map(|clock| clock.at(*time));
            wanted
        })
    }

    fn declare(&mut self, entry: BuildIdEntry) {
        if let (misc::KERNEL | misc::USER, Some(id)) = (
            entry.misc & misc::MODE_MASK,
            BuildId::new(entry.id.as_bytes()),
        ) {
            self.build_ids.insert(entry.path, id);
        }
    }

    fn number(&mut self, mmap: &Mmap<'_>, numbers: &mut HashMap<Mapped, usize>) -> usize {
        let is_compat_vdso = listed_name(mmap.path, mmap.start) != mmap.path;
        let file = Mapped {
            path: mmap.path.to_vec(),
            id: mmap.file,
            is_compat_vdso,
        };
        *numbers.entry(file).or_insert_with_key(|file| {
            self.files.push((
                file.clone(),
                mmap.start..mmap.start.saturating_add(mmap.len),
                mmap.trailer.time,
            ));
            self.files.len() - 1
        })
    }

    fn follow_sample(&mut self, sample: &Sample<'_>, tasks: &Tasks<usize>) {
        self.has_kernel_frames |= sample.misc & misc::MODE_MASK == misc::KERNEL
            || sample.callchain.get(0) == Some(prec_format::context::KERNEL);
        self.follow(
            sample.pid,
            sample.callchain.iter().chain([sample.ip]),
            tasks,
        );
    }

    fn follow(&mut self, pid: i32, addresses: impl Iterator<Item = u64>, tasks: &Tasks<usize>) {
        let Some(space) = tasks.space(pid) else {
            return;
        };
        for mapping in addresses.filter_map(|address| space.find(address)) {
            let path = &self.files[mapping.backing].0.path;
            // A memfd can hold either generated code or a whole binary.
            if is_anonymous(path) || is_memfd(path) {
                self.generated.entry(pid as u32).or_insert(Generated {
                    address: mapping.start,
                    dump: None,
                });
            }
            if !is_anonymous(path) {
                self.sampled.insert(mapping.backing);
            }
        }
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}
