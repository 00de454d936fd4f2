//! What a recording says before its records: its mode and, in file mode, its events and features.

use std::io::Read;

use super::input::Source;
use crate::layout::{Bitmap, EARLY_FEATURES_MAGIC, FileHeader, MAGIC, PIPE_HEADER_SIZE, Section};
use crate::{Attr, ByteOrder, Event, Features, Malformed, ReadError, Warning, limits};

pub(super) struct Preamble {
    pub(super) is_pipe: bool,
    pub(super) events: Vec<Event>,
    pub(super) features: Features,
    /// Where the records are. It may reach past the end of the input.
    pub(super) data: Section,
    /// Whether the input must hold all of `data`.
    pub(super) is_sized: bool,
    pub(super) warnings: Vec<Warning>,
}

const TRUNCATED_HEADER: Malformed =
    Malformed::Invalid("the file is truncated before its first record");

/// Reads the front of `source`, which becomes memory if it is a stream in file mode.
pub(super) fn read(source: &mut Source) -> Result<Preamble, ReadError> {
    let mut start = Vec::new();
    source.append(0, PIPE_HEADER_SIZE as usize, &mut start)?;
    let is_version_1 = start.starts_with(b"PERFFILE");
    // The first version's magic reads the same in both orders, but its small size does not.
    let is_order = |order: &ByteOrder| {
        order.at(&start, 0).u64() == Some(MAGIC)
            || is_version_1 && order.at(&start, 8).u64().is_none_or(|size| size < 1 << 32)
    };
    let order = [ByteOrder::Little, ByteOrder::Big]
        .into_iter()
        .find(is_order);
    let order = order.ok_or_else(|| identify(&start))?;
    let size = order.at(&start, 8).u64();
    let mut preamble = Preamble {
        is_pipe: size == Some(PIPE_HEADER_SIZE),
        events: Vec::new(),
        features: Features::new(order),
        data: Section {
            offset: PIPE_HEADER_SIZE,
            size: u64::MAX,
        },
        is_sized: false,
        warnings: Vec::new(),
    };
    if preamble.is_pipe {
        return Ok(preamble);
    }
    let size = size.ok_or(TRUNCATED_HEADER.at(8))?;
    if size != FileHeader::SIZE_WITHOUT_FEATURES as u64 && size < FileHeader::SIZE as u64 {
        return Err(Malformed::Invalid("the header has an impossible size").at(8));
    }
    if let Source::Stream(stream) = source {
        stream
            .take(limits::UNSEEKABLE_FILE)
            .read_to_end(&mut start)?;
        if start.len() as u64 > limits::UNSEEKABLE_FILE {
            return Err(ReadError::Unsupported(
                "this recording keeps its header at the end and is too large to read from a \
                 pipe; save it to a file first",
            ));
        }
        *source = Source::Memory(start);
    }
    let size = size.min(FileHeader::SIZE as u64);
    let header = source.section(Section { offset: 0, size })?;
    let header = header.and_then(|bytes| FileHeader::parse(order, &bytes));
    let header = header.ok_or(TRUNCATED_HEADER.at(PIPE_HEADER_SIZE))?;
    preamble.events = read_events(source, order, header)?;
    preamble.read_features(source, header)?;
    Ok(preamble)
}

