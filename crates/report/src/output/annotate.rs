//! A function's source, with the time at each line.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use prec_util::human::percent;
use unicode_width::UnicodeWidthStr;

use super::callers::{for_each_function, write_heading};
use super::table::{MIN_NAME_WIDTH, Table, write_omitted_count};
use crate::Style;
use crate::fit::{fit, truncate, wrap};
use crate::profile::{BinaryKind, Profile};
use crate::query::around::{LineWeights, Lines};
use crate::query::{Function, Query};
use crate::sources::{Expected, Sources, excerpt};

/// Below a line, at most so many of its callees are named, each with this part of the function's time.
const MAX_CALLEES: usize = 3;
const MIN_CALLEE_PART: u64 = 50;

struct Listing<'a> {
    profile: &'a Profile,
    sources: &'a Sources,
    style: &'a Style,
    function: Function<'a>,
    lines: Lines,
    /// Of all the stacks.
    total: u64,
}

impl Profile {
    /// Writes the summary, and the source of each of `functions`.
    #[doc(hidden)]
    pub fn write_annotated(
        &self,
        functions: &[Function<'_>],
        sources: &Sources,
        style: &Style,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        for_each_function(
            self,
            functions,
            style,
            out,
            |stacks: &Query<'_>, function, out| {
                write_heading(stacks, function, out)?;
                let listing = Listing {
                    profile: self,
                    sources,
                    style,
                    function,
                    lines: stacks.lines(function),
                    total: stacks.weight().total,
                };
                listing.write(out)
            },
        )
    }
}

