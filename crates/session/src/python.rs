//! Finding Python interpreters early, since their frames can be read only at the sample.
//!
//! The pipeline sees a mapping tens of milliseconds late. A drain's hint comes sooner, and so does
//! the first reading of a blocked thread. Both lead to a look at the process itself.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::Builder;
use std::time::{Duration, Instant};

use prec_format::{Codec, RawRecords, Record};
use prec_record::host::Refusal;
use prec_record::{BpfProgram, RuntimeHooks, StackReader, read_memory};
use prec_runtimes::Exports;
use prec_runtimes::python::{Capturer, Interpreter, PerfMap};
use prec_symbols::{Binary, Finder, Inode, Wanted};
use prec_util::maps::{self, MapsEntry};
use rustix::fs::{Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use crate::perf_maps::PerfMaps;

/// What is left out is asked for again by the pipeline.
const MAX_QUEUED: usize = 1024;
/// Pids are reused, and processes call exec.
const KEEP_PROCESS: Duration = Duration::from_secs(2);
const MAX_PROCESSES: usize = 4096;

enum Request {
    LookAt(i32),
    Publish(Box<Interpreter>),
}

pub struct Pythons {
    this: Weak<Self>,
    bpf: Option<Arc<BpfProgram>>,
    perf_maps: PerfMaps,
    /// How to get BPF, once it is known to be missing.
    fix: OnceLock<String>,
    /// To the thread `prec-python`, which starts with the first request.
    requests: OnceLock<SyncSender<Request>>,
    processes: Mutex<HashMap<i32, (Instant, Option<Interpreter>)>>,
    /// The processes that have seemed to be Python at some time.
    likely: Mutex<HashSet<i32>>,
    last_binary: Mutex<Option<(Inode, Binary)>>,
}

impl Pythons {
    pub fn new(
        bpf: Option<Arc<BpfProgram>>,
        refusal: Option<&Refusal>,
        perf_maps: PerfMaps,
    ) -> Arc<Self> {
        let fix = match (&bpf, refusal) {
            (Some(_), _) => OnceLock::new(),
            (None, Some(refusal)) => refusal.fix.clone().into(),
            (None, None) => String::from("leave out --no-bpf").into(),
        };
        Arc::new_cyclic(|this| Self {
            this: this.clone(),
            bpf,
            perf_maps,
            fix,
            requests: OnceLock::new(),
            processes: Mutex::default(),
            likely: Mutex::default(),
            last_binary: Mutex::default(),
        })
    }

    /// Takes hints from the `records` of what ran before the recording.
    pub fn mapped_before(&self, codec: &Codec, records: &[u8]) {
        for raw in RawRecords::new(codec.byte_order(), records) {
            match codec.decode(raw) {
                Ok(Record::Mmap(mmap)) if mmap.is_executable() => self.mapped(mmap.pid, mmap.path),
                _ => {}
            }
        }
    }

    fn send(&self, request: Request) {
        let start = || {
            let (this, (sender, requests)) = (self.this.clone(), sync_channel(MAX_QUEUED));
            let run = move || {
                StackReader::prioritise_this_thread();
                for request in requests {
                    this.upgrade().inspect(|it| it.serve(request));
                }
            };
            // Without the thread every request is dropped, and the notes count the missing frames.
            let _ = Builder::new().name("prec-python".into()).spawn(run);
            sender
        };
        if self.fix.get().is_none() {
            let _ = self.requests.get_or_init(start).try_send(request);
        }
    }

    fn serve(&self, request: Request) {
        let interpreter = match request {
            Request::LookAt(pid) => self.look_at(pid),
            Request::Publish(interpreter) => Some(*interpreter),
        };
        if let (Some(bpf), Some(interpreter)) = (&self.bpf, interpreter)
            && let Err(refusal) = bpf.read_python(&interpreter.words())
        {
            self.fix
                .get_or_init(|| format!("{}; {}", refusal.cause, refusal.fix));
        }
    }

    fn look_at(&self, pid: i32) -> Option<Interpreter> {
        let text = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        let mut mappings =
            maps::parse(&text).filter(|it| it.is_executable && may_be_python(it.name));
        let interpreter = mappings.find_map(|mapping| {
            let binary = self.binary(pid, &mapping)?;
            let exports = Exports::parse(binary.bytes())?;
            Interpreter::of(&exports, exports.bias(mapping.range.start, mapping.offset)?)
        });
        self.remember(pid, interpreter);
        interpreter
    }

    /// Finding a file without a build id reads all of it, so the last one is kept.
    fn binary(&self, pid: i32, mapping: &MapsEntry<'_>) -> Option<Binary> {
        let inode = Inode {
            major: mapping.major,
            minor: mapping.minor,
            number: mapping.inode,
            generation: 0,
        };
        let last = || {
            self.last_binary
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
        };
        if let Some((_, binary)) = last().as_ref().filter(|it| it.0 == inode) {
            return Some(binary.clone());
        }
        let mut wanted = Wanted::new(OsStr::from_bytes(mapping.name).as_ref());
        (wanted.live_pid, wanted.inode) = (u32::try_from(pid).ok(), Some(inode));
        wanted.range = Some(mapping.range.clone());
        let binary = Finder::new().find(&wanted).ok()?;
        // A small program often comes before the library that it links.
        Exports::parse(binary.bytes()).and_then(|it| Interpreter::of(&it, 0))?;
        *last() = Some((inode, binary.clone()));
        Some(binary)
    }

    fn remember(&self, pid: i32, interpreter: Option<Interpreter>) {
        let mut processes = self.processes();
        if processes.len() >= MAX_PROCESSES {
            processes.clear();
        }
        processes.insert(pid, (Instant::now(), interpreter));
    }

    fn add_likely(&self, pid: i32) {
        let mut likely = self.likely();
        if likely.len() >= MAX_PROCESSES {
            // Those that live on tend to have the lowest numbers.
            let mut pids = Vec::from_iter(likely.drain());
            pids.sort_unstable();
            likely.extend(&pids[..MAX_PROCESSES / 2]);
        }
        likely.insert(pid);
    }

    fn likely(&self) -> MutexGuard<'_, HashSet<i32>> {
        self.likely.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn processes(&self) -> MutexGuard<'_, HashMap<i32, (Instant, Option<Interpreter>)>> {
        self.processes
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}

/// An interpreter that is linked into some other program is left to the pipeline.
fn may_be_python(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let name = name.strip_prefix(b"lib").unwrap_or(name);
    name.starts_with(b"python") || name.starts_with(b"platform-python")
}

impl RuntimeHooks for Pythons {
    fn mapped(&self, pid: i32, path: &[u8]) {
        if may_be_python(path) {
            self.processes().remove(&pid);
            self.add_likely(pid);
            self.send(Request::LookAt(pid));
        }
    }

    fn forked(&self, parent: i32, child: i32) {
        if self.has_runtime(parent) {
            self.add_likely(child);
        }
    }

    fn has_runtime(&self, pid: i32) -> bool {
        self.likely().contains(&pid)
    }

    fn needs_readings(&self) -> bool {
        self.fix.get().is_some() && !self.likely().is_empty()
    }

    fn capture(&self, pid: i32, tid: i32, sp: u64) -> Vec<Vec<u8>> {
        let memory = |address, buffer: &mut [u8]| read_memory(tid, address, buffer);
        let known = self.processes().get(&pid).copied();
        let capture = |it: Option<Interpreter>| it?.capture(&memory, tid, sp);
        match known.map(|(seen, it)| (seen.elapsed() < KEEP_PROCESS, capture(it))) {
            Some((_, Some(captures))) => captures,
            Some((true, None)) => Vec::new(),
            _ => capture(self.look_at(pid)).unwrap_or_default(),
        }
    }
}

impl Capturer for Pythons {
    fn request(&self, pid: i32, interpreter: Interpreter) {
        self.add_likely(pid);
        self.remember(pid, Some(interpreter));
        self.send(Request::Publish(interpreter.into()));
    }

    fn bpf_fix(&self) -> Option<&str> {
        self.fix.get().map(String::as_str)
    }

    fn perf_map(&self, pid: i32) -> Box<dyn PerfMap> {
        self.perf_maps.of(pid as u32)
    }

    fn lacks_file(&self, pid: i32, path: &str) -> bool {
        let (flags, mode) = (OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        rustix::fs::open(format!("/proc/{pid}/root"), flags, mode).is_ok_and(|root| {
            let file = rustix::fs::openat2(root, path, flags, mode, ResolveFlags::IN_ROOT);
            file.err() == Some(Errno::NOENT)
        })
    }
}
