//! Loading the BPF program that copies, at each sample, the stack beyond the dump.
//!
//! `stack.bpf.c` is the program. Its records come just before their sample in the same ring.
//! It ends by calling the programs that read [Python's frames](python), once those are loaded.

mod python;
mod sys;

use std::collections::HashSet;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::{Arc, PoisonError, RwLock};

use prec_format::software::BPF_OUTPUT;
use prec_format::{Attr, AttrFlags, Event, SampleType};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::dummy::dummy_attr;
use crate::host::{Capability, CpuSet, HostState, Refusal};
use crate::instance::Instance;
use crate::ring::{CpuRings, Ring, RingKind};
use crate::sys::{EventFd, Subject};
use python::{PythonReader, RingMaps};
use sys::{Map, Program};

#[cfg(not(target_arch = "aarch64"))]
const OBJECT: &[u8] = include_bytes!("stack.x86_64.o");
#[cfg(target_arch = "aarch64")]
const OBJECT: &[u8] = include_bytes!("stack.aarch64.o");

/// The kernel shortens a dump by its sample's other fields, of which the chain is the longest.
const DUMP_SLACK: u64 = 4096;
const MAX_COPY: u64 = 2 << 20;
/// For each CPU. Copying this much takes the sampled thread up to a quarter of its time.
const MAX_BYTES_PER_SECOND: u64 = 400 << 20;
/// Enough to copy all of a new thread's stack, such as rustc's 600 KiB, until a plan skips most of it.
const MAX_BURST: u64 = 32 << 20;
/// How often a second the copies may fill a ring.
const MAX_RING_FILLS_PER_SECOND: u64 = 96;
/// The programs, with their places in the array through which they call each other.
const PROGRAMS: [(&str, u32); 3] = [("extend_stack", 4), ("find_top", 5), ("copy_stack", 6)];
/// As in the program.
const MAX_RANGES: usize = 8;

/// The loaded program, which gives samples the part of their stack that no dump has room for.
///
/// By itself it copies on from the end of the dump to the top of the stack, or if it finds none, until
/// memory cannot be read. A [plan](Self::plan) makes that cheaper, and carries it across very large frames.
#[derive(Debug)]
pub struct BpfProgram {
    plans: Map,
    outputs: RwLock<Vec<Arc<Output>>>,
    python: PythonReader,
}

/// Where the program writes into one ring.
#[derive(Debug)]
pub(crate) struct Output {
    /// The id that its records carry.
    pub id: u64,
    ring: RingKind,
    cpu: u32,
    outputs: Arc<Map>,
    refused: Arc<Map>,
    program: Arc<Program>,
    _event: EventFd,
}

impl BpfProgram {
    /// Loads the program, and attaches it to those of the `instances` that take stack dumps.
    pub(crate) fn attach(
        events: &[Event],
        instances: &[Instance],
        rings: &[CpuRings],
        copies_stacks: bool,
        host: &HostState,
    ) -> Result<Self, Refusal> {
        let attach = || Self::load_and_attach(events, instances, rings, copies_stacks, host);
        with_locked_memory(host, attach)
    }

    fn load_and_attach(
        events: &[Event],
        instances: &[Instance],
        rings: &[CpuRings],
        copies_stacks: bool,
        host: &HostState,
    ) -> io::Result<Self> {
        let object = aya_obj::Object::parse(OBJECT).map_err(io::Error::other)?;
        // With room for those that may come online.
        let present = CpuSet::present().as_slice().last().copied();
        let cpus = rings
            .iter()
            .map(|it| it.cpu)
            .chain(present)
            .max()
            .unwrap_or(0)
            + 1;
        let create = |name| create_map(&object, name, cpus);
        // The kernel runs one such program at a time on a CPU, so all can share the scratch space.
        let (plans, scratch, samples) = (create("plans")?, create("cpus")?, create("samples")?);
        let tops = create("tops")?;
        let (mut outputs, mut ring_maps) = (Vec::new(), Vec::new());
        for kind in [RingKind::Samples, RingKind::Switches] {
            let rings = || rings.iter().filter_map(|it| Some((it.cpu, it.get(kind)?)));
            let events = events_with_dumps(events, instances, kind);
            let (Some((_, ring)), Some((_, attr))) = (rings().next(), events.first()) else {
                continue;
            };
            let limits = create("limits")?;
            let maps = RingMaps {
                outputs: Arc::new(create("outputs")?),
                refused: Arc::new(create("refused")?),
                programs: create("programs")?,
            };
            limits.set(0, &bytes_of(limits_for(attr, ring, copies_stacks)))?;
            let own = [
                ("plans", &plans),
                ("cpus", &scratch),
                ("tops", &tops),
                ("limits", &limits),
                ("samples", &samples),
            ];
            let linked = link(&object, own.into_iter().chain(maps.named()))?;
            let enter = |(name, place)| {
                let program = load(&linked, name)?;
                (maps.programs)
                    .set(place, &program.as_fd().as_raw_fd().to_ne_bytes())
                    .map(|()| program)
            };
            let [first, others @ ..] = PROGRAMS;
            others.into_iter().try_for_each(|it| enter(it).map(drop))?;
            let program = Arc::new(enter(first)?);
            for (cpu, ring) in rings() {
                let shared = (&maps.outputs, &maps.refused, &program);
                outputs.push(Output::open((kind, cpu), ring, shared)?);
            }
            for (event, _) in events {
                // Tracepoints and probes refuse this type of program, and do without.
                let _ = program.attach_to(event);
            }
            ring_maps.push(maps);
        }
        Ok(Self {
            plans,
            outputs: RwLock::new(outputs),
            python: PythonReader::new(samples, ring_maps, cpus, host.clone()),
        })
    }

