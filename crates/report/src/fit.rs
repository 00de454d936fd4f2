//! Shortening names and wrapping text, to fit a number of columns.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

/// Ever shorter forms of a name: itself, without generic arguments (the deepest first), and then
/// without all but the last two, or the last one, of its `::` parts.
pub(crate) fn shorter_forms(name: &str) -> Vec<String> {
    const MAX_KEPT_DEPTH: usize = 2;
    let mut forms = vec![name.to_owned()];
    forms.extend(
        (0..=MAX_KEPT_DEPTH)
            .rev()
            .filter_map(|depth| without_generics(name, depth)),
    );
    let no_generics = forms[forms.len() - 1]
        .replace("::<…>", "")
        .replace("<…>", "");
    // `{closure#0}` alone says nothing, so it keeps the function around it.
    let starts = no_generics
        .rmatch_indices("::")
        .map(|(at, _)| at + 2)
        .filter(|&at| !no_generics[at..].starts_with('{'));
    let mut tails: Vec<_> = starts
        .take(2)
        .map(|at| no_generics[at..].replacen(">::", "::", 1))
        .collect();
    tails.push(no_generics);
    forms.extend(tails.into_iter().rev());
    forms.dedup();
    forms
}

/// The longest form of a name that fits in `width` columns.
pub(crate) fn fit(name: &str, width: usize) -> String {
    if name.width() <= width {
        return name.to_owned();
    }
    let mut forms = shorter_forms(name);
    let shortest = forms.pop().unwrap_or_default();
    forms
        .into_iter()
        .find(|form| form.width() <= width)
        .unwrap_or_else(|| truncate(&shortest, width))
}

/// The start of `text`, in at most `width` columns.
pub(crate) fn truncate(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut room = width.saturating_sub(1);
    let fits = |c: &char| {
        room.checked_sub(c.width().unwrap_or(1))
            .map(|left| room = left)
            .is_some()
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

/// Empties the brackets nested deeper than `kept`. Gives up if they do not pair, as in `operator<`.
fn without_generics(name: &str, kept: usize) -> Option<String> {
    // Rust's `<Type as Trait>::method` has its type in the first brackets, so they stay.
    let kept = kept + usize::from(name.starts_with('<'));
    let mut short = String::new();
    let (mut depth, mut previous) = (0usize, ' ');
    for c in name.chars() {
        if c == '>' && previous != '-' {
            depth = depth.checked_sub(1)?;
        }
        if depth <= kept {
            short.push(c);
        }
        if c == '<' {
            depth += 1;
            short.extend((depth == kept + 1).then_some('…'));
        }
        previous = c;
    }
    (depth == 0).then_some(short)
}

/// Breaks `text` into lines of at most `width` columns, all but the first indented.
pub fn wrap(text: &str, indent: usize, width: usize) -> String {
    let mut wrapped = String::new();
    let mut column = 0;
    for (index, word) in text.split(' ').enumerate() {
        if column > indent && column + 1 + word.width() > width {
            wrapped += &format!("\n{:indent$}", "");
            column = indent;
        } else if index > 0 {
            wrapped.push(' ');
            column += 1;
        }
        wrapped += word;
        column += word.width();
    }
    wrapped
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn generic_arguments_go_before_the_function_name() {
        let name = "std::map<std::pair<int, long>, char>::find";
        assert_eq!(fit(name, 42), name);
        assert_eq!(fit(name, 41), "std::map<std::pair<…>, char>::find");
        assert_eq!(fit(name, 20), "std::map<…>::find");
        assert_eq!(
            [10, 8, 3].map(|width| fit(name, width)),
            ["map::find", "find", "fi…"]
        );
        assert_eq!(fit("app::run::<u8>::{closure#0}", 16), "run::{closure#0}");
        assert_eq!(
            fit("<Vec<Option<u8>> as Drop>::drop", 24),
            "<Vec<…> as Drop>::drop"
        );
    }

    proptest! {
        #[test]
        fn a_fitted_name_fits(name in "[a<>:é漢-]{0,60}", width in 1usize..40) {
            prop_assert!(fit(&name, width).width() <= width);
        }
    }
}
