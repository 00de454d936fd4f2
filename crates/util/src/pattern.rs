//! Shell patterns, for the names of events, processes and threads.

/// The kernel cuts a thread's name to this many bytes.
pub const MAX_COMM: usize = 15;

/// Whether `name` matches a shell pattern of `*`, `?` and `[a-z]` or `[!a-z]`.
pub fn glob_matches(pattern: &str, name: &str) -> bool {
    matches(pattern.as_bytes(), name.as_bytes())
}

/// Whether a thread's name is `pattern` or matches it. A name that the kernel may have cut need
/// only match a start of the pattern, up to anything but a `*`.
pub fn comm_matches(pattern: &str, name: &[u8]) -> bool {
    let pattern = pattern.as_bytes();
    let starts = (1..pattern.len()).map(|end| &pattern[..end]);
    let starts = starts.filter(|it| name.len() == MAX_COMM && !it.ends_with(b"*"));
    (starts.chain([pattern])).any(|it| it == name || matches(it, name))
}

fn matches(mut pattern: &[u8], mut name: &[u8]) -> bool {
    // Only the last star is ever retried, which keeps the time quadratic at worst.
    let mut retry: Option<(&[u8], &[u8])> = None;
    loop {
        if let [b'*', rest @ ..] = pattern {
            (pattern, retry) = (rest, Some((rest, name)));
            continue;
        }
        let [byte, rest_of_name @ ..] = name else {
            return pattern.is_empty();
        };
        match (match_one(pattern, *byte), retry) {
            (Some(rest), _) => (pattern, name) = (rest, rest_of_name),
            (None, Some((after_star, [_, shorter @ ..]))) => {
                (pattern, name, retry) = (after_star, shorter, Some((after_star, shorter)));
            }
            (None, _) => return false,
        }
    }
}

/// The rest of the pattern, if its first element matches `byte`.
fn match_one(pattern: &[u8], byte: u8) -> Option<&[u8]> {
    let (first, rest) = pattern.split_first()?;
    if *first != b'[' {
        return (*first == b'?' || *first == byte).then_some(rest);
    }
    let (class, rest) = rest.split_at(rest.iter().position(|&it| it == b']')?);
    let (negated, mut class) = class
        .strip_prefix(b"!")
        .map_or((false, class), |class| (true, class));
    let mut found = false;
    while let [low, b'-', high, more @ ..] | [low @ high, more @ ..] = class {
        found |= (low..=high).contains(&&byte);
        class = more;
    }
    (found != negated).then_some(&rest[1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn globs() {
        for (pattern, name, matches) in [
            ("sched_*", "sched_switch", true),
            ("*", "", true),
            ("*_w*p", "sched_wakeup", true),
            ("*_w*p", "sched_wakeup_new", false),
            ("sys_e[n-x]??_[!w]*", "sys_exit_read", true),
            ("sys_e[n-x]??_[!w]*", "sys_exit_write", false),
            ("[a", "a", false),
            ("*a*a*a*a*a*a*a*a*a*a*b", &"a".repeat(200), false),
        ] {
            assert_eq!(glob_matches(pattern, name), matches, "{pattern} {name}");
        }
    }

    #[test]
    fn a_name_of_15_bytes_may_be_the_start_of_what_the_pattern_means() {
        for (pattern, name, matches) in [
            ("tokio-runtime-worker", "tokio-runtime-w", true),
            ("tokio-*-worker", "tokio-runtime-w", true),
            ("tokio-runtime-worker-[0-9]", "tokio-runtime-w", true),
            ("worker-*", "worker-7", true),
            ("[pool]", "[pool]", true),
            ("worker-12", "worker-1", false),
            ("*-blocking", "tokio-runtime-w", false),
            ("tokio-*-blocking", "tokio-runtime-w", false),
        ] {
            let found = comm_matches(pattern, name.as_bytes());
            assert_eq!(found, matches, "{pattern} {name}");
        }
        let name = "обработчик-задач";
        assert!(comm_matches(name, &name.as_bytes()[..MAX_COMM]));
    }
}
