//! Copies binaries and JIT files on a background thread, since one large copy can take seconds.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, Sender, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};

use rustc_hash::FxHashSet;
use rustix::process::{getpriority_process, setpriority_process};

use crate::jit_keeper::{JitFile, JitTracker};
use crate::kept::Need;
use crate::{Binary, Cache, StoreError, SymbolFile, vdso};

/// Each holds a mapping, of which a process may have 65,530 by default. The end of a recording
/// queues the sampled binaries of all containers at once.
const MAX_QUEUED_BINARIES: usize = 8192;
/// Each holds a descriptor, of which a process may have 1,024 by default.
const MAX_QUEUED_JIT_FILES: usize = 256;
const MAX_REMEMBERED_COPIES: usize = 4096;
/// When more copies than this fail, they fail for the same reason.
const MAX_LISTED_FAILURES: usize = 32;

/// Writes to a [`Cache`], and keeps JIT files as [`JitKeeper`](crate::JitKeeper) does, without
/// making the caller wait for a copy.
///
/// One thread, shared by all clones, does the copies in order. Dropping the last clone waits for
/// those that are queued. The queue holds at most 8,192 binaries and 256 JIT files; a copy that
/// does not fit is reported as a failure by [`finish`](Self::finish).
#[derive(Clone, Debug)]
pub struct CacheWriter {
    state: Arc<State>,
    worker: Arc<Mutex<Worker>>,
    keeps_spares: bool,
}

/// What a [`CacheWriter`] has done.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct CacheSummary {
    /// How many of the stored binaries the cache now has, counting each build once and no vdso.
    pub copied: u64,
    /// What was not copied, and why: first the binaries, then the JIT files.
    pub failures: Vec<String>,
}

/// The copies that were queued by the time of a [`CacheWriter::checkpoint`]. They go on if this is
/// dropped.
#[derive(Debug, Default)]
pub struct PendingCopies {
    state: Option<Arc<State>>,
    /// `None` if nothing was ever queued.
    done: Option<Receiver<()>>,
}

impl PendingCopies {
    /// Waits for them, and sums up everything since the writer was made.
    pub fn wait(self) -> CacheSummary {
        let is_done = self.done.is_none_or(|it| it.recv().is_ok());
        assert!(is_done, "the thread that copies files has panicked");
        self.state.map(|it| it.summary()).unwrap_or_default()
    }
}

impl CacheWriter {
    /// A writer to `cache`. Its thread starts with the first copy.
    pub fn new(cache: Cache) -> Self {
        let state = State {
            cache,
            jit: Mutex::default(),
            results: Mutex::default(),
            queued_binaries: AtomicUsize::new(0),
            queued_jit_files: AtomicUsize::new(0),
        };
        Self {
            state: Arc::new(state),
            worker: Arc::default(),
            keeps_spares: false,
        }
    }

    /// Says whether [`store_spare`](Self::store_spare) does anything.
    #[doc(hidden)]
    pub fn with_spares(mut self, keeps_spares: bool) -> Self {
        self.keeps_spares = keeps_spares;
        self
    }

    /// Queues a copy like that of [`Cache::store`]. To make room, the copies that writers have made
    /// and that have gone unused the longest are removed.
    pub fn store(&self, recorded_path: &Path, binary: &Binary) {
        let job = Job::Binary(recorded_path.to_owned(), binary.clone(), Need::Now);
        if let Err(error) = self.queue(job, &self.state.queued_binaries, MAX_QUEUED_BINARIES) {
            lock(&self.state.results).add(recorded_path, Err(error.into()));
        }
    }

    /// Queues a copy of a binary that is still at its path, in case it is rebuilt.
    #[doc(hidden)]
    pub fn store_spare(&self, recorded_path: &Path, binary: &Binary) {
        let job = Job::Binary(recorded_path.to_owned(), binary.clone(), Need::Spare);
        // The rest of the queue is for the copies without which names are lost at once.
        let limit = MAX_QUEUED_BINARIES / 2;
        if self.keeps_spares
            && let Err(error) = self.queue(job, &self.state.queued_binaries, limit)
        {
            lock(&self.state.results).add_spare(recorded_path, error.into());
        }
    }

    /// Queues `file`, by which perf names the functions of the made-up mapping `name`.
    pub fn store_symbols(&self, name: &Path, file: SymbolFile) {
        let job = Job::Symbols(name.to_owned(), file);
        if let Err(error) = self.queue(job, &self.state.queued_binaries, MAX_QUEUED_BINARIES) {
            lock(&self.state.results).add(name, Err(error.into()));
        }
    }

