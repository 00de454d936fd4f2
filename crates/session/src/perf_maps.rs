//! The `/tmp/perf-PID.map` files of Python's perf support: reading them, and removing those that
//! prec has caused.
//!
//! The pipeline tells which of the command's processes are Python, but only until the recording
//! stops, and the command can fork for a while longer. So /tmp is watched as well.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};
use std::time::{Duration, SystemTime};

use prec_record::launch::{asks_for_perf_support, has_own_environment};
use prec_runtimes::python::PerfMap;
use prec_symbols::Finder;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

/// How much of a file is checked before it is removed.
const MAX_CHECKED: u64 = 64 << 20;
/// The clock of file times is coarse, and may be set.
const CLOCK_SLACK: Duration = Duration::from_secs(1);
/// Pids that are reused while they are read could form a circle.
const MAX_ANCESTORS: usize = 64;

/// The files that `PYTHONPERFSUPPORT` may have caused, by the number in their names.
struct Caused {
    /// Those that were there before, or that a process has asked for itself.
    kept: HashSet<u32>,
    by_number: HashMap<u32, Writers>,
}

#[derive(Default)]
struct Writers {
    running: usize,
    /// Of a Python. A file that was made later is that of another process with the same pid.
    last_ended: Option<SystemTime>,
    /// A descendant of the command was seen to create the file.
    is_seen: bool,
}

impl Caused {
    fn add(&mut self, number: u32, is_asked_for: bool) -> &mut Writers {
        self.kept.extend(is_asked_for.then_some(number));
        self.by_number.entry(number).or_default()
    }
}

/// Those of one recording.
#[derive(Clone, Default)]
pub struct PerfMaps(Option<Arc<Mutex<Caused>>>);

impl PerfMaps {
    /// For a recording of the command `pid` alone, for which prec has turned the perf support on.
    pub fn caused_by(pid: u32) -> (Self, Cleanup) {
        let names = fs::read_dir("/tmp").into_iter().flatten().flatten();
        let caused = Arc::new(Mutex::new(Caused {
            kept: names
                .filter_map(|it| number_in(it.file_name().to_str()?))
                .collect(),
            by_number: HashMap::new(),
        }));
        let watcher = Watcher::start(pid, caused.clone());
        (Self(Some(caused.clone())), Cleanup { caused, watcher })
    }

    /// For a process that has just become Python, or was forked from one.
    pub fn of(&self, pid: u32) -> Box<dyn PerfMap> {
        let mut numbers = Vec::new();
        if let Some(caused) = &self.0 {
            let is_asked_for = asks_itself(pid);
            numbers.push(pid);
            numbers.extend(inner_pid(pid));
            for &number in &numbers {
                lock(caused).add(number, is_asked_for).running += 1;
            }
        }
        let maps = self.clone();
        Box::new(ProcessMap { pid, numbers, maps })
    }
}

struct ProcessMap {
    pid: u32,
    numbers: Vec<u32>,
    maps: PerfMaps,
}

impl PerfMap for ProcessMap {
    fn read(&self, address: u64, offset: usize, limit: usize) -> Option<Vec<u8>> {
        let Some((_, file)) = Finder::new().jit_files(self.pid, address, None).pop() else {
            // An exited process may have had one in a container.
            let is_in_sight =
                self.was_requested() || fs::exists(format!("/proc/{}", self.pid)).ok()?;
            return (is_in_sight && !fs::exists(path_of(self.pid)).ok()?).then(Vec::new);
        };
        let new = file.as_ref().get(offset..)?;
        Some(new[..new.len().min(limit)].into())
    }

    fn was_requested(&self) -> bool {
        self.maps.0.is_some()
    }
}

impl Drop for ProcessMap {
    fn drop(&mut self) {
        let Some(mut caused) = self.maps.0.as_deref().map(lock) else {
            return;
        };
        for &number in &self.numbers {
            let writers = caused.add(number, false);
            writers.running -= 1;
            writers.last_ended = Some(SystemTime::now());
        }
    }
}

/// The thread `prec-perf-maps`, which sees whose files appear in /tmp.
struct Watcher {
    inotify: Arc<OwnedFd>,
    watch: i32,
    thread: JoinHandle<()>,
}

