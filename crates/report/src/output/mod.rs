//! The output formats.

mod annotate;
mod boilerplate;
mod callers;
mod diff;
mod firefox;
mod folded;
mod kernel_locks;
mod page;
mod pprof;
mod queues;
mod routes;
mod stalls;
mod svg;
mod table;
mod text;
mod text_functions;
mod text_inferred;
mod text_sorted;
mod text_tree;
mod top;
mod waits;
mod wakers;

use std::io::{self, BufWriter, Write};

use flate2::Compression;
use flate2::write::GzEncoder;

use crate::{Format, Profile, Style};
pub use pprof::{ServerLimits, ServerProfile};
pub use top::TopTable;

impl Profile {
    /// Writes the profile to `out`, which needs no buffer of its own.
    ///
    /// The Firefox formats fail unless it was read with [`Options::timeline`](crate::Options::timeline),
    /// and the page unless with [`Options::page`](crate::Options::page).
    pub fn write(&self, format: Format, style: &Style, out: impl Write) -> io::Result<()> {
        self.write_with_omissions(format, style, out).map(drop)
    }

    /// Like [`write`](Self::write), and returns a note on each thing that was left out to keep the
    /// output within its limits. Every format but folded holds these notes too.
    pub fn write_with_omissions(
        &self,
        format: Format,
        style: &Style,
        out: impl Write,
    ) -> io::Result<Vec<String>> {
        let mut out = BufWriter::with_capacity(64 << 10, out);
        let mut omissions = Vec::new();
        let notes = &mut omissions;
        match format {
            Format::Text => text::write(self, style, &mut out, notes),
            Format::Waits => waits::write(self, style, &mut out),
            Format::Folded => folded::write(self, style, &mut out, notes),
            Format::Svg => svg::write(self, None, style, &mut out, notes),
            Format::Html => page::write(self, None, style, &mut out, notes),
            Format::Pprof => gzip(&mut out, |out| pprof::write(self, style, out)),
            Format::Firefox => firefox::write(self, style, &mut out, notes),
            Format::FirefoxGzip => gzip(&mut out, |out| firefox::write(self, style, out, notes)),
        }?;
        out.flush().map(|()| omissions)
    }
}

fn gzip(out: impl Write, fill: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut packed = BufWriter::new(GzEncoder::new(out, Compression::default()));
    fill(&mut packed)?;
    packed.into_inner()?.try_finish()
}
