//! The memory that the kernel writes records into.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use prec_util::tracepoint::Field;

use crate::sys::EventFd;

/// Where the kernel's and our position stand in the header page. Both count up without wrapping.
const HEAD: usize = 1024;
const TAIL: usize = 1032;
/// A ring of stacks at switches wakes its reader this many times in each lap.
pub(crate) const SWITCH_RING_WAKEUPS: usize = 4;

#[derive(Debug)]
pub(crate) struct Ring {
    map: MmapRaw,
    size: usize,
    owner: Arc<EventFd>,
}

impl Ring {
    /// `size` is a power of two and at least a page.
    pub fn map(owner: EventFd, size: usize) -> io::Result<Self> {
        // Writable, or else the kernel silently overwrites what we have not read.
        let map = MmapOptions::new()
            .len(rustix::param::page_size() + size)
            .map_raw(owner.as_fd().as_raw_fd())?;
        let owner = Arc::new(owner);
        Ok(Self { map, size, owner })
    }

    pub fn owner(&self) -> &Arc<EventFd> {
        &self.owner
    }

    pub fn size(&self) -> usize {
        self.size
    }

    fn position(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the offset is aligned and within the header page, which lives as long as `self`,
        // and the kernel too accesses these words atomically.
        unsafe { AtomicU64::from_ptr(self.map.as_mut_ptr().add(offset).cast()) }
    }

    /// How many bytes have been consumed.
    pub fn tail(&self) -> u64 {
        self.position(TAIL).load(Ordering::Relaxed)
    }

    /// Shows `read` the unread bytes, in two parts if they wrap around, and then frees them.
    pub fn consume(&mut self, read: impl FnOnce(&[u8], &[u8])) {
        let head = self.position(HEAD).load(Ordering::Acquire);
        let tail = self.tail();
        if head == tail {
            return;
        }
        let len = head.wrapping_sub(tail).min(self.size as u64) as usize;
        let start = tail as usize & (self.size - 1);
        let first = len.min(self.size - start);
        // SAFETY: both parts lie in the data area, which is the last `size` bytes of the mapping,
        // and the kernel leaves them alone until the tail moves.
        let (first, second) = unsafe {
            let data = self.map.as_ptr().add(self.map.len() - self.size);
            (
                std::slice::from_raw_parts(data.add(start), first),
                std::slice::from_raw_parts(data, len - first),
            )
        };
        read(first, second);
        self.position(TAIL).store(head, Ordering::Release);
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.owner.as_fd()
    }
}

/// Which of a CPU's rings, by what it carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RingKind {
    /// Mapping, task and switch records.
    Sideband,
    /// The samples of the user's events.
    Samples,
    /// The stacks that are taken at switches.
    Switches,
    /// The scheduler's tracepoints.
    Scheduler,
}

/// A CPU's ring of [`RingKind::Scheduler`], and the events that write into it.
pub(crate) struct SchedulerRing {
    pub ring: Ring,
    /// The index of the first of them.
    pub first_event: usize,
    /// Wake-ups with stacks, wake-ups without, and the others.
    pub events: Vec<EventFd>,
    /// Where a wake-up says who was woken.
    pub woken: Field,
}

pub(crate) struct CpuRings {
    pub cpu: u32,
    pub sideband: Ring,
    pub samples: Option<Ring>,
    pub switches: Option<Ring>,
    pub scheduler: Option<SchedulerRing>,
}

impl CpuRings {
    pub fn get(&self, kind: RingKind) -> Option<&Ring> {
        match kind {
            RingKind::Sideband => Some(&self.sideband),
            RingKind::Samples => self.samples.as_ref(),
            RingKind::Switches => self.switches.as_ref(),
            RingKind::Scheduler => self.scheduler.as_ref().map(|it| &it.ring),
        }
    }
}
