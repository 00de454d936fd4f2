//! The default report: a summary, the top functions and a call tree.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;

use super::table::{MIN_NAME, Table, write_rest};
use super::{text_inferred, text_tree};
use crate::Style;
use crate::fit::{cut, wrap};
use crate::label::Label;
use crate::profile::{Kind, Profile};
use crate::tree::Tree;

/// The call tree is built whole before it is pruned, at about 150 bytes a node.
const MAX_NODES: usize = 2_000_000;

pub(super) fn write(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
    omissions: &mut Vec<String>,
) -> io::Result<()> {
    write_summary(profile, style, out)?;
    if profile.is_empty() {
        return Ok(());
    }
    let mut rows = function_rows(profile, style);
    rows.sort_by_key(|row| (Reverse(row.own), Reverse(row.total)));
    let with_own = rows.partition_point(|row| row.own > 0);
    write_functions(profile, style, "self", &rows[..with_own], out)?;
    if profile.about.has_stacks {
        // A function that only passes all of its time on to one callee tells nothing new.
        rows.retain(|row| !row.is_relay);
        rows.sort_by_key(|row| (Reverse(row.total), row.own));
        write_functions(profile, style, "total", &rows, out)?;
        let (tree, note) = Tree::abridged(profile, style, MAX_NODES);
        text_tree::write(profile, &tree, style, out)?;
        if let Some(note) = note {
            writeln!(
                out,
                "{}",
                wrap(
                    &format!("Note: {note}"),
                    6,
                    style.width.unwrap_or(usize::MAX)
                )
            )?;
            omissions.push(note);
        }
        text_inferred::write(profile, &tree, style, out)?;
    }
    Ok(())
}

pub(super) fn write_summary(
    profile: &Profile,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    const INDENT: usize = 10;
    let width = style.width.unwrap_or(usize::MAX);
    let room = width.saturating_sub(INDENT).max(MIN_NAME);
    let lines = [
        (
            "Command:",
            profile
                .about
                .command
                .as_ref()
                .map(|command| cut(command, room)),
        ),
        ("Machine:", profile.about.machine.clone()),
        ("Profile:", Some(profile.headline())),
        (
            "Stacks:",
            (!profile.is_empty()).then(|| profile.completeness()),
        ),
    ];
    let notes = profile
        .notes
        .iter()
        .map(|note| ("Note:", Some(note.clone())));
    for (heading, text) in lines.into_iter().chain(notes) {
        if let Some(text) = text {
            writeln!(
                out,
                "{}",
                wrap(&format!("{heading:INDENT$}{text}"), INDENT, width)
            )?;
        }
    }
    Ok(())
}

#[derive(Default)]
struct Row {
    name: String,
    binary: String,
    own: u64,
    total: u64,
    is_relay: bool,
}

/// Inlined code counts for the function that holds it, as it does in `perf report`. A wait counts
/// for its innermost user function, since in the kernel all waits end in the scheduler.
fn function_rows(profile: &Profile, style: &Style) -> Vec<Row> {
    #[derive(Clone, Copy, PartialEq)]
    enum Callees {
        None,
        One(u32),
        Several,
    }
    let code = &profile.code;
    let functions = code.functions.values();
    let mut rows: Vec<Row> = (0..)
        .zip(functions)
        .map(|(number, function)| Row {
            name: function.name.clone(),
            binary: code.binary_of(number).name().to_owned(),
            ..Row::default()
        })
        .collect();
    // The last entry that each function was counted for, since recursion must count once.
    let mut counted_for = vec![usize::MAX; functions.len()];
    let mut callees = vec![Callees::None; functions.len()];
    let mut stack = Vec::new();
    for (index, entry) in profile.entries.iter().enumerate() {
        stack.clear();
        stack.extend(
            profile
                .frames(entry.stack)
                .filter(|f| !f.inlined)
                .map(|f| f.function),
        );
        let in_user = stack
            .iter()
            .position(|&f| code.binary_of(f).kind != Kind::Kernel);
        stack.drain(..in_user.filter(|_| entry.is_waiting()).unwrap_or(0));
        for (depth, &function) in stack.iter().enumerate() {
            let at = function as usize;
            if std::mem::replace(&mut counted_for[at], index) != index {
                rows[at].total = rows[at].total.saturating_add(entry.weight);
            }
            let callee = depth
                .checked_sub(1)
                .map_or(Callees::Several, |inner| Callees::One(stack[inner]));
            let same = callees[at] == Callees::None || callees[at] == callee;
            callees[at] = if same { callee } else { Callees::Several };
        }
        let at = stack
            .first()
            .map(|&function| function as usize)
            .unwrap_or_else(|| {
                let label = Label::roots(entry, style).chain(Label::leaf(entry)).next();
                let name = label.map(|label| label.text).unwrap_or_default();
                let known = (functions.len()..rows.len()).find(|&at| rows[at].name == name);
                let at = known.unwrap_or_else(|| {
                    rows.push(Row {
                        name,
                        ..Row::default()
                    });
                    rows.len() - 1
                });
                rows[at].total = rows[at].total.saturating_add(entry.weight);
                at
            });
        rows[at].own = rows[at].own.saturating_add(entry.weight);
    }
    for (row, callees) in rows.iter_mut().zip(callees) {
        row.is_relay = matches!(callees, Callees::One(_));
    }
    rows.retain(|row| row.total > 0);
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    rows
}

fn write_functions(
    profile: &Profile,
    style: &Style,
    order: &str,
    rows: &[Row],
    out: &mut dyn Write,
) -> io::Result<()> {
    let total = profile.weight_of(|_| true);
    let mut table = Table::new(["Self", "", "Total", "", "Function", "Binary"], 4);
    for row in rows.iter().take(style.rows) {
        let [own, all] = [row.own, row.total].map(|weight| profile.unit.amount(weight));
        table.rows.push([
            percent(row.own, total),
            own,
            percent(row.total, total),
            all,
            row.name.clone(),
            row.binary.clone(),
        ]);
    }
    writeln!(out, "\nTop functions by {order}")?;
    table.write(style.width, out)?;
    write_rest(rows.len(), style, out)
}
