//! The zstd stream that runs through a file's compressed records.

use std::io;

use zstd::stream::raw::{DParameter, Decoder, Operation};

use crate::raw::Header;
use crate::{ByteOrder, Malformed, RawRecord, RecordKind, limits};

/// Output is made a buffer at a time, so memory does not depend on how well the input compressed.
const BUFFER_SIZE: usize = 256 << 10;

pub(super) struct Decompressor {
    order: ByteOrder,
    decoder: Decoder<'static>,
    compressed: Vec<u8>,
    compressed_used: usize,
    /// The decoder has given all that it can without more input.
    drained: bool,
    plain: Vec<u8>,
    start: usize,
    filled: usize,
}

impl Decompressor {
    pub(super) fn new(order: ByteOrder) -> io::Result<Self> {
        let mut decoder = Decoder::new()?;
        decoder.set_parameter(DParameter::WindowLogMax(limits::ZSTD_WINDOW.ilog2()))?;
        Ok(Self {
            order,
            decoder,
            compressed: Vec::new(),
            compressed_used: 0,
            drained: true,
            plain: vec![0; BUFFER_SIZE],
            start: 0,
            filled: 0,
        })
    }

    /// Takes the next compressed record, once [`Self::next`] has returned `None`.
    pub(super) fn feed(&mut self, record: RawRecord<'_>) -> Result<(), Malformed> {
        let mut body = self.order.at(record.body(), 0);
        let compressed = match record.kind {
            RecordKind::COMPRESSED2 => body.u64().and_then(|len| body.take(len)),
            _ => Some(body.rest),
        };
        self.compressed.clear();
        self.compressed
            .extend(compressed.ok_or(record.too_short())?);
        (self.compressed_used, self.drained) = (0, false);
        Ok(())
    }

    /// Whether a record has begun that only further input can complete.
    pub(super) fn is_mid_record(&self) -> bool {
        self.start < self.filled
    }

    pub(super) fn next(&mut self) -> Result<Option<&[u8]>, Malformed> {
        loop {
            let plain = &self.plain[self.start..self.filled];
            if let Some(header) = Header::parse(self.order, plain) {
                if header.kind.is_compressed() || header.kind.is_never_compressed() {
                    return Err(Malformed::Invalid(
                        "a compressed record contains a record type that cannot be compressed",
                    ));
                }
                if header.checked()?.size <= plain.len() {
                    self.start += header.size;
                    return Ok(Some(&self.plain[self.start - header.size..self.start]));
                }
            }
            if self.drained {
                return Ok(None);
            }
            self.decompress()?;
        }
    }

    fn decompress(&mut self) -> Result<(), Malformed> {
        self.plain.copy_within(self.start..self.filled, 0);
        (self.start, self.filled) = (0, self.filled - self.start);
        let (input, output) = (
            &self.compressed[self.compressed_used..],
            &mut self.plain[self.filled..],
        );
        let status = self.decoder.run_on_buffers(input, output).map_err(|_| {
            Malformed::Invalid("the zstd data is damaged, or needs more memory than is allowed")
        })?;
        self.compressed_used += status.bytes_read;
        self.filled += status.bytes_written;
        self.drained =
            self.compressed_used == self.compressed.len() && self.filled < self.plain.len();
        Ok(())
    }
}