impl Listing<'_> {
    fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut files = BTreeMap::<u32, BTreeSet<u32>>::new();
        for (file, line) in self.lines.by_place.keys().flatten() {
            files.entry(*file).or_default().insert(*line);
        }
        if files.is_empty() {
            let fix = match self.function.kind() {
                BinaryKind::Kernel => {
                    "Put the kernel's vmlinux with debug information under --debug-dir, and add --lines"
                }
                BinaryKind::User => {
                    "Build it with -g (in Cargo, debug = \"line-tables-only\"), or install its debug package"
                }
                _ => "The runtime did not tell them",
            };
            return self.say(&format!("It has no line numbers. {fix}."), out);
        }
        for (file, sampled) in files {
            self.write_file(file, &sampled, out)?;
        }
        if let Some(line) = self.lines.by_place.get(&None) {
            let amount = self.profile.unit.phrase(line.total);
            self.say(
                &format!(
                    "At no known line: {} ({amount}).",
                    percent(line.total, self.total)
                ),
                out,
            )?;
        }
        self.write_inlined(out)
    }

    fn say(&self, text: &str, out: &mut dyn Write) -> io::Result<()> {
        writeln!(
            out,
            "{}",
            wrap(text, 2, self.style.width.unwrap_or(usize::MAX))
        )
    }

    fn write_file(
        &self,
        file: u32,
        sampled: &BTreeSet<u32>,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        let shown = excerpt(self.lines.start_lines[&file], sampled);
        let expected = Expected {
            function: self.function.id,
            line: shown.first().copied().unwrap_or(0),
        };
        let source = self.sources.read(self.profile, file, &[expected], false);
        writeln!(
            out,
            "\n{}",
            source
                .as_ref()
                .map_or(&self.profile.code.files[file], |it| &it.path)
        )?;
        match source.as_ref().map(|it| &it.warning) {
            Ok(None) => {}
            Ok(Some(warning)) => self.say(&format!("Warning: {warning}"), out)?,
            Err(why) => self.say(&format!("Its source is not shown: {}.", why.explain()), out)?,
        }
        let (unit, none) = (self.profile.unit, LineWeights::default());
        let cells = |weight| match weight {
            0 => Default::default(),
            _ => [percent(weight, self.total), unit.amount(weight)],
        };
        let blank = |text: String| (<[String; 5]>::default(), text);
        let mut rows = vec![(
            ["Self", "", "Total", "", "Line"].map(String::from),
            String::new(),
        )];
        let mut last = None;
        for number in shown {
            let text = source.as_ref().ok().and_then(|it| it.line(number));
            if text.is_none() && !sampled.contains(&number) {
                continue;
            }
            if last.replace(number).is_some_and(|it| it + 1 < number) && source.is_ok() {
                rows.push(blank("...".into()));
            }
            let line = self
                .lines
                .by_place
                .get(&Some((file, number)))
                .unwrap_or(&none);
            let ([a, b], [c, d]) = (cells(line.self_weight), cells(line.total));
            let text = text.unwrap_or_default();
            let indent = " ".repeat(text.len() - text.trim_start().len());
            rows.push(([a, b, c, d, number.to_string()], text));
            rows.extend(
                self.callees(line)
                    .map(|it| blank(format!("{indent}└ {it}"))),
            );
        }
        let widths: [_; 5] =
            std::array::from_fn(|at| rows.iter().map(|it| it.0[at].len()).max().unwrap_or(0));
        for (numbers, text) in rows {
            let start: String = numbers
                .iter()
                .zip(widths)
                .map(|(it, width)| format!("  {it:>width$}"))
                .collect();
            let room = self
                .style
                .width
                .unwrap_or(usize::MAX)
                .saturating_sub(start.width() + 2);
            writeln!(
                out,
                "{}",
                format!("{start}  {}", truncate(&text, room.max(MIN_NAME_WIDTH))).trim_end()
            )?;
        }
        Ok(())
    }

    /// What a line's time is in, where that is much.
    fn callees(&self, line: &LineWeights) -> Option<String> {
        let whole =
            (self.lines.by_place.values()).fold(0u64, |sum, it| sum.saturating_add(it.total));
        let mut callees: Vec<_> = line
            .callees
            .iter()
            .filter(|it| *it.1 >= whole / MIN_CALLEE_PART)
            .collect();
        callees.sort_by_key(|it| Reverse(it.1));
        let texts = callees
            .iter()
            .take(MAX_CALLEES)
            .map(|&(&(function, inlined), &weight)| {
                let name = fit(&self.profile.code.functions[function].name, 50);
                format!(
                    "{} {name}{}",
                    percent(weight, self.total),
                    if inlined { " (inlined)" } else { "" }
                )
            });
        Some(Vec::from_iter(texts).join(", ")).filter(|it| !it.is_empty())
    }

    fn write_inlined(&self, out: &mut dyn Write) -> io::Result<()> {
        let code = &self.profile.code;
        let mut frames: Vec<_> = self.lines.inlined.iter().collect();
        frames.sort_by_key(|(frame, weight)| (Reverse(**weight), frame.function, frame.source));
        let mut table = Table::new(["Self", "", "Function", "Line", "Source"], 2);
        let mut warnings = BTreeSet::new();
        for &(frame, &weight) in frames.iter().take(self.style.rows) {
            let (place, text) = frame.source.map_or_else(Default::default, |(file, line)| {
                let expected = Expected {
                    function: frame.function,
                    line: Some(frame.start_line)
                        .filter(|it| (1..=line).contains(it))
                        .unwrap_or(line),
                };
                let source = self
                    .sources
                    .read(self.profile, file, &[expected], false)
                    .ok();
                let is_new = !self.lines.start_lines.contains_key(&file);
                warnings.extend(
                    source
                        .as_ref()
                        .and_then(|it| it.warning.clone())
                        .filter(|_| is_new),
                );
                let name = code.files[file].rsplit('/').next().unwrap_or_default();
                (
                    format!("{name}:{line}"),
                    source.and_then(|it| it.line(line)).unwrap_or_default(),
                )
            });
            let name = fit(&code.functions[frame.function].name, 50);
            let (share, amount) = (
                percent(weight, self.total),
                self.profile.unit.amount(weight),
            );
            table
                .rows
                .push([share, amount, name, place, text.trim_start().to_owned()]);
        }
        if frames.is_empty() {
            return Ok(());
        }
        writeln!(out, "\nThe inlined code above, by its own lines")?;
        warnings
            .iter()
            .try_for_each(|it| self.say(&format!("Warning: {it}"), out))?;
        table.write(self.style.width, out)?;
        write_omitted_count(frames.len(), self.style, out)
    }
}
