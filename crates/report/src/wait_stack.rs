//! Tells from a stack what a thread waited for, and which function made the call.
//!
//! Names only label a wait. When a kernel renames a function, the kind comes from the user
//! frames or is "other", and the time stays on its stack.

use crate::profile::{BinaryKind, Code, Frame};
use crate::wait_kind::WaitKind::{self, Child, Condition, Io, Lock, Poll, Sleep};

/// Parts of kernel function names.
const IN_KERNEL: &[(WaitKind, &[&str])] = &[
    (
        Io,
        &[
            "io_schedule",
            "pipe_read",
            "pipe_write",
            "folio_wait",
            "wait_on_page",
            "wait_on_buffer",
        ],
    ),
    (
        Io,
        &[
            "vfs_read",
            "vfs_write",
            "sys_read",
            "sys_write",
            "sys_pread",
            "sys_pwrite",
            "sys_open",
        ],
    ),
    (
        Io,
        &[
            "recvmsg",
            "sendmsg",
            "sys_recv",
            "sys_send",
            "sys_accept",
            "sys_connect",
            "splice",
        ],
    ),
    (
        Io,
        &[
            "fsync",
            "sys_sync",
            "balance_dirty_pages",
            "jbd2_",
            "io_getevents",
            "filemap_fault",
        ],
    ),
    (
        Lock,
        &[
            "futex",
            "mutex_lock",
            "rwsem_down",
            "semtimedop",
            "sys_flock",
            "fcntl_setlk",
        ],
    ),
    (
        Sleep,
        &[
            "nanosleep",
            "msleep",
            "sys_pause",
            "sigsuspend",
            "sigtimedwait",
        ],
    ),
    (
        Poll,
        &[
            "ep_poll",
            "epoll_",
            "sys_poll",
            "sys_ppoll",
            "do_select",
            "sys_pselect",
            "io_cqring_wait",
        ],
    ),
    (
        Child,
        &[
            "do_wait",
            "kernel_wait",
            "sys_wait",
            "vfork",
            "kernel_clone",
        ],
    ),
];

/// Whole names of C library calls, without the decorations that `undecorated` removes.
const LIBRARY_CALLS: &[(WaitKind, &[&str])] = &[
    (
        Sleep,
        &[
            "nanosleep",
            "clock_nanosleep",
            "usleep",
            "sleep",
            "pause",
            "sigsuspend",
            "sigtimedwait",
        ],
    ),
    (
        Poll,
        &[
            "poll",
            "ppoll",
            "select",
            "pselect",
            "epoll_wait",
            "epoll_pwait",
            "epoll_pwait2",
        ],
    ),
    (
        Io,
        &[
            "read", "write", "readv", "writev", "pread", "pwrite", "preadv", "pwritev", "open",
            "openat",
        ],
    ),
    (
        Io,
        &[
            "recv", "recvfrom", "recvmsg", "send", "sendto", "sendmsg", "accept", "accept4",
            "connect",
        ],
    ),
    (
        Io,
        &[
            "fsync",
            "fdatasync",
            "sync",
            "msync",
            "sendfile",
            "splice",
            "copy_file_range",
        ],
    ),
    (Lock, &["flock", "lockf", "semop", "semtimedop"]),
    (
        Child,
        &[
            "wait",
            "wait4",
            "waitpid",
            "waitid",
            "vfork",
            "posix_spawn",
            "system",
        ],
    ),
];

/// Parts of the names of functions in threading libraries and language runtimes.
const IN_RUNTIME: &[(WaitKind, &[&str])] = &[
    (
        Lock,
        &[
            "futex",
            "lll_lock",
            "mutex_lock",
            "mutex_timedlock",
            "rwlock",
            "lock_contended",
            "sem_wait",
        ],
    ),
    (Poll, &["runtime.netpoll", "runtime.epollwait"]),
    (Sleep, &["runtime.usleep"]),
];

const CONDITIONS: &[&str] = &[
    "cond_wait",
    "cond_timedwait",
    "cond_clockwait",
    "Condvar",
    "condition_variable",
    "pthread_join",
    "pthread_clockjoin",
    "barrier_wait",
    "thread::park",
    "Parker",
    "mpmc::",
    "runtime.notesleep",
    "runtime.notetsleep",
];

const RUNTIME_LIBRARIES: &[&str] = &[
    "libc.",
    "libc-",
    "libpthread",
    "librt",
    "ld-",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libstd-",
    "[vdso]",
];

/// Starts of the names of runtime functions that end up inside the program's own binary.
const RUNTIME_PREFIXES: &[&str] = &[
    "__",
    "_IO_",
    "pthread_",
    "lll_",
    "futex_",
    "sem_",
    "std::",
    "core::",
    "alloc::",
    "parking_lot",
    "crossbeam",
    "mio::",
    "tokio::",
    "rustix::",
    "runtime.",
    "runtime/",
    "sync.",
    "syscall",
    "internal/",
    "os.",
];

