//! Downloads binaries and debug files by build id.
//!
//! `curl` does the transfer: it brings the machine's certificates and proxy settings, and spares
//! prec a TLS stack. Files go into the cache that gdb and the other debuginfod clients share.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::cache::temporary_name;
use crate::{Binary, BuildId, Origin};

/// An empty file in the cache records a miss, for as long as other clients honour it.
const MISS_LIFETIME: Duration = Duration::from_secs(600);

/// A list of debuginfod servers. Clones share what is known about failed ones.
#[derive(Clone, Debug)]
pub struct Debuginfod {
    urls: Vec<String>,
    cache: PathBuf,
    timeout_seconds: u32,
    announce: fn(&str),
    failed: Arc<Mutex<BTreeMap<String, String>>>,
}

impl Debuginfod {
    /// The servers in `DEBUGINFOD_URLS`, if any. `announce` gets each URL before it is requested.
    ///
    /// `DEBUGINFOD_CACHE_PATH` and `DEBUGINFOD_TIMEOUT` are honoured too.
    pub fn from_environment(announce: fn(&str)) -> Option<Self> {
        let var = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let urls: Vec<String> = (var("DEBUGINFOD_URLS")?.split_whitespace())
            .filter(|word| !word.starts_with("ima:"))
            .map(|url| url.trim_end_matches('/').to_owned())
            .collect();
        let caches = || var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")? + "/.cache"));
        let cache = var("DEBUGINFOD_CACHE_PATH").or_else(|| Some(caches()? + "/debuginfod_client"));
        let timeout = var("DEBUGINFOD_TIMEOUT").and_then(|text| text.parse().ok());
        (!urls.is_empty()).then_some(Self {
            urls,
            cache: cache?.into(),
            timeout_seconds: timeout.unwrap_or(90),
            announce,
            failed: Arc::default(),
        })
    }

    /// The servers that were given up on, each with the reason.
    pub fn failures(&self) -> Vec<(String, String)> {
        self.failed().clone().into_iter().collect()
    }

    fn failed(&self) -> MutexGuard<'_, BTreeMap<String, String>> {
        self.failed.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `kind` is `debuginfo` or `executable`.
    pub(crate) fn fetch(&self, id: BuildId, kind: &str) -> Option<Binary> {
        // The shortest spelling is the id without perf's padding.
        let hex = id.spellings().min_by_key(String::len)?;
        let path = self.cache.join(&hex).join(kind);
        let open = |path: &Path| {
            Binary::open(path, Origin::Debuginfod)
                .ok()?
                .of_build(id)
                .ok()
        };
        if let Some(binary) = open(&path) {
            return Some(binary);
        }
        let miss = path.metadata().ok().filter(|file| file.len() == 0);
        let age = miss.and_then(|file| file.modified().ok()?.elapsed().ok());
        if age.is_some_and(|age| age < MISS_LIFETIME) {
            return None;
        }
        let temporary = path.with_file_name(temporary_name());
        let mut all_said_no = true;
        for server in &self.urls {
            if self.failed().contains_key(server) {
                all_said_no = false;
                continue;
            }
            let outcome = self.download(&format!("{server}/buildid/{hex}/{kind}"), &temporary);
            let good = outcome == Ok(true) && open(&temporary).is_some();
            if good && std::fs::rename(&temporary, &path).is_ok() {
                return open(&path);
            }
            let _ = std::fs::remove_file(&temporary);
            if let Err(why) = outcome {
                all_said_no = false;
                self.failed().insert(server.clone(), why);
            }
        }
        if all_said_no {
            let _ = std::fs::write(&path, "");
        }
        None
    }

    /// Returns whether the server has the file.
    fn download(&self, url: &str, to: &Path) -> Result<bool, String> {
        const CURL_FILE_NOT_FOUND: i32 = 37;
        let dir = to.parent().unwrap_or(to);
        std::fs::create_dir_all(dir).map_err(|e| format!("cannot make {}: {e}", dir.display()))?;
        (self.announce)(url);
        let timeout = self.timeout_seconds.to_string();
        let output = Command::new("curl")
            .args([
                "--disable",
                "--silent",
                "--show-error",
                "--fail",
                "--globoff",
            ])
            .args(["--location", "--proto", "=http,https,file"])
            .args(["--connect-timeout", &timeout, "--speed-time", &timeout])
            .args(["--speed-limit", "1024", "--write-out", "%{http_code}"])
            .args(["--url", url, "--output"])
            .arg(to)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| format!("cannot run curl, which does the downloading: {error}"))?;
        match output.status.code() {
            Some(0) => Ok(true),
            Some(CURL_FILE_NOT_FOUND) => Ok(false),
            _ if output.stdout == b"404" => Ok(false),
            _ => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
        }
    }
}
