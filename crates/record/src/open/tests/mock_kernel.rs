//! Machines with hardware counters, as far as `perf_event_open` shows them.
//!
//! Each answers as its driver in the kernel does. What it accepts becomes a real event that counts nothing.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use libc::{EACCES, EINVAL, ENOENT, EOPNOTSUPP};
use prec_format::{Attr, AttrFlags as Flag, SampleType};
use rustc_hash::FxHashMap;

use crate::dummy::dummy_attr;
use crate::host::CpuSet;
use crate::sys::{EventFd, OPEN_HOOK, Subject};

pub const CPUS: std::ops::Range<u32> = 0..4;
/// The type of AMD's `ibs_op`.
const IBS: u32 = 11;
/// The generic events that all these have: `cycles` and `instructions`.
const COMMON_EVENTS: u64 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cpu {
    /// A guest that was given no counters.
    Virtual,
    /// A guest whose counters cannot interrupt.
    CountingOnly,
    Intel,
    IntelHybrid,
    Amd,
    Apple,
    BigLittle,
    /// Only the big cores' PMU has a driver.
    BigOnly,
}

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub cpu: Cpu,
    pub kernel: (u32, u32),
    /// Otherwise `perf_event_paranoid` is 2.
    pub is_root: bool,
}

/// A core PMU's name, its type, and its CPUs if sysfs lists them.
pub type Pmu = (&'static str, u32, Option<[u32; 2]>);

impl Machine {
    pub fn pmus(self) -> Vec<Pmu> {
        let (low, high) = (Some([0, 1]), Some([2, 3]));
        match self.cpu {
            Cpu::Virtual => vec![],
            Cpu::CountingOnly | Cpu::Intel | Cpu::Amd => vec![("cpu", 4, None)],
            Cpu::IntelHybrid => vec![("cpu_core", 4, low), ("cpu_atom", 10, high)],
            Cpu::Apple => vec![
                ("apple_icestorm_pmu", 8, low),
                ("apple_firestorm_pmu", 9, high),
            ],
            Cpu::BigLittle => vec![("armv8_cortex_a55", 8, low), ("armv8_cortex_a76", 9, high)],
            Cpu::BigOnly => vec![("armv8_cortex_a76", 9, low)],
        }
    }

    /// The hardware PMU that takes the event, if it needs one, or the errno.
    fn answer(
        self,
        attr: &Attr,
        subject: Subject<'_>,
        cpu: Option<u32>,
    ) -> Result<Option<u32>, i32> {
        let has = |flags| attr.flags.intersects(flags);
        if !self.is_root && !has(Flag::EXCLUDE_KERNEL) {
            return Err(EACCES);
        }
        if has(Flag::INHERIT)
            && attr.sample_type.contains(SampleType::READ)
            && self.kernel < (6, 12)
        {
            return Err(EINVAL);
        }
        let pmu = match attr.kind {
            Attr::SOFTWARE => None,
            _ => Some(self.filter(attr, self.route(attr, cpu)?)?),
        };
        match subject {
            Subject::Thread(_) => Ok(pmu),
            _ if self.is_root => Ok(pmu),
            _ => Err(EACCES),
        }
    }

    /// Finds the PMU, as `perf_init_event` does.
    fn route(self, attr: &Attr, cpu: Option<u32>) -> Result<Pmu, i32> {
        let is_arm = matches!(self.cpu, Cpu::Apple | Cpu::BigLittle | Cpu::BigOnly);
        let is_generic = matches!(attr.kind, Attr::HARDWARE | Attr::HW_CACHE);
        let named = match is_generic {
            true => (attr.config >> 32) as u32,
            false if attr.kind == Attr::RAW && is_arm => 0,
            false => attr.kind,
        };
        if is_generic && named != 0 && is_arm && self.kernel < (6, 6) {
            // Before 5.13 the high half was part of the event's number.
            return Err(if self.kernel < (5, 13) {
                EINVAL
            } else {
                ENOENT
            });
        }
        let takes = |&(_, kind, cpus): &Pmu| {
            // x86 hands a plain config to the PMU of the raw type alone. Arm offers it to each.
            let is_asked = kind == named || named == 0 && (is_arm || kind == Attr::RAW);
            is_asked && cpus.zip(cpu).is_none_or(|(cpus, cpu)| cpus.contains(&cpu))
        };
        self.pmus().into_iter().find(takes).ok_or(ENOENT)
    }

    /// The driver's own checks.
    fn filter(self, attr: &Attr, (name, kind, _): Pmu) -> Result<u32, i32> {
        let has = |flags| attr.flags.intersects(flags);
        let (precision, event) = (attr.flags.precise_ip(), attr.config & 0xffff_ffff);
        let is_missing = attr.kind == Attr::HARDWARE && event >= COMMON_EVENTS;
        let exclusions = Flag::EXCLUDE_USER
            | Flag::EXCLUDE_KERNEL
            | Flag::EXCLUDE_HV
            | Flag::EXCLUDE_HOST
            | Flag::EXCLUDE_GUEST;
        match self.cpu {
            Cpu::Amd if precision == 3 => Err(EOPNOTSUPP),
            Cpu::Amd if precision > 0 && event != 0 => Err(ENOENT),
            Cpu::Amd if precision > 0 && has(exclusions) => Err(EINVAL),
            Cpu::Amd if precision > 0 => Ok(IBS),
            Cpu::Intel | Cpu::IntelHybrid if precision == 3 && name != "cpu_core" => {
                Err(EOPNOTSUPP)
            }
            _ if is_missing && name != "cpu_core" => Err(ENOENT),
            Cpu::Apple if !has(Flag::EXCLUDE_GUEST) => Err(EOPNOTSUPP),
            Cpu::CountingOnly if attr.sample_period != 0 => Err(EOPNOTSUPP),
            _ => Ok(kind),
        }
    }

    /// Runs `work` with this machine answering the thread's calls.
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        OPEN_HOOK.set(Some(open));
        MACHINE.set(Some(self));
        let result = work();
        MACHINE.set(None);
        result
    }
}

