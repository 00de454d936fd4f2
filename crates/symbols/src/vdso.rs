//! The vdso, a library that exists only in memory.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::{Binary, Missing, Origin};

pub(crate) const NAME: &str = "[vdso]";

/// Real images take two or three pages.
const MAX_SIZE: u64 = 1 << 20;

#[cfg(target_pointer_width = "64")]
type Header = libc::Elf64_Ehdr;
#[cfg(target_pointer_width = "32")]
type Header = libc::Elf32_Ehdr;

/// The image that the kernel gave to this process.
pub(crate) fn own() -> Option<Binary> {
    // SAFETY: AT_SYSINFO_EHDR is null or the start of a whole ELF file, which ends with its section
    // headers and stays mapped for the life of the process.
    let image = unsafe {
        let start = libc::getauxval(libc::AT_SYSINFO_EHDR) as *const u8;
        let header = start.cast::<Header>().as_ref()?;
        let sections = usize::from(header.e_shnum) * usize::from(header.e_shentsize);
        std::slice::from_raw_parts(start, header.e_shoff as usize + sections)
    };
    from_image(image.to_vec()).ok()
}

/// Whether a vdso at `range` belongs to a process with our own word size.
pub(crate) fn is_native(range: &Range<u64>) -> bool {
    (range.start > u64::from(u32::MAX)) == cfg!(target_pointer_width = "64")
}

pub(crate) fn of_process(pid: u32, range: &Range<u64>) -> Result<Binary, Missing> {
    let mut image = vec![0; range.end.saturating_sub(range.start).min(MAX_SIZE) as usize];
    std::fs::File::open(format!("/proc/{pid}/mem"))?.read_exact_at(&mut image, range.start)?;
    from_image(image)
}

fn from_image(image: Vec<u8>) -> Result<Binary, Missing> {
    Binary::new(image.into(), Path::new(NAME), Origin::Memory)
}
