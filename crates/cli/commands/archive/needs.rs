//! Works out which files a recording's stacks have frames in.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use indexmap::IndexMap;
use prec_format::{FileId, Malformed, Mmap, NamedFrame, Reader, Record, context, misc};
use prec_pipeline::mapped::{
    BuildIdTable, WallClock, is_anonymous, is_jitdump, is_memfd, listed_name, wanted,
};
use prec_pipeline::{Item, Options, Replay, ResolvedSample, Sink};
use prec_symbols::{BuildId, Finder, Wanted, kernel_build_id};

use crate::input::is_from_this_kernel;

/// A file as the mapping records identify it.
#[derive(PartialEq, Eq, Hash)]
struct FileKey {
    path: Arc<[u8]>,
    id: FileId,
    /// 32-bit processes have another vdso, under the same name.
    is_compat_vdso: bool,
}

impl FileKey {
    fn new(path: Arc<[u8]>, id: FileId, address: u64) -> Self {
        Self {
            is_compat_vdso: listed_name(&path, address) != &*path,
            path,
            id,
        }
    }
}

/// The addresses and the time of a file's first mapping.
struct FirstMapping {
    range: Range<u64>,
    time: u64,
    /// Some frame is in the file, by this mapping or another.
    is_sampled: bool,
}

/// Code that a process made while it ran.
pub struct Generated {
    /// Any address in that code.
    pub address: u64,
    /// The jitdump that the process mapped.
    pub dump: Option<PathBuf>,
}

#[derive(Default)]
pub struct Needs {
    files: IndexMap<FileKey, FirstMapping>,
    wall_clock: Option<WallClock>,
    /// The jitdump of each process.
    dumps: HashMap<u32, PathBuf>,
    first_error: Option<Malformed>,
    build_ids: BuildIdTable,
    /// By process.
    pub generated: BTreeMap<u32, Generated>,
    pub has_kernel_frames: bool,
    pub kernel_id: Option<BuildId>,
    /// The reader's warnings about the recording.
    pub warnings: Vec<String>,
}

impl Sink for Needs {
    fn push(&mut self, item: Item<'_>) -> Result<(), Malformed> {
        match item {
            Item::Sample(sample) => self.sample(sample),
            Item::Wait(wait) => self.sample(wait.resolved),
            Item::Wakeup(wakeup) => self.sample(wakeup.resolved),
            Item::Record(record) => match record.decode().as_deref() {
                Ok(Record::Mmap(mmap)) => self.mapping(mmap),
                Ok(Record::BuildId(entry)) => self.build_ids.add(entry),
                Ok(_) => {}
                Err(error) => return Err(*self.first_error.get_or_insert(*error)),
            },
            _ => {}
        }
        Ok(())
    }
}

impl Needs {
    /// Dumps are unwound on the way, since the files that their callers are in are needed too.
    pub fn of(reader: Reader, finder: Finder) -> Result<Self> {
        let wall_clock = WallClock::of(reader.features(), &finder);
        let mut replay = Replay::new(reader, Options::new(finder));
        let mut needs = Self::default();
        let result = replay.run(&mut needs);
        needs.first_error.take().map_or(Ok(()), Err)?;
        result?;
        let reader = replay.reader();
        needs.build_ids.add_all(reader.features());
        // A recording that was cut short has no table of build ids.
        let running = || kernel_build_id().filter(|_| is_from_this_kernel(reader.features()));
        needs.kernel_id = needs.build_ids.kernel().or_else(running);
        needs
            .generated
            .iter_mut()
            .for_each(|(pid, code)| code.dump = needs.dumps.remove(pid));
        needs.wall_clock = wall_clock;
        needs.warnings = reader.warnings().iter().map(ToString::to_string).collect();
        Ok(needs)
    }

    /// The binaries that some frame is in.
    pub fn binaries(&self) -> impl Iterator<Item = Wanted<'_>> {
        let sampled = self.files.iter().filter(|(_, first)| first.is_sampled);
        sampled.map(|(file, FirstMapping { range, time, .. })| {
            let mut wanted = wanted(&file.path, file.id);
            let listed = self.build_ids.get(listed_name(&file.path, range.start));
            wanted.build_id = wanted.build_id.or(listed);
            wanted.range = Some(range.clone());
            wanted.mapped_at = self.wall_clock.map(|clock| clock.at(*time));
            wanted
        })
    }

    fn mapping(&mut self, mmap: &Mmap<'_>) {
        if is_jitdump(mmap.path) {
            let path = OsStr::from_bytes(mmap.path).into();
            self.dumps.insert(mmap.pid as u32, path);
        }
        // The recording itself names what is in a language's mapping.
        if mmap.is_executable() && NamedFrame::at(mmap.start).is_none() {
            let key = FileKey::new(mmap.path.into(), mmap.file, mmap.start);
            self.files.entry(key).or_insert(FirstMapping {
                range: mmap.start..mmap.start.saturating_add(mmap.len),
                time: mmap.trailer.time,
                is_sampled: false,
            });
        }
    }

    fn sample(&mut self, resolved: ResolvedSample<'_>) {
        let sample = resolved.sample;
        self.has_kernel_frames |= sample.misc & misc::MODE_MASK == misc::KERNEL
            || sample.callchain.get(0) == Some(context::KERNEL);
        let Some(space) = resolved.task.space() else {
            return;
        };
        // Most frames are in the mapping of the one before.
        let mut last = 0..0;
        for address in sample.callchain.iter().chain([sample.ip]) {
            let Some(mapping) = (!last.contains(&address))
                .then(|| space.find(address))
                .flatten()
            else {
                continue;
            };
            last = mapping.start..mapping.end;
            let file = &mapping.backing;
            // A memfd can hold either generated code or a whole binary.
            if is_anonymous(&file.path) || is_memfd(&file.path) {
                self.generated
                    .entry(sample.pid as u32)
                    .or_insert(Generated {
                        address: mapping.start,
                        dump: None,
                    });
            }
            let key = FileKey::new(file.path.clone(), file.id, mapping.start);
            if let Some(first) = self.files.get_mut(&key) {
                first.is_sampled = !is_anonymous(&file.path);
            }
        }
    }
}
