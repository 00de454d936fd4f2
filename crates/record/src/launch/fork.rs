//! The fork, and all that runs between it and the exec.
#![allow(unsafe_code)]

use std::ffi::{CString, OsString, c_char};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::{io, ptr};

use rustix::process::{Pid, Resource, Rlimit};

/// Where the command's stdout goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stdout {
    /// To ours.
    Inherit,
    /// To our stderr, because our stdout carries the recording.
    ToStderr,
}

/// The byte that opens the gate.
#[derive(Clone, Copy, Debug)]
pub(super) enum Environment {
    Inherited = 1,
    WithPythonPerfSupport = 2,
}

/// All that the child needs, made beforehand: another thread may hold the allocator's lock at the fork.
struct ExecArgs {
    path: *const c_char,
    argv: Vec<*const c_char>,
    shell_argv: Vec<*const c_char>,
    /// For [`Environment::WithPythonPerfSupport`].
    envp: Vec<*const c_char>,
    stdout: Stdout,
    open_files: Option<Rlimit>,
    gate: RawFd,
    parents_end: RawFd,
}

/// Returns the child and our end of its gate, a socket that it reads before the exec. One byte lets
/// it go on, and if the exec fails it writes back the errno.
pub(super) fn fork_gated(
    path: &Path,
    command: &[OsString],
    stdout: Stdout,
) -> io::Result<(Pid, OwnedFd)> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    let words = command.iter().map(|word| CString::new(word.as_bytes()));
    let words = words.collect::<Result<Vec<_>, _>>()?;
    let argv: Vec<_> = words
        .iter()
        .map(|word| word.as_ptr())
        .chain([ptr::null()])
        .collect();
    let variables = std::env::vars_os()
        .map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let variables = variables.collect::<Result<Vec<_>, _>>()?;
    let last = [super::python::SETTING.as_ptr(), ptr::null()];
    let (ours, theirs) = UnixStream::pair()?;
    let args = ExecArgs {
        path: path.as_ptr(),
        shell_argv: [&[c"/bin/sh".as_ptr(), path.as_ptr()], &argv[1..]].concat(),
        argv,
        envp: variables.iter().map(|it| it.as_ptr()).chain(last).collect(),
        stdout,
        open_files: crate::host::original_descriptor_limit(),
        gate: theirs.as_raw_fd(),
        parents_end: ours.as_raw_fd(),
    };

    // SAFETY: the signal sets are filled before they are read, and the child never returns from
    // `run_child`, whose arguments point into strings that are still alive.
    unsafe {
        // Were SIGCHLD ignored, as our parent may leave it, the kernel would discard the exit status.
        if is_ignored(libc::SIGCHLD) {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        }
        // Our handlers must not run in the child.
        let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let pid = libc::fork();
        if pid == 0 {
            run_child(&args);
        }
        let error = io::Error::last_os_error();
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        Ok((Pid::from_raw(pid.max(0)).ok_or(error)?, ours.into()))
    }
}

/// A plain write would raise SIGPIPE if the child had been killed.
pub(super) fn open_gate(gate: &OwnedFd, environment: Environment) -> rustix::io::Result<()> {
    // SAFETY: the descriptor is open, and the buffer holds the one byte that is sent.
    match unsafe {
        libc::send(
            gate.as_raw_fd(),
            [environment as u8].as_ptr().cast(),
            1,
            libc::MSG_NOSIGNAL,
        )
    } {
        1 => Ok(()),
        _ => Err(rustix::io::Errno::PIPE),
    }
}

fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and a null new action only reads the present one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// # Safety
/// Only for the child of a fork, with the strings of `args` alive.
unsafe fn run_child(args: &ExecArgs) -> ! {
    const LAST_SIGNAL: i32 = 64;
    // SAFETY: every call is async-signal-safe, and the lists of strings end with a null pointer.
    unsafe {
        libc::close(args.parents_end);
        for signal in 1..=LAST_SIGNAL {
            // `nohup prec record -- CMD` is meant to protect the command too.
            if signal != libc::SIGHUP || !is_ignored(signal) {
                libc::signal(signal, libc::SIG_DFL);
            }
        }
        let mut none = MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
        if let Some(limit) = args.open_files {
            // Lowering a limit cannot fail.
            let _ = rustix::process::setrlimit(Resource::Nofile, limit);
        }
        if args.stdout == Stdout::ToStderr {
            libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO);
        }

        let errno = || *libc::__errno_location();
        let mut byte = 0u8;
        loop {
            match libc::read(args.gate, (&raw mut byte).cast(), 1) {
                1 => break,
                -1 if errno() == libc::EINTR => {}
                _ => libc::_exit(126),
            }
        }
        let exec = |path, argv: &[*const c_char]| match byte == Environment::Inherited as u8 {
            true => libc::execv(path, argv.as_ptr()),
            false => libc::execve(path, argv.as_ptr(), args.envp.as_ptr()),
        };
        exec(args.path, &args.argv);
        let failure = errno();
        if failure == libc::ENOEXEC && !is_elf(args.path) {
            // A script without a #! line, which shells and execvp hand to sh.
            exec(args.shell_argv[0], &args.shell_argv);
        }
        libc::write(
            args.gate,
            (&raw const failure).cast(),
            size_of_val(&failure),
        );
        libc::_exit(126)
    }
}

/// # Safety
/// `path` must be a C string.
unsafe fn is_elf(path: *const c_char) -> bool {
    let mut magic = [0u8; 4];
    // SAFETY: the read is bounded by the buffer, and fails harmlessly if the open did.
    unsafe {
        let file = libc::open(path, libc::O_RDONLY | libc::O_CLOEXEC);
        libc::read(file, magic.as_mut_ptr().cast(), magic.len());
    }
    magic == *b"\x7fELF"
}