    /// Call this when `pid` maps anonymous code. Repeated calls are cheap.
    pub fn saw_code(&self, pid: u32) {
        lock(&self.state.jit).saw_code(pid);
    }

    /// Call this when `pid` maps a `jit-N.dump`. If readers will not find it at that path, this
    /// returns the path of the future copy, which the recording should give in its place.
    pub fn saw_dump(&self, pid: u32, path: &Path) -> Option<PathBuf> {
        lock(&self.state.jit).saw_dump(pid, path, &self.state.cache)
    }

    /// Call this when the last thread of `pid` has exited: its JIT files are queued.
    pub fn exited(&self, pid: u32) {
        let files = lock(&self.state.jit).remove(pid);
        self.queue_jit_files(pid, files, MAX_QUEUED_JIT_FILES);
    }

    /// Queues the JIT files of the running processes as they are now. It does not wait.
    pub fn checkpoint(&self) -> PendingCopies {
        let pids = lock(&self.state.jit).pids();
        for pid in pids {
            let files = lock(&self.state.jit).files(pid);
            // They share the descriptors that are open already.
            self.queue_jit_files(pid, files, MAX_QUEUED_BINARIES);
        }
        self.pending()
    }

    /// Queues the JIT files of the remaining processes, waits for all queued copies, and sums up
    /// everything since the writer was made.
    pub fn finish(&self) -> CacheSummary {
        let pids = lock(&self.state.jit).pids();
        for pid in pids {
            // These descriptors are open already, and no new ones follow.
            let files = lock(&self.state.jit).remove(pid);
            self.queue_jit_files(pid, files, usize::MAX);
        }
        self.pending().wait()
    }

    fn queue_jit_files(&self, pid: u32, files: Vec<JitFile>, limit: usize) {
        for file in files {
            let job = Job::Jit(pid, file);
            if let Err(error) = self.queue(job, &self.state.queued_jit_files, limit) {
                lock(&self.state.jit).fail(pid, error.into());
            }
        }
    }

    /// Queues `job`, unless `queued`, the count of its kind, has reached `limit`.
    fn queue(&self, job: Job, queued: &AtomicUsize, limit: usize) -> io::Result<()> {
        let result = match queued.fetch_add(1, Relaxed) < limit {
            true => lock(&self.worker).send(job, &self.state),
            false => Err(io::Error::other(format!(
                "{limit} other files were still waiting to be copied"
            ))),
        };
        if result.is_err() {
            queued.fetch_sub(1, Relaxed);
        }
        result
    }

    fn pending(&self) -> PendingCopies {
        let done = lock(&self.worker).0.as_ref().map(|(jobs, _)| {
            let (reached, done) = mpsc::sync_channel(1);
            // If the thread has stopped, the receiver finds that out.
            let _ = jobs.send(Job::Barrier(reached));
            done
        });
        PendingCopies {
            state: Some(self.state.clone()),
            done,
        }
    }
}

enum Job {
    Binary(PathBuf, Binary, Need),
    Symbols(PathBuf, SymbolFile),
    Jit(u32, JitFile),
    /// Signals that all earlier jobs are done.
    Barrier(SyncSender<()>),
}

/// What the handles share with the thread. No lock is held during a copy.
#[derive(Debug)]
struct State {
    cache: Cache,
    jit: Mutex<JitTracker>,
    results: Mutex<StoreResults>,
    queued_binaries: AtomicUsize,
    queued_jit_files: AtomicUsize,
}

impl State {
    fn summary(&self) -> CacheSummary {
        let mut summary = lock(&self.results).summary();
        for (pid, error) in lock(&self.jit).failures() {
            let failure = format!("the JIT names of process {pid}: {error}");
            summary.failures.push(failure);
        }
        summary
    }

