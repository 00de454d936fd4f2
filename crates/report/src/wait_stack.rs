//! Tells from a stack what a thread waited for, and which function made the call.
//!
//! Names only label a wait. When a kernel renames a function, the kind comes from the user
//! frames or is "other", and the time stays on its stack.

use prec_format::Language;

use crate::collect::is_cpython_file;
use crate::profile::{BinaryKind, Code, Frame, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind::{self, Condition, Lock, Poll, Preempted, Sleep};
use crate::wait_names::{self as names, is_listed, kernel_name, look_up, undecorated};

/// What a wait is for shows within this many user frames of it.
const MAX_PURPOSE_DEPTH: usize = 20;

impl WaitKind {
    /// Classifies a blocked thread by its `frames`, the innermost first.
    pub(crate) fn of_stack(code: &Code, frames: &[Frame]) -> Self {
        let name = |frame: &Frame| code.functions[frame.function].name.as_str();
        let (kernel, runtime, program) = split_frames(code, frames);
        let by_kernel =
            (kernel.iter()).find_map(|it| look_up(names::IN_KERNEL, kernel_name(name(it))));
        let by_user = || {
            runtime.iter().map(name).find_map(|it| {
                look_up(names::LIBRARY_CALLS, undecorated(it))
                    .or_else(|| look_up(names::IN_RUNTIME, it))
            })
        };
        // On waking, a condition variable takes its mutex again, and that is a true lock.
        let relocks = runtime
            .iter()
            .any(|it| name(it).contains("mutex_cond_lock"));
        let is_idle = !relocks
            && runtime
                .iter()
                .any(|it| is_listed(names::CONDITIONS, name(it)));
        let kind = match by_kernel.or_else(by_user) {
            Some(Lock) | None if is_idle => Condition,
            Some(kind) => kind,
            None if frames.is_empty() => Self::Unknown,
            None => Self::Other,
        };
        if relocks || !matches!(kind, Lock | Condition | Poll | Sleep) {
            return kind;
        }
        let by_purpose = runtime
            .iter()
            .find_map(|it| look_up(names::PURPOSES, name(it)));
        (by_purpose.or_else(|| in_python(code, kind, program))).unwrap_or(kind)
    }
}

/// CPython has a condition variable only for its GIL, and a stripped one has no name for that.
fn in_python(code: &Code, kind: WaitKind, program: &[Frame]) -> Option<WaitKind> {
    let name = |frame: &Frame| code.functions[frame.function].name.as_str();
    let binary = |frame: &Frame| code.binary_of(frame.function);
    let caller = program.first()?;
    let is_own_lock = is_listed("PyThread_* _PySemaphore_*", name(caller));
    if kind == Condition && is_cpython_file(binary(caller).name()) && !is_own_lock {
        return Some(Lock);
    }
    let near = program.iter().take(MAX_PURPOSE_DEPTH);
    let mut near = near.filter(|it| binary(it).kind == BinaryKind::Runtime(Language::Python));
    let is_one_of = |frame: &Frame, (file, list): (&str, &str)| {
        binary(frame).name() == file
            && name(frame)
                .split(" (")
                .next()
                .is_some_and(|it| is_listed(list, it))
    };
    let frame = near.next()?;
    let is_condition = names::PYTHON_CONDITIONS
        .iter()
        .any(|&it| is_one_of(frame, it));
    // A semaphore in turn waits on a condition.
    let is_semaphore = near
        .next()
        .is_some_and(|it| is_one_of(it, ("threading.py", "acquire *.acquire")));
    (kind == Lock && is_condition && !is_semaphore).then_some(Condition)
}

/// Splits `frames`, the innermost first, into the kernel's, the runtime's and the rest.
pub(crate) fn split_frames<'a>(
    code: &Code,
    frames: &'a [Frame],
) -> (&'a [Frame], &'a [Frame], &'a [Frame]) {
    let in_kernel = |frame: &&Frame| code.is_in_kernel(frame.function);
    let (kernel, user) = frames.split_at(frames.iter().take_while(in_kernel).count());
    let name = |frame: &Frame| {
        code.functions[frame.function]
            .name
            .trim_start_matches(['<', '&'])
    };
    let in_runtime = |frame: &&Frame| {
        is_listed(
            names::RUNTIME_LIBRARIES,
            code.binary_of(frame.function).name(),
        ) || is_listed(names::RUNTIME_FUNCTIONS, name(frame))
            || look_up(names::LIBRARY_CALLS, undecorated(name(frame))).is_some()
    };
    // All that a runtime's lock calls is the runtime's too.
    let mut near = user.iter().take(MAX_PURPOSE_DEPTH);
    let purpose = near.rposition(|it| look_up(names::PURPOSES, name(it)).is_some());
    let inner = purpose.map_or(0, |it| it + 1);
    let (runtime, program) =
        user.split_at(inner + user[inner..].iter().take_while(in_runtime).count());
    (kernel, runtime, program)
}

