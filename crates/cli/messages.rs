//! Messages to the user on stderr.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use indicatif::HumanBytes;
use prec_symbols::names::escape_control_chars;

/// A line for the user. Write errors are ignored, so that a closed stderr does not stop the work.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

pub fn warn(line: impl Display) {
    say(format_args!("prec: warning: {line}"));
}

pub fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

/// The path as it can be pasted into a shell.
pub fn quoted(path: &Path) -> String {
    let text = escape_control_chars(path.as_os_str().as_bytes());
    let is_bare = text
        .chars()
        .all(|it| it.is_alphanumeric() || "/._-+=,:@%".contains(it));
    if is_bare {
        text.to_string()
    } else {
        format!("'{}'", text.replace('\'', r"'\''"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_quoted_for_the_shell() {
        assert_eq!(quoted(Path::new("out/a.data")), "out/a.data");
        assert_eq!(quoted(Path::new("it's here")), r"'it'\''s here'");
    }
}
