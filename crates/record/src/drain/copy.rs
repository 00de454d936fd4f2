//! Copying records out of a ring: only the real bytes of each dump, and less under pressure.

use std::sync::Arc;

use prec_format::{ByteOrder, Codec, Lost, RawRecord, Record, RecordKind, StackExtension, Trailer};

use super::duplicates::Duplicates;
use super::extensions::Extensions;
use super::outbox::{Outbox, Pressure};
use super::{DumpHint, Losses};
use crate::BpfProgram;
use crate::blocked::News;
use crate::open::Role;

/// perf's default, which holds most stacks whole.
const SHORT_DUMP: usize = 8192;
/// A dump this close to the room that it was given was cut by the kernel, not by the stack's end.
const FULL_WITHIN: usize = 8;
/// In an MMAP2 record's `misc`.
const HAS_BUILD_ID: u16 = 1 << 14;
const STACK_POINTER: u32 = if cfg!(target_arch = "aarch64") { 31 } else { 7 };

/// What a ring carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Sideband,
    Samples,
    Switches,
}

/// What is remembered about one ring.
pub(super) struct Lane {
    pub kind: Kind,
    pub cpu: u32,
    pub last_time: u64,
    /// Whether its last records left no room for more.
    pub was_full: bool,
    /// Losses that the kernel has told of in records.
    told: u64,
    /// Those of them that were not the BPF program's records.
    reported: u64,
    /// Losses that were counted, some of them before the kernel told.
    counted: u64,
    /// Switches since the storm guard last looked.
    pub switches: u64,
    pub extensions: Option<Extensions>,
}

impl Lane {
    pub fn new(kind: Kind, cpu: u32) -> Self {
        Self {
            kind,
            cpu,
            last_time: 0,
            was_full: false,
            told: 0,
            reported: 0,
            counted: 0,
            switches: 0,
            extensions: None,
        }
    }

    /// Expects the records of `program`, if that writes into this ring.
    pub fn with_bpf(mut self, program: Option<&BpfProgram>) -> Self {
        let role = match self.kind {
            Kind::Sideband => Role::Sideband,
            Kind::Samples => Role::Samples,
            Kind::Switches => Role::EverySwitch,
        };
        let output = program.and_then(|it| it.output(role, self.cpu));
        self.extensions = output.map(|it| Extensions::new(it.id, it.refused_counter()));
        self
    }
}

pub(super) struct Copier {
    codec: Arc<Codec>,
    pub outbox: Outbox,
    pub losses: Losses,
    pub duplicates: Option<Duplicates>,
    pub hint: Option<DumpHint>,
    /// What the reader of blocked threads needs to know; only in an off-CPU recording.
    pub news: Option<News>,
    /// No record may be made up with a time before this, since the pipeline may be past it.
    pub promised: u64,
    /// A mapping or a full dump was seen, which are best handled while their process is still so.
    pub saw_urgent: bool,
    own_pid: i32,
    /// Samples dropped under pressure that the stream has not told of, by event.
    dropped: Vec<u64>,
    /// Holds the record that wraps around the end of a ring.
    joined: Vec<u8>,
}

impl Copier {
    pub fn new(codec: Arc<Codec>, outbox: Outbox) -> Self {
        Self {
            dropped: vec![0; codec.events().len()],
            codec,
            outbox,
            losses: Losses::default(),
            duplicates: None,
            hint: None,
            news: None,
            promised: 0,
            saw_urgent: false,
            own_pid: std::process::id() as i32,
            joined: Vec::new(),
        }
    }

    /// Copies the records in `first` and then `second`; one may straddle the two.
    pub fn copy(&mut self, lane: &mut Lane, first: &[u8], second: &[u8]) {
        let rest = self.copy_whole(lane, first);
        let mut second = second;
        if !rest.is_empty() {
            // Records are aligned to 8 bytes, so the header is never what is split.
            let missing = size_of_record(rest).and_then(|size| size.checked_sub(rest.len()));
            let Some((end, after)) = missing.and_then(|it| second.split_at_checked(it)) else {
                return self.losses.unreadable += 1;
            };
            let mut joined = std::mem::take(&mut self.joined);
            joined.clear();
            joined.extend_from_slice(rest);
            joined.extend_from_slice(end);
            self.copy_whole(lane, &joined);
            self.joined = joined;
            second = after;
        }
        self.losses.unreadable += u64::from(!self.copy_whole(lane, second).is_empty());
        // At the worst pressure not even these records may pile up.
        if self.outbox.pressure() < Pressure::Stop {
            self.tell_of_drops(lane);
        }
    }