impl WaitKind {
    /// Classifies a blocked thread by its `frames`, the innermost first.
    pub(crate) fn of_stack(code: &Code, frames: &[Frame]) -> Self {
        let name = |frame: &Frame| code.functions[frame.function].name.as_str();
        let (kernel, runtime, _) = split_frames(code, frames);
        let search = |table: &[(Self, &[&str])], matches: &dyn Fn(&str) -> bool| {
            Some(
                table
                    .iter()
                    .find(|(_, names)| names.iter().any(|n| matches(n)))?
                    .0,
            )
        };
        let by_kernel = kernel
            .iter()
            .find_map(|f| search(IN_KERNEL, &|part| name(f).contains(part)));
        let by_user = || {
            runtime.iter().find_map(|f| {
                search(LIBRARY_CALLS, &|call| undecorated(name(f)) == call)
                    .or_else(|| search(IN_RUNTIME, &|part| name(f).contains(part)))
            })
        };
        let is_condition = |f: &Frame| CONDITIONS.iter().any(|part| name(f).contains(part));
        // On waking, a condition variable takes its mutex again, and that is a true lock.
        let relocks = runtime.iter().any(|f| name(f).contains("mutex_cond_lock"));
        let is_idle = !relocks && runtime.iter().any(is_condition);
        match by_kernel.or_else(by_user) {
            Some(Lock) | None if is_idle => Condition,
            Some(kind) => kind,
            None if frames.is_empty() => Self::Unknown,
            None => Self::Other,
        }
    }
}

/// Splits `frames`, the innermost first, into the kernel's, the runtime's and the rest.
pub(crate) fn split_frames<'a>(
    code: &Code,
    frames: &'a [Frame],
) -> (&'a [Frame], &'a [Frame], &'a [Frame]) {
    let in_kernel = |frame: &&Frame| code.binary_of(frame.function).kind == BinaryKind::Kernel;
    let (kernel, user) = frames.split_at(frames.iter().take_while(in_kernel).count());
    let in_runtime = |frame: &&Frame| {
        let name = code.functions[frame.function]
            .name
            .trim_start_matches(['<', '&']);
        let binary = code.binary_of(frame.function).name();
        RUNTIME_LIBRARIES
            .iter()
            .any(|start| binary.starts_with(start))
            || RUNTIME_PREFIXES.iter().any(|start| name.starts_with(start))
            || name.ends_with("@plt")
            || LIBRARY_CALLS
                .iter()
                .any(|(_, calls)| calls.contains(&undecorated(name)))
    };
    let (runtime, program) = user.split_at(user.iter().take_while(in_runtime).count());
    (kernel, runtime, program)
}

/// glibc knows `pread` as `__GI___libc_pread64`, among other names.
pub(crate) fn undecorated(mut name: &str) -> &str {
    for prefix in ["GI_", "libc_"] {
        name = name.trim_start_matches('_');
        name = name.strip_prefix(prefix).unwrap_or(name);
    }
    for suffix in ["_nocancel", "_time64", "64"] {
        name = name.strip_suffix(suffix).unwrap_or(name);
    }
    name.trim_start_matches('_')
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Binary, Function};

    /// Frames come innermost first; `k:` marks the kernel's and `c:` libc's.
    fn classify(stack: &str) -> (&'static str, String) {
        let mut code = Code::default();
        for (path, kind) in [
            ("app", BinaryKind::User),
            ("/lib/libc.so.6", BinaryKind::User),
            ("k", BinaryKind::Kernel),
        ] {
            code.binaries.push(Binary {
                path: path.into(),
                build_id: None,
                kind,
            });
        }
        let frame = |word: &str| {
            let place = [(2, "k:"), (1, "c:"), (0, "")].into_iter();
            let (binary, name) = place
                .filter_map(|(n, p)| Some((n, word.strip_prefix(p)?)))
                .next()
                .unwrap();
            let function = code.functions.intern(Function {
                name: name.into(),
                is_named: true,
                binary,
            });
            Frame {
                function,
                inlined: false,
                source: None,
                start_line: 0,
                go: None,
            }
        };
        let frames: Vec<_> = stack.split_whitespace().map(frame).collect();
        let caller = split_frames(&code, &frames)
            .2
            .first()
            .map(|&frame| code.label(frame));
        (
            WaitKind::of_stack(&code, &frames).name(),
            caller.unwrap_or_default(),
        )
    }

    #[test]
    fn kinds_come_from_the_kernel_frames_or_else_the_user_frames() {
        for (stack, kind, caller) in [
            (
                "k:schedule k:futex_wait c:syscall take main",
                "lock",
                "take",
            ),
            (
                "k:futex_wait c:libc.so.6+0x1 c:pthread_cond_wait idle",
                "lock (condition)",
                "idle",
            ),
            (
                "c:__lll_lock_wait c:__pthread_mutex_cond_lock c:pthread_cond_wait f",
                "lock",
                "f",
            ),
            ("k:io_schedule k:filemap_fault touch", "I/O", "touch"),
            ("k:renamed c:__GI___libc_pread64 load", "I/O", "load"),
            (
                "c:syscall std::sys::Mutex::lock_contended app::run",
                "lock",
                "app::run",
            ),
            ("__clock_nanosleep nanosleep nap", "sleep", "nap"),
            (
                "c:syscall std::sync::mpmc::Receiver<T>::recv take",
                "lock (condition)",
                "take",
            ),
            ("c:epoll_wait serve", "poll", "serve"),
            (
                "c:ioctl my_futex_poll_reader",
                "other",
                "my_futex_poll_reader",
            ),
            ("", "unknown", ""),
        ] {
            assert_eq!(classify(stack), (kind, caller.to_owned()), "{stack}");
        }
    }
}