    fn run(&self, job: Job) {
        match job {
            Job::Binary(path, binary, need) => {
                match (self.cache.keep(&path, &binary, need), need) {
                    (result, Need::Now) => lock(&self.results).add(&path, result),
                    (Err(error), Need::Spare) => lock(&self.results).add_spare(&path, error),
                    (Ok(_), Need::Spare) => {}
                }
                self.queued_binaries.fetch_sub(1, Relaxed);
            }
            Job::Symbols(name, file) => {
                if let Err(error) = self.cache.store_symbols(&name, &file) {
                    lock(&self.results).add(&name, Err(error));
                }
                self.queued_binaries.fetch_sub(1, Relaxed);
            }
            Job::Jit(pid, file) => {
                if let Err(error) = file.copy(pid, &self.cache) {
                    lock(&self.jit).fail(pid, error);
                }
                self.queued_jit_files.fetch_sub(1, Relaxed);
            }
            Job::Barrier(reached) => drop(reached.send(())),
        }
    }
}

/// The queue and its thread, once that has started.
#[derive(Debug, Default)]
struct Worker(Option<(Sender<Job>, JoinHandle<()>)>);

impl Worker {
    fn send(&mut self, job: Job, state: &Arc<State>) -> io::Result<()> {
        let (jobs, _) = match &mut self.0 {
            Some(started) => started,
            idle => idle.insert(Self::start(state.clone())?),
        };
        jobs.send(job)
            .map_err(|_| io::Error::other("the thread that copies files has stopped"))
    }

    fn start(state: Arc<State>) -> io::Result<(Sender<Job>, JoinHandle<()>)> {
        let (jobs, queue) = mpsc::channel();
        let thread = thread::Builder::new()
            .name("prec-cache".into())
            .spawn(move || {
                // The recorder's raised priority is inherited, and would take time from the target.
                if getpriority_process(None).is_ok_and(|nice| nice < 0) {
                    let _ = setpriority_process(None, 0);
                }
                queue.into_iter().for_each(|job| state.run(job))
            })
            .map_err(|e| io::Error::other(format!("cannot start a thread to copy it: {e}")))?;
        Ok((jobs, thread))
    }
}

impl Drop for Worker {
    /// Waits, because a process that exits during a copy leaves a temporary file in the cache.
    fn drop(&mut self) {
        if let Some((jobs, thread)) = self.0.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}

#[derive(Debug, Default)]
struct StoreResults {
    /// The latest, so that a binary that is stored again counts once.
    copies: FxHashSet<PathBuf>,
    copied: u64,
    failures: BTreeSet<String>,
    unlisted_failures: u64,
    /// The first, and whether there are others.
    spare_failure: Option<(PathBuf, StoreError, bool)>,
}

impl StoreResults {
    fn add(&mut self, recorded_path: &Path, result: Result<PathBuf, StoreError>) {
        match result {
            Ok(_) if recorded_path == Path::new(vdso::NAME) => {}
            Ok(copy) => {
                if self.copies.len() >= MAX_REMEMBERED_COPIES {
                    self.copies.clear();
                }
                self.copied += u64::from(self.copies.insert(copy));
            }
            Err(_) if self.failures.len() == MAX_LISTED_FAILURES => self.unlisted_failures += 1,
            Err(error) => {
                let failure = format!("{}: {error}", recorded_path.display());
                self.failures.insert(failure);
            }
        }
    }

    fn add_spare(&mut self, recorded_path: &Path, error: StoreError) {
        let first = (self.spare_failure).get_or_insert((recorded_path.to_owned(), error, false));
        first.2 |= first.0 != recorded_path;
    }

