//! Where a tracepoint's fields lie in its raw data. Kernels differ, so tracefs describes them in text.

use std::ops::Range;

/// The name of the event that brings the user stacks of waits for kernel locks.
pub const LOCK_STACK_EVENT: &str = "kernel-lock-stack";

/// In `common_flags`: a hard interrupt or an NMI.
pub const IN_HARD_INTERRUPT: u64 = 0x48;
/// In `common_flags`.
pub const IN_SOFT_INTERRUPT: u64 = 0x10;

/// The description of one tracepoint.
pub struct Format<'a> {
    /// What its events have as their config.
    pub id: u64,
    fields: Vec<&'a str>,
    is_big_endian: bool,
}

impl<'a> Format<'a> {
    /// Finds the tracepoint `name` in `text`, which may be a file's whole TRACING_DATA.
    pub fn find(text: &'a str, name: &str, is_big_endian: bool) -> Option<Self> {
        let (_, rest) = text.split_once(&format!("name: {name}\nID: "))?;
        let mut lines = rest.lines().take_while(|it| !it.starts_with("print fmt"));
        Some(Self {
            id: lines.next()?.trim().parse().ok()?,
            fields: lines.collect(),
            is_big_endian,
        })
    }

    /// The field that a line such as `field:char comm[16]; offset:8; size:16;` describes.
    pub fn field(&self, name: &str) -> Option<Field> {
        self.fields.iter().find_map(|line| {
            let mut parts = line.split(';').map(str::trim);
            let declaration = parts.next()?.strip_prefix("field:")?;
            let declared = declaration.rsplit([' ', '*']).next()?.split('[').next()?;
            let mut number = |key| parts.next()?.strip_prefix(key)?.parse::<u16>().ok();
            let (offset, size) = (number("offset:")?, number("size:")?);
            (declared == name).then_some(Field {
                offset: offset.into(),
                size: size.into(),
                is_dynamic: declaration.starts_with("__data_loc"),
                is_big_endian: self.is_big_endian,
            })
        })
    }
}

/// A place in a tracepoint's raw data.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    offset: usize,
    size: usize,
    /// It holds the length and the offset of its value.
    is_dynamic: bool,
    is_big_endian: bool,
}

impl Field {
    /// Its value, as an unsigned number.
    pub fn number(self, raw: &[u8]) -> Option<u64> {
        let bytes = raw.get(self.range()).filter(|it| it.len() <= 8)?.iter();
        let append = |number: u64, &byte: &u8| number << 8 | u64::from(byte);
        Some(match self.is_big_endian {
            true => bytes.fold(0, append),
            false => bytes.rev().fold(0, append),
        })
    }

    /// Its value, as a string.
    pub fn text(self, raw: &[u8]) -> Option<&[u8]> {
        let mut range = self.range();
        if self.is_dynamic {
            let place = self.number(raw)? as u32 as usize;
            range = place & 0xffff..(place & 0xffff) + (place >> 16);
        }
        raw.get(range)?.split(|&byte| byte == 0).next()
    }

    fn range(self) -> Range<usize> {
        self.offset..self.offset + self.size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "\0\0name: other\nID: 1\nformat:\n\tfield:int pid;\toffset:0;\tsize:4;\n\nprint fmt: \"\"\n\
        \x09\0name: moved\nID: 362\nformat:\n\
        \tfield:int common_pid;\toffset:0;\tsize:2;\tsigned:1;\n\n\
        \tfield:void * pid;\toffset:2;\tsize:2;\tsigned:1;\n\
        \tfield:char fixed[4];\toffset:4;\tsize:4;\tsigned:0;\n\
        \tfield:__data_loc char[] comm;\toffset:8;\tsize:4;\tsigned:0;\n\n\
        print fmt: \"\"\nname: later\nID: 2\n\tfield:int cpu;\toffset:0;\tsize:4;\n";

    #[test]
    fn fields_are_found_by_their_whole_name_in_their_own_tracepoint() {
        let raw = b"\x09\x09\x01\x02ab\0x\x0c\0\x03\0sh\0";
        let [little, big] = [false, true].map(|it| Format::find(TEXT, "moved", it).unwrap());
        let field = |name| little.field(name).unwrap();
        assert_eq!((little.id, field("pid").number(raw)), (362, Some(0x0201)));
        assert_eq!(big.field("pid").unwrap().number(raw), Some(0x0102));
        assert_eq!(field("fixed").text(raw).unwrap(), b"ab");
        assert_eq!(field("comm").text(raw).unwrap(), b"sh");
        assert_eq!(field("comm").text(&raw[..14]), None);
        assert!(little.field("cpu").is_none() && Format::find(TEXT, "move", false).is_none());
    }
}
