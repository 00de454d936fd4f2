//! Finds the separate file that holds a binary's symbols and DWARF.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::Object;

use crate::open::{under, without_deleted};
use crate::{Binary, BuildId, Finder, Origin};

impl Finder {
    /// Finds the debug file of `binary`, which was mapped as `recorded_path`: by build id in the
    /// debug directories and caches, or by the name and checksum in its `.gnu_debuglink`.
    pub fn debug_file(&self, binary: &Binary, recorded_path: &Path) -> Option<Binary> {
        let by_id = binary
            .build_id()
            .and_then(|id| self.debug_file_of_build(id));
        by_id
            .or_else(|| self.follow_debug_link(binary, without_deleted(recorded_path)))
            .or_else(|| self.download(binary.build_id()?, "debuginfo"))
    }

    /// Finds the file into which `dwz` moved the DWARF that `debug` shares with other binaries.
    pub fn supplementary_file(&self, debug: &Binary) -> Option<Binary> {
        let elf = object::File::parse(debug.bytes()).ok()?;
        let (path, id) = elf.gnu_debugaltlink().ok()??;
        let (path, id) = (Path::new(OsStr::from_bytes(path)), BuildId::new(id)?);
        // A relative path starts at the real file, not at a link in .build-id.
        let real = debug.path().canonicalize().ok();
        let beside = real.and_then(|real| Some(real.parent()?.join(path)));
        let rooted = self.symfs().map(|root| under(root, path));
        (rooted.into_iter().chain(beside))
            .find_map(|path| {
                Binary::open(&path, Origin::DebugDirectory)
                    .ok()?
                    .of_build(id)
                    .ok()
            })
            .or_else(|| self.debug_file_of_build(id))
            .or_else(|| self.download(id, "debuginfo"))
    }

    pub(crate) fn debug_file_of_build(&self, id: BuildId) -> Option<Binary> {
        let installed = self.in_debug_dirs(id, ".debug");
        let cached = self.cached(id, "debug").map(|path| (path, Origin::Cache));
        installed
            .map(|path| (path, Origin::DebugDirectory))
            .chain(cached)
            .find_map(|(path, origin)| Binary::open(&path, origin).ok()?.of_build(id).ok())
    }

    fn follow_debug_link(&self, binary: &Binary, recorded_path: &Path) -> Option<Binary> {
        let elf = object::File::parse(binary.bytes()).ok()?;
        let (name, crc) = elf.gnu_debuglink().ok()??;
        let name = Path::new(OsStr::from_bytes(name)).file_name()?;
        let recorded_dir = recorded_path.parent()?;

        let mut beside: Vec<PathBuf> = Vec::new();
        beside.extend(self.symfs().map(|root| under(root, recorded_dir)));
        beside.extend(binary.path().parent().map(Path::to_owned));
        beside.push(recorded_dir.to_owned());
        beside.dedup();
        let beside = beside.iter().flat_map(|d| [d.clone(), d.join(".debug")]);
        let mirrored = self.debug_dirs().iter().map(|d| under(d, recorded_dir));
        // The copy of a binary without a build id has its debug file beside it.
        let kept =
            (binary.origin() == Origin::Cache).then(|| binary.path().with_file_name("debug"));
        let paths = beside.chain(mirrored).map(|dir| dir.join(name));
        kept.into_iter().chain(paths).find_map(|path| {
            let found = Binary::open(&path, Origin::DebugDirectory).ok()?;
            let matches = match (binary.build_id(), found.build_id()) {
                // A link often bears the binary's own name, which must not lead back to it.
                (Some(ours), Some(theirs)) => ours == theirs && !binary.looks_like(found.bytes()),
                _ => has_checksum(&found, crc),
            };
            matches.then_some(found)
        })
    }
}

fn has_checksum(file: &Binary, crc: u32) -> bool {
    // A sparse file can have any size, and the CRC reads all of it.
    const MAX_SIZE: u64 = 4 << 30;
    file.bytes().len() as u64 <= MAX_SIZE && file.crc() == crc
}
