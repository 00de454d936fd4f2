//! What a drain keeps track of for each ring.

use std::ops::Range;

use super::extensions::Extensions;
use super::wakeups::Tracepoints;
use crate::BpfProgram;
use crate::ring::RingKind;

/// The events that sample only some of a ring's switches.
pub(super) struct SparseEvents {
    pub indexes: Vec<usize>,
    /// The kernel raises an interrupt for each record that passes a multiple of this position.
    pub wake_at: u64,
}

impl SparseEvents {
    /// Whether that interrupt has lengthened the wait of the sample at `place`. Few other waits
    /// have one, so this sample would be taken for that of a caller with longer waits.
    pub fn is_atypical(&self, event: usize, place: Range<u64>) -> bool {
        let wakeups = |position: u64| position.saturating_sub(1) / self.wake_at;
        // In a tiny ring most samples have one.
        let is_rare = self.wake_at >= 2 * (place.end - place.start);
        is_rare && wakeups(place.start) != wakeups(place.end) && self.indexes.contains(&event)
    }
}

pub(super) struct RingState {
    pub kind: RingKind,
    pub cpu: u32,
    pub last_time: u64,
    /// Where in the ring the next record starts, without wrapping.
    pub position: u64,
    /// For a ring of stacks at switches.
    pub sparse: Option<SparseEvents>,
    /// Whether its last records left no room for more.
    pub was_full: bool,
    /// The sum of the LOST records.
    pub lost_with_bpf: u64,
    /// The same without the BPF program's own records.
    pub lost_reported: u64,
    /// Losses that were counted, some of them before their LOST record came.
    pub lost_counted: u64,
    /// Switches since the storm detector last looked.
    pub switches: u64,
    pub extensions: Option<Extensions>,
    /// For a ring of the scheduler's tracepoints.
    pub tracepoints: Option<Tracepoints>,
}

impl RingState {
    pub fn new(kind: RingKind, cpu: u32) -> Self {
        Self {
            kind,
            cpu,
            last_time: 0,
            position: 0,
            sparse: None,
            was_full: false,
            lost_with_bpf: 0,
            lost_reported: 0,
            lost_counted: 0,
            switches: 0,
            extensions: None,
            tracepoints: None,
        }
    }

    /// Expects the records of `program`, if that writes into this ring.
    pub fn expect_bpf(&mut self, program: Option<&BpfProgram>) {
        let output = program.and_then(|it| it.output(self.kind, self.cpu));
        self.extensions = output.map(|it| Extensions::new(it.id, it.lost_counter()));
    }
}
