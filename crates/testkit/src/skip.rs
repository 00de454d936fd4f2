//! Skipping a test visibly.

use std::io::{self, Write};
use std::{env, thread};

/// Says that the running test, or a part of it, is skipped. Under CI it fails the test instead.
pub fn skip(reason: &str) {
    let under_ci = env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false");
    assert!(!under_ci, "a test may not skip under CI: {reason}");
    announce(reason);
}

pub(crate) fn announce(reason: &str) {
    let current = thread::current();
    let line = format!("SKIPPED {}: {reason}\n", current.name().unwrap_or("test"));
    // The harness swallows `eprintln!` in a test that passes, but not a direct write.
    let _ = io::stderr().write_all(line.as_bytes());
}