    /// Says what to copy for a thread, by its id in the initial pid namespace.
    ///
    /// `ranges` are ascending and page-aligned, and apply while the stack pointer is between the
    /// first one's start and the last one's end. On any other stack the program copies all that it
    /// can, up to `max_guess` bytes. A wrong plan can cut stacks short, but never
    /// makes them wrong.
    pub fn plan(&self, kernel_tid: u32, ranges: &[Range<u64>], max_guess: Option<u64>) {
        let ranges = without_smallest_gaps(ranges.to_vec());
        let bounds = ranges.first().zip(ranges.last());
        let stack = bounds.map_or(0..0, |(first, last)| first.start..last.end);
        let padded = ranges.into_iter().chain(std::iter::repeat(0..0));
        let all = std::iter::once(stack).chain(padded.take(MAX_RANGES));
        let words = all
            .flat_map(|it| [it.start, it.end])
            .chain([max_guess.unwrap_or(MAX_COPY)]);
        // The map evicts old plans by itself, and a thread without a plan gets the default copy.
        let _ = self.plans.set(kernel_tid, &bytes_of(words));
    }

    /// Has the frames of a Python interpreter copied at each sample, in every process that holds it at
    /// the same address. `layout` is the program's structure of that name, less its last word.
    pub fn read_python(&self, layout: &[u64]) -> Result<(), Refusal> {
        self.python.publish(layout)
    }

    pub(crate) fn output(&self, ring: RingKind, cpu: u32) -> Option<Arc<Output>> {
        let outputs = self.outputs.read().unwrap_or_else(PoisonError::into_inner);
        (outputs.iter().find(|it| (it.ring, it.cpu) == (ring, cpu))).cloned()
    }

    /// Has the program write into a ring of a CPU that has come online. If that fails, deep stacks
    /// are cut there.
    pub(crate) fn renew_output(&self, kind: RingKind, cpu: u32, ring: &Ring) {
        let mut outputs = self.outputs.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(like) = outputs.iter().find(|it| it.ring == kind)
            && let Ok(new) = Output::open(
                (kind, cpu),
                ring,
                (&like.outputs, &like.refused, &like.program),
            )
        {
            outputs.retain(|it| (it.ring, it.cpu) != (kind, cpu));
            outputs.push(new);
        }
    }
}

impl Output {
    fn open(
        (kind, cpu): (RingKind, u32),
        ring: &Ring,
        (outputs, refused, program): (&Arc<Map>, &Arc<Map>, &Arc<Program>),
    ) -> io::Result<Arc<Self>> {
        let event = open_output(cpu, ring)?;
        outputs.set(cpu, &event.as_fd().as_raw_fd().to_ne_bytes())?;
        Ok(Arc::new(Self {
            id: event.id()?,
            ring: kind,
            cpu,
            outputs: outputs.clone(),
            refused: refused.clone(),
            program: program.clone(),
            _event: event,
        }))
    }

    /// Attaches the program to a later event that writes into the same ring.
    pub fn attach_to(&self, event: &EventFd) -> io::Result<()> {
        self.program.attach_to(event)
    }

    /// Gives the number of the program's records that have found no room in the ring.
    pub fn lost_counter(&self) -> impl Fn() -> u64 + Send + use<> {
        let (map, cpu) = (self.refused.clone(), self.cpu);
        move || {
            let mut count = [0; 8];
            let _ = map.get(cpu, &mut count);
            u64::from_ne_bytes(count)
        }
    }
}

/// The events that write dumps into rings of this kind.
fn events_with_dumps<'a>(
    events: &'a [Event],
    instances: &'a [Instance],
    ring: RingKind,
) -> Vec<(&'a EventFd, &'a Attr)> {
    let instances = instances.iter().filter(|it| it.ring == ring);
    instances
        .flat_map(|it| it.fds.iter().zip(&it.events))
        .map(|(fd, &event)| (fd, &events[event].attr))
        .filter(|(_, attr)| attr.sample_type.contains(SampleType::STACK_USER))
        .collect()
}

