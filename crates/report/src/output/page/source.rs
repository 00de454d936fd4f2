//! The source that goes into a page: only the lines around those that have time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use prec_util::human::counted;
use serde_json::{Value, json};

use super::tree::{Name, Tree};
use crate::Style;
use crate::profile::Profile;
use crate::sources::{Absent, Expected, excerpt};

/// The heaviest files come first.
const MAX_BYTES: usize = 4 << 20;
const MAX_FILES: usize = 2000;

#[derive(Default)]
struct File {
    weight: u64,
    /// By the number of a function's name.
    sampled: BTreeMap<u32, BTreeSet<u32>>,
}

/// By the number of each file: its path, its lines or why there are none, and which lines to show
/// of each function. `sums` has the weight of each node.
pub(super) fn files(
    profile: &Profile,
    tree: &Tree<'_>,
    sums: &[u64],
    style: &Style,
    omissions: &mut Vec<String>,
) -> Value {
    let mut files = BTreeMap::<u32, File>::new();
    for node in tree.paths().all().filter(|it| sums[it.index()] > 0) {
        if let Some((name, (file, line))) =
            tree.site(node).and_then(|it| Some((it.name, it.place?)))
        {
            let file = files.entry(file).or_default();
            file.weight = file.weight.max(sums[node.index()]);
            file.sampled.entry(name).or_default().insert(line);
        }
    }
    let mut files: Vec<_> = files.into_iter().collect();
    files.sort_by_key(|it| Reverse(it.1.weight));
    let (mut bytes, mut tried, mut shown, mut private, mut beyond, mut warned) = (0, 0, 0, 0, 0, 0);
    let described = files.into_iter().map(|(number, file)| {
        let excerpts = file.sampled.iter().map(|(&name, lines)| (name, excerpt(tree.start_lines[&(name, number)], lines)));
        let excerpts: BTreeMap<_, _> = excerpts.collect();
        let expected = excerpts.iter().filter_map(|(&name, lines)| match tree.names[name] {
            Name::Function(function) => Some(Expected { function, line: *lines.first()? }),
            Name::Other(_) => None,
        });
        let source = match &style.sources {
            None => Err("the page was made with --no-source"),
            Some(_) if bytes > MAX_BYTES || tried >= MAX_FILES => {
                beyond += 1;
                Err("the page has no room for it; `prec annotate` shows it")
            }
            Some(sources) => {
                let source = sources.read(profile, number, &Vec::from_iter(expected), true);
                tried += usize::from(source.as_ref().err() != Some(&Absent::NotFound));
                private += u64::from(source.as_ref().err() == Some(&Absent::Private));
                source.map_err(Absent::explain)
            }
        };
        let text = source.iter().flat_map(|source| excerpts.values().flatten().filter_map(|&it| Some((it, source.line(it)?))));
        let text: BTreeMap<_, _> = text.collect();
        bytes += text.values().map(String::len).sum::<usize>();
        shown += u64::from(source.is_ok());
        warned += u64::from(source.as_ref().is_ok_and(|it| it.warning.is_some()));
        let note = match &source {
            Ok(source) => source.warning.clone(),
            Err(why) => Some(format!("The source is not shown: {why}.")),
        };
        let file = json!({ "path": profile.code.files[number], "note": note, "text": text, "excerpts": excerpts });
        (number.to_string(), file)
    });
    let described = Value::Object(described.collect());
    let notes = [
        (
            shown,
            "The page holds lines of {}; --no-source leaves them out.",
        ),
        (
            warned,
            "For {}, the lines may not be those that ran: the source has changed since.",
        ),
        (
            private,
            "The page lacks {} outside the current project that not every user may read; --source-dir allows a directory.",
        ),
        (
            beyond,
            "The page has no room for the lines of {} with little time.",
        ),
    ];
    let notes = notes.into_iter().filter(|it| it.0 > 0);
    omissions.extend(notes.map(|(count, text)| text.replace("{}", &counted(count, "source file"))));
    described
}
