//! File mode, written so that the file is valid after every write.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::layout::{Bitmap, EARLY_FEATURES_MAGIC, FileHeader, Section};
use crate::{Attr, ByteOrder, Event, Feature, Features, RawRecords};

/// perf refuses a file that needs one of these and lacks it.
const ESSENTIAL: [Feature; 2] = [Feature::TRACING_DATA, Feature::COMPRESSED];
/// Left out of the early copy, as they are large or only right at the end.
const LATE: [Feature; 4] = [
    Feature::SAMPLE_TIME,
    Feature::BPF_PROG_INFO,
    Feature::BPF_BTF,
    Feature::MEM_TOPOLOGY,
];

pub(super) struct FileOutput {
    file: File,
    order: ByteOrder,
    header: FileHeader,
    /// The table that follows the data until the end, and points at the early features.
    table: Vec<u8>,
}

/// Appends a table of `features` and then their bodies to `out`, whose first byte is at `base`.
fn append_features(features: &Features, base: u64, out: &mut Vec<u8>) {
    let mut offset = base + (out.len() + features.iter().len() * Section::SIZE) as u64;
    let mut sink = features.byte_order().sink(out);
    for (_, body) in features.iter() {
        let size = body.len() as u64;
        Section { offset, size }.write(&mut sink);
        offset += size;
    }
    features.iter().for_each(|(_, body)| sink.bytes(body));
}

fn bitmap(features: &Features) -> Bitmap {
    features.iter().map(|(feature, _)| feature).collect()
}

impl FileOutput {
    pub(super) fn create(file: File, events: &[Event], features: &Features) -> io::Result<Self> {
        let order = features.byte_order();
        let attr_size = Attr::common_size(events);
        let mut preamble = vec![0; FileHeader::SIZE];
        let mut sink = order.sink(&mut preamble);
        events
            .iter()
            .for_each(|event| sink.words(event.ids[..].into()));
        let attrs = Section {
            offset: sink.out.len() as u64,
            size: (events.len() * (attr_size + Section::SIZE)) as u64,
        };
        let mut offset = FileHeader::SIZE as u64;
        for event in events {
            let size = size_of_val(&event.ids[..]) as u64;
            sink.bytes(&event.attr.to_bytes(order, attr_size));
            Section { offset, size }.write(&mut sink);
            offset += size;
        }

        let mut early = features.clone();
        for feature in LATE {
            early.remove(feature);
        }
        sink.bytes(EARLY_FEATURES_MAGIC);
        bitmap(&early).write(&mut sink);
        let table_start = preamble.len();
        append_features(&early, 0, &mut preamble);
        preamble.resize(preamble.len().next_multiple_of(8), 0);

        // Moving the table leaves a moment in which it is wrong, so do without one if perf can.
        let (listed, table) = if ESSENTIAL.iter().any(|&it| early.get(it).is_some()) {
            let table = &preamble[table_start..][..early.iter().len() * Section::SIZE];
            (bitmap(&early), table.to_vec())
        } else {
            Default::default()
        };
        let header = FileHeader {
            attr_entry_size: (attr_size + Section::SIZE) as u64,
            attrs,
            data: Section {
                offset: preamble.len() as u64,
                size: 0,
            },
            features: listed,
        };
        preamble[..FileHeader::SIZE].copy_from_slice(&header.to_bytes(order));
        preamble.extend_from_slice(&table);
        if file.metadata()?.len() > 0 {
            file.set_len(0)?;
        }
        file.write_all_at(&preamble, 0)?;
        Ok(Self {
            file,
            order,
            header,
            table,
        })
    }

    pub(super) fn data_end(&self) -> u64 {
        self.header.data.end()
    }

    /// Adds whole records. If the disk fills, as many as fit are kept.
    pub(super) fn append(&mut self, records: &mut Vec<u8>) -> io::Result<()> {
        let len = records.len();
        self.commit_records(records).inspect_err(|_| {
            let size = self.file.metadata().map_or(0, |metadata| metadata.len());
            let room = size.saturating_sub(self.data_end() + self.table.len() as u64);
            let fitting = &records[..room.min(len as u64) as usize];
            let whole = RawRecords::new(self.order, fitting)
                .map(|it| it.bytes.len())
                .sum();
            records.truncate(whole);
            // The first error is the one to report, and without these the file is still valid.
            let _ = self.commit_records(records);
            self.drop_uncommitted();
        })
    }

    fn commit_records(&mut self, records: &mut Vec<u8>) -> io::Result<()> {
        let mut header = self.header;
        header.data.size += records.len() as u64;
        records.extend_from_slice(&self.table);
        self.commit(records, header)
    }

    /// Writes `bytes` after the data, then `header`. The table in force is overwritten last, when
    /// no more space is needed.
    fn commit(&mut self, bytes: &[u8], header: FileHeader) -> io::Result<()> {
        let (over_table, beyond) = bytes.split_at(self.table.len().min(bytes.len()));
        let end = self.data_end();
        self.file
            .write_all_at(beyond, end + over_table.len() as u64)?;
        self.file.write_all_at(over_table, end)?;
        self.file.write_all_at(&header.to_bytes(self.order), 0)?;
        self.header = header;
        Ok(())
    }

    fn drop_uncommitted(&self) {
        let _ = self.file.set_len(self.data_end() + self.table.len() as u64);
    }

    /// Writes the features, and returns the size of the file.
    pub(super) fn finish(&mut self, features: &Features) -> io::Result<u64> {
        let mut bytes = Vec::new();
        append_features(features, self.data_end(), &mut bytes);
        let header = FileHeader {
            features: bitmap(features),
            ..self.header
        };
        self.commit(&bytes, header)
            .inspect_err(|_| self.drop_uncommitted())?;
        Ok(self.data_end() + bytes.len() as u64)
    }
}
