use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use prec_testkit::{Scratch, wait_until};

use rustix::process::Signal;

use super::*;

const TIMEOUT: Duration = Duration::from_secs(60);

fn shell(script: &str) -> Gated {
    Gated::fork(&["sh".into(), "-c".into(), script.into()], Stdout::Inherit).unwrap()
}

fn run_file(dir: &Scratch, name: &str, contents: &[u8], mode: u32) -> Result<Exit, LaunchError> {
    let path = dir.write(name, contents);
    fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
    loop {
        match Gated::fork(&[path.clone().into()], Stdout::Inherit)?.start() {
            // Another test's fork holds the descriptor that wrote the file.
            Err(error) if error.to_string().contains("busy") => continue,
            started => return Ok(started?.wait().unwrap()),
        }
    }
}

#[test]
fn passes_on_the_status_as_a_shell_would() {
    let code = |script| shell(script).start().unwrap().wait().unwrap().code();
    assert_eq!(code("exit 7"), 7);
    assert_eq!(code("kill -SEGV $$"), 139);
    assert_eq!(
        code("kill -PIPE $$"),
        141,
        "Rust ignores SIGPIPE, but the command must not"
    );
}

#[test]
fn a_gate_that_never_opens_runs_nothing() {
    let dir = Scratch::new();
    let script = format!("touch {}", dir.join("ran").display());

    let dropped = shell(&script);
    let process = format!("/proc/{}", dropped.pid());
    drop(dropped);
    assert!(!fs::exists(process).unwrap());

    // Our death, as the child sees it.
    let Gated {
        mut child, gate, ..
    } = shell(&script);
    drop(gate);
    assert_eq!(child.wait_timeout(TIMEOUT).unwrap(), Some(Exit::Code(126)));
    assert!(!dir.join("ran").exists());
}

#[test]
fn says_why_a_command_cannot_start() {
    let dir = Scratch::new();
    let fork = |name: &str| Gated::fork(&[name.into()], Stdout::Inherit).unwrap_err();
    let file = |name, contents, mode| run_file(&dir, name, contents, mode).unwrap_err();
    for (error, code, cause) in [
        (fork("no-such-program"), 127, "command not found"),
        (fork(""), 127, "command not found"),
        (fork("sleep 1"), 127, "separate words"),
        (fork("Cargo.toml"), 127, "./Cargo.toml"),
        (fork("/no/such"), 127, "no such file"),
        (fork("/"), 126, "directory"),
        (file("plain", b"true", 0o644), 126, "chmod +x"),
        (
            file("orphan", b"#!/no/python -u\n", 0o755),
            127,
            "\"/no/python\"",
        ),
        (file("dos", b"#!/bin/sh\r\n", 0o755), 127, "carriage return"),
        (file("foreign", b"\x7fELF...", 0o755), 126, "architecture"),
    ] {
        assert!(error.to_string().contains(cause), "{error}");
        assert_eq!(error.exit_code(), code, "{error}");
    }
    assert_eq!(
        run_file(&dir, "bare", b"exit 3", 0o755).unwrap(),
        Exit::Code(3)
    );
}

#[test]
fn a_stopped_or_sigterm_ignoring_command_is_still_terminated() {
    let mut stopped = shell("exec sleep 100").start().unwrap();
    stopped.signal(Signal::STOP).unwrap();
    assert_eq!(stopped.terminate(TIMEOUT).unwrap(), Exit::Signal(15));

    let mut ignoring = shell("trap '' TERM; exec sleep 100").start().unwrap();
    let comm = format!("/proc/{}/comm", ignoring.pid());
    wait_until("the trap is set", || fs::read(&comm).unwrap() == b"sleep\n");
    assert_eq!(
        ignoring.terminate(Duration::from_millis(20)).unwrap(),
        Exit::Signal(9)
    );
}

#[test]
fn the_end_can_be_polled_without_a_pidfd() {
    use rustix::event::{PollFd, PollFlags, poll};
    let (pid, gate) =
        fork::fork_gated("/bin/false".as_ref(), &["false".into()], Stdout::Inherit).unwrap();
    let mut child = Child::watch_from_thread(pid).unwrap();
    let ready = |child: &Child| {
        poll(
            &mut [PollFd::new(child, PollFlags::IN)],
            Some(&Default::default()),
        ) == Ok(1)
    };
    assert!(!ready(&child));
    rustix::io::write(&gate, &[1]).unwrap();
    wait_until("it polls as ready", || ready(&child));
    assert_eq!(child.try_wait().unwrap(), Some(Exit::Code(1)));
}
