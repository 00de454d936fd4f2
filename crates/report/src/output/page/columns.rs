//! The page's data as `data.js` reads it.
//!
//! It is gzip of a 32-bit length, a header of that many bytes of JSON, and the columns that the
//! header lists. Their numbers are zigzag varints, as in protocol buffers.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Map, Value, json};

#[derive(Default)]
pub(super) struct Columns {
    /// For each: its name, its length, and whether it holds differences.
    list: Vec<Value>,
    bytes: Vec<u8>,
}

impl Columns {
    pub fn add<T: TryInto<i64>>(&mut self, name: &str, values: impl Iterator<Item = T>) {
        self.push(name, values, false);
    }

    /// For values that are near their neighbours.
    pub fn add_differences<T: TryInto<i64>>(
        &mut self,
        name: &str,
        values: impl Iterator<Item = T>,
    ) {
        self.push(name, values, true);
    }

    fn push<T: TryInto<i64>>(
        &mut self,
        name: &str,
        values: impl Iterator<Item = T>,
        by_difference: bool,
    ) {
        // JavaScript's numbers have 53 bits, which is 52 days of nanoseconds with a sign.
        const MAX: i64 = (1 << 51) - 1;
        let (mut last, mut count) = (0, 0u64);
        for value in values.map(|it| it.try_into().unwrap_or(MAX).clamp(-MAX, MAX)) {
            let number = if by_difference { value - last } else { value };
            prost::encoding::encode_varint((number << 1 ^ number >> 63) as u64, &mut self.bytes);
            (last, count) = (value, count + 1);
        }
        self.list.push(json!([name, count, by_difference]));
    }

    pub fn pack(self, mut header: Map<String, Value>) -> io::Result<Vec<u8>> {
        header.insert("columns".into(), self.list.into());
        let header = serde_json::to_vec(&header)?;
        let mut packed = GzEncoder::new(Vec::new(), Compression::default());
        packed.write_all(&(header.len() as u32).to_le_bytes())?;
        packed.write_all(&header)?;
        packed.write_all(&self.bytes)?;
        packed.finish()
    }
}
