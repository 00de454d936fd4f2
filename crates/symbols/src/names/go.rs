//! Names Go code from the runtime's own tables.
//!
//! They come before symbols and DWARF, so that a program has the same names whether it is stripped
//! or not. They are also the names by which the compiler matches a profile, unlike `memmove.abi0`.

use prec_unwind::GoFrame;

use super::Frame;
use super::text::escape_control_chars;

pub(super) fn frame(frame: &GoFrame<'_>, lines: bool) -> Frame {
    Frame {
        name: escape_control_chars(frame.name),
        file: frame.file.filter(|_| lines).map(escape_control_chars),
        line: frame.line.filter(|_| lines),
        start_line: frame.start_line.filter(|_| lines),
        is_go: true,
        is_go_wrapper: frame.is_wrapper,
        ..Frame::default()
    }
}
