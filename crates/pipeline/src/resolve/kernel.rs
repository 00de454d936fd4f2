//! The records that say what is in the kernel's address space now, kept for a later sink.

use std::collections::BTreeMap;

use prec_format::{Codec, Record, misc};

/// The image, modules and BPF programs: by start address, and stamped 0.
#[derive(Default)]
pub(super) struct KernelRecords(BTreeMap<u64, Vec<u8>>);

impl KernelRecords {
    pub fn apply(&mut self, record: &Record<'_>, codec: &Codec) {
        let (start, record) = match *record {
            Record::Mmap(mut mmap) if mmap.misc & misc::MODE_MASK == misc::KERNEL => {
                mmap.trailer.time = 0;
                (mmap.start, Record::Mmap(mmap))
            }
            Record::Ksymbol(symbol) if symbol.is_unregister() => {
                return drop(self.0.remove(&symbol.start));
            }
            Record::Ksymbol(mut symbol) => {
                symbol.trailer.time = 0;
                (symbol.start, Record::Ksymbol(symbol))
            }
            _ => return,
        };
        let mut bytes = Vec::new();
        if codec.encode(&record, &mut bytes).is_ok() {
            self.0.insert(start, bytes);
        }
    }

    pub fn records(&self) -> impl Iterator<Item = &[u8]> {
        self.0.values().map(Vec::as_slice)
    }
}
