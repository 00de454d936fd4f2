//! Tying wake-ups to waits, in orders and with gaps that a real kernel gives only now and then.

use prec_format::{Throttle, WakerContext, WakeupNote};

use super::*;

const WAKING: usize = 4;
const WAKER: i32 = PID + 1;
pub(super) const FORMATS: &str = "name: sched_waking\nID: 1\nformat:\n\
    \tfield:int common_flags;\toffset:0;\tsize:4;\n\
    \tfield:int common_pid;\toffset:4;\tsize:4;\n\
    \tfield:int pid;\toffset:8;\tsize:4;\n";

impl Stream {
    fn with_wakeups() -> Self {
        let mut events = Self::new().codec.events().to_vec();
        let mut waking = events[0].clone();
        (waking.ids, waking.name) = (vec![5], "sched:sched_waking".into());
        waking.attr.sample_type |= Has::RAW;
        events.push(waking);
        let mut stream = Self {
            codec: Codec::new(ByteOrder::NATIVE, &events),
            bytes: Vec::new(),
        };
        stream.present(PID).present(WAKER).switch(PID, MS, 0);
        stream
    }

    fn waking(&mut self, waker: i32, flags: i32, time: u64) -> &mut Self {
        let raw = [flags, waker, PID].map(i32::to_ne_bytes).concat();
        self.put(Record::Sample(Sample {
            event: WAKING,
            pid: waker,
            tid: waker,
            time,
            raw: &raw,
            ..Sample::default()
        }))
    }

    fn gap(&mut self, from: u64, to: u64) -> &mut Self {
        let mark = |time| Throttle {
            time,
            trailer: Trailer {
                event: WAKING,
                ..at(0, time)
            },
            ..Throttle::default()
        };
        self.put(Record::Throttle(mark(from)))
            .put(Record::Unthrottle(mark(to)))
    }

    /// The runnable part of each wait, and the thread and the note of each wake-up.
    fn outcome(&self) -> (Vec<u64>, Vec<(i32, WakeupNote)>) {
        let (codec, bytes, summary) = self.run(100 * MS, 1);
        let wakeups = RawRecords::new(ByteOrder::NATIVE, &bytes).filter_map(|raw| {
            match codec.decode(raw).unwrap() {
                Record::Sample(it) => Some((it.tid, WakeupNote::from_raw(it.raw)?)),
                Record::Throttle(_) | Record::Unthrottle(_) => panic!("a mark is not for the file"),
                _ => None,
            }
        });
        assert_eq!(summary.malformed, 0);
        (
            self.waits(100 * MS)
                .iter()
                .map(|it| it.2.runnable)
                .collect(),
            wakeups.collect(),
        )
    }
}

const BY_THREAD: (i32, WakeupNote) = (WAKER, WakeupNote::new(PID, WakerContext::Thread));

#[test]
fn the_first_wakeup_in_a_wait_ends_its_blocked_part() {
    let mut stream = Stream::with_wakeups();
    stream
        .waking(PID + 7, 0, 2 * MS - 9)
        .wait(2 * MS, 500, &[EVERY_SWITCH], 1);
    stream
        .waking(WAKER, 1, 2 * MS + 300)
        .waking(WAKER, 1, 2 * MS + 301);
    assert_eq!(stream.outcome(), (vec![200], vec![BY_THREAD]));
    assert_eq!(stream.waits(100 * MS)[0].2.span, None, "it is not merged");
}

#[test]
fn a_wakeup_just_before_the_switch_counts_only_if_no_later_one_can_be_missing() {
    let mut stream = Stream::with_wakeups();
    stream
        .waking(WAKER, 0, 2 * MS - 9)
        .wait(2 * MS, 3 * MS, &[EVERY_SWITCH], 1);
    stream
        .waking(WAKER, 0, 10 * MS - 9)
        .wait(10 * MS, 3 * MS, &[EVERY_SWITCH], 1)
        .gap(11 * MS, 12 * MS);
    stream
        .waking(WAKER, 0, 15 * MS)
        .wait(20 * MS, 3 * MS, &[EVERY_SWITCH], 1);
    assert_eq!(stream.outcome(), (vec![3 * MS, 0, 0], vec![]));
}

#[test]
fn a_thread_that_first_runs_without_a_wakeup_was_queued_from_the_start() {
    for (has_gap, runnable) in [(false, 29 * MS), (true, 0)] {
        let mut stream = Stream::with_wakeups();
        if has_gap {
            stream.gap(5 * MS, 6 * MS);
        }
        assert_eq!(stream.switch(WAKER, 30 * MS, 0).outcome().0, [runnable]);
    }
}

#[test]
fn an_interrupt_has_no_thread_and_an_outsider_only_a_name() {
    let mut stream = Stream::with_wakeups();
    for (round, waker, flags) in [
        (1, WAKER, 0x09),
        (2, WAKER, 0x40),
        (3, WAKER, 0x10),
        (4, 77, 0),
    ] {
        stream
            .wait(round * 10 * MS, 2 * MS, &[EVERY_SWITCH], 1)
            .waking(waker, flags, round * 10 * MS + MS);
    }
    let (_, wakeups) = stream.outcome();
    let seen = wakeups
        .iter()
        .map(|(tid, it)| (*tid, it.context, it.outsider.is_some()));
    use WakerContext::{HardInterrupt, SoftInterrupt, Thread};
    assert!(seen.eq([
        (0, HardInterrupt, false),
        (0, HardInterrupt, false),
        (WAKER, SoftInterrupt, false),
        (77, Thread, true)
    ]));
}

#[test]
fn no_wakeup_is_tied_to_a_wait_across_lost_records() {
    let lost = |count, time| {
        Record::Lost(Lost {
            count,
            trailer: at(0, time),
            ..Lost::default()
        })
    };
    let mut stream = Stream::with_wakeups();
    stream
        .wait(2 * MS, 58 * MS, &[EVERY_SWITCH], 1)
        .put(lost(0, 12 * MS))
        .put(lost(9, 40 * MS));
    stream.waking(PID + 7, 0, 20 * MS).waking(WAKER, 0, 55 * MS);
    assert_eq!(stream.outcome(), (vec![0, 5 * MS], vec![BY_THREAD]));
    assert_eq!(stream.lengths(100 * MS), [(1, 10 * MS), (0, 20 * MS)]);
}
