//! Pausing, on recordings of real commands.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use prec_format::{ByteOrder, EventRole, RawRecords, Record};
use prec_testkit::{Need, require};

use super::*;
use crate::Settings;
use crate::events::Catalog;
use crate::host::HostState;
use crate::launch::{Gated, Stdout};

const PHASE: Duration = Duration::from_millis(400);

/// How many records fell into one phase of a recording.
#[derive(Debug, Default)]
struct Counts {
    samples: usize,
    every_switch: usize,
    some_switches: usize,
    switch_records: usize,
}

impl Counts {
    fn all_samples(&self) -> usize {
        self.samples + self.every_switch + self.some_switches
    }
}

fn phase() -> Range<u64> {
    let start = now();
    sleep(PHASE);
    start..now()
}

/// Records a shell script while running, paused, resumed, and resumed after the stop.
fn record_phases(script: &str, off_cpu: bool) -> [Counts; 4] {
    let command = ["sh", "-c", script].map(Into::into);
    let gated = Gated::fork(&command, Stdout::Inherit).unwrap();
    let catalog = Catalog::system();
    let mut settings = Settings::new(Target::Command(gated.pid()));
    settings.groups = catalog.parse(&["cpu-clock"]).unwrap();
    settings.off_cpu = off_cpu;
    let opened = Opened::new(settings, &catalog, &HostState::read()).unwrap();
    let (codec, roles) = (opened.codec().clone(), opened.roles().to_vec());
    let (recorder, mut batches) = Recorder::start(opened, None).unwrap();
    let receiver = std::thread::spawn(move || {
        let mut seen = Vec::new();
        while let Some(batch) = batches.receive() {
            for raw in RawRecords::new(ByteOrder::NATIVE, &batch.bytes) {
                match codec.decode(raw).unwrap() {
                    Record::Sample(it) => seen.push((it.time, roles[it.event])),
                    Record::Switch(it) => seen.push((it.trailer.time, EventRole::Sideband)),
                    _ => {}
                }
            }
        }
        seen
    });

    let _child = gated.start().unwrap();
    let running = phase();
    recorder.set_paused(true);
    let paused = phase();
    recorder.set_paused(false);
    let resumed = phase();
    let mut stopped = 0..0;
    // The drains run until this returns, so they would bring any sample.
    recorder.stop(|_| {
        recorder.set_paused(true);
        recorder.set_paused(false);
        stopped = phase();
    });
    let losses = recorder.finish();
    assert_eq!((losses.samples_lost, losses.samples_withheld), (0, 0));

    let seen = receiver.join().unwrap();
    [running, paused, resumed, stopped].map(|phase| {
        let count = |role| {
            let matches = |it: &&(u64, EventRole)| phase.contains(&it.0) && it.1 == role;
            seen.iter().filter(matches).count()
        };
        Counts {
            samples: count(EventRole::Sampling),
            every_switch: count(EventRole::EverySwitch),
            some_switches: count(EventRole::SomeSwitches),
            switch_records: count(EventRole::Sideband),
        }
    })
}

#[test]
fn a_pause_has_no_samples_and_no_losses() {
    require!(Need::Recording);
    let counts = record_phases("while :; do :; done", false);
    let has_samples = counts.each_ref().map(|it| it.samples > 0);
    assert_eq!(has_samples, [true, false, true, false], "{counts:?}");
}

#[test]
fn a_pause_keeps_the_switch_records_but_takes_no_stacks_at_them() {
    require!(Need::Recording, Need::Root);
    let counts = record_phases("while :; do sleep 0.01; done", true);
    let [running, paused, resumed, stopped] = &counts;
    assert!(running.every_switch > 0, "{counts:?}");
    assert!(paused.switch_records > 0, "{counts:?}");
    assert_eq!(
        paused.all_samples() + stopped.all_samples(),
        0,
        "{counts:?}"
    );
    assert!(resumed.every_switch > 0, "{counts:?}");
    assert_eq!(resumed.some_switches, 0, "{counts:?}");
}

#[test]
fn a_storm_enables_nothing_during_a_pause() {
    require!(Need::Recording, Need::Root, Need::Tool("python3"));
    // Two threads that wake each other, and a slow one that gets an event of its own.
    let script = "exec python3 -Sc '
import _thread, os, time
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
ping, pong = os.pipe(), os.pipe()
def relay(source, sink):
    while True: os.write(sink[1], os.read(source[0], 1))
_thread.start_new_thread(relay, (ping, pong))
_thread.start_new_thread(relay, (pong, ping))
os.write(ping[1], bytes(1))
while True: time.sleep(0.002)'";
    let counts = record_phases(script, true);
    let [_, paused, resumed, stopped] = &counts;
    assert!(paused.switch_records > 0, "{counts:?}");
    assert_eq!(
        paused.all_samples() + stopped.all_samples(),
        0,
        "{counts:?}"
    );
    assert!(resumed.some_switches > 0, "{counts:?}");
}
