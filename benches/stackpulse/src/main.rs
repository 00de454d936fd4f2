//! Records with the stackpulse library, which has no command of its own, at 999 Hz with 60 KiB dumps.
//!
//! usage: stackpulse-record PID SECONDS

use std::error::Error;
use std::fs::File;
use std::time::{Duration, Instant};

use stackpulse::{Pid, Recorder, SampleRate, Spool};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, pid, seconds] = &arguments[..] else {
        return Err("usage: stackpulse-record PID SECONDS".into());
    };
    let (pid, duration) = (pid.parse::<u32>()?, Duration::from_secs(seconds.parse()?));
    let builder = Recorder::builder(SampleRate::hz(999)?).stack_size(60 << 10);
    let spool = Spool::retained(File::create("stackpulse.spool")?)?;
    let (mut recorder, begun) = (builder.attach(Pid::try_from(pid)?, spool)?, Instant::now());
    while let Some(left) = duration.checked_sub(begun.elapsed()) {
        recorder.poll(left.min(Duration::from_millis(100)))?;
    }
    println!("{:?}", recorder.finish()?);
    Ok(())
}
