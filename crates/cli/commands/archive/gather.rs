//! Collects what a recording needs into a directory that works as `--symfs` for prec and perf.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{fmt, os};

use anyhow::{Context, Result};
use prec_format::KERNEL_NAME;
use prec_pipeline::mapped::is_memfd;
use prec_symbols::names::{JitNames, escape_control_chars};
use prec_symbols::{Binary, BuildId, Cache, Finder, StoreError, Wanted};

use super::needs::Needs;
use super::paths::RECORDING;

/// A link to the kernel's symbols. Under `--symfs`, perf takes them only from `--kallsyms`.
pub const KALLSYMS: &str = "kallsyms";
const CACHE: &str = ".debug";

/// What was collected, and what was not.
#[derive(Default)]
pub struct Gathered {
    binaries: BTreeSet<PathBuf>,
    debug_files: BTreeSet<PathBuf>,
    jit_files: usize,
    has_kernel: bool,
    /// Names, each with a reason.
    pub missing: BTreeMap<String, String>,
    /// Files that were packed, but may not be what was recorded.
    pub unverified: BTreeMap<String, &'static str>,
}

struct Gatherer<'a> {
    root: &'a Path,
    finder: Finder,
    cache: Cache,
    gathered: Gathered,
}

/// Fails only when `root` cannot be written.
pub fn gather(needs: &Needs, finder: Finder, root: &Path) -> Result<Gathered> {
    let mut it = Gatherer {
        root,
        finder,
        cache: Cache::new(root.join(CACHE)),
        gathered: Gathered::default(),
    };
    if needs.has_kernel_frames {
        it.kernel(needs.kernel_id)
            .context("cannot copy the kernel's symbols")?;
    }
    for wanted in needs.binaries() {
        it.binary(&wanted)
            .with_context(|| format!("cannot copy {}", printable(wanted.path)))?;
    }
    for (&pid, code) in &needs.generated {
        it.jit_files(pid, code.address, code.dump.as_deref())
            .context("cannot copy the names of generated code")?;
    }
    Ok(it.gathered)
}

