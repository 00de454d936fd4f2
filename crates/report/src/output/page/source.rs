//! The source that goes into a page: only the lines around those that have time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use prec_util::human::counted;
use serde_json::{Value, json};

use super::tree::{Name, Tree};
use crate::Style;
use crate::profile::Profile;
use crate::sources::{Absent, Expected, Source, excerpt};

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
    let mut reader = Reader {
        profile,
        tree,
        style,
        counts: Counts::default(),
    };
    let describe =
        |(number, file): (u32, File)| (number.to_string(), reader.describe(number, &file));
    let described = Value::Object(files.into_iter().map(describe).collect());
    omissions.extend(reader.counts.notes());
    described
}

#[derive(Default)]
struct Counts {
    bytes: usize,
    /// The rest count files.
    opened: usize,
    shown: u64,
    changed: u64,
    private: u64,
    beyond_limits: u64,
}

impl Counts {
    fn notes(&self) -> impl Iterator<Item = String> + use<> {
        let notes = [
            (
                self.shown,
                "The page holds lines of {}; --no-source leaves them out.",
            ),
            (
                self.changed,
                "For {}, the lines may not be those that ran: the source has changed since.",
            ),
            (
                self.private,
                "The page lacks {} outside the current project that not every user may read; --source-dir allows a directory.",
            ),
            (
                self.beyond_limits,
                "The page has no room for the lines of {} with little time.",
            ),
        ];
        let notes = notes.into_iter().filter(|it| it.0 > 0);
        notes.map(|(count, text)| text.replace("{}", &counted(count, "source file")))
    }
}

struct Reader<'a> {
    profile: &'a Profile,
    tree: &'a Tree<'a>,
    style: &'a Style,
    counts: Counts,
}

impl Reader<'_> {
    fn describe(&mut self, number: u32, file: &File) -> Value {
        let (mut excerpts, mut expected) = (BTreeMap::new(), BTreeMap::new());
        for (&name, sampled) in &file.sampled {
            let lines = excerpt(self.tree.start_lines[&(name, number)], sampled);
            if let (&Name::Function(function), Some(&line)) =
                (&self.tree.names[name], lines.first())
            {
                expected.insert(name, Expected { function, line });
            }
            excerpts.insert(name, lines);
        }
        let source = self.read(number, &Vec::from_iter(expected.values().copied()));
        let (mut text, mut strangers) = (BTreeMap::new(), Vec::new());
        for (source, (name, it)) in source.iter().cycle().zip(&expected) {
            match source.holds.contains(&it.function) {
                true => text.extend(
                    excerpts[name]
                        .iter()
                        .filter_map(|&it| Some((it, source.line(it)?))),
                ),
                false => strangers.push(name),
            }
        }
        self.counts.bytes += text.values().map(String::len).sum::<usize>();
        let note = match source {
            Ok(source) => source.warning,
            Err(why) => Some(format!("The source is not shown: {why}.")),
        };
        let path = &self.profile.code.files[number];
        json!({ "path": path, "note": note, "text": text, "excerpts": excerpts, "strangers": strangers })
    }

    fn read(&mut self, number: u32, expected: &[Expected]) -> Result<Source, &'static str> {
        let (counts, sources) = (&mut self.counts, self.style.sources.as_ref());
        let sources = sources.ok_or("the page was made with --no-source")?;
        if counts.bytes > MAX_BYTES || counts.opened >= MAX_FILES {
            counts.beyond_limits += 1;
            return Err("the page has no room for it; `prec annotate` shows it");
        }
        let source = sources.read(self.profile, number, expected, true);
        counts.opened += usize::from(source.as_ref().err() != Some(&Absent::NotFound));
        counts.private += u64::from(source.as_ref().err() == Some(&Absent::Private));
        counts.shown += u64::from(source.is_ok());
        counts.changed += u64::from(source.as_ref().is_ok_and(|it| it.warning.is_some()));
        source.map_err(Absent::explain)
    }
}
