//! Copying records out of a ring: only the real bytes of each dump, and less under pressure.

use std::sync::Arc;

use prec_format::{
    ByteOrder, Codec, Lost, RawRecord, Record, RecordKind, StackExtension, Throttle, Trailer,
};

use super::context::DumpHint;
use super::duplicates::Duplicates;
use super::ring_state::RingState;
use super::sender::{BatchSender, Pressure};
use crate::activity::Activity;
use crate::instance::Aliases;
use crate::ring::RingKind;
use crate::{Losses, RuntimeHooks};

/// perf's default, which holds most stacks whole.
const SHORT_DUMP: usize = 8192;
/// A dump this close to the room that it was given was cut by the kernel, not by the stack's end.
const FULL_DUMP_SLACK: usize = 8;
/// In an MMAP2 record's `misc`.
const HAS_BUILD_ID: u16 = 1 << 14;
const STACK_POINTER: u32 = if cfg!(target_arch = "aarch64") { 31 } else { 7 };

pub(super) struct Copier {
    codec: Arc<Codec>,
    pub sender: BatchSender,
    pub losses: Losses,
    pub duplicates: Option<Duplicates>,
    pub aliases: Arc<Aliases>,
    pub hint: Option<DumpHint>,
    pub hooks: Option<Arc<dyn RuntimeHooks>>,
    /// What the sampler of blocked threads needs to know; only in an off-CPU recording.
    pub activity: Option<Activity>,
    /// The pipeline was told that it has every record up to this time, so none may be synthesized before it.
    pub watermark: u64,
    /// A mapping or a full dump was seen. The pipeline should get those before their process changes.
    pub saw_urgent: bool,
    own_pid: i32,
    /// Samples dropped under pressure that have no LOST_SAMPLES record yet, by event.
    dropped: Vec<u64>,
    /// Holds the record that wraps around the end of a ring.
    joined: Vec<u8>,
}

impl Copier {
    pub fn new(codec: Arc<Codec>, sender: BatchSender) -> Self {
        Self {
            dropped: vec![0; codec.events().len()],
            codec,
            sender,
            losses: Losses::default(),
            duplicates: None,
            aliases: Arc::default(),
            hint: None,
            hooks: None,
            activity: None,
            watermark: 0,
            saw_urgent: false,
            own_pid: std::process::id() as i32,
            joined: Vec::new(),
        }
    }

