//! The functions, of the kernel and of runtimes, whose names tell what a thread waits for.
//!
//! A list is patterns with spaces between them. A pattern is a whole name, unless it starts or ends
//! with `*`: a mere part would take `do_wait_intr_irq`, where an eventfd waits, for `do_wait`.

use crate::wait_kind::WaitKind::{self, Child, Condition, Io, Lock, Other, Poll, Sleep};

pub(crate) type Table = &'static [(WaitKind, &'static str)];

pub(crate) fn is_listed(list: &str, name: &str) -> bool {
    list.split(' ').any(
        |pattern| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
            (Some(_), Some(_)) => name.contains(pattern.trim_matches('*')),
            (Some(end), None) => name.ends_with(end),
            (None, Some(start)) => name.starts_with(start),
            (None, None) => name == pattern,
        },
    )
}

pub(crate) fn look_up(table: Table, name: &str) -> Option<WaitKind> {
    Some(table.iter().find(|it| is_listed(it.1, name))?.0)
}

/// A kernel function's name without the compiler's suffix, and a system call's without its prefix.
pub(crate) fn kernel_name(name: &str) -> &str {
    const PREFIXES: [&str; 6] = ["__x64_", "__ia32_", "__arm64_", "__do_", "__se_", "compat_"];
    let name = name.split('.').next().unwrap_or(name);
    let bare = PREFIXES
        .iter()
        .fold(name, |name, it| name.strip_prefix(it).unwrap_or(name));
    if bare.starts_with("sys_") { bare } else { name }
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

/// By [`kernel_name`]. The innermost that is listed decides.
pub(crate) const IN_KERNEL: Table = &[
    (
        Io,
        "io_schedule* folio_wait* wait_on_page* *wait_on_buffer filemap_fault submit_bio_wait \
          balance_dirty_pages* jbd2_* request_wait_answer rpc_wait_bit_killable *io_getevents *io_pgetevents",
    ),
    (
        Io,
        "*pipe_read *pipe_write pipe_wait* eventfd_read eventfd_write vfs_read* vfs_write* *recvmsg *sendmsg \
          vfs_fsync* sys_read sys_readv sys_write sys_writev sys_pread* sys_pwrite* sys_open sys_openat* \
          sys_recv* sys_send* sys_accept* sys_connect sys_splice sys_vmsplice sys_tee sys_copy_file_range \
          sys_fsync sys_fdatasync sys_sync* sys_msync sys_mq_timed* sys_msgrcv sys_msgsnd",
    ),
    (
        Lock,
        "futex_* *_futex __futex_* *mutex_lock* *mutex_slowlock* rwsem_down* percpu_rwsem_wait __down __down_* \
            __lock_sock *semtimedop sys_flock fcntl_setlk* locks_lock_inode_wait",
    ),
    (
        Sleep,
        "*nanosleep* msleep* usleep_range* sys_pause *sigsuspend *sigtimedwait timerfd_read* signalfd_*",
    ),
    (
        Poll,
        "ep_poll do_epoll_wait sys_epoll_wait sys_epoll_pwait* do_sys_poll do_restart_poll \
            sys_poll sys_ppoll do_select sys_select sys_pselect* io_cqring_wait*",
    ),
    // A fork can wait for memory. Further out, it waits for the child of a vfork.
    (Other, "copy_process"),
    (
        Child,
        "do_wait kernel_wait* sys_wait4 sys_waitid wait_for_vfork_done sys_vfork kernel_clone _do_fork",
    ),
];

/// Calls of the C library, by their [`undecorated`] names.
pub(crate) const LIBRARY_CALLS: Table = &[
    (
        Sleep,
        "nanosleep clock_nanosleep usleep sleep pause sigsuspend sigtimedwait",
    ),
    (
        Poll,
        "poll ppoll select pselect epoll_wait epoll_pwait epoll_pwait2",
    ),
    (
        Io,
        "read write readv writev pread pwrite preadv pwritev open openat eventfd_read recv recvfrom recvmsg \
          send sendto sendmsg accept accept4 connect fsync fdatasync sync msync sendfile splice copy_file_range",
    ),
    (Lock, "flock lockf semop semtimedop"),
    (Child, "wait wait4 waitpid waitid vfork posix_spawn system"),
];

/// Functions of threading libraries, for a stack without kernel frames.
pub(crate) const IN_RUNTIME: Table = &[
    (
        Lock,
        "*futex* *lll_lock* *mutex_lock* *mutex_timedlock* *rwlock* *lock_contended* *sem_wait*",
    ),
    (Poll, "runtime.netpoll* runtime.epollwait*"),
    (Sleep, "runtime.usleep*"),
];

/// What makes a futex a wait for work, or for another thread's end.
pub(crate) const CONDITIONS: &str = "*cond_wait* *cond_timedwait* *cond_clockwait* *Condvar* *condition_variable* \
    *pthread_join* *pthread_clockjoin* *barrier_wait* *thread::park* *Parker* *mpmc::* runtime.notesleep* \
    runtime.notetsleep*";

/// Runtimes and servers build their locks from condition variables and polls, and their condition
/// variables from locks. These say what such a wait is for. The innermost that is listed decides.
pub(crate) const PURPOSES: Table = &[
    // PostgreSQL
    (
        Lock,
        "ProcSleep WaitOnLock LockAcquire LockAcquireExtended XactLockTableWait LWLockAcquire* LWLockWaitForVar \
            LockBufferForCleanup perform_spin_delay",
    ),
    (
        Condition,
        "ConditionVariableSleep ConditionVariableTimedSleep",
    ),
    (Sleep, "pg_sleep"),
    // CPython and Ruby
    (Lock, "take_gil gvl_acquire*"),
    // HotSpot
    (
        Lock,
        "ObjectMonitor::enter* ObjectMonitor::EnterI* ObjectMonitor::ReenterI* ObjectMonitor::reenter* \
            InterpreterRuntime::monitorenter* Runtime1::monitorenter* monitorenter* *complete_monitor_locking* \
            java.util.concurrent.locks.ReentrantLock* java.util.concurrent.locks.ReentrantReadWriteLock* \
            java.util.concurrent.locks.StampedLock* java.util.concurrent.Semaphore.*",
    ),
    (
        Condition,
        "ObjectMonitor::wait* JVM_MonitorWait PosixSemaphore::* java.lang.Object.wait* \
                 java.util.concurrent.locks.AbstractQueuedSynchronizer$ConditionObject.await*",
    ),
    (Sleep, "JVM_Sleep* java.lang.Thread.sleep*"),
    // Go, Rust and Abseil
    (
        Lock,
        "sync.(*Mutex).* sync.(*RWMutex).* internal/sync.(*Mutex).* parking_lot::raw_mutex::* \
            parking_lot::raw_rwlock::* *::Mutex::LockSlow*",
    ),
];

/// Python's own condition variables and queues are locks underneath. Each list is for one file.
pub(crate) const PYTHON_CONDITIONS: [(&str, &str); 2] = [
    (
        "threading.py",
        "wait *.wait join Thread.join *_wait_for_tstate_lock _shutdown",
    ),
    ("thread.py", "_worker"),
];

/// Names of binaries, or of Python's files.
pub(crate) const RUNTIME_LIBRARIES: &str =
    "libc.* libc-* libpthread* librt* ld-* libstdc++* libc++* libgcc_s* libstd-* libjvm.so [vdso]";

/// Runtime functions that end up inside the program's own binary, or among its own frames.
pub(crate) const RUNTIME_FUNCTIONS: &str = "_start __* _IO_* pthread_* lll_* futex_* sem_* *@plt \
    std::* core::* alloc::* parking_lot* crossbeam* mio::* tokio::* rustix::* \
    runtime.* runtime/* sync.* syscall* internal/* os.* \
    java.util.concurrent.locks.* java.lang.Object.* java.lang.Thread.join* jdk.internal.* sun.misc.Unsafe.*";

/// A function of a scheduler that parks tasks and no thread, with what that hides.
pub(crate) const SCHEDULERS: [(&str, &str); 5] = [
    (
        "runtime.findRunnable runtime.findrunnable",
        "Go parks goroutines, not threads, so their waits for mutexes, channels and the network cannot be seen. A Go thread in poll or a condition is idle. Go's own mutex and block profiles have those waits.",
    ),
    (
        "tokio::runtime::scheduler::*",
        "Tokio parks tasks, not threads, so what a task awaits cannot be seen.",
    ),
    (
        "java.lang.VirtualThread.run*",
        "A virtual thread that waits gives up its carrier, so its wait cannot be seen.",
    ),
    (
        "BaseEventLoop._run_once _run_once",
        "asyncio parks coroutines, not threads, so what a coroutine awaits cannot be seen.",
    ),
    (
        "node::SpinEventLoop*",
        "node parks no thread for a promise or a callback, so what those wait for cannot be seen.",
    ),
];

/// Where a signal wakes its thread.
pub(crate) const SIGNALS: &str = "complete_signal signal_wake_up*";

/// Where an exit, an exec or a crash ends the other threads of its process.
pub(crate) const GROUP_EXITS: &str = "zap_other_threads zap_process coredump_wait";

/// Where the kernel starts to handle a hard interrupt.
pub(crate) const HARD_INTERRUPT_ENTRIES: &str = "asm_sysvec_* asm_common_interrupt asm_fred_* *irq_exit* common_interrupt el0_interrupt el1_interrupt gic_handle_irq";

/// The same for any interrupt, and for the work that it leaves for later.
pub(crate) const INTERRUPT_ENTRIES: &str = "handle_softirqs __do_softirq __softirqentry_text_start sysvec_* \
    asm_sysvec_* common_interrupt asm_common_interrupt fred_* asm_exc_nmi gic_handle_irq el0_interrupt el1_interrupt";

/// What an interrupt came from.
pub(crate) const INTERRUPT_SOURCES: [(&str, &str); 3] = [
    (
        "timer",
        "hrtimer_wakeup __hrtimer_run_queues hrtimer_interrupt process_timeout call_timer_fn run_timer*",
    ),
    (
        "disk interrupt",
        "bio_endio blk_update_request blk_mq_* blk_complete* blk_done_softirq nvme_*",
    ),
    (
        "network interrupt",
        "net_rx_action sock_def_readable napi_* __napi_poll",
    ),
];

/// The kernel's own code for taking a lock, as opposed to that which needs the lock.
pub(crate) const LOCK_FUNCTIONS: &str = "perf_trace_* __traceiter_* trace_contention_* *queued_spin_lock* \
    queued_read_lock* queued_write_lock* _raw_* do_raw_* raw_spin_rq_lock* *mutex_lock* *mutex_slowlock* \
    *mutex_trylock* rt_spin_lock* rt_read_lock* rt_write_lock* rtlock_* rwbase_* __rwbase_* rwsem_* \
    down down_* __down __down_* ___down_* percpu_down_* __percpu_down_* percpu_rwsem_wait";
