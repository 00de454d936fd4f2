//! Joining samples with the user frames that the kernel reports later.

use std::collections::BTreeMap;

use crate::{
    CallchainDeferred, Codec, MAX_RECORD_SIZE, Malformed, RawRecords, Record, Sample, context,
};

/// A thread that never returns to user mode must not make samples pile up without end.
const MAX_HELD_BYTES: usize = 16 << 20;

/// Merges CALLCHAIN_DEFERRED records into the samples that wait for them.
///
/// Such a sample keeps its time but comes out later, when its thread is back in user mode.
#[derive(Debug, Default)]
pub struct DeferredChains {
    /// Waiting samples by thread.
    held: BTreeMap<i32, Vec<u8>>,
    held_bytes: usize,
    chain: Vec<u64>,
}

fn cookie(sample: &Sample<'_>) -> Option<u64> {
    let mut entries = sample.callchain.iter().rev();
    let cookie = entries.next()?;
    (entries.next()? == context::USER_DEFERRED).then_some(cookie)
}

impl DeferredChains {
    /// Looks at the next record in time order, and returns whether it is used up.
    ///
    /// Samples that need wait no longer are appended to `ready`, and go before this record.
    pub fn take(
        &mut self,
        codec: &Codec,
        record: &Record<'_>,
        ready: &mut Vec<u8>,
    ) -> Result<bool, Malformed> {
        match record {
            Record::Sample(sample) if cookie(sample).is_some() => {
                if self.held_bytes > MAX_HELD_BYTES {
                    self.finish(codec, ready)?;
                }
                let held = self.held.entry(sample.tid).or_default();
                let before = held.len();
                codec.encode_sample(sample, held)?;
                self.held_bytes += held.len() - before;
                Ok(true)
            }
            Record::CallchainDeferred(deferred) => {
                self.release(codec, deferred.trailer.tid, Some(deferred), ready)?;
                Ok(true)
            }
            Record::Exit(task) => self.release(codec, task.tid, None, ready).map(|()| false),
            _ => Ok(false),
        }
    }

    /// Appends all samples that still wait to `ready`, with only their kernel frames.
    pub fn finish(&mut self, codec: &Codec, ready: &mut Vec<u8>) -> Result<(), Malformed> {
        while let Some((&tid, _)) = self.held.first_key_value() {
            self.release(codec, tid, None, ready)?;
        }
        Ok(())
    }

    fn release(
        &mut self,
        codec: &Codec,
        tid: i32,
        deferred: Option<&CallchainDeferred<'_>>,
        ready: &mut Vec<u8>,
    ) -> Result<(), Malformed> {
        let held = self.held.remove(&tid).unwrap_or_default();
        self.held_bytes -= held.len();
        for raw in RawRecords::new(codec.byte_order(), &held) {
            let sample = codec.decode_sample(raw)?;
            self.chain.clear();
            self.chain.extend(sample.callchain.iter());
            self.chain.truncate(self.chain.len().saturating_sub(2));
            if let Some(deferred) = deferred.filter(|it| Some(it.cookie) == cookie(&sample)) {
                // The marker and the cookie make room for the user marker and one frame.
                let room = MAX_RECORD_SIZE.saturating_sub(raw.bytes.len()) / 8 + 1;
                self.chain.push(context::USER);
                self.chain.extend(deferred.callchain.iter().take(room));
            }
            let callchain = self.chain[..].into();
            codec.encode_sample(
                &Sample {
                    callchain,
                    ..sample
                },
                ready,
            )?;
        }
        Ok(())
    }
}
