//! Finds a section by its name.

use std::ops::Range;

use object::{Object, ObjectSection};

use super::ElfAddress;

/// The address of a section and its part of the file.
pub(crate) fn section_by_name(image: &[u8], name: &str) -> Option<(ElfAddress, Range<usize>)> {
    let file = object::File::parse(image).ok()?;
    let section = file.section_by_name(name)?;
    let (offset, size) = section.file_range()?;
    let start = usize::try_from(offset).ok()?;
    let range = start..start.checked_add(usize::try_from(size).ok()?)?;
    (range.end <= image.len()).then(|| (ElfAddress(section.address()), range))
}