/// The program's `struct limits`. The drain wakes when a ring is half full, and a burst with the
/// copy that ends it must fit into the other half.
fn limits_for(attr: &Attr, ring: &Ring, copies_stacks: bool) -> [u64; 6] {
    let ring = ring.size() as u64;
    let per_1024_ns = |per_second: u64| per_second * 1024 / 1_000_000_000;
    [
        u64::from(attr.sample_stack_user).saturating_sub(DUMP_SLACK),
        if copies_stacks {
            MAX_COPY.min(ring / 4)
        } else {
            0
        },
        per_1024_ns(MAX_BYTES_PER_SECOND),
        MAX_BURST,
        per_1024_ns(ring * MAX_RING_FILLS_PER_SECOND),
        MAX_COPY.min(ring / 8),
    ]
}

/// Before Linux 5.11, maps and programs count as locked memory, even for root.
fn with_locked_memory<T>(
    host: &HostState,
    load: impl FnOnce() -> io::Result<T>,
) -> Result<T, Refusal> {
    let limit = getrlimit(Resource::Memlock);
    if host.kernel < (5, 11) {
        let _ = setrlimit(
            Resource::Memlock,
            Rlimit {
                current: None,
                maximum: None,
            },
        );
    }
    let result = load();
    let _ = setrlimit(Resource::Memlock, limit);
    result.map_err(|error| explain(&error, host))
}

fn create_map(object: &aya_obj::Object, name: &str, cpus: u32) -> io::Result<Map> {
    let map = &object.maps[name];
    let entries = Some(map.max_entries()).filter(|&it| it > 0);
    Map::create(map.map_type(), map.value_size(), entries.unwrap_or(cpus))
}

fn link<'a>(
    object: &'a aya_obj::Object,
    maps: impl Iterator<Item = (&'a str, &'a Map)>,
) -> io::Result<aya_obj::Object> {
    let mut linked = object.clone();
    let maps = maps.map(|(name, map)| (name, map.as_fd().as_raw_fd(), &object.maps[name]));
    linked
        .relocate_maps(maps, &HashSet::new())
        .map_err(io::Error::other)?;
    Ok(linked)
}

fn load(linked: &aya_obj::Object, name: &str) -> io::Result<Program> {
    let function = &linked.functions[&linked.programs[name].function_key()];
    Program::load(&function.instructions, &linked.license)
}

fn open_output(cpu: u32, ring: &Ring) -> io::Result<EventFd> {
    let mut attr = Attr {
        config: BPF_OUTPUT,
        sample_period: 1,
        ..dummy_attr()
    };
    attr.sample_type |= SampleType::RAW;
    attr.flags -= AttrFlags::DISABLED;
    let event = EventFd::open(&attr, Subject::Everything, Some(cpu), None)?;
    event.write_into(ring.owner())?;
    Ok(event)
}

fn bytes_of(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_ne_bytes).collect()
}

/// Joins neighbours until the program has room for them all.
fn without_smallest_gaps(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    while ranges.len() > MAX_RANGES {
        let gap_before = |&index: &usize| ranges[index].start.wrapping_sub(ranges[index - 1].end);
        let index = (1..ranges.len()).min_by_key(gap_before).unwrap_or(1);
        ranges[index - 1].end = ranges.remove(index).end;
    }
    ranges
}

fn explain(error: &io::Error, host: &HostState) -> Refusal {
    let cause = format!("the BPF program cannot be loaded: {error}");
    let has_capabilities =
        host.has(Capability::SysAdmin) || host.has(Capability::Bpf) && host.is_privileged();
    let fix = match error.raw_os_error() {
        _ if host.kernel < (5, 5) => "use Linux 5.5 or later",
        Some(libc::EMFILE | libc::ENFILE) => "raise `ulimit -n`",
        Some(libc::ENOSYS) if !host.seccomp => "use a kernel with CONFIG_BPF_SYSCALL",
        _ if host.in_user_namespace => "run prec outside the user namespace",
        Some(libc::EPERM | libc::EACCES) if !has_capabilities => {
            "run prec as root, or with CAP_BPF and CAP_PERFMON"
        }
        _ if host.seccomp => "allow bpf(2) in the seccomp profile",
        Some(libc::EPERM) if host.kernel < (5, 11) => "raise `ulimit -l`",
        _ => "look in `dmesg`; lockdown or a security module may forbid it",
    };
    Refusal::new(cause, fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plan_with_too_many_ranges_keeps_them_all_and_its_largest_gaps() {
        let starts = [0, 100, 103, 200, 300, 302, 400, 500, 600, 700];
        let ranges = without_smallest_gaps(starts.map(|it| it..it + 1).to_vec());
        assert_eq!(ranges.len(), MAX_RANGES);
        assert_eq!(ranges[..4], [0..1, 100..104, 200..201, 300..303]);
    }
}
