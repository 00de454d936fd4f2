//! The functions that a recording names itself, which are those of language runtimes.

use std::collections::BTreeMap;

use prec_format::{Language, NamedFrame, NamedFunction};
use prec_symbols::names::{Detail, escape_control_chars};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::intern::Interner;
use crate::profile::{Binary, BinaryKind, Code, Frame, Function};

/// Paths that differ only further up than this are shown whole.
const MAX_PATH_COMPONENTS: usize = 4;

/// By number.
pub(super) type NamedFunctions = FxHashMap<u32, NamedFunction>;

/// The frame at each of these addresses. A source file stands in for a binary.
pub(super) fn frames(
    functions: &NamedFunctions,
    (language, addresses): (Language, &[u64]),
    detail: Detail,
    code: &mut Code,
    binaries: &mut Interner<Binary>,
) -> Vec<Frame> {
    let missing = NamedFunction::placeholder(language, "name not in the recording");
    let frames = || addresses.iter().filter_map(|&it| NamedFrame::at(it));
    let function_of = |frame: NamedFrame| functions.get(&frame.function).unwrap_or(&missing);
    let names = distinct_names(frames().map(function_of).collect());
    let frame = |frame: NamedFrame| {
        let function = function_of(frame);
        let file = escape_control_chars(function.file.as_bytes());
        let line = (frame.lines_in).map(|it| it.saturating_add(function.start_line));
        let binary = binaries.intern(Binary {
            path: match file.is_empty() {
                true => format!("[{}]", language.name().to_lowercase()),
                false => file.clone(),
            },
            build_id: None,
            kind: BinaryKind::Runtime(language),
        });
        let has_source = (detail.lines || detail.user_lines) && !file.is_empty();
        Frame {
            function: code.functions.intern(Function {
                name: escape_control_chars(names[function].as_bytes()),
                is_named: !function.is_placeholder(),
                binary,
            }),
            inlined: frame.is_inlined,
            source: has_source.then(|| (code.files.intern(file), line.unwrap_or(0))),
            start_line: function.start_line,
            go: None,
        }
    };
    frames().map(frame).collect()
}

/// Adds parameters or a place to the names that would not tell their functions apart.
fn distinct_names(all: FxHashSet<&NamedFunction>) -> FxHashMap<&NamedFunction, String> {
    let mut names = FxHashMap::default();
    for (name, namesakes) in grouped(all, |it| it.name.clone()) {
        let overloads = grouped(namesakes, |it| it.parameters.clone());
        let is_overloaded = overloads.len() > 1;
        for (parameters, same) in overloads {
            let name = name.clone() + if is_overloaded { &parameters } else { "" };
            let files: FxHashSet<_> = same.iter().map(|it| &*it.file).collect();
            let mut tails = FxHashMap::<_, usize>::default();
            for (file, count) in files
                .iter()
                .flat_map(|it| (1..=MAX_PATH_COMPONENTS).map(move |count| (it, count)))
            {
                *tails.entry((count, tail(file, count))).or_default() += 1;
            }
            // Python's perf support tells no line. Such a function is its only namesake in its file.
            let mut lines = FxHashMap::<_, Vec<_>>::default();
            for function in same.iter().filter(|it| it.start_line != 0) {
                lines
                    .entry(&function.file)
                    .or_default()
                    .push(function.start_line);
            }
            let line_of = |it: &NamedFunction| match lines.get(&it.file).map(Vec::as_slice) {
                Some(&[line]) => line,
                _ => it.start_line,
            };
            let mut columns = FxHashMap::<_, FxHashSet<_>>::default();
            for it in &same {
                let place = (&it.file, line_of(it));
                columns.entry(place).or_default().insert(it.start_column);
            }
            let needs_place = columns.len() > 1 || is_anonymous(&name);
            for &function in &same {
                // Every package has one, so its directory says more than its name.
                let least = 1 + usize::from(function.file.ends_with("/__init__.py"));
                let mut choices =
                    (least..=MAX_PATH_COMPONENTS).map(|it| (it, tail(&function.file, it)));
                let file = choices
                    .find(|it| tails[it] == 1)
                    .map_or(&*function.file, |it| it.1);
                let name = match (needs_place && !file.is_empty(), line_of(function)) {
                    (_, line) if columns[&(&function.file, line)].len() > 1 => {
                        format!("{name} ({file}:{line}:{})", function.start_column)
                    }
                    (true, 0) => format!("{name} ({file})"),
                    (true, line) => format!("{name} ({file}:{line})"),
                    (false, _) => name.clone(),
                };
                names.insert(function, name);
            }
        }
    }
    names
}

fn grouped<'a>(
    functions: impl IntoIterator<Item = &'a NamedFunction>,
    key: impl Fn(&NamedFunction) -> String,
) -> BTreeMap<String, Vec<&'a NamedFunction>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for function in functions {
        groups.entry(key(function)).or_default().push(function);
    }
    groups
}

/// Such as `<module>`, `<lambda>` or `(anonymous)`, with nothing before it to say where it is.
fn is_anonymous(name: &str) -> bool {
    name.starts_with(['<', '('])
}

/// The last `components` of a path, at least one.
fn tail(path: &str, components: usize) -> &str {
    let slash = path.rmatch_indices('/').nth(components - 1);
    slash.map_or(path, |(at, _)| &path[at + 1..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_gets_only_what_tells_it_from_the_others() {
        let cases = [
            ("alone", "(int)", "/a/x.py", 1, "alone"),
            ("parse", "(int)", "A.java", 2, "parse(int)"),
            ("parse", "(String)", "A.java", 9, "parse(String)"),
            ("run", "", "/a/b/x.py", 3, "run (b/x.py:3)"),
            ("run", "", "/a/c/x.py", 3, "run (c/x.py:3)"),
            ("run", "", "/a/c/y.py", 3, "run (y.py:3)"),
            ("both", "", "/a/x.py", 0, "both"),
            ("both", "", "/a/x.py", 7, "both"),
            ("f.<lambda>", "", "/a/x.py", 0, "f.<lambda> (x.py)"),
            ("f.<lambda>", "", "/a/x.py", 4, "f.<lambda> (x.py:4)"),
            ("f.<lambda>", "", "/a/x.py", 5, "f.<lambda> (x.py:5)"),
            (
                "<module>",
                "",
                "/a/b/__init__.py",
                1,
                "<module> (b/__init__.py:1)",
            ),
        ];
        let functions = cases.map(|(name, parameters, file, line, _)| {
            let mut it = NamedFunction::new(Language::Python, name.into(), file.into(), line);
            it.parameters = parameters.into();
            it
        });
        let names = distinct_names(functions.iter().collect());
        for (function, case) in functions.iter().zip(cases) {
            assert_eq!(names[function], case.4);
        }
    }
}
