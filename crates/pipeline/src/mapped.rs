//! What the name and the id in a mapping's record stand for.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use prec_format::FileId;
use prec_symbols::{BuildId, Inode, Wanted};

pub(crate) const VDSO: &[u8] = b"[vdso]";

/// Whether a mapping of this name has no file behind it, so that any code in it was generated.
///
/// A `/memfd:` mapping is not among these: it may hold generated code or a whole ELF file.
pub fn is_anonymous(path: &[u8]) -> bool {
    const PREFIXES: [&[u8]; 7] = [
        b"//anon",
        b"[anon",
        b"/dev/zero",
        b"[heap]",
        b"[stack",
        b"/SYSV",
        b"/anon_hugepage",
    ];
    path.is_empty() || PREFIXES.iter().any(|prefix| path.starts_with(prefix))
}

/// Whether a mapping of this name is of a memfd, which holds generated code or a whole ELF file.
pub fn is_memfd(path: &[u8]) -> bool {
    path.starts_with(b"/memfd:")
}

/// Whether a mapping of this name is a runtime's way to announce its jitdump.
pub fn is_jitdump(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or(path);
    let name = name.strip_suffix(b" (deleted)").unwrap_or(name);
    name.starts_with(b"jit-") && name.ends_with(b".dump")
}

/// The name under which a table of build ids lists the file that is mapped at `address`.
///
/// 32-bit processes have a vdso of their own, under the same name in their mappings.
pub fn listed_name(path: &[u8], address: u64) -> &[u8] {
    match path {
        VDSO if address <= u32::MAX.into() => b"[vdso32]",
        _ => path,
    }
}

/// What to look for, given a mapping's name and id.
pub fn wanted(path: &[u8], id: FileId) -> Wanted<'_> {
    let mut wanted = Wanted::new(Path::new(OsStr::from_bytes(path)));
    match id {
        FileId::BuildId(id) => wanted.build_id = BuildId::new(id.as_bytes()),
        FileId::Inode {
            major,
            minor,
            inode: number @ 1..,
            generation,
        } => {
            wanted.inode = Some(Inode {
                major,
                minor,
                number,
                generation,
            });
        }
        _ => {}
    }
    wanted
}
