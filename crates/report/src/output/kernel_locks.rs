//! The tables of waits for the kernel's locks: by type, and by caller with the user stacks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, Write};

use prec_util::human::{duration, number, percent};

use super::table::{Table, write_omitted_count};
use crate::Style;
use crate::cause::locks::MARKER_START;
use crate::profile::{BinaryKind, Frame, Profile, Totals};
use crate::query::Stack;
use crate::wait_names::{LOCK_FUNCTIONS, is_listed, kernel_name};
use crate::wait_stack::split_frames;

/// For each caller, and in each of them the program's innermost frames.
const MAX_USER_STACKS: usize = 3;
const MAX_FRAMES: usize = 4;

#[derive(Default)]
struct Row {
    totals: Totals,
    user_stacks: BTreeMap<String, Totals>,
}

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    let (mut by_type, mut by_caller) = (BTreeMap::<_, Row>::new(), BTreeMap::<_, Row>::new());
    for stack in profile.query().stacks() {
        let (lock, caller, user_stack) = describe(stack);
        by_type.entry((lock, String::new())).or_default().totals += stack.entry.totals;
        let row = by_caller.entry((lock, caller)).or_default();
        row.totals += stack.entry.totals;
        *row.user_stacks.entry(user_stack).or_default() += stack.entry.totals;
    }
    for (heading, rows, last) in [
        ("type", by_type, ["", ""]),
        ("caller", by_caller, ["Caller", "User stack"]),
    ] {
        let mut rows: Vec<_> = rows.into_iter().collect();
        rows.sort_by_key(|it| Reverse(it.1.totals.period));
        let mut table = Table::new(
            [
                "Count", "Total", "Maximum", "Average", "Type", last[0], last[1],
            ],
            4,
        );
        for (
            (lock, caller),
            Row {
                totals,
                user_stacks,
            },
        ) in rows.iter().take(style.rows)
        {
            let mut user_stacks: Vec<_> = user_stacks.iter().collect();
            user_stacks.sort_by_key(|it| Reverse(it.1.period));
            let user_stacks = user_stacks.iter().enumerate().take(MAX_USER_STACKS);
            let user_stacks =
                user_stacks.filter(|(index, it)| *index == 0 || it.1.period >= totals.period / 20);
            let mut user_stacks = user_stacks.map(|(_, (frames, part))| {
                let tilde = if part.estimated > 0 && part.period < totals.period {
                    "~"
                } else {
                    ""
                };
                format!("{tilde}{} {frames}", percent(part.period, totals.period))
            });
            table.rows.push([
                number(totals.count),
                duration(totals.period),
                duration(totals.longest),
                duration(totals.period / totals.count.max(1)),
                lock.to_string(),
                caller.clone(),
                user_stacks.next().unwrap_or_default(),
            ]);
            table.rows.extend(user_stacks.map(|text| {
                std::array::from_fn(|i| if i == 6 { text.clone() } else { String::new() })
            }));
        }
        writeln!(out, "\nBy {heading}")?;
        table.write(style.width, out)?;
        write_omitted_count(rows.len(), style, out)?;
    }
    if profile.estimated_share().is_some() {
        writeln!(
            out,
            "  ~ from a sample of the user stacks; counts and times are exact"
        )?;
    }
    Ok(())
}

/// The type of the lock, the kernel function that wanted it, and the user frames.
fn describe(stack: Stack<'_>) -> (&str, String, String) {
    let code = &stack.profile.code;
    let name = |frame: &Frame| code.functions[frame.function].name.as_str();
    let is_marker = |frame: &Frame| code.binary_of(frame.function).kind == BinaryKind::Marker;
    let (markers, frames): (Vec<_>, Vec<_>) = stack.raw_frames().partition(is_marker);
    let lock = markers
        .first()
        .and_then(|it| name(it).strip_prefix(MARKER_START)?.strip_suffix(']'));
    let (kernel, runtime, program) = split_frames(code, &frames);
    let caller = kernel
        .iter()
        .find(|it| !it.inlined && !is_listed(LOCK_FUNCTIONS, kernel_name(name(it))));
    let shown = runtime
        .last()
        .into_iter()
        .chain(program.iter().take(MAX_FRAMES));
    let is_own = |it: &&Frame| {
        let binary = code.binary_of(it.function);
        Some(*it) == runtime.last()
            || !super::boilerplate::is_boilerplate(name(it), binary.name(), binary.kind)
    };
    let mut user: Vec<_> = shown.filter(is_own).map(|&it| code.label(it)).collect();
    if user.is_empty() {
        user.push(markers.get(1).map_or("[no user stack]", name).into());
    }
    user.reverse();
    let caller = caller.map_or("[unknown]".into(), |&it| code.label(it));
    (lock.unwrap_or_default(), caller, user.join(" > "))
}
