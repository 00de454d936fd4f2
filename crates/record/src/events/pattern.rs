//! Matching names loosely: by glob, and by edit distance for suggestions.

/// Whether `name` matches a shell pattern of `*`, `?` and `[a-z]` or `[!a-z]`.
pub fn glob_matches(pattern: &str, name: &str) -> bool {
    let (mut pattern, mut name) = (pattern.as_bytes(), name.as_bytes());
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

/// Up to three of `names` that `wanted` may be a typo for, the nearest first. A tracepoint also
/// counts as near when only its system was left out.
pub(super) fn near(wanted: &str, names: impl IntoIterator<Item = String>) -> Vec<String> {
    let wanted = wanted.to_lowercase();
    let bare = wanted.rsplit(':').next().unwrap_or_default();
    let limit = (bare.len() / 3).clamp(1, 4);
    let mut scored: Vec<_> = names
        .into_iter()
        .filter_map(|name| {
            let lower = name.to_lowercase();
            let without_system = lower.rsplit(':').next().unwrap_or_default();
            let distance = match without_system == bare
                || without_system
                    .strip_suffix(bare)
                    .is_some_and(|it| it.ends_with('_'))
            {
                true => 1,
                false if lower.len().abs_diff(wanted.len()) > limit => return None,
                false => strsim::damerau_levenshtein(&wanted, &lower),
            };
            (distance <= limit).then_some((distance, name.len(), name))
        })
        .collect();
    scored.sort();
    scored.dedup();
    let best = scored.first().map_or(0, |(distance, ..)| *distance);
    scored
        .into_iter()
        .take_while(|(distance, ..)| *distance <= best + 1)
        .take(3)
        .map(|(.., name)| name)
        .collect()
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
}
