//! Tells the frames that every program has from the user's own.
//!
//! Text leaves the former out where they only pass their time on. In doubt a function is the user's.

use crate::profile::BinaryKind;

/// Starts of the names of the C library, the loader and the compilers' support libraries.
const LIBRARIES: &[&str] = &[
    "libc.so",
    "libc-2.",
    "libpthread.so",
    "libpthread-2.",
    "ld-linux",
    "ld-2.",
    "ld-musl",
    "libstdc++.so",
    "libc++.so",
    "libgcc_s.so",
];

/// What starts a program or a thread from within its own binary. A static glibc's `start_thread`
/// and `clone` are not here, since programs have functions of their own by those names.
const START_UP: &[&str] = &[
    "_start",
    "_start_c",
    "__libc_start_main",
    "__libc_start_main_impl",
    "__libc_start_call_main",
    "libc_start_main_stage2",
    "__clone",
    "__clone3",
    "__GI___clone3",
    "execute_native_thread_routine",
    "__rust_try",
    "runtime.main",
    "runtime.goexit",
    "runtime.goexit.abi0",
];

/// The same, by the start of the name.
const START_UP_PREFIXES: &[&str] = &[
    "std::rt::",
    "std::panicking::try",
    "std::panicking::catch_unwind",
    "std::panic::catch_unwind",
    "std::sys::backtrace::__rust_begin_short_backtrace",
    "std::sys_common::backtrace::__rust_begin_short_backtrace",
    "std::sys::pal::unix::thread::",
    "std::sys::thread::",
    "std::thread::Builder::spawn_unchecked",
    "std::thread::lifecycle::",
    "std::thread::_State_impl",
    "core::ops::function::",
];

/// Whether a function is the kernel's, a system library's, or start-up code.
pub(super) fn is_boilerplate(name: &str, binary: &str, kind: BinaryKind) -> bool {
    let name = name.trim_start_matches('<');
    let is_start_up =
        || START_UP.contains(&name) || START_UP_PREFIXES.iter().any(|it| name.starts_with(it));
    match kind {
        BinaryKind::Kernel => true,
        BinaryKind::User => LIBRARIES.iter().any(|it| binary.starts_with(it)) || is_start_up(),
        _ => false,
    }
}
