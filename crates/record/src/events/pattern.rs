//! Matching names loosely: by glob, and by edit distance for suggestions.

pub use prec_util::pattern::glob_matches;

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
