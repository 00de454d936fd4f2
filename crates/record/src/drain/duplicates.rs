//! Dropping the second copy of records from threads that are watched twice.
//!
//! A thread that starts during an attach may or may not have inherited its parent's events, and
//! nothing tells which. It gets its own, and of each pair the one that speaks first is kept.

use prec_format::{Codec, RawRecord, Record};
use rustc_hash::FxHashMap;

use super::copy::{Kind, Lane};

/// An id that was silent this long gives way, since its thread's number may have been reused.
const SILENCE: u64 = 2_000_000_000;

#[derive(Default)]
pub(super) struct Duplicates {
    /// By thread, CPU and event (`None` for task records): the chosen id, and when it last spoke.
    chosen: FxHashMap<(i32, u32, Option<usize>), (u64, u64)>,
    next_sweep: u64,
}

impl Duplicates {
    pub fn is_duplicate(
        &mut self,
        codec: &Codec,
        lane: &Lane,
        raw: RawRecord<'_>,
        time: u64,
    ) -> bool {
        let (tid, id, event) = match codec.decode(raw) {
            Ok(Record::Sample(sample)) => (sample.tid, sample.id, sample.event),
            Ok(record) => match record.trailer() {
                Some(trailer) => (trailer.tid, trailer.id, trailer.event),
                None => return false,
            },
            Err(_) => return false,
        };
        if time >= self.next_sweep {
            self.next_sweep = time + SILENCE;
            self.chosen.retain(|_, (_, spoke)| time < *spoke + SILENCE);
        }
        let key = (
            tid,
            lane.cpu,
            (lane.kind != Kind::Sideband).then_some(event),
        );
        let (chosen, spoke) = self.chosen.entry(key).or_insert((id, time));
        if *chosen == id {
            *spoke = time;
        }
        *chosen != id
    }
}
