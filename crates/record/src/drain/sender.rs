//! Handing records to the pipeline without ever waiting for it.

use std::collections::VecDeque;

use crossbeam_channel::{Receiver, Sender, TrySendError};

use crate::Batch;

const BATCH_SIZE: usize = 256 << 10;
/// A pass holds back this many, so that at a low rate the pipeline wakes only once for it.
const HELD_BATCHES: usize = 4;

/// What to give up while the pipeline is behind, the cheapest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pressure {
    None,
    ShortenDumps,
    DropSamples,
    /// Leave even task records in the ring, where the kernel counts what does not fit.
    Stop,
}

pub(super) struct BatchSender {
    pub bytes: Vec<u8>,
    channel: Sender<Batch>,
    free_buffers: Receiver<Vec<u8>>,
    backlog: VecDeque<Batch>,
    /// The channel had no room for the first of the backlog.
    is_behind: bool,
    /// Goes out with the next batch.
    progress: Option<(usize, u64)>,
    /// The batches of backlog from one level of pressure to the next.
    batches_per_level: usize,
}

impl BatchSender {
    pub fn new(
        channel: Sender<Batch>,
        free_buffers: Receiver<Vec<u8>>,
        bytes_per_level: usize,
    ) -> Self {
        let batches_per_level = (bytes_per_level / BATCH_SIZE).max(1);
        Self {
            bytes: Vec::new(),
            channel,
            free_buffers,
            backlog: VecDeque::new(),
            is_behind: false,
            progress: None,
            batches_per_level,
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.is_behind
    }

    pub fn pressure(&self) -> Pressure {
        match self.backlog.len() / self.batches_per_level {
            0 => Pressure::None,
            1 => Pressure::ShortenDumps,
            2 => Pressure::DropSamples,
            _ => Pressure::Stop,
        }
    }

    /// Makes room in `bytes` for a record of `size`.
    #[inline]
    pub fn reserve(&mut self, size: usize) {
        if self.bytes.len() + size > self.bytes.capacity() {
            self.seal();
            if self.is_behind || self.backlog.len() >= HELD_BATCHES.min(self.batches_per_level) {
                self.send();
            }
            self.bytes = self.free_buffers.try_recv().unwrap_or_default();
            self.bytes.reserve(BATCH_SIZE);
        }
    }

    /// Ends a pass over the rings. While the channel is full, the last batch goes on filling.
    pub fn end_pass(&mut self, progress: (usize, u64)) {
        self.progress = Some(progress);
        self.send();
        if self.backlog.is_empty() && !self.channel.is_full() {
            self.seal();
            self.send();
        }
    }

    /// Waits until everything is sent.
    pub fn close(mut self, progress: (usize, u64)) {
        self.progress = Some(progress);
        self.seal();
        for batch in self.backlog {
            let _ = self.channel.send(batch);
        }
    }

    fn seal(&mut self) {
        let progress = self.progress.take();
        if !self.bytes.is_empty() {
            self.backlog.push_back(Batch {
                bytes: std::mem::take(&mut self.bytes),
                progress,
            });
        } else if progress.is_some() {
            self.backlog.push_back(Batch {
                bytes: Vec::new(),
                progress,
            });
        }
    }

    fn send(&mut self) {
        while let Some(batch) = self.backlog.pop_front() {
            if let Err(TrySendError::Full(batch)) = self.channel.try_send(batch) {
                self.backlog.push_front(batch);
                break;
            }
        }
        self.is_behind = !self.backlog.is_empty();
    }
}
