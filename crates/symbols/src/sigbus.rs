//! Survives the truncation of a file that we have mapped.
//!
//! Touching a page past a file's new end raises SIGBUS. The handler puts zero pages over the rest
//! of that mapping, if it is one of ours, and marks it as damaged. Any other SIGBUS has the effect
//! that it would have without us, and the handler stays.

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
/// The previous handler has been reset to the default action, as Rust's own does after one signal.
static PREVIOUS_IS_RESET: AtomicBool = AtomicBool::new(false);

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
    install_handler(PREVIOUS.get_or_init(current_action));
}

fn current_action() -> libc::sigaction {
    // SAFETY: all zeros is a valid `sigaction`, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGBUS, ptr::null(), &mut action);
        action
    }
}

/// Installs our handler with the mask that the previous one expects to run under.
fn install_handler(previous: &libc::sigaction) {
    let mut action = *previous;
    action.sa_sigaction = on_sigbus as *const () as usize;
    action.sa_flags = previous.sa_flags & !libc::SA_RESETHAND | libc::SA_SIGINFO | libc::SA_ONSTACK;
    // SAFETY: the handler has the signature of SA_SIGINFO, and the call is allowed in a handler.
    unsafe { libc::sigaction(libc::SIGBUS, &action, ptr::null_mut()) };
}

extern "C" fn on_sigbus(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a valid `siginfo_t`; its address counts only for a fault.
    let (is_fault, address) = unsafe { ((*info).si_code > 0, (*info).si_addr() as usize) };
    if is_fault && map_zeros_at(address) {
        return;
    }
    let Some(previous) = PREVIOUS.get() else {
        return;
    };
    let handler = match PREVIOUS_IS_RESET.load(SeqCst) {
        true => libc::SIG_DFL,
        false => previous.sa_sigaction,
    };
    match handler {
        libc::SIG_IGN if !is_fault => {}
        // SAFETY: both calls are allowed in a handler.
        libc::SIG_DFL | libc::SIG_IGN => unsafe {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        },
        _ => {
            type Plain = extern "C" fn(c_int);
            type WithInfo = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
            // SAFETY: it is the function that was installed, with the signature that its flags give.
            unsafe {
                match previous.sa_flags & libc::SA_SIGINFO {
                    0 => std::mem::transmute::<usize, Plain>(handler)(signal),
                    _ => std::mem::transmute::<usize, WithInfo>(handler)(signal, info, context),
                }
            }
            if previous.sa_flags & libc::SA_RESETHAND != 0
                || current_action().sa_sigaction == libc::SIG_DFL
            {
                PREVIOUS_IS_RESET.store(true, SeqCst);
            }
            install_handler(previous);
        }
    }
}

fn map_zeros_at(address: usize) -> bool {
    for slot in std::iter::successors(first_slot(), |slot| slot.next) {
        let (start, end) = (slot.start.load(SeqCst), slot.end.load(SeqCst));
        // The second look at `start` rejects a slot that was reused between the two loads.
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

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use memmap2::Mmap;

    use super::*;

    const SIZE: usize = 1 << 16;

    /// A mapping whose every page faults.
    fn truncated() -> Mmap {
        let file = tempfile::tempfile().unwrap();
        file.set_len(SIZE as u64).unwrap();
        // SAFETY: none, on purpose: the faults are what is tested.
        let map = unsafe { Mmap::map(&file) }.unwrap();
        file.set_len(0).unwrap();
        map
    }

    /// As a program's own handler would: maps memory over a fault, and ignores a signal that was sent.
    extern "C" fn foreign_handler(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the only faults are at the start of a mapping of this size.
        unsafe {
            if (*info).si_code > 0 {
                libc::mmap((*info).si_addr(), SIZE, libc::PROT_READ, flags, -1, 0);
            }
        }
    }

    /// Takes two foreign signals, each followed by a fault in a guarded mapping if there are guards.
    fn run_case(previous: &str, source: &str, is_guarded: bool) {
        let mut action = current_action();
        action.sa_sigaction = match previous {
            "default" => libc::SIG_DFL,
            "ignore" => libc::SIG_IGN,
            "rust" => action.sa_sigaction,
            _ => foreign_handler as *const () as usize,
        };
        action.sa_flags = libc::SA_SIGINFO
            | if previous == "once" {
                libc::SA_RESETHAND
            } else {
                0
            };
        // SAFETY: each of these handlers has the signature of SA_SIGINFO.
        unsafe { libc::sigaction(libc::SIGBUS, &action, ptr::null_mut()) };
        for _ in 0..2 {
            let ours = truncated();
            let guard = is_guarded.then(|| Guard::new(&ours));
            match source {
                // SAFETY: it takes no pointer.
                "sent" => drop(unsafe { libc::raise(libc::SIGBUS) }),
                _ => assert_eq!(std::hint::black_box(&truncated()[..])[0], 0),
            }
            std::io::stderr().write_all(b"signalled ").unwrap();
            if let Some(guard) = guard {
                assert!(std::hint::black_box(&ours[..])[0] == 0 && guard.is_damaged());
            }
            std::io::stderr().write_all(b"read ").unwrap();
        }
    }

    #[test]
    fn a_foreign_signal_does_what_it_would_without_us_and_the_guard_stays() {
        if let Ok(case) = std::env::var("PREC_TEST_SIGBUS") {
            let words: Vec<_> = case.split(' ').collect();
            return run_case(words[0], words[1], words[2] == "guarded");
        }
        let scratch = tempfile::tempdir().unwrap();
        let mut survivors = 0;
        for previous in ["rust", "default", "ignore", "own", "once"] {
            for source in ["sent", "fault"] {
                let [bare, guarded] = ["bare", "guarded"].map(|guards| {
                    let mut child = Command::new(std::env::current_exe().unwrap());
                    child
                        .arg("a_foreign_signal_does_what")
                        .current_dir(&scratch);
                    child.env("PREC_TEST_SIGBUS", format!("{previous} {source} {guards}"));
                    let ended = child.output().unwrap();
                    let steps = String::from_utf8(ended.stderr).unwrap();
                    (ended.status.code(), ended.status.signal(), steps)
                });
                assert_eq!(guarded, bare, "{previous} {source}");
                survivors += usize::from(guarded.0 == Some(0));
            }
        }
        assert_eq!(survivors, 3);
    }
}
