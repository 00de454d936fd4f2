//! The environment variables that elfutils' client reads.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::time::Duration;

/// Above the debug file of any browser or kernel.
const DEFAULT_MAX_BYTES: u64 = 16 << 30;
/// More than servers accept in a request.
const MAX_HEADER_BYTES: u64 = 64 << 10;

/// Text that may hold a token. It goes to curl's stdin, and into no message or command line.
#[derive(Clone)]
pub(super) struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("(secret)")
    }
}

#[derive(Clone, Debug)]
pub(super) struct Server {
    pub url: Secret,
    /// The URL without its user and password.
    pub name: String,
}

impl Server {
    pub fn new(url: &str) -> Self {
        let url = url.trim_end_matches('/');
        let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
        // A token that was pasted in unescaped may hold slashes.
        let place = match rest.rsplit_once('@') {
            Some((_, place)) if scheme != "file://" => place,
            _ => rest,
        };
        Self {
            url: Secret(url.into()),
            name: format!("{scheme}{place}"),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    /// To connect, and for a transfer that has stalled. Zero is no limit.
    pub timeout: Duration,
    /// For one download. Zero is no limit.
    pub max_time: Duration,
    pub max_bytes: u64,
    pub retries: u64,
    pub headers: Vec<Secret>,
    /// Why the file of headers is not used. Public servers work without it.
    pub headers_error: Option<String>,
}

impl Settings {
    /// A malformed size or time limit is an error, so that no download exceeds what the user meant.
    pub fn from_environment() -> Result<Self, String> {
        let (headers, headers_error) = match var("DEBUGINFOD_HEADERS_FILE") {
            None => (Vec::new(), None),
            Some(path) => match read_headers(&path) {
                Ok(headers) => (headers, None),
                Err(why) => (
                    Vec::new(),
                    Some(format!("DEBUGINFOD_HEADERS_FILE cannot be used: {why}")),
                ),
            },
        };
        let lenient = |name, default| number(name, "").ok().flatten().unwrap_or(default);
        Ok(Self {
            timeout: Duration::from_secs(lenient("DEBUGINFOD_TIMEOUT", 90)),
            max_time: Duration::from_secs(number("DEBUGINFOD_MAXTIME", "seconds")?.unwrap_or(0)),
            max_bytes: match number("DEBUGINFOD_MAXSIZE", "bytes")? {
                None => DEFAULT_MAX_BYTES,
                Some(0) => i64::MAX.unsigned_abs(),
                Some(bytes) => bytes,
            },
            retries: lenient("DEBUGINFOD_RETRY_LIMIT", 2),
            headers,
            headers_error,
        })
    }
}

pub(super) fn var(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A negative number counts as 0.
fn number(name: &str, unit: &str) -> Result<Option<u64>, String> {
    let parse = |text: String| match text.trim().parse::<i64>() {
        Ok(number) => Ok(number.max(0).unsigned_abs()),
        Err(_) => Err(format!("{name} must be a whole number of {unit}")),
    };
    var(name).map(parse).transpose()
}

fn read_headers(path: &str) -> io::Result<Vec<Secret>> {
    let text = io::read_to_string(File::open(path)?.take(MAX_HEADER_BYTES + 1))?;
    if text.len() as u64 > MAX_HEADER_BYTES {
        return Err(io::Error::other("it is longer than 64 KiB"));
    }
    parse_headers(&text)
}

fn parse_headers(text: &str) -> io::Result<Vec<Secret>> {
    let is_name = |it: &str| {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "!#$%&'*+-.^_`|~".contains(c);
        !it.is_empty() && it.chars().all(allowed)
    };
    let header = |(line, number): (&str, usize)| match line.split_once(':') {
        Some((name, value)) if is_name(name.trim()) && !value.trim().contains(char::is_control) => {
            Ok(Secret(format!("{}: {}", name.trim(), value.trim())))
        }
        _ => Err(io::Error::other(format!(
            "its line {number} is not `Name: value`"
        ))),
    };
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    (lines.zip(1..))
        .filter(|(line, _)| !line.is_empty() && !line.starts_with('#'))
        .map(header)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_read_the_same_however_they_were_saved() {
        for text in [
            "Token: a:b\nX-Team: c d\n",
            "\u{feff}Token:a:b\r\n\r\n# mine\r\n  X-Team :\tc d ",
        ] {
            let headers = parse_headers(text).unwrap().into_iter().map(|it| it.0);
            assert!(headers.eq(["Token: a:b", "X-Team: c d"]), "{text:?}");
        }
        for text in ["\nhunter2", "\n@/etc/passwd: x", "\nA: b\rC: d"] {
            let error = parse_headers(text).unwrap_err().to_string();
            assert_eq!(error, "its line 2 is not `Name: value`");
        }
    }

    #[test]
    fn a_servers_name_has_no_password() {
        for (url, name) in [
            ("https://me:a/b@c@host:8/path/", "https://host:8/path"),
            ("token@host", "host"),
            ("file:///home/me@work", "file:///home/me@work"),
        ] {
            assert_eq!(Server::new(url).name, name);
        }
    }
}
