//! A directory for one test, which is also the home of the commands that it runs.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use tempfile::TempDir;

use crate::{Run, fixture, lock};

/// The user and group id of nobody.
pub const NOBODY: u32 = 65534;

/// A temporary directory that any user can write to.
pub struct Scratch {
    dir: TempDir,
    _lock: Rc<File>,
}

impl Default for Scratch {
    fn default() -> Self {
        Self::new()
    }
}

impl Scratch {
    /// For a test that can run beside others.
    pub fn new() -> Self {
        Self::with_lock(lock::acquire(false))
    }

    /// For a test that needs a quiet machine: no other test has a `Scratch` while this one lives.
    pub fn alone() -> Self {
        Self::with_lock(lock::acquire(true))
    }

    fn with_lock(lock: Rc<File>) -> Self {
        let dir = TempDir::with_prefix("prec-test-").expect("a temporary directory");
        fs::set_permissions(dir.path(), Permissions::from_mode(0o777)).expect("opening it to all");
        let scratch = Self { dir, _lock: lock };
        fs::create_dir(scratch.home()).expect("a home directory");
        scratch
    }

    /// The directory.
    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// A path inside it.
    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.path().join(name)
    }

    /// `$HOME` of [`Scratch::command`]. The build-id cache is its `.debug`.
    pub fn home(&self) -> PathBuf {
        self.join("home")
    }

    /// Writes a file, with the directories that lead to it.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.join(name);
        fs::create_dir_all(path.parent().expect("a file name")).expect("making directories");
        fs::write(&path, contents).expect("writing a file");
        path
    }

    /// A command that runs here, clear of the user's caches, settings and debuginfod servers.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        self.command_at_home(program.as_ref(), &self.home())
    }

    /// As [`Scratch::command`], but run by nobody, from a copy if the program is given by its path.
    pub fn command_as_nobody(&self, program: impl AsRef<Path>) -> Command {
        let home = self.join("nobody");
        fs::create_dir_all(&home).expect("a home directory");
        chown(&home, Some(NOBODY), Some(NOBODY)).expect("giving it to nobody");
        let program = match program.as_ref() {
            path if path.is_absolute() => self.within_reach(path),
            name => name.to_owned(),
        };
        let mut command = self.command_at_home(program.as_os_str(), &home);
        command.uid(NOBODY).gid(NOBODY);
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin");
        command
    }

    /// The path of `program` or of a copy here, which any user can run wherever the checkout is.
    pub fn within_reach(&self, program: &Path) -> PathBuf {
        if [self.path(), Path::new("/usr"), Path::new("/bin")]
            .iter()
            .any(|dir| program.starts_with(dir))
        {
            return program.to_owned();
        }
        let copy = self.join(program.file_name().expect("a file name"));
        if !copy.exists() && fs::hard_link(program, &copy).is_err() {
            fs::copy(program, &copy).expect("copying the program");
        }
        copy
    }

    fn command_at_home(&self, program: &OsStr, home: &Path) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path()).stdin(Stdio::null());
        // Version managers keep their toolchains under the real home.
        for (variable, default) in [
            ("RUSTUP_HOME", ".rustup"),
            ("CARGO_HOME", ".cargo"),
            ("PYENV_ROOT", ".pyenv"),
        ] {
            if let (None, Some(real)) = (std::env::var_os(variable), std::env::var_os("HOME")) {
                command.env(variable, Path::new(&real).join(default));
            }
        }
        command
            .env("HOME", home)
            .env("PERF_BUILDID_DIR", home.join(".debug"))
            .env("XDG_CACHE_HOME", home.join(".cache"))
            .env("DEBUGINFOD_URLS", "")
            .env("LC_ALL", "C")
            .env_remove("PERF_CONFIG");
        command
    }

    /// Builds `fixtures/SOURCE` into a program named by the source's stem.
    #[track_caller]
    pub fn compile(&self, compiler: &str, source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
        let stem = source.as_ref().file_stem().expect("a file name");
        self.compile_as(&stem.to_string_lossy(), compiler, &source, flags)
    }

    /// Builds `fixtures/SOURCE`, or an absolute path, into `name`. Flags follow the source, as `-l` must.
    #[track_caller]
    pub fn compile_as(
        &self,
        name: &str,
        compiler: &str,
        source: impl AsRef<Path>,
        flags: &[&str],
    ) -> PathBuf {
        let output = self.join(name);
        let mut command = self.command(compiler);
        command
            .arg(fixture(source))
            .arg("-o")
            .arg(&output)
            .args(flags);
        command.run().success();
        output
    }
}
