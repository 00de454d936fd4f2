//! HotSpot's compressed streams, which hold scopes and line tables.

/// The two forms of UNSIGNED5, a number in up to five bytes.
#[derive(Clone, Copy, Debug)]
pub(super) enum Encoding {
    WithZeros,
    /// Each byte is one more. From JDK 20.
    WithoutZeros,
}

pub(super) struct Stream<'a> {
    bytes: std::slice::Iter<'a, u8>,
    encoding: Encoding,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], encoding: Encoding) -> Self {
        let bytes = bytes.iter();
        Self { bytes, encoding }
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        const FIRST_CONTINUED: u8 = 192;
        let bias = u8::from(matches!(self.encoding, Encoding::WithoutZeros));
        let mut sum = 0_u32;
        for shift in [0, 6, 12, 18, 24] {
            let byte = *self.bytes.next()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(bias)?) << shift);
            if byte < FIRST_CONTINUED {
                break;
            }
        }
        Some(sum)
    }

    fn signed(&mut self) -> Option<i32> {
        let zigzag = self.unsigned()?;
        Some((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
    }

    /// Pairs of a bytecode index and the line that starts there, by index.
    pub fn line_table(mut self) -> Option<Vec<(u16, u16)>> {
        let (mut table, mut bci, mut line) = (Vec::new(), 0_i32, 0_i32);
        loop {
            let steps = match *self.bytes.next()? {
                0 => break,
                0xff => (self.signed()?, self.signed()?),
                both => ((both >> 3).into(), (both & 7).into()),
            };
            (bci, line) = (bci.checked_add(steps.0)?, line.checked_add(steps.1)?);
            table.push((bci.try_into().ok()?, line.try_into().ok()?));
        }
        table.sort_by_key(|it| it.0);
        Some(table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_encodings_give_the_same_lines() {
        // Line 300 at index 0, one line on at 5, and two back at 45.
        let old: &[u8] = &[0xff, 0, 216, 6, 5 << 3 | 1, 0xff, 80, 3, 0];
        let new: &[u8] = &[0xff, 1, 217, 7, 5 << 3 | 1, 0xff, 81, 4, 0];
        for (bytes, encoding) in [(old, Encoding::WithZeros), (new, Encoding::WithoutZeros)] {
            let table = Stream::new(bytes, encoding).line_table();
            assert_eq!(table.unwrap(), [(0, 300), (5, 301), (45, 299)]);
            assert_eq!(Stream::new(&bytes[..8], encoding).line_table(), None);
        }
    }
}
