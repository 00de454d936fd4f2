//! Since Linux 6.16, perf keeps a wait's thread, length and stack in the raw field of a BPF event.

use prec_format::{ByteOrder, Sample};

pub(super) struct PerfWait {
    pid: i32,
    tid: i32,
    period: u64,
    chain: Vec<u64>,
}

impl PerfWait {
    /// `None` for the samples of an older perf, whose own fields hold the wait.
    pub fn unpack(sample: &Sample<'_>, order: ByteOrder) -> Option<Self> {
        let is_little = order == ByteOrder::Little;
        let read = if is_little {
            u64::from_le_bytes
        } else {
            u64::from_be_bytes
        };
        let mut words = sample.raw.as_chunks().0.iter().map(|&word| read(word));
        let ids = words.next()?;
        let (high, low) = ((ids >> 32) as i32, ids as i32);
        let (period, length) = (words.next()?, usize::try_from(words.next()?).ok()?);
        let (pid, tid) = if is_little { (low, high) } else { (high, low) };
        (length <= words.len()).then(|| Self {
            pid,
            tid,
            period,
            chain: words.take(length).collect(),
        })
    }

    /// The sample that it came from, with these fields in their usual places.
    pub fn to_sample<'a>(&'a self, packed: &Sample<'a>) -> Sample<'a> {
        Sample {
            pid: self.pid,
            tid: self.tid,
            period: self.period,
            ip: 0,
            callchain: self.chain[..].into(),
            ..*packed
        }
    }
}
