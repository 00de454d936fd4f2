//! What the running kernel says about itself.

use std::fs;
use std::io;

use crate::BuildId;
use crate::kallsyms::Kallsyms;

/// The build id of the running kernel.
pub fn kernel_build_id() -> Option<BuildId> {
    BuildId::of_notes(&fs::read("/sys/kernel/notes").ok()?)
}

/// The build id of a loaded module, named as in /proc/modules.
pub fn module_build_id(name: &str) -> Option<BuildId> {
    if name.contains('/') {
        return None;
    }
    let notes = format!("/sys/module/{name}/notes/.note.gnu.build-id");
    BuildId::of_notes(&fs::read(notes).ok()?)
}

/// What tells the running kernel's symbols from those of another build. It takes a tenth of a
/// second; [`Cache::kallsyms_checksum`](crate::Cache::kallsyms_checksum) is quick.
pub fn kallsyms_checksum() -> Option<u64> {
    Kallsyms::parse(read_kallsyms().ok()?).checksum()
}

/// Text that changes whenever the kernel's symbols move: at boot, and with each module loaded.
pub(crate) fn layout() -> io::Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    // A kernel built without modules has no such file.
    let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
    Ok(boot + &module_layout(&modules))
}

/// Keeps each module's name, size and address, but not its reference count and users.
fn module_layout(modules: &str) -> String {
    let line = |line: &str| {
        let fields: Vec<_> = line.split_ascii_whitespace().collect();
        let kept = [0, 1, 5].map(|index| fields.get(index).copied().unwrap_or_default());
        kept.join(" ") + "\n"
    };
    modules.lines().map(line).collect()
}

/// Reads /proc/kallsyms, unless it shows zeros in place of addresses to this user.
pub(crate) fn read_kallsyms() -> io::Result<Vec<u8>> {
    use io::Read;
    // Per-CPU symbols may come first, with true addresses near zero, but never this many zeros.
    const PREFIX_SIZE: u64 = 16 << 10;
    let mut file = fs::File::open("/proc/kallsyms")?;
    let mut text = Vec::new();
    file.by_ref().take(PREFIX_SIZE).read_to_end(&mut text)?;
    let has_address = |line: &[u8]| line.iter().take_while(|&&b| b != b' ').any(|&b| b != b'0');
    if !text.split(|&b| b == b'\n').any(has_address) {
        let message = "/proc/kallsyms hides its addresses from this user";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    file.read_to_end(&mut text)?;
    Ok(text)
}

/// Calls `read` until `layout` is the same before and after it. Returns the layout and the text.
pub(crate) fn read_until_stable(
    mut layout: impl FnMut() -> io::Result<String>,
    mut read: impl FnMut() -> io::Result<Vec<u8>>,
) -> io::Result<(String, Vec<u8>)> {
    const ATTEMPTS: usize = 5;
    let mut before = layout()?;
    for _ in 0..ATTEMPTS {
        let text = read()?;
        let after = layout()?;
        if after == before {
            return Ok((after, text));
        }
        before = after;
    }
    Err(io::Error::other(
        "kernel modules kept being loaded or unloaded",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copies_made(states: &[&str]) -> io::Result<u8> {
        let mut states = states.iter().cycle();
        let mut copies = 0;
        let layout = || Ok(module_layout(states.next().unwrap()));
        let read = || {
            copies += 1;
            Ok(vec![copies])
        };
        Ok(read_until_stable(layout, read)?.1[0])
    }

    #[test]
    fn a_copy_is_repeated_for_a_new_module_but_not_for_a_reference_count() {
        let idle = "xfs 4096 0 - Live 0xffffffffc0000000\n";
        let used = "xfs 4096 2 nfsd, Live 0xffffffffc0000000\n";
        let moved = "xfs 4096 0 - Live 0xffffffffc0100000\n";
        assert_eq!(copies_made(&[idle, used]).unwrap(), 1);
        assert_eq!(copies_made(&[idle, moved, moved]).unwrap(), 2);
        assert!(copies_made(&[idle, moved]).is_err());
    }
}
