//! The table of waits, by kind and caller.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};

use prec_util::human::{duration, number};

use super::table::{Table, write_omitted_count};
use super::text::write_summary;
use crate::Style;
use crate::profile::{Frame, Profile, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind;
use crate::wait_stack::{split_frames, undecorated};

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    write_summary(profile, style, out)?;
    let groups = profile.query().group_by(|stack| match stack.state() {
        State::Waiting(kind) => Some((kind, caller_and_call(stack, kind))),
        _ => None,
    });
    let mut groups: Vec<_> = groups
        .iter()
        .filter_map(|(key, waits)| Some((key.as_ref()?, waits, waits.totals())))
        .collect();
    groups.sort_by_key(|(.., totals)| Reverse(totals.period));

    let headings = [
        "Count", "Total", "Maximum", "Average", "Threads", "Kind", "Caller", "Waits in",
    ];
    let mut table = Table::new(headings, 5);
    let mut any_estimated = false;
    for ((kind, (caller, call)), waits, totals) in groups.iter().take(style.rows) {
        let threads: BTreeSet<_> = waits.stacks().map(Stack::tid).collect();
        any_estimated |= totals.estimated > 0;
        let tilde = if totals.estimated > 0 { "~" } else { "" };
        // An estimated count is less accurate than its total, so raise it until the average
        // is no longer than the longest wait.
        let min_count = totals.period.div_ceil(totals.longest.max(1));
        let count = totals.count.max(min_count).max(1);
        table.rows.push([
            format!("{tilde}{}", number(count)),
            format!("{tilde}{}", duration(totals.period)),
            duration(totals.longest),
            duration(totals.period / count),
            number(threads.len() as u64),
            kind.name().to_owned(),
            caller.clone(),
            call.clone(),
        ]);
    }
    writeln!(out)?;
    table.write(style.width, out)?;
    write_omitted_count(groups.len(), style, out)?;
    if any_estimated {
        writeln!(
            out,
            "  ~ includes a share of short waits of which only some were sampled"
        )?;
    }
    Ok(())
}

/// The first function outside the runtime libraries, and the runtime function that it called.
fn caller_and_call(stack: Stack<'_>, kind: WaitKind) -> (String, String) {
    let code = &stack.profile.code;
    let frames: Vec<Frame> = stack.raw_frames().collect();
    let (_, runtime, program) = split_frames(code, &frames);
    let caller = program
        .first()
        .map(|&frame| code.label(frame))
        .unwrap_or_else(|| {
            let thread = stack.thread_name();
            match (stack.cut(), frames.is_empty()) {
                (_, true) => format!("[stack unknown] in {thread}"),
                (Some(_), false) => format!("[stack cut] in {thread}"),
                (None, false) => format!("[thread {thread}]"),
            }
        });
    let call = if program.is_empty() {
        runtime.first()
    } else {
        runtime.last()
    };
    // A preempted thread made no blocking call.
    let call = call.filter(|_| kind != WaitKind::Preempted);
    (
        caller,
        call.map_or("", |frame| {
            undecorated(&code.functions[frame.function].name)
        })
        .to_owned(),
    )
}