/// The first function outside the runtime libraries, and the runtime function that it called.
pub(crate) fn caller_and_call(stack: Stack<'_>) -> (String, String) {
    let code = &stack.profile.code;
    let frames: Vec<Frame> = stack.raw_frames().collect();
    let (_, runtime, program) = split_frames(code, &frames);
    let caller = program.first().map(|&frame| code.label(frame));
    let caller = caller.unwrap_or_else(|| {
        let thread = stack.thread_name();
        match (stack.cut(), frames.is_empty()) {
            (_, true) => format!("[stack unknown] in {thread}"),
            (Some(_), false) => format!("[stack cut] in {thread}"),
            (None, false) => format!("[thread {thread}]"),
        }
    });
    let call = match program.is_empty() {
        true => runtime.first(),
        false => runtime.last(),
    };
    // A preempted thread made no blocking call.
    let call = call.filter(|_| stack.state() != State::Waiting(Preempted));
    let call = call.map_or("", |it| undecorated(&code.functions[it.function].name));
    (caller, call.to_owned())
}

/// The program's function that a stack is in. A thread that is exiting has only the runtime's.
pub(crate) fn function_of(stack: Stack<'_>) -> String {
    match caller_and_call(stack) {
        _ if stack.raw_frames().next().is_none() => "[stack unknown]".into(),
        (caller, call) if caller.starts_with("[thread ") && !call.is_empty() => call,
        (caller, _) => caller,
    }
}

/// Notes on the runtimes in `code` whose waits block no thread.
pub(crate) fn unseen_waits(code: &Code) -> impl Iterator<Item = String> {
    let is_present = |list| (code.functions.values().iter()).any(|it| is_listed(list, &it.name));
    let present = names::SCHEDULERS.iter().filter(move |it| is_present(it.0));
    present.map(|it| it.1.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Binary, Function};

    /// Frames come innermost first; `k:` marks the kernel's, `c:` libc's, `p:` CPython's and `t:`
    /// those of its threading.py.
    fn classify(stack: &str) -> (&'static str, String) {
        let mut code = Code::default();
        for (path, kind) in [
            ("app", BinaryKind::User),
            ("/lib/libc.so.6", BinaryKind::User),
            ("k", BinaryKind::Kernel),
            ("/usr/bin/python3.11", BinaryKind::User),
            (
                "/usr/lib/threading.py",
                BinaryKind::Runtime(Language::Python),
            ),
        ] {
            code.binaries.push(Binary {
                path: path.into(),
                build_id: None,
                kind,
            });
        }
        let frame = |word: &str| {
            let place = [(4, "t:"), (3, "p:"), (2, "k:"), (1, "c:"), (0, "")].into_iter();
            let (binary, name) = place
                .filter_map(|(n, p)| Some((n, word.strip_prefix(p)?)))
                .next()
                .unwrap();
            let function = code.functions.intern(Function {
                name: name.into(),
                is_named: true,
                binary,
            });
            Frame::of(function)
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
            (
                "k:schedule k:do_wait_intr_irq k:eventfd_read k:vfs_read c:read take",
                "I/O",
                "take",
            ),
            (
                "k:schedule k:do_wait_intr_irq k:timerfd_read_iter k:vfs_read c:read tick",
                "sleep",
                "tick",
            ),
            ("k:do_wait k:__do_sys_wait4 c:wait4 reap", "child", "reap"),
            (
                "k:schedule_timeout k:reclaim_throttle k:copy_process k:kernel_clone c:fork f",
                "other",
                "f",
            ),
            (
                "k:schedule k:__x64_sys_epoll_ctl c:epoll_ctl add",
                "other",
                "add",
            ),
            (
                "k:ep_poll c:epoll_wait WaitEventSetWait WaitLatch ProcSleep app+0x1 LockAcquireExtended XactLockTableWait heap_update",
                "lock",
                "heap_update",
            ),
            (
                "k:ep_poll c:epoll_wait WaitEventSetWait secure_read",
                "poll",
                "WaitEventSetWait",
            ),
            (
                "k:futex_wait c:pthread_cond_timedwait p:python3.11+0x1 p:_PyEval_EvalFrameDefault",
                "lock",
                "python3.11+0x1",
            ),
            (
                "k:futex_wait c:sem_wait p:PyThread_acquire_lock_timed t:Condition.wait f",
                "lock (condition)",
                "PyThread_acquire_lock_timed",
            ),
            (
                "k:futex_wait c:pthread_cond_wait os::PlatformEvent::park ObjectMonitor::EnterI App.add",
                "lock",
                "App.add",
            ),
            (
                "k:futex_wait c:pthread_cond_wait ObjectMonitor::wait java.lang.Object.wait App.take",
                "lock (condition)",
                "App.take",
            ),
            (
                "k:futex_wait runtime.notesleep runtime.gopark sync.(*Mutex).lockSlow main.add",
                "lock",
                "main.add",
            ),
            ("", "unknown", ""),
        ] {
            assert_eq!(classify(stack), (kind, caller.to_owned()), "{stack}");
        }
    }
}
