//! Packing records into COMPRESSED records, within what every zstd-enabled perf accepts.

use std::io;

use zstd::stream::raw::{Encoder, InBuffer, Operation, OutBuffer};

use crate::raw::Header;
use crate::{ByteOrder, Feature, Features, RecordKind};

/// Even when incompressible, this much fits one record. perf cannot take a block cut in two.
const CHUNK_SIZE: usize = 65000;
/// The buffer that perf decompresses one record into. It must be a multiple of the page size.
const READER_BUFFER_SIZE: u32 = 512 << 10;

/// One zstd frame runs through the whole file, so each record can refer to earlier call chains.
pub(super) struct Compressor {
    order: ByteOrder,
    level: i32,
    encoder: Encoder<'static>,
    plain: Vec<u8>,
    plain_total: u64,
    compressed_total: u64,
}

impl Compressor {
    pub(super) fn new(order: ByteOrder, level: i32) -> io::Result<Self> {
        Ok(Self {
            order,
            level,
            encoder: Encoder::new(level)?,
            plain: Vec::new(),
            plain_total: 0,
            compressed_total: 0,
        })
    }

    pub(super) fn describe(&self, features: &mut Features) {
        const ZSTD: u32 = 1;
        let ratio = (self.plain_total / self.compressed_total.max(1)) as u32;
        let mut sink = features.write(Feature::COMPRESSED);
        for field in [0, ZSTD, self.level as u32, ratio, READER_BUFFER_SIZE] {
            sink.u32(field);
        }
    }

    pub(super) fn push(&mut self, record: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
        if self.plain.len() + record.len() > CHUNK_SIZE {
            self.flush(out)?;
        }
        self.plain.extend_from_slice(record);
        Ok(())
    }

    pub(super) fn flush(&mut self, out: &mut Vec<u8>) -> io::Result<()> {
        for chunk in self.plain.chunks(CHUNK_SIZE) {
            let start = out.len();
            out.resize(start + usize::from(u16::MAX), 0);
            let mut input = InBuffer::around(chunk);
            let mut output = OutBuffer::around(&mut out[start + Header::SIZE..]);
            self.encoder.run(&mut input, &mut output)?;
            if self.encoder.flush(&mut output)? != 0 || input.pos() != chunk.len() {
                return Err(io::Error::other("zstd output does not fit a record"));
            }
            let size = Header::SIZE + output.pos();
            out.truncate(start + size);
            out[start..start + 4].copy_from_slice(&self.order.bytes32(RecordKind::COMPRESSED.0));
            Header::set_size(self.order, &mut out[start..], size as u16);
            self.plain_total += chunk.len() as u64;
            self.compressed_total += size as u64;
        }
        self.plain.clear();
        Ok(())
    }
}
