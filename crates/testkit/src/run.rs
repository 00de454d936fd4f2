//! Running commands so that a hang fails the test and nothing outlives it.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, kill_process_group};

/// Only a hang takes this long, even on a loaded machine.
const TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Polls until `ready` holds, and fails the test if it never does.
#[track_caller]
pub fn wait_until(what: &str, ready: impl FnMut() -> bool) {
    assert!(poll(TIMEOUT, ready), "gave up waiting until {what}");
}

fn poll(limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + limit;
    while !ready() {
        if Instant::now() > deadline {
            return false;
        }
        thread::sleep(POLL_INTERVAL);
    }
    true
}

/// Runs a [`Command`] in a process group of its own, which is killed when the test is done with it.
pub trait Run {
    /// Starts the command, capturing stdout and stderr.
    fn start(&mut self) -> Running;

    /// Starts the command, capturing stderr and leaving stdout as the caller set it.
    fn start_keeping_stdout(&mut self) -> Running;

    /// Runs the command to its end.
    #[track_caller]
    fn run(&mut self) -> Outcome {
        self.start().wait()
    }
}

impl Run for Command {
    #[track_caller]
    fn start(&mut self) -> Running {
        let (ours, theirs) = capture();
        let mut running = self.stdout(theirs).start_keeping_stdout();
        running.stdout = Some(ours);
        running
    }

    #[track_caller]
    fn start_keeping_stdout(&mut self) -> Running {
        let (stderr, theirs) = capture();
        self.stderr(theirs).process_group(0);
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let line = words.join(" ");
        // A program just written is busy while another thread's fork still holds the descriptor.
        let mut spawned = None;
        poll(TIMEOUT, || {
            let result = spawned.insert(self.spawn());
            !matches!(result, Err(error) if error.kind() == std::io::ErrorKind::ExecutableFileBusy)
        });
        match spawned.expect("polled once") {
            Ok(child) => Running {
                child,
                line,
                stdout: None,
                stderr,
                reaped: false,
            },
            Err(error) => panic!("cannot start `{line}`: {error}"),
        }
    }
}

/// Files rather than pipes: they never fill, and a surviving grandchild cannot hold up the reader.
fn capture() -> (File, File) {
    let file = tempfile::tempfile().expect("a temporary file");
    rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::APPEND).expect("append mode");
    (file.try_clone().expect("a descriptor"), file)
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().expect("captured output").len() as usize];
    file.read_exact_at(&mut bytes, 0).expect("captured output");
    bytes
}

/// A started command. Dropping it kills its process group.
pub struct Running {
    child: Child,
    line: String,
    stdout: Option<File>,
    stderr: File,
    reaped: bool,
}

impl Running {
    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The child, to take a piped stdin or stdout from.
    pub fn child(&mut self) -> &mut Child {
        &mut self.child
    }

    /// Sends a signal to the process alone.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("sending a signal");
    }

    /// Sends a signal to the whole process group, as a terminal does on Ctrl-C.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).expect("sending a signal");
    }

    /// What it has written to stdout so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.stdout_bytes()).into_owned()
    }

    /// What it has written to stderr so far.
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&contents(&self.stderr)).into_owned()
    }

    fn stdout_bytes(&self) -> Vec<u8> {
        self.stdout.as_ref().map(contents).unwrap_or_default()
    }

    /// Whether it has ended. It is not reaped, so its group's number stays reserved.
    pub fn has_ended(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let id = WaitId::Pid(Pid::from_child(&self.child));
        !matches!(rustix::process::waitid(id, options), Ok(None))
    }

    /// Waits until `ready` holds, and fails the test if the command ends first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut ready: impl FnMut() -> bool) {
        poll(TIMEOUT, || self.has_ended() || ready());
        assert!(
            ready(),
            "`{}`: not true that {what}\n{}",
            self.line,
            self.stderr()
        );
    }

    /// Waits until `text` has appeared on stdout or stderr.
    #[track_caller]
    pub fn wait_for(&self, text: &str) {
        self.wait_until(&format!("it printed {text:?}"), || {
            self.stdout().contains(text) || self.stderr().contains(text)
        });
    }

    /// Waits for the end, and fails the test on a hang.
    #[track_caller]
    pub fn wait(self) -> Outcome {
        self.wait_within(TIMEOUT)
    }

    /// As [`Running::wait`], with a limit of the caller's.
    #[track_caller]
    pub fn wait_within(mut self, limit: Duration) -> Outcome {
        let ended = poll(limit, || self.has_ended());
        assert!(
            ended,
            "`{}` still runs after {limit:?}\n{}",
            self.line,
            self.stderr()
        );
        Outcome {
            status: self.reap().expect("an exit status"),
            stdout: self.stdout(),
            bytes: self.stdout_bytes(),
            stderr: self.stderr(),
            line: std::mem::take(&mut self.line),
        }
    }

    fn reap(&mut self) -> std::io::Result<ExitStatus> {
        if !std::mem::replace(&mut self.reaped, true) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
        }
        self.child.wait()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.reap();
    }
}

/// How a command ended and what it wrote.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status.
    pub status: ExitStatus,
    /// Its stdout, as text.
    pub stdout: String,
    /// Its stdout, as it was written.
    pub bytes: Vec<u8>,
    /// Its stderr.
    pub stderr: String,
    pub(crate) line: String,
}

impl Outcome {
    /// Fails the test unless the command exited with 0.
    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.status.success(), "{}", self.describe());
        self
    }

    /// Fails the test unless the command exited with an error of its own: no panic, no signal.
    #[track_caller]
    pub fn failure(self) -> Self {
        let is_error = self.status.code().is_some_and(|code| code != 0);
        let is_clean = is_error && !self.stderr.contains("panicked at");
        assert!(is_clean, "expected a clean error from {}", self.describe());
        self
    }

    /// Fails the test unless stderr holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stderr.contains(text),
            "expected {text:?} from {}",
            self.describe()
        );
        self
    }

    fn describe(&self) -> String {
        format!("`{}`: {}\n{}", self.line, self.status, self.stderr)
    }
}
