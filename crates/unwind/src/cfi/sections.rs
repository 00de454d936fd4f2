//! Finds the unwind tables in an ELF file.

use std::ops::Range;

use object::{CompressionFormat, Object, ObjectSection};

use super::header::Header;
use super::table::{Contents, Table};
use crate::arch::Arch;
use crate::elf::{ElfAddress, Layout, section_by_name};

/// Several times the `.debug_frame` of a web browser. A header may claim any size.
const MAX_DECOMPRESSED: u64 = 256 << 20;

pub(crate) fn find_eh_frame(image: &[u8], layout: &Layout) -> Option<Table> {
    let arch = layout.arch;
    let header = layout.eh_frame_hdr.and_then(|address| {
        let header = Header::parse(image, layout.range_from(address)?, address, arch)?;
        Some((layout.range_from(header.eh_frame)?, header))
    });
    let (address, range) = match header {
        Some((range, header)) if header.is_searchable() => {
            return Some(Table::with_header(arch, range, header));
        }
        // Only the section header says where `.eh_frame` ends if it lacks its terminator.
        Some((range, header)) => {
            section_by_name(image, ".eh_frame").unwrap_or((header.eh_frame, range))
        }
        None => section_by_name(image, ".eh_frame").or_else(|| search_eh_frame(image, layout))?,
    };
    let contents = Contents::InImage(range);
    Some(Table::indexed(arch, image, contents, Some(address)))
}

/// Looks for the start of `.eh_frame` in a static program that has lost its section headers: a
/// common entry of the usual kind, followed by a function's entry that points back at it.
fn search_eh_frame(image: &[u8], layout: &Layout) -> Option<(ElfAddress, Range<usize>)> {
    let has_sections =
        object::File::parse(image).is_ok_and(|file| file.sections().next().is_some());
    let starts_table = |bytes: &[u8]| {
        let Some(&[size, 0, 0, 0, 0, 0, 0, 0, 1, b'z', b'R', 0]) = bytes.first_chunk() else {
            return false;
        };
        let back = u32::from(size) + 8;
        bytes
            .get(back as usize..)
            .is_some_and(|rest| rest.starts_with(&back.to_le_bytes()))
    };
    let mut places = layout.aligned(image, 4).take_while(|_| !has_sections);
    let (address, _) = places.find(|(_, bytes)| starts_table(bytes))?;
    Some((address, layout.range_from(address)?))
}

pub(crate) fn find_debug_frame(image: &[u8], arch: Arch) -> Option<Table> {
    let file = object::File::parse(image).ok()?;
    let section = file.section_by_name(".debug_frame");
    let section = section.or_else(|| file.section_by_name(".zdebug_frame"))?;
    let stored = section.compressed_data().ok()?;
    let contents = match stored.format {
        CompressionFormat::None => Contents::InImage(section_by_name(image, ".debug_frame")?.1),
        _ if stored.uncompressed_size > MAX_DECOMPRESSED => return None,
        _ => Contents::Decompressed(stored.decompress().ok()?.into()),
    };
    Some(Table::indexed(arch, image, contents, None))
}