    /// Leaves word in the stream of the samples that were dropped under pressure.
    pub fn tell_of_drops(&mut self, lane: &Lane) {
        for event in 0..self.dropped.len() {
            if let count @ 1.. = std::mem::take(&mut self.dropped[event]) {
                let loss = self.loss(lane, event, count, lane.last_time);
                self.write(&Record::LostSamples(loss));
            }
        }
    }

    fn copy_whole<'a>(&mut self, lane: &mut Lane, mut bytes: &'a [u8]) -> &'a [u8] {
        while let Ok(raw) = RawRecord::parse(ByteOrder::NATIVE, bytes) {
            bytes = &bytes[raw.bytes.len()..];
            if lane.extensions.as_mut().is_some_and(|it| it.hold(raw)) {
                continue;
            }
            let time = self.codec.time(raw).unwrap_or(lane.last_time);
            match raw.kind {
                RecordKind::LOST => self.lost(lane, raw, time),
                _ if self
                    .duplicates
                    .as_mut()
                    .is_some_and(|it| it.is_duplicate(&self.codec, lane, raw, time)) => {}
                RecordKind::SAMPLE => self.sample(lane, raw, time),
                _ => self.other(lane, raw),
            }
            lane.last_time = time;
            if let (RecordKind::SAMPLE | RecordKind::LOST, Some(held)) =
                (raw.kind, &mut lane.extensions)
            {
                held.clear();
            }
        }
        bytes
    }

    fn append(&mut self, bytes: &[u8]) {
        self.outbox.reserve(bytes.len());
        self.outbox.bytes.extend_from_slice(bytes);
    }

    fn sample(&mut self, lane: &Lane, raw: RawRecord<'_>, time: u64) {
        let pressure = self.outbox.pressure();
        if pressure >= Pressure::DropSamples {
            if let (Kind::Samples, Some(event)) = (lane.kind, self.codec.event_index(raw)) {
                self.dropped[event] += 1;
                self.losses.samples_dropped += 1;
            }
            return;
        }
        let dump = match self.codec.locate_dump(raw.bytes) {
            Ok(Some(dump)) => dump,
            Ok(None) if lane.kind == Kind::Samples => return self.append(raw.bytes),
            Ok(None) => return self.kernel_thread_switch(raw, time),
            Err(_) => return self.losses.unreadable += 1,
        };
        let used = raw.bytes[dump.room().end..]
            .first_chunk()
            .and_then(|&word| dump.used(word).ok());
        let Some(mut keep) = used else {
            return self.losses.unreadable += 1;
        };
        if let (Kind::Switches, Some(news)) = (lane.kind, &mut self.news) {
            if dump.pid == self.own_pid {
                return;
            }
            news.sampled(dump.pid, dump.tid, time);
        }
        let mut is_extended = false;
        // Extensions are the first thing to give up, since they could bring on the pressure.
        if let Some(held) = lane
            .extensions
            .as_ref()
            .filter(|_| !self.outbox.has_backlog())
        {
            let trailer = Trailer {
                pid: dump.pid,
                tid: dump.tid,
                time,
                cpu: lane.cpu,
                ..Trailer::default()
            };
            for body in held.of(dump.tid) {
                self.outbox.reserve(body.len() + 128);
                self.write(&StackExtension::record(body, trailer));
                // The sooner the pipeline sees it, the sooner the program gets a plan.
                (is_extended, self.saw_urgent) = (true, true);
            }
        }
        if let (Some(hint), Some(sp)) = (&self.hint, dump.regs.get(STACK_POINTER))
            && !is_extended
            && keep + FULL_WITHIN > dump.room().len()
        {
            self.saw_urgent = true;
            hint(dump.tid, time, sp.saturating_add(keep as u64));
        }
        if pressure == Pressure::ShortenDumps && keep > SHORT_DUMP {
            keep = SHORT_DUMP;
            self.losses.dumps_shortened += 1;
        }
        self.outbox
            .reserve(raw.bytes.len() - dump.room().len() + keep + 8);
        dump.append_trimmed(keep, &mut self.outbox.bytes, |range, out| {
            out.extend_from_slice(&raw.bytes[range])
        });
    }

    fn kernel_thread_switch(&mut self, raw: RawRecord<'_>, time: u64) {
        if let (Ok(sample), Some(news)) = (self.codec.decode_sample(raw), &mut self.news)
            && sample.pid > 0
        {
            news.sampled(sample.pid, sample.tid, time);
            self.append(raw.bytes);
        }
    }

    fn other(&mut self, lane: &mut Lane, raw: RawRecord<'_>) {
        // The events at switches are not in the file, so neither may their records be.
        if lane.kind == Kind::Switches {
            return;
        }
        self.saw_urgent |= raw.kind == RecordKind::MMAP2;
        self.losses.throttles += u64::from(raw.kind == RecordKind::THROTTLE);
        if let Some(news) = &mut self.news {
            match self.codec.decode(raw) {
                Ok(Record::Switch(switch))
                    if switch.trailer.pid > 0 && switch.trailer.pid != self.own_pid =>
                {
                    lane.switches += u64::from(switch.is_out());
                    news.switched(&switch);
                }
                Ok(Record::Exit(task)) => news.exited(task.pid, task.tid, task.time),
                _ => {}
            }
        }
        self.append(raw.bytes);
        // We never ask for build ids, but since Linux 5.12 the bit can leak from the record that
        // another recorder gets for the same mapping.
        if raw.kind == RecordKind::MMAP2 {
            let misc = self.outbox.bytes.len() - raw.bytes.len() + 4;
            self.outbox.bytes[misc..][..2]
                .copy_from_slice(&(raw.misc & !HAS_BUILD_ID).to_ne_bytes());
        }
    }

    fn lost(&mut self, lane: &mut Lane, raw: RawRecord<'_>, time: u64) {
        if let Ok(Record::Lost(lost)) = self.codec.decode(raw) {
            lane.told += lost.count;
            // The BPF program's own records are no samples. Their loss shows as cut stacks.
            let refused = lane.extensions.as_ref().map_or(0, |it| (it.refused)());
            lane.reported = lane.told.saturating_sub(refused);
            self.count_losses(lane, lost.trailer.event, lane.reported, time);
        }
    }

    /// Given the `total` of records that have found no room in a ring, counts those that are news
    /// and leaves word of them in the stream.
    pub fn count_losses(&mut self, lane: &mut Lane, event: usize, total: u64, time: u64) {
        let count @ 1.. = total.saturating_sub(lane.counted) else {
            return;
        };
        lane.counted = total;
        let loss = self.loss(lane, event, count, time);
        match lane.kind {
            Kind::Samples => {
                // Linux 7.3 counts a few at high rates that no record tells of, for perf too.
                match total == lane.reported || lane.was_full {
                    true => self.losses.samples_lost += count,
                    false => self.losses.samples_withheld += count,
                }
                self.write(&Record::LostSamples(loss));
            }
            Kind::Sideband => {
                self.losses.records_lost += count;
                if let Some(news) = &mut self.news {
                    news.gap_ended = Some(time);
                }
                // A count of 0 marks where the gap began.
                self.write(&Record::Lost(self.loss(lane, event, 0, lane.last_time)));
                self.write(&Record::Lost(loss));
            }
            // Those waits are timed all the same, and get their stacks as in any storm.
            Kind::Switches => {}
        }
    }

    fn loss(&self, lane: &Lane, event: usize, count: u64, time: u64) -> Lost {
        let id = self.codec.events()[event].ids[0];
        let trailer = Trailer {
            event,
            id,
            time: time.max(self.promised + 1),
            cpu: lane.cpu,
            ..Trailer::default()
        };
        Lost {
            id,
            count,
            trailer,
            ..Lost::default()
        }
    }

    fn write(&mut self, record: &Record<'_>) {
        self.outbox.reserve(128);
        self.losses.unreadable +=
            u64::from(self.codec.encode(record, &mut self.outbox.bytes).is_err());
    }
}

fn size_of_record(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(6..)?.first_chunk()?).into())
}
