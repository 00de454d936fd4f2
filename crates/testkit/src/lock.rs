//! A lock across the threads and processes of one test run, so that a test can have the machine alone.

use std::cell::RefCell;
use std::fs::File;
use std::rc::{Rc, Weak};

use rustix::fs::{FlockOperation, flock};

thread_local! {
    static HELD: RefCell<Weak<File>> = const { RefCell::new(Weak::new()) };
}

/// Waits for the lock. All locks of a thread share one file, or a test would deadlock on its second.
pub(crate) fn acquire(exclusive: bool) -> Rc<File> {
    let held = HELD.with_borrow(Weak::upgrade);
    let is_first = held.is_none();
    let file = held.unwrap_or_else(|| {
        let test_binary = std::env::current_exe().expect("the test's own path");
        let directory = test_binary.parent().expect("the test's directory");
        Rc::new(File::open(directory).expect("opening the test's directory"))
    });
    if exclusive || is_first {
        let operation = match exclusive {
            true => FlockOperation::LockExclusive,
            false => FlockOperation::LockShared,
        };
        rustix::io::retry_on_intr(|| flock(&*file, operation)).expect("locking");
    }
    HELD.set(Rc::downgrade(&file));
    file
}
