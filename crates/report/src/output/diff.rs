//! A comparison in each format that can hold one.

use std::io::{self, BufWriter, Write};

use prec_util::human::percent;

use super::svg::{self, Shade};
use super::table::{Table, write_omitted_count};
use super::text::write_fields;
use super::{folded, page};
use crate::compare::noise::{Change, Judge, Sum};
use crate::compare::{Row, relative, signed};
use crate::fit::wrap;
use crate::tree::Tree;
use crate::{Comparison, Format, Style, View};

impl Comparison {
    /// Writes text, folded stacks with two counts, a differential flame graph or a page. Returns a
    /// note on each thing that was left out.
    pub fn write(&self, format: Format, style: &Style, out: impl Write) -> io::Result<Vec<String>> {
        let (mut out, mut omissions) = (BufWriter::new(out), Vec::new());
        match format {
            Format::Text | Format::Waits => self.write_text(style, &mut out),
            Format::Folded => folded::write_comparison(self, style, &mut out, &mut omissions),
            Format::Svg => svg::write(&self.profile, Some(self), style, &mut out, &mut omissions),
            Format::Html => page::write(&self.profile, Some(self), style, &mut out, &mut omissions),
            _ => Err(io::Error::other("that format cannot hold a comparison")),
        }?;
        out.flush().map(|()| omissions)
    }

    fn write_text(&self, style: &Style, out: &mut dyn Write) -> io::Result<()> {
        let mut fields = Vec::new();
        for (heading, it) in ["Before:", "After:"].into_iter().zip(&self.summaries) {
            fields.extend([
                (heading, it.origin()),
                ("", it.headline.clone()),
                ("", format!("Stacks: {}", it.stacks)),
            ]);
        }
        fields.extend(self.notes().into_iter().map(|it| ("Note:", it)));
        fields.push(("Total:", self.verdict()));
        write_fields(fields, style, out)?;

        let (rows, judge) = self.rows();
        if rows.is_empty() {
            return Ok(());
        }
        let state = if self.profile.view == View::Cpu {
            ""
        } else {
            "State"
        };
        let of_total = if self.by_share { "" } else { "Of total" };
        let headings = [
            "",
            "Change",
            of_total,
            "Of itself",
            "Noise",
            "Before",
            "After",
            state,
            "Function",
            "Binary",
        ];
        let mut table = Table::new(headings, 7);
        // Every change that stands out is shown.
        let count = style
            .rows
            .max(rows.partition_point(|it| it.change.stands_out()));
        let shown = &rows[..count.min(rows.len())];
        table
            .rows
            .extend(shown.iter().map(|it| self.cells(it, &judge)));
        writeln!(out)?;
        table.write(style.width, out)?;
        write_omitted_count(
            rows.len(),
            &Style {
                rows: count,
                ..style.clone()
            },
            out,
        )?;
        for (sign, meaning) in [
            ("~", "is within sampling noise"),
            ("=", "has changed no more than the rest of the program"),
        ] {
            if shown.iter().any(|it| mark(it.change) == sign) {
                writeln!(
                    out,
                    "{}",
                    wrap(
                        &format!("  {sign} {meaning}"),
                        4,
                        style.width.unwrap_or(usize::MAX)
                    )
                )?;
            }
        }
        Ok(())
    }

    fn cells(&self, row: &Row, judge: &Judge) -> [String; 10] {
        let (profile, Change { amount, noise, .. }) = (&self.profile, row.change);
        let (unit, whole) = (profile.unit, judge.totals[0].weight());
        let points = |it: f64| 100.0 * it / whole.max(1.0);
        let [before, after] = [0, 1].map(|side| self.amount(row.sums, side, judge));
        let [change, of_total, noise] = match self.by_share {
            true => [
                format!("{:+.2} pt", points(amount)),
                String::new(),
                format!("±{:.2} pt", points(noise)),
            ],
            false => [
                signed(unit, amount),
                relative(amount, whole).unwrap_or_default(),
                format!("±{}", unit.amount(noise as u64)),
            ],
        };
        let of_itself = match row.sums[1].weight() > 0.0 {
            true => relative(amount, row.sums[0].weight()).unwrap_or("new".into()),
            false => "gone".into(),
        };
        let state = if profile.view == View::Cpu {
            ""
        } else {
            row.hotspot.state()
        };
        let names = [
            state,
            row.hotspot.name(profile),
            row.hotspot.binary(profile),
        ];
        let [state, name, binary] = names.map(String::from);
        [
            mark(row.change).into(),
            change,
            of_total,
            of_itself,
            noise,
            before,
            after,
            state,
            name,
            binary,
        ]
    }

    fn amount(&self, sums: [Sum; 2], side: usize, judge: &Judge) -> String {
        let weight = sums[side].weight() as u64;
        match self.by_share {
            true => percent(weight, judge.totals[side].weight() as u64),
            false => self.profile.unit.amount(weight),
        }
    }

    /// The colour and the words for each node of `tree`, which is that of [`stacks`](Self::stacks).
    pub(super) fn shades(&self, tree: &Tree) -> Vec<Shade> {
        let mut sums = vec![<[Sum; 2]>::default(); tree.paths().len()];
        for (stack, end) in self.stacks().stacks().zip(&tree.ends) {
            self.add_to(&mut sums[end.index()], stack);
        }
        for (path, parent) in tree
            .paths()
            .rev()
            .filter_map(|it| Some((it, tree.parent(it)?)))
        {
            let own = sums[path.index()];
            (0..2).for_each(|side| sums[parent.index()][side] += own[side]);
        }
        let judge = Judge::new(sums[0], self.by_share, sums.iter().copied());
        let (rows, of_rows) = self.rows();
        let total = (!self.by_share).then(|| of_rows.total_change(rows.iter().map(|it| it.sums)));
        let shade = |(index, &sums): (usize, &[Sum; 2])| {
            let change = total
                .filter(|_| index == 0)
                .unwrap_or_else(|| judge.change(sums));
            let [before, after] = [0, 1].map(|side| self.amount(sums, side, &judge));
            let of_itself = relative(change.amount, sums[0].weight()).unwrap_or("new".into());
            let doubt = match mark(change) {
                "~" => ", within noise",
                "=" => ", like the rest",
                _ => "",
            };
            // Half as much again is the deepest colour.
            let depth = (2.0 * change.amount.abs() / sums[0].weight().max(1.0)).min(1.0);
            let pale = |from: f64, to: f64| (from + (to - from) * depth) as u8;
            let (mid, low) = (pale(215.0, 160.0), pale(205.0, 110.0));
            let fill = match (change.stands_out(), change.amount > 0.0) {
                (false, _) => svg::UNCHANGED.into(),
                (true, true) => format!("#fa{low:02x}{low:02x}"),
                (true, false) => format!("#{low:02x}{mid:02x}fa"),
            };
            Shade {
                fill,
                text: format!("{before} to {after}, {of_itself}{doubt}"),
            }
        };
        sums.iter().enumerate().map(shade).collect()
    }
}

fn mark(change: Change) -> &'static str {
    match (change.stands_out(), change.is_even) {
        (true, _) => "",
        (false, true) => "=",
        (false, false) => "~",
    }
}
