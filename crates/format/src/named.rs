//! How a call chain holds a frame that only the running process could name.
//!
//! Each language has a made-up mapping, at addresses that no process can have. In it, each function
//! has a slot, and the offset into the slot tells the line. An [`EventUpdate::Function`] names the
//! slot, before any sample uses it.
//!
//! [`EventUpdate::Function`]: crate::EventUpdate::Function

use std::ops::Range;

use prec_util::language::Language;

const FIRST_ADDRESS: u64 = 1 << 62;
const MAPPING_SIZE: u64 = 1 << 40;
const INLINED: u64 = 1 << 16;

/// A frame of a language runtime.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedFrame {
    /// The function's.
    pub language: Language,
    /// The number of the function, below 2²³.
    pub function: u32,
    /// How many lines past the function's first it stands; at most 65,534.
    pub lines_in: Option<u32>,
    /// It was compiled into its caller.
    pub is_inlined: bool,
}

impl NamedFrame {
    /// Function `n` has the offsets from `n` times this.
    pub const SLOT_SIZE: u64 = 2 * INLINED;

    /// The name and the addresses of a language's mapping.
    pub fn mapping(language: Language) -> (&'static str, Range<u64>) {
        // `perf inject` takes a name in square brackets for a kernel module's, and perf then crashes.
        let name = match language {
            Language::Python => "<python>",
            Language::Java => "<java>",
            _ => "<javascript>",
        };
        let start = FIRST_ADDRESS + language as u64 * MAPPING_SIZE;
        (name, start..start + MAPPING_SIZE)
    }

    /// Its entry in a call chain. A line that does not fit is left out.
    pub fn address(self) -> u64 {
        let line = self.lines_in.map(|it| u64::from(it) + 1);
        Self::mapping(self.language).1.start
            + u64::from(self.function) * Self::SLOT_SIZE
            + if self.is_inlined { INLINED } else { 0 }
            + line.filter(|&it| it < INLINED).unwrap_or(0)
    }

    /// `None` for an address outside the languages' mappings.
    pub fn at(address: u64) -> Option<Self> {
        let number = address.checked_sub(FIRST_ADDRESS)? / MAPPING_SIZE;
        Some(Self {
            language: *Language::ALL.iter().find(|&&it| it as u64 == number)?,
            function: (address % MAPPING_SIZE / Self::SLOT_SIZE) as u32,
            lines_in: ((address % INLINED) as u32).checked_sub(1),
            is_inlined: address & INLINED != 0,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn named_frames_keep_their_released_addresses() {
        let frame = |lines_in| NamedFrame {
            language: Language::Java,
            function: 3,
            lines_in,
            is_inlined: true,
        };
        assert_eq!(frame(Some(4)).address(), 0x4000_0200_0007_0005);
        for (given, kept) in [(0, Some(0)), (65_534, Some(65_534)), (65_535, None)] {
            let address = frame(Some(given)).address();
            assert_eq!(NamedFrame::at(address), Some(frame(kept)));
        }
        assert_eq!(NamedFrame::at(FIRST_ADDRESS), None);
    }
}
