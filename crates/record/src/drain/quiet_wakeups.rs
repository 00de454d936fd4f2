//! Keeping the stacks of the other wake-ups on a CPU where a few threads cause a storm.
//!
//! The storm may be another program's. A filter in the kernel leaves out the wake-ups of its threads.
//! An event takes a filter only once, so each new one needs a new event.

use std::ffi::CString;
use std::io;
use std::time::Duration;

use prec_format::Attr;
use prec_util::time::Timestamp;
use rustc_hash::FxHashMap;

use super::storm::StormDetector;
use crate::ring::Ring;
use crate::sys::{EventFd, Subject};

/// How often the threads are chosen anew, and their counts halved.
const INTERVAL: Duration = Duration::from_millis(250);
/// A thread is left out if it has one in this many of the wake-ups.
const MAX_THREADS: u64 = 32;
/// And at least this many. A ring that has filled up holds so few that one may be such a share.
const MIN_WAKEUPS: u64 = 4;

#[derive(Default)]
pub(super) struct QuietWakeups {
    /// Recent wake-ups, by the kernel's id of the thread that was woken.
    counts: FxHashMap<u32, u64>,
    /// The filtered event's samples since the last update.
    samples: u64,
    left_out: Vec<u32>,
    event: Option<(EventFd, StormDetector)>,
    next_choice: u64,
    was_wanted: bool,
}

impl QuietWakeups {
    pub fn count(&mut self, woken: u32, is_filtered: bool) {
        *self.counts.entry(woken).or_default() += 1;
        self.samples += u64::from(is_filtered);
    }

    /// Opens or closes the event, which is like `attr`. It is closed if the others are too many too.
    pub fn update(&mut self, is_wanted: bool, (attr, cpu, ring): (&Attr, u32, &Ring), time: u64) {
        let samples = std::mem::take(&mut self.samples);
        self.event.take_if(|(_, storm)| {
            storm.observe(samples, time);
            !is_wanted || storm.level > 0
        });
        let has_begun = !std::mem::replace(&mut self.was_wanted, is_wanted) && is_wanted;
        if time < self.next_choice && !has_begun {
            return;
        }
        self.next_choice = time.plus(INTERVAL);
        let busiest = self.take_busiest();
        if is_wanted && !busiest.is_empty() && (busiest != self.left_out || self.event.is_none()) {
            let event = open(attr, cpu, ring, &busiest).ok();
            self.event = event.map(|it| (it, StormDetector::starting_at(0, time)));
            self.left_out = busiest;
        }
    }

    /// The event that was enabled last is the first to fire, and of two reports the first counts.
    pub fn fire_first(&self) {
        if let Some((event, _)) = &self.event {
            let _ = event.set_enabled(false).and(event.set_enabled(true));
        }
    }

    fn take_busiest(&mut self) -> Vec<u32> {
        let all: u64 = self.counts.values().sum();
        let least = all.div_ceil(MAX_THREADS).max(MIN_WAKEUPS);
        let busiest = self.counts.iter().filter(|it| *it.1 >= least);
        let mut busiest: Vec<_> = busiest.map(|it| *it.0).collect();
        busiest.sort_unstable();
        self.counts.retain(|_, count| {
            *count /= 2;
            *count > 0
        });
        busiest
    }
}

fn open(attr: &Attr, cpu: u32, ring: &Ring, left_out: &[u32]) -> io::Result<EventFd> {
    let terms: Vec<_> = left_out.iter().map(|tid| format!("pid != {tid}")).collect();
    let event = EventFd::open(attr, Subject::Everything, Some(cpu), None)?;
    event.set_filter(&CString::new(terms.join(" && "))?)?;
    event.write_into(ring.owner())?;
    event.set_enabled(true)?;
    Ok(event)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rare_thread_is_not_left_out_however_few_wakeups_were_seen() {
        for (of_storm, of_rare) in [(15, 2), (1000, 30)] {
            let mut quiet = QuietWakeups::default();
            for (tid, count) in [(1, of_storm), (2, of_storm), (3, of_rare)] {
                (0..count).for_each(|_| quiet.count(tid, false));
            }
            assert_eq!(quiet.take_busiest(), [1, 2]);
        }
    }
}
