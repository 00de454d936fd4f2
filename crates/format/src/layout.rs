//! The fixed parts of a file, shared by the reader and the writer.

use crate::bytes::{Cursor, Sink};
use crate::{ByteOrder, Feature};

/// Stored as a number, so it reads backwards in a big-endian file.
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");
pub(crate) const PIPE_HEADER_SIZE: u64 = 16;

/// Follows the attrs in prec's files. After it come a bitmap and a table of the features that were
/// known at the start, which outlive a killed recorder. Other readers never look there.
pub(crate) const EARLY_FEATURES_MAGIC: &[u8; 8] = b"PRECFEAT";

/// A range of the file.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Section {
    pub(crate) offset: u64,
    pub(crate) size: u64,
}

impl Section {
    pub(crate) const SIZE: usize = 16;

    pub(crate) fn parse(cursor: &mut Cursor<'_>) -> Option<Self> {
        Some(Self {
            offset: cursor.u64()?,
            size: cursor.u64()?,
        })
    }

    pub(crate) fn write(self, sink: &mut Sink<'_>) {
        sink.u64(self.offset);
        sink.u64(self.size);
    }

    pub(crate) fn end(self) -> u64 {
        self.offset.saturating_add(self.size)
    }
}

/// Which features a table lists.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Bitmap([u64; 4]);

impl Bitmap {
    pub(crate) const SIZE: usize = 32;

    pub(crate) fn parse(cursor: &mut Cursor<'_>) -> Option<Self> {
        let words = [cursor.u64()?, cursor.u64()?, cursor.u64()?, cursor.u64()?];
        // The words are C longs, so a 32-bit big-endian machine has their halves the other way
        // round. HOSTNAME, which is always there, tells.
        let (wide, narrow) = (Self(words), Self(words.map(|word| word.rotate_left(32))));
        let is_narrow = cursor.order == ByteOrder::Big
            && !wide.contains(Feature::HOSTNAME)
            && narrow.contains(Feature::HOSTNAME);
        Some(if is_narrow { narrow } else { wide })
    }

    pub(crate) fn write(self, sink: &mut Sink<'_>) {
        sink.words(self.0[..].into());
    }

    fn contains(self, feature: Feature) -> bool {
        self.0[usize::from(feature.0 / 64)] >> (feature.0 % 64) & 1 != 0
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = Feature> {
        let all = (0..=u8::MAX).map(Feature);
        all.filter(move |&feature| self.contains(feature))
    }
}

impl FromIterator<Feature> for Bitmap {
    fn from_iter<I: IntoIterator<Item = Feature>>(features: I) -> Self {
        let mut words = [0; 4];
        for Feature(bit) in features {
            words[usize::from(bit / 64)] |= 1 << (bit % 64);
        }
        Self(words)
    }
}

/// The start of a recording in file mode. The table of features follows the data.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct FileHeader {
    /// An attr, and the section that holds its ids.
    pub(crate) attr_entry_size: u64,
    pub(crate) attrs: Section,
    pub(crate) data: Section,
    pub(crate) features: Bitmap,
}

impl FileHeader {
    pub(crate) const SIZE: usize = 104;
    pub(crate) const SIZE_WITHOUT_FEATURES: usize = Self::SIZE - Bitmap::SIZE;

    pub(crate) fn parse(order: ByteOrder, bytes: &[u8]) -> Option<Self> {
        let mut cursor = order.at(bytes, 8);
        let size = cursor.u64()?;
        let mut header = Self {
            attr_entry_size: cursor.u64()?,
            attrs: Section::parse(&mut cursor)?,
            data: Section::parse(&mut cursor)?,
            features: Bitmap::default(),
        };
        let _event_types = Section::parse(&mut cursor)?;
        if size >= Self::SIZE as u64 {
            header.features = Bitmap::parse(&mut cursor)?;
        }
        Some(header)
    }

    pub(crate) fn to_bytes(self, order: ByteOrder) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::SIZE);
        let mut sink = order.sink(&mut bytes);
        sink.words([MAGIC, Self::SIZE as u64, self.attr_entry_size][..].into());
        for section in [self.attrs, self.data, Section::default()] {
            section.write(&mut sink);
        }
        self.features.write(&mut sink);
        bytes
    }
}
