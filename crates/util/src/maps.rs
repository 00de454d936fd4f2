//! The text of `/proc/PID/maps`.

use std::ops::Range;

/// One line of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MapsEntry<'a> {
    pub range: Range<u64>,
    pub is_readable: bool,
    pub is_writable: bool,
    pub is_executable: bool,
    pub is_shared: bool,
    pub offset: u64,
    pub major: u32,
    pub minor: u32,
    /// Zero for anonymous memory.
    pub inode: u64,
    /// As shown, with `\012` for a newline. It may be empty.
    pub name: &'a [u8],
}

/// The entries of the text. Lines that make no sense are skipped.
pub fn parse(text: &[u8]) -> impl Iterator<Item = MapsEntry<'_>> {
    text.split(|&byte| byte == b'\n').filter_map(parse_line)
}

fn parse_line(line: &[u8]) -> Option<MapsEntry<'_>> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();

    let (start, end) = field()?.split_once('-')?;
    let range = Some(hex(start)?..hex(end)?).filter(|it| it.start <= it.end)?;
    let &[read, write, execute, sharing] = field()?.as_bytes() else {
        return None;
    };
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    Some(MapsEntry {
        range,
        is_readable: read == b'r',
        is_writable: write == b'w',
        is_executable: execute == b'x',
        is_shared: sharing == b's',
        offset,
        major: hex(major)? as u32,
        minor: hex(minor)? as u32,
        inode: field()?.parse().ok()?,
        name: fields.next().unwrap_or_default().trim_ascii_start(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_hold_any_byte_and_a_bad_line_costs_only_itself() {
        let text = b"1000-2000 r-xs 00003000 fe:01 77      /a b/\xff (deleted)\n\
                     3000-2000 rw-p 00000000 00:00 0\n\
                     nonsense\n\
                     4000-5000 rw-p 00000000 00:00 0\n";
        let entries: Vec<_> = parse(text).collect();
        let file = MapsEntry {
            range: 0x1000..0x2000,
            is_readable: true,
            is_writable: false,
            is_executable: true,
            is_shared: true,
            offset: 0x3000,
            major: 0xfe,
            minor: 1,
            inode: 77,
            name: b"/a b/\xff (deleted)",
        };
        assert_eq!((entries.len(), &entries[0]), (2, &file));
        assert!(entries[1].is_writable && entries[1].name.is_empty());
    }
}
