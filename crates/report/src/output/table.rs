//! Tables in text, fitted to the terminal's width.

use std::io::{self, Write};

use unicode_width::UnicodeWidthStr;

use crate::Style;
use crate::fit::fit;

/// However narrow the terminal, a name keeps this many columns.
pub(super) const MIN_NAME_WIDTH: usize = 12;

/// Says how many of a table's `rows` are beyond [`Style::rows`].
pub(super) fn write_omitted_count(
    rows: usize,
    style: &Style,
    out: &mut dyn Write,
) -> io::Result<()> {
    match rows.saturating_sub(style.rows) {
        0 => Ok(()),
        more => writeln!(out, "  and {more} more (see --top)"),
    }
}

/// Columns of numbers, then columns of names, which are shortened to fit.
pub(super) struct Table<const N: usize> {
    pub(super) rows: Vec<[String; N]>,
    numeric_columns: usize,
}

impl<const N: usize> Table<N> {
    pub(super) fn new(headings: [&str; N], numeric_columns: usize) -> Self {
        Self {
            rows: vec![headings.map(String::from)],
            numeric_columns,
        }
    }

    pub(super) fn write(&self, width: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
        (self.lines(width).iter()).try_for_each(|line| writeln!(out, "{line}"))
    }

    /// A column with nothing in it takes no room.
    pub(super) fn lines(&self, width: Option<usize>) -> Vec<String> {
        /// In a file, one long name should not push every other row's last column out of sight.
        const MAX_PADDING: usize = 70;
        let mut widths: [usize; N] = std::array::from_fn(|column| {
            self.rows
                .iter()
                .map(|row| row[column].width())
                .max()
                .unwrap_or(0)
        });
        while widths
            .iter()
            .filter(|&&w| w > 0)
            .map(|w| w + 2)
            .sum::<usize>()
            > width.unwrap_or(usize::MAX)
            && let Some(widest) = widths[self.numeric_columns..]
                .iter_mut()
                .max()
                .filter(|w| **w > MIN_NAME_WIDTH)
        {
            *widest -= 1;
        }
        let line = |row: &[String; N]| {
            let mut line = String::new();
            for (column, (cell, &room)) in
                row.iter().zip(&widths).enumerate().filter(|it| *it.1.1 > 0)
            {
                let cell = fit(cell, room);
                let room = if width.is_some() {
                    room
                } else {
                    room.min(MAX_PADDING)
                };
                let padding = " ".repeat(room.saturating_sub(cell.width()));
                line.extend(match column < self.numeric_columns {
                    true => ["  ", &padding, &cell],
                    false => ["  ", &cell, &padding],
                });
            }
            line.trim_end().to_owned()
        };
        self.rows.iter().map(line).collect()
    }
}
