//! The mount table, from `/proc/self/mountinfo`.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    /// The directory of the file system that shows at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    /// The file system's own options, such as a cgroup's controllers.
    pub options: String,
}

impl Mount {
    pub fn all() -> Vec<Self> {
        Self::parse(&std::fs::read("/proc/self/mountinfo").unwrap_or_default())
    }

    pub fn parse(table: &[u8]) -> Vec<Self> {
        table
            .split(|&byte| byte == b'\n')
            .filter_map(Self::parse_line)
            .collect()
    }

    fn parse_line(line: &[u8]) -> Option<Self> {
        let mut fields = line.split(|&byte| byte == b' ');
        let (root, point) = (unescape(fields.nth(3)?), unescape(fields.next()?));
        let mut rest = fields
            .skip_while(|field| *field != b"-")
            .map(|field| String::from_utf8_lossy(field).into_owned());
        Some(Self {
            root,
            point,
            kind: rest.nth(1)?,
            options: rest.nth(1)?,
        })
    }
}

/// White space and backslashes come as three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        match field {
            [
                b'\\',
                a @ b'0'..=b'3',
                b @ b'0'..=b'7',
                c @ b'0'..=b'7',
                rest @ ..,
            ] => {
                path.push((a & 3) << 6 | (b & 7) << 3 | c & 7);
                field = rest;
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                field = rest;
            }
            [] => return OsString::from_vec(path).into(),
        }
    }
}
