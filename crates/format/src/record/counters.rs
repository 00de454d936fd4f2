//! The counter values in a sample.

use crate::bytes::{Cursor, Sink};
use crate::{ReadFormat, Words};

/// One counter's reading. Fields that the [`ReadFormat`] lacks are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counter {
    /// The count so far.
    pub value: u64,
    /// The counter's event id.
    pub id: u64,
    /// The records it has lost so far.
    pub lost: u64,
}

/// The counter values in a sample: of one event, or of a whole group with its leader first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters<'a> {
    format: ReadFormat,
    words: Words<'a>,
}

fn count_bits(format: ReadFormat, among: ReadFormat) -> usize {
    (format & among).bits().count_ones() as usize
}

fn time_words(format: ReadFormat) -> usize {
    count_bits(
        format,
        ReadFormat::TOTAL_TIME_ENABLED | ReadFormat::TOTAL_TIME_RUNNING,
    )
}

fn words_per_counter(format: ReadFormat) -> usize {
    1 + count_bits(format, ReadFormat::ID | ReadFormat::LOST)
}

impl<'a> Counters<'a> {
    /// Wraps words that are laid out as `read(2)` gives them for this format.
    pub fn new(format: ReadFormat, words: Words<'a>) -> Self {
        Self { format, words }
    }

    /// Nanoseconds for which the event was enabled.
    pub fn time_enabled(self) -> Option<u64> {
        let present = self.format.contains(ReadFormat::TOTAL_TIME_ENABLED);
        self.words.get(1).filter(|_| present)
    }

    /// Nanoseconds for which it was counting.
    pub fn time_running(self) -> Option<u64> {
        let present = self.format.contains(ReadFormat::TOTAL_TIME_RUNNING);
        self.words.get(time_words(self.format)).filter(|_| present)
    }

    /// The counters.
    pub fn iter(self) -> impl ExactSizeIterator<Item = Counter> + Clone + use<'a> {
        let Self { format, words } = self;
        let (times, stride) = (time_words(format), words_per_counter(format));
        let group = format.contains(ReadFormat::GROUP);
        // A lone counter has the times between its value and its id.
        let first = times + usize::from(group);
        let count = words.len().saturating_sub(first) / stride;
        (0..count).map(move |index| {
            let start = first + index * stride;
            let field = |bit, at| words.get(at).filter(|_| format.contains(bit));
            Counter {
                value: words.get(if group { start } else { 0 }).unwrap_or(0),
                id: field(ReadFormat::ID, start + 1).unwrap_or(0),
                lost: field(ReadFormat::LOST, start + stride - 1).unwrap_or(0),
            }
        })
    }

    pub(crate) fn parse(format: ReadFormat, cursor: &mut Cursor<'a>) -> Option<Self> {
        let group = format.contains(ReadFormat::GROUP);
        let count = if group { cursor.clone().u64()? } else { 1 };
        let words = count
            .checked_mul(words_per_counter(format) as u64)?
            .checked_add(time_words(format) as u64 + u64::from(group))?;
        Some(Self::new(format, cursor.words(words)?))
    }

    /// Lays out `counters`, with the times of `self`, in `format`.
    pub(crate) fn lay_out(
        self,
        mut counters: impl ExactSizeIterator<Item = Counter>,
        format: ReadFormat,
        mut put: impl FnMut(u64),
    ) {
        let mut put_if = |bit, value| {
            if format.contains(bit) {
                put(value);
            }
        };
        let always = ReadFormat::empty();
        let group = format.contains(ReadFormat::GROUP);
        let lone = (!group).then(|| counters.next().unwrap_or_default());
        put_if(always, lone.map_or(counters.len() as u64, |it| it.value));
        let (enabled, running) = (self.time_enabled(), self.time_running());
        put_if(ReadFormat::TOTAL_TIME_ENABLED, enabled.unwrap_or(0));
        put_if(ReadFormat::TOTAL_TIME_RUNNING, running.unwrap_or(0));
        for counter in lone.into_iter().chain(counters.filter(|_| group)) {
            put_if(ReadFormat::GROUP, counter.value);
            put_if(ReadFormat::ID, counter.id);
            put_if(ReadFormat::LOST, counter.lost);
        }
    }

    pub(crate) fn write(self, format: ReadFormat, sink: &mut Sink<'_>) {
        self.lay_out(self.iter(), format, |word| sink.u64(word));
    }
}
