//! One transfer. `curl` brings the machine's certificates and proxy settings, so prec needs no TLS stack.

use std::fs::File;
use std::io::{self, Read, Write};
use std::process::{Command, Output, Stdio};

use super::settings::Settings;

/// curl's exit statuses.
const HTTP_ERROR: i32 = 22;
const TIMED_OUT: i32 = 28;
const FILE_NOT_FOUND: i32 = 37;
const TOO_LARGE: i32 = 63;
/// For a URL that it cannot take apart, and so may quote a password from.
const BAD_URL: [i32; 2] = [1, 3];

/// Why a file did not come, with the reason for the user.
#[derive(Debug)]
pub(super) enum Failure {
    NotFound,
    /// Another try may succeed.
    Transient(String),
    /// Another try would end the same way.
    Permanent(String),
    /// The time ran out before any of the file came.
    Unanswered(String),
}

pub(super) fn download(url: &str, to: &mut File, settings: &Settings) -> Result<(), Failure> {
    let mut curl = Command::new("curl")
        .args(["--disable", "--silent", "--show-error", "--fail"])
        .args(["--globoff", "--location", "--proto", "=http,https,file"])
        .args(["--config", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .map_err(|it| {
            Failure::Permanent(format!("cannot run curl, which does the downloading: {it}"))
        })?;
    if let Some(mut stdin) = curl.stdin.take() {
        // If curl has gone, its status says why.
        let _ = stdin.write_all(config(url, settings).as_bytes());
    }
    // Before 8.4, curl limits only a transfer whose size is announced.
    let copied = curl.stdout.take().map_or(Ok(0), |body| {
        io::copy(&mut body.take(settings.max_bytes + 1), to)
    });
    if !copied.as_ref().is_ok_and(|&it| it <= settings.max_bytes) {
        let _ = curl.kill();
    }
    let output = curl.wait_with_output();
    match copied.and_then(|bytes| Ok((bytes, output?))) {
        Ok((bytes, output)) => classify_exit(bytes, &output, settings),
        Err(error) => Err(Failure::Permanent(format!(
            "cannot save the download: {error}"
        ))),
    }
}

/// curl's options. They go through stdin, since any user can read a command line.
fn config(url: &str, settings: &Settings) -> String {
    let mut options = vec![
        ("url", url.to_owned()),
        ("connect-timeout", settings.timeout.as_secs().to_string()),
        ("max-time", settings.max_time.as_secs().to_string()),
        ("max-filesize", settings.max_bytes.to_string()),
        (
            "header",
            format!("X-DEBUGINFOD-MAXSIZE: {}", settings.max_bytes),
        ),
    ];
    if !settings.timeout.is_zero() {
        options.push(("speed-time", settings.timeout.as_secs().to_string()));
        options.push(("speed-limit", "1024".into()));
    }
    options.extend(settings.headers.iter().map(|it| ("header", it.0.clone())));
    let line = |(name, value): (&str, String)| {
        let quoted = value.replace('\\', r"\\").replace('"', r#"\""#);
        format!("{name} = \"{quoted}\"\n")
    };
    options.into_iter().map(line).collect()
}

fn classify_exit(bytes: u64, output: &Output, settings: &Settings) -> Result<(), Failure> {
    let message = String::from_utf8_lossy(&output.stderr).trim().to_owned();
    let http_status = (message.rsplit_once("error: "))
        .and_then(|(_, rest)| rest.get(..3)?.parse::<u16>().ok())
        .filter(|_| output.status.code() == Some(HTTP_ERROR));
    let too_large = Failure::Permanent(format!(
        "a file is larger than {} bytes, the limit that DEBUGINFOD_MAXSIZE sets",
        settings.max_bytes
    ));
    let too_slow =
        || format!("{message}; DEBUGINFOD_TIMEOUT and DEBUGINFOD_MAXTIME set the limits");
    Err(match (output.status.code(), http_status) {
        _ if bytes > settings.max_bytes => too_large,
        (Some(0), _) => return Ok(()),
        (Some(FILE_NOT_FOUND), _) | (_, Some(404)) => Failure::NotFound,
        // 406 is debuginfod's answer to X-DEBUGINFOD-MAXSIZE.
        (Some(TOO_LARGE), _) | (_, Some(406)) => too_large,
        (_, Some(status @ (401 | 403))) => Failure::Permanent(format!(
            "it answered {status}; if it needs a token, put the header in a file and name that in DEBUGINFOD_HEADERS_FILE"
        )),
        (_, Some(status)) => Failure::Transient(format!("it answered {status}")),
        (Some(TIMED_OUT), _) if bytes == 0 => Failure::Unanswered(too_slow()),
        (Some(TIMED_OUT), _) => Failure::Permanent(too_slow()),
        (Some(code), _) if BAD_URL.contains(&code) => Failure::Permanent(
            "it is not an http, https or file URL, or has an unescaped password".into(),
        ),
        _ => Failure::Transient(message),
    })
}
