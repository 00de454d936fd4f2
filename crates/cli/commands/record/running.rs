//! A recording from its start until its summary.

use std::io;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use prec_record::Recorder;
use prec_record::launch::Child;

use super::Args;
use super::control::{Control, Reason};
use super::flow::{Flowed, Shared};
use super::live::System;
use super::summary::Closing;

/// How long a command may take to tidy up after it was asked to end.
const GRACE: Duration = Duration::from_secs(5);

pub struct Running<'a> {
    pub args: &'a Args,
    pub output: &'a Path,
    /// The file to suggest commands for; `None` for a pipe, or when a report follows.
    pub file: Option<&'a Path>,
    pub events: Vec<String>,
    pub samples_switches: bool,
    /// How to get the BPF program, if it was left out or refused.
    pub bpf_fix: Option<String>,
    pub child: Option<Child>,
    pub recorder: Recorder,
    pub control: Control,
    pub live: Arc<System>,
    pub shared: Arc<Shared>,
    pub flow: JoinHandle<io::Result<Flowed>>,
    pub kallsyms: Option<JoinHandle<()>>,
}

impl Running<'_> {
    /// Waits for a reason to stop, finishes the file and ends the command.
    pub fn finish(mut self) -> anyhow::Result<ExitCode> {
        let (output, shared, recorder) = (self.output.display(), &self.shared, self.recorder);
        let reason = self
            .control
            .wait(&recorder, self.child.as_ref(), self.args.duration, shared);
        let started_at = recorder.started_at();
        self.live.fix_threads(&recorder);
        recorder.stop(|time| shared.stopped_at.store(time, Relaxed));
        ensure!(
            self.control.wait_for_writer(),
            "interrupted while finishing {output}; its last records are missing"
        );
        let flowed = self
            .flow
            .join()
            .map_err(|_| anyhow!("the thread that writes has failed"))?;
        let losses = recorder.finish();
        let ended = if self.child.is_some() && reason != Reason::CommandExited {
            ", and the command was ended"
        } else {
            ""
        };
        let status = self
            .child
            .as_mut()
            .map(|it| end_command(it, reason))
            .transpose();
        let flowed = flowed.map_err(|error| {
            anyhow!("cannot write {output}: {error}. The recording has stopped{ended}; what was written until then is valid")
        })?;
        self.kallsyms.map(JoinHandle::join);

        Closing {
            args: self.args,
            file: self.file,
            events: self.events,
            elapsed: shared.stopped_at.load(Relaxed).saturating_sub(started_at),
            flowed,
            losses,
            samples_switches: self.samples_switches,
            bpf_fix: self.bpf_fix,
        }
        .print();
        Ok(status?.unwrap_or(ExitCode::SUCCESS))
    }
}

/// The command's status is ours, unless we ended it because the recording was over.
fn end_command(child: &mut Child, reason: Reason) -> io::Result<ExitCode> {
    if let Some(exit) = child.try_wait()? {
        return Ok(exit.code().into());
    }
    // Ctrl-C has reached the command too, and it may be tidying up.
    if reason == Reason::Signal {
        child.wait_timeout(GRACE / 20)?;
    }
    let exit = child.terminate(GRACE)?;
    Ok(if reason == Reason::Signal {
        exit.code().into()
    } else {
        ExitCode::SUCCESS
    })
}