    /// Copies the records in `first` and then `second`; one may straddle the two.
    pub fn copy(&mut self, state: &mut RingState, first: &[u8], second: &[u8]) {
        let rest = self.copy_whole(state, first);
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
            self.copy_whole(state, &joined);
            self.joined = joined;
            second = after;
        }
        self.losses.unreadable += u64::from(!self.copy_whole(state, second).is_empty());
        // At the worst pressure not even these records may pile up.
        if self.sender.pressure() < Pressure::Stop {
            self.report_drops(state);
        }
    }

    /// Writes LOST_SAMPLES records for the samples that were dropped under pressure.
    pub fn report_drops(&mut self, state: &RingState) {
        for event in 0..self.dropped.len() {
            if let count @ 1.. = std::mem::take(&mut self.dropped[event]) {
                let loss = self.loss(state, event, count, state.last_time);
                self.write(&Record::LostSamples(loss));
            }
        }
    }

    fn copy_whole<'a>(&mut self, state: &mut RingState, mut bytes: &'a [u8]) -> &'a [u8] {
        let mut relabelled = Vec::new();
        while let Ok(raw) = RawRecord::parse(ByteOrder::NATIVE, bytes) {
            bytes = &bytes[raw.bytes.len()..];
            let place = state.position..state.position + raw.bytes.len() as u64;
            state.position = place.end;
            if state.extensions.as_mut().is_some_and(|it| it.hold(raw)) {
                continue;
            }
            let (own_id, mut raw) = (self.aliases.relabel(raw, &mut relabelled), raw);
            if own_id.is_some() {
                raw.bytes = &relabelled;
            }
            let time = self.codec.time(raw).unwrap_or(state.last_time);
            match raw.kind {
                RecordKind::LOST => self.lost(state, raw, time),
                _ if state.kind == RingKind::Scheduler => self.tracepoint(state, raw, time),
                _ if self
                    .duplicates
                    .as_mut()
                    .is_some_and(|it| it.is_duplicate(&self.codec, state, (raw, own_id), time)) => {
                }
                // Its wait is then one of the many that were not sampled.
                RecordKind::SAMPLE
                    if state.sparse.as_ref().is_some_and(|sparse| {
                        (self.codec.event_index(raw))
                            .is_some_and(|it| sparse.is_atypical(it, place))
                    }) => {}
                RecordKind::SAMPLE => self.sample(state, raw, time),
                _ => self.other(state, raw),
            }
            state.last_time = time;
            if let (RecordKind::SAMPLE | RecordKind::LOST, Some(held)) =
                (raw.kind, &mut state.extensions)
            {
                held.clear();
            }
        }
        bytes
    }

    fn append(&mut self, bytes: &[u8]) {
        self.sender.reserve(bytes.len());
        self.sender.bytes.extend_from_slice(bytes);
    }

    fn tracepoint(&mut self, state: &mut RingState, original: RawRecord<'_>, time: u64) {
        let Some(tracepoints) =
            (state.tracepoints.as_mut()).filter(|_| original.kind == RecordKind::SAMPLE)
        else {
            return;
        };
        // The event with a filter is not on the list, and gets the id of the one that it is like.
        let relabelled;
        let mut raw = original;
        let is_filtered = self.codec.event_index(raw).is_none();
        if is_filtered && raw.bytes.len() >= 16 {
            let id = self.codec.events()[tracepoints.first_event].ids[0];
            relabelled = [&raw.bytes[..8], &id.to_ne_bytes(), &raw.bytes[16..]].concat();
            raw.bytes = &relabelled;
        }
        if let Ok(sample) = self.codec.decode_sample(raw) {
            tracepoints.count(&sample, is_filtered);
        }
        match self.sender.pressure() {
            Pressure::Stop => tracepoints.missing_since = tracepoints.missing_since.or(Some(time)),
            _ => self.sample(state, raw, time),
        }
    }

    /// Writes a THROTTLE where the scheduler's tracepoints of a CPU stop, or an UNTHROTTLE where
    /// they are complete again.
    pub fn mark_gap(&mut self, state: &RingState, is_start: bool, time: u64) {
        let Lost { id, trailer, .. } = self.loss(
            state,
            state.tracepoints.as_ref().map_or(0, |it| it.first_event),
            0,
            time,
        );
        let mark = Throttle {
            time: trailer.time,
            id,
            trailer,
            ..Throttle::default()
        };
        self.write(&match is_start {
            true => Record::Throttle(mark),
            false => Record::Unthrottle(mark),
        });
    }

    fn sample(&mut self, state: &RingState, raw: RawRecord<'_>, time: u64) {
        let pressure = self.sender.pressure();
        let is_tracepoint = state.kind == RingKind::Scheduler;
        if pressure >= Pressure::DropSamples && !is_tracepoint {
            if let (RingKind::Samples, Some(event)) = (state.kind, self.codec.event_index(raw)) {
                self.dropped[event] += 1;
                self.losses.samples_dropped += 1;
            }
            return;
        }
        let dump = match self.codec.locate_dump(raw.bytes) {
            Ok(Some(dump)) => dump,
            Ok(None) if state.kind != RingKind::Switches => return self.append(raw.bytes),
            Ok(None) => return self.kernel_thread_switch(raw, time),
            Err(_) => return self.losses.unreadable += 1,
        };
        let used = raw.bytes[dump.room().end..]
            .first_chunk()
            .and_then(|&word| dump.used(word).ok());
        let Some(mut keep) = used else {
            return self.losses.unreadable += 1;
        };
        if let (RingKind::Switches, Some(activity)) = (state.kind, &mut self.activity) {
            if dump.pid == self.own_pid {
                return;
            }
            activity.sampled(dump.pid, dump.tid, time);
        }
        let mut is_extended = false;
        if let Some(held) = &state.extensions {
            let trailer = Trailer {
                pid: dump.pid,
                tid: dump.tid,
                time,
                cpu: state.cpu,
                ..Trailer::default()
            };
            let has_backlog = self.sender.has_backlog();
            for body in held.of(dump.tid) {
                let record = StackExtension::record(body, trailer);
                if !StackExtension::from_record(&record).is_some_and(|it| it.is_capture()) {
                    // Stack memory is the first thing to give up, since it could bring on the pressure.
                    if has_backlog {
                        continue;
                    }
                    // The sooner the pipeline sees it, the sooner the program gets a plan.
                    (is_extended, self.saw_urgent) = (true, true);
                } else if let (RingKind::Switches, Some(activity)) =
                    (state.kind, &mut self.activity)
                {
                    activity.captured(dump.pid, dump.tid, time);
                }
                self.sender.reserve(body.len() + 128);
                self.write(&record);
            }
        }
        if let (Some(hint), Some(sp)) = (&self.hint, dump.regs.get(STACK_POINTER))
            && !is_extended
            && !is_tracepoint
            && keep + FULL_DUMP_SLACK > dump.room().len()
        {
            self.saw_urgent = true;
            hint(dump.tid, time, sp.saturating_add(keep as u64));
        }
        // A path needs the wake-up, and can do without its stack.
        if is_tracepoint && (pressure >= Pressure::ShortenDumps || dump.pid == self.own_pid) {
            keep = 0;
        }
        if pressure == Pressure::ShortenDumps && keep > SHORT_DUMP {
            keep = SHORT_DUMP;
            self.losses.dumps_shortened += 1;
        }
        self.sender
            .reserve(raw.bytes.len() - dump.room().len() + keep + 8);
        dump.append_trimmed(keep, &mut self.sender.bytes, |range, out| {
            out.extend_from_slice(&raw.bytes[range])
        });
    }

    fn kernel_thread_switch(&mut self, raw: RawRecord<'_>, time: u64) {
        if let (Ok(sample), Some(activity)) = (self.codec.decode_sample(raw), &mut self.activity)
            && sample.pid > 0
        {
            activity.sampled(sample.pid, sample.tid, time);
            self.append(raw.bytes);
        }
    }

    fn other(&mut self, state: &mut RingState, raw: RawRecord<'_>) {
        // The events at switches are not in the file, so neither may their records be.
        if state.kind == RingKind::Switches {
            return;
        }
        self.saw_urgent |= raw.kind == RecordKind::MMAP2;
        if let (RecordKind::MMAP2 | RecordKind::FORK, Some(hooks)) = (raw.kind, &self.hooks) {
            match self.codec.decode(raw) {
                Ok(Record::Mmap(mmap)) if mmap.is_executable() => hooks.mapped(mmap.pid, mmap.path),
                Ok(Record::Fork(task)) if task.pid != task.ppid => {
                    hooks.forked(task.ppid, task.pid)
                }
                _ => {}
            }
        }
        self.losses.throttles += u64::from(raw.kind == RecordKind::THROTTLE);
        if let Some(activity) = &mut self.activity {
            match self.codec.decode(raw) {
                Ok(Record::Switch(switch))
                    if switch.trailer.pid > 0 && switch.trailer.pid != self.own_pid =>
                {
                    state.switches += u64::from(switch.is_out());
                    activity.switched(&switch);
                }
                Ok(Record::Exit(task)) => activity.exited(task.pid, task.tid, task.time),
                _ => {}
            }
        }
        self.append(raw.bytes);
        // We never ask for build ids, but since Linux 5.12 the bit can leak from the record that
        // another recorder gets for the same mapping.
        if raw.kind == RecordKind::MMAP2 {
            let misc = self.sender.bytes.len() - raw.bytes.len() + 4;
            self.sender.bytes[misc..][..2]
                .copy_from_slice(&(raw.misc & !HAS_BUILD_ID).to_ne_bytes());
        }
    }

    fn lost(&mut self, state: &mut RingState, raw: RawRecord<'_>, time: u64) {
        if let Ok(Record::Lost(lost)) = self.codec.decode(raw) {
            state.lost_with_bpf += lost.count;
            // The BPF program's own records are not samples. Their loss shows as cut stacks.
            let of_bpf = state.extensions.as_ref().map_or(0, |it| (it.lost_count)());
            state.lost_reported = state.lost_with_bpf.saturating_sub(of_bpf);
            self.count_losses(state, lost.trailer.event, state.lost_reported, time);
        }
    }

    /// Given the `total` of records that have found no room in a ring, counts the new ones
    /// and writes a record for them.
    pub fn count_losses(&mut self, state: &mut RingState, event: usize, total: u64, time: u64) {
        let count @ 1.. = total.saturating_sub(state.lost_counted) else {
            return;
        };
        state.lost_counted = total;
        let loss = self.loss(state, event, count, time);
        match state.kind {
            RingKind::Samples => {
                // Linux 7.3 counts a few at high rates that have no LOST record, for perf too.
                match total == state.lost_reported || state.was_full {
                    true => self.losses.samples_lost += count,
                    false => self.losses.samples_withheld += count,
                }
                self.write(&Record::LostSamples(loss));
            }
            RingKind::Sideband => {
                self.losses.records_lost += count;
                if let Some(activity) = &mut self.activity {
                    activity.gap_ended = Some(time);
                }
                // A count of 0 marks where the gap began.
                self.write(&Record::Lost(self.loss(state, event, 0, state.last_time)));
                self.write(&Record::Lost(loss));
            }
            // Those waits are timed all the same, and get their stacks as in any storm.
            RingKind::Switches => {}
            RingKind::Scheduler => {
                if let Some(tracepoints) = &mut state.tracepoints {
                    tracepoints.missing_since.get_or_insert(state.last_time);
                }
            }
        }
    }

    fn loss(&self, state: &RingState, event: usize, count: u64, time: u64) -> Lost {
        let id = self.codec.events()[event].ids[0];
        let trailer = Trailer {
            event,
            id,
            time: time.max(self.watermark + 1),
            cpu: state.cpu,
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
        self.sender.reserve(128);
        self.losses.unreadable +=
            u64::from(self.codec.encode(record, &mut self.sender.bytes).is_err());
    }
}

fn size_of_record(bytes: &[u8]) -> Option<usize> {
    Some(u16::from_ne_bytes(*bytes.get(6..)?.first_chunk()?).into())
}
