//! The kernel's address space: its image, its modules, and the code that it made at run time.

use std::collections::BTreeMap;

use prec_format::{FileId, KERNEL_NAME, Ksymbol, Mmap};
use prec_symbols::BuildId;
use prec_symbols::names::{RecordedKernel, escape_control_chars};

use super::sites::Source;

#[derive(Default)]
pub(super) struct KernelSpace {
    pub(super) recorded: RecordedKernel,
    /// By start: the end, and what is there.
    parts: BTreeMap<u64, (u64, Source)>,
}

impl KernelSpace {
    pub(super) fn map(&mut self, mmap: &Mmap<'_>) {
        let end = mmap.start.saturating_add(mmap.len);
        let build_id = match mmap.file {
            FileId::BuildId(id) => BuildId::new(id.as_bytes()),
            _ => None,
        };
        if let Some(anchor) = mmap.path.strip_prefix(KERNEL_NAME.as_bytes()) {
            self.recorded.build_id = build_id;
            self.recorded.end = end;
            // The offset holds the anchor's address, or zero if that was hidden from the recorder.
            let known = mmap.offset != 0 && !anchor.is_empty();
            self.recorded.anchor = known.then(|| (escape_control_chars(anchor), mmap.offset));
        } else if matches!(mmap.path.first(), Some(b'/' | b'[')) {
            let module = Source::Module {
                path: mmap.path.to_vec(),
                build_id,
                range: mmap.start..end,
            };
            self.parts.insert(mmap.start, (end, module));
        }
    }

    pub(super) fn symbol(&mut self, symbol: &Ksymbol<'_>) {
        if symbol.is_unregister() {
            self.parts.remove(&symbol.start);
        } else {
            let end = symbol.start.saturating_add(symbol.len.into());
            self.parts.insert(
                symbol.start,
                (end, Source::KernelMade(escape_control_chars(symbol.name))),
            );
        }
    }

    pub(super) fn source(&self, address: u64) -> &Source {
        match self.parts.range(..=address).next_back() {
            Some((_, (end, source))) if address < *end => source,
            _ => &Source::Kernel,
        }
    }
}

/// A module's name in kallsyms, from its `[name]` or the path of its `.ko` file.
pub(super) fn module_name(path: &[u8]) -> String {
    let path = escape_control_chars(path);
    let file = path
        .rsplit('/')
        .next()
        .unwrap_or(&path)
        .trim_matches(['[', ']']);
    file.split(".ko").next().unwrap_or(file).replace('-', "_")
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_module_has_one_name_however_it_was_recorded() {
        for path in [
            "[snd_hda]",
            "/lib/modules/6.1/kernel/snd-hda.ko",
            "/x.ko/snd-hda.ko.zst",
        ] {
            assert_eq!(super::module_name(path.as_bytes()), "snd_hda");
        }
    }
}
