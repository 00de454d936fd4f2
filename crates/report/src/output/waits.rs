//! The table of waits, by kind and caller.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::io::{self, Write};

use prec_util::human::{duration, number};

use super::table::{Table, write_rest};
use super::text::write_summary;
use crate::Style;
use crate::profile::{Frame, Profile, State};
use crate::query::Stack;
use crate::wait_kind::WaitKind;
use crate::wait_stack::{bare, split};

pub(super) fn write(profile: &Profile, style: &Style, out: &mut dyn Write) -> io::Result<()> {
    write_summary(profile, style, out)?;
    let groups = profile.query().group_by(|stack| match stack.state() {
        State::Waiting(kind) => Some((kind, blame(stack, kind))),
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
        let about = if totals.estimated > 0 { "~" } else { "" };
        // An estimated count can be too low for its total, which is the better known of the two.
        let least = totals.period.div_ceil(totals.longest.max(1));
        let count = totals.count.max(least).max(1);
        table.rows.push([
            format!("{about}{}", number(count)),
            format!("{about}{}", duration(totals.period)),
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
    write_rest(groups.len(), style, out)?;
    if any_estimated {
        writeln!(
            out,
            "  ~ includes a share of short waits of which only some were sampled"
        )?;
    }
    Ok(())
}

/// The first function outside the runtime libraries, and the runtime function that it called.
fn blame(stack: Stack<'_>, kind: WaitKind) -> (String, String) {
    let code = &stack.profile.code;
    let frames: Vec<Frame> = stack.raw_frames().collect();
    let (_, runtime, program) = split(code, &frames);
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
    // A preempted thread asked for nothing.
    let call = call.filter(|_| kind != WaitKind::Preempted);
    (
        caller,
        call.map_or("", |frame| bare(&code.functions[frame.function].name))
            .to_owned(),
    )
}
