//! Recording into a pipe whose reader is absent, stalled or slow.

use std::fs::{self, File};
use std::io::{self, PipeReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use prec_testkit::{Need, Perf, Run, Running, Scratch, Signal, require};

use crate::{assert_spins, prec, shell, spin};

/// Dumps fill any pipe at once.
const RECORD: &str = "record --no-unwind -e cpu-clock:u";

/// A recorder of a command that leaves its pid, and that ends with `last`.
fn start(dir: &Scratch, output: &str, stdout: Option<OwnedFd>, last: &str) -> Running {
    let mut command = prec(dir, &format!("{RECORD} -o {output} -- sh -c"));
    command.arg(format!("echo $$ > pid; ./spin 100; echo spun; {last}"));
    match stdout {
        Some(stdout) => command.stdout(stdout).start_keeping_stdout(),
        None => command.start(),
    }
}

fn catches_sigterm(recorder: &Running) -> bool {
    let status = fs::read_to_string(format!("/proc/{}/status", recorder.pid())).unwrap();
    let mask = status.lines().find_map(|it| it.strip_prefix("SigCgt:"));
    u64::from_str_radix(mask.unwrap().trim(), 16).unwrap() >> (libc::SIGTERM - 1) & 1 == 1
}

#[test]
fn one_signal_ends_a_recording_whose_reader_has_stalled() {
    require!(Need::Recording, Need::Tool("gcc"));
    let dir = Scratch::new();
    spin(&dir);
    shell(&dir, "mkfifo fifo").success();
    let mut options = File::options();
    let fifo = options.read(true).custom_flags(libc::O_NONBLOCK);
    let _fifo = fifo.open(dir.join("fifo")).unwrap();
    let (_pipe, piped) = io::pipe().unwrap();
    let (_socket, connected) = UnixStream::pair().unwrap();
    let mut stopped = Vec::new();
    for (output, stdout, last, signal) in [
        ("fifo", None, "exec sleep 1000", Signal::TERM),
        ("-", Some(piped.into()), "exec sleep 1000", Signal::INT),
        // Here the signal comes when only the writing is left.
        ("-", Some(connected.into()), "exit", Signal::TERM),
    ] {
        let recorder = start(&dir, output, stdout, last);
        recorder.wait_for("spun");
        recorder.signal(signal);
        stopped.push((recorder, fs::read_to_string(dir.join("pid")).unwrap()));
    }
    for (recorder, pid) in stopped {
        recorder.wait_until("it has ended", || recorder.has_ended());
        shell(&dir, &format!("kill -0 {pid}")).failure();
        recorder.wait().failure().says("nothing was read from it");
    }
}

#[test]
fn one_signal_ends_a_recording_that_cannot_begin() {
    require!(Need::Recording);
    let dir = Scratch::new();
    shell(&dir, "mkfifo fifo").success();
    let (_pipe, mut full) = io::pipe().unwrap();
    let size = rustix::pipe::fcntl_getpipe_size(full.as_fd()).unwrap();
    full.write_all(&vec![0; size]).unwrap();
    for (output, stdout, cause) in [
        ("fifo", None, "no reader had opened it"),
        ("-", Some(full.into()), "nothing was read from it"),
    ] {
        let recorder = start(&dir, output, stdout, "");
        recorder.wait_until("it catches signals", || catches_sigterm(&recorder));
        recorder.signal(Signal::TERM);
        recorder.wait().failure().says(cause);
        assert!(!dir.join("pid").exists());
    }
}

/// Takes a page every 100 ms for longer than a stall may last, and then the rest.
fn read_slowly(mut pipe: PipeReader) -> Vec<u8> {
    let mut bytes = Vec::new();
    for _ in 0..30 {
        let page = rustix::param::page_size() as u64;
        (&pipe).take(page).read_to_end(&mut bytes).unwrap();
        thread::sleep(Duration::from_millis(100));
    }
    pipe.read_to_end(&mut bytes).unwrap();
    bytes
}

#[test]
fn a_slow_reader_still_gets_everything_after_the_signal() {
    require!(Need::Recording, Need::Tool("gcc"), Need::Perf);
    let dir = Scratch::new();
    spin(&dir);
    let (pipe, piped) = io::pipe().unwrap();
    let recorder = start(&dir, "-", Some(piped.into()), "exec sleep 1000");
    recorder.wait_for("spun");
    recorder.signal(Signal::TERM);
    dir.write("piped.data", read_slowly(pipe));
    recorder.wait().says("Lost: nothing");
    prec(&dir, "unwind -i piped.data -o perf.data")
        .run()
        .success();
    assert_spins(&dir.samples(&Perf::installed(), "perf.data"));
}
