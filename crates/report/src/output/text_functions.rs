//! The tables of the top functions, by self and by total weight.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;

use super::boilerplate::is_boilerplate;
use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::label::Label;
use crate::profile::Profile;
use crate::query::Query;

struct Row<'a> {
    name: String,
    binary: &'a str,
    self_weight: u64,
    total: u64,
    /// It is not the user's, and passes all of its time on to one callee.
    says_nothing: bool,
}

pub(super) fn write(
    profile: &Profile,
    all: &Query<'_>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let total = all.weight().total;
    let mut write_table = |order: &str, rows: &[Row<'_>]| {
        let mut table = Table::new(["Self", "", "Total", "", "Function", "Binary"], 4);
        table.rows.extend(rows.iter().take(style.rows).map(|row| {
            [
                percent(row.self_weight, total),
                profile.unit.amount(row.self_weight),
                percent(row.total, total),
                profile.unit.amount(row.total),
                row.name.clone(),
                row.binary.to_owned(),
            ]
        }));
        writeln!(out, "\nTop functions by {order}")?;
        table.write(style.width, out)?;
        write_omitted_count(rows.len(), style, out)
    };

    let mut rows = rows(all, style);
    let with_self_weight = rows.partition_point(|row| row.self_weight > 0);
    write_table("self", &rows[..with_self_weight])?;
    if profile.metadata.has_stacks {
        rows.retain(|row| !row.says_nothing);
        rows.sort_by_key(|row| (Reverse(row.total), row.self_weight));
        write_table("total", &rows)?;
    }
    Ok(())
}

/// A row for each function, and for each reason that a stack has no frames, by falling self weight.
fn rows<'a>(all: &Query<'a>, style: &Style) -> Vec<Row<'a>> {
    let functions = all.functions().into_iter().map(|row| Row {
        name: row.function.name().to_owned(),
        binary: row.function.binary(),
        self_weight: row.self_weight.total,
        total: row.total_weight.total,
        says_nothing: row.is_pass_through
            && is_boilerplate(
                row.function.name(),
                row.function.binary(),
                row.function.kind(),
            ),
    });
    let frameless = all.filter(|stack| stack.frames().next().is_none());
    let reasons = frameless
        .visible()
        .group_by(|stack| Label::reason(stack, style).text);
    let reasons = reasons.into_iter().map(|(name, stacks)| {
        let total = stacks.weight().total;
        Row {
            name,
            binary: "",
            self_weight: total,
            total,
            says_nothing: false,
        }
    });
    let mut rows: Vec<_> = functions.chain(reasons).collect();
    let weights = |row: &Row<'_>| Reverse((row.self_weight, row.total));
    rows.sort_by(|a, b| (weights(a), &a.name).cmp(&(weights(b), &b.name)));
    rows
}
