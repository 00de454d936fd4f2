//! Survives the truncation of a file that we have mapped.
//!
//! Touching a page past a file's new end raises SIGBUS. The handler puts zero pages over the rest
//! of that mapping, if it is one of ours, and marks it as damaged. Any other SIGBUS stays fatal.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Mutex, Once, OnceLock, PoisonError};

/// Slots are reused but never freed, so that the handler can walk them without a lock.
struct Slot {
    /// Zero while the slot is free.
    start: AtomicUsize,
    end: AtomicUsize,
    damaged: AtomicBool,
    next: Option<&'static Slot>,
}

static SLOTS: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());
/// Its lock also serialises additions to `SLOTS`.
static FREE: Mutex<Vec<&'static Slot>> = Mutex::new(Vec::new());
static PAGE_SIZE: AtomicUsize = AtomicUsize::new(0);
static PREVIOUS: OnceLock<libc::sigaction> = OnceLock::new();

/// Protects one mapping. It must be dropped before the mapping is.
pub(crate) struct Guard(&'static Slot);

impl Guard {
    pub(crate) fn new(mapping: &memmap2::Mmap) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(install);

        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        let slot = free.pop().unwrap_or_else(|| {
            let slot: &Slot = Box::leak(Box::new(Slot {
                start: AtomicUsize::new(0),
                end: AtomicUsize::new(0),
                damaged: AtomicBool::new(false),
                next: first_slot(),
            }));
            SLOTS.store(ptr::from_ref(slot).cast_mut(), SeqCst);
            slot
        });
        let range = mapping.as_ptr_range();
        slot.damaged.store(false, SeqCst);
        slot.end.store(range.end as usize, SeqCst);
        slot.start.store(range.start as usize, SeqCst);
        Self(slot)
    }

    pub(crate) fn is_damaged(&self) -> bool {
        self.0.damaged.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.start.store(0, SeqCst);
        let mut free = FREE.lock().unwrap_or_else(PoisonError::into_inner);
        free.push(self.0);
    }
}

fn first_slot() -> Option<&'static Slot> {
    // SAFETY: `SLOTS` is null or points to a leaked slot, which is only ever shared.
    unsafe { SLOTS.load(SeqCst).as_ref() }
}

fn install() {
    PAGE_SIZE.store(rustix::param::page_size(), SeqCst);
    // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature of SA_SIGINFO.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        PREVIOUS.get_or_init(|| action);
        action.sa_sigaction = on_sigbus as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, ptr::null_mut());
    }
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`; its address counts only for a fault.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr() as usize) };
    if is_fault && repair(address) {
        return;
    }
    if let Some(previous) = PREVIOUS.get() {
        // SAFETY: both calls are allowed in a handler. A fault repeats by itself on return.
        unsafe {
            libc::sigaction(signal, previous, ptr::null_mut());
            if !is_fault {
                libc::raise(signal);
            }
        }
    }
}

fn repair(address: usize) -> bool {
    for slot in std::iter::successors(first_slot(), |slot| slot.next) {
        let (start, end) = (slot.start.load(SeqCst), slot.end.load(SeqCst));
        // The second look at `start` rejects a slot that changed hands between the two loads.
        if start == 0 || !(start..end).contains(&address) || slot.start.load(SeqCst) != start {
            continue;
        }
        slot.damaged.store(true, SeqCst);
        let page = address & !(PAGE_SIZE.load(SeqCst) - 1);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the range is part of our own read-only mapping, which the faulting thread has
        // borrowed and so keeps alive.
        let zeros = unsafe { libc::mmap(page as _, end - page, libc::PROT_READ, flags, -1, 0) };
        return zeros != libc::MAP_FAILED;
    }
    false
}