impl Watcher {
    fn start(command: u32, caused: Arc<Mutex<Caused>>) -> Option<Self> {
        let inotify = Arc::new(inotify::init(CreateFlags::CLOEXEC).ok()?);
        let watch = inotify::add_watch(&*inotify, "/tmp", WatchFlags::CREATE).ok()?;
        let events = inotify.clone();
        let run = move || {
            let mut buffer = [MaybeUninit::uninit(); 4096];
            let mut events = inotify::Reader::new(&*events, &mut buffer);
            loop {
                let number = match events.next() {
                    Ok(it) if it.events().contains(ReadFlags::IGNORED) => return,
                    Ok(it) => it.file_name().and_then(|it| number_in(it.to_str().ok()?)),
                    Err(Errno::INTR) => continue,
                    Err(_) => return,
                };
                let is_ours = |&pid: &u32| {
                    let lineage = std::iter::successors(Some(pid), |&it| parent_of(it));
                    lineage.take(MAX_ANCESTORS).any(|it| it == command)
                };
                if let Some(pid) = number.filter(is_ours) {
                    let is_asked_for = asks_itself(pid);
                    lock(&caused).add(pid, is_asked_for).is_seen = true;
                }
            }
        };
        let thread = Builder::new()
            .name("prec-perf-maps".into())
            .spawn(run)
            .ok()?;
        Some(Self {
            inotify,
            watch,
            thread,
        })
    }

    fn stop(self) {
        // The end of the watch is its last event.
        if inotify::remove_watch(&*self.inotify, self.watch).is_ok() {
            let _ = self.thread.join();
        }
    }
}

/// Removes the files when it is dropped, which should be after the command has ended.
pub struct Cleanup {
    caused: Arc<Mutex<Caused>>,
    watcher: Option<Watcher>,
}

impl Drop for Cleanup {
    fn drop(&mut self) {
        self.watcher.take().into_iter().for_each(Watcher::stop);
        let caused = lock(&self.caused);
        for (&number, writers) in &caused.by_number {
            // Unlinking follows no link, so a swap meanwhile costs only what was put in its place.
            if !caused.kept.contains(&number) && writers.wrote(number) == Some(true) {
                let _ = fs::remove_file(path_of(number));
            }
        }
    }
}

impl Writers {
    /// Whether the file is theirs and has only Python's entries. They may have become other programs.
    fn wrote(&self, number: u32) -> Option<bool> {
        let located = (File::options().read(true))
            .custom_flags(libc::O_PATH | libc::O_NOFOLLOW)
            .open(path_of(number))
            .ok()?;
        let metadata = located
            .metadata()
            .ok()
            .filter(|it| it.is_file() && it.nlink() == 1)?;
        let made = metadata.created().or(metadata.modified()).ok()?;
        let was_python =
            self.running > 0 || self.last_ended.is_some_and(|it| made <= it + CLOCK_SLACK);
        let file = (File::options().read(true))
            .custom_flags(libc::O_NONBLOCK)
            .open(format!("/proc/self/fd/{}", located.as_raw_fd()))
            .ok()?;
        let mut has_entries = false;
        for line in BufReader::new(file.take(MAX_CHECKED)).split(b'\n') {
            // A name with a line break makes lines that are no entries.
            match name_in_entry(&line.ok()?).map(|it| it.starts_with(b"py::")) {
                Some(false) => return Some(false),
                is_pythons => has_entries |= is_pythons.is_some(),
            }
        }
        Some(match has_entries {
            true => was_python || self.is_seen,
            false => was_python && metadata.len() == 0,
        })
    }
}

/// Of `START SIZE NAME`, in hex.
fn name_in_entry(line: &[u8]) -> Option<&[u8]> {
    let is_hex = |it: &[u8]| it.iter().all(|&it| it.is_ascii_hexdigit() || it == b'x');
    let mut words = line.splitn(3, |&it| it == b' ');
    (is_hex(words.next()?) && is_hex(words.next()?)).then(|| words.next())?
}

fn asks_itself(pid: u32) -> bool {
    let read = |name| fs::read(format!("/proc/{pid}/{name}")).unwrap_or_default();
    asks_for_perf_support(&Vec::from_iter(read("cmdline").split(|&it| it == 0)))
        || has_own_environment(&read("environ"))
}

/// The numbers in one line of a process's status.
fn status(pid: u32, key: &str) -> Option<Vec<u32>> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let numbers = status.lines().find_map(|it| it.strip_prefix(key))?;
    numbers
        .split_whitespace()
        .map(|it| it.parse().ok())
        .collect()
}

fn parent_of(pid: u32) -> Option<u32> {
    status(pid, "PPid:")?.pop()
}

/// The number in the name of the file, for a process in a pid namespace that shares our /tmp.
fn inner_pid(pid: u32) -> Option<u32> {
    let inner = status(pid, "NSpid:")?.pop().filter(|&it| it != pid)?;
    let identity = |path: &str| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    (identity(&format!("/proc/{pid}/root/tmp"))? == identity("/tmp")?).then_some(inner)
}

fn path_of(number: u32) -> String {
    format!("/tmp/perf-{number}.map")
}

fn number_in(name: &str) -> Option<u32> {
    name.strip_prefix("perf-")?
        .strip_suffix(".map")?
        .parse()
        .ok()
}

fn lock(caused: &Mutex<Caused>) -> MutexGuard<'_, Caused> {
    caused.lock().unwrap_or_else(PoisonError::into_inner)
}
