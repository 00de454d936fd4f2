//! A code object's table from bytecode offsets to source lines.

use super::layout::Minor;

/// The offset in bytes at which each run of bytecode ends, and its line, or 0 if it has none.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Lines(Vec<(u32, u32)>);

impl Lines {
    /// A table that is cut short gives no lines for the rest.
    pub fn parse(minor: Minor, first_line: u32, table: &[u8]) -> Self {
        let mut lines = Self::default();
        let (mut line, pairs) = (first_line, table.as_chunks().0);
        let signed = |byte: u8| i32::from(byte as i8);
        match minor.0 {
            ..10 => {
                for &[length, step] in pairs {
                    lines.push(length.into(), line);
                    line = line.wrapping_add_signed(signed(step));
                }
                lines.push(u32::MAX, line);
            }
            10 => {
                for &[length, step] in pairs {
                    let step = Some(signed(step)).filter(|&it| it != i8::MIN.into());
                    line = line.wrapping_add_signed(step.unwrap_or(0));
                    lines.push(length.into(), step.map_or(0, |_| line));
                }
            }
            _ => {
                // Only the first byte of an entry has its top bit set.
                for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                    let step = match entry[0] >> 3 & 15 {
                        0..10 => Some(0),
                        kind @ 10..13 => Some(i32::from(kind - 10)),
                        13 | 14 => Some(signed_varint(&entry[1..])),
                        _ => None,
                    };
                    line = line.wrapping_add_signed(step.unwrap_or(0));
                    lines.push(2 * u32::from((entry[0] & 7) + 1), step.map_or(0, |_| line));
                }
            }
        }
        lines.0.shrink_to_fit();
        lines
    }

    fn push(&mut self, length: u32, line: u32) {
        let end = self.0.last().map_or(0, |it| it.0).saturating_add(length);
        match self.0.last_mut() {
            Some(last) if last.1 == line => last.0 = end,
            _ => self.0.push((end, line)),
        }
    }

    pub fn at(&self, offset: u32) -> Option<u32> {
        let run = self.0.get(self.0.partition_point(|it| it.0 <= offset))?;
        Some(run.1).filter(|&it| it != 0)
    }

    pub fn size(&self) -> usize {
        size_of_val(&*self.0)
    }
}

/// Six bits to a byte, the lowest first. The lowest of all is the sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let len = bytes
        .iter()
        .take(5)
        .take_while(|&&it| it & 0x40 != 0)
        .count()
        + 1;
    let value = (bytes.iter().take(len).rev()).fold(0u32, |all, it| all << 6 | u32::from(it & 63));
    (value >> 1) as i32 * if value & 1 == 0 { 1 } else { -1 }
}