    fn summary(&self) -> CacheSummary {
        let mut failures: Vec<_> = self.failures.iter().cloned().collect();
        if let more @ 1.. = self.unlisted_failures {
            failures.push(format!("up to {more} more files"));
        }
        if let Some((path, error, has_others)) = &self.spare_failure {
            let others = if *has_others { " and others" } else { "" };
            failures.push(format!(
                "{}{others}, so a rebuild will cost this recording its names: {error}",
                path.display()
            ));
        }
        CacheSummary {
            copied: self.copied,
            failures,
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;
    use crate::{MappedFile, Origin};

    fn writer() -> (TempDir, CacheWriter) {
        let dir = tempfile::tempdir().unwrap();
        let writer = CacheWriter::new(Cache::new(dir.path().join("cache")));
        (dir, writer)
    }

    /// Blocks the thread, as a long copy would, until the result is dropped.
    fn block(writer: &CacheWriter) -> Receiver<()> {
        let (reached, gate) = mpsc::sync_channel(0);
        let job = Job::Barrier(reached);
        lock(&writer.worker).send(job, &writer.state).unwrap();
        gate
    }

    fn small_binary() -> Binary {
        Binary::open("/bin/true".as_ref(), Origin::Path).unwrap()
    }

    /// Shows the writer a jitdump of this process. Returns the path of the future copy.
    fn show_dump(writer: &CacheWriter, dir: &TempDir, magic: u32) -> PathBuf {
        let path = dir.path().join("jit-0.dump");
        fs::write(&path, magic.to_ne_bytes()).unwrap();
        writer.saw_dump(std::process::id(), &path).unwrap()
    }

    const MAGIC: u32 = 0x4a69_5444;

    #[test]
    fn only_finish_waits_for_the_thread() {
        let (dir, writer) = writer();
        let gate = block(&writer);
        for path in ["/app", "/same/build", vdso::NAME] {
            writer.store(path.as_ref(), &small_binary());
        }
        let dump = show_dump(&writer, &dir, MAGIC);
        writer.exited(std::process::id());
        let clone = writer.clone();
        let finish = thread::spawn(move || clone.finish());
        writer.saw_code(std::process::id());
        assert!(!writer.state.cache.root().exists() && !finish.is_finished());
        drop(gate);
        let summary = finish.join().unwrap();
        assert_eq!((summary.copied, summary.failures), (1, vec![]));
        assert!(dump.is_file());
    }

    #[test]
    fn each_checkpoint_copies_the_jit_files_of_a_running_process_as_they_are() {
        let (dir, writer) = writer();
        let (gate, copy) = (block(&writer), show_dump(&writer, &dir, MAGIC));
        let (ignored, pending) = (writer.checkpoint(), writer.checkpoint());
        assert!(!copy.exists());
        drop(gate);
        assert_eq!(pending.wait().failures, [""; 0]);
        assert_eq!(fs::read(&copy).unwrap(), MAGIC.to_ne_bytes());

        let longer = [MAGIC, 1].map(u32::to_ne_bytes).concat();
        fs::write(dir.path().join("jit-0.dump"), &longer).unwrap();
        writer.checkpoint().wait();
        assert_eq!(fs::read(&copy).unwrap(), longer);
        drop(ignored);
    }

    #[test]
    fn the_thread_starts_on_need_and_empties_its_queue_before_it_ends() {
        let (dir, writer) = writer();
        assert_eq!(writer.finish().copied, 0);
        assert!(lock(&writer.worker).0.is_none());
        writer.clone().store("/app".as_ref(), &small_binary());
        let state = Arc::downgrade(&writer.state);
        drop(writer);
        assert!(state.upgrade().is_none());
        assert!(dir.path().join("cache/.build-id").is_dir());
    }

    #[test]
    fn what_does_not_fit_in_the_queue_is_a_failure() {
        let (dir, writer) = writer();
        let (gate, binary, pid) = (block(&writer), small_binary(), std::process::id());
        for _ in 0..MAX_QUEUED_BINARIES {
            writer.store("/app".as_ref(), &binary);
        }
        writer.store("/late".as_ref(), &binary);
        for _ in 0..=MAX_QUEUED_JIT_FILES {
            show_dump(&writer, &dir, MAGIC);
            writer.exited(pid);
        }
        drop(gate);
        let expected = [
            "/late: 8192 other files were still waiting to be copied".to_owned(),
            format!(
                "the JIT names of process {pid}: 256 other files were still waiting to be copied"
            ),
        ];
        assert_eq!(writer.finish().failures, expected);

        writer.store("/later".as_ref(), &binary);
        show_dump(&writer, &dir, MAGIC);
        writer.exited(pid);
        assert_eq!(writer.finish().failures, expected, "there is room again");
    }

    #[test]
    fn failures_are_sorted_and_limited_with_jit_files_last() {
        let (dir, writer) = writer();
        show_dump(&writer, &dir, !MAGIC);
        let bytes = MappedFile::from(b"\x7fELF".to_vec());
        let without_id = Binary::new(bytes, "/".as_ref(), Origin::Memory).unwrap();
        for n in (10..44).rev() {
            writer.store(format!("/{n}").as_ref(), &without_id);
        }
        let listed = (12..44).map(|n| format!("/{n}: {}", StoreError::NoBuildId));
        let pid = std::process::id();
        let rest = [
            "up to 2 more files".to_owned(),
            format!("the JIT names of process {pid}: it is not a jitdump"),
        ];
        let expected: Vec<_> = listed.chain(rest).collect();
        assert_eq!(writer.finish().failures, expected);
    }
}
