//! Numbers and strings in a byte order known only at run time.

use std::fmt;

use byteorder::{BigEndian, ByteOrder as _, LittleEndian};

/// The byte order of a file, which is that of the machine that recorded it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ByteOrder {
    /// Least significant byte first.
    Little,
    /// Most significant byte first.
    Big,
}

macro_rules! numbers {
    ($($type:ident $read:ident $to_bytes:ident),*) => {
        impl ByteOrder {$(
            #[inline]
            pub(crate) fn $to_bytes(self, value: $type) -> [u8; size_of::<$type>()] {
                match self {
                    Self::Little => value.to_le_bytes(),
                    Self::Big => value.to_be_bytes(),
                }
            }
        )*}

        impl Cursor<'_> {$(
            #[inline]
            pub(crate) fn $type(&mut self) -> Option<$type> {
                let bytes = self.take(size_of::<$type>())?;
                Some(match self.order {
                    ByteOrder::Little => LittleEndian::$read(bytes),
                    ByteOrder::Big => BigEndian::$read(bytes),
                })
            }
        )*}

        impl Sink<'_> {$(
            #[inline]
            pub(crate) fn $type(&mut self, value: $type) {
                self.out.extend_from_slice(&self.order.$to_bytes(value));
            }
        )*}
    };
}
numbers!(u16 read_u16 bytes16, u32 read_u32 bytes32, i32 read_i32 signed_bytes32, u64 read_u64 bytes64);

impl ByteOrder {
    /// The byte order of this machine.
    pub const NATIVE: Self = if cfg!(target_endian = "big") {
        Self::Big
    } else {
        Self::Little
    };

    /// A cursor at `offset` in `bytes`; an empty one if that is past their end.
    #[inline]
    pub(crate) fn at(self, bytes: &[u8], offset: usize) -> Cursor<'_> {
        Cursor {
            rest: bytes.get(offset..).unwrap_or_default(),
            order: self,
        }
    }

    #[inline]
    pub(crate) fn sink(self, out: &mut Vec<u8>) -> Sink<'_> {
        Sink { out, order: self }
    }
}

/// Reads from the front of a slice. `None` always means that the slice is too short.
#[derive(Clone)]
pub(crate) struct Cursor<'a> {
    pub(crate) rest: &'a [u8],
    pub(crate) order: ByteOrder,
}

impl<'a> Cursor<'a> {
    #[inline]
    pub(crate) fn take(&mut self, len: impl TryInto<usize>) -> Option<&'a [u8]> {
        let (taken, rest) = self.rest.split_at_checked(len.try_into().ok()?)?;
        self.rest = rest;
        Some(taken)
    }

    /// A word that is there only if `present`, and otherwise reads as 0.
    #[inline]
    pub(crate) fn u64_if(&mut self, present: bool) -> Option<u64> {
        if present { self.u64() } else { Some(0) }
    }

    #[inline]
    pub(crate) fn words(&mut self, count: u64) -> Option<Words<'a>> {
        let bytes = self.take(count.checked_mul(8)?)?;
        Some(Words(WordsRepr::Stored(bytes, self.order)))
    }

    /// Reads `count` items. The count comes from the file, so nothing is reserved for it.
    pub(crate) fn list<T>(
        &mut self,
        count: impl Into<u64>,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        (0..count.into()).map(|_| item(self)).collect()
    }
}

/// The bytes before the first NUL, or all of them.
pub(crate) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or(bytes)
}

pub(crate) fn text_until_nul(bytes: &[u8]) -> String {
    String::from_utf8_lossy(until_nul(bytes)).into_owned()
}

/// Appends to a vector.
pub(crate) struct Sink<'a> {
    pub(crate) out: &'a mut Vec<u8>,
    pub(crate) order: ByteOrder,
}

impl Sink<'_> {
    #[inline]
    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.out.extend_from_slice(bytes);
    }

    #[inline]
    pub(crate) fn zeros(&mut self, count: usize) {
        self.out.resize(self.out.len() + count, 0);
    }

    #[inline]
    pub(crate) fn u64_if(&mut self, present: bool, value: u64) {
        if present {
            self.u64(value);
        }
    }

    /// Writes `bytes`, cut or padded with zeros to exactly `len`.
    #[inline]
    pub(crate) fn fixed(&mut self, bytes: &[u8], len: usize) {
        let kept = bytes.len().min(len);
        self.bytes(&bytes[..kept]);
        self.zeros(len - kept);
    }

    /// Writes a string with its NUL, padded to 8 bytes.
    pub(crate) fn c_string(&mut self, text: &[u8]) {
        self.fixed(text, (text.len() + 1).next_multiple_of(8));
    }

    #[inline]
    pub(crate) fn words(&mut self, words: Words<'_>) {
        match words.0 {
            WordsRepr::Stored(bytes, order) if order == self.order => self.bytes(bytes),
            _ => {
                self.out.reserve(words.len() * 8);
                words.iter().for_each(|word| self.u64(word));
            }
        }
    }
}

/// A borrowed list of 64-bit words, from a record or from a `&[u64]`.
#[derive(Clone, Copy)]
pub struct Words<'a>(WordsRepr<'a>);

#[derive(Clone, Copy)]
enum WordsRepr<'a> {
    Native(&'a [u64]),
    Stored(&'a [u8], ByteOrder),
}

impl<'a> Words<'a> {
    /// How many words there are.
    #[inline]
    pub fn len(self) -> usize {
        match self.0 {
            WordsRepr::Native(words) => words.len(),
            WordsRepr::Stored(bytes, _) => bytes.len() / 8,
        }
    }

    /// Whether there are none.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The word at `index`.
    #[inline]
    pub fn get(self, index: usize) -> Option<u64> {
        match self.0 {
            WordsRepr::Native(words) => words.get(index).copied(),
            WordsRepr::Stored(bytes, order) => order.at(bytes, index.checked_mul(8)?).u64(),
        }
    }

    /// The words in order.
    #[inline]
    pub fn iter(
        self,
    ) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + Clone + use<'a> {
        (0..self.len()).map(move |index| self.get(index).unwrap_or_default())
    }
}

impl<'a> From<&'a [u64]> for Words<'a> {
    #[inline]
    fn from(words: &'a [u64]) -> Self {
        Self(WordsRepr::Native(words))
    }
}

impl Default for Words<'_> {
    #[inline]
    fn default() -> Self {
        Self(WordsRepr::Native(&[]))
    }
}

impl PartialEq for Words<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

impl Eq for Words<'_> {}

impl fmt::Debug for Words<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}
