//! What a session records, and how.

use std::ffi::OsString;
use std::num::NonZeroUsize;

use prec_record::events::Catalog;
use prec_record::host::{HostState, check_namespaces, raise_descriptor_limit};
use prec_record::launch::{Gated, Stdout};
use prec_record::{Settings, Target};
use prec_symbols::Cache;

use crate::Error;

/// What a session records, and how.
pub struct Config {
    /// The target and the events.
    pub settings: Settings,
    /// Whether to continue stacks beyond their dump. On by default.
    pub deep_stacks: bool,
    /// Whether to use BPF, where it is permitted, for that and for Python's frames. On by default.
    pub bpf: bool,
    /// Whether to add the frames of Python, Java and JavaScript. On by default.
    pub runtimes: bool,
    /// Whether a command's environment may be added to. Without BPF, Python 3.12 and later then get
    /// `PYTHONPERFSUPPORT=1`, and the files that this causes are removed when the [`Outcome`](crate::Outcome)
    /// is dropped. Off by default, since the user should be told.
    pub environment: bool,
    /// Gets copies of binaries and JIT files that a later report would not find. By default perf's.
    pub cache: Option<Cache>,
    /// Whether the cache gets every sampled binary, so that the names outlast a rebuild. Off by default.
    pub caches_all_binaries: bool,
    /// The most threads to unwind on; by default one for each CPU.
    pub unwind_threads: Option<NonZeroUsize>,
    pub(crate) catalog: Catalog,
    pub(crate) host: HostState,
    pub(crate) command: Option<Gated>,
}

impl Config {
    /// The defaults for `settings`, whose events come from `catalog`.
    pub fn new(settings: Settings, catalog: Catalog, host: HostState) -> Result<Self, Error> {
        check_namespaces()?;
        Ok(Self {
            settings,
            deep_stacks: true,
            bpf: true,
            runtimes: true,
            environment: false,
            cache: Cache::of_user(),
            caches_all_binaries: false,
            unwind_threads: None,
            catalog,
            host,
            command: None,
        })
    }

    /// The defaults for a command and all that it starts. It raises this process's limit on descriptors.
    pub fn for_command(command: &[OsString]) -> Result<Self, Error> {
        raise_descriptor_limit();
        let settings = Settings::new(Target::Command(0));
        let mut config = Self::new(settings, Catalog::system(), HostState::read())?;
        config.set_command(command, Stdout::Inherit)?;
        Ok(config)
    }

    /// Forks a process that runs `command` once the session starts, and whose exit ends the session.
    /// With [`Target::Command`] it is also the target.
    pub fn set_command(&mut self, command: &[OsString], stdout: Stdout) -> Result<(), Error> {
        let gated = Gated::fork(command, stdout)?;
        if let Target::Command(pid) = &mut self.settings.target {
            *pid = gated.pid();
            if let Some(cause) = gated.escapes_events() {
                let fix = match self.host.is_privileged() {
                    true => "record the whole machine with -a",
                    false => "run prec as root, with -a",
                };
                return Err(Error::Unrecordable(format!(
                    "{} {cause}, so the kernel would stop recording it as it starts; {fix}",
                    command[0].display()
                )));
            }
        }
        self.command = Some(gated);
        Ok(())
    }
}