impl Gatherer<'_> {
    fn kernel(&mut self, id: Option<BuildId>) -> io::Result<()> {
        let name = Path::new(KERNEL_NAME);
        let Some((id, text)) = id.and_then(|id| Some((id, self.finder.kallsyms(id)?))) else {
            self.note_missing(name, "not in the build-id cache, and the running kernel is a different build or hides its addresses");
            return Ok(());
        };
        if let Some(copy) = self.check_stored(name, self.cache.store_kallsyms_text(id, &text))? {
            os::unix::fs::symlink(
                copy.strip_prefix(self.root).map_err(io::Error::other)?,
                self.root.join(KALLSYMS),
            )?;
            self.gathered.has_kernel = true;
        }
        Ok(())
    }

    fn binary(&mut self, wanted: &Wanted<'_>) -> io::Result<()> {
        let path = wanted.path;
        let binary = match self.finder.find(wanted) {
            Ok(binary) => binary,
            // That is generated code, whose names come from JIT files.
            Err(_) if wanted.build_id.is_none() && is_memfd(path.as_os_str().as_bytes()) => {
                return Ok(());
            }
            Err(why) => {
                self.note_missing(path, why);
                return Ok(());
            }
        };
        // Readers can look in the cache only for a build id that the recording gives.
        let copy = match wanted.build_id {
            None if path.is_absolute() => {
                self.copy_to_recorded_path(path, |out| binary.write_to(out))?
            }
            _ => self.check_stored(path, self.cache.store(path, &binary))?,
        };
        self.gathered.binaries.extend(copy);
        let doubt = binary.doubt().map(|why| (printable(path), why));
        self.gathered.unverified.extend(doubt);

        let debug = self.finder.debug_file(&binary, path);
        let shared = self
            .finder
            .supplementary_file(debug.as_ref().unwrap_or(&binary));
        for file in debug.iter().chain(&shared) {
            let copy = self.debug_file(path, file)?;
            self.gathered.debug_files.extend(copy);
        }
        let finder = self.finder.clone();
        let missing = finder.split_dwarf_files(&binary, debug.as_ref(), path, |place, file| {
            let copy = self.copy_to_recorded_path(place, |out| file.write_to(out))?;
            self.gathered.debug_files.extend(copy);
            io::Result::Ok(())
        })?;
        if let Some((first, others)) = missing.split_first() {
            let mut why = String::from("split DWARF that was not found, or is of another build");
            if !others.is_empty() {
                why += &format!(", as are {} more of {}", others.len(), printable(path));
            }
            self.note_missing(first, why);
        }
        Ok(())
    }

    fn debug_file(&mut self, binary: &Path, file: &Binary) -> io::Result<Option<PathBuf>> {
        match (file.build_id(), file.path().file_name()) {
            // `.gnu_debuglink` finds it by its name, beside the binary.
            (None, Some(name)) => {
                self.copy_to_recorded_path(&binary.with_file_name(name), |out| file.write_to(out))
            }
            _ => self.check_stored(file.path(), self.cache.store_debug(binary, file)),
        }
    }

    /// Anyone can put a link to a secret at these paths, so only a jitdump, or the valid lines
    /// of a perf map, are copied.
    fn jit_files(&mut self, pid: u32, address: u64, dump: Option<&Path>) -> io::Result<()> {
        for (path, file) in self.finder.jit_files(pid, address, dump) {
            let bytes = file.as_ref();
            let copy = if bytes.starts_with(b"DTiJ") || bytes.starts_with(b"JiTD") {
                self.copy_to_recorded_path(&path, |out| out.write_all(bytes))?
            } else {
                self.copy_to_recorded_path(&path, |out| out.write_all(&JitNames::clean_map(bytes)))?
            };
            self.gathered.jit_files += usize::from(copy.is_some());
        }
        Ok(())
    }

    fn copy_to_recorded_path(
        &mut self,
        recorded: &Path,
        fill: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<Option<PathBuf>> {
        let relative = recorded.strip_prefix("/").unwrap_or(recorded);
        let is_plain = relative
            .components()
            .all(|part| matches!(part, Component::Normal(_)));
        let is_reserved = [CACHE, KALLSYMS, RECORDING]
            .iter()
            .any(|name| relative.starts_with(name));
        let copy = self.root.join(relative);
        let Some(parent) = copy.parent().filter(|_| is_plain && !is_reserved) else {
            self.note_missing(
                recorded,
                "its path is reserved or not allowed in an archive",
            );
            return Ok(None);
        };
        match fs::create_dir_all(parent).and_then(|()| File::create_new(&copy)) {
            Ok(mut file) => fill(&mut file)?,
            Err(error) if error.kind() == io::ErrorKind::StorageFull => return Err(error),
            // Several mappings can lead to one path, and each found what is there now.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists && copy.is_file() => {}
            Err(error) => {
                self.note_missing(recorded, error);
                return Ok(None);
            }
        }
        Ok(Some(copy))
    }

    /// A problem with the source file is noted. An I/O error in our directory is fatal.
    fn check_stored(
        &mut self,
        name: &Path,
        result: Result<PathBuf, StoreError>,
    ) -> io::Result<Option<PathBuf>> {
        match result {
            Err(StoreError::Io(error)) => Err(error),
            result => Ok(result.map_err(|why| self.note_missing(name, why)).ok()),
        }
    }

    fn note_missing(&mut self, name: &Path, why: impl ToString) {
        self.gathered
            .missing
            .insert(printable(name), why.to_string());
    }
}

fn printable(path: &Path) -> String {
    escape_control_chars(path.as_os_str().as_bytes()).to_string()
}

impl fmt::Display for Gathered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counted = |count, one, many| format!("{count} {}", if count == 1 { one } else { many });
        write!(
            f,
            "{}, {}",
            counted(self.binaries.len(), "binary", "binaries"),
            counted(self.debug_files.len(), "debug file", "debug files")
        )?;
        if self.jit_files > 0 {
            write!(f, ", {}", counted(self.jit_files, "JIT file", "JIT files"))?;
        }
        f.write_str(if self.has_kernel {
            ", the kernel's symbols"
        } else {
            ""
        })
    }
}