/// A call that was accepted.
#[derive(Clone, Debug)]
pub struct Accepted {
    pub attr: Attr,
    pub pmu: Option<u32>,
}

thread_local! {
    static MACHINE: Cell<Option<Machine>> = const { Cell::new(None) };
    static ACCEPTED: RefCell<FxHashMap<RawFd, Accepted>> = RefCell::default();
}

/// What the machine was told when it opened `fd`.
pub fn accepted(fd: &EventFd) -> Accepted {
    ACCEPTED.with_borrow(|all| all[&fd.as_fd().as_raw_fd()].clone())
}

/// `None` leaves the call to the kernel.
fn open(
    attr: &Attr,
    subject: Subject<'_>,
    cpu: Option<u32>,
    leader: Option<&EventFd>,
) -> Option<io::Result<EventFd>> {
    let machine = MACHINE.take()?;
    let answer = machine.answer(attr, subject, cpu).and_then(|pmu| {
        // A group cannot span two hardware PMUs.
        match leader.and_then(|it| accepted(it).pmu).zip(pmu) {
            Some((leaders, own)) if leaders != own => Err(EINVAL),
            _ => Ok(pmu),
        }
    });
    let opened = answer
        .map_err(io::Error::from_raw_os_error)
        .and_then(|pmu| {
            let real_cpu = CpuSet::online().as_slice()[0];
            let fd = EventFd::open(&dummy_attr(), Subject::Thread(0), Some(real_cpu), None)?;
            let attr = attr.clone();
            ACCEPTED
                .with_borrow_mut(|all| all.insert(fd.as_fd().as_raw_fd(), Accepted { attr, pmu }));
            Ok(fd)
        });
    MACHINE.set(Some(machine));
    Some(opened)
}
