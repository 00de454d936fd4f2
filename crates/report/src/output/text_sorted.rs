//! The table of self weight by the columns that the user has chosen.

use std::cmp::Reverse;
use std::io::{self, Write};

use prec_util::human::percent;

use super::table::{Table, write_omitted_count};
use crate::label::Label;
use crate::profile::{Frame, Profile};
use crate::query::{Query, Stack};
use crate::{Column, Style};

/// Two of numbers, and each [`Column`] once.
const MAX_COLUMNS: usize = 2 + 6;

pub(super) fn write(
    profile: &Profile,
    all: &Query<'_>,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    let cells = |stack| Vec::from_iter(style.columns.iter().map(|&it| cell(stack, it, style)));
    let groups = all.visible().group_by(cells).into_iter();
    let mut rows: Vec<_> = groups
        .map(|(cells, it)| (it.weight().total, cells))
        .collect();
    rows.sort_by_key(|row| Reverse(row.0));

    let mut headings = ["Self", ""]
        .into_iter()
        .chain(style.columns.iter().map(|&it| heading(it)));
    let mut table =
        Table::<MAX_COLUMNS>::new(std::array::from_fn(|_| headings.next().unwrap_or("")), 2);
    let total = all.weight().total;
    for (weight, cells) in rows.iter().take(style.rows) {
        let numbers = [percent(*weight, total), profile.unit.amount(*weight)];
        let mut cells = numbers.into_iter().chain(cells.iter().cloned());
        (table.rows).push(std::array::from_fn(|_| cells.next().unwrap_or_default()));
    }
    writeln!(out)?;
    table.write(style.width, out)?;
    write_omitted_count(rows.len(), style, out)
}

fn heading(column: Column) -> &'static str {
    match column {
        Column::Comm => "Command",
        Column::Process => "Process",
        Column::Thread => "Thread",
        Column::Binary => "Binary",
        Column::Function => "Function",
        Column::File => "File",
    }
}

fn cell(stack: Stack<'_>, column: Column, style: &Style) -> String {
    let code = &stack.profile.code;
    // In the kernel all waits end in the scheduler.
    let is_counted = |it: &Frame| !stack.is_waiting() || !code.is_in_kernel(it.function);
    let frame = || {
        stack
            .raw_frames()
            .find(is_counted)
            .or_else(|| stack.raw_frames().next())
    };
    let leaf = || match frame() {
        Some(frame) => Label::of_frame(stack.profile, Some(frame)),
        None => Label::reason(stack, style),
    };
    match column {
        Column::Comm => stack.thread_name().into(),
        Column::Process => format!("{}-{}", stack.process_name(), stack.pid() as i32),
        Column::Thread => format!("{}-{}", stack.thread_name(), stack.tid() as i32),
        Column::Binary => Some(leaf().binary)
            .filter(|it| !it.is_empty())
            .unwrap_or_else(|| leaf().text),
        Column::Function => leaf().text,
        Column::File => match frame().map(|it| (it.source, code.binary_of(it.function))) {
            Some((Some((file, _)), _)) => code.files[file].clone(),
            Some((None, binary)) => format!("[no source file] in {}", binary.name()),
            None => leaf().text,
        },
    }
}