fn identify(start: &[u8]) -> ReadError {
    const KNOWN: &[(&[u8], &str)] = &[
        (b"\x7fELF", "it is an ELF binary"),
        (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
        (b"\xfd7zXZ", "it is compressed with xz; unpack it first"),
        (b"BZh", "it is compressed with bzip2; unpack it first"),
        (
            b"\x28\xb5\x2f\xfd",
            "it is compressed with zstd; unpack it first",
        ),
        (b"PK\x03\x04", "it is a zip archive; unpack it first"),
        (b"DTiJ", "it is a jitdump file"),
    ];
    let known = KNOWN.iter().find(|(magic, _)| start.starts_with(magic));
    ReadError::NotPerfData(match known {
        Some((_, what)) => what,
        None if start.is_empty() => "it is empty",
        None => "it does not start with PERFILE2",
    })
}

fn read_events(
    source: &mut Source,
    order: ByteOrder,
    header: FileHeader,
) -> Result<Vec<Event>, ReadError> {
    let FileHeader { attrs, .. } = header;
    let entry_sizes = (Attr::FIRST_SIZE + Section::SIZE) as u64..=4096;
    if !entry_sizes.contains(&header.attr_entry_size) {
        return Err(Malformed::Invalid("the attrs have an impossible size").at(16));
    }
    let mut total = attrs.size;
    limits::check("attrs", total, limits::EVENTS, 32)?;
    let entries = source
        .section(attrs)?
        .ok_or(TRUNCATED_HEADER.at(attrs.offset))?;
    let entry_size = header.attr_entry_size as usize;
    let offsets = (attrs.offset..).step_by(entry_size);
    let read_event = |(entry, offset): (&[u8], u64)| {
        let (attr, ids) = entry.split_at(entry_size - Section::SIZE);
        let ids = Section::parse(&mut order.at(ids, 0)).unwrap_or_default();
        total = total.saturating_add(ids.size);
        limits::check("attrs and ids", total, limits::EVENTS, offset)?;
        let outside = Malformed::Invalid("an event's ids lie outside the file");
        let ids = source.section(ids)?.ok_or(outside.at(offset))?;
        Ok(Event::from_bytes(order, attr, &ids))
    };
    entries
        .chunks_exact(entry_size)
        .zip(offsets)
        .map(read_event)
        .collect()
}

impl Preamble {
    fn read_features(&mut self, source: &mut Source, header: FileHeader) -> Result<(), ReadError> {
        let FileHeader { data, features, .. } = header;
        let file_size = source.size()?.unwrap_or_default();
        if data.offset > file_size {
            return Err(TRUNCATED_HEADER.at(file_size));
        }
        let order = self.features.byte_order();
        let early = source.section(Section {
            offset: header.attrs.end(),
            size: (EARLY_FEATURES_MAGIC.len() + Bitmap::SIZE) as u64,
        })?;
        let early = early.as_ref().and_then(|bytes| {
            let bitmap = Bitmap::parse(&mut order.at(bytes.strip_prefix(EARLY_FEATURES_MAGIC)?, 0));
            Some((bitmap?, header.attrs.end() + bytes.len() as u64))
        });
        if let Some((bitmap, table)) = early {
            self.read_table(source, bitmap, table)?;
        }

        (self.data, self.is_sized) = (data, true);
        if data.size == 0 || features == Bitmap::default() {
            // The size is stale: take whatever has reached the file since.
            self.data.size = data.size.max(file_size - data.offset);
            self.warnings.push(Warning::Unfinished);
        } else if early.is_some_and(|(bitmap, _)| bitmap == features)
            && !Self::is_final_table(source, order, header)?
        {
            self.warnings.push(Warning::Unfinished);
        } else {
            self.read_table(source, features, data.end())?;
        }
        Ok(())
    }

    /// A finished file's first feature follows its table. A checkpoint's lies before the data.
    fn is_final_table(
        source: &mut Source,
        order: ByteOrder,
        header: FileHeader,
    ) -> Result<bool, ReadError> {
        let offset = header.data.end();
        let table_size = (header.features.iter().count() * Section::SIZE) as u64;
        let first = source.section(Section { offset, size: 8 })?;
        Ok(first.is_none_or(|first| order.at(&first, 0).u64() == Some(offset + table_size)))
    }

    fn read_table(
        &mut self,
        source: &mut Source,
        bitmap: Bitmap,
        table: u64,
    ) -> Result<(), ReadError> {
        let order = self.features.byte_order();
        let file_size = source.size()?.unwrap_or_default();
        let (mut total, mut missing) = (0, None);
        let mut entry = Section {
            offset: table,
            size: Section::SIZE as u64,
        };
        for feature in bitmap.iter() {
            let section = source
                .section(entry)?
                .and_then(|entry| Section::parse(&mut order.at(&entry, 0)))
                .filter(|section| section.end() <= file_size);
            total += section.map_or(0, |section| section.size);
            limits::check("header features", total, limits::FEATURES, entry.offset)?;
            match section.map(|section| source.section(section)).transpose()? {
                Some(Some(body)) => self.features.set(feature, body),
                _ => missing = missing.or(Some(feature)),
            }
            entry.offset = entry.end();
        }
        self.warnings.extend(missing.map(Warning::MissingFeature));
        Ok(())
    }
}
